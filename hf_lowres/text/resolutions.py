"""Splitting a document into equal segments of sentences, for multi-resolution training (Sun et al., 2022)."""

from collections.abc import Callable, Iterator
from itertools import pairwise

# Separates the sentences of a segment. A sentence that contains it forms a segment by itself.
SENTENCE_BREAK = "¶"


def split_evenly(sentences: range, segment_count: int) -> list[range]:
    """Split the indices `sentences` into `segment_count` ranges of nearly equal length, omitting empty ranges."""
    bounds = (len(sentences) * index // segment_count for index in range(segment_count + 1))
    return [sentences[start:stop] for start, stop in pairwise(bounds) if stop > start]


def iterate_resolutions(sentences: range) -> Iterator[list[range]]:
    """Yield the splits of `sentences` into 1, 2, 4, ... segments, down to single sentences."""
    return (split_evenly(sentences, 1 << level) for level in range((len(sentences) - 1).bit_length() + 1))


def split_into_windows(sentences: range, is_within_limit: Callable[[range], bool]) -> list[range]:
    """Bisect `sentences` recursively until each window satisfies `is_within_limit` or has one sentence."""
    if len(sentences) == 1 or is_within_limit(sentences):
        return [sentences]
    return [window for half in split_evenly(sentences, 2) for window in split_into_windows(half, is_within_limit)]
