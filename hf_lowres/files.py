"""Atomic writes of files and directories, and conversion of I/O errors to `UserError`."""

import errno
import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from hf_lowres.errors import MachineError, UserError

_PARTIAL_SUFFIX = ".partial"
_TEMPORARY_PREFIX = "hf-lowres-scratch-"
_TMPDIR_ADVICE = "Free some space there, or set TMPDIR to another directory, and run the same command again."
_NO_SPACE_ERRNOS = {errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)}
_NO_ACCESS_ERRNOS = {
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ENAMETOOLONG,
}


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Write a file or directory atomically.

    Args:
        path: The destination. Its parent directories are created.

    Yields:
        A temporary path at which to create the file or directory. It is renamed to `path` if the block succeeds, and
        deleted otherwise.
    """
    partial_path = _create_partial_path(path)
    try:
        with catch_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial_path
            for file in [partial_path, *partial_path.rglob("*")]:
                if file.is_file():
                    with file.open("rb+") as handle:
                        os.fsync(handle.fileno())
            if partial_path.is_dir() and path.is_dir() and not any(path.iterdir()):
                # An empty destination is not replaced, because it may be a working directory or a mount point.
                for file in partial_path.iterdir():
                    shutil.move(file, path)
                return
            if partial_path.is_dir():
                delete_directory(path)
            elif path.is_file():
                shutil.copymode(path, partial_path)
            partial_path.replace(path)
    finally:
        _delete_path(partial_path)


@contextmanager
def catch_write_errors(path: Path) -> Iterator[None]:
    """Raise `MachineError` if any library fails to write `path` for lack of space or permission."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        code = _find_errno(error)
        if code in _NO_SPACE_ERRNOS and any(part.startswith(_TEMPORARY_PREFIX) for part in path.parts):
            raise MachineError(
                f"The temporary directory {tempfile.gettempdir()} is full ({os.strerror(code)}). {_TMPDIR_ADVICE}"
            ) from error
        if code in _NO_SPACE_ERRNOS:
            raise MachineError(
                f"The disk is full: could not write {path} ({os.strerror(code)}). "
                "Everything saved before is intact. Free some space and run the same command again."
            ) from error
        if code in _NO_ACCESS_ERRNOS:
            raise MachineError(f"Cannot write {path}: {os.strerror(code)}. Choose another path.") from error
        raise


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory that is deleted afterwards. Running out of space in it raises `MachineError`."""
    with (
        catch_space_errors(),
        catch_write_errors(Path(tempfile.gettempdir(), _TEMPORARY_PREFIX)),
        tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX) as name,
    ):
        yield Path(name)


@contextmanager
def catch_space_errors() -> Iterator[None]:
    """Raise `MachineError` for a full disk where the path is not known, as when a library writes a temporary file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # `tempfile` raises this when its test write fails in every candidate directory.
        if isinstance(error, FileNotFoundError) and "No usable temporary directory" in str(error):
            raise MachineError(f"{error.strerror}: each is full or read-only. {_TMPDIR_ADVICE}") from error
        if (code := _find_errno(error)) in _NO_SPACE_ERRNOS:
            path = getattr(error, "filename", None) or "a file"
            raise MachineError(
                f"The disk is full: could not write {path} ({os.strerror(code)}). "
                f"Check the temporary directory, {tempfile.gettempdir()}. {_TMPDIR_ADVICE}"
            ) from error
        raise


def match_weight_permissions(directory: Path, reference_file: Path) -> None:
    """Give each safetensors file under `directory` the mode of `reference_file`; safetensors creates them as 0600."""
    mode = stat.S_IMODE(reference_file.stat().st_mode)
    for file in directory.rglob("*.safetensors"):
        # A file system with fixed modes, such as FAT, may reject any chmod.
        if stat.S_IMODE(file.stat().st_mode) != mode:
            file.chmod(mode)


def _find_errno(error: BaseException | None) -> int:
    """Return the first errno in the exception chain, or 0."""
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            return error.errno
        # safetensors and tokenizers include the errno only in the message, in Rust's format.
        if match := re.search(r"\(os error (\d+)\)", str(error)):
            return int(match[1])
        error = error.__cause__ or error.__context__
    return 0


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 digest of the file at `path`, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8 with LF line endings."""
    with whole(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: Any) -> None:
    """Write `value` atomically, as indented JSON."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`. A missing or invalid file raises `UserError`."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Restore or recreate it.") from error


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    """Read a JSON object that hf-lowres wrote, and remove its `format` key.

    Args:
        path: The JSON file.
        version: The latest supported format. A later one raises `UserError`.
    """
    content = read_json(path)
    if content.pop("format", version) > version:
        raise UserError(f"{path} was written by a newer hf-lowres. Upgrade hf-lowres to open it.")
    return content


def delete_directory(directory: Path) -> None:
    """Delete `directory` if it exists. It is renamed first, so a killed process leaves no part of it under its name."""
    if directory.exists():
        _delete_path(directory.rename(_create_partial_path(directory)))


def is_partial_path(path: Path) -> bool:
    """Test whether `path` is a temporary path of `whole` or `delete_directory`."""
    return path.name.startswith(".") and path.name.endswith(_PARTIAL_SUFFIX)


def delete_partial_paths(directory: Path) -> None:
    """Delete the incomplete files and directories that a killed process left under `directory`."""
    for path in list(filter(is_partial_path, directory.rglob("*"))):
        _delete_path(path)


def _create_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid4().hex[:8]}{_PARTIAL_SUFFIX}")


def _delete_path(path: Path) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()
