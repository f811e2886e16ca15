"""Detection of sentences that training and held-out data share when they are segmented differently.

A sentence of either side may occur inside a longer segment of the other. Text is compared by its `identity`. The
boundary rules are independent of `text.sentences`, so that a change to translation does not move a run's splits.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import regex

from hf_lowres.text.languages import get_base_language, get_script, uses_spaces
from hf_lowres.text.ngrams import ConcatenatedLines
from hf_lowres.text.normalise import identity

# The words that a match needs, by the weaker of its two boundaries: a sentence end, a possible one (a colon, a
# quotation mark, a tag or a capitalized word), or any word boundary.
_MIN_WORDS_AT_SENTENCE_END = 3
_MIN_WORDS_AT_POSSIBLE_END = 5
_MIN_WORDS_AT_WORD_BOUNDARY = 10
# A sentence in more distinct training segments than this is a stock phrase.
_MAX_SEGMENTS_PER_SENTENCE = 10
_MAX_SEGMENTS_PER_SHORT_SENTENCE = 2
# Bounds the work at each boundary. A longer sentence is matched by this many of its first characters.
_MAX_SENTENCE_LENGTH = 500
# Scripts that write a syllable or a morpheme as one character.
_DENSE_SCRIPTS = {"Hans", "Hant", "Hani", "Jpan", "Kore", "Ethi"}
_NOUN_CAPITALIZING_LANGUAGES = {"de", "gsw", "lb", "nds"}

# A period after a digit, an initial or a short capitalized word is taken for that of an abbreviation.
_SENTENCE_END = regex.compile(
    r"\p{Sentence_Terminal}(?:(?<![\x00-\x7f])|(?<!(?:\d|\b\p{L}|\b\p{Lu}\p{Ll}{1,2})\.)[\p{Pe}\p{Pf}\p{Pi}\"']{0,3}\s)"
)
# Such a period may end a sentence too. A span between these periods has up to this many parts.
_AMBIGUOUS_END = regex.compile(r"\.[\p{Pe}\p{Pf}\p{Pi}\"']{0,3}\s")
_MAX_PARTS_PER_SPAN = 4
_WORD_GAP = regex.compile(r"([\p{P}\p{Z}\p{Cc}]+|(?<=[>|])|(?=[<|]))")
_TERMINAL = regex.compile(r"[\p{Sentence_Terminal}…]")
_POSSIBLE_TERMINAL = regex.compile(r"^$|[\p{Cc}\p{Ps}\p{Pe}\p{Pi}\p{Pf}:;\"：；•–—།]")


def _extract_spans(sentence: str) -> Iterator[str]:
    """Yield the proper substrings of `sentence` that would be sentences if its ambiguous periods were boundaries."""
    parts = _AMBIGUOUS_END.split(sentence)
    for part_count in range(1, min(len(parts) - 1, _MAX_PARTS_PER_SPAN) + 1):
        for start in range(len(parts) - part_count + 1):
            yield ". ".join(parts[start : start + part_count])


class _Segmenter:
    """The sentences and the boundaries of text in one language."""

    def __init__(self, language: str) -> None:
        self._uses_spaces = uses_spaces(language)
        self._capitalizes_nouns = get_base_language(language) in _NOUN_CAPITALIZING_LANGUAGES
        is_dense = get_script(language) in _DENSE_SCRIPTS
        self._characters_per_word = 2 if is_dense else 4
        self.min_length = 7 if is_dense else 15

    def extract_sentences(self, segment: str, segment_identity: str) -> Iterator[tuple[str, int]]:
        """Yield the identity and the word count of the segment and of each sentence that is long enough to match."""
        texts = [(segment, segment_identity, _MIN_WORDS_AT_SENTENCE_END)]
        sentences = _SENTENCE_END.split(segment)
        if len(sentences) > 1:
            texts += [(sentence, identity(sentence), _MIN_WORDS_AT_SENTENCE_END) for sentence in sentences]
        for sentence in sentences:
            texts += [(span, identity(span), _MIN_WORDS_AT_POSSIBLE_END) for span in _extract_spans(sentence)]
        for text, key, min_word_count in texts:
            word_count = len(text.split()) if self._uses_spaces else len(key) // self._characters_per_word
            if len(key) >= self.min_length and word_count >= min_word_count:
                yield key[:_MAX_SENTENCE_LENGTH], word_count

    def find_boundaries(self, segment: str) -> tuple[str, dict[int, int]]:
        """Return the segment's identity, and for each boundary's offset in it the words that a match needs there."""
        parts = _WORD_GAP.split(segment)
        keys: list[str] = []
        min_words: dict[int, int] = {}
        offset = 0
        for gap, word in zip([".", *parts[1::2]], parts[::2], strict=True):
            if _TERMINAL.search(gap):
                min_words[offset] = _MIN_WORDS_AT_SENTENCE_END
            elif self._has_initial_capital(word) or not self._uses_spaces or _POSSIBLE_TERMINAL.search(gap):
                min_words.setdefault(offset, _MIN_WORDS_AT_POSSIBLE_END)
            else:
                min_words.setdefault(offset, _MIN_WORDS_AT_WORD_BOUNDARY)
            keys.append(identity(word))
            offset += len(keys[-1])
        min_words[offset] = _MIN_WORDS_AT_SENTENCE_END
        return "".join(keys), min_words

    def _has_initial_capital(self, word: str) -> bool:
        """Whether the case of `word` suggests the start of a sentence."""
        return word[:1].isupper() and word != "I" and not self._capitalizes_nouns


class _SentenceIndex:
    """Sentences by their first `prefix_length` characters, for lookup at each boundary of a segment."""

    def __init__(self, sentences: Iterable[tuple[str, int]], prefix_length: int) -> None:
        self.word_counts = dict(sentences)
        self._prefix_length = prefix_length
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for sentence in self.word_counts:
            self._lengths[sentence[:prefix_length]].add(len(sentence))

    def find_sentences(self, key: str, min_words: dict[int, int]) -> Iterator[str]:
        """Yield the sentences in a segment, which is given as `_Segmenter.find_boundaries` returns it."""
        for start, min_words_at_start in min_words.items():
            for length in self._lengths.get(key[start : start + self._prefix_length], ()):
                min_words_at_end = 0 if length == _MAX_SENTENCE_LENGTH else min_words.get(start + length)
                if min_words_at_end is None:
                    continue
                sentence = key[start : start + length]
                if self.word_counts.get(sentence, 0) >= max(min_words_at_start, min_words_at_end):
                    yield sentence


class _AffixFilter:
    """Rejects the segments that lack the first or the last `size` characters of every sentence, in bulk."""

    def __init__(self, sentences: Sequence[str], size: int) -> None:
        self._size = size
        self._bits = min(len(sentences).bit_length() + 11, 26)
        self._tables = np.zeros((2, 1 << self._bits), bool)
        for table, affix in zip(self._tables, (slice(size), slice(-size, None)), strict=True):
            hashes, _ = ConcatenatedLines([sentence[affix] for sentence in sentences]).hash_ngrams(size, self._bits)
            table[hashes] = True

    def select_candidates(self, keys: Sequence[str]) -> np.ndarray:
        """Return a mask over `keys`, the identities of segments."""
        hashes, key_indices = ConcatenatedLines(keys).hash_ngrams(self._size, self._bits)
        has_prefix, has_suffix = (
            np.bincount(key_indices[table[hashes]], minlength=len(keys)) > 0 for table in self._tables
        )
        return has_prefix & has_suffix


class SentenceOverlap:
    """Finds the training segments that share a sentence with held-out segments of the same language.

    Time is linear in the length of the text.

    Args:
        held_out (`Sequence[str]`):
            Dev and test segments.
        language (`str`):
            Language code of all segments.
    """

    def __init__(self, held_out: Sequence[str], language: str) -> None:
        self._segmenter = segmenter = _Segmenter(language)
        self._held_out = [segmenter.find_boundaries(segment) for segment in held_out]
        self._prefixes = {
            key[start : start + segmenter.min_length] for key, starts in self._held_out for start in starts
        }
        sentences = (
            sentence for segment in held_out for sentence in segmenter.extract_sentences(segment, identity(segment))
        )
        self._index = _SentenceIndex(sentences, segmenter.min_length)
        self._filter = _AffixFilter(list(self._index.word_counts), segmenter.min_length)
        # Training sentences that a held-out segment may contain, with their word counts.
        self._candidates: dict[str, int] = {}
        # By sentence, the row and the hash of each training segment that has it.
        self._occurrences: dict[str, list[tuple[int, int]]] = defaultdict(list)

    def add_segments(self, first_row: int, segments: Sequence[str], keys: Sequence[str], mask: np.ndarray) -> None:
        """Scan a chunk of the training segments.

        Args:
            first_row (`int`):
                Row index of the first segment.
            segments (`Sequence[str]`):
                The segments.
            keys (`Sequence[str]`):
                The `identity` of each segment.
            mask (`np.ndarray` of shape `(segment_count,)`):
                `False` for the segments to skip.
        """
        segmenter = self._segmenter
        is_candidate = self._filter.select_candidates(keys)
        for index in np.flatnonzero(mask).tolist():
            segment, key = segments[index], keys[index]
            sentences: set[str] = set()
            if is_candidate[index]:
                sentences.update(self._index.find_sentences(*segmenter.find_boundaries(segment)))
            for sentence, word_count in segmenter.extract_sentences(segment, key):
                if sentence[: segmenter.min_length] in self._prefixes:
                    self._candidates[sentence] = word_count
                    sentences.add(sentence)
            for sentence in sentences:
                self._occurrences[sentence].append((first_row + index, hash(key)))

    def find_leaks(self) -> dict[int, int]:
        """Map each scanned row that leaks to the index of a held-out segment that it shares a sentence with.

        A stock phrase, which many training segments have, is not a leak.
        """
        shared = {**self._index.word_counts, **self._candidates}
        index = _SentenceIndex(
            ((sentence, shared[sentence]) for sentence in self._occurrences), self._segmenter.min_length
        )
        held_out_indices: dict[str, int] = {}
        for held_out_index, boundaries in enumerate(self._held_out):
            for sentence in index.find_sentences(*boundaries):
                held_out_indices.setdefault(sentence, held_out_index)
        leaks: dict[int, int] = {}
        for sentence, held_out_index in held_out_indices.items():
            rows, segment_hashes = zip(*self._occurrences[sentence], strict=True)
            is_short = shared[sentence] < _MIN_WORDS_AT_POSSIBLE_END
            if len(set(segment_hashes)) <= (
                _MAX_SEGMENTS_PER_SHORT_SENTENCE if is_short else _MAX_SEGMENTS_PER_SENTENCE
            ):
                for row in rows:
                    leaks.setdefault(row, held_out_index)
        return leaks
