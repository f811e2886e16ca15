"""Readers of records whose fields are flat or nested under `translation`: JSON, JSON Lines, Parquet and datasets."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from hf_lowres.corpus.readers import UNTRANSLATED, Request, Row
from hf_lowres.corpus.readers.columns import (
    AmbiguousColumnsError,
    Columns,
    create_ambiguous_columns_error,
    find_columns,
    get_numbered_columns,
    infer_columns,
    normalize_title,
)
from hf_lowres.corpus.readers.provenance import check_source_column
from hf_lowres.corpus.readers.tables import SAMPLE_ROW_COUNT, NumberedCells, read_table
from hf_lowres.errors import UserError, summarize_error
from hf_lowres.text.lines import decode_bytes, read_lines
from hf_lowres.text.streams import (
    MAX_FILE_BYTES,
    check_size,
    get_format_suffix,
    open_bytes,
    read_bytes,
    strip_compression_suffix,
)

# Numbers are kept as strings, because `1.50` and `1.5` are different texts.
_JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None, strict=False)
_NON_WHITESPACE = re.compile(r"\S")


def read_json_lines(path: Path, request: Request) -> Iterator[Row]:
    """Read one record per line. A file that contains a JSON array is passed to `read_json`."""

    def iterate_records() -> Iterator[tuple[int, Any]]:
        for line_number, line in enumerate(read_lines(path, request.encoding), 1):
            if line.strip():
                try:
                    yield line_number, _JSON_DECODER.decode(line)
                except (ValueError, RecursionError) as error:
                    raise UserError(f"{path}, line {line_number}: not JSON. Write one JSON object per line.") from error

    first_nonempty_line = next((line.strip() for line in read_lines(path, request.encoding) if line.strip()), "")
    if re.match(r"\[\s*(\{|$)", first_nonempty_line) and get_format_suffix(path) != ".json":
        return read_json(path, request, allow_json_lines=False)
    return read_records(iterate_records(), request, str(path))


def read_json(path: Path, request: Request, allow_json_lines: bool = True) -> Iterator[Row]:
    """Read a JSON document, whose records are numbered from 1. With `allow_json_lines`, it may be JSON Lines."""
    text = decode_bytes(read_bytes(path), str(path), request.encoding)
    first_token = _NON_WHITESPACE.search(text)
    if not first_token:
        return iter(())
    try:
        document, end = _JSON_DECODER.raw_decode(text, first_token.start())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {getattr(error, 'lineno', 1)}: not JSON: {summarize_error(error)}.") from error
    if _NON_WHITESPACE.search(text, end):
        if not allow_json_lines:
            raise UserError(f"{path} has extra data after its array. Write one array, or one JSON object per line.")
        return read_json_lines(path, request)
    return read_records(enumerate(_extract_records(document, request, str(path)), 1), request, str(path))


def _extract_records(document: Any, request: Request, location: str) -> Iterable[Any]:
    """Accept an array, an object of columns, an object that wraps one array, or an object of records by id."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    arrays = {name: value for name, value in document.items() if isinstance(value, list)}
    has_only_objects = all(isinstance(value, dict) for value in document.values())
    # The `split` and `columns` orientations of pandas.
    if {"columns", "data"} <= arrays.keys():
        return [arrays["columns"], *arrays["data"]]
    if has_only_objects and find_columns(list(document), request, location):
        ids = dict.fromkeys(chain.from_iterable(document.values()))
        return ({name: column.get(key) for name, column in document.items()} for key in ids)
    names = list(arrays)
    if len(arrays) > 1 and (columns := find_columns(names, request, location)):
        sides = {name: arrays[name] for name in (names[columns.source], names[columns.target])}
        sizes = set(map(len, sides.values()))
        if len(sizes) > 1:
            raise UserError(f"{location}: the arrays {' and '.join(sides)} have {min(sizes)} and {max(sizes)} entries.")
        return (dict(zip(sides, row, strict=True)) for row in zip(*sides.values(), strict=True))
    if len(arrays) == 1:
        languages = {name: value for name, value in document.items() if "lang" in name.lower() and name not in arrays}
        return (languages | record if isinstance(record, dict) else record for record in arrays[names[0]])
    return document.values() if has_only_objects and "translation" not in document else [document]


def read_parquet(path: Path, request: Request) -> Iterator[Row]:
    """Read each row of the Parquet file at `path` as a record."""
    from pyarrow import parquet

    try:
        with open_bytes(path) if strip_compression_suffix(path) == path else io.BytesIO(read_bytes(path)) as stream:
            file = parquet.ParquetFile(stream)
            size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.metadata.num_row_groups))
            check_size(path, size, MAX_FILE_BYTES, path.stat().st_size)
            records = (record for batch in file.iter_batches(256) for record in batch.to_pylist())
            yield from read_records(enumerate(records, 1), request, str(path))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {summarize_error(error)}.") from error


def read_records(records: Iterable[tuple[int, Any]], request: Request, location: str) -> Iterator[Row]:
    """Extract a pair from each record. One that lacks a side is untranslated; if all lack it, raise `UserError`.

    Args:
        records (`Iterable[tuple[int, Any]]`):
            Line numbers and records. The records are mappings, or else lists or strings that are read as table rows.
        request (`Request`):
            Reader options.
        location (`str`):
            Name of the file, for error messages.
    """
    columns_by_schema: dict[tuple[str, ...], Columns | None] = {}
    numbered_columns = get_numbered_columns(request, location)
    records = iter(records)
    requested_titles = {normalize_title(column) for column in request.columns or ()}
    # By field names, the values of the first records.
    samples: dict[tuple[str, ...], list[list[Any]]] = defaultdict(list)
    for line_number, record in records:
        if isinstance(record, list | str) and not columns_by_schema:
            yield from read_table(
                _convert_to_cells(chain([(line_number, record)], records), location), request, location
            )
            return
        if not isinstance(record, Mapping):
            raise UserError(f'{location}, line {line_number}: expected an object such as {{"en": "...", "de": "..."}}.')
        fields = _flatten_record(record, requested_titles)
        names = tuple(fields)
        if names not in columns_by_schema:
            is_first = not columns_by_schema
            if numbered_columns and is_first and max(numbered_columns.source, numbered_columns.target) < len(names):
                # Indices refer to the field order of the first record, which other records need not share.
                request = replace(request, columns=(names[numbered_columns.source], names[numbered_columns.target]))
            columns_by_schema[names] = find_columns(names, request, location)
            if is_first and not columns_by_schema[names]:
                with suppress(AmbiguousColumnsError):
                    columns_by_schema[names] = infer_columns(names, request, location)
        columns = columns_by_schema[names]
        if not columns:
            yield Row(line_number, "", "", UNTRANSLATED)
            continue
        values = list(fields.values())
        if len(samples[names]) < SAMPLE_ROW_COUNT:
            samples[names].append(values)
        row = columns.extract_row(line_number, values, request)
        if type(row.source) is not str or type(row.target) is not str:
            row = row._replace(
                source=_convert_to_text(row.source, location, line_number),
                target=_convert_to_text(row.target, location, line_number),
            )
        yield row
    if columns_by_schema and not any(columns_by_schema.values()):
        raise create_ambiguous_columns_error(location, next(iter(columns_by_schema)), request)
    for names, rows in samples.items():
        if columns := columns_by_schema[names]:
            check_source_column(names, rows, columns, request, location)


def _flatten_record(record: Mapping[str, Any], requested_titles: set[str]) -> Mapping[str, Any]:
    """Merge a nested `translation` object with the language fields and the requested fields of `record`."""
    nested_fields = next(
        (value for key, value in record.items() if isinstance(value, dict) and key.lower().startswith("translation")),
        {},
    )
    outer_fields = {
        key: value for key, value in record.items() if "lang" in key.lower() or normalize_title(key) in requested_titles
    }
    return nested_fields | outer_fields if nested_fields else record


def _convert_to_cells(records: Iterable[tuple[int, Any]], location: str) -> Iterator[NumberedCells]:
    for line_number, record in records:
        values = record if isinstance(record, list) else [record]
        yield line_number, [_convert_to_text(value, location, line_number) for value in values]


def _convert_to_text(value: Any, location: str, line_number: int) -> str:
    # NaN is the only value that differs from itself.
    if value is None or value != value:
        return ""
    if isinstance(value, Mapping | list | bytes | bool):
        raise UserError(f"{location}, line {line_number}: source and target must be text, got {type(value).__name__}.")
    return str(value)
