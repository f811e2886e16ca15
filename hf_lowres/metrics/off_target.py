"""The off-target rate: the fraction of hypotheses that are not in the target language."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from hf_lowres.corpus.table import Corpus
from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.identification import MAX_TRAINING_LINES, LanguageIdentifier, identify_output_languages
from hf_lowres.text.languages import Direction, get_english_name


def sample_texts_by_language(corpora: Iterable[Corpus]) -> dict[str, list[str]]:
    """Sample the lines of each language in `corpora`, as training data for an `LanguageIdentifier`."""
    texts: dict[str, list[str]] = defaultdict(list)
    for corpus in corpora:
        for code, side in zip(corpus.direction, corpus.sides, strict=True):
            texts[code] += sample_by_stride(side, MAX_TRAINING_LINES)
    return {code: lines for code, lines in texts.items() if lines}


def compute_off_target_rates(
    hypotheses: Sequence[str], direction: Direction, identifier: LanguageIdentifier | None
) -> dict[str, Any]:
    """Identify the language of each hypothesis.

    Args:
        hypotheses (`Sequence[str]`):
            Translations.
        direction (`Direction`):
            Their source and expected target language.
        identifier (`LanguageIdentifier` or `None`):
            Language identifier trained on the user's data.

    Returns:
        `dict[str, Any]`: The total rate as `off_target`, and the rate of each other language, in descending order, as
        `produced`.
    """
    counts = Counter(
        code for code in identify_output_languages(hypotheses, direction, identifier) if code != direction.tgt
    )
    rates = {code: count / len(hypotheses) for code, count in counts.most_common()}
    return {"off_target": counts.total() / len(hypotheses), "produced": rates}


def format_off_target_languages(metrics: dict[str, Any]) -> str:
    """Format the three most frequent off-target languages in `metrics`, as in `English 97.0%, German 1.0%`."""
    rates = list(metrics.get("produced", {}).items())[:3]
    return ", ".join(f"{get_english_name(code)} {rate:.1%}" for code, rate in rates)
