"""Detecting degenerate output: repetitions and excessive length."""

import re
from collections.abc import Sequence

# An n-gram of up to 40 tokens that occurs three or more times in a row.
_REPETITION = re.compile(r"(.{1,40}?)\1{2,}", re.DOTALL)


def _measure_longest_repetition(token_ids: Sequence[int]) -> tuple[int, int]:
    """Return the length in tokens of the longest repetitive span, and the number of repeats in it."""
    matches = _REPETITION.finditer("".join(map(chr, token_ids)))
    return max(((len(match[0]), len(match[0]) // len(match[1])) for match in matches), default=(0, 0))


def has_repetition(hypothesis: Sequence[int], source: Sequence[int]) -> bool:
    """Return whether the token ids `hypothesis` contain a long repetition that those of `source` do not explain."""
    span_length, repeat_count = _measure_longest_repetition(hypothesis)
    min_span_length = 8 if repeat_count > 3 else 15
    return span_length >= min_span_length and span_length > 3 * _measure_longest_repetition(source)[0]


def compute_length_limit(source_length: int) -> int:
    """Return the output length, for `source_length` tokens, at which generation stops to check for repetitions."""
    return 2 * source_length + 24
