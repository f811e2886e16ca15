"""The checkpoints of an output directory: atomic writes, retention, averaging and validation."""

import shutil
import zipfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from hf_lowres.errors import UserError
from hf_lowres.files import (
    catch_write_errors,
    delete_directory,
    match_weight_permissions,
    read_json,
    read_versioned_json,
    whole,
    write_json,
)
from hf_lowres.progress import log
from hf_lowres.training.history import TrainingHistory
from hf_lowres.training.schedule import TrainingSchedule

WEIGHTS_NAME = "model.safetensors"
AVERAGE_WEIGHTS_NAME = "average.safetensors"
_PROGRESS_NAME = "progress.json"
_FORMAT_VERSION = 1
# The newest evaluated checkpoint has a weight of at least 1 / this in the running average.
_AVERAGE_WINDOW = 3


class CheckpointStore:
    """Reads and writes the `checkpoint-N` subdirectories of `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, step: int) -> Path:
        return self.directory / f"checkpoint-{step}"

    def _list_steps(self) -> list[int]:
        suffixes = (path.name.removeprefix("checkpoint-") for path in self.directory.glob("checkpoint-*"))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def find_latest(self) -> Path | None:
        steps = self._list_steps()
        return self.get_path(steps[-1]) if steps else None

    def archive_checkpoints(self, first_step: int = 0) -> Path | None:
        """Move the checkpoints from `first_step` on, if there are any, to a new `earlier-N`, and return that."""
        steps = [step for step in self._list_steps() if step >= first_step]
        if not steps:
            return None
        archive = self._move_checkpoints(steps, "earlier")
        log.info("Moved the checkpoints of an earlier run to %s.", archive)
        return archive

    def import_checkpoint(self, checkpoint: Path) -> Path:
        """Make `checkpoint` the latest one in this directory, and return its path here.

        A checkpoint from elsewhere is copied, together with the best checkpoint of its run. If that one is gone, the
        selection is restricted to `checkpoint` and later ones.
        """
        _, history = self.read_progress(checkpoint)
        destination = self.get_path(history.step)
        best_step = history.best[0] if history.best else history.step
        best_checkpoint = _find_best_checkpoint(checkpoint, history)
        if checkpoint.resolve() == destination.resolve():
            self.archive_checkpoints(history.step + 1)
        else:
            archive = self.archive_checkpoints()
            if best_checkpoint and best_step != history.step:
                if archive and not best_checkpoint.exists():
                    best_checkpoint = archive / best_checkpoint.name
                _copy_checkpoint(best_checkpoint, self.get_path(best_step))
            if archive and not checkpoint.exists():
                checkpoint = archive / checkpoint.name
            _copy_checkpoint(checkpoint, destination)
        if best_checkpoint is None:
            log.warning("checkpoint-%d had the best dev score, but is gone and cannot be selected.", best_step)
            history.first_candidate_step = history.step
            progress_file = destination / _PROGRESS_NAME
            write_json(progress_file, read_json(progress_file) | {"history": history.to_dict()})
        return destination

    def _move_checkpoints(self, steps: list[int], prefix: str) -> Path:
        candidates = (self.directory / f"{prefix}-{index}" for index in count(1))
        destination = next(path for path in candidates if not path.exists())
        with catch_write_errors(destination):
            destination.mkdir()
            for step in steps:
                self.get_path(step).rename(destination / self.get_path(step).name)
        return destination

    def select_for_resume(self, requested: str | Path | bool | None, averages: bool) -> Path | None:
        """Return the checkpoint from which training continues exactly, or `None` to start a new run.

        Args:
            requested (`str`, `Path`, `bool` or `None`):
                The Trainer's `resume_from_checkpoint`. With `True` it is the latest complete checkpoint, and damaged
                later ones move to `damaged-N`.
            averages (`bool`):
                Whether the run keeps an average of its checkpoints.

        Raises:
            UserError: The requested checkpoint, or each one in the directory, lacks a file or has a damaged one.
        """
        if not requested:
            return None
        if requested is not True:
            if damage := find_damage(Path(requested), averages, requires_best=False):
                raise UserError(
                    f"Cannot resume from {requested}: {damage}. Restore the file, or name another checkpoint. "
                    "To start a new schedule from its weights, pass it as `model` instead."
                )
            return Path(requested)
        damages: dict[int, str] = {}
        for step in reversed(self._list_steps()):
            if damage := find_damage(self.get_path(step), averages):
                damages[step] = damage
                continue
            if damages:
                destination = self._move_checkpoints(list(damages), "damaged")
                message = "%s. Falling back to %s; the later checkpoints are now in %s."
                log.warning(message, damages[max(damages)], self.get_path(step).name, destination)
            return self.get_path(step)
        if damages:
            raise UserError(
                f"Cannot resume: {damages[max(damages)]}, and no earlier checkpoint is complete. Restore the file, or "
                f"delete the checkpoint-* directories in {self.directory} to repeat this training from its first step."
            )
        return None

    @staticmethod
    def read_progress(checkpoint: Path) -> tuple[TrainingSchedule, TrainingHistory]:
        progress = read_versioned_json(checkpoint / _PROGRESS_NAME, _FORMAT_VERSION)
        return TrainingSchedule.from_dict(progress["plan"]), TrainingHistory.from_dict(progress["history"])

    def save(
        self,
        schedule: TrainingSchedule,
        history: TrainingHistory,
        weights: dict[str, Tensor],
        states: dict[str, Any],
        write_extra_files: Callable[[Path], None],
        averages: bool,
        save_interval: int | None = None,
        total_limit: int | None = None,
    ) -> None:
        """Write the checkpoint of `history.step` atomically, then delete the older ones that are not retained.

        The latest checkpoint and the best one's weights are always retained, and count toward `total_limit`.

        Args:
            schedule (`TrainingSchedule`):
                Stored in progress.json.
            history (`TrainingHistory`):
                Stored in progress.json.
            weights (`dict[str, Tensor]`):
                The trained parameters and the objectives' buffers.
            states (`dict[str, Any]`):
                State dictionaries for `torch.save`, by file name.
            write_extra_files (`Callable[[Path], None]`):
                Writes further files into the unfinished checkpoint.
            averages (`bool`):
                Whether to update the running average of the evaluated checkpoints.
            save_interval (`int`, *optional*):
                Retain the checkpoints at multiples of this step count.
            total_limit (`int`, *optional*):
                Retain only this many, the most recent ones. Without `save_interval`, any checkpoint qualifies.
        """
        previous = self.find_latest()
        with whole(self.get_path(history.step)) as partial:
            partial.mkdir()
            save_file(weights, partial / WEIGHTS_NAME)
            for name, state in states.items():
                with (partial / name).open("wb") as stream:
                    torch.save(state, stream)
            if averages:
                _update_average(previous, partial, weights, history)
            write_extra_files(partial)
            progress = {
                "format": _FORMAT_VERSION,
                "plan": schedule.to_dict(),
                "history": history.to_dict(),
                "files": sorted(file.name for file in partial.iterdir() if file.is_file()),
            }
            write_json(partial / _PROGRESS_NAME, progress)
            match_weight_permissions(partial, partial / _PROGRESS_NAME)
        self._rotate_checkpoints(history, save_interval, total_limit)

    def _rotate_checkpoints(self, history: TrainingHistory, save_interval: int | None, total_limit: int | None) -> None:
        best_step = history.best[0] if history.best else history.step
        retained_steps = {history.step, best_step}
        for step in reversed(self._list_steps()):
            if step == history.step:
                continue
            is_requested = step > 0 and (step % save_interval == 0 if save_interval else bool(total_limit))
            if step == best_step:
                if not is_requested or total_limit == 1:
                    _delete_state_files(self.get_path(step))
            elif is_requested and not (total_limit and len(retained_steps) >= total_limit):
                retained_steps.add(step)
            else:
                delete_directory(self.get_path(step))

    def delete_training_state(self) -> None:
        """Keep only the weights, once the run's result is stored. The optimizer state is twice their size."""
        for step in self._list_steps():
            _delete_state_files(self.get_path(step))


def find_damage(checkpoint: Path, averages: bool, requires_best: bool = True) -> str | None:
    """Describe the first file that resuming from `checkpoint` needs and that is missing or truncated, if any.

    Args:
        checkpoint (`Path`):
            A checkpoint directory.
        averages (`bool`):
            Whether the run keeps an average, for a checkpoint whose progress.json lists no files.
        requires_best (`bool`, *optional*, defaults to `True`):
            Whether the weights of the best checkpoint, which training may end on, must be in the same parent.
    """
    if damage := _find_file_damage(checkpoint / _PROGRESS_NAME):
        return damage
    _, history = CheckpointStore.read_progress(checkpoint)
    file_names = read_json(checkpoint / _PROGRESS_NAME).get("files")
    if file_names is None:
        file_names = [WEIGHTS_NAME, TRAINER_STATE_NAME]
        if history.step:
            file_names += [OPTIMIZER_NAME, SCHEDULER_NAME]
        if averages and history.trained_scores:
            file_names.append(AVERAGE_WEIGHTS_NAME)
    files = [checkpoint / name for name in file_names]
    if history.finished:
        files = [file for file in files if file.suffix == ".safetensors"]
    if requires_best and history.best and history.best[0] != history.step:
        files.append(CheckpointStore(checkpoint.parent).get_path(history.best[0]) / WEIGHTS_NAME)
    return next(filter(None, map(_find_file_damage, files)), None)


def _find_best_checkpoint(checkpoint: Path, history: TrainingHistory) -> Path | None:
    """Return `checkpoint` if nothing earlier scored better, else its sibling that did, if that is intact."""
    if history.best is None or history.best[0] == history.step:
        return checkpoint
    sibling = CheckpointStore(checkpoint.parent).get_path(history.best[0])
    if _find_file_damage(sibling / _PROGRESS_NAME) or _find_file_damage(sibling / WEIGHTS_NAME):
        return None
    _, sibling_history = CheckpointStore.read_progress(sibling)
    return sibling if history.best in sibling_history.dev_scores else None


def _copy_checkpoint(source: Path, destination: Path) -> None:
    with whole(destination) as partial:
        shutil.copytree(source, partial)


def _find_file_damage(file: Path) -> str | None:
    """Each format records its own length or has an end marker, so truncation shows without reading any tensor."""
    if not file.is_file():
        return f"{file} is missing"
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt"):
                pass
        elif file.suffix == ".pt":
            zipfile.ZipFile(file).close()
        else:
            read_json(file)
    except (SafetensorError, zipfile.BadZipFile, OSError, UserError):
        return f"{file} is truncated or unreadable"
    return None


def _delete_state_files(checkpoint: Path) -> None:
    for file in [*checkpoint.glob("*.pt"), *checkpoint.glob(AVERAGE_WEIGHTS_NAME)]:
        file.unlink()


def _update_average(
    previous: Path | None, checkpoint: Path, weights: dict[str, Tensor], history: TrainingHistory
) -> None:
    """Write the moving average of the evaluated checkpoints. It is kept on disk to save memory."""
    average_file = checkpoint / AVERAGE_WEIGHTS_NAME
    previous_file = None
    if previous and (previous / AVERAGE_WEIGHTS_NAME).exists():
        previous_file = previous / AVERAGE_WEIGHTS_NAME
    if history.step == 0 or not history.is_step_evaluated:
        if previous_file:
            shutil.copyfile(previous_file, average_file)
    elif previous_file is None:
        shutil.copyfile(checkpoint / WEIGHTS_NAME, average_file)
    else:
        new_weight = 1 / min(len(history.trained_scores), _AVERAGE_WINDOW)
        with safe_open(previous_file, "pt") as average:
            updated = {
                name: average.get_tensor(name).lerp(tensor.cpu(), new_weight) if tensor.is_floating_point() else tensor
                for name, tensor in weights.items()
            }
        save_file(updated, average_file)
