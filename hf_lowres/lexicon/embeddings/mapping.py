"""Orthogonal mapping between two word embedding spaces (Conneau et al., 2018; Artetxe et al., 2018)."""

from functools import cached_property

import numpy as np
from rapidfuzz import fuzz, process

from hf_lowres.lexicon.embeddings.vectors import WordVectors

_CSLS_NEIGHBOR_COUNT = 10
_CHUNK_SIZE = 1000
# Self-learning uses only the most frequent words, whose vectors are reliable.
SELF_LEARNING_WORD_COUNT = 1000
# The phases of self-learning: (word count, probability of keeping a score, iteration count).
_SCHEDULE = [(300, 0.1, 100), (300, 0.3, 50), (500, 0.5, 20), (SELF_LEARNING_WORD_COUNT, 1.0, 5)]
_RANK_WEIGHT = 0.07
_SPELLING_WEIGHT = 0.3
# The margin by which a mapping's fit must exceed that of a randomly initialized one.
_FIT_MARGIN = 0.02


def solve_procrustes(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the orthogonal matrix W that minimizes the Frobenius norm of `sources @ W - targets`."""
    u, _, vt = np.linalg.svd(sources.T @ targets)
    return (u @ vt).astype(np.float32)


def _average_nearest_neighbors(similarities: np.ndarray) -> np.ndarray:
    k = min(_CSLS_NEIGHBOR_COUNT, similarities.shape[1])
    return np.partition(similarities, -k, axis=1)[:, -k:].mean(axis=1)


def _create_chunks(row_count: int) -> list[slice]:
    return [slice(start, start + _CHUNK_SIZE) for start in range(0, row_count, _CHUNK_SIZE)]


def compute_csls(cosines: np.ndarray, target_hubness: np.ndarray | None = None) -> np.ndarray:
    """Compute cross-domain similarity local scaling, 2 cos(x, y) - r(x) - r(y), which penalizes hubs.

    r is the mean cosine between a word and its ten nearest neighbors in the other language.

    Args:
        cosines: Shape `(source_count, target_count)`.
        target_hubness: The precomputed r(y), required if the rows of `cosines` are a subset of the source words.
    """
    if target_hubness is None:
        target_hubness = _average_nearest_neighbors(cosines.T)
    return 2 * cosines - _average_nearest_neighbors(cosines)[:, None] - target_hubness


def find_best_matches(scores: np.ndarray) -> np.ndarray:
    """Return the `(row, column)` of each row's and each column's maximum. Mutual best matches occur twice."""
    rows, columns = map(np.arange, scores.shape)
    return np.concatenate([np.stack([rows, scores.argmax(axis=1)], 1), np.stack([scores.argmax(axis=0), columns], 1)])


def compute_match_bonus(source: WordVectors, target: WordVectors, rows: slice, columns: slice) -> np.ndarray:
    """Score word pairs by similar spelling and frequency rank, which supplements vectors trained on little data.

    Args:
        source: The source vectors.
        target: The target vectors.
        rows: The source words to score.
        columns: The target words to score.
    """
    source_log_ranks = np.log(np.arange(len(source.words), dtype=np.float32) + 5)
    target_log_ranks = np.log(np.arange(len(target.words), dtype=np.float32) + 5)
    rank_distances = np.abs(source_log_ranks[rows, None] - target_log_ranks[columns])
    similarities = process.cdist(source.words[rows], target.words[columns], scorer=fuzz.ratio, score_cutoff=50)
    return _SPELLING_WEIGHT * (similarities / 50 - 1).clip(min=0) - _RANK_WEIGHT * rank_distances


def find_nearest_translations(source: WordVectors, target: WordVectors, top_k: int) -> tuple[np.ndarray, np.ndarray]:
    """Retrieve the best translations of each source word by CSLS plus `compute_match_bonus`.

    Args:
        source: The source vectors, already mapped into the target space.
        target: The target vectors.
        top_k: The number of translations per word.

    Returns:
        Row indices into `target` and their scores, both of shape `(source_count, top_k)`, in descending order.
    """
    target_hubness = np.concatenate(
        [
            _average_nearest_neighbors(target.matrix[chunk] @ source.matrix.T)
            for chunk in _create_chunks(len(target.words))
        ]
    )
    top_k = min(top_k, len(target.words))
    top_rows = []
    top_scores = []
    for chunk in _create_chunks(len(source.words)):
        csls = compute_csls(source.matrix[chunk] @ target.matrix.T, target_hubness)
        scores = csls + compute_match_bonus(source, target, chunk, slice(None))
        candidates = np.argpartition(-scores, top_k - 1, axis=1)[:, :top_k]
        order = np.argsort(-np.take_along_axis(scores, candidates, 1), kind="stable")
        top_rows.append(np.take_along_axis(candidates, order, 1))
        top_scores.append(np.take_along_axis(scores, top_rows[-1], 1))
    return np.concatenate(top_rows), np.concatenate(top_scores)


class EmbeddingSpaces:
    """The normalized vectors of two languages, with methods to estimate the rotation between them.

    Args:
        source: The source vectors.
        target: The target vectors. If the dimensions differ, the larger is reduced by PCA.
        seed: The random seed for self-learning.
    """

    def __init__(self, source: WordVectors, target: WordVectors, seed: int) -> None:
        dimension = min(source.matrix.shape[1], target.matrix.shape[1])
        self.source = source.normalize(dimension)
        self.target = target.normalize(dimension)
        self._generator = np.random.default_rng(seed)

    @cached_property
    def _match_bonus(self) -> np.ndarray:
        frequent_words = slice(SELF_LEARNING_WORD_COUNT)
        return compute_match_bonus(self.source, self.target, frequent_words, frequent_words)

    def _compute_cosines(self, rotation: np.ndarray, word_count: int = SELF_LEARNING_WORD_COUNT) -> np.ndarray:
        return self.source.matrix[:word_count] @ rotation @ self.target.matrix[:word_count].T

    def solve_rotation(self, row_pairs: np.ndarray) -> np.ndarray:
        """Solve the Procrustes problem for `row_pairs`, the source and target rows of shape `(pair_count, 2)`."""
        return solve_procrustes(self.source.matrix[row_pairs[:, 0]], self.target.matrix[row_pairs[:, 1]])

    def compute_fit(self, rotation: np.ndarray) -> float:
        """Return the mean cosine between the frequent words and their best CSLS matches."""
        cosines = self._compute_cosines(rotation)
        return float(cosines[tuple(find_best_matches(compute_csls(cosines)).T)].mean())

    def refine_rotation(
        self, rotation: np.ndarray, seed_pairs: np.ndarray | None = None, use_match_bonus: bool = True
    ) -> np.ndarray:
        """Run self-learning: alternate between inducing word pairs and solving the Procrustes problem for them.

        Early phases drop most scores at random, which lets the search escape poor local optima.

        Args:
            rotation: The initial rotation.
            seed_pairs: Row pairs of shape `(pair_count, 2)` that are added in every iteration.
            use_match_bonus: Whether to add `compute_match_bonus` to the CSLS scores.
        """
        for word_count, keep_probability, iteration_count in _SCHEDULE:
            for _ in range(iteration_count):
                scores = compute_csls(self._compute_cosines(rotation, word_count))
                if use_match_bonus:
                    scores = scores + self._match_bonus[:word_count, :word_count]
                is_dropped = self._generator.random(scores.shape, np.float32) >= keep_probability
                row_pairs = find_best_matches(scores - 8 * is_dropped)
                if seed_pairs is not None:
                    row_pairs = np.concatenate([row_pairs, seed_pairs])
                rotation = self.solve_rotation(row_pairs)
        return rotation

    def has_failed(self, rotation: np.ndarray) -> bool:
        """Test whether self-learning from a random rotation fits as well as `rotation`, with mostly different pairs."""
        random_rotation = np.linalg.qr(self._generator.normal(size=rotation.shape))[0]
        baseline = self.refine_rotation(random_rotation, use_match_bonus=False)
        matches, baseline_matches = (
            compute_csls(self._compute_cosines(candidate, _SCHEDULE[0][0])).argmax(axis=1)
            for candidate in (rotation, baseline)
        )
        agreement = (matches == baseline_matches).mean()
        return bool(self.compute_fit(rotation) < self.compute_fit(baseline) + _FIT_MARGIN and agreement < 0.5)
