"""Vectorized hashing of character n-grams."""

from collections.abc import Sequence

import numpy as np

_FNV_PRIME = np.uint32(0x01000193)
_HASH_MULTIPLIER = np.uint32(0x9E3779B1)


class ConcatenatedLines:
    """The code points of `texts` in one array. `line_indices` has the index of each code point's line."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.count = len(texts)
        self.lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        self.code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
        self.line_indices = np.repeat(np.arange(len(texts), dtype=np.int32), self.lengths)

    def hash_ngrams(self, size: int, bits: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the hash, below `2**bits`, and the line index of each `size`-gram that crosses no line boundary."""
        ngram_count = max(0, len(self.code_points) - size + 1)
        hashes = np.full(ngram_count, size, np.uint32)
        for offset in range(size):
            hashes *= _FNV_PRIME
            hashes += self.code_points[offset : offset + ngram_count]
        hashes *= _HASH_MULTIPLIER
        is_within_line = self.line_indices[:ngram_count] == self.line_indices[size - 1 : size - 1 + ngram_count]
        return hashes[is_within_line] >> np.uint32(32 - bits), self.line_indices[:ngram_count][is_within_line]
