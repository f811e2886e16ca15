"""The repair that translates a sentence clause by clause."""

from hf_lowres.decoding.checks.base import Attempt
from hf_lowres.text.sentences import get_sentence_separator, split_clauses


def create_clause_attempt(source: str, target_language: str, event: str, min_length: float = 0) -> Attempt | None:
    """Return the attempt that translates and checks each clause by itself, or `None` if `source` has only one.

    Args:
        source: The sentence.
        target_language: Decides what stands between the translated clauses.
        event: See `Attempt`.
        min_length: A result with fewer characters is rejected.
    """
    clauses = split_clauses(source)
    if len(clauses) == 1:
        return None

    def join_clauses(translations: list[str]) -> str | None:
        text = get_sentence_separator(target_language).join(translations)
        return text if len(text) >= min_length else None

    return Attempt(clauses, join_clauses, {"is_fragment": True}, event, is_recursive=True)
