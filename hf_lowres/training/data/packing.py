"""Sequence packing: several sentence pairs share a row, so that a random sample needs almost no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_lowres.text.languages import Direction
from hf_lowres.training.data.fixed_shapes import assign_fixed_rows
from hf_lowres.training.data.tasks import Task

# Longer rows waste less computation on padding, and more on masked attention between different pairs.
_TOKENS_PER_ROW = 96
_MAX_SWAP_ROUNDS = 30
# The fraction of sources without their domain tag. The model thus works untagged, and a discriminator needs the text.
_DOMAIN_TAG_DROPOUT = 0.25


@dataclass(frozen=True)
class PackedSequences:
    """The sources or the targets of a batch, concatenated into rows.

    Args:
        ids: Token ids of shape `(row_count, length)`.
        pair_indices: For each token, the index of its pair in the batch, or -1 for padding.
        positions: For each token, its position in its sentence.
        embedding_mixtures: Empty, or three tensors: the flat indices of the tokens whose embedding is replaced with a
            weighted mean, the token ids to average, and their weights.
    """

    ids: Tensor
    pair_indices: Tensor
    positions: Tensor
    embedding_mixtures: tuple[Tensor, ...] = ()

    def to(self, device: torch.device) -> "PackedSequences":
        tensors = self.ids, self.pair_indices, self.positions, *self.embedding_mixtures
        ids, pair_indices, positions, *mixtures = (tensor.to(device, non_blocking=True) for tensor in tensors)
        return PackedSequences(ids, pair_indices, positions, tuple(mixtures))

    def pad_to_multiple(self, multiple: int) -> "PackedSequences":
        """Return a copy whose row length is divisible by `multiple`."""
        padding = (0, -self.ids.shape[1] % multiple)
        mixtures = self.embedding_mixtures
        if mixtures:
            mixtures = (self.shift_indices(mixtures[0], multiple), *mixtures[1:])
        return PackedSequences(
            pad(self.ids, padding), pad(self.pair_indices, padding, value=-1), pad(self.positions, padding), mixtures
        )

    def shift_indices(self, flat_indices: Tensor, multiple: int) -> Tensor:
        """Convert `flat_indices` of these rows to those of the result of `pad_to_multiple(multiple)`."""
        length = self.ids.shape[1]
        return flat_indices + flat_indices // length * (-length % multiple)


@dataclass(frozen=True)
class Batch:
    """Packed sentence pairs of one task.

    Args:
        task: The task's name.
        model: The name of the network that processes the batch.
        direction: The translation direction.
        indices: The index of each pair in the task.
        weights: The loss weight of each pair.
        source: The encoder inputs.
        target: The decoder inputs.
        label_indices: For each label, the index in the flattened `target` at which it is predicted.
        labels: The target token ids, without padding and forced tokens.
        token_count: The number of source and target tokens, without padding.
        is_filler: Whether the batch has no effect on the loss. A step with fewer pairs than shards needs such batches,
            because every process must run a backward pass.
        domains: The domain index of each pair, or -1 if it is unknown or the source contains its tag. An array, except
            in a static batch, which holds a tensor.
    """

    task: str
    model: str
    direction: Direction
    indices: np.ndarray
    weights: Tensor
    source: PackedSequences
    target: PackedSequences
    label_indices: Tensor
    labels: Tensor
    token_count: int
    is_filler: bool = False
    domains: Any = None

    @property
    def sentence_count(self) -> int:
        return len(self.indices)

    @property
    def label_pair_indices(self) -> Tensor:
        """For each label, the index of its pair in the batch."""
        return self.target.pair_indices.flatten()[self.label_indices]

    def to(self, device: torch.device) -> "Batch":
        return replace(
            self,
            weights=self.weights.to(device, non_blocking=True),
            label_indices=self.label_indices.to(device, non_blocking=True),
            labels=self.labels.to(device, non_blocking=True),
            source=self.source.to(device),
            target=self.target.to(device),
        )

    def pad_to_multiple(self, multiple: int) -> "Batch":
        """Return a copy whose row lengths are divisible by `multiple`."""
        return replace(
            self,
            source=self.source.pad_to_multiple(multiple),
            target=self.target.pad_to_multiple(multiple),
            label_indices=self.target.shift_indices(self.label_indices, multiple),
        )


def assign_rows(lengths: np.ndarray) -> np.ndarray:
    """Assign pairs to rows greedily: the longest first, each to the row whose longer side then stays shortest.

    Args:
        lengths: Source and target lengths, of shape `(pair_count, 2)`.

    Returns:
        The row index of each pair.
    """
    totals = lengths.sum(axis=0)
    row_count = max(1, int(min(totals.max() / _TOKENS_PER_ROW, *(totals / lengths.max(axis=0)))))
    relative_lengths = lengths / totals
    row_loads = np.zeros((row_count, 2))
    row_indices = np.empty(len(lengths), np.int64)
    for pair_index in np.argsort(-relative_lengths.sum(axis=1), kind="stable"):
        row = (row_loads + relative_lengths[pair_index]).max(axis=1).argmin()
        row_indices[pair_index] = row
        row_loads[row] += relative_lengths[pair_index]
    _balance_rows(relative_lengths, row_indices, row_loads)
    return np.unique(row_indices, return_inverse=True)[1]


def _balance_rows(lengths: np.ndarray, row_indices: np.ndarray, row_loads: np.ndarray) -> None:
    """Swap pairs out of each side's longest row, in place, while that lowers the sum of squared row lengths."""
    for _ in range(_MAX_SWAP_ROUNDS):
        has_swapped = False
        for row in row_loads.argmax(axis=0):
            row_pairs = np.flatnonzero(row_indices == row)
            differences = lengths[row_pairs, None] - lengths
            gains = (differences * (row_loads[row] - row_loads[row_indices] - differences)).sum(axis=2)
            outgoing, incoming = np.unravel_index(gains.argmax(), gains.shape)
            if gains[outgoing, incoming] > 1e-12:
                other_row = row_indices[incoming]
                row_loads[row] -= differences[outgoing, incoming]
                row_loads[other_row] += differences[outgoing, incoming]
                row_indices[row_pairs[outgoing]] = other_row
                row_indices[incoming] = row
                has_swapped = True
        if not has_swapped:
            return


def _pack_sequences(
    sequences: list[np.ndarray], row_indices: np.ndarray, pad_id: int, shape: tuple[int, int] | None = None
) -> tuple[PackedSequences, np.ndarray]:
    """Return the packed rows and each token's flat index in them. `shape` defaults to the smallest that fits."""
    lengths = np.fromiter(map(len, sequences), np.int64)
    row_lengths = np.zeros(row_indices.max() + 1, np.int64)
    start_columns = np.empty_like(lengths)
    for pair_index, row in enumerate(row_indices):
        start_columns[pair_index] = row_lengths[row]
        row_lengths[row] += lengths[pair_index]
    row_count, row_length = shape or (len(row_lengths), int(row_lengths.max()))
    pair_indices = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(pair_indices)) - (np.cumsum(lengths) - lengths)[pair_indices]
    flat_indices = (row_indices * row_length + start_columns)[pair_indices] + positions

    def scatter_values(values: np.ndarray, fill_value: int) -> Tensor:
        flat_values = np.full(row_count * row_length, fill_value, np.int64)
        flat_values[flat_indices] = values
        return torch.from_numpy(flat_values).view(row_count, row_length)

    ids = scatter_values(np.concatenate(sequences), pad_id)
    return PackedSequences(ids, scatter_values(pair_indices, -1), scatter_values(positions, 0)), flat_indices


def pack_batch(task: Task, indices: np.ndarray, seed: Sequence[int] = (), fixed_shape: bool = False) -> Batch:
    """Apply a task's noise, augmentation and domain tags to some of its pairs, and pack them.

    Args:
        task: The task.
        indices: The indices of the pairs. An empty array gives a filler batch.
        seed: Combined with each pair's index, so that its random changes do not depend on the rest of the batch.
            Without a seed, augmentation is skipped.
        fixed_shape: Whether to use one of the few shapes of `assign_fixed_rows`.
    """
    if not len(indices):
        shortest_pair = np.array([task.sizes.argmin()])
        return replace(pack_batch(task, shortest_pair, (), fixed_shape), token_count=0, is_filler=True)
    sources = [task.sources[index] for index in indices]
    targets = [task.targets[index] for index in indices]
    if task.noise:
        sources = [
            task.noise(ids, np.random.default_rng([*seed, index])) for ids, index in zip(sources, indices, strict=True)
        ]
    soft_replacements = []
    if task.augmentation and seed:
        for batch_index, index in enumerate(indices):
            generator = np.random.default_rng([*seed, index, 2])
            source, target = task.augmentation(sources[batch_index], targets[batch_index], generator)
            sources[batch_index] = source
            targets[batch_index] = target
            soft_replacements.append(task.augmentation.sample_soft_replacement(source, generator))
    domains = None if task.domains is None else task.domains[indices]
    if task.tags and domains is not None:
        tag_position = len(task.tokenizer.special_ids.source_prefix)
        for batch_index in np.flatnonzero(domains >= 0).tolist():
            tagged_source = np.insert(sources[batch_index], tag_position, task.tags[domains[batch_index]])
            keeps_tag = np.random.default_rng([*seed, indices[batch_index], 1]).random() >= _DOMAIN_TAG_DROPOUT
            if keeps_tag and len(tagged_source) <= task.tokenizer.spec.max_tokens:
                sources[batch_index] = tagged_source
                domains[batch_index] = -1
    batch = pack_ids(task, sources, targets, indices, task.weights[indices], fixed_shape)
    if any(soft_replacements):
        batch = replace(batch, source=_add_embedding_mixtures(batch.source, soft_replacements))
    return replace(batch, domains=domains)


def _add_embedding_mixtures(source: PackedSequences, soft_replacements: Sequence[Any]) -> PackedSequences:
    pair_indices = source.pair_indices.numpy().reshape(-1)
    flat_indices = [
        np.flatnonzero(pair_indices == index)[replacement.positions]
        for index, replacement in enumerate(soft_replacements)
    ]
    ids = [replacement.ids for replacement in soft_replacements]
    weights = [replacement.weights for replacement in soft_replacements]
    mixtures = tuple(torch.from_numpy(np.concatenate(arrays)) for arrays in (flat_indices, ids, weights))
    return replace(source, embedding_mixtures=mixtures)


def pack_ids(
    task: Task,
    sources: list[np.ndarray],
    targets: list[np.ndarray],
    indices: np.ndarray,
    weights: np.ndarray,
    fixed_shape: bool = False,
) -> Batch:
    """Pack arbitrary encoded pairs for a task's model and direction.

    Args:
        task: Supplies the name, the model and the special tokens.
        sources: The token ids of each source, as from `encode_sources`.
        targets: The token ids of each target, as from `encode_targets`.
        indices: The value of `Batch.indices`.
        weights: The loss weight of each pair.
        fixed_shape: Whether to use one of the few shapes of `assign_fixed_rows`.
    """
    special_ids = task.tokenizer.special_ids
    lengths = np.array([(len(source), len(target)) for source, target in zip(sources, targets, strict=True)])
    source_shape = target_shape = None
    if fixed_shape:
        row_indices, shape = assign_fixed_rows(lengths, task.source_ratio)
        source_shape = (shape.row_count, shape.source_length)
        target_shape = (shape.row_count, shape.target_length)
    else:
        row_indices = assign_rows(lengths)
    source, _ = _pack_sequences(sources, row_indices, special_ids.eos_id, source_shape)
    decoder_inputs = [np.append(special_ids.decoder_start_id, ids[:-1]) for ids in targets]
    target, flat_indices = _pack_sequences(decoder_inputs, row_indices, special_ids.eos_id, target_shape)
    # A forced language tag is a decoder input, but not a label.
    label_mask = target.positions.numpy().reshape(-1)[flat_indices] >= len(special_ids.forced_ids)
    return Batch(
        task.name,
        task.model,
        task.tokenizer.direction,
        indices,
        torch.from_numpy(weights),
        source,
        target,
        label_indices=torch.from_numpy(flat_indices[label_mask]),
        labels=torch.from_numpy(np.concatenate(targets)[label_mask]),
        token_count=int(lengths.sum()),
    )
