"""Detection of a column titled `Source` that holds the provenance of a text, in a table with a separate text column."""

from collections.abc import Sequence

import numpy as np

from hf_lowres.corpus.readers import Request
from hf_lowres.corpus.readers.columns import Columns, normalize_title
from hf_lowres.errors import UserError

_AMBIGUOUS_TITLES = {"source", "src"}
_TEXT_TITLES = {"text", "sentence", "content"}
_MIN_ROWS_FOR_CORRELATION = 10
# Of log lengths: a text and its translation correlate by about 0.9, a text and its provenance by about 0.
_MIN_CORRELATION_GAP = 0.5


def check_source_column(
    header: Sequence[str], rows: Sequence[Sequence[object]], columns: Columns, request: Request, location: str
) -> None:
    """Raise `UserError` if the target's lengths fit another column far better than the one titled `Source`.

    Args:
        header (`Sequence[str]`):
            Column titles.
        rows (`Sequence[Sequence[object]]`):
            The first rows under the header.
        columns (`Columns`):
            The columns that the header selects.
        request (`Request`):
            The caller's options. Explicit `columns` are not checked.
        location (`str`):
            Name of the table, for the error message.
    """
    if request.columns or request.data_version == 1 or normalize_title(header[columns.source]) not in _AMBIGUOUS_TITLES:
        return
    for index, title in enumerate(header[: max(map(len, rows), default=0)]):
        if index in (columns.source, columns.target, *columns.languages):
            continue
        lengths = _get_log_lengths(rows, (columns.source, index, columns.target))
        if 2 * len(lengths) > len(rows) and _fits_better(lengths, normalize_title(title) in _TEXT_TITLES):
            raise UserError(
                f"{location}: the column {header[columns.target]!r} seems to translate {title!r}, not "
                f"{header[columns.source]!r}. Set `columns` to the source and the target, as in "
                f"{{path: FILE, columns: [{title}, {header[columns.target]}]}}."
            )


def _get_log_lengths(rows: Sequence[Sequence[object]], indices: tuple[int, int, int]) -> np.ndarray:
    """Of shape `(row_count, 3)`, for the rows that have text in the last two of these columns."""
    cells = ([row[index] if index < len(row) else "" for index in indices] for row in rows)
    lengths = [[len(cell) if isinstance(cell, str) else 0 for cell in row] for row in cells]
    return np.log1p([row for row in lengths if all(row[1:])]).reshape(-1, 3)


def _fits_better(log_lengths: np.ndarray, has_text_title: bool) -> bool:
    source, candidate, target = log_lengths.T
    if len(target) >= _MIN_ROWS_FOR_CORRELATION:
        candidate_correlation = _compute_correlation(candidate, target)
        source_correlation = _compute_correlation(source, target)
        if candidate_correlation > max(0.7, source_correlation + _MIN_CORRELATION_GAP):
            return True
        if source_correlation > candidate_correlation + _MIN_CORRELATION_GAP:
            return False
    return has_text_title and bool(np.abs(candidate - target).mean() < np.abs(source - target).mean())


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0
