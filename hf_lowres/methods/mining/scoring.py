"""Scoring of candidate sentence pairs for bitext mining and filtering.

Sentence embeddings alone cannot distinguish a translation from a sentence with nearly the same meaning. The most
confident pairs therefore train a word translation model, which penalizes words that have no counterpart:

    similarity = cosine + 0.2 (lexical log-likelihood ratio per word) - 0.5 (log length ratio minus its median)²
    score = ratio margin of the similarity + 0.4 (similarity - 1)
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from hf_lowres.lexicon.word_translation import WordTranslationModel, create_stem_bags
from hf_lowres.methods.mining.embeddings import EmbeddingSpace
from hf_lowres.methods.mining.margin import CandidatePairs
from hf_lowres.progress import create_progress_bar

_ROUND_COUNT = 3
# Thresholds for the pairs that train the word translation model: on the cosine margin in the first round, and on the
# score in later rounds.
_INITIAL_MARGIN_THRESHOLD = 1.08
_SCORE_THRESHOLD = 1.2
_INITIAL_MIN_NEIGHBOR_SIMILARITY = 0.2
# Characters added to both lengths, so that the ratio tolerates short sentences.
_LENGTH_SMOOTHING = 12


class ScoredPairs(NamedTuple):
    """Parallel arrays of source indices, target indices and scores."""

    sources: np.ndarray
    targets: np.ndarray
    scores: np.ndarray


def compute_similarities(cosines: np.ndarray, lexical_scores: np.ndarray, log_length_ratios: np.ndarray) -> np.ndarray:
    """Compute `similarity` as defined in the module docstring. `log_length_ratios` must be median-centered."""
    return cosines + 0.2 * lexical_scores - 0.5 * log_length_ratios**2


def compute_scores(
    candidates: CandidatePairs, similarities: np.ndarray, k: int, min_neighbor_similarity: float
) -> np.ndarray:
    """Compute `score` as defined in the module docstring. See `CandidatePairs.compute_margins` for the parameters."""
    return candidates.compute_margins(similarities, k, min_neighbor_similarity) + 0.4 * (similarities - 1)


def score_pairs(
    texts: Sequence[Sequence[str]],
    space: EmbeddingSpace,
    seed_pairs: Sequence[Sequence[str]],
    k: int,
    are_aligned: bool,
) -> ScoredPairs:
    """Find and score sentence pairs.

    Args:
        texts: Source sentences and target sentences.
        space: Embeddings of `texts`.
        seed_pairs: The two sides of trusted parallel data, which always trains the word translation model.
        k: Number of neighbors in the margin.
        are_aligned: Whether `texts` are parallel.

    Returns:
        The pair (i, i) for every index i if `are_aligned`, and otherwise the mutual best matches.
    """
    candidates = CandidatePairs.from_embeddings(*space.to_dense(), k, are_aligned)
    source_indices, target_indices = candidates
    cosines = space.compute_cosines(source_indices, target_indices)
    source_bags, target_bags, seed_source_bags, seed_target_bags = create_stem_bags(*texts, *seed_pairs)
    word_counts = np.diff(source_bags.indptr)[source_indices] + np.diff(target_bags.indptr)[target_indices]
    source_log_lengths, target_log_lengths = (
        np.log(np.fromiter(map(len, text), float) + _LENGTH_SMOOTHING) for text in texts
    )
    log_length_ratios = source_log_lengths[source_indices] - target_log_lengths[target_indices]

    def select_candidates(scores: np.ndarray) -> np.ndarray:
        return source_indices == target_indices if are_aligned else candidates.find_mutual_best(scores)

    scores = candidates.compute_margins(cosines, k, _INITIAL_MIN_NEIGHBOR_SIMILARITY)
    threshold = _INITIAL_MARGIN_THRESHOLD
    with create_progress_bar("Comparing words", _ROUND_COUNT, " rounds") as progress:
        for _ in range(_ROUND_COUNT):
            confident = np.flatnonzero(select_candidates(scores) & (scores > threshold))
            confident = confident[np.argsort(-scores[confident], kind="stable")]
            training_sources = sparse.vstack([seed_source_bags, source_bags[source_indices[confident]]], "csr")
            training_targets = sparse.vstack([seed_target_bags, target_bags[target_indices[confident]]], "csr")
            lexical_scores = WordTranslationModel(training_sources, training_targets).compute_log_likelihood_ratios(
                source_bags, target_bags, source_indices, target_indices
            )
            lexical_scores += WordTranslationModel(training_targets, training_sources).compute_log_likelihood_ratios(
                target_bags, source_bags, target_indices, source_indices
            )
            median_ratio = np.median(log_length_ratios[confident] if len(confident) >= 10 else log_length_ratios)
            similarities = compute_similarities(
                cosines, lexical_scores / np.maximum(word_counts, 1), log_length_ratios - median_ratio
            )
            scores = compute_scores(candidates, similarities, k, space.min_neighbor_similarity)
            threshold = _SCORE_THRESHOLD
            progress.update()
    is_selected = select_candidates(scores)
    return ScoredPairs(source_indices[is_selected], target_indices[is_selected], scores[is_selected])
