"""Word tokenization into arrays of word ids with character offsets."""

import io
from array import array
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import regex
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from hf_lowres.errors import UserError
from hf_lowres.text.alphabet import UNSPACED, build_letter_class, sample_by_stride
from hf_lowres.text.languages import get_base_language
from hf_lowres.text.normalise import normalize_nfc

MAX_WORDS = 10_000_000
# A token without a match is punctuation.
CONTENT_PATTERN = regex.compile(r"[\p{L}\p{N}]")
# Languages in which l'eau is two words.
ELIDING_LANGUAGES = {"fr", "it", "ca", "oc"}
_ELISION_PATTERN = r"(?:\p{Latin}\p{M}*){1,5}['’](?=\p{L})"
# Character runs that are one word each: katakana, and full-width names and numbers.
_SINGLE_WORD_RUN_PATTERN = r"[\p{Katakana}ーｰﾞﾟ\u3099\u309a]+|[０-９Ａ-Ｚａ-ｚ]+"
# Character runs that need segmentation, with their maximum word length. Longer Han words are extracted as phrases.
_MAX_WORD_LENGTH_BY_RUN_PATTERN = {
    r"\p{Han}[\p{Han}\p{M}]*": 2,
    r"\p{Hiragana}[\p{Hiragana}\p{M}]*": 8,
    rf"[[{UNSPACED}]&&[\p{{L}}\p{{M}}]&&[^\u2e80-\uffff]]+": 12,
}
_NUMBER_OR_FILE_NAME_PATTERN = (
    r"[$€£#]?\d+(?:[.,:/-]\d+)*%?(?![\p{Latin}\d-])|[\p{Latin}\d]{2,}(?:[._@][\p{Ll}&&\p{Latin}]{2,})+"
)
_MAX_MATCH_LENGTH = 12
_CHARACTERS_PER_VOCABULARY_ENTRY = 20
_MAX_TRAINING_SENTENCES = 30_000
_MAX_LEARNED_WORDS = 30_000
_GRAPHEME = regex.compile(r"\X")
_SPACE_BEFORE_COMBINING_MARK = regex.compile(r" (?=\p{M})")


class WordSegmentation(NamedTuple):
    """The letter class and vocabulary of a tokenized text, with which other text is tokenized consistently."""

    letters: str
    vocabulary: Container[str]


@dataclass(frozen=True)
class TokenizedText:
    """The word tokens of a list of sentences, concatenated.

    Args:
        texts: The sentences.
        vocabulary: The distinct words, normalized with `normalize_word`.
        ids: Shape `(token_count,)`: each token's index in `vocabulary`.
        spans: Shape `(token_count, 2)`: each token's start and end offsets in its sentence.
        bounds: Shape `(len(texts) + 1,)`: sentence n has the tokens from `bounds[n]` to `bounds[n + 1]`.
        letters: The regex character class of the text's letters; see `build_letter_class`.
    """

    texts: Sequence[str]
    vocabulary: list[str]
    ids: np.ndarray
    spans: np.ndarray
    bounds: np.ndarray
    letters: str

    @property
    def segmentation(self) -> WordSegmentation:
        return WordSegmentation(self.letters, set(self.vocabulary))

    @property
    def lengths(self) -> np.ndarray:
        """The token count of each sentence."""
        return np.diff(self.bounds)

    @property
    def sentence_indices(self) -> np.ndarray:
        """The sentence index of each token."""
        return np.repeat(np.arange(len(self.texts)), self.lengths)

    def count_words(self) -> dict[str, int]:
        return dict(zip(self.vocabulary, np.bincount(self.ids).tolist(), strict=True))

    def get_punctuation_mask(self) -> np.ndarray:
        """Return a boolean mask over `vocabulary`."""
        return np.array([not CONTENT_PATTERN.search(word) for word in self.vocabulary], bool)

    def get_phrase(self, first: int, last: int) -> str:
        """Join the normalized tokens from index `first` to `last`, inclusive, with spaces."""
        return " ".join(self.vocabulary[word_id] for word_id in self.ids[first : last + 1].tolist())


def normalize_word(word: str) -> str:
    """Return the vocabulary form of `word`: NFC and casefolded."""
    return normalize_nfc(word).casefold()


def split_words(texts: Sequence[str], language: str, segmentation: WordSegmentation | None = None) -> TokenizedText:
    """Tokenize sentences into words and punctuation marks.

    Args:
        texts: The sentences.
        language: Their language code.
        segmentation: If given, scripts without spaces are segmented by longest match against its vocabulary, and a
            number or file name is one token. Otherwise a unigram model is trained on `texts` to segment them.
    """
    letters = segmentation.letters if segmentation else build_letter_class(texts)
    pattern = _compile_token_pattern(letters, language, match_numbers_and_file_names=bool(segmentation))
    segmenters = [
        _create_longest_match_segmenter(segmentation.vocabulary)
        if segmentation
        else _train_segmenter(texts, run_pattern, max_word_length)
        for run_pattern, max_word_length in _MAX_WORD_LENGTH_BY_RUN_PATTERN.items()
    ]
    surface_form_ids: dict[str, int] = {}
    ids = array("i")
    spans = array("i")
    bounds = [0]
    for text in texts:
        for match in pattern.finditer(text):
            offset = match.start()
            words = segmenters[match.lastindex - 1](match[0]) if match.lastindex else [match[0]]
            for word in words:
                ids.append(surface_form_ids.setdefault(word, len(surface_form_ids)))
                spans.extend((offset, offset + len(word)))
                offset += len(word)
        bounds.append(len(ids))
        if len(ids) > MAX_WORDS:
            raise UserError(f"The {language} text has over {MAX_WORDS:,} words. Select a subset with `lines`.")
    vocabulary, word_ids = index_words(list(map(normalize_word, surface_form_ids)))
    return TokenizedText(
        texts, vocabulary, word_ids[np.asarray(ids)], np.asarray(spans).reshape(-1, 2), np.array(bounds), letters
    )


def _compile_token_pattern(letters: str, language: str, match_numbers_and_file_names: bool) -> regex.Pattern:
    """Only the runs that need segmentation are capture groups."""
    alternatives = []
    if match_numbers_and_file_names:
        alternatives.append(_NUMBER_OR_FILE_NAME_PATTERN)
    alternatives.append(_SINGLE_WORD_RUN_PATTERN)
    alternatives.extend(f"({run_pattern})" for run_pattern in _MAX_WORD_LENGTH_BY_RUN_PATTERN)
    if get_base_language(language) in ELIDING_LANGUAGES:
        alternatives.append(_ELISION_PATTERN)
    alternatives.append(rf"[[{letters}\p{{N}}]--[{UNSPACED}\p{{Han}}]]+")
    alternatives.append(r"\S\p{M}*")
    return regex.compile("|".join(alternatives), regex.VERSION1)


def _create_longest_match_segmenter(vocabulary: Container[str]) -> Callable[[str], list[str]]:
    def segment_run(run: str) -> list[str]:
        graphemes = _GRAPHEME.findall(run)
        words = []
        start = 0
        while start < len(graphemes):
            matching_lengths = (
                length
                for length in range(_MAX_MATCH_LENGTH, 1, -1)
                if normalize_word("".join(graphemes[start : start + length])) in vocabulary
            )
            word_length = next(matching_lengths, 1)
            words.append("".join(graphemes[start : start + word_length]))
            start += word_length
        return words

    return segment_run


def _train_segmenter(texts: Sequence[str], run_pattern: str, max_word_length: int) -> Callable[[str], list[str]]:
    """Train a SentencePiece unigram model on the matching runs. The segmenter never splits off a combining mark."""
    find_runs = regex.compile(run_pattern, regex.VERSION1).findall
    runs = [run[:200] for text in sample_by_stride(texts, _MAX_TRAINING_SENTENCES) for run in find_runs(text[:1000])]
    if not runs:
        return _GRAPHEME.findall
    model = io.BytesIO()
    word_count = min(_MAX_LEARNED_WORDS, 100 + sum(map(len, runs)) // _CHARACTERS_PER_VOCABULARY_ENTRY)
    SentencePieceTrainer.train(
        sentence_iterator=iter(runs),
        model_writer=model,
        vocab_size=len(set("".join(runs))) + word_count,
        max_sentencepiece_length=max_word_length,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        num_threads=1,  # The result depends on the number of threads.
        minloglevel=2,
    )
    processor = SentencePieceProcessor(model_proto=model.getvalue())
    return lambda run: _SPACE_BEFORE_COMBINING_MARK.sub("", " ".join(processor.encode(run, out_type=str))).split()


def index_words(words: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the distinct `words` in order of first occurrence, and each word's index in that list."""
    ids_by_word: dict[str, int] = {}
    word_ids = np.array([ids_by_word.setdefault(word, len(ids_by_word)) for word in words], np.int64)
    return list(ids_by_word), word_ids
