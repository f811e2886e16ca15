"""Deterministic samples of dev and test sets."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from hf_lowres.corpus.splits import hash_text
from hf_lowres.corpus.table import Corpus, find_document_segments


def rank_pairs(corpus: Corpus) -> np.ndarray:
    """Return the row indices in sampling order: by a hash of the source, with each document's rows kept together.

    The order depends on neither the seed nor any model's output.
    """
    sources = corpus.sources
    documents = sorted(
        find_document_segments(corpus.compute_continuation_mask()),
        key=lambda rows: hash_text(" ".join(sources[rows.start : rows.stop])),
    )
    return np.array([row for rows in documents for row in rows], np.int64)


def sample_indices(corpus: Corpus, max_pairs: int | None) -> Sequence[int]:
    """Return the sorted row indices of a sample. A smaller sample is a subset of every larger one.

    Args:
        corpus (`Corpus`):
            The dev or test set.
        max_pairs (`int` or `None`):
            Size of the sample; `None` selects every row.
    """
    if max_pairs is None or len(corpus) <= max_pairs:
        return range(len(corpus))
    return sorted(rank_pairs(corpus)[:max_pairs].tolist())


def sample_pairs(corpus: Corpus, max_pairs: int | None) -> Corpus:
    """Return the rows of `corpus` that `sample_indices` selects for `max_pairs`."""
    indices = sample_indices(corpus, max_pairs)
    return corpus if len(indices) == len(corpus) else corpus.take(indices)


def digest_test_set(sources: Sequence[str], references: Sequence[str]) -> str:
    """Return a hash of `sources` and `references`, by which runs that sampled one test set can be compared."""
    return hashlib.sha256(json.dumps([sources, references]).encode()).hexdigest()
