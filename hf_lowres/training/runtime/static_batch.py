"""Batches in which the size of every tensor follows from the shape of the rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_lowres.training.data.packing import Batch, PackedSequences

# With sentences of at least this mean length, the number of pair slots depends on the shape of the rows alone.
_TOKENS_PER_PAIR_SLOT = 8


def pad_to_static_size(batch: Batch) -> Batch:
    """Add label slots and pair slots of weight zero, which change neither the loss nor its gradient.

    Args:
        batch (`Batch`):
            A batch that was packed with `fixed_shape=True`.

    Returns:
        `Batch`: A batch with one label slot for each target position. Its `domains` are a tensor, and its `indices`
        are placeholders. Count tokens and sentences on the original.
    """
    label_slot_count = batch.target.ids.numel()
    # Padding has the pair index -1, so the last slot must stay empty.
    pair_slot_count = max(label_slot_count // _TOKENS_PER_PAIR_SLOT, 1 << batch.sentence_count.bit_length())
    label_padding = (0, label_slot_count - len(batch.labels))
    pair_padding = (0, pair_slot_count - batch.sentence_count)
    domains = None if batch.domains is None else pad(torch.as_tensor(batch.domains).long(), pair_padding, value=-1)
    return replace(
        batch,
        indices=np.zeros(pair_slot_count, np.int64),
        weights=pad(batch.weights, pair_padding),
        label_indices=pad(batch.label_indices, label_padding, value=batch.target.ids.shape[1] - 1),
        labels=pad(batch.labels, label_padding, value=int(batch.labels[-1])),
        domains=domains,
    )


def map_tensors(batch: Batch, function: Callable[[Tensor], Tensor]) -> Batch:
    """Return a static batch whose tensors are the results of `function`."""
    source, target = (
        PackedSequences(function(side.ids), function(side.pair_indices), function(side.positions))
        for side in (batch.source, batch.target)
    )
    return replace(
        batch,
        source=source,
        target=target,
        weights=function(batch.weights),
        label_indices=function(batch.label_indices),
        labels=function(batch.labels),
        domains=None if batch.domains is None else function(batch.domains),
    )


def list_tensors(batch: Batch) -> list[Tensor]:
    """Return the tensors of a static batch, in a fixed order."""
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(batch, collect)
    return tensors


def pin_for_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a host tensor that can be copied to `device` without making the host wait."""
    return tensor.pin_memory() if device.type == "cuda" else tensor
