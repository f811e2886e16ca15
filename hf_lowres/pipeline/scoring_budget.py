"""Sizing the dev and test samples to `minutes`, so that most of a run's time is spent on training."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hf_lowres import processes
from hf_lowres.corpus.table import Corpus
from hf_lowres.decoding.backend_loading import load_inference_model
from hf_lowres.metrics.scores import MIN_PAIRS_FOR_SIGNIFICANCE
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.pipeline.clock import BEAM_SEARCH_COST
from hf_lowres.pipeline.held_out_evaluator import HeldOutEvaluator
from hf_lowres.pipeline.held_out_samples import rank_pairs, sample_pairs
from hf_lowres.pipeline.preparation import PreparedRun
from hf_lowres.pipeline.scoring import CorpusTranslator
from hf_lowres.pipeline.stage import State

# Fractions of the run's time for one model's translation of the test sets, and for all dev evaluations.
TEST_TIME_RATIO = 0.04
DEV_TIME_RATIO = 0.06
MIN_TEST_PAIRS = MIN_PAIRS_FOR_SIGNIFICANCE
MIN_DEV_PAIRS = 50
# A sample grows by a factor in this range, because the speed measured on a small sample is imprecise.
_MIN_GROWTH, _MAX_GROWTH = 1.1, 4
# Beam search per byte of a pair, relative to a float32 forward pass per position. It is 0.43 for t5-small on German;
# a language that is new to the tokenizer has more tokens per byte.
_DECODING_TO_FORWARD_RATIO = 0.6
_PROBE_SHAPE = (4, 24)


@dataclass(frozen=True)
class SampleLimits:
    """How many pairs of each dev set and each test set are scored; `None` is all."""

    max_dev_pairs: int | None
    max_test_pairs: int | None

    def to_dict(self) -> dict[str, int | None]:
        """Return the limits under their recipe keys, which samples.json has too."""
        return {"max_dev_pairs": self.max_dev_pairs, "max_test_pairs": self.max_test_pairs}

    @classmethod
    def from_dict(cls, content: dict[str, int | None]) -> Self:
        """Return the limits in `content`, a result of `to_dict`."""
        return cls(content["max_dev_pairs"], content["max_test_pairs"])


def fit_sample_limits(
    prepared: PreparedRun, evaluator: HeldOutEvaluator, initial_state: State, budget_seconds: float
) -> SampleLimits:
    """Choose the limits that the recipe leaves unset, from the starting model's speed. No score is computed.

    Args:
        prepared (`PreparedRun`):
            The recipe and its splits.
        evaluator (`HeldOutEvaluator`):
            The test sets. It caches the translations that measure the speed, for reuse in scoring.
        initial_state (`State`):
            The starting models.
        budget_seconds (`float`):
            The working time of the whole run.
    """
    recipe = prepared.recipe
    test_sets = list(evaluator.get_full_sets().values())
    dev_sets = [direction_splits.dev for direction_splits in prepared.splits.all_directions]
    test_seconds = TEST_TIME_RATIO * budget_seconds
    max_test_pairs = recipe.max_test_pairs
    if direction := next((corpus.direction for corpus in test_sets if evaluator.has_baseline(corpus.direction)), None):
        translator = evaluator.get_baseline_translator(initial_state, direction)
        timed_sets = [corpus for corpus in test_sets if corpus.direction == direction]
        if max_test_pairs:
            seconds_per_byte = _time_sample(translator, timed_sets, max_test_pairs)
        else:
            max_test_pairs, seconds_per_byte = _grow_test_sample(translator, timed_sets, test_sets, test_seconds)
    else:
        seconds_per_byte = processes.on_main(lambda: estimate_seconds_per_byte(initial_state.model))
        max_test_pairs = max_test_pairs or find_limit(test_sets, test_seconds, seconds_per_byte, MIN_TEST_PAIRS)

    # Each training evaluates its initial and final weights. Two more cover a checkpoint and the averaged weights.
    evaluation_count = 2 + 2 * sum(stage.training_count for stage in recipe.stages.values())
    dev_seconds = DEV_TIME_RATIO * budget_seconds / evaluation_count
    if recipe.last_stage.capabilities.is_multilingual:
        dev_seconds *= sum(map(bool, dev_sets)) / len(prepared.directions)
    max_dev_pairs = recipe.max_dev_pairs or find_limit(
        dev_sets, dev_seconds, seconds_per_byte / BEAM_SEARCH_COST, MIN_DEV_PAIRS
    )
    return SampleLimits(max_dev_pairs, max_test_pairs)


def find_limit(sets: Sequence[Corpus], seconds: float, seconds_per_byte: float, min_pairs: int) -> int | None:
    """Return the largest sample size at which `sets` are translated within `seconds`, or `None` if all pairs are.

    Args:
        sets (`Sequence[Corpus]`):
            The sets that share the time and the limit.
        seconds (`float`):
            The time for translating each sample once.
        seconds_per_byte (`float`):
            Decoding time per UTF-8 byte of source and reference.
        min_pairs (`int`):
            Lower bound of the result.
    """
    bytes_by_rank = np.zeros(max(map(len, sets), default=0))
    for corpus in filter(None, sets):
        bytes_by_rank[: len(corpus)] += _count_bytes(corpus)[rank_pairs(corpus)]
    limit = max(int((np.cumsum(bytes_by_rank) * seconds_per_byte <= seconds).sum()), min_pairs)
    return limit if limit < len(bytes_by_rank) else None


def estimate_seconds_per_byte(model: ModelDirectory) -> float:
    """Estimate the decoding time of a `model` that cannot translate the run's direction yet, from a forward pass."""
    import torch

    network = load_inference_model(model).architecture.model
    token_ids = torch.ones(_PROBE_SHAPE, dtype=torch.long, device=network.device)

    @torch.no_grad()
    def time_forward_pass() -> float:
        start_time = time.monotonic()
        network(input_ids=token_ids, decoder_input_ids=token_ids).logits.sum().item()
        return time.monotonic() - start_time

    # The first pass includes the device's initialization.
    forward_seconds = min(time_forward_pass(), time_forward_pass())
    return _DECODING_TO_FORWARD_RATIO * forward_seconds / math.prod(_PROBE_SHAPE)


def _grow_test_sample(
    translator: CorpusTranslator, timed_sets: Sequence[Corpus], test_sets: Sequence[Corpus], seconds: float
) -> tuple[int | None, float]:
    """Translate growing samples of `timed_sets`. Return the limit for all `test_sets`, and the seconds per byte."""
    limit = MIN_TEST_PAIRS
    while True:
        seconds_per_byte = _time_sample(translator, timed_sets, limit)
        affordable_limit = find_limit(test_sets, seconds, seconds_per_byte, limit)
        if limit >= max(map(len, timed_sets)):
            return affordable_limit, seconds_per_byte
        if affordable_limit is None:
            limit *= _MAX_GROWTH
        elif affordable_limit >= _MIN_GROWTH * limit:
            limit = min(affordable_limit, _MAX_GROWTH * limit)
        else:
            return limit, seconds_per_byte


def _time_sample(translator: CorpusTranslator, sets: Sequence[Corpus], max_pairs: int) -> float:
    """Return the main process's seconds per byte. Whatever `translator` has translated must be part of this sample."""
    samples = [sample_pairs(corpus, max_pairs) for corpus in sets]
    translator.translate_sets(samples)
    byte_count = sum(int(_count_bytes(sample).sum()) for sample in samples)
    return processes.on_main(lambda: translator.decoding_seconds) / max(byte_count, 1)


def _count_bytes(corpus: Corpus) -> np.ndarray:
    """Return each pair's UTF-8 length, which correlates with its token count in any script."""
    return np.array([len(source.encode()) + len(target.encode()) for source, target in zip(*corpus.sides, strict=True)])
