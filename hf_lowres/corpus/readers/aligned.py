"""Readers of line-aligned file pairs and of monolingual text files."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from hf_lowres.corpus.readers import Request, Row
from hf_lowres.errors import UserError
from hf_lowres.text.lines import read_lines


def read_aligned(source_path: Path, target_path: Path, request: Request) -> Iterator[Row]:
    """Pair the lines of `source_path` and `target_path`. Trailing blank lines in only one file are ignored."""
    source_line_count = 0
    target_line_count = 0
    line_pairs = zip_longest(read_lines(source_path, request.encoding), read_lines(target_path, request.encoding))
    for line_number, (source, target) in enumerate(line_pairs, 1):
        if source is not None and target is not None:
            source_line_count = target_line_count = line_number
            yield Row(line_number, source, target)
        elif source and source.strip():
            source_line_count = line_number
        elif target and target.strip():
            target_line_count = line_number
    if source_line_count != target_line_count:
        raise UserError(
            f"{source_path} has {source_line_count} lines but {target_path} has {target_line_count}. "
            "The files must be aligned line by line: find the missing or extra lines."
        )


def read_monolingual_lines(path: Path, request: Request) -> Iterator[Row]:
    """Yield each line of `path` as both source and target."""
    return (Row(line_number, line, line) for line_number, line in enumerate(read_lines(path, request.encoding), 1))
