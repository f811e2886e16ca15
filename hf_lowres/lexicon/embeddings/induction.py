"""Bilingual lexicon induction: aligning the word vectors of two non-parallel corpora."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from hf_lowres.corpus.spec import Options
from hf_lowres.errors import UserError
from hf_lowres.lexicon.dictionaries.entries import Entry
from hf_lowres.lexicon.embeddings.mapping import EmbeddingSpaces, find_nearest_translations
from hf_lowres.lexicon.embeddings.unsupervised_initialization import (
    initialize_adversarially,
    initialize_by_gromov_wasserstein,
)
from hf_lowres.lexicon.embeddings.vectors import WordVectors, read_vectors, require_extra, train_word2vec
from hf_lowres.lexicon.words import CONTENT_PATTERN, TokenizedText, normalize_word
from hf_lowres.progress import log

WordPairs = Sequence[tuple[str, str]]
MAPPING_FAILURE_MESSAGE = (
    "The two languages' word vectors could not be mapped onto each other: the mapping fits no better than one from a "
    "random initialization. Provide a dictionary of a few hundred frequent words, or more monolingual data on similar "
    "topics in both languages."
)
_MIN_SEED_PAIRS = 5
_MIN_VOCABULARY_SIZE = 100
_TEMPERATURE = 0.05


class InductionOptions(Options):
    """The options of commands and stages that map word vectors."""

    mapping: Literal["auto", "seed", "identical", "adversarial", "gromov-wasserstein"] = Field(
        "auto", description="How the mapping is initialized. auto: from the dictionary, or else from identical strings."
    )
    src_vectors: str | None = Field(None, description="A .vec file to use instead of training source word vectors.")
    tgt_vectors: str | None = Field(None, description="The same for the target language.")

    @property
    def files(self) -> list[Path | None]:
        """The paths of `src_vectors` and `tgt_vectors`."""
        return [Path(name).expanduser() if name else None for name in (self.src_vectors, self.tgt_vectors)]

    def validate_induction(self, has_dictionary: bool) -> None:
        """Raise `UserError` for conflicting options, missing files and missing dependencies."""
        if self.mapping == "seed" and not has_dictionary:
            raise UserError("`mapping=seed` needs a dictionary. Provide one, or choose another `mapping`.")
        if has_dictionary and self.mapping not in ("auto", "seed"):
            raise UserError(f"The dictionary would have no effect with `mapping={self.mapping}`. Remove one of them.")
        if missing_paths := [path for path in self.files if path and not path.is_file()]:
            raise UserError(f"{missing_paths[0]} not found. Provide a .vec file of word vectors.")
        if not all(self.files):
            require_extra("Training word vectors")
        if self.mapping == "gromov-wasserstein":
            require_extra("Gromov-Wasserstein", "ot")

    def load_vectors(
        self, texts: Sequence[TokenizedText | None], seed: int, encoding: str | None = None
    ) -> list[WordVectors]:
        """Return the source and target vectors, each read from its file or else trained with word2vec.

        Args:
            texts: The source and target monolingual data. Either may be `None` if that language has a vector file.
            seed: The random seed for word2vec.
            encoding: The encoding of the vector files.
        """
        vectors = []
        for path, text in zip(self.files, texts, strict=True):
            if path:
                vectors.append(read_vectors(path, encoding))
            elif text:
                log.info("Training word vectors on %s words.", f"{len(text.ids):,}")
                vectors.append(train_word2vec(text, seed, min_count=3, vector_size=128, window=4))
        return vectors


@dataclass(frozen=True)
class AlignedVectors:
    """The word vectors of two languages in a shared space.

    Args:
        source: The rotated source vectors.
        target: The target vectors.
        mapping: The initialization method that was used.
        fit: The mean cosine between frequent words and their best matches.
        has_failed: Whether the mapping is no better than one from a random initialization.
    """

    source: WordVectors
    target: WordVectors
    mapping: str
    fit: float
    has_failed: bool

    @property
    def reversed(self) -> "AlignedVectors":
        return AlignedVectors(self.target, self.source, self.mapping, self.fit, self.has_failed)

    def get_translation_probabilities(self, top_k: int) -> dict[str, dict[str, float]]:
        """Map each source word to its `top_k` translations and the softmax of their scores, in descending order."""
        target_rows, scores = find_nearest_translations(self.source, self.target, top_k)
        probabilities = np.exp((scores - scores[:, :1]) / _TEMPERATURE)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        return {
            word: dict(zip(map(self.target.words.__getitem__, rows), values, strict=True))
            for word, rows, values in zip(self.source.words, target_rows.tolist(), probabilities.tolist(), strict=True)
        }

    def create_entries(self, top_k: int) -> list[list[Entry]]:
        """Return each word's `top_k` entries for the forward and the backward direction, scored by √(p(t|s) p(s|t))."""
        forward = self.get_translation_probabilities(2 * top_k)
        backward = self.reversed.get_translation_probabilities(2 * top_k)
        return [
            [
                Entry(word, translation, math.sqrt(probability * max(inverse_table[translation].get(word, 0), 0.01)))
                for word, translations in table.items()
                for translation, probability in islice(translations.items(), top_k)
            ]
            for table, inverse_table in ((forward, backward), (backward, forward))
        ]


def _find_row_pairs(spaces: EmbeddingSpaces, word_pairs: Iterable[tuple[str, str]]) -> np.ndarray:
    """Return the embedding rows, of shape `(pair_count, 2)`, of each source word and its most frequent translation."""
    source_rows = spaces.source.rows
    target_rows = spaces.target.rows
    row_pairs: dict[int, int] = {}
    for pair in word_pairs:
        source, target = map(normalize_word, pair)
        if source in source_rows and target in target_rows:
            source_row = source_rows[source]
            row_pairs[source_row] = min(target_rows[target], row_pairs.get(source_row, len(target_rows)))
    return np.array(list(row_pairs.items()), np.int64).reshape(-1, 2)


def initialize_rotation(spaces: EmbeddingSpaces, mapping: str, dictionary: WordPairs, seed: int) -> np.ndarray:
    """Return the initial rotation for self-learning.

    Args:
        spaces: The source and target vectors.
        mapping: `seed`, `identical`, `adversarial` or `gromov-wasserstein`.
        dictionary: The seed dictionary, for `mapping="seed"`.
        seed: The random seed, for `mapping="adversarial"`.
    """
    if mapping == "adversarial":
        return initialize_adversarially(spaces, seed)
    if mapping == "gromov-wasserstein":
        return initialize_by_gromov_wasserstein(spaces)
    word_pairs = dictionary if mapping == "seed" else ((word, word) for word in spaces.source.words)
    row_pairs = _find_row_pairs(spaces, word_pairs)
    if len(row_pairs) < _MIN_SEED_PAIRS and mapping == "seed":
        raise UserError(
            f"Only {len(row_pairs)} of the dictionary's {len(dictionary):,} entries have a vector on both sides. "
            "Check its languages and column order, and add frequent words or more monolingual data."
        )
    if len(row_pairs) < _MIN_SEED_PAIRS:
        raise UserError(f"The languages have only {len(row_pairs)} strings in common. Provide a seed dictionary.")
    return spaces.solve_rotation(row_pairs)


def align_vectors(
    source: WordVectors, target: WordVectors, mapping: str, dictionary: WordPairs, seed: int
) -> AlignedVectors:
    """Map the source vectors into the target space: initialize a rotation, and refine it by self-learning.

    Args:
        source: The source language's vectors.
        target: The target language's vectors.
        mapping: The initialization method. `auto` selects the first usable of `seed`, `identical` and `adversarial`.
        dictionary: The seed dictionary, which may be empty.
        seed: The random seed.
    """
    spaces = EmbeddingSpaces(source, target, seed)
    if mapping == "auto":
        if dictionary and len(_find_row_pairs(spaces, dictionary)) < _MIN_SEED_PAIRS:
            log.warning(
                "Too few dictionary entries have word vectors to initialize the mapping. Check the column order."
            )
            dictionary = []
        if dictionary:
            mapping = "seed"
        elif len(source.rows.keys() & target.rows.keys()) >= _MIN_SEED_PAIRS:
            mapping = "identical"
        else:
            mapping = "adversarial"
    rotation = initialize_rotation(spaces, mapping, dictionary, seed)
    rotation = spaces.refine_rotation(rotation, _find_row_pairs(spaces, dictionary))
    mapped_source = WordVectors(spaces.source.words, spaces.source.matrix @ rotation)
    # With very small vocabularies, even unrelated spaces fit well.
    has_failed = min(len(source.words), len(target.words)) < _MIN_VOCABULARY_SIZE or spaces.has_failed(rotation)
    return AlignedVectors(mapped_source, spaces.target, mapping, spaces.compute_fit(rotation), has_failed)


def compute_precision(aligned: AlignedVectors, gold: WordPairs, seed_pairs: WordPairs = ()) -> dict[str, float]:
    """Compute the precision at 1, 5 and 10 of the induced translations.

    Args:
        aligned: The vectors to evaluate.
        gold: The reference dictionary. Only entries with vectors on both sides count.
        seed_pairs: The seed dictionary, whose source words are excluded.

    Returns:
        `precision_at_<k>` for each k, and the number of evaluated source words under `words`.
    """
    seed_words = {normalize_word(source) for source, _ in seed_pairs}
    references = defaultdict(set)
    for pair in gold:
        source, target = map(normalize_word, pair)
        if source in aligned.source.rows and target in aligned.target.rows and source not in seed_words:
            references[source].add(target)
    words = list(filter(CONTENT_PATTERN.search, references))
    if not words:
        raise UserError("`gold` has no entry that has vectors on both sides and is not in the seed dictionary.")
    translations = aligned.get_translation_probabilities(10)
    metrics: dict[str, float] = {"words": len(words)}
    for k in (1, 5, 10):
        is_correct = [not references[word].isdisjoint(list(translations[word])[:k]) for word in words]
        metrics[f"precision_at_{k}"] = float(np.mean(is_correct))
    return metrics
