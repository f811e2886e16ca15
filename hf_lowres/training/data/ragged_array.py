"""Compact storage of variable-length sequences of token ids."""

from collections.abc import Sequence
from itertools import chain

import numpy as np


class RaggedArray:
    """Sequences of token ids in one flat array.

    Args:
        ids: The concatenated sequences.
        lengths: The length of each sequence.
    """

    def __init__(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        self.ids = ids
        self.lengths = lengths
        self._offsets = np.cumsum(lengths) - lengths

    @classmethod
    def from_sequences(cls, sequences: Sequence[Sequence[int] | np.ndarray]) -> "RaggedArray":
        """Store `sequences` in the smallest integer type that holds their ids."""
        ids = np.fromiter(chain.from_iterable(sequences), np.int32)
        return cls(ids.astype(np.min_scalar_type(ids.max(initial=0))), np.fromiter(map(len, sequences), np.int64))

    @classmethod
    def concatenate(cls, arrays: Sequence["RaggedArray"]) -> "RaggedArray":
        return cls(np.concatenate([array.ids for array in arrays]), np.concatenate([array.lengths for array in arrays]))

    def __getitem__(self, index: int) -> np.ndarray:
        return self.ids[self._offsets[index] : self._offsets[index] + self.lengths[index]].astype(np.int64)

    def contains_token(self, token_id: int) -> np.ndarray:
        """Return a boolean mask of the sequences that contain `token_id`."""
        mask = np.zeros(len(self.lengths), bool)
        mask[np.searchsorted(np.cumsum(self.lengths), np.flatnonzero(self.ids == token_id), "right")] = True
        return mask

    def get_unique_ids(self) -> np.ndarray:
        """Return the distinct token ids, sorted."""
        is_used = np.zeros(int(self.ids.max(initial=0)) + 1, bool)
        for chunk in np.array_split(self.ids, len(self.ids) // 1_000_000 + 1):
            is_used[chunk] = True
        return np.flatnonzero(is_used)
