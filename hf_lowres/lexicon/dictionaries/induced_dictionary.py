"""Bilingual lexicon induction from monolingual data or word vector files."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from hf_lowres.corpus import monolingual
from hf_lowres.corpus.load import (
    check_output_is_not_input,
    find_complete_pairs,
    parse_data,
    read_item,
    read_monolingual,
    resolve_data_direction,
)
from hf_lowres.corpus.spec import DataItem, validate_options
from hf_lowres.errors import UserError
from hf_lowres.lexicon.dictionaries.anchors import expand_entries
from hf_lowres.lexicon.dictionaries.dictionary_building import validate_output_path, write_entries
from hf_lowres.lexicon.dictionaries.entries import Entry, rank_entries
from hf_lowres.lexicon.embeddings.induction import (
    MAPPING_FAILURE_MESSAGE,
    InductionOptions,
    WordPairs,
    align_vectors,
    compute_precision,
)
from hf_lowres.lexicon.embeddings.vectors import WordVectors
from hf_lowres.lexicon.smt.detokenization import Detokenizer
from hf_lowres.lexicon.words import TokenizedText, split_words
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction

_MAX_TRANSLATIONS_PER_WORD = 10


class InducedDictionary(NamedTuple):
    """The result of `induce_dictionary`.

    Args:
        entries: `(source, target, score)` entries, by descending score. Empty if the mapping failed.
        figures: Metrics: the `mapping` method, its `fit`, whether it `failed`, and the precisions on `gold`.
    """

    entries: list[Entry]
    figures: dict[str, Any]


def _get_vector_path(data: Any) -> str | None:
    path = data[0] if isinstance(data, list) and len(data) == 1 else data
    is_vector_file = isinstance(path, str | os.PathLike) and ".vec" in Path(os.fspath(path).lower()).suffixes[-2:]
    return os.fspath(path) if is_vector_file else None


def _read_word_pairs(items: list[DataItem], direction: Direction, encoding: str | None) -> WordPairs:
    corpora = (read_item(item, resolve_data_direction([item], *direction), "train", encoding) for item in items)
    return expand_entries(
        pair for corpus in corpora for pair in zip(*corpus.take(find_complete_pairs(corpus)).sides, strict=True)
    )


def _read_tokenized_text(
    items: list[DataItem], argument_name: str, direction: Direction, encoding: str | None
) -> TokenizedText | None:
    if not items:
        return None
    corpus = read_monolingual(items, direction.src, encoding)
    hint = "Check the order of the texts, and their languages."
    monolingual.check_language(corpus, argument_name, direction.tgt, None, hint)
    return split_words(corpus.sides[0], direction.src)


def _get_surface_forms(text: TokenizedText | None, vectors: WordVectors) -> dict[str, str]:
    if text is None:
        return vectors.written
    return dict(zip(text.vocabulary, Detokenizer.from_words(text).written, strict=True))


def induce_dictionary(
    source: Any,
    target: Any,
    src_lang: str,
    tgt_lang: str,
    *,
    dictionary: Any = None,
    mapping: str = "auto",
    gold: Any = None,
    min_score: float = 0.3,
    output: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
    seed: int = 42,
) -> InducedDictionary:
    """Induce a dictionary by mapping the word vectors of two languages into one space.

    Args:
        source: Monolingual source data in any supported format, or a .vec file.
        target: The same for the target language.
        src_lang: The source language.
        tgt_lang: The target language.
        dictionary: A seed dictionary of word pairs.
        mapping: How the mapping is initialized: `auto`, `seed`, `identical`, `adversarial` or `gromov-wasserstein`.
        gold: A reference dictionary on which precision at 1, 5 and 10 is computed.
        min_score: The minimum score of an entry, in [0, 1].
        output: A .tsv or .csv file, or `-` for standard output. Nothing is written if the mapping fails.
        encoding: The encoding of the input files. Defaults to UTF-8.
        seed: The random seed.
    """
    direction = resolve_data_direction([], src_lang, tgt_lang)
    source_vector_path = _get_vector_path(source)
    target_vector_path = _get_vector_path(target)
    options = validate_options(
        InductionOptions, {"mapping": mapping, "src_vectors": source_vector_path, "tgt_vectors": target_vector_path}, ""
    )
    if not 0 <= min_score <= 1:
        raise UserError(f"--min-score must be in [0, 1], got {min_score}.")
    if not 0 <= seed < 2**32:
        raise UserError(f"--seed must be from 0 to 4,294,967,295, got {seed}.")
    source_items = [] if source_vector_path else parse_data(source)
    target_items = [] if target_vector_path else parse_data(target)
    seed_items = parse_data(dictionary) if dictionary else []
    gold_items = parse_data(gold) if gold else []
    output_path = validate_output_path(output, [*seed_items, *gold_items], options.files, direction)
    for items, language in zip((source_items, target_items), direction, strict=True):
        check_output_is_not_input(output_path, items, Direction(language, language))
    seed_pairs = _read_word_pairs(seed_items, direction, encoding)
    gold_pairs = _read_word_pairs(gold_items, direction, encoding)
    options.validate_induction(bool(seed_pairs))

    source_text = _read_tokenized_text(source_items, "SOURCE", direction, encoding)
    target_text = _read_tokenized_text(target_items, "TARGET", direction.reversed, encoding)
    source_vectors, target_vectors = options.load_vectors([source_text, target_text], seed, encoding)
    aligned = align_vectors(source_vectors, target_vectors, options.mapping, seed_pairs, seed)
    metrics = {"mapping": aligned.mapping, "fit": round(aligned.fit, 3), "failed": aligned.has_failed}
    if gold_pairs:
        metrics |= compute_precision(aligned, gold_pairs, seed_pairs)
    if aligned.has_failed:
        log.warning(MAPPING_FAILURE_MESSAGE)
        return InducedDictionary([], metrics)
    source_forms = _get_surface_forms(source_text, source_vectors)
    target_forms = _get_surface_forms(target_text, target_vectors)
    entries = rank_entries(
        Entry(source_forms.get(word, word), target_forms.get(translation, translation), score)
        for word, translation, score in aligned.create_entries(_MAX_TRANSLATIONS_PER_WORD)[0]
        if score >= min_score
    )
    write_entries(entries, direction, output_path or output)
    return InducedDictionary(entries, metrics | {"entries": len(entries)})
