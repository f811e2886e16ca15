"""Replacing rare source words with frequent nearest neighbors in a word2vec space."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hf_lowres.corpus.table import TextColumn
from hf_lowres.lexicon.embeddings.vectors import MIN_WORD_COUNT, normalize_rows, train_word2vec
from hf_lowres.lexicon.terminology.glossary import Glossary, Term, replace_spans
from hf_lowres.lexicon.words import TokenizedText, split_words
from hf_lowres.text.languages import Direction, uses_spaces

_CANDIDATE_COUNT = 3
_FREQUENCY_MARGIN = 10
_SIMILARITY_MARGIN = 0.2


class ReplacementCandidate(NamedTuple):
    """A frequent `word` with its `frequency` in the training sources and its cosine `similarity` to the rare word."""

    word: str
    frequency: int
    similarity: float


def choose_candidate(first: ReplacementCandidate, second: ReplacementCandidate) -> ReplacementCandidate:
    """Return the more frequent candidate, or the more similar one if only their similarities differ substantially."""
    prefer_similarity = (
        abs(first.frequency - second.frequency) < _FREQUENCY_MARGIN
        and abs(first.similarity - second.similarity) >= _SIMILARITY_MARGIN
    )
    return max(first, second, key=lambda candidate: candidate.similarity if prefer_similarity else candidate.frequency)


def find_replacements(
    sources: Sequence[str],
    monolingual_sentences: Sequence[str],
    direction: Direction,
    min_count: int,
    min_similarity: float,
    seed: int,
) -> tuple[Glossary, int]:
    """Find a frequent replacement for each rare source word.

    Args:
        sources: The source side of the training pairs.
        monolingual_sentences: Additional source-language data for training the word vectors.
        direction: The source and target languages.
        min_count: A word with fewer occurrences in `sources` is rare.
        min_similarity: The minimum cosine similarity between a word and its replacement.
        seed: The random seed for word2vec.

    Returns:
        The replacements, and the number of rare words that have one.
    """
    text = split_words(TextColumn.concatenate([sources, monolingual_sentences]), direction.src)
    source_counts = np.bincount(text.ids[: text.bounds[len(sources)]], minlength=len(text.vocabulary))
    total_counts = np.bincount(text.ids, minlength=len(source_counts))
    is_eligible = _get_replaceable_mask(text) & (total_counts >= MIN_WORD_COUNT)
    rare_ids = np.flatnonzero(is_eligible & (source_counts < min_count))
    frequent_ids = np.flatnonzero(is_eligible & (source_counts >= min_count))
    replacements = {}
    if len(rare_ids) and len(frequent_ids):
        vectors = _train_centered_vectors(text, np.concatenate([rare_ids, frequent_ids]), seed)
        for word_id, vector in zip(rare_ids, vectors, strict=False):
            cosines = vectors[len(rare_ids) :] @ vector
            neighbors = np.argsort(-cosines)[:_CANDIDATE_COUNT]
            candidates = [
                ReplacementCandidate(text.vocabulary[neighbor_id], source_counts[neighbor_id], cosine)
                for neighbor_id, cosine in zip(frequent_ids[neighbors], cosines[neighbors], strict=True)
                if cosine >= min_similarity
            ]
            if candidates:
                replacements[text.vocabulary[word_id]] = reduce(choose_candidate, candidates).word
    # In a script without spaces, identity entries prevent a rare word from matching inside a longer word.
    identity_entries = {}
    if replacements and not uses_spaces(direction.src):
        identity_entries = {word: word for word in text.vocabulary if len(word) > 1}
    return Glossary(direction, (identity_entries | replacements).items()), len(replacements)


def _get_replaceable_mask(text: TokenizedText) -> np.ndarray:
    """Return a mask over the vocabulary of the words with at least one replaceable occurrence."""
    mask = np.zeros(len(text.vocabulary), bool)
    for sentence, (first, stop) in zip(text.texts, pairwise(text.bounds), strict=True):
        for word_id, (start, end) in zip(text.ids[first:stop], text.spans[first:stop].tolist(), strict=True):
            mask[word_id] |= _is_replaceable(sentence[start:end])
    return mask


def _is_replaceable(word: str) -> bool:
    """Exclude single characters, numbers and words with an uppercase letter, which may be names."""
    return len(word) > 1 and word == word.lower() and word[0].isalpha() and not any(map(str.isnumeric, word))


def _train_centered_vectors(text: TokenizedText, word_ids: np.ndarray, seed: int) -> np.ndarray:
    """Return unit vectors. Centering removes the dominant common direction of vectors trained on little data."""
    vectors = train_word2vec(text, seed)
    rows = [vectors.rows[text.vocabulary[word_id]] for word_id in word_ids]
    return normalize_rows(vectors.matrix[rows] - vectors.matrix.mean(axis=0))


def exclude_glossary_terms(terms: Iterable[Term], glossary: Glossary | None, sentence: str) -> list[Term]:
    """Return the `terms` that overlap no term of `glossary` in `sentence`."""
    terms = list(terms)
    glossary_terms = glossary.find_terms(sentence) if glossary and terms else []
    return [
        term for term in terms if not any(other.start < term.end and term.start < other.end for other in glossary_terms)
    ]


def replace_rare_words(sentence: str, replacements: Glossary, glossary: Glossary | None) -> str:
    """Apply the `replacements` from `find_replacements` to `sentence`, except inside the terms of `glossary`."""
    rare_terms = [
        term
        for term in replacements.find_terms(sentence)
        if _is_replaceable(sentence[term.start : term.end]) and term.targets[0] != term.source
    ]
    rare_terms = exclude_glossary_terms(rare_terms, glossary, sentence)
    return replace_spans(sentence, ((term.start, term.end, term.targets[0]) for term in rare_terms))
