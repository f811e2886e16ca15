"""An interpolated Kneser-Ney n-gram language model over token ids, vectorized with NumPy."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _CountTable(NamedTuple):
    """Counts, sorted by their hash keys."""

    keys: np.ndarray
    counts: np.ndarray

    def get_counts(self, keys: np.ndarray) -> np.ndarray:
        indices = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[indices] == keys, self.counts[indices], 0)


class KneserNey:
    """P(w | h) = (max(c(hw) - D, 0) + D N(h·) P(w | h')) / c(h·), ending in a uniform distribution.

    N(h·) is the number of distinct tokens that follow h. Below the highest order, c is the continuation count: the
    number of distinct preceding tokens.

    Args:
        sentences: The token ids of the training sentences.
        size: The vocabulary size. The id `size` is the beginning-of-sentence padding.
        order: The highest n-gram order.
        discount: The absolute discount D.
    """

    def __init__(self, sentences: Sequence[Sequence[int]], size: int, order: int = 4, discount: float = 0.85) -> None:
        self.size = size
        self.order = order
        self._discount = discount
        # For each order from 1 up: c(hw), c(h·) and N(h·).
        self._tables: list[list[_CountTable]] = []
        positions: slice | np.ndarray = slice(None)
        for history_hashes, ngram_hashes in reversed(list(_iterate_hashes(self.extract_ngrams(sentences)))):
            keys, first_indices, counts = np.unique(ngram_hashes[positions], return_index=True, return_counts=True)
            histories = history_hashes[positions]
            history_counts = _CountTable(*np.unique(histories, return_counts=True))
            successor_counts = _CountTable(*np.unique(histories[first_indices], return_counts=True))
            self._tables.insert(0, [_CountTable(keys, counts), history_counts, successor_counts])
            positions = np.arange(len(ngram_hashes))[positions][first_indices]

    def extract_ngrams(self, sentences: Sequence[Sequence[int]]) -> np.ndarray:
        """Return an array of shape `(order, token_count)`, whose row k has the token k positions earlier."""
        padding = [self.size] * (self.order - 1)
        tokens = np.fromiter(chain.from_iterable(chain(padding, ids) for ids in sentences), np.uint32)
        positions = np.flatnonzero(tokens != self.size)
        return np.stack([tokens[positions - distance] for distance in range(self.order)])

    def compute_probabilities(self, ngrams: np.ndarray) -> np.ndarray:
        """Return P(w | h) for each column of `ngrams`. With fewer than `order` rows, the history is shorter."""
        probabilities = np.full(ngrams.shape[1], 1 / self.size)
        for tables, (history_hashes, ngram_hashes) in zip(self._tables, _iterate_hashes(ngrams), strict=False):
            ngram_counts, history_counts, successor_counts = tables
            totals = history_counts.get_counts(history_hashes)
            discounted_counts = (ngram_counts.get_counts(ngram_hashes) - self._discount).clip(min=0)
            backoff_mass = self._discount * successor_counts.get_counts(history_hashes) * probabilities
            probabilities = np.where(totals > 0, (discounted_counts + backoff_mass) / totals.clip(min=1), probabilities)
        return probabilities

    def score_sentences(self, sentences: Sequence[Sequence[int]]) -> np.ndarray:
        """Return each sentence's log-probability. The caller appends the end-of-sentence token."""
        sentence_indices = np.repeat(np.arange(len(sentences)), np.fromiter(map(len, sentences), np.int64))
        log_probabilities = np.log(self.compute_probabilities(self.extract_ngrams(sentences)))
        return np.bincount(sentence_indices, log_probabilities, len(sentences))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Serialize the model for `np.savez`."""
        columns = (column for tables in self._tables for table in tables for column in table)
        arrays = {"shape": np.array([self.size, self.order, self._discount])}
        return arrays | {str(index): column for index, column in enumerate(columns)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "KneserNey":
        """Restore a model from the result of `to_arrays`."""
        size, order, discount = arrays["shape"].tolist()
        model = cls.__new__(cls)
        model.size = int(size)
        model.order = int(order)
        model._discount = discount
        tables = [_CountTable(arrays[str(index)], arrays[str(index + 1)]) for index in range(0, 6 * model.order, 2)]
        model._tables = [tables[start : start + 3] for start in range(0, len(tables), 3)]
        return model


def _iterate_hashes(ngrams: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each order from 1 up, the hashes of the histories h and of the n-grams hw."""
    history_hashes = np.zeros(ngrams.shape[1], np.uint64)
    for distance, tokens in enumerate(ngrams):
        if distance:
            history_hashes = _update_hashes(history_hashes, tokens)
        yield history_hashes, _update_hashes(history_hashes, ngrams[0])


def _update_hashes(hashes: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    products = (hashes + tokens.astype(np.uint64) + np.uint64(1)) * _HASH_MULTIPLIER
    return products ^ (products >> np.uint64(29))
