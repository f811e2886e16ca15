"""Detecting outputs that copy the source instead of translating it."""

from collections.abc import Sequence

import numpy as np

from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.normalise import identity

# The lower bound of the threshold, as a normalized indel similarity in percent.
_MIN_SIMILARITY_THRESHOLD = 80


def _compute_similarities(sources: Sequence[str], targets: Sequence[str]) -> np.ndarray:
    from rapidfuzz import fuzz, process

    return process.cpdist(sources, targets, scorer=fuzz.ratio, processor=identity)


class CopyDetector:
    """Flags outputs that are more similar to their source than 90% of real translations are.

    The threshold is calibrated on real pairs to avoid false positives between closely related languages.

    Args:
        sources: The sources of real sentence pairs.
        targets: Their translations.
    """

    def __init__(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        similarities = _compute_similarities(sample_by_stride(sources, 2000), sample_by_stride(targets, 2000))
        self._threshold = max(_MIN_SIMILARITY_THRESHOLD, float(np.quantile(similarities, 0.9)))

    def find_copies(self, sources: Sequence[str], translations: Sequence[str]) -> np.ndarray:
        """Return a boolean mask of the `translations` that are copies of their `sources`."""
        return _compute_similarities(sources, translations) > self._threshold
