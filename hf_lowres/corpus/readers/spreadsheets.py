"""Readers of Excel and OpenDocument workbooks. Each sheet is read as a table."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from hf_lowres.corpus.readers import Request, Row
from hf_lowres.corpus.readers.columns import AmbiguousColumnsError
from hf_lowres.corpus.readers.tables import (
    SAMPLE_ROW_COUNT,
    NumberedCells,
    find_header,
    find_nonempty_cells,
    read_table,
)
from hf_lowres.corpus.readers.xml import check_not_entity, get_local_name, iterate_elements
from hf_lowres.errors import UserError, summarize_error
from hf_lowres.progress import log
from hf_lowres.text.lines import MAX_LINE_CHARACTERS
from hf_lowres.text.streams import MAX_WHOLE_BYTES, check_size, read_bytes

MAX_CELLS = 20_000_000
_MAX_COLUMNS = 16_384
_TABLE_NS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_TEXT_NS = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"


@contextmanager
def _open_workbook(path: Path) -> Iterator[tuple[zipfile.ZipFile, bytes]]:
    from python_calamine import CalamineError

    content = read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as package:
            check_size(path, sum(member.file_size for member in package.infolist()), MAX_WHOLE_BYTES, len(content))
            yield package, content
    except (zipfile.BadZipFile, zlib.error, CalamineError, KeyError, ValueError, IndexError) as error:
        raise UserError(
            f"{path} is not a readable workbook: {summarize_error(error)}. Save it again, without a password."
        ) from error


def read_xlsx(path: Path, request: Request) -> Iterator[Row]:
    """Read the worksheets of the Excel workbook at `path`."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    with _open_workbook(path) as (package, content):
        _check_sheet_sizes(package, path)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))

        def iterate_rows(name: str) -> Iterator[NumberedCells]:
            for row_number, values in enumerate(workbook.get_sheet_by_name(name).to_python(skip_empty_area=False), 1):
                yield row_number, [value if type(value) is str else _format_cell(value) for value in values]

        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        yield from _read_sheets(((name, iterate_rows(name)) for name in names), request, path)


def _format_cell(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _check_sheet_sizes(package: zipfile.ZipFile, path: Path) -> None:
    """calamine loads a sheet as a dense matrix, with a copy of the shared string in each cell."""
    members = {name: package.read(name) for name in package.namelist() if name.lower().endswith(".xml")}
    string_sizes = [
        len(text) for name in members if "sharedstrings" in name.lower() for text in members[name].split(b"si>")[1::2]
    ]
    for content in members.values():
        row_count = column_count = text_size = 0
        for cell in re.finditer(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Za-z]+)(\d+)[^>]*(?<!/)>""", content):
            column_count = max(column_count, _parse_column_number(cell[1]))
            row_count = max(row_count, int(cell[2]))
        for cell in re.finditer(rb"""\bt=["']s["'][^>]*>\s*<(?:\w+:)?v>(\d+)""", content):
            string_index = int(cell[1])
            if string_index < len(string_sizes):
                text_size += string_sizes[string_index]
        if row_count * column_count > MAX_CELLS:
            raise UserError(f"{path} has a sheet of over {MAX_CELLS:,} cells. Delete the cells far outside the table.")
        check_size(path, text_size, MAX_WHOLE_BYTES)


def _parse_column_number(letters: bytes) -> int:
    column_number = 0
    for letter in letters.upper():
        column_number = 26 * column_number + letter - 64
    return column_number


def read_ods(path: Path, request: Request) -> Iterator[Row]:
    """Read the OpenDocument workbook at `path`. calamine would expand repeated cells and lose number formats."""
    with _open_workbook(path) as (package, _), package.open("content.xml") as stream:
        sheets = groupby(iterate_elements(stream, path, "table-row"), _get_ods_sheet_name)
        yield from _read_sheets(((name, _iterate_ods_rows(rows, path)) for name, rows in sheets), request, path)


def _get_ods_sheet_name(row: Any) -> str:
    return next(row.iterancestors(f"{_TABLE_NS}table"), row).get(f"{_TABLE_NS}name", "")


def _iterate_ods_rows(rows: Iterable[Any], path: Path) -> Iterator[NumberedCells]:
    row_count = 0
    total_size = 0
    for row in rows:
        cells: list[str] = []
        for cell in row.iterchildren(f"{_TABLE_NS}table-cell", f"{_TABLE_NS}covered-table-cell"):
            text = "\n".join(_extract_ods_text(paragraph, path) for paragraph in cell.iterchildren(f"{_TEXT_NS}p"))
            cells += [text] * min(int(cell.get(f"{_TABLE_NS}number-columns-repeated", 1)), _MAX_COLUMNS - len(cells))
        repeat_count = int(row.get(f"{_TABLE_NS}number-rows-repeated", 1))
        if nonempty_indices := find_nonempty_cells(cells):
            column_count = nonempty_indices[-1] + 1
            total_size += repeat_count * sum(len(cell) + 25 for cell in cells[:column_count])
            check_size(path, total_size, MAX_WHOLE_BYTES)
            for offset in range(repeat_count):
                yield row_count + offset + 1, cells[:column_count]
        row_count += repeat_count


def _extract_ods_text(element: Any, path: Path) -> str:
    text = element.text or ""
    for child in element:
        check_not_entity(child, path)
        spaces = " " * min(int(child.get(f"{_TEXT_NS}c") or 1), MAX_LINE_CHARACTERS - len(text))
        replacements = {"s": spaces, "tab": "\t", "line-break": "\n", "annotation": "", "": ""}
        replacement = replacements.get(get_local_name(child))
        text += (_extract_ods_text(child, path) if replacement is None else replacement) + (child.tail or "")
    return text


def _read_sheets(sheets: Iterable[tuple[str, Iterator[NumberedCells]]], request: Request, path: Path) -> Iterator[Row]:
    """Read the sheets that have a header. If none has one, read the sheets that have two columns."""
    headerless_sheets: list[tuple[str, list[NumberedCells]]] = []
    has_header = False
    for name, rows in sheets:
        rows = (row for row in rows if find_nonempty_cells(row[1]))
        head = list(islice(rows, SAMPLE_ROW_COUNT))
        if find_header(head, request, f"{path}:{name}"):
            has_header = True
            yield from read_table(chain(head, rows), request, f"{path}:{name}", name)
        elif head:
            headerless_sheets.append((name, [*head, *rows]))
    skipped_names = [name for name, _ in headerless_sheets]
    errors = []
    if not has_header:
        for name, sheet_rows in headerless_sheets:
            try:
                yield from read_table(sheet_rows, request, f"{path}:{name}", name)
                skipped_names.remove(name)
            except AmbiguousColumnsError as error:
                errors.append((len(sheet_rows), error))
    if errors:
        row_count, largest_sheet_error = max(errors, key=lambda entry: entry[0])
        if row_count == max(len(sheet_rows) for _, sheet_rows in headerless_sheets):
            raise largest_sheet_error
    if skipped_names:
        log.warning("%s: skipped the sheets %s, which have no header with the languages.", path, skipped_names)
