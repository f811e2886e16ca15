"""Comparison of a trained model with its baseline, and the one-sentence verdict on it."""

from collections.abc import Sequence
from typing import Any

from hf_lowres.metrics.scores import MIN_PAIRS_FOR_SIGNIFICANCE, SIGNIFICANCE_LEVEL, compare_systems
from hf_lowres.text.languages import Direction

NO_TEST_VERDICT = "No gain is proven: there were too few pairs to hold out a test set."


def compare_with_baseline(
    direction: Direction,
    sources: Sequence[str],
    references: Sequence[str],
    before: Sequence[str] | None,
    after: Sequence[str],
) -> dict[str, Any]:
    """Score the baseline model, the trained model and the source-copy baseline on one test set.

    Args:
        direction (`Direction`):
            Source and target language.
        sources (`Sequence[str]`):
            Source sentences.
        references (`Sequence[str]`):
            Reference translations.
        before (`Sequence[str]` or `None`):
            Hypotheses of the baseline model. If `None`, as for training from scratch, the sources are used.
        after (`Sequence[str]`):
            Hypotheses of the trained model.

    Returns:
        `dict[str, Any]`: A `test` entry of `metrics.json`.
    """
    comparison = compare_systems([sources if before is None else before, after, sources], references, direction.tgt)
    return {
        **direction._asdict(),
        "pairs": len(references),
        **dict(zip(("before", "after", "copy"), comparison.scores, strict=True)),
        "margins": dict(zip(("before", "after", "copy"), comparison.margins, strict=True)),
        "before_is_copy": before is None,
        "p_value": comparison.p_values[1],
        "signatures": comparison.signatures,
    }


def is_significant_gain(test: dict[str, Any]) -> bool:
    """Return whether the chrF of a `test` entry is significantly above the baseline's, and above that of copying."""
    baseline_score = max(test["before"]["chrf"], test["copy"]["chrf"])
    return test["p_value"]["chrf"] < SIGNIFICANCE_LEVEL and test["after"]["chrf"] > baseline_score


def format_verdict(test: dict[str, Any], model_name: str = "", baseline_name: str = "the starting model") -> str:
    """Summarize a comparison in one sentence.

    Args:
        test (`dict[str, Any]`):
            The result of `compare_with_baseline`.
        model_name (`str`, *optional*):
            Name of the trained model in the sentence.
        baseline_name (`str`, *optional*, defaults to `"the starting model"`):
            Name of the baseline model in the sentence.
    """
    before, after, copy = (test[system]["chrf"] for system in ("before", "after", "copy"))
    p_value = test["p_value"]["chrf"]
    baseline = "copying the source" if test["before_is_copy"] else baseline_name
    scores = f"chrF {after:.1f} against {before:.1f}"
    if test["pairs"] < MIN_PAIRS_FOR_SIGNIFICANCE:
        return f"No gain is proven: {test['pairs']} test pairs are too few to tell ({scores})."
    if p_value >= SIGNIFICANCE_LEVEL:
        return f"No gain is proven: the difference from {baseline} could be chance ({scores}, p = {p_value:.3f})."
    if after < before:
        return (
            f"No gain is proven: {model_name or 'the model'} is worse than {baseline} on test "
            f"({scores}, p = {p_value:.3f})."
        )
    if after <= copy:
        return f"No useful gain is proven: {scores}, but copying the source scores {copy:.1f}."
    return (
        f"{model_name or 'The model'} is better than {baseline}: {scores} ({after - before:+.1f}, p = {p_value:.3f})."
    )
