"""A run's output directory: its lock, and the identity of the run that it contains."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hf_lowres.errors import UserError
from hf_lowres.files import catch_write_errors, delete_partial_paths, is_partial_path, read_versioned_json, write_json
from hf_lowres.progress import log

_RUN_FILE = "run.json"
_LOCK_FILE = ".lock"
_RUN_FORMAT = 1
_SKIPS_DISABLED_KEY = "skips_disabled_stages"

# A hash of each input that determines a run's result: every option, dataset and initial model.
Identity = dict[str, str]
# The entry that holds the run's data version. Runs of version 1 have none.
DATA_VERSION_KEY = "data_version"


class RunDirectory:
    """The directory that a run writes to.

    Args:
        path (`Path`):
            The directory, which need not exist.
        is_default (`bool`):
            Whether `out` was left unset. A default directory with other content is renamed; an explicit one raises
            `UserError`.

    Attributes:
        moved_to (`Path` or `None`): The path that `claim` moved the previous content to.
    """

    def __init__(self, path: Path, is_default: bool) -> None:
        self.path = path
        self.is_default = is_default
        self.moved_to: Path | None = None

    def get_stage_directory(self, name: str) -> Path:
        """Return the output directory of the stage `name`."""
        return self.path / "stages" / name

    def read_identities(self) -> list[Identity]:
        """Return the identities of the stored run, or an empty list if there is none."""
        return self._read_record()["identities"]

    def add_identity(self, identity: Identity) -> None:
        """Store `identity`. A run has two: that of the requested recipe, and that of the resolved recipe.yaml."""
        if identity not in (stored_identities := self.read_identities()):
            content = self._read_record() | {"identities": [*stored_identities, identity]}
            write_json(self.path / _RUN_FILE, {"format": _RUN_FORMAT} | content)

    def _read_record(self) -> dict[str, Any]:
        if (self.path / _RUN_FILE).exists():
            return read_versioned_json(self.path / _RUN_FILE, _RUN_FORMAT)
        return {"identities": [], _SKIPS_DISABLED_KEY: True}

    @property
    def may_have_disabled_stages(self) -> bool:
        """Whether it holds a run from a release whose recipes ran the stages that now have `enabled: false`."""
        return _SKIPS_DISABLED_KEY not in self._read_record()

    def _find_conflict(self, identity: Identity) -> str | None:
        """Describe the directory's content, or return `None` if it is empty or holds the run with `identity`."""
        if stored_identities := self.read_identities():
            changed_keys = [
                key for key in identity | stored_identities[0] if identity.get(key) != stored_identities[0].get(key)
            ]
            # A new run has the current data version; that is a consequence of the other changes.
            changed_keys = [key for key in changed_keys if key != DATA_VERSION_KEY] or changed_keys
            return None if identity in stored_identities else f"another run (changed: {', '.join(changed_keys)})"
        unrelated_paths = [
            path for path in self.path.iterdir() if path.name != _LOCK_FILE and not is_partial_path(path)
        ]
        return "files that do not belong to a run" if unrelated_paths else None

    def _raise_on_conflict(self, conflict: str | None) -> None:
        if conflict and not self.is_default:
            raise UserError(f"{self.path} is occupied: it holds {conflict}. Set `out` to a new directory.")

    def _acquire_lock(self) -> FileLock:
        lock = FileLock(self.path / _LOCK_FILE, thread_local=False)
        with catch_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout as error:
                raise UserError(
                    f"{self.path} is locked: another process is running in it. Wait for it, or change `out`."
                ) from error
        return lock

    def check_unlocked(self) -> None:
        """Raise `UserError` if the path is a file, or if another process holds the lock."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Set `out` to a new directory.")
        if (self.path / _LOCK_FILE).exists():
            self._acquire_lock().release()

    def preview_claim(self, identity: Identity) -> str:
        """Describe what `claim(identity)` would do, without modifying the directory."""
        self.check_unlocked()
        conflict = self._find_conflict(identity) if self.path.exists() else None
        self._raise_on_conflict(conflict)
        if conflict:
            return f"it holds {conflict}, which will move to {self._find_backup_path()}"
        return "this run is there, and will resume" if self.read_identities() else "new"

    def _find_backup_path(self) -> Path:
        siblings = (path.name.rpartition(".") for path in self.path.parent.iterdir())
        used_suffixes = [int(suffix) for name, _, suffix in siblings if name == self.path.name and suffix.isdecimal()]
        return self.path.with_name(f"{self.path.name}.{max(used_suffixes, default=0) + 1}")

    @contextmanager
    def claim(self, identity: Identity) -> Iterator[None]:
        """Lock the directory for the run with `identity`. The operating system releases the lock of a dead process."""
        self.preview_claim(identity)
        lock = self._acquire_lock()
        try:
            while conflict := self._find_conflict(identity):
                self._raise_on_conflict(conflict)
                # Windows cannot rename a directory that contains an open file.
                lock.release()
                self.moved_to = self._find_backup_path()
                with catch_write_errors(self.moved_to):
                    self.path.rename(self.moved_to)
                log.info("%s held %s, which is now in %s.", self.path, conflict, self.moved_to)
                lock = self._acquire_lock()
            delete_partial_paths(self.path)
            self.add_identity(identity)
            yield
        finally:
            lock.release()

    def resolve_moved_path(self, path: str) -> str:
        """Return the new location of `path` if it was inside the directory that `claim` moved, else `path`."""
        run_path = self.path.resolve()
        if self.moved_to and (resolved_path := Path(path).resolve()).is_relative_to(run_path):
            return str(self.moved_to.resolve() / resolved_path.relative_to(run_path))
        return path
