"""Row assignment that gives the batches of a task a few distinct shapes, so that each shape needs one CUDA graph.

The shape depends on the task and the batch alone. Dropout masks depend on the shape, so a resumed run gets the same.
"""

from typing import NamedTuple

import numpy as np

# One tile of the fused attention kernels.
MIN_ROW_LENGTH = 128
# The attention kernels copy a mask whose rows are not aligned to this many values.
_ROW_ALIGNMENT = 8
# Row counts between two consecutive powers of two.
_ROW_COUNTS_PER_OCTAVE = 8


class BatchShape(NamedTuple):
    row_count: int
    source_length: int
    target_length: int


def assign_fixed_rows(lengths: np.ndarray, source_ratio: float) -> tuple[np.ndarray, BatchShape]:
    """Pack pairs into rows by first-fit decreasing, on both sides at once.

    The last target column of row 0 always stays padding, so that unused label slots have a position to point at.

    Args:
        lengths (`np.ndarray` of shape `(pair_count, 2)`):
            Source and target length of each pair.
        source_ratio (`float`):
            Source tokens per target token in the whole task. The two row lengths have this ratio.

    Returns:
        `tuple[np.ndarray, BatchShape]`: The row index of each pair, and the shape that holds them.
    """
    source_length, target_length = _choose_row_lengths(lengths.max(axis=0), source_ratio)
    free_source = np.full(len(lengths), source_length)
    free_target = np.full(len(lengths), target_length)
    free_target[0] -= 1
    row_indices = np.empty(len(lengths), np.int64)
    row_count = 0
    order = np.argsort(-(lengths / (source_length, target_length)).max(axis=1), kind="stable")
    for pair_index, (source_size, target_size) in zip(order.tolist(), lengths[order].tolist(), strict=True):
        candidates = slice(row_count + 1)
        row_index = int(((free_source[candidates] >= source_size) & (free_target[candidates] >= target_size)).argmax())
        free_source[row_index] -= source_size
        free_target[row_index] -= target_size
        row_indices[pair_index] = row_index
        row_count = max(row_count, row_index + 1)
    row_count_step = max(1, (1 << (row_count.bit_length() - 1)) // _ROW_COUNTS_PER_OCTAVE)
    return row_indices, BatchShape(_round_up(row_count, row_count_step), source_length, target_length)


def _choose_row_lengths(max_lengths: np.ndarray, source_ratio: float) -> tuple[int, int]:
    """The longer side's length is the first of 128, 192, 256, 384, ... at which both longest sequences fit."""
    length = MIN_ROW_LENGTH
    while True:
        source_length = _round_up(int(length * min(1.0, source_ratio)), _ROW_ALIGNMENT)
        target_length = _round_up(int(length / max(1.0, source_ratio)), _ROW_ALIGNMENT)
        if max_lengths[0] <= source_length and max_lengths[1] < target_length:
            return source_length, target_length
        length += 1 << (length.bit_length() - 2)


def _round_up(value: int, step: int) -> int:
    return value + -value % step
