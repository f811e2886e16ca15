"""Header detection and extraction of pairs from the rows of delimited text or of a spreadsheet."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from hf_lowres.corpus.readers import Request, Row
from hf_lowres.corpus.readers.columns import (
    AmbiguousColumnsError,
    Columns,
    create_ambiguous_columns_error,
    find_columns,
    get_numbered_columns,
    infer_columns,
)
from hf_lowres.corpus.readers.provenance import check_source_column
from hf_lowres.errors import UserError
from hf_lowres.progress import log
from hf_lowres.text.languages import find_direction_in_name

# The line number and the cells of a row.
NumberedCells = tuple[int, list[str]]
# The layout of a table is detected from this many leading rows.
SAMPLE_ROW_COUNT = 100
_MAX_HEADER_SEARCH_ROWS = 15


def find_nonempty_cells(cells: Sequence[str]) -> list[int]:
    """Return the indices of the `cells` that contain more than whitespace."""
    return [index for index, cell in enumerate(cells) if cell and not cell.isspace()]


def find_header(head: Sequence[NumberedCells], request: Request, location: str) -> tuple[int, Columns] | None:
    """Find the header among the leading rows of a table.

    Args:
        head (`Sequence[NumberedCells]`):
            The leading non-empty rows.
        request (`Request`):
            Reader options.
        location (`str`):
            Name of the table, for error messages.

    Returns:
        `tuple[int, Columns]` or `None`: The index of the header in `head`, and the columns that it identifies.
    """
    numbered_columns = get_numbered_columns(request, location)
    for row_index, (_, cells) in enumerate(head[:_MAX_HEADER_SEARCH_ROWS]):
        if numbered_columns:
            indices = dict.fromkeys((numbered_columns.source, numbered_columns.target))
            titles = [cells[index] for index in indices if index < len(cells)]
            if is_header_row(titles, replace(request, columns=None)):
                return row_index, numbered_columns
        elif columns := find_columns(cells, request, location):
            next_cells = head[row_index + 1][1] if row_index + 1 < len(head) else cells
            if not columns.languages and find_columns(next_cells, request, location) not in (None, columns):
                raise create_ambiguous_columns_error(f"{location}, which has two header rows", next_cells, request)
            return row_index, columns
    return None


def is_header_row(titles: Sequence[str], request: Request) -> bool:
    """Return whether `titles` are column titles for `request`, rather than a pair."""
    try:
        return bool(find_columns(titles, request, "") or infer_columns(titles, request, ""))
    except AmbiguousColumnsError:
        return all(len(title) > 3 for title in titles)


def read_table(rows: Iterable[NumberedCells], request: Request, location: str, sheet: str = "") -> Iterator[Row]:
    """Yield the pairs below the header of a table.

    A row that is wider than the table raises `UserError`, since its text may contain an unquoted separator.

    Args:
        rows (`Iterable[NumberedCells]`):
            All rows, including title rows and the header.
        request (`Request`):
            Reader options.
        location (`str`):
            Name of the table, for error messages.
        sheet (`str`, *optional*):
            Name of the worksheet.
    """
    rows = (row for row in rows if "".join(row[1]).strip())
    head = list(islice(rows, SAMPLE_ROW_COUNT))
    if not head:
        return
    numbered_columns = get_numbered_columns(request, location)
    if header_match := find_header(head, request, location):
        header_index, columns = header_match
    elif numbered_columns:
        header_index, columns = -1, numbered_columns
    else:
        header_index, columns = _infer_layout(head, request, location)
    header = head[header_index][1] if header_index >= 0 else []
    last_column = max(columns.source, columns.target)
    if len(header) > last_column:
        check_source_column(header, [cells for _, cells in head[header_index + 1 :]], columns, request, location)
    skipped_count = sum(
        {columns.source, columns.target} <= set(find_nonempty_cells(cells)) for _, cells in head[: max(header_index, 0)]
    )
    if skipped_count:
        log.warning(
            "%s: skipped %d non-empty rows above the header in line %d.", location, skipped_count, head[header_index][0]
        )
    column_count = len(header) or last_column + 1
    typical_width = max(column_count, Counter(len(cells) for _, cells in head).most_common(1)[0][0])
    checks_width = not numbered_columns and not (sheet and header)
    for line_number, cells in chain(head[header_index + 1 :], rows):
        if checks_width and len(cells) > column_count:
            first_extra_column = column_count if len(cells) <= typical_width else last_column + 1
            if find_nonempty_cells(cells[first_extra_column:]):
                raise UserError(
                    f"{location}, line {line_number}: {len(cells)} columns where the table has {column_count}. "
                    "Quote text that contains the separator. "
                    "If the extra columns are notes, set `columns` to two column numbers."
                )
        # Concatenated tables repeat their header.
        if cells != header:
            yield columns.extract_row(line_number, cells, request, sheet)


def _infer_layout(head: Sequence[NumberedCells], request: Request, location: str) -> tuple[int, Columns]:
    """A table without a header (index -1) must have only the requested columns, in the order of its file name."""
    expected_width = 1 if request.is_monolingual else 2
    row_index = next(
        (index for index, (_, cells) in enumerate(head) if len(find_nonempty_cells(cells)) >= expected_width), 0
    )
    first_row = head[row_index][1]
    if not request.columns and (columns := infer_columns(first_row, request, location)):
        return row_index, columns
    indices = find_nonempty_cells(first_row)
    if request.columns or len(indices) != expected_width:
        raise create_ambiguous_columns_error(location, first_row, request)
    declared_languages = find_direction_in_name(Path(location).name)
    if declared_languages and request.find_sides(*declared_languages) == (1, 0):
        return -1, Columns(indices[-1], indices[0])
    return -1, Columns(indices[0], indices[-1])
