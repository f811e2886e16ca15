"""Loading of data items into a `Corpus`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from hf_lowres.corpus.archives import is_archive
from hf_lowres.corpus.documents import DocumentAssigner, check_documents
from hf_lowres.corpus.locate import READERS, is_input_file, iterate_files
from hf_lowres.corpus.readers import Request, Row
from hf_lowres.corpus.spec import Data, DataItem
from hf_lowres.corpus.table import SCHEMA, Corpus
from hf_lowres.corpus.versions import DATA_VERSION
from hf_lowres.errors import UserError
from hf_lowres.progress import create_progress_bar
from hf_lowres.text.languages import Direction, normalize_language
from hf_lowres.text.lines import MAX_LINE_CHARACTERS
from hf_lowres.text.streams import MAX_FILE_BYTES, get_format_suffix

MAX_PAIRS = 10_000_000
_CHUNK_CHARACTERS = 3_000_000


def load_corpus(
    data: Any, src: str | None = None, tgt: str | None = None, *, split: str = "train", encoding: str | None = None
) -> Any:
    """Load parallel data as a dataset that the trainers accept.

    Args:
        data (`str`, `os.PathLike`, `dict` or `list`):
            A file, a prefix of line-aligned files, a directory, an archive or `hf://datasets/NAME`; a dictionary with
            such a `path` and reader options; or a list of these.
        src (`str`, *optional*):
            Source language. Required unless `data` specifies it.
        tgt (`str`, *optional*):
            Target language. Required unless `data` specifies it.
        split (`str`, *optional*, defaults to `"train"`):
            `"train"`, `"dev"` or `"test"`. Selects the split of a Hub dataset, or of a directory that has splits.
        encoding (`str`, *optional*):
            Encoding of text files that are not Unicode.

    Returns:
        `datasets.Dataset`: The pairs, in a `translation` column.
    """
    if split not in ("train", "dev", "test"):
        raise UserError(f"`split` must be train, dev or test, got '{split}'.")
    items = parse_data(data)
    direction = resolve_data_direction(items, src, tgt)
    corpus = Corpus.concatenate([read_item(item, direction, split, encoding) for item in items])
    return corpus.take(find_complete_pairs(corpus)).to_dataset()


def parse_data(data: Any) -> list[DataItem]:
    """Validate `data`, in any form that `load_corpus` accepts, and return its items."""
    try:
        return TypeAdapter(Data).validate_python(data)
    except ValidationError as error:
        details = error.errors()[0]
        key = details["loc"][-1:] and details["loc"][-1]
        raise UserError(f"Invalid data {data!r}: {key}: {details['msg']}") from error


def resolve_data_direction(items: Sequence[DataItem], src: str | None, tgt: str | None) -> Direction:
    """Return the single direction that `src`, `tgt` and the `items` specify together, or raise `UserError`."""
    resolved_codes = []
    for key, argument in (("src", src), ("tgt", tgt)):
        candidates = {getattr(item, key) for item in items} | {argument and normalize_language(argument)}
        codes = sorted(code for code in candidates if code)
        if not codes:
            raise UserError(f"`{key}` is missing. Set both languages, as in src=en tgt=de.")
        if len(codes) > 1:
            raise UserError(f"The data sets `{key}` to {' and '.join(codes)}, but one direction is needed here.")
        resolved_codes.append(codes[0])
    if resolved_codes[0] == resolved_codes[1]:
        raise UserError(f"src and tgt are both {resolved_codes[0]}. Set two different languages or varieties.")
    return Direction(*resolved_codes)


def read_item(
    item: DataItem, direction: Direction, split: str, encoding: str | None = None, data_version: int = DATA_VERSION
) -> Corpus:
    """Read all rows of a data item, including incomplete ones. Only surrounding whitespace is stripped.

    Args:
        item (`DataItem`):
            The path and its reader options.
        direction (`Direction`):
            Languages to read. Two equal languages request monolingual text.
        split (`str`):
            `"train"`, `"dev"` or `"test"`, for data that has splits.
        encoding (`str`, *optional*):
            Text encoding, unless `item` specifies one.
        data_version (`int`, *optional*):
            Version of the reading rules; see `corpus.versions`.
    """
    request = Request(direction, item.columns, item.encoding or encoding, item.separator, data_version)
    line_range = item.line_range
    if item.documents and request.is_monolingual:
        raise UserError(f"`documents` is for parallel text, and would have no effect on {item.path}. Remove it.")
    assigner = DocumentAssigner(item, request, split) if item.documents else None
    batches = []
    last_line = 0
    row_count = 0
    byte_count = 0
    with create_progress_bar(f"Reading {item.name}", None, " pairs") as progress:
        for origin, file_rows in iterate_files(item.path, request, split):
            if assigner:
                file_rows = assigner.assign_documents(origin, file_rows)
            for rows in _iterate_row_chunks(file_rows, origin):
                last_line = max(last_line, rows[-1].line)
                selected_rows = [row for row in rows if line_range is None or row.line in line_range]
                batch = _create_record_batch(selected_rows, item, origin)
                batches.append(batch)
                row_count += len(batch)
                byte_count += batch.nbytes
                if row_count > MAX_PAIRS or byte_count > MAX_FILE_BYTES:
                    raise UserError(
                        f"{item.path} has over {MAX_PAIRS:,} pairs or {MAX_FILE_BYTES / 1e9:.0f} GB of text. "
                        "Select a subset with `lines`."
                    )
                progress.update(len(batch))
    if line_range and 0 < last_line < line_range.start:
        raise UserError(f"{item.path} has {last_line} lines, so `lines: {item.lines}` selects none.")
    corpus = Corpus(direction, pa.Table.from_batches(batches, SCHEMA))
    if not len(find_complete_pairs(corpus)):
        reason_counts = Counter(corpus.table["flaw"].to_pylist())
        skipped = ", ".join(f"{count:,} {reason}" for reason, count in reason_counts.items() if reason)
        if request.is_monolingual:
            expected = f"{direction.src} text"
        else:
            expected = f"pairs with both a {direction.src} and a {direction.tgt} side"
        details = f" (skipped: {skipped})" if skipped else ""
        raise UserError(f"{item.path} is empty: it has no {expected}{details}.")
    if assigner:
        check_documents(corpus, item)
    return corpus


def _iterate_row_chunks(rows: Iterable[Row], origin: str) -> Iterator[list[Row]]:
    chunk = []
    chunk_size = 0
    for row in rows:
        chunk.append(row)
        length = max(len(row.source), len(row.target))
        chunk_size += length + 50
        if length > MAX_LINE_CHARACTERS:
            raise UserError(f"{origin}, line {row.line}: over {MAX_LINE_CHARACTERS:,} characters. Split the text.")
        if chunk_size > _CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            chunk_size = 0
    if chunk:
        yield chunk


def _create_record_batch(rows: list[Row], item: DataItem, origin: str) -> pa.RecordBatch:
    columns: list[list[Any]] = [
        [row.source.strip() for row in rows],
        [row.target.strip() for row in rows],
        [item.domain] * len(rows),
        [item.weight] * len(rows),
        [f"{origin}:{row.sheet}" if row.sheet else origin for row in rows],
        [row.line for row in rows],
        [row.flaw for row in rows],
        [row.document for row in rows],
        [row.position for row in rows],
    ]
    try:
        return pa.record_batch(columns, schema=SCHEMA)
    except UnicodeEncodeError as error:
        raise UserError(f"{origin}: unpaired surrogate in {error.object!a}. Repair the text.") from error


def read_monolingual(
    items: Sequence[DataItem], code: str, encoding: str | None = None, data_version: int = DATA_VERSION
) -> Corpus:
    """Read the text of `items` in the language `code`, as a corpus whose two sides are equal."""
    corpus = Corpus.concatenate(
        [read_item(item, Direction(code, code), "train", encoding, data_version) for item in items]
    )
    return corpus.take(find_complete_pairs(corpus))


def read_parallel_or_monolingual(items: Sequence[DataItem], direction: Direction) -> tuple[list[str], list[str]]:
    """Return the source and target texts of `items` in `direction`. A monolingual item is added to both."""
    sources: list[str] = []
    targets: list[str] = []
    for item in items:
        path = Path(item.path).expanduser()
        is_monolingual = path.is_file() and get_format_suffix(path) not in READERS and not is_archive(path)
        try:
            corpus = read_item(item, Direction(direction.src, direction.src) if is_monolingual else direction, "train")
        except UserError as error:
            try:
                corpus = read_monolingual([item], direction.src)
            except UserError:
                raise error from None
        sources += filter(None, corpus.sources)
        targets += filter(None, corpus.targets)
    return sources, targets


def check_output_is_not_input(output: Path | None, items: Sequence[DataItem], direction: Direction) -> None:
    """Raise `UserError` if `output` is one of the files that `items` are read from in `direction`."""
    if output and output.exists() and any(is_input_file(output, item.path, direction) for item in items):
        raise UserError(f"{output} is the input too, and would be overwritten. Choose another output file.")


def find_complete_pairs(corpus: Corpus) -> np.ndarray:
    """Return the indices of the rows of `corpus` that have both sides and no drop reason from their reader."""
    return np.flatnonzero(~corpus.get_drop_reasons().astype(bool))
