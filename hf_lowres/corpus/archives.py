"""Extraction of zip and tar archives into a temporary directory."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from hf_lowres.errors import UserError, summarize_error
from hf_lowres.files import catch_write_errors, create_temporary_directory
from hf_lowres.text.streams import MAX_FILE_BYTES, check_size, get_format_suffix

MAX_MEMBERS = 100_000
_EXTRACTION_ERRORS = (zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError, zlib.error, OSError, EOFError, RuntimeError)


def is_archive(path: Path) -> bool:
    return get_format_suffix(path) in (".zip", ".tar", ".tgz") and path.is_file()


def _iterate_members(path: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Yield each member's name, size and stream. Only regular files have a stream, as a link could point anywhere."""
    if get_format_suffix(path) == ".zip":
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                yield entry.filename, entry.file_size, None if entry.is_dir() else archive.open(entry)
    else:
        with tarfile.open(path, "r|*") as stream:
            for member in stream:
                yield member.name, member.size, stream.extractfile(member) if member.isreg() else None


@contextmanager
def extract_archive(path: Path) -> Iterator[Path]:
    """Extract the archive at `path` into a private directory that is deleted on exit.

    Member names are sanitized, so that no file is written outside the directory.
    """
    with create_temporary_directory() as directory:
        total_size = 0
        try:
            for member_count, (name, size, content) in enumerate(_iterate_members(path), 1):
                total_size += size
                check_size(path, total_size, MAX_FILE_BYTES, path.stat().st_size)
                if member_count > MAX_MEMBERS:
                    raise UserError(f"{path} contains over {MAX_MEMBERS:,} files. Merge them, or split the archive.")
                components = [part.replace(":", "_") for part in name.replace("\\", "/").split("/") if part.strip(". ")]
                if content and components:
                    output_path = directory.joinpath(*components)
                    with catch_write_errors(directory), content:
                        output_path.parent.mkdir(parents=True, exist_ok=True)
                        with output_path.open("wb") as output_stream:
                            shutil.copyfileobj(content, output_stream)
        except _EXTRACTION_ERRORS as error:
            raise UserError(f"Cannot unpack {path}: {summarize_error(error)}. Extract it manually.") from error
        yield directory
