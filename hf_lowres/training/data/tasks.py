"""Training tasks: tokenized sentence pairs for one model in one direction."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Protocol

import numpy as np

from hf_lowres.errors import UserError
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.progress import create_progress_bar
from hf_lowres.training.data.ragged_array import RaggedArray

MAIN_MODEL = "model"
REVERSE_MODEL = "reverse"
TRANSLATION_TASK = "translation"
_CHUNK_SIZE = 10_000


class Augmentation(Protocol):
    """A random transformation of an encoded pair."""

    def __call__(
        self, source: np.ndarray, target: np.ndarray, generator: np.random.Generator, /
    ) -> tuple[np.ndarray, np.ndarray]: ...

    def sample_soft_replacement(self, source: np.ndarray, generator: np.random.Generator, /) -> Any:
        """Return the `positions` in `source` whose embeddings become mixtures, with their `ids` and `weights`."""

    def get_used_ids(self) -> Iterable[int]:
        """Return the token ids that the transformation may introduce."""


@dataclass(eq=False)
class Task:
    """A tokenized dataset and the way it is sampled.

    Args:
        tokenizer: The tokenizer of the task's direction.
        sources: The encoded sources.
        targets: The encoded targets.
        weights: The loss weight of each pair.
        name: The name by which objectives select the task's batches.
        model: The name of the network that is trained on it.
        overlong_indices: The indices, in the original text, of the pairs that exceed the model's maximum length.
        sampling_ratio: The task's batch size as a fraction of the schedule's `update_size`.
        noise: Corrupts a source each time that it is sampled.
        augmentation: Transforms both sides of a pair each time that it is sampled.
        mirrored_task: A task with the same pairs. This task's batches then have the same indices as that task's.
        domains: The domain index of each pair, or -1 if it is unknown.
        tags: The token ids of each domain's tag, if sources are to be tagged.
        epoch_fractions: For each epoch, the leading fraction of the pairs that it uses. The last value then repeats.
        pass_count: How many times the sequences cover the original text. An epoch is a sample that covers it once.
    """

    tokenizer: TranslationTokenizer
    sources: RaggedArray
    targets: RaggedArray
    weights: np.ndarray
    name: str = TRANSLATION_TASK
    model: str = MAIN_MODEL
    overlong_indices: Sequence[int] = ()
    sampling_ratio: float = 1.0
    noise: Callable[[np.ndarray, np.random.Generator], np.ndarray] | None = None
    augmentation: Augmentation | None = None
    mirrored_task: "Task | None" = None
    domains: np.ndarray | None = None
    tags: Sequence[Sequence[int]] = ()
    epoch_fractions: Sequence[float] = (1.0,)
    pass_count: float = 1.0

    @classmethod
    def from_text(
        cls,
        tokenizer: TranslationTokenizer,
        sources: Sequence[str],
        targets: Sequence[str],
        weights: Iterable[float] | None = None,
        name: str = TRANSLATION_TASK,
        model: str = MAIN_MODEL,
        target_tokenizer: TranslationTokenizer | None = None,
    ) -> "Task":
        """Tokenize sentence pairs. Overlong pairs are dropped and listed in `overlong_indices`, never truncated.

        Args:
            tokenizer: The tokenizer of the task's direction.
            sources: The source sentences.
            targets: The target sentences.
            weights: The loss weight of each pair. Defaults to 1.
            name: See `Task`.
            model: See `Task`.
            target_tokenizer: Encodes the targets. Defaults to `tokenizer`.
        """
        target_tokenizer = target_tokenizer or tokenizer
        max_length = min(tokenizer.spec.max_tokens, target_tokenizer.spec.max_tokens)
        source_chunks = []
        target_chunks = []
        keep_mask: list[bool] = []
        with create_progress_bar("Tokenizing", len(sources), " pairs") as progress_bar:
            for start in range(0, len(sources), _CHUNK_SIZE):
                chunk = slice(start, start + _CHUNK_SIZE)
                encoded_sources = tokenizer.encode_sources(sources[chunk])
                pairs = list(zip(encoded_sources, target_tokenizer.encode_targets(targets[chunk]), strict=True))
                keep_mask += [max(map(len, pair)) <= max_length for pair in pairs]
                kept_pairs = [pair for pair, is_kept in zip(pairs, keep_mask[chunk], strict=True) if is_kept]
                source_chunks.append(RaggedArray.from_sequences([source for source, _ in kept_pairs]))
                target_chunks.append(RaggedArray.from_sequences([target for _, target in kept_pairs]))
                progress_bar.update(len(pairs))
        if not any(keep_mask):
            raise UserError(f"No training pair fits the model's {max_length} tokens. Give pairs of sentences.")
        # Each side's chunks are freed as soon as they are concatenated, which lowers peak memory.
        source_ids = RaggedArray.concatenate(source_chunks)
        source_chunks.clear()
        target_ids = RaggedArray.concatenate(target_chunks)
        target_chunks.clear()
        all_weights = np.ones(len(keep_mask), np.float32) if weights is None else np.fromiter(weights, np.float32)
        overlong_indices = [index for index, is_kept in enumerate(keep_mask) if not is_kept]
        return cls(tokenizer, source_ids, target_ids, all_weights[keep_mask], name, model, overlong_indices)

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of source and target tokens of each pair."""
        return self.sources.lengths + self.targets.lengths

    @cached_property
    def source_ratio(self) -> float:
        """Source tokens per target token."""
        return float(self.sources.lengths.sum() / self.targets.lengths.sum())

    @property
    def epoch_ratio(self) -> float:
        """The ratio of this task's size to the amount of data, over all tasks, that is sampled in one of its epochs."""
        return self.sampling_ratio * self.pass_count

    def get_used_ids(self) -> np.ndarray:
        """Return the sorted token ids that can occur in the task's batches."""
        extra_ids = [self.tokenizer.special_ids.decoder_start_id, *chain.from_iterable(self.tags)]
        if self.noise:
            extra_ids.append(self.tokenizer.spec.vocabulary.unk_id)
        if self.augmentation:
            extra_ids += self.augmentation.get_used_ids()
        return np.unique(np.concatenate([self.sources.get_unique_ids(), self.targets.get_unique_ids(), extra_ids]))

    def compute_unknown_fraction(self) -> float:
        """Return the fraction of pairs that contain an unknown token."""
        unk_id = self.tokenizer.spec.vocabulary.unk_id
        return float((self.sources.contains_token(unk_id) | self.targets.contains_token(unk_id)).mean())
