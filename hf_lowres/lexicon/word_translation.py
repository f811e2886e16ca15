"""Bag-of-stems sentence vectors and a lexical translation model over them (IBM model 1; Brown et al., 1993)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import regex
from scipy import sparse

from hf_lowres.text.alphabet import UNSPACED
from hf_lowres.text.normalise import normalize_nfc

_WORD_PATTERN = regex.compile(rf"([{UNSPACED}--\W]+)|([\w--[{UNSPACED}]]+)", regex.VERSION1)
_STEM_LENGTH = 5
_EM_ITERATIONS = 5
# Limits on the (source stem, target stem) co-occurrences in memory during training: in total, and per sentence pair.
_MAX_CELLS = 5_000_000
_MAX_CELLS_PER_PAIR = 40_000
_CHUNK_SIZE = 20_000


def extract_stems(text: str) -> Iterator[str]:
    """Yield each word's five-character prefix; in a script without spaces, the character unigrams and bigrams."""
    for unspaced_run, word in _WORD_PATTERN.findall(normalize_nfc(text).casefold()):
        if unspaced_run:
            yield from unspaced_run
            yield from map(str.__add__, unspaced_run, unspaced_run[1:])
        else:
            yield word[:_STEM_LENGTH]


def create_stem_bags(*texts: Sequence[str]) -> list[Any]:
    """Return a binary CSR matrix of shape `(sentence_count, stem_count)` for each text, with shared columns."""
    stem_ids: dict[str, int] = {}
    csr_parts = []
    for sentences in texts:
        rows = [
            np.array(sorted({stem_ids.setdefault(stem, len(stem_ids)) for stem in extract_stems(sentence)}), np.int32)
            for sentence in sentences
        ]
        csr_parts.append((np.concatenate([np.zeros(0, np.int32), *rows]), np.cumsum([0, *map(len, rows)])))
    return [
        sparse.csr_array((np.ones(len(indices), np.float32), indices, indptr), (len(indptr) - 1, len(stem_ids) + 1))
        for indices, indptr in csr_parts
    ]


def _count_stems(bags: Any) -> np.ndarray:
    return np.diff(bags.indptr)


class WordTranslationModel:
    """IBM model 1 over stems. `table` holds t(target stem | source stem), plus 0.1 for copying names and numbers.

    Each entry is estimated without its largest expected count, so that a training pair does not raise its own score.

    Args:
        sources: The source sentences of the training pairs, from `create_stem_bags`.
        targets: Their target sentences, from the same call.
    """

    def __init__(self, sources: Any, targets: Any) -> None:
        cell_counts = _count_stems(sources).astype(np.int64) * _count_stems(targets)
        is_short = cell_counts < _MAX_CELLS_PER_PAIR
        is_within_limit = np.cumsum(np.where(is_short, cell_counts, 0)) < _MAX_CELLS
        pair_indices = np.flatnonzero(is_short & is_within_limit)
        sources = sources[pair_indices]
        targets = targets[pair_indices]
        stem_count = sources.shape[1]
        self._target_counts = targets.sum(axis=0)
        # One row for each target stem occurrence, with the source stems of its pair.
        cells = sources[np.repeat(np.arange(targets.shape[0]), _count_stems(targets))].tocoo()
        cell_keys = cells.col.astype(np.int64) * stem_count + targets.indices[cells.row]
        keys, entry_indices = np.unique(cell_keys, return_inverse=True)
        source_ids = keys // stem_count
        probabilities = np.ones(len(keys))

        def normalize_counts(counts: np.ndarray) -> np.ndarray:
            return counts / (np.bincount(source_ids, counts, stem_count)[source_ids] + 1)

        for _ in range(_EM_ITERATIONS):
            posteriors = probabilities[entry_indices] / np.bincount(cells.row, probabilities[entry_indices])[cells.row]
            counts = np.bincount(entry_indices, posteriors, len(keys))
            probabilities = normalize_counts(counts)
        max_posteriors = np.zeros(len(keys))
        np.maximum.at(max_posteriors, entry_indices, posteriors)
        reduced_counts = counts - max_posteriors
        is_retained = reduced_counts > 0.05
        table = sparse.csr_array(
            (normalize_counts(reduced_counts)[is_retained], (source_ids[is_retained], keys[is_retained] % stem_count)),
            (stem_count, stem_count),
        )
        self.table = (table + 0.1 * sparse.eye_array(stem_count)).tocsr()

    def compute_log_likelihood_ratios(
        self, sources: Any, targets: Any, source_indices: np.ndarray, target_indices: np.ndarray
    ) -> np.ndarray:
        """Return log P(target | source) - log P(target) for each candidate pair, with a unigram model for P(target).

        A target stem without a translation in the source lowers the score, in proportion to the confidence that its
        training count gives.

        Args:
            sources: Source sentences, from `create_stem_bags`.
            targets: Target sentences, from the same call.
            source_indices: Each candidate pair's row in `sources`.
            target_indices: Each candidate pair's row in `targets`.
        """
        smoothed_counts = targets.sum(axis=0) + 0.5
        unigram_probabilities = smoothed_counts / smoothed_counts.sum()
        confidences = 0.85 * self._target_counts / (self._target_counts + 2)
        scores = np.zeros(len(source_indices))
        chunk_count = len(source_indices) // _CHUNK_SIZE + 1
        for chunk in np.array_split(np.argsort(source_indices, kind="stable"), chunk_count):
            unique_indices, inverse_indices = np.unique(source_indices[chunk], return_inverse=True)
            expected_counts = sources[unique_indices] @ self.table
            stems = targets[target_indices[chunk]].tocoo()
            if not stems.nnz:
                continue
            expected_counts.sort_indices()
            source_lengths = _count_stems(sources)[source_indices[chunk]].clip(min=1)
            probabilities = expected_counts[inverse_indices[stems.row], stems.col] / source_lengths[stems.row]
            confidence = confidences[stems.col]
            ratios = 1 - confidence + confidence.clip(min=0.3) * probabilities / unigram_probabilities[stems.col]
            scores[chunk] = np.bincount(stems.row, np.log(ratios), len(chunk))
        return scores
