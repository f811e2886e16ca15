"""Reference-free model selection and failure detection by round-trip translation (Lample et al., 2018)."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from hf_lowres.methods.round_trip import TranslateFunction, translate_round_trip
from hf_lowres.metrics.off_target import compute_off_target_rates
from hf_lowres.metrics.scores import compute_score
from hf_lowres.text.identification import LanguageIdentifier
from hf_lowres.text.languages import Direction

# For each metric in [0, 1]: the threshold above which a direction has failed, and the message template.
_FAILURE_THRESHOLDS = {
    "repeated": (0.5, "has collapsed: {:.0%} of its translations are duplicates"),
    "copied": (0.7, "copies its source: its translations have {:.0%} BLEU against it"),
    "off_target": (0.7, "generates {:.0%} of its translations in the wrong language"),
}


def compute_round_trip_metrics(
    sentences: Sequence[str],
    direction: Direction,
    translate: TranslateFunction,
    preprocess: TranslateFunction,
    identifier: LanguageIdentifier | None,
) -> dict[str, float]:
    """Translate `sentences` in `direction` and back, and evaluate both translations.

    Args:
        sentences: Monolingual sentences in `direction.src`.
        direction: Direction of the first translation.
        translate: Translates sentences in a direction.
        preprocess: Applies the model's source preprocessing, such as anchoring.
        identifier: Language identifier. If `None`, the off-target rate is 0.

    Returns:
        `round_trip`, the BLEU of the reconstructions; and for the first translations, in [0, 1]: `copied`, their BLEU
        against the sources, `off_target`, the off-target rate, and `repeated`, the rate of duplicates.
    """
    hypotheses, reconstructions = translate_round_trip(sentences, direction, translate)
    reconstructions = preprocess(reconstructions, direction)
    sources = preprocess(sentences, direction)
    return {
        "round_trip": compute_score("bleu", reconstructions, sources, direction.src),
        "copied": compute_score("bleu", hypotheses, sources, direction.src) / 100,
        "off_target": compute_off_target_rates(hypotheses, direction, identifier)["off_target"] if identifier else 0.0,
        "repeated": 1 - len(set(hypotheses)) / len(set(sources)),
    }


def compute_round_trip_score(metrics_by_direction: Mapping[str, Mapping[str, float]]) -> float:
    """Compute the checkpoint selection score: the mean over directions of `round_trip * (1 - max(copied, off_target))`.

    Copying the source yields a perfect round trip, so the score is discounted if the first step does not translate.

    Args:
        metrics_by_direction: The result of `compute_round_trip_metrics` for each direction.
    """
    return fmean(
        metrics["round_trip"] * (1 - max(metrics["copied"], metrics["off_target"]))
        for metrics in metrics_by_direction.values()
    )


def find_failure_reason(metrics_by_direction: Mapping[str, Mapping[str, float]]) -> str | None:
    """Describe the first metric that exceeds its failure threshold, or return `None` if there is none."""
    for name, (threshold, template) in _FAILURE_THRESHOLDS.items():
        for direction, metrics in metrics_by_direction.items():
            if metrics[name] > threshold:
                return f"{direction} {template.format(metrics[name])}"
    return None
