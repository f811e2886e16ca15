"""On-the-fly augmentation: subword regularization, SwitchOut and soft contextual replacement."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hf_lowres.lexicon.substitution_model import SubstitutionModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.inputs import SentencePairs
from hf_lowres.training.data.noise import create_word_splitter
from hf_lowres.training.data.ragged_array import RaggedArray
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.extensions.base import TrainingExtension

_SEGMENTATION_COUNT = 8
_MAX_SUBWORD_LENGTH = 16
_MAX_SUBWORDS_PER_WORD = 10
_SUBSTITUTE_COUNT = 8

# A log-probability and the subwords.
_Segmentation = tuple[float, tuple[str, ...]]


class SoftReplacement(NamedTuple):
    """For some `positions` of a source, the `ids` whose embeddings are averaged there, and their `weights`."""

    positions: np.ndarray
    ids: np.ndarray
    weights: np.ndarray


def apply_switchout(
    ids: np.ndarray, replacement_ids: np.ndarray, temperature: float, generator: np.random.Generator
) -> np.ndarray:
    """SwitchOut (Wang et al., 2018): draw n with P(n) ∝ exp(-n / τ); replace each token with probability n / length."""
    weights = np.exp(-np.arange(len(ids) + 1) / temperature)
    count = generator.choice(len(weights), p=weights / weights.sum())
    return np.where(generator.random(len(ids)) * len(ids) < count, generator.choice(replacement_ids, len(ids)), ids)


def find_best_segmentations(word: str, scores: dict[str, float]) -> list[_Segmentation]:
    """Return the most probable segmentations of `word` under the unigram log-probabilities in `scores`."""
    best_by_prefix: list[list[_Segmentation]] = [[(0.0, ())]]
    for end in range(1, len(word) + 1):
        candidates = []
        for start in range(max(0, end - _MAX_SUBWORD_LENGTH), end):
            subword = word[start:end]
            if subword in scores:
                candidates += [(score + scores[subword], (*prefix, subword)) for score, prefix in best_by_prefix[start]]
        best_by_prefix.append(sorted(candidates, reverse=True)[:_SEGMENTATION_COUNT])
    return best_by_prefix[-1]


class SubwordSampler:
    """Samples each word's segmentation from its best ones, with P ∝ p^α (Kudo, 2018).

    Args:
        tokenizer (`TranslationTokenizer`):
            Provides the subwords.
        texts (`Iterable[np.ndarray]`):
            Token ids. p comes from their subword counts, so the method also works with a BPE tokenizer.
        alpha (`float`):
            α; lower values sample more uniformly.
    """

    def __init__(self, tokenizer: TranslationTokenizer, texts: Iterable[np.ndarray], alpha: float) -> None:
        vocabulary = tokenizer.spec.vocabulary
        self._split_words = create_word_splitter(tokenizer, split_subwords=False)
        words = [tuple(word.tolist()) for text in texts for word in self._split_words(text)]
        subwords = {index: token for token, index in vocabulary.ids.items() if token not in vocabulary.special_tokens}
        counts = np.bincount([index for word in words for index in word], minlength=max(subwords) + 1) + 0.1
        log_probabilities = np.log(counts / counts.sum()).tolist()
        scores = {subword: log_probabilities[index] for index, subword in subwords.items()}
        # For each unit, the ids of its segmentations and their cumulative probabilities.
        self._segmentations: dict[tuple[int, ...], tuple[list, Any]] = {}
        for word in set(words):
            # In text without spaces, each subword is segmented on its own.
            units = [word] if len(word) <= _MAX_SUBWORDS_PER_WORD else [(index,) for index in word]
            for unit in units:
                if unit in self._segmentations or not subwords.keys() >= set(unit):
                    continue
                if segmentations := find_best_segmentations("".join(subwords[index] for index in unit), scores):
                    weights = np.exp(alpha * (np.array([score for score, _ in segmentations]) - segmentations[0][0]))
                    ids = [[vocabulary.ids[subword] for subword in tokens] for _, tokens in segmentations]
                    self._segmentations[unit] = (ids, np.cumsum(weights) / weights.sum())

    def get_used_ids(self) -> list[int]:
        return [index for segmentations, _ in self._segmentations.values() for ids in segmentations for index in ids]

    def __call__(self, text: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        sampled_ids: list[int] = []
        for word_ids in self._split_words(text):
            word = tuple(word_ids.tolist())
            units = [word] if word in self._segmentations else [(index,) for index in word]
            for unit in units:
                segmentations, cumulative = self._segmentations.get(unit, ([unit], [1.0]))
                choice = int(np.searchsorted(cumulative, generator.random()))
                sampled_ids += segmentations[min(choice, len(segmentations) - 1)]
        return np.array(sampled_ids, np.int64)


class PairAugmenter:
    """Augments a task's pairs each time they are drawn. Tags and end-of-sequence tokens do not change.

    Args:
        args (`TranslationArguments`):
            Provides `switchout`, `piece_sampling` and `soft_words`.
        tokenizer (`TranslationTokenizer`):
            The task's tokenizer.
        sources (`RaggedArray`):
            The task's source ids.
        targets (`RaggedArray`):
            The task's target ids.
    """

    def __init__(
        self, args: TranslationArguments, tokenizer: TranslationTokenizer, sources: RaggedArray, targets: RaggedArray
    ) -> None:
        self._args = args
        self._tokenizer = tokenizer
        self._sources = sources
        self._targets = targets
        self._subword_sampler = None
        if args.piece_sampling:
            self._subword_sampler = SubwordSampler(tokenizer, self._iterate_source_texts(), args.piece_sampling)

    def _iterate_source_texts(self) -> Iterable[np.ndarray]:
        return (self._tokenizer.split_source(self._sources[index])[1] for index in range(len(self._sources.lengths)))

    @cached_property
    def _replacement_ids(self) -> list[np.ndarray]:
        """The text tokens that occur in the sources, and those in the targets."""
        special = self._tokenizer.special_ids
        special_ids = [*special.source_prefix, *special.source_suffix, *special.forced_ids, special.eos_id]
        return [np.setdiff1d(side.get_unique_ids(), special_ids) for side in (self._sources, self._targets)]

    @cached_property
    def _substitutes(self) -> SubstitutionModel:
        return SubstitutionModel(self._iterate_source_texts(), self._tokenizer.special_ids.eos_id)

    def get_used_ids(self) -> list[int]:
        return self._subword_sampler.get_used_ids() if self._subword_sampler else []

    def __call__(
        self, source: np.ndarray, target: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        prefix, source_text, suffix = self._tokenizer.split_source(source)
        if self._subword_sampler:
            resegmented = self._subword_sampler(source_text, generator)
            if len(prefix) + len(resegmented) + len(suffix) <= self._tokenizer.spec.max_tokens:
                source_text = resegmented
        if temperature := self._args.switchout:
            forced_ids, target_text, eos = np.split(target, [len(self._tokenizer.special_ids.forced_ids), -1])
            source_replacements, target_replacements = self._replacement_ids
            source_text = apply_switchout(source_text, source_replacements, temperature, generator)
            target_text = apply_switchout(target_text, target_replacements, temperature, generator)
            target = np.concatenate([forced_ids, target_text, eos])
        return np.concatenate([prefix, source_text, suffix]), target

    def sample_soft_replacement(self, source: np.ndarray, generator: np.random.Generator) -> SoftReplacement | None:
        """Soft contextual replacement (Gao et al., 2019). Positions count from the end, so tags do not shift them."""
        if not self._args.soft_words:
            return None
        prefix, text, _ = self._tokenizer.split_source(source)
        positions = np.flatnonzero(generator.random(len(text)) < self._args.soft_words)
        ids = np.repeat(text[positions, None], _SUBSTITUTE_COUNT, axis=1)
        weights = np.zeros((len(positions), _SUBSTITUTE_COUNT), np.float32)
        for row, position in enumerate(positions.tolist()):
            substitutes, probabilities = (
                column[:_SUBSTITUTE_COUNT] for column in self._substitutes.find_substitutes(text, position)
            )
            if len(substitutes):
                ids[row, : len(substitutes)] = substitutes
                weights[row, : len(substitutes)] = probabilities / probabilities.sum()
            else:
                weights[row, 0] = 1
        return SoftReplacement(positions + len(prefix) - len(source), ids, weights)


class AugmentationExtension(TrainingExtension):
    """Implements `switchout`, `piece_sampling` and `soft_words`."""

    def transform_task(self, task: Task, pairs: SentencePairs) -> Task:
        if self.args.switchout or self.args.piece_sampling or self.args.soft_words:
            task.augmentation = PairAugmenter(self.args, task.tokenizer, task.sources, task.targets)
        return task
