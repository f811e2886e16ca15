"""Document boundaries in a data item, and their effect on deduplication and leakage filtering."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from hf_lowres.corpus.locate import READERS, iterate_files
from hf_lowres.corpus.readers import Request, Row
from hf_lowres.corpus.readers.delimited import read_delimited
from hf_lowres.corpus.spec import DataItem
from hf_lowres.corpus.table import Corpus
from hf_lowres.errors import UserError
from hf_lowres.text.languages import Direction
from hf_lowres.text.lines import read_lines
from hf_lowres.text.normalise import identity
from hf_lowres.text.streams import get_format_suffix

FILES = "files"
# A stock phrase is short on both sides, or occurs in many documents. A length in bytes suits most scripts.
_MAX_STOCK_PHRASE_BYTES = 20
_MIN_STOCK_PHRASE_DOCUMENTS = 3
# A document is a duplicate if it has at least this many sentences, and this fraction of them are repeats.
_MIN_DUPLICATE_SENTENCES = 3
_MIN_DUPLICATE_RATIO = 0.9
# More lines than this without a blank line are more likely a configuration error than a single document.
_MAX_LINES_WITHOUT_BOUNDARY = 50


class DocumentAssigner:
    """Assigns a document id and a position to the rows of a data item, one file at a time.

    Args:
        item (`DataItem`):
            The item, whose `documents` option defines the boundaries.
        request (`Request`):
            Reader options, for loading a file or a column of document ids.
        split (`str`):
            `"train"`, `"dev"` or `"test"`.
    """

    def __init__(self, item: DataItem, request: Request, split: str) -> None:
        self._item = item
        self._position = 0
        self._file_count = 0
        self._ids: dict[tuple[str, str, int], str] | list[str] | None = None
        if isinstance(item.documents, str) and item.documents.lower() != FILES:
            id_path = Path(item.documents).expanduser()
            if id_path.is_file():
                self._ids = [line.strip() for line in read_lines(id_path, request.encoding)]
            else:
                self._ids = _read_id_column(item, request, split)

    def assign_documents(self, origin: str, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the `rows` of the file `origin`, with `document` and `position` set."""
        self._file_count += 1
        # In delimited text, the line breaks inside a cell count as lines of the file.
        is_delimited = (
            "://" not in origin and READERS.get(get_format_suffix(Path(origin)), read_delimited) is read_delimited
        )
        blank_line_count = self._item.documents
        document_index = 0
        last_line = 0
        for row in rows:
            if not (row.source.strip() or row.target.strip()):
                yield row
                continue
            if isinstance(blank_line_count, int) and row.line - last_line > blank_line_count:
                document_index += 1
            last_line = row.line
            if is_delimited:
                last_line += row.source.count("\n") + row.target.count("\n")
            self._position += 1
            document_id = str(document_index) if self._ids is None else self._get_document_id(origin, row)
            document = f"{origin}:{row.sheet}#{document_id}" if document_id else None
            yield row._replace(document=document, position=self._position)
        if isinstance(self._ids, list) and any(self._ids[last_line:]):
            raise UserError(
                f"{self._item.documents} has more ids than {origin} has lines ({last_line}). Provide one id per line."
            )

    def _get_document_id(self, origin: str, row: Row) -> str:
        if isinstance(self._ids, dict):
            return self._ids.get((origin, row.sheet, row.line), "")
        if self._file_count > 1:
            raise UserError(f"A file of document ids applies to one data file, but {self._item.path} has several.")
        if self._ids is None or row.line > len(self._ids):
            raise UserError(
                f"{self._item.documents} has no id for line {row.line} of {origin}. Provide one id per line."
            )
        return self._ids[row.line - 1]


def _read_id_column(item: DataItem, request: Request, split: str) -> dict[tuple[str, str, int], str]:
    """Return the document ids by origin, sheet and line."""
    column = str(item.documents)
    src = request.direction.src
    column_request = replace(request, direction=Direction(src, src), columns=(column, column))
    try:
        files = iterate_files(item.path, column_request, split)
        return {(origin, row.sheet, row.line): row.source.strip() for origin, rows in files for row in rows}
    except UserError as error:
        raise UserError(
            f"`documents: {column}` is neither a file of ids nor a column of {item.path}. {error}"
        ) from error


def check_documents(corpus: Corpus, item: DataItem) -> None:
    """Raise `UserError` if `item.documents` splits `corpus` into single sentences, or finds no boundary in it."""
    if len(corpus) > 1 and not corpus.compute_continuation_mask().any():
        raise UserError(
            f"With `documents: {item.documents}`, no document of {item.path} has two sentences. Check the option."
        )
    uses_blank_lines = isinstance(item.documents, int)
    if uses_blank_lines and len(corpus) > _MAX_LINES_WITHOUT_BOUNDARY and corpus.get_document_indices().max() == 0:
        raise UserError(
            f"{item.path} has no document boundary of {item.documents} blank lines. If it is one document, set "
            "`documents: files`. To use a column of ids, set `documents` to its title."
        )


def join_document_sources(corpus: Corpus) -> list[str]:
    """Return the concatenated source text of each document, in the order of the document indices."""
    document_indices = corpus.get_document_indices()
    documents: list[list[str]] = [[] for _ in range(document_indices.max(initial=-1) + 1)]
    for document_index, source in zip(document_indices.tolist(), corpus.sides[0], strict=True):
        if document_index >= 0:
            documents[document_index].append(source)
    return list(map(" ".join, documents))


def find_repeats_in_original_documents(corpus: Corpus, is_repeat: np.ndarray) -> np.ndarray:
    """Restrict the row mask `is_repeat` to the multi-sentence documents of `corpus` that are not duplicates."""
    # Index 0 collects the rows without a document.
    document_indices = corpus.get_document_indices() + 1
    sizes = np.bincount(document_indices)
    repeat_counts = np.bincount(document_indices, is_repeat)
    is_duplicate = (repeat_counts >= _MIN_DUPLICATE_RATIO * sizes) & (sizes >= _MIN_DUPLICATE_SENTENCES)
    return is_repeat & (document_indices > 0) & (sizes > 1)[document_indices] & ~is_duplicate[document_indices]


def find_stock_phrases(corpus: Corpus, overlap_mask: np.ndarray) -> np.ndarray:
    """Find the overlaps with held-out data that are formulaic sentences of documents, such as "Hello." or "Methods".

    Args:
        corpus (`Corpus`):
            Pairs with document ids.
        overlap_mask (`np.ndarray` of shape `(row_count,)`):
            Mask of the rows that share a side with a held-out pair.

    Returns:
        `np.ndarray` of shape `(row_count,)`: Mask of the stock phrases.
    """
    rows = np.flatnonzero(find_repeats_in_original_documents(corpus, overlap_mask))
    document_indices = corpus.get_document_indices()
    sources, targets = (list(map(identity, side)) for side in corpus.take(rows).sides)
    documents_by_source: dict[str, set[int]] = {}
    for source, row in zip(sources, rows, strict=True):
        documents_by_source.setdefault(source, set()).add(document_indices[row])
    is_stock_phrase = np.zeros(len(corpus), bool)
    is_stock_phrase[rows] = [
        max(len(source.encode()), len(target.encode())) <= _MAX_STOCK_PHRASE_BYTES
        or len(documents_by_source[source]) >= _MIN_STOCK_PHRASE_DOCUMENTS
        for source, target in zip(sources, targets, strict=True)
    ]
    return is_stock_phrase
