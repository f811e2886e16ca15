"""Unsupervised phrase-based translation from monolingual data (Lample et al., 2018; Artetxe et al., 2018)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hf_lowres.lexicon.alignment import align_words
from hf_lowres.lexicon.dictionaries.anchors import count_translations, normalize_phrases
from hf_lowres.lexicon.dictionaries.entries import Entry
from hf_lowres.lexicon.embeddings.induction import AlignedVectors, WordPairs
from hf_lowres.lexicon.embeddings.vectors import WordVectors, normalize_rows
from hf_lowres.lexicon.smt.phrase_extraction import extract_phrase_pairs
from hf_lowres.lexicon.smt.phrase_model import (
    MAX_PHRASE_LENGTH,
    MAX_TRANSLATION_OPTIONS,
    PhraseModel,
    build_phrase_table,
)
from hf_lowres.lexicon.smt.stack_search import FeatureWeights
from hf_lowres.lexicon.words import CONTENT_PATTERN, TokenizedText, WordSegmentation, split_words
from hf_lowres.text.languages import Direction

CorpusMetric = Callable[[Sequence[str], Sequence[str]], float]
# A bigram is a collocation if its count reaches this minimum, and this multiple of its count under independence.
_MIN_COLLOCATION_COUNT = 10
_MIN_COLLOCATION_RATIO = 20
_TUNING_STEP_SIZES = FeatureWeights(chance=0.5, word=0.7, phrase=0.7, distance=0.3)


def add_phrase_vectors(vectors: WordVectors, text: TokenizedText) -> WordVectors:
    """Return vectors for the words and collocations of `text`, by descending frequency.

    Args:
        vectors: Word vectors. A collocation's vector is the normalized mean of its two words' vectors.
        text: The monolingual data in which collocations are counted.
    """
    word_counts = np.bincount(text.ids)
    vocabulary_size = len(text.vocabulary)
    rows = np.array([vectors.rows.get(word, -1) for word in text.vocabulary])
    is_content_word = (rows >= 0) & ~text.get_punctuation_mask()
    bigram_keys = (text.ids[:-1] * vocabulary_size + text.ids[1:])[np.diff(text.sentence_indices) == 0]
    bigrams, bigram_counts = np.unique(bigram_keys, return_counts=True)
    first_ids, second_ids = np.divmod(bigrams, vocabulary_size)
    is_collocation = (
        (bigram_counts >= _MIN_COLLOCATION_COUNT)
        & (bigram_counts * len(text.ids) >= _MIN_COLLOCATION_RATIO * word_counts[first_ids] * word_counts[second_ids])
        & is_content_word[first_ids]
        & is_content_word[second_ids]
    )
    unigram_ids = np.flatnonzero(rows >= 0)
    order = np.argsort(-np.append(word_counts[unigram_ids], bigram_counts[is_collocation]), kind="stable")
    # A unigram has the same first and second id.
    first_ids = np.append(unigram_ids, first_ids[is_collocation])[order]
    second_ids = np.append(unigram_ids, second_ids[is_collocation])[order]
    phrases = [
        f"{text.vocabulary[first_id]} {text.vocabulary[second_id]}" if is_bigram else text.vocabulary[first_id]
        for first_id, second_id, is_bigram in zip(first_ids, second_ids, order >= len(unigram_ids), strict=True)
    ]
    return WordVectors(phrases, normalize_rows(vectors.matrix[rows[first_ids]] + vectors.matrix[rows[second_ids]]))


def induce_phrase_entries(
    aligned: AlignedVectors, texts: Sequence[TokenizedText], has_phrases: bool
) -> list[list[Entry]]:
    """Induce phrase table entries for the forward and the backward direction.

    Punctuation that occurs in both texts gets no entry, so the decoder copies it. A single word gets only single-word
    translations, because the collocations that contain its best translation would displace the alternatives.

    Args:
        aligned: The word vectors of both languages in a shared space.
        texts: The source and target monolingual data.
        has_phrases: Whether to add entries for collocations.
    """
    shared_words = {*texts[0].vocabulary} & {*texts[1].vocabulary}
    shared_punctuation = {word for word in shared_words if not CONTENT_PATTERN.search(word)}
    entries_by_direction = [
        [entry for entry in entries if entry.source not in shared_punctuation]
        for entries in aligned.create_entries(MAX_TRANSLATION_OPTIONS)
    ]
    if not has_phrases:
        return entries_by_direction
    source, target = map(add_phrase_vectors, (aligned.source, aligned.target), texts)
    if source.words and target.words:
        phrase_entries = replace(aligned, source=source, target=target).create_entries(MAX_TRANSLATION_OPTIONS)
        for entries, candidates in zip(entries_by_direction, phrase_entries, strict=True):
            entries.extend(entry for entry in candidates if " " in entry.source)
    return entries_by_direction


def score_dictionary_entries(
    dictionary: WordPairs, direction: Direction, source: TokenizedText, target: TokenizedText
) -> Iterator[Entry]:
    """Score each translation by √((count + 0.1) / (max_count + 0.1)), relative to its source's most frequent one.

    Args:
        dictionary: `(source, target)` entries.
        direction: The languages of `dictionary`.
        source: Monolingual source data, which determines the tokenization.
        target: Monolingual target data, in which the translations are counted.
    """
    counts_by_source = count_translations(dictionary, direction.tgt, target)
    # In a script without spaces, each dictionary source is one word.
    segmentation = WordSegmentation(source.letters, {*source.vocabulary, *counts_by_source})
    phrases = normalize_phrases(list(counts_by_source), direction.src, segmentation)
    for phrase, counts in zip(phrases, counts_by_source.values(), strict=True):
        max_count = max(counts.values())
        for translation, count in counts.items():
            yield Entry(phrase, translation, math.sqrt((count + 0.1) / (max_count + 0.1)))


def tune_weights(
    model: PhraseModel, sources: Sequence[str], references: Sequence[str], beam_size: int, metric: CorpusMetric
) -> PhraseModel:
    """Return `model` with its feature weights tuned by one pass of coordinate ascent.

    Args:
        model: A model with initial `weights`.
        sources: The sentences to translate.
        references: Their reference translations.
        beam_size: The beam size for decoding.
        metric: Scores hypotheses against references; higher is better.
    """
    assert model.weights
    options = model.collect_options(sources)
    best_weights = model.weights
    best_score = metric(options.decode(best_weights, beam_size), references)
    for name, step_size in _TUNING_STEP_SIZES._asdict().items():
        for step in (step_size, -step_size):
            initial_weights = best_weights
            while True:
                candidate = best_weights._replace(**{name: getattr(best_weights, name) + step})
                if candidate.chance <= 0 or candidate.distance < 0:
                    break
                score = metric(options.decode(candidate, beam_size), references)
                if score <= best_score:
                    break
                best_weights = candidate
                best_score = score
            if best_weights != initial_weights:
                break
    return replace(model, weights=best_weights)


def refine_phrase_table(
    model: PhraseModel, synthetic_sources: Sequence[str], source_text: TokenizedText, targets: TokenizedText
) -> PhraseModel:
    """Return `model` with a phrase table extracted from back-translated pairs.

    Args:
        model: The current model. Its single-word entries are retained for words that get no new entry.
        synthetic_sources: The back-translations of `targets`.
        source_text: Monolingual source data, which determines the tokenization of `synthetic_sources`.
        targets: Monolingual target sentences.
    """
    sources = split_words(synthetic_sources, model.direction.src, source_text.segmentation)
    entries = extract_phrase_pairs(
        align_words(sources, targets), MAX_PHRASE_LENGTH, min_count=2, min_score=0.01, for_decoding=True
    )
    word_table = {source: translations for source, translations in model.table.items() if " " not in source}
    return replace(model, table=word_table | build_phrase_table(entries))
