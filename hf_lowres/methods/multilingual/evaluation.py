"""Dev evaluation of a multilingual model, including directions without references."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hf_lowres.corpus.table import Corpus
from hf_lowres.methods.round_trip import TranslateFunction, translate_round_trip
from hf_lowres.metrics.off_target import compute_off_target_rates, sample_texts_by_language
from hf_lowres.metrics.scores import compute_score
from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.identification import LanguageIdentifier
from hf_lowres.text.languages import Direction

# Approximate number of translated dev sentences across all directions.
_TOTAL_SENTENCES = 3000
_MIN_SENTENCES_PER_DIRECTION = 100


class MultilingualDevSet:
    """A dev sample for each direction: its dev pairs, or else any dev sentences in its source language.

    Args:
        dev_pairs: Dev pairs by direction.
        directions: Directions to evaluate.
    """

    def __init__(self, dev_pairs: Mapping[Direction, Corpus], directions: Collection[Direction]) -> None:
        # A direction without references is translated twice, as a round trip.
        translation_count = sum(1 if direction in dev_pairs else 2 for direction in directions)
        sample_size = max(_TOTAL_SENTENCES // translation_count, _MIN_SENTENCES_PER_DIRECTION)
        self._directions = directions
        self._pairs = {
            direction: pairs.take(sample_by_stride(range(len(pairs)), sample_size))
            for direction, pairs in dev_pairs.items()
        }
        texts = {
            language: list(dict.fromkeys(sentences))
            for language, sentences in sample_texts_by_language(dev_pairs.values()).items()
        }
        self._sources: dict[Direction, Sequence[str]] = {}
        for direction in directions:
            if direction.src not in texts:
                continue
            if direction in dev_pairs:
                self._sources[direction] = self._pairs[direction].sources
            else:
                self._sources[direction] = sample_by_stride(texts[direction.src], sample_size)

    def __len__(self) -> int:
        return sum(map(len, self._sources.values()))

    def compute_metrics(
        self, translate: TranslateFunction, metric_name: str, identifier: LanguageIdentifier | None
    ) -> dict[str, dict[str, Any]]:
        """Evaluate every direction.

        Args:
            translate: Translates sentences in a direction.
            metric_name: Metric of the `score` and `round_trip` values.
            identifier: Language identifier for the off-target rates.

        Returns:
            Metrics by direction: the off-target rates, and `score` if the direction has references, or else
            `round_trip` if the model supports the reverse direction.
        """
        metrics = {}
        for direction, sources in self._sources.items():
            scores = {}
            if direction in self._pairs:
                hypotheses = translate(sources, direction)
                scores["score"] = compute_score(metric_name, hypotheses, self._pairs[direction].targets, direction.tgt)
            elif direction.reversed in self._directions:
                hypotheses, reconstructions = translate_round_trip(sources, direction, translate)
                scores["round_trip"] = compute_score(metric_name, reconstructions, sources, direction.src)
            else:
                hypotheses = translate(sources, direction)
            metrics[str(direction)] = compute_off_target_rates(hypotheses, direction, identifier) | scores
        return metrics


def compute_direction_score(metrics: Mapping[str, Any]) -> float:
    """Compute one direction's checkpoint selection score: `score`, or else `round_trip * (1 - off_target)`.

    Copying the source yields a perfect round trip, so the round-trip score is discounted by the off-target rate.

    Args:
        metrics: One direction's entry in the result of `MultilingualDevSet.compute_metrics`.
    """
    if "score" in metrics:
        return metrics["score"]
    return metrics.get("round_trip", 100) * (1 - metrics["off_target"])
