"""Decoding bytes into lines. U+2028, U+0085 and form feed never end a line, nor does a lone CR in a file with LF."""

import codecs
from collections.abc import Iterator
from io import BufferedIOBase, BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

import webencodings

from hf_lowres.errors import UserError
from hf_lowres.text.streams import open_bytes

MAX_LINE_CHARACTERS = 1_000_000
_BLOCK_BYTES = 1 << 18


def _lookup_encoding(encoding: str | None) -> Any:
    """Prefer the WHATWG labels, in which latin1 means windows-1252, to Python's codec names."""
    name = encoding or "utf-8"
    try:
        return webencodings.lookup(name) or webencodings.Encoding(
            name, codecs.lookup(TextIOWrapper(BytesIO(), name).encoding)
        )
    except (LookupError, ValueError) as error:
        raise UserError(f"Unknown encoding '{name}'. Use a name such as utf-8, windows-1252 or shift_jis.") from error


def validate_encoding(encoding: str) -> str:
    """Return `encoding` unchanged, or raise `UserError` if it is unknown."""
    _lookup_encoding(encoding)
    return encoding


def read_line_blocks(stream: BufferedIOBase, name: str, encoding: str | None = None) -> Iterator[list[str]]:
    """Yield lists of lines, without line terminators, as soon as they are available.

    Args:
        stream: The binary input.
        name: Its name in error messages.
        encoding: Defaults to UTF-8. A byte order mark takes precedence.
    """
    decoder = webencodings.IncrementalDecoder(_lookup_encoding(encoding), errors="strict")
    line_count = 0
    partial_line = ""
    terminator = "\n"
    is_at_end = False
    while not is_at_end:
        block = stream.read1(_BLOCK_BYTES)
        is_at_end = not block
        try:
            text = partial_line + decoder.decode(block, final=is_at_end)
        except UnicodeDecodeError as error:
            line_number = line_count + 1 + error.object.count(b"\n", 0, error.start)
            raise _create_decoding_error(name, line_number, encoding) from error
        if "\0" in text:
            raise _create_decoding_error(name, line_count + 1 + text.count("\n", 0, text.index("\0")), encoding)
        if not line_count and "\n" not in text and text.rstrip("\r").count("\r") > 1:
            terminator = "\r"
        *lines, partial_line = text.replace(terminator, "\n").split("\n")
        if partial_line and is_at_end:
            lines.append(partial_line)
        for line_number, line in enumerate([*lines, partial_line], line_count + 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(f"{name}, line {line_number}: over {MAX_LINE_CHARACTERS:,} characters. Split the line.")
        line_count += len(lines)
        if lines:
            yield [line.removesuffix("\r") for line in lines]


def _create_decoding_error(name: str, line_number: int, encoding: str | None) -> UserError:
    return UserError(
        f"{name}, line {line_number}: not {encoding or 'UTF-8'} text. Save the file as UTF-8, or specify its encoding "
        "(encoding=windows-1252 in a recipe, --encoding elsewhere)."
    )


def decode_bytes(content: bytes, name: str, encoding: str | None = None) -> str:
    """Decode the entire `content` of the file `name`, for formats that are not line-based."""
    try:
        text = webencodings.decode(content, _lookup_encoding(encoding), errors="strict")[0]
    except UnicodeDecodeError as error:
        raise _create_decoding_error(name, 1 + error.object.count(b"\n", 0, error.start), encoding) from error
    if "\0" in text:
        raise _create_decoding_error(name, 1 + text.count("\n", 0, text.index("\0")), encoding)
    return text


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Stream the lines of a file, which may be compressed."""
    with open_bytes(path) as stream:
        for block in read_line_blocks(stream, str(path), encoding):
            yield from block
