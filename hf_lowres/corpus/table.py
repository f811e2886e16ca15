"""`Corpus`, the Arrow-backed representation of parallel and monolingual data."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_lowres.files import whole
from hf_lowres.text.languages import Direction

_TEXT_TYPE = pa.large_string()
SCHEMA = pa.schema(
    [
        ("source", _TEXT_TYPE),
        ("target", _TEXT_TYPE),
        ("domain", pa.string()),
        ("weight", pa.float32()),
        ("origin", pa.string()),
        ("line", pa.int64()),
        ("flaw", pa.string()),
        ("document", pa.string()),
        ("position", pa.int64()),
    ]
)
# Drop reasons. A blank row has no text on either side, and is not reported as dropped.
BLANK = "blank"
EMPTY = "a side is empty"
# Default domain names, for data items without `domain`.
IN_DOMAIN = "in-domain"
GENERAL = "general"
_CHUNK_ROWS = 20_000


def find_document_segments(continuation_mask: Sequence[bool] | np.ndarray) -> list[range]:
    """Return the row ranges of consecutive sentences, given the result of `Corpus.compute_continuation_mask`."""
    starts = np.flatnonzero(~np.asarray(continuation_mask, bool)).tolist()
    return [range(*bounds) for bounds in pairwise([*starts, len(continuation_mask)])]


class TextColumn(Sequence[str]):
    """A sequence view of an Arrow column that creates Python strings one chunk at a time."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._column = column

    @classmethod
    def concatenate(cls, sequences: Sequence[Sequence[str]]) -> Sequence[str]:
        """Concatenate `sequences` without copying those that are `TextColumn`s."""
        if len(sequences) == 1:
            return sequences[0]
        chunks: list[pa.Array] = []
        for sequence in sequences:
            chunks += sequence._column.chunks if isinstance(sequence, cls) else [pa.array(sequence, _TEXT_TYPE)]
        return cls(pa.chunked_array(chunks, _TEXT_TYPE))

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self._column[index].as_py()
        if index.step in (None, 1):
            return self._column[index].to_pylist()
        return [self[row] for row in range(len(self))[index]]

    def __iter__(self) -> Iterator[str]:
        return (text for start in range(0, len(self), _CHUNK_ROWS) for text in self[start : start + _CHUNK_ROWS])


@dataclass(frozen=True)
class Corpus:
    """Sentence pairs in one direction.

    Args:
        direction (`Direction`):
            Source and target language.
        table (`pyarrow.Table`):
            Rows with the columns of `SCHEMA`. `origin` and `line` locate a row in its file, and `flaw` is the drop
            reason from its reader. Rows of one `document` with consecutive `position` values are adjacent sentences.
    """

    direction: Direction
    table: pa.Table

    @classmethod
    def concatenate(cls, corpora: Sequence["Corpus"]) -> "Corpus":
        return cls(corpora[0].direction, pa.concat_tables(corpus.table for corpus in corpora))

    @classmethod
    def create_empty(cls, direction: Direction) -> "Corpus":
        return cls(direction, SCHEMA.empty_table())

    @classmethod
    def from_pairs(
        cls,
        direction: Direction,
        sources: Sequence[str],
        targets: Sequence[str],
        weights: Any = None,
        domains: Sequence[str | None] = (),
        continuation_mask: Sequence[bool] = (),
    ) -> "Corpus":
        """Create a corpus from in-memory text.

        Args:
            direction (`Direction`):
                Source and target language.
            sources (`Sequence[str]`):
                Source sentences.
            targets (`Sequence[str]`):
                Target sentences.
            weights (`Sequence[float]`, *optional*):
                Loss weight of each pair. Defaults to 1.
            domains (`Sequence[str | None]`, *optional*):
                Domain name of each pair.
            continuation_mask (`Sequence[bool]`, *optional*):
                Whether each pair directly follows the previous one in a document.
        """
        values = {"source": sources, "target": targets, "weight": [1.0] * len(sources) if weights is None else weights}
        if domains:
            values["domain"] = domains
        if any(continuation_mask):
            values["document"] = np.cumsum(~np.array(continuation_mask)).astype(str).tolist()
            values["position"] = range(len(sources))
        columns = {name: list(values.get(name, [None] * len(sources))) for name in SCHEMA.names}
        return cls(direction, pa.table(columns, SCHEMA))

    @classmethod
    def load(cls, file: Path) -> "Corpus":
        """Memory-map a `file` that `save` wrote. Columns that an older file lacks are filled with nulls."""
        table = pa.ipc.open_file(pa.memory_map(str(file))).read_all()
        for missing_field in list(SCHEMA)[table.num_columns :]:
            table = table.append_column(missing_field, pa.nulls(len(table), missing_field.type))
        return cls(Direction(*json.loads(table.schema.metadata[b"direction"])), table.replace_schema_metadata())

    def save(self, file: Path) -> None:
        """Write the corpus atomically to `file`, in the Arrow IPC format."""
        schema = SCHEMA.with_metadata({"direction": json.dumps(self.direction)})
        with (
            whole(file) as partial_path,
            partial_path.open("wb") as stream,
            pa.ipc.new_file(stream, schema) as writer,
        ):
            writer.write_table(self.table)

    def __len__(self) -> int:
        return self.table.num_rows

    def replace_text(self, direction: Direction, sources: Any, targets: Any) -> "Corpus":
        """Return a copy in `direction` with new `sources` and `targets`, which are lists or Arrow columns."""
        table = self.table
        for index, texts in enumerate((sources, targets)):
            column = pa.array(texts, _TEXT_TYPE) if isinstance(texts, list) else texts
            table = table.set_column(index, SCHEMA[index], column)
        return Corpus(direction, table)

    def orient_pairs(self, direction: Direction) -> "Corpus":
        """Return the pairs in `direction`, which must be the direction of the corpus or its reverse."""
        if direction == self.direction:
            return self
        return self.replace_text(direction, self.table["target"], self.table["source"])

    @property
    def sources(self) -> list[str]:
        return self.table["source"].to_pylist()

    @property
    def targets(self) -> list[str]:
        return self.table["target"].to_pylist()

    @property
    def sides(self) -> tuple[TextColumn, TextColumn]:
        """Lazy views of `sources` and `targets`, for large corpora."""
        return TextColumn(self.table["source"]), TextColumn(self.table["target"])

    @property
    def domains(self) -> TextColumn:
        """The domain name of each pair, or `None`."""
        return TextColumn(self.table["domain"])

    @property
    def has_documents(self) -> bool:
        return self.table["document"].null_count < len(self)

    def get_document_indices(self) -> np.ndarray:
        """Return the document index of each pair, or -1 for a pair without a document."""
        return np.asarray(pc.dictionary_encode(self.table["document"].combine_chunks()).indices.fill_null(-1))

    def compute_continuation_mask(self) -> np.ndarray:
        """Return the mask of the pairs that directly follow the previous row in the same document."""
        mask = np.zeros(len(self), bool)
        if self.has_documents:
            document_indices = self.get_document_indices()
            positions = np.asarray(self.table["position"].fill_null(0))
            mask[1:] = (document_indices[1:] >= 0) & (np.diff(document_indices) == 0) & (np.diff(positions) == 1)
        return mask

    def list_domains(self) -> list[str]:
        return self.table["domain"].drop_null().unique().to_pylist()

    def fill_missing_domains(self, default: str) -> "Corpus":
        """Return a copy in which the pairs without a domain have the domain `default`."""
        column = self.table["domain"].fill_null(default)
        return Corpus(self.direction, self.table.set_column(SCHEMA.get_field_index("domain"), "domain", column))

    def take(self, indices: Iterable[int]) -> "Corpus":
        """Return the rows at `indices`, in that order."""
        rows = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, np.int64)
        if len(rows) > 1 and (np.diff(rows) > 0).all():
            # Unlike `Table.take`, `Table.filter` does not first copy all chunks into one contiguous array.
            return Corpus(self.direction, self.table.filter(np.isin(np.arange(len(self)), rows, kind="table")))
        return Corpus(self.direction, self.table.take(rows))

    def iterate_chunks(self) -> Iterator[tuple[slice, "Corpus"]]:
        """Yield chunks of rows with their slices. Python strings take several times the memory of an Arrow column."""
        for start in range(0, len(self), _CHUNK_ROWS):
            yield slice(start, start + _CHUNK_ROWS), Corpus(self.direction, self.table.slice(start, _CHUNK_ROWS))

    def get_drop_reasons(self) -> np.ndarray:
        """Return for each row its reader's drop reason, `EMPTY` or `BLANK`, or `None` for a complete pair."""
        source_is_empty, target_is_empty = (
            np.asarray(pc.binary_length(self.table[side])) == 0 for side in ("source", "target")
        )
        reasons = np.full(len(self), None, object)
        reasons[source_is_empty | target_is_empty] = EMPTY
        reasons[source_is_empty & target_is_empty] = BLANK
        has_reader_reason = np.asarray(self.table["flaw"].is_valid()).astype(bool)
        reasons[has_reader_reason] = self.table["flaw"].drop_null().to_pylist()
        return reasons

    def compute_fingerprint(self) -> str:
        """Return a hash of the pairs, weights, drop reasons and document boundaries, independent of file names."""
        digest = hashlib.sha256()
        for batch in self.table.select(["source", "target", "weight", "flaw"]).to_batches(10_000):
            for row in zip(*batch.to_pydict().values(), strict=True):
                digest.update(json.dumps(row).encode())
        if self.has_documents:
            digest.update(self.compute_continuation_mask().tobytes())
        return digest.hexdigest()

    def to_dataset(self) -> Any:
        """Return an in-memory `datasets.Dataset` whose `translation` column maps each language to its text."""
        from datasets import Dataset

        sides = [self.table[side].combine_chunks() for side in ("source", "target")]
        translation = pa.StructArray.from_arrays(sides, names=list(self.direction))
        table = self.table.drop_columns(["source", "target", "flaw"]).add_column(0, "translation", translation)
        return Dataset(table, fingerprint=self.compute_fingerprint()[:32])
