"""Reader of TSV, CSV and word lists. An unbalanced quotation mark is text, and never merges the following rows."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from hf_lowres.corpus.readers import Request, Row
from hf_lowres.corpus.readers.tables import (
    SAMPLE_ROW_COUNT,
    NumberedCells,
    find_header,
    find_nonempty_cells,
    read_table,
)
from hf_lowres.errors import UserError
from hf_lowres.text.lines import MAX_LINE_CHARACTERS, read_lines
from hf_lowres.text.normalise import has_letters
from hf_lowres.text.streams import get_format_suffix

_SEPARATORS_BY_NAME = {"tab": "\t", "semicolon": ";", "comma": ",", "space": " "}
_SEPARATORS = ["\t", "|||", ";", ",", "|", "=", " "]
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_TAB_OR_CR = re.compile("[\t\r]")
_QUOTED_CR = re.compile(r'(?:^|\t)"[^"\t\r]*+\r')
_MAX_LINES_PER_CELL = 100
_NumberedLines = Iterable[tuple[int, str]]


def read_delimited(path: Path, request: Request) -> Iterator[Row]:
    """Read the delimited text at `path`. Quoting is detected, and so is the separator unless `request` sets it."""
    lines = enumerate(read_lines(path, request.encoding), 1)
    head: list[tuple[int, str]] = []
    while len(head) < 20 * SAMPLE_ROW_COUNT and sum(bool(line) for _, line in head) < SAMPLE_ROW_COUNT:
        next_lines = list(islice(lines, SAMPLE_ROW_COUNT))
        if not next_lines:
            break
        head += next_lines
    if not any(line.strip() for _, line in head):
        return iter(())
    explicit_separator = request.separator
    # Excel declares the separator in a first line such as `sep=;`.
    if declaration := re.fullmatch(r'"?sep=(.)"?\W*', head[0][1], re.IGNORECASE):
        head = head[1:]
        explicit_separator = explicit_separator or declaration[1]
    if explicit_separator:
        separator = _SEPARATORS_BY_NAME.get(explicit_separator.lower(), explicit_separator)
    else:
        separator = _detect_separator(head, request, path)
    if separator == "\t" and request.data_version > 1 and _has_quoted_separators(path, request.encoding):
        return read_table(_parse_strictly(chain(head, lines), separator), request, str(path))
    quoting = separator != "\t" or _uses_quoting(read_lines(path, request.encoding), get_format_suffix(path) == ".csv")
    width, _ = _estimate_width(list(_parse_records(head, separator, quoting)))
    return read_table(_parse_records(chain(head, lines), separator, quoting, width), request, str(path))


def _estimate_width(rows: list[NumberedCells]) -> tuple[int, float]:
    """Return the most frequent cell count and the fraction of rows that have it, ignoring leading title rows."""
    widths = [len(cells) for _, cells in rows if find_nonempty_cells(cells)]
    while len(widths) > 1 and widths[0] == 1 and max(widths[1:4]) > 1:
        widths.pop(0)
    width, row_count = Counter(widths).most_common(1)[0] if widths else (0, 0)
    return width, row_count / max(1, len(widths))


def _detect_separator(head: list[tuple[int, str]], request: Request, path: Path) -> str:
    """Return the separator that yields a header, or else the only one that yields a consistent table."""
    widths = {}
    for separator in _SEPARATORS:
        rows = [row for row in _parse_records(head, separator, quoting=True) if find_nonempty_cells(row[1])]
        width, row_fraction = _estimate_width(rows)
        header = find_header(rows, request, str(path)) if separator != " " or width == 2 else None
        if header and len(rows[header[0]][1]) > 1:
            return separator
        if width > 1 and row_fraction >= (0.5 if separator == "\t" else 0.8):
            widths[separator] = width
    if get_format_suffix(path) == ".csv" and request.data_version > 1:
        # A tab or a bar inside the cells of a valid CSV file is text.
        valid_widths = {separator: width for separator, width in widths.items() if _is_valid_table(head, separator[0])}
        if "," in valid_widths or ";" in valid_widths:
            widths = valid_widths
    if request.is_monolingual and not request.columns and "\t" not in widths:
        return "\t"
    if widths.get(" ") != 2 or len(widths) > 1:
        widths.pop(" ", None)
    if "\t" in widths or "|||" in widths:
        return next(iter(widths))
    candidates = [separator for separator, width in widths.items() if width == 2] or list(widths)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        cause = f"both {' and '.join(map(repr, candidates))} split its rows"
    else:
        cause = "no tabs, commas or semicolons split its rows consistently"
    raise UserError(
        f"{path}: cannot detect the separator, as {cause}. Separate source and target with a tab, use one file per "
        "language, or set `separator`: {path: FILE, separator: semicolon}."
    )


def _parse_strictly(lines: _NumberedLines, separator: str) -> Iterator[NumberedCells]:
    """Parse by RFC 4180, and raise `csv.Error` at the first violation. A lone CR is text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    line_numbers: list[int] = []

    def iterate_texts() -> Iterator[str]:
        for line_number, line in lines:
            line_numbers.append(line_number)
            yield f"{line}\n".replace("\r", "\0")

    for cells in csv.reader(iterate_texts(), delimiter=separator, strict=True):
        yield line_numbers[0], [cell.replace("\0", "\r") for cell in cells]
        line_numbers.clear()


def _is_valid_table(lines: _NumberedLines, separator: str) -> bool:
    """Return whether `lines` follow RFC 4180, with the same cell count, at least two, in every row that has text."""
    try:
        widths = {len(cells) for _, cells in _parse_strictly(lines, separator) if find_nonempty_cells(cells)}
    except csv.Error:
        return False
    return len(widths) == 1 and min(widths) > 1


def _has_quoted_separators(path: Path, encoding: str | None) -> bool:
    """Return whether quoted cells of a TSV file contain tabs or CRs, whose quotes would otherwise be read as text.

    The file must be a valid table, and quote its first row or a CR, or have a line with more tabs than a row has.
    """
    if not any('"' in line for line in read_lines(path, encoding)):
        return False
    if not _is_valid_table(enumerate(read_lines(path, encoding)), "\t"):
        return False
    rows = _parse_strictly(enumerate(read_lines(path, encoding)), "\t")
    column_count = next((len(cells) for _, cells in rows if _TAB_OR_CR.search("".join(cells))), None)
    if column_count is None:
        return False
    first_nonempty_line = next(line for line in read_lines(path, encoding) if line.strip())
    quotes_first_row = first_nonempty_line.startswith('"') and first_nonempty_line.count('"\t"') == column_count - 1
    lines = read_lines(path, encoding)
    return quotes_first_row or any(line.count("\t") >= column_count or _QUOTED_CR.search(line) for line in lines)


def _uses_quoting(lines: Iterable[str], is_csv: bool) -> bool:
    """Return whether the quotation marks around the cells of a TSV file are CSV quoting rather than text."""
    has_escaped_quote = False
    has_quoted_cell = False
    has_redundant_quotes = False
    has_unquoted_comma = False
    has_unquoted_text = False
    for line in lines:
        if '"' not in line:
            has_unquoted_text = has_unquoted_text or has_letters(line)
            has_unquoted_comma = has_unquoted_comma or "," in line
            continue
        cells = line.split("\t")
        for index, cell in enumerate(cells):
            if _QUOTED.fullmatch(cell):
                has_quoted_cell = True
                has_escaped_quote = has_escaped_quote or '""' in cell[1:-1]
                has_redundant_quotes = has_redundant_quotes or not re.search('[,;"]', cell[1:-1])
            elif '"' not in cell:
                has_unquoted_text = has_unquoted_text or has_letters(cell)
                has_unquoted_comma = has_unquoted_comma or "," in cell
            elif not _is_multiline_fragment(cell, index == 0, index == len(cells) - 1):
                return False
    is_inconsistent = has_unquoted_text and (has_redundant_quotes or has_unquoted_comma)
    return is_csv or has_escaped_quote or (has_quoted_cell and not is_inconsistent)


def _is_multiline_fragment(cell: str, is_first: bool, is_last: bool) -> bool:
    """Return whether `cell`, given its position in the line, can be one line of a quoted multi-line cell."""
    completions = [(is_last, f'{cell}"'), (is_first, f'"{cell}'), (is_first and is_last, f'"{cell}"')]
    return any(is_possible and _QUOTED.fullmatch(completion) for is_possible, completion in completions)


def _parse_records(lines: _NumberedLines, separator: str, quoting: bool, width: int = 0) -> Iterator[NumberedCells]:
    """Split `lines` into cells. Multi-line cells and doubled quotation marks are parsed even without `quoting`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    remaining_lines = iter(lines)
    lookahead: deque[tuple[int, str]] = deque()
    consumed_count = 0

    def iterate_with_lookahead(line: str) -> Iterator[str]:
        """Yield `line`, and as many following lines as the CSV parser requests."""
        nonlocal consumed_count
        yield f"{line}\n".replace("\r", "\0")
        for consumed_count in range(1, _MAX_LINES_PER_CELL):
            if consumed_count > len(lookahead):
                lookahead.extend(islice(remaining_lines, 1))
            if consumed_count > len(lookahead):
                return
            yield f"{lookahead[consumed_count - 1][1]}\n".replace("\r", "\0")

    while entry := lookahead.popleft() if lookahead else next(remaining_lines, None):
        line_number, line = entry
        consumed_count = 0
        cells = line.split(None if separator == " " else separator)
        if '"' in line and len(separator) == 1 and separator != " ":
            reader = csv.reader(
                iterate_with_lookahead(line), delimiter=separator, strict=True, skipinitialspace=quoting
            )
            try:
                parsed_cells = next(reader)
            except csv.Error:
                parsed_cells = None
            is_merged = parsed_cells and consumed_count and _has_merged_rows(parsed_cells, separator, width, len(cells))
            if parsed_cells and not is_merged and (quoting or consumed_count):
                cells = [cell.replace("\0", "\r") for cell in parsed_cells]
                for _ in range(consumed_count):
                    lookahead.popleft()
            else:
                cells = _parse_line_leniently(line, separator, quoting)
        yield line_number, cells


def _has_merged_rows(cells: list[str], separator: str, width: int, first_line_width: int) -> bool:
    """Return whether a multi-line cell consists of complete rows between two unbalanced quotation marks."""
    if width and len(cells) > width:
        return True
    multiline_cells = [cell for cell in cells if "\n" in cell]
    if separator == "\t":
        return any("\t" in cell for cell in multiline_cells)
    inner_lines = [line for cell in multiline_cells for line in cell.split("\n")[1:-1]]
    return (
        first_line_width == width
        and bool(inner_lines)
        and all(line.count(separator) == width - 1 and f"{separator} " not in line for line in inner_lines)
    )


def _parse_line_leniently(line: str, separator: str, quoting: bool) -> list[str]:
    """Split a line that is not valid CSV. A cell is unquoted only if quotation marks enclose all of it."""
    if not quoting:
        return [
            cell[1:-1].replace('""', '"') if '""' in cell[1:-1] and _QUOTED.fullmatch(cell) else cell
            for cell in line.split(separator)
        ]
    escaped = re.escape(separator)
    cells = re.findall(
        rf'(?:^|{escaped})(?:"((?:[^"]|"")*+)"(?={escaped}|$)|([^{escaped}]*))',
        line if line[0] != separator else f" {line}",
    )
    return [quoted.replace('""', '"') or unquoted for quoted, unquoted in cells]
