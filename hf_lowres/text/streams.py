"""Opening plain and compressed files, with limits on their decompressed size."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_lowres.errors import UserError, summarize_error

MAX_FILE_BYTES = 4_000_000_000
# For formats that are loaded into memory entirely.
MAX_WHOLE_BYTES = 500_000_000


def _open_zstandard(file: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without a final .gz, .bz2, .xz or .zst."""
    return path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a compression suffix."""
    return strip_compression_suffix(path).suffix.lower()


def check_size(name: object, size: int, max_bytes: int, compressed_size: int | None = None) -> None:
    """Raise `UserError` if a file is too large, or has the compression ratio of a decompression bomb.

    Args:
        name: The file's name in error messages.
        size: Its decompressed size so far, in bytes.
        max_bytes: The limit on `size`.
        compressed_size: If given, a `size` above both 100 MB and 200 times this value is an error.
    """
    if size > max_bytes:
        raise UserError(
            f"{name} is over {max_bytes / 1e6:,.0f} MB, the limit for its format. Split it into several files."
        )
    if compressed_size is not None and size > max(200 * compressed_size, 100_000_000):
        raise UserError(f"{name} decompresses to over 200 times its size, which is implausible for text. Check it.")


class _DecompressingReader(io.RawIOBase):
    def __init__(self, path: Path, file: Any, max_bytes: int) -> None:
        self._path = path
        self._file = file
        self._max_bytes = max_bytes
        self._stream = _DECOMPRESSORS[path.suffix.lower()](file)
        self._size = 0
        self._compressed_size = path.stat().st_size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            byte_count = self._stream.readinto(buffer)
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise UserError(f"Cannot unpack {self._path}: {summarize_error(error)}. It may be truncated.") from error
        self._size += byte_count
        check_size(self._path, self._size, self._max_bytes, self._compressed_size)
        return byte_count

    def close(self) -> None:
        self._file.close()
        super().close()


def open_plain(path: Path) -> io.BufferedReader:
    """Open `path` in binary mode without decompression, and convert an `OSError` to `UserError`."""
    try:
        return path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def open_bytes(path: Path, max_bytes: int = MAX_FILE_BYTES) -> io.BufferedReader:
    """Open `path` in binary mode, decompressing it according to its suffix, with a size limit of `max_bytes`."""
    if path.is_file():
        check_size(path, path.stat().st_size, max_bytes)
    file = open_plain(path)
    return (
        file
        if strip_compression_suffix(path) == path
        else io.BufferedReader(_DecompressingReader(path, file, max_bytes), 1 << 18)
    )


def read_bytes(path: Path) -> bytes:
    """Return the decompressed content of `path`, which may have at max_bytes `MAX_WHOLE_BYTES`."""
    with open_bytes(path, MAX_WHOLE_BYTES) as stream:
        return stream.read()
