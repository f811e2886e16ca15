"""Building a dictionary from parallel data, a Moses phrase table or Wikipedia."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import Field

from hf_lowres.corpus.load import (
    check_output_is_not_input,
    find_complete_pairs,
    parse_data,
    read_item,
    resolve_data_direction,
)
from hf_lowres.corpus.spec import DataItem, Encoding, Options, validate_options
from hf_lowres.corpus.table import Corpus
from hf_lowres.errors import UserError
from hf_lowres.files import catch_write_errors, write_text
from hf_lowres.lexicon.alignment import align
from hf_lowres.lexicon.dictionaries.entries import Entry, format_entries, rank_entries
from hf_lowres.lexicon.dictionaries.moses_phrase_table import read_phrase_table
from hf_lowres.lexicon.dictionaries.wikipedia import walk_category
from hf_lowres.lexicon.smt.phrase_extraction import extract_phrase_pairs
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction

MAX_PAIRS = 1_000_000


class _ParallelDataOptions(Options):
    max_words: int = Field(3, ge=1, le=10)
    min_count: int = Field(2, ge=1)
    min_score: float = Field(0.3, ge=0, le=1)
    encoding: Encoding | None = None


class _PhraseTableOptions(_ParallelDataOptions):
    min_count: int = Field(1, ge=1)
    min_score: float = Field(math.exp(-0.5), ge=0, le=1)


class _WikipediaOptions(Options):
    depth: int = Field(2, ge=0)
    api_url: str | None = None
    contact: str | None = None


_OPTIONS_BY_INPUT: dict[str, type[Options]] = {
    "DATA": _ParallelDataOptions,
    "--phrase-table": _PhraseTableOptions,
    "--wikipedia": _WikipediaOptions,
}


def build_dictionary(
    data: Any = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    *,
    phrase_table: str | os.PathLike[str] | None = None,
    wikipedia: str | None = None,
    output: str | os.PathLike[str] | None = None,
    **options: Any,
) -> list[Entry]:
    """Build a bilingual dictionary from exactly one of `data`, `phrase_table` and `wikipedia`.

    Args:
        data: Parallel data in any supported format.
        src_lang: The source language.
        tgt_lang: The target language.
        phrase_table: The path of a Moses phrase table.
        wikipedia: The name of a category in the source language's Wikipedia.
        output: A .tsv or .csv file to write the entries to, or `-` for standard output.
        **options: `max_words`, `min_count`, `min_score` and `encoding` for `data` and `phrase_table`; `depth`,
            `api_url` and `contact` for `wikipedia`.

    Returns:
        `(source, target, score)` entries, by descending score.
    """
    inputs = zip(_OPTIONS_BY_INPUT, (data, phrase_table, wikipedia), strict=True)
    input_names = [name for name, value in inputs if value]
    if len(input_names) != 1:
        received = f", not {' and '.join(input_names)}" if input_names else ""
        raise UserError(f"Give one of parallel DATA, --phrase-table FILE and --wikipedia CATEGORY{received}.")
    resolved_options = _resolve_options(input_names[0], options)
    items = parse_data(data) if data else []
    table_path = Path(phrase_table).expanduser() if phrase_table else None
    direction = _resolve_direction(items, src_lang, tgt_lang)
    output_path = validate_output_path(output, items, [table_path], direction)
    if wikipedia:
        candidates = walk_category(wikipedia, direction, **resolved_options)
    elif table_path:
        candidates = read_phrase_table(table_path, direction, **resolved_options)
    else:
        candidates = _extract_entries(items, direction, **resolved_options)
    entries = rank_entries(candidates)
    if not entries:
        hint = "Check --tgt-lang, or raise --depth" if wikipedia else "Add data, or lower --min-score or --min-count"
        raise UserError(f"Found no entries in {wikipedia or table_path or 'the data'}. {hint}.")
    write_entries(entries, direction, output_path or output)
    return entries


def write_entries(entries: list[Entry], direction: Direction, output: Any) -> None:
    """Write a dictionary file.

    Args:
        entries: The entries, in their final order.
        direction: The languages for the header.
        output: A path from `validate_output_path`, `-` for standard output, or `None` to write nothing.
    """
    if str(output) == "-":
        with catch_write_errors(Path("standard output")):
            print(format_entries(entries, direction), end="", flush=True)
    elif output:
        write_text(output.resolve(), format_entries(entries, direction, is_csv=output.suffix.lower() == ".csv"))
        log.info("Wrote %s entries to %s.", f"{len(entries):,}", output)


def _resolve_direction(items: list[DataItem], src_lang: str | None, tgt_lang: str | None) -> Direction:
    if not (src_lang or any(item.src for item in items)) or not (tgt_lang or any(item.tgt for item in items)):
        raise UserError("Specify the languages of the dictionary with --src-lang and --tgt-lang.")
    return resolve_data_direction(items, src_lang, tgt_lang)


def _resolve_options(input_name: str, options: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in options.items() if value is not None}
    for name in options:
        valid_inputs = [key for key, options_class in _OPTIONS_BY_INPUT.items() if name in options_class.model_fields]
        if valid_inputs and input_name not in valid_inputs:
            raise UserError(
                f"--{name.replace('_', '-')} is for {' or '.join(valid_inputs)}, not for {input_name}. Remove it."
            )
    return validate_options(_OPTIONS_BY_INPUT[input_name], options, "").model_dump()


def validate_output_path(
    output: Any, items: list[DataItem], input_paths: list[Path | None], direction: Direction
) -> Path | None:
    """Check that `output` is a .tsv or .csv file and overwrites no input.

    Args:
        output: The user's `output` argument.
        items: The input data.
        input_paths: Other input files.
        direction: The languages of `items`.

    Returns:
        The path to write, or `None` if `output` is `None` or `-`.
    """
    if output is None or str(output) == "-":
        return None
    output_path = Path(output).expanduser()
    check_output_is_not_input(output_path, items, direction)
    if output_path.exists() and any(path and path.exists() and output_path.samefile(path) for path in input_paths):
        raise UserError(f"{output_path} is the input too, and would be overwritten. Choose another `output`.")
    if output_path.suffix.lower() not in (".tsv", ".csv") or (output_path.exists() and not output_path.is_file()):
        raise UserError(f"`output` must be a file whose name ends in .tsv or .csv, got {output_path}.")
    return output_path


def _extract_entries(
    items: list[DataItem], direction: Direction, max_words: int, min_count: int, min_score: float, encoding: str | None
) -> Iterator[Entry]:
    corpus = Corpus.concatenate([read_item(item, direction, "train", encoding) for item in items])
    corpus = corpus.take(find_complete_pairs(corpus))
    if len(corpus) > MAX_PAIRS:
        raise UserError(f"The data has over {MAX_PAIRS:,} pairs, too many to align. Select a subset with `lines`.")
    # Duplicate pairs would inflate the phrase counts.
    unique_pairs = dict.fromkeys(zip(*corpus.sides, strict=True))
    sources, targets = zip(*unique_pairs, strict=True)
    return extract_phrase_pairs(align(sources, targets, direction), max_words, min_count, min_score)
