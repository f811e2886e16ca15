"""Detection of length outliers and misaligned ranges from the length ratio of a corpus."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

# In characters of the language with the longer text. Added to both sides, as the ratio of short phrases is noisy.
_LENGTH_SMOOTHING = 12
_MIN_SENTENCE_LENGTH = 40
_SHIFTS = (-5, -4, -3, -2, -1, 1, 2, 3, 4, 5)
# Log-likelihood ratios in nats: the maximum contribution of one row, and the total that a misaligned range needs.
_MAX_ROW_EVIDENCE = 3.0
_MIN_RANGE_EVIDENCE = 24.0
# Between the mean cost of an aligned pair, 0.25, and that of two unrelated sentences.
_UNRELATED_COST = 1.4


@dataclass(frozen=True)
class Misalignment:
    """A range of misaligned rows.

    Args:
        first (`int`):
            Index of the first row.
        last (`int`):
            Index of the last row, inclusive.
        shift (`int`):
            Offset from the row of each source to the row of its translation, or 0 if no offset fits.
    """

    first: int
    last: int
    shift: int


class LengthModel:
    """A normal model of the log length ratio of sentence pairs (Gale and Church, 1993), fitted with medians.

    Args:
        source_lengths (`np.ndarray` of shape `(row_count,)`):
            Source lengths in characters.
        target_lengths (`np.ndarray` of shape `(row_count,)`):
            Target lengths in characters.
        is_usable (`np.ndarray` of shape `(row_count,)`):
            Mask of the rows to fit the model on.
    """

    def __init__(self, source_lengths: np.ndarray, target_lengths: np.ndarray, is_usable: np.ndarray) -> None:
        source_median = np.median(source_lengths[is_usable])
        target_median = np.median(target_lengths[is_usable])
        self.ratio = float(target_median / source_median)
        self._is_word_list = max(source_median, target_median) < 15
        self._is_copy = (source_lengths > 0) & (target_lengths > 0) & ~is_usable
        self._source_log_lengths = np.log(source_lengths * max(1, self.ratio) + _LENGTH_SMOOTHING)
        self._target_log_lengths = np.log(target_lengths / min(1, self.ratio) + _LENGTH_SMOOTHING)
        self._target_log_lengths -= np.median(self._compute_log_ratios(0)[is_usable])
        self._std = self._estimate_std(self._compute_log_ratios(0)[is_usable])
        # If most of the corpus is misaligned, the deviation is smallest under a shift.
        shifted_stds = (self._estimate_std(self._compute_log_ratios(shift)[is_usable]) for shift in _SHIFTS)
        self._min_std = min(self._std, *shifted_stds)

    @staticmethod
    def _estimate_std(log_ratios: np.ndarray) -> float:
        """Estimate the standard deviation from the median absolute deviation."""
        return max(1.4826 * float(np.median(np.abs(log_ratios))), 0.05)

    def _compute_log_ratios(self, shift: int) -> np.ndarray:
        return np.roll(self._target_log_lengths, -shift) - self._source_log_lengths

    def find_outliers(self) -> np.ndarray:
        """Return the mask of the pairs whose length ratio is off by over a factor of 2 and 4 standard deviations."""
        threshold = np.inf if self._is_word_list else max(np.log(2), 4 * self._std)
        return np.abs(self._compute_log_ratios(0)) > threshold

    def has_sentences(self, misalignment: Misalignment) -> bool:
        """Return whether most rows of `misalignment` have the length of a sentence, not a label, on both sides."""
        shorter_side = np.minimum(self._source_log_lengths, self._target_log_lengths)
        median = np.median(shorter_side[misalignment.first : misalignment.last + 1])
        return bool(median > np.log(_MIN_SENTENCE_LENGTH + _LENGTH_SMOOTHING))

    def _is_mostly_aligned(self) -> bool:
        """Compare the deviation with that of unrelated pairs. Nearly constant lengths are assumed to be aligned."""
        if min(self._source_log_lengths.std(), self._target_log_lengths.std()) < 0.15:
            return True
        unrelated_log_ratios = self._compute_log_ratios(len(self._source_log_lengths) // 2)
        return self._min_std < 0.7 * self._estimate_std(unrelated_log_ratios)

    def _compute_independence_evidence(self) -> np.ndarray:
        """Return each row's log-likelihood ratio of independent lengths against lengths with a correlation of 0.7."""
        x, y = ((side - side.mean()) / side.std() for side in (self._source_log_lengths, self._target_log_lengths))
        evidence = (0.49 * (x**2 + y**2) - 1.4 * x * y) / (2 * 0.51) + 0.5 * np.log(0.51)
        return evidence.clip(-_MAX_ROW_EVIDENCE, _MAX_ROW_EVIDENCE)

    def _compute_costs(self, shift: int) -> np.ndarray:
        costs = 0.25 * (self._compute_log_ratios(shift) / self._min_std) ** 2
        return np.minimum(costs, _MAX_ROW_EVIDENCE).astype(np.float32)

    def find_misalignments(self) -> list[Misalignment]:
        """Return the row ranges in which the lengths fit far better under a shift, or are unrelated."""
        if self._is_word_list:
            return []
        # The per-row penalty of 0.1 keeps uninformative rows from extending a range.
        aligned_costs = np.where(self._is_copy, 0, self._compute_costs(0)) - 0.1
        if self._is_mostly_aligned():
            unrelated_gains = aligned_costs - _UNRELATED_COST
        else:
            unrelated_gains = self._compute_independence_evidence()
        gains = chain(
            ((shift, aligned_costs - self._compute_costs(shift)) for shift in _SHIFTS), [(0, unrelated_gains)]
        )
        cumulative_gains = {shift: np.concatenate([[0], np.cumsum(gain, dtype=np.float64)]) for shift, gain in gains}
        misalignments = []
        pending_ranges = [(0, len(aligned_costs))]
        while pending_ranges:
            start, stop = pending_ranges.pop()
            # By shift, the gain of the best subrange that ends at each row.
            range_gains = {
                shift: sums[start : stop + 1] - np.minimum.accumulate(sums[start : stop + 1])
                for shift, sums in cumulative_gains.items()
            }
            shift = max(range_gains, key=lambda shift: range_gains[shift].max())
            best_stop = start + int(range_gains[shift].argmax())
            if range_gains[shift][best_stop - start] >= _MIN_RANGE_EVIDENCE:
                best_start = start + int(cumulative_gains[shift][start : best_stop + 1].argmin())
                # The rows that hold the translations of these sources are misaligned too.
                first = max(start, best_start + min(shift, 0))
                last = min(stop, best_stop + max(shift, 0)) - 1
                misalignments.append(Misalignment(first, last, shift))
                pending_ranges += [(start, first), (last + 1, stop)]
        return sorted(misalignments, key=lambda misalignment: misalignment.first)
