"""The on-disk cache of CTranslate2 conversions."""

import hashlib
import os
import zlib
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from hf_lowres import __version__
from hf_lowres.errors import UserError
from hf_lowres.files import catch_write_errors, delete_directory, read_json, whole, write_json
from hf_lowres.models.fetch import get_cache_directory
from hf_lowres.models.manifest import AUXILIARY_FILES, MANIFEST_FILE
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.progress import log

if TYPE_CHECKING:
    from filelock import FileLock

_CACHE_SUBDIRECTORY = ".ctranslate2"
_CHECKSUMS_FILE = "checksums.json"
_BLOCK_BYTES = 1 << 20
# A model with language adapters has a full conversion for each direction. Only the newest ones are kept.
_MAX_CACHED_CONVERSIONS = 6


def _compute_short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def get_conversion_path(model_directory: ModelDirectory, precision: str) -> Path | None:
    """Return the cache path of a model's conversion, which is either intact or absent: a corrupted one is deleted.

    The path changes with every model file except the manifest, which is always read from the model itself. A fine-tuned
    model derives from private data, so its conversion is cached only inside its own directory.

    Args:
        model_directory (`ModelDirectory`):
            The original model.
        precision (`str`):
            `"int8"` or `"float32"`.

    Returns:
        `Path` or `None`: `None` for a fine-tuned model whose directory is read-only and has no conversion.
    """
    stats = {
        name: file.stat() for name, file in model_directory.list_named_files().items() if name not in AUXILIARY_FILES
    }
    files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    prefix = f"{model_directory.direction}." if model_directory.direction else ""
    name = f"{prefix}{precision}-{_compute_short_hash([__version__, files])}"
    if not (model_directory.path / MANIFEST_FILE).exists():
        path = get_cache_directory() / "converted" / _compute_short_hash(model_directory.name_or_path) / name
    else:
        path = model_directory.path / _CACHE_SUBDIRECTORY / name
        if not os.access(model_directory.path, os.W_OK):
            return path if _is_intact(path) else None
    if path.exists() and not _is_intact(path):
        with catch_write_errors(path), _lock_directory(path.parent):
            # Another process may have replaced it meanwhile.
            if not _is_intact(path):
                log.info("The cached conversion %s does not match its checksums, and will be rebuilt.", path)
                delete_directory(path)
    return path


def _lock_directory(directory: Path) -> "FileLock":
    from filelock import FileLock

    return FileLock(directory / ".lock")


def _is_intact(conversion: Path) -> bool:
    try:
        return read_json(conversion / _CHECKSUMS_FILE) == _compute_checksums(conversion)
    except (UserError, OSError):
        return False


def _compute_checksums(conversion: Path) -> dict[str, int]:
    """Return the CRC-32 of each file that the conversion was written with; hidden files are a file manager's."""
    stats = {file: file.stat() for file in conversion.glob("[!.]*") if file.name != _CHECKSUMS_FILE}
    return {file.name: _compute_crc(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}


@lru_cache(maxsize=256)
def _compute_crc(file: Path, size: int, modification_time: int) -> int:
    """`size` and `modification_time` are part of the cache key, so that a process reads each version once."""
    checksum = 0
    with file.open("rb") as stream:
        for block in iter(partial(stream.read, _BLOCK_BYTES), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


def store_conversion(model_directory: ModelDirectory, path: Path, precision: str) -> None:
    """Convert `model_directory` at `precision` into `path`, and delete outdated and surplus sibling conversions."""
    from hf_lowres.models.conversion import convert_to_ctranslate2
    from hf_lowres.models.pretrained_model import LoadedModel

    with catch_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _lock_directory(path.parent):
            if path.exists():
                return
            newest_first = sorted(path.parent.glob(f"*{precision}-*"), key=lambda entry: -entry.stat().st_mtime_ns)
            for rank, cached_path in enumerate(newest_first, 1):
                if rank >= _MAX_CACHED_CONVERSIONS or not cached_path.name.endswith(path.name.rpartition(".")[2]):
                    delete_directory(cached_path)
            with whole(path) as conversion:
                convert_to_ctranslate2(LoadedModel.load(model_directory), conversion, precision)
                write_json(conversion / _CHECKSUMS_FILE, _compute_checksums(conversion))
