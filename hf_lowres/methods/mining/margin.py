"""The ratio margin (Artetxe and Schwenk, 2019): a pair's similarity divided by that of its k nearest neighbors."""

from typing import NamedTuple

import faiss
import numpy as np

from hf_lowres.progress import create_progress_bar

# Above this size, an HNSW index replaces the exact search to keep the time nearly linear.
_MAX_EXACT_SEARCH_SIZE = 30_000
_CHUNK_SIZE = 10_000
_MIN_CANDIDATE_COUNT = 16


def find_nearest_neighbors(queries: np.ndarray, vectors: np.ndarray, k: int) -> np.ndarray:
    """Find each query's nearest neighbors by inner product.

    Args:
        queries: Array of shape `(query_count, embedding_size)`.
        vectors: Array of shape `(vector_count, embedding_size)`.
        k: Number of neighbors.

    Returns:
        Indices into `vectors`, of shape `(query_count, min(k, vector_count))`; -1 where the search found too few.
    """
    is_exact = len(vectors) <= _MAX_EXACT_SEARCH_SIZE
    index = faiss.index_factory(vectors.shape[1], "Flat" if is_exact else "HNSW32,SQfp16", faiss.METRIC_INNER_PRODUCT)
    neighbors = []
    with create_progress_bar("Searching", len(vectors) + len(queries), " sentences") as progress:
        for start in range(0, len(vectors), _CHUNK_SIZE):
            chunk = vectors[start : start + _CHUNK_SIZE].astype(np.float32)
            index.add(chunk)
            progress.update(len(chunk))
        if not is_exact:
            faiss.ParameterSpace().set_index_parameter(index, "efSearch", 96)
        for start in range(0, len(queries), _CHUNK_SIZE):
            chunk = queries[start : start + _CHUNK_SIZE].astype(np.float32)
            neighbors.append(index.search(chunk, min(k, len(vectors)))[1])
            progress.update(len(chunk))
    return np.concatenate(neighbors)


class CandidatePairs(NamedTuple):
    """Candidate sentence pairs, as parallel arrays of source indices and target indices."""

    sources: np.ndarray
    targets: np.ndarray

    @classmethod
    def from_embeddings(
        cls, sources: np.ndarray, targets: np.ndarray, k: int, include_aligned: bool
    ) -> "CandidatePairs":
        """Pair each sentence with its nearest neighbors in the other language.

        Args:
            sources: Source embeddings.
            targets: Target embeddings.
            k: Minimum number of neighbors per sentence.
            include_aligned: Whether to include the pair (i, i) for every index i.
        """
        target_count = len(targets)
        neighbor_count = max(_MIN_CANDIDATE_COUNT, k)
        target_neighbors = find_nearest_neighbors(sources, targets, neighbor_count)
        source_neighbors = find_nearest_neighbors(targets, sources, neighbor_count)
        # For deduplication, each pair is encoded as source_index * target_count + target_index.
        keys = [
            (np.arange(len(sources))[:, None] * target_count + target_neighbors)[target_neighbors >= 0],
            (source_neighbors * target_count + np.arange(target_count)[:, None])[source_neighbors >= 0],
        ]
        if include_aligned:
            keys.append(np.arange(target_count) * (target_count + 1))
        return cls(*np.divmod(np.unique(np.concatenate(keys)), target_count))

    def compute_margins(self, similarities: np.ndarray, k: int, min_neighbor_similarity: float) -> np.ndarray:
        """Divide each candidate's similarity by the mean similarity of both sentences' `k` nearest neighbors.

        Args:
            similarities: Similarity of each candidate.
            k: Number of neighbors.
            min_neighbor_similarity: Lower bound of the denominator. Without it, any match of a sentence that has no
                close neighbors would have a high margin.
        """

        def compute_neighbor_means(indices: np.ndarray) -> np.ndarray:
            is_neighbor = _rank_within_groups(indices, similarities) < k
            sums = np.bincount(indices[is_neighbor], similarities[is_neighbor])
            return (sums / np.bincount(indices[is_neighbor]).clip(min=1))[indices]

        neighbor_similarities = compute_neighbor_means(self.sources) / 2 + compute_neighbor_means(self.targets) / 2
        return similarities / neighbor_similarities.clip(min=min_neighbor_similarity)

    def find_mutual_best(self, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the candidates that have the highest score for both their source and their target."""
        return (_rank_within_groups(self.sources, scores) == 0) & (_rank_within_groups(self.targets, scores) == 0)


def _rank_within_groups(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each score's rank within its group, where 0 is the highest."""
    order = np.lexsort((-scores, groups))
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks
