"""Extracting and scoring the phrase pairs that are consistent with a word alignment (Koehn et al., 2003)."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from hf_lowres.lexicon.alignment import Alignment
from hf_lowres.lexicon.dictionaries.entries import Entry
from hf_lowres.lexicon.words import TokenizedText

# The number of occurrences of a phrase pair from which its surface forms are selected.
_SURFACE_FORM_SAMPLE_SIZE = 25


class _PhraseIndex:
    """The phrases of one side. Methods take arrays `first` and `last` of inclusive token indices into `text.ids`."""

    def __init__(
        self, text: TokenizedText, other_text: TokenizedText, links: np.ndarray, max_words: int, allow_punctuation: bool
    ) -> None:
        self._text = text
        self._max_words = max_words
        self._sentence_indices = text.sentence_indices
        indices, other_indices = links.T
        # For each token, the minimum and maximum index of its aligned tokens. The maximum is -1 if it is unaligned.
        self._min_aligned = np.full(len(text.ids), len(other_text.ids))
        self._max_aligned = np.full(len(text.ids), -1)
        np.minimum.at(self._min_aligned, indices, other_indices)
        np.maximum.at(self._max_aligned, indices, other_indices)
        is_forbidden = np.zeros(len(text.vocabulary), bool) if allow_punctuation else text.get_punctuation_mask()
        self._cumulative_forbidden = np.append(0, is_forbidden[text.ids].cumsum())
        lexical_weights = _compute_lexical_weights(text, other_text, indices, other_indices)
        self._cumulative_log_weights = np.append(0, np.log(lexical_weights).cumsum())

    def is_valid_span(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Test that each span has at most `max_words` tokens, no forbidden punctuation, and lies in one sentence."""
        return (
            (last - first < self._max_words)
            & (self._cumulative_forbidden[last + 1] == self._cumulative_forbidden[first])
            & (self._sentence_indices[first] == self._sentence_indices[last])
        )

    def iterate_spans(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, for each length, the valid spans whose first and last tokens are aligned."""
        for offset in range(self._max_words):
            first = np.flatnonzero(self._max_aligned[: max(0, len(self._max_aligned) - offset)] >= 0)
            first = first[(self._max_aligned[first + offset] >= 0) & self.is_valid_span(first, first + offset)]
            yield first, first + offset

    def can_extend_left(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Test whether each span can be extended by a preceding unaligned token."""
        return (first > 0) & (self._max_aligned[first - 1] < 0) & self.is_valid_span(first - 1, last)

    def project_spans(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and last tokens on the other side that each span is aligned to."""
        projected_first = self._min_aligned[first]
        projected_last = self._max_aligned[first]
        for offset in range(1, self._max_words):
            indices = np.minimum(first + offset, last)
            projected_first = np.minimum(projected_first, self._min_aligned[indices])
            projected_last = np.maximum(projected_last, self._max_aligned[indices])
        return projected_first, projected_last

    def index_phrases(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each span's phrase id, and the phrase's count in the text, including unaligned occurrences."""
        word_ids = self._text.ids
        phrase_ids = np.zeros_like(first)
        phrase_counts = np.zeros_like(first)
        ngram_ids = np.zeros_like(word_ids)
        for offset in range(min(self._max_words, len(word_ids))):
            ngram_count = len(word_ids) - offset
            is_same_sentence = self._sentence_indices[offset:] == self._sentence_indices[:ngram_count]
            # The id 0 represents any token beyond the end of the sentence.
            next_ids = np.where(is_same_sentence, word_ids[offset:] + 1, 0)
            keys = ngram_ids[:ngram_count] * (len(word_ids) + 1) + next_ids
            _, ngram_ids, ngram_counts = np.unique(keys, return_inverse=True, return_counts=True)
            has_length = last - first == offset
            phrase_ids[has_length] = ngram_ids[first[has_length]] * self._max_words + offset
            phrase_counts[has_length] = ngram_counts[ngram_ids[first[has_length]]]
        return phrase_ids, phrase_counts

    def get_log_weights(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        return self._cumulative_log_weights[last + 1] - self._cumulative_log_weights[first]

    def select_surface_form(self, first: np.ndarray, last: np.ndarray) -> str:
        """Return the most frequent spelling, with a low weight for sentence-initial occurrences."""
        text = self._text
        weights = Counter[str]()
        for first_index, last_index in zip(first.tolist(), last.tolist(), strict=True):
            sentence_index = self._sentence_indices[first_index]
            surface_form = text.texts[sentence_index][text.spans[first_index, 0] : text.spans[last_index, 1]]
            weights[surface_form] += 1 if first_index == text.bounds[sentence_index] else _SURFACE_FORM_SAMPLE_SIZE
        return weights.most_common(1)[0][0]


def _compute_lexical_weights(
    text: TokenizedText, other_text: TokenizedText, indices: np.ndarray, other_indices: np.ndarray
) -> np.ndarray:
    """For each token, average w(token | g) over its aligned tokens g. Unaligned tokens are aligned to a null word."""
    unaligned_indices = np.flatnonzero(np.bincount(indices, minlength=len(text.ids)) == 0)
    token_indices = np.append(indices, unaligned_indices)
    aligned_ids = np.append(other_text.ids[other_indices] + 1, np.zeros_like(unaligned_indices))
    keys = aligned_ids * len(text.ids) + text.ids[token_indices]
    _, pair_ids, pair_counts = np.unique(keys, return_inverse=True, return_counts=True)
    link_weights = pair_counts[pair_ids] / np.bincount(aligned_ids)[aligned_ids]
    return np.bincount(token_indices, link_weights) / np.bincount(token_indices)


def _find_consistent_spans(source: _PhraseIndex, target: _PhraseIndex, extend_left: bool) -> np.ndarray:
    """Return shape `(4, occurrence_count)`: the first and last source tokens, and the first and last target tokens."""
    spans_by_length = []
    for source_first, source_last in source.iterate_spans():
        target_first, target_last = source.project_spans(source_first, source_last)
        projected_first, projected_last = target.project_spans(target_first, target_last)
        is_consistent = (projected_first == source_first) & (projected_last == source_last)
        candidates = np.stack([source_first, source_last, target_first, target_last])
        spans_by_length.append(candidates[:, is_consistent & target.is_valid_span(target_first, target_last)])
    spans = np.concatenate(spans_by_length, 1)
    if extend_left:
        for side, row in ((source, 0), (target, 2)):
            extended_spans = spans[:, side.can_extend_left(*spans[row : row + 2])]
            extended_spans[row] -= 1
            spans = np.concatenate([spans, extended_spans], 1)
    return spans


def extract_phrase_pairs(
    alignment: Alignment, max_words: int, min_count: int, min_score: float, for_decoding: bool = False
) -> Iterator[Entry]:
    """Yield the consistent phrase pairs, scored by the geometric mean of p(t|s), p(s|t), lex(t|s) and lex(s|t).

    p(t|s) is the fraction of all occurrences of s that are paired with t. The lexical weights are those of the
    best-scoring occurrence.

    Args:
        alignment: The word-aligned corpus.
        max_words: The maximum token count of each phrase.
        min_count: The minimum number of occurrences of a phrase pair.
        min_score: The minimum score.
        for_decoding: Whether the pairs are for a phrase table instead of a dictionary. They may then contain
            punctuation or begin with an unaligned word, and have the format of `TokenizedText.get_phrase`.
    """
    if not len(alignment.links):
        return
    source = _PhraseIndex(alignment.source, alignment.target, alignment.links, max_words, for_decoding)
    target = _PhraseIndex(alignment.target, alignment.source, alignment.links[:, ::-1], max_words, for_decoding)
    spans = _find_consistent_spans(source, target, extend_left=for_decoding)
    source_spans = spans[:2]
    target_spans = spans[2:]
    source_ids, source_counts = source.index_phrases(*source_spans)
    target_ids, target_counts = target.index_phrases(*target_spans)
    order = np.lexsort((target_ids, source_ids))
    pair_starts = np.flatnonzero(np.diff(source_ids[order], prepend=-1) | np.diff(target_ids[order], prepend=-1))
    pair_counts = np.diff(pair_starts, append=len(order))
    log_weights = source.get_log_weights(*source_spans) + target.get_log_weights(*target_spans)
    max_log_weights = np.maximum.reduceat(log_weights[order], pair_starts)
    scores = (pair_counts**2 / (source_counts * target_counts)[order[pair_starts]] * np.exp(max_log_weights)) ** 0.25
    for pair_index in np.flatnonzero((pair_counts >= min_count) & (scores >= min_score - 1e-6)):
        occurrences = order[pair_starts[pair_index] :][: min(pair_counts[pair_index], _SURFACE_FORM_SAMPLE_SIZE)]
        if for_decoding:
            source_phrase = alignment.source.get_phrase(*source_spans[:, occurrences[0]])
            target_phrase = alignment.target.get_phrase(*target_spans[:, occurrences[0]])
        else:
            source_phrase = source.select_surface_form(*source_spans[:, occurrences])
            target_phrase = target.select_surface_form(*target_spans[:, occurrences])
        yield Entry(source_phrase, target_phrase, float(scores[pair_index]))
