"""A bidirectional bigram model that proposes substitutes for a token from its two neighbors."""

from collections.abc import Iterable

import numpy as np

_NO_NEIGHBORS = np.zeros(0, np.int64), np.zeros(0)


def _count_successors(token_ids: np.ndarray, vocabulary_size: int) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Map each token to the ids of its successors and their bigram counts."""
    bigrams, counts = np.unique(token_ids[:-1] * vocabulary_size + token_ids[1:], return_counts=True)
    first_tokens, starts = np.unique(bigrams // vocabulary_size, return_index=True)
    successors = zip(np.split(bigrams % vocabulary_size, starts[1:]), np.split(counts, starts[1:]), strict=True)
    return dict(zip(first_tokens.tolist(), successors, strict=True))


class SubstitutionModel:
    """P(w | left, right) ∝ c(left w) c(w right) / c(w).

    Args:
        sentences: The token ids of the training sentences.
        edge: The id of the sentence boundary token, which precedes and follows each sentence.
    """

    def __init__(self, sentences: Iterable[np.ndarray], edge: int) -> None:
        segments = (segment for sentence in sentences for segment in (sentence, [edge]))
        token_ids = np.concatenate([[edge], *segments]).astype(np.int64)
        self.counts = np.bincount(token_ids)
        self._boundary_id = edge
        self._successors = _count_successors(token_ids, len(self.counts))
        self._predecessors = _count_successors(token_ids[::-1], len(self.counts))

    def find_substitutes(self, sentence: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the candidate token ids for `sentence[position]` and their probabilities, in descending order."""
        left_id, right_id = (
            int(sentence[index]) if 0 <= index < len(sentence) else self._boundary_id
            for index in (position - 1, position + 1)
        )
        successor_ids, left_counts = self._successors.get(left_id, _NO_NEIGHBORS)
        predecessor_ids, right_counts = self._predecessors.get(right_id, _NO_NEIGHBORS)
        candidate_ids, left_indices, right_indices = np.intersect1d(
            successor_ids, predecessor_ids, assume_unique=True, return_indices=True
        )
        weights = left_counts[left_indices] * right_counts[right_indices] / self.counts[candidate_ids]
        weights[candidate_ids == self._boundary_id] = 0
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        return candidate_ids[order], weights[order] / weights.sum()
