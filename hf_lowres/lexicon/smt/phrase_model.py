"""A phrase-based translation model: a phrase table, an n-gram language model and a distortion penalty."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np

from hf_lowres.errors import UserError, summarize_error
from hf_lowres.lexicon.dictionaries.entries import Entry
from hf_lowres.lexicon.kneser_ney import KneserNey
from hf_lowres.lexicon.smt.detokenization import Detokenizer, SurfaceForm
from hf_lowres.lexicon.smt.stack_search import (
    LANGUAGE_MODEL_ORDER,
    MAX_SENTENCE_WORDS,
    FeatureWeights,
    Lattice,
    StackSearch,
)
from hf_lowres.lexicon.words import CONTENT_PATTERN, TokenizedText, WordSegmentation, normalize_word, split_words
from hf_lowres.text.languages import Direction

MAX_PHRASE_LENGTH = 3
MAX_TRANSLATION_OPTIONS = 6
_BATCH_SIZE = 500
# The translation score for copying a word that is not in the phrase table.
_COPY_SCORE = 0.1
# Maps a source phrase to its translations, by descending score. Phrases have the format of `TokenizedText.get_phrase`.
# A translation that does not occur in the target data keeps its dictionary spelling, joined with no-break spaces.
PhraseTable = dict[str, list[tuple[str, float]]]


def build_phrase_table(entries: Iterable[Entry], max_options: int = MAX_TRANSLATION_OPTIONS) -> PhraseTable:
    """Keep the `max_options` best translations of each source. Drop entries with digits, so that numbers are copied."""
    table: dict[str, dict[str, float]] = defaultdict(dict)
    for source, target, score in sorted(entries, key=lambda entry: -entry.score):
        is_short = max(source.count(" "), target.count(" ")) < MAX_PHRASE_LENGTH
        if is_short and score > 0 and len(table[source]) < max_options and not any(map(str.isdigit, source + target)):
            table[source].setdefault(target, score)
    return {source: list(targets.items()) for source, targets in table.items() if targets}


@dataclass(frozen=True)
class TargetLanguage:
    """The target-side components of a phrase-based model.

    Args:
        vocabulary: The normalized target words.
        detokenizer: Restores casing and spacing.
        model: The language model. The ids `len(vocabulary)` and `len(vocabulary) + 1` are UNK and EOS.
    """

    vocabulary: list[str]
    detokenizer: Detokenizer
    model: KneserNey

    @classmethod
    def from_words(cls, text: TokenizedText) -> "TargetLanguage":
        """Train the detokenizer and the language model on `text`."""
        eos_id = len(text.vocabulary) + 1
        sentences = [[*text.ids[start:stop].tolist(), eos_id] for start, stop in pairwise(text.bounds)]
        return cls(
            text.vocabulary, Detokenizer.from_words(text), KneserNey(sentences, eos_id + 1, LANGUAGE_MODEL_ORDER)
        )

    @cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.vocabulary)}


@dataclass(frozen=True)
class PhraseModel:
    """A phrase-based translation model for one direction.

    Args:
        direction: The source and target languages.
        table: The phrase table.
        target: The target vocabulary, detokenizer and language model.
        weights: The feature weights. With `None`, decoding is monotone and greedy: it takes the best translation of
            the longest phrase at each position.
        letters: The regex character class of the letters in the source training data.
    """

    direction: Direction
    table: PhraseTable
    target: TargetLanguage
    weights: FeatureWeights | None
    letters: str

    @cached_property
    def _segmentation(self) -> WordSegmentation:
        return WordSegmentation(self.letters, {word for phrase in self.table for word in phrase.split(" ")})

    def translate(self, sentences: Sequence[str], beam_size: int) -> list[str]:
        batches = (sentences[start : start + _BATCH_SIZE] for start in range(0, len(sentences), _BATCH_SIZE))
        return [text for batch in batches for text in self.collect_options(batch).decode(self.weights, beam_size)]

    def collect_options(self, sentences: Sequence[str]) -> "TranslationOptions":
        """Look up the translation options of `sentences`, which can then be decoded with different weights."""
        text = split_words(sentences, self.direction.src, self._segmentation)
        return TranslationOptions(text, self.table, self.target)

    def save(self, path: Path) -> None:
        """Write an .npz file with the language model's arrays, and everything else as JSON under the key `text`."""
        detokenizer_state = self.target.detokenizer.to_dict()
        state = self.direction, self.table, self.weights, self.letters, self.target.vocabulary, detokenizer_state
        with path.open("wb") as stream:
            encoded_state = np.frombuffer(json.dumps(state).encode(), np.uint8)
            np.savez_compressed(stream, allow_pickle=False, text=encoded_state, **self.target.model.to_arrays())

    @classmethod
    def load(cls, path: Path) -> "PhraseModel":
        try:
            with np.load(path) as arrays:
                direction, table, weights, letters, vocabulary, detokenizer_state = json.loads(arrays["text"].tobytes())
                detokenizer = Detokenizer.from_dict(detokenizer_state)
                target = TargetLanguage(vocabulary, detokenizer, KneserNey.from_arrays(arrays))
        except Exception as error:  # A corrupt file can raise many exception types.
            raise UserError(f"{path} is missing or damaged ({summarize_error(error)}). Restore it.") from error
        return cls(Direction(*direction), table, target, weights and FeatureWeights(*weights), letters)


def _encode_phrase(phrase: str, word_ids: dict[str, int]) -> list[int | SurfaceForm]:
    return [
        word_ids[word] if word in word_ids else SurfaceForm(word.replace("\xa0", " ")) for word in phrase.split(" ")
    ]


def _copy_token(sentence: str, start: int, end: int) -> SurfaceForm:
    """Return `sentence[start:end]`. A punctuation mark keeps the spacing that it has in `sentence`."""
    token = sentence[start:end]
    if CONTENT_PATTERN.search(token):
        return SurfaceForm(token)
    previous_character = sentence[start - 1 : start].strip()
    next_character = sentence[end : end + 1].strip()
    joins_right = next_character and (CONTENT_PATTERN.match(next_character) or not previous_character)
    return SurfaceForm(token, bool(previous_character), bool(joins_right))


class TranslationOptions:
    """The translation options of every source phrase in a batch. A word without a phrase table entry is copied.

    Args:
        text: The source sentences. Longer ones are decoded in segments of `MAX_SENTENCE_WORDS` words.
        table: The phrase table.
        target: The target vocabulary, detokenizer and language model.
    """

    def __init__(self, text: TokenizedText, table: PhraseTable, target: TargetLanguage) -> None:
        self._sentences = text.texts
        self._target = target
        self._segment_starts = [
            range(start, stop, MAX_SENTENCE_WORDS) for start, stop in pairwise(text.bounds.tolist())
        ]
        word_ids = target.word_ids
        source_words = [text.vocabulary[word_id] for word_id in text.ids.tolist()]
        # The target words and log score of each option. Each source phrase has a range of option indices.
        self._option_words: list[list[int | SurfaceForm]] = []
        log_scores: list[float] = []
        options_by_phrase: dict[str, range] = {}
        # The lattice edges: (source start, source length, option index).
        edges = []

        def add_options(translations: Sequence[tuple[list[int | SurfaceForm], float]]) -> range:
            self._option_words.extend(words for words, _ in translations)
            log_scores.extend(math.log(score) for _, score in translations)
            return range(len(log_scores) - len(translations), len(log_scores))

        for sentence, segment_starts in zip(text.texts, self._segment_starts, strict=True):
            for start in range(segment_starts.start, segment_starts.stop):
                segment_start = segment_starts[(start - segment_starts.start) // MAX_SENTENCE_WORDS]
                segment_stop = min(segment_starts.stop, segment_start + MAX_SENTENCE_WORDS)
                if source_words[start] not in table:
                    copied_token = _copy_token(sentence, *text.spans[start].tolist())
                    edges.append((start, 1, add_options([([copied_token], _COPY_SCORE)])[0]))
                for end in range(start + 1, min(start + MAX_PHRASE_LENGTH, segment_stop) + 1):
                    phrase = " ".join(source_words[start:end])
                    if phrase in table and phrase not in options_by_phrase:
                        options_by_phrase[phrase] = add_options(
                            [(_encode_phrase(translation, word_ids), score) for translation, score in table[phrase]]
                        )
                    edges.extend((start, end - start, option) for option in options_by_phrase.get(phrase, ()))
        starts, lengths, self._edge_options = np.array(edges, np.int64).reshape(-1, 3).T
        unknown_id = len(word_ids)
        tokens = np.full((len(log_scores), MAX_PHRASE_LENGTH), -1)
        for row, words in zip(tokens, self._option_words, strict=True):
            row[: len(words)] = [
                word if isinstance(word, int) else word_ids.get(normalize_word(word.text), unknown_id) for word in words
            ]
        bounds = np.array([*chain(*self._segment_starts), len(source_words)])
        edge_scores = np.array(log_scores)[self._edge_options]
        self._lattice = Lattice(bounds, starts, lengths, tokens[self._edge_options], edge_scores)

    def _find_monotone_paths(self) -> list[list[int]]:
        lattice = self._lattice
        longest_first = np.lexsort((-lattice.lengths, lattice.starts))
        best_edges = longest_first[np.searchsorted(lattice.starts, np.arange(lattice.bounds[-1]))].tolist()
        paths = []
        for position, stop in pairwise(lattice.bounds.tolist()):
            path = []
            while position < stop:
                path.append(best_edges[position])
                position += lattice.lengths[best_edges[position]]
            paths.append(path)
        return paths

    def decode(self, weights: FeatureWeights | None, beam_size: int) -> list[str]:
        """Return each sentence's best translation: by beam search, or by greedy monotone decoding without `weights`."""
        if weights:
            paths = iter(StackSearch(self._lattice, self._target.model, weights, beam_size).run())
        else:
            paths = iter(self._find_monotone_paths())
        translations = []
        for sentence, segment_starts in zip(self._sentences, self._segment_starts, strict=True):
            edges = list(chain(*islice(paths, len(segment_starts))))
            words = [word for option in self._edge_options[edges].tolist() for word in self._option_words[option]]
            translations.append(self._target.detokenizer.detokenize(words, capitalize=not sentence[:1].islower()))
        return translations
