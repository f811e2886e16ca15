"""Selection of example sentences for reports, and highlighting of their differences."""

from difflib import SequenceMatcher
from typing import Any

import regex

from hf_lowres.metrics.scores import create_metric
from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.languages import uses_spaces

# In characters. Longer sentences are impractical to compare visually.
_MAX_SOURCE_LENGTH = 300


def rank_by_chrf_change(sentences: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a sample of `sentences`, each with its sentence-level chrF `change`, in descending order of change."""
    chrf = create_metric("chrf", None)

    def compute_change(row: dict[str, Any]) -> float:
        baseline = row["source"] if row["before"] is None else row["before"]
        before, after = (chrf.sentence_score(text, [row["reference"]]).score for text in (baseline, row["after"]))
        return after - before

    sample = sample_by_stride([row for row in sentences if len(row["source"]) <= _MAX_SOURCE_LENGTH], 2000)
    return sorted(({**row, "change": compute_change(row)} for row in sample), key=lambda row: -row["change"])


def mark_differences(text: str, other_text: str | None, code: str) -> list[tuple[str, bool]]:
    """Diff two texts by word, or by grapheme in a language without spaces.

    Args:
        text (`str`):
            The text to display.
        other_text (`str` or `None`):
            The text to compare it with. With `None`, nothing is marked.
        code (`str`):
            Language of both texts.

    Returns:
        `list[tuple[str, bool]]`: Consecutive spans of `text`, each with whether it differs from `other_text`.
    """
    if other_text is None:
        return [(text, False)]
    token_pattern = r"\s+|\S+" if uses_spaces(code) else r"\X"
    tokens = regex.findall(token_pattern, text)
    other_tokens = regex.findall(token_pattern, other_text)
    opcodes = SequenceMatcher(None, tokens, other_tokens, autojunk=False).get_opcodes()
    spans = (("".join(tokens[start:end]), tag != "equal") for tag, start, end, _, _ in opcodes if end > start)
    return [(span, differs and not span.isspace()) for span, differs in spans]


def select_least_confident(sentences: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Return the `count` `sentences` with the lowest model confidence."""
    candidates = (
        row for row in sentences if row.get("confidence") is not None and len(row["source"]) <= _MAX_SOURCE_LENGTH
    )
    return sorted(candidates, key=lambda row: row["confidence"])[:count]


def select_representative(sentences: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Return `count` `sentences` at evenly spaced quantiles of the chrF change, so that the sample is unbiased."""
    ranked = rank_by_chrf_change([row for row in sentences if len(row["source"]) >= 25] or sentences)
    if not ranked:
        return []
    indices = dict.fromkeys(len(ranked) * (2 * quantile + 1) // (2 * count) for quantile in range(count))
    return [ranked[index] for index in indices]
