"""Detection of near-duplicates of held-out sentences, without an all-pairs comparison."""

from collections.abc import Sequence

import numpy as np

from hf_lowres.text.ngrams import ConcatenatedLines

# The percentage of characters that two near-duplicates have in common, in order.
MIN_SIMILARITY = 90
# Comparing two texts takes quadratic time, so only this many characters are compared. No model takes longer input.
_MAX_COMPARED_LENGTH = 20_000


class NearDuplicateIndex:
    """A character n-gram index of held-out sentences. Only texts that share rare n-grams are compared.

    Args:
        held_out (`Sequence[str]`):
            Held-out sentences, normalized with `identity`.
        uses_spaces (`bool`):
            Whether the language separates words with spaces. Languages that do not use shorter n-grams.
    """

    def __init__(self, held_out: Sequence[str], uses_spaces: bool) -> None:
        self._ngram_size = 8 if uses_spaces else 3
        self._min_length = 20 if uses_spaces else 8
        self._held_out = np.array([text for text in dict.fromkeys(held_out) if len(text) >= self._min_length], object)
        lines = ConcatenatedLines(self._held_out.tolist())
        # Large enough for few hash collisions, and small enough for the CPU cache.
        self._hash_bits = min(max(len(lines.code_points).bit_length() + 3, 16), 26)
        hashes, held_out_indices = lines.hash_ngrams(self._ngram_size, self._hash_bits)
        # By n-gram hash, the indices of the last and the first held-out sentence that contain it.
        self._tables = np.full((2, 1 << self._hash_bits), -1, np.int32)
        self._tables[0, hashes] = held_out_indices
        self._tables[1, hashes[::-1]] = held_out_indices[::-1]

    def compute_similarities(self, texts: Sequence[str]) -> np.ndarray:
        """Return the similarity of each normalized text to its nearest held-out sentence; 0 below `MIN_SIMILARITY`."""
        from rapidfuzz import fuzz, process

        similarities = np.zeros(len(texts), np.float32)
        lines = ConcatenatedLines(texts)
        hashes, text_indices = lines.hash_ngrams(self._ngram_size, self._hash_bits)
        # A pair id is `text_index * len(held_out) + held_out_index`.
        pair_offsets = text_indices.astype(np.int64) * len(self._held_out)
        matches = (table[hashes] for table in self._tables)
        pair_ids, match_counts = np.unique(
            np.concatenate([(pair_offsets + indices)[indices >= 0] for indices in matches]), return_counts=True
        )
        text_indices, held_out_indices = np.divmod(pair_ids, max(1, len(self._held_out)))
        text_lengths = lines.lengths[text_indices]
        is_candidate = (match_counts >= 0.25 * text_lengths) & (text_lengths >= self._min_length)
        if is_candidate.any():
            queries = [texts[index][:_MAX_COMPARED_LENGTH] for index in text_indices[is_candidate].tolist()]
            candidates = [text[:_MAX_COMPARED_LENGTH] for text in self._held_out[held_out_indices[is_candidate]]]
            ratios = process.cpdist(queries, candidates, scorer=fuzz.ratio, score_cutoff=MIN_SIMILARITY)
            np.maximum.at(similarities, text_indices[is_candidate], ratios)
        return similarities
