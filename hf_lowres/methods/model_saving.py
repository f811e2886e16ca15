"""Atomic saving of a model that a stage has modified."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from hf_lowres import processes
from hf_lowres.files import whole
from hf_lowres.models.model_directory import ModelDirectory

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

T = TypeVar("T")


def _write_model(model: "LoadedModel", output_directory: Path) -> None:
    with whole(output_directory) as temporary_path:
        model.save(temporary_path)


def save_model(model: "LoadedModel", output_directory: Path) -> ModelDirectory:
    """Save `model` on the main process, and return its directory on every process."""
    processes.on_main(lambda: _write_model(model, output_directory))
    return ModelDirectory(output_directory)


def save_modified_copy(
    model_directory: ModelDirectory, output_directory: Path, modify: Callable[["LoadedModel"], T]
) -> tuple[ModelDirectory, T]:
    """Load, modify and save a model on the main process.

    Args:
        model_directory: Model to load.
        output_directory: Destination of the modified model.
        modify: Modifies the loaded model in place.

    Returns:
        The saved model's directory and the return value of `modify`, on every process.
    """
    from hf_lowres.models.pretrained_model import LoadedModel

    def modify_and_save() -> T:
        model = LoadedModel.load(model_directory)
        result = modify(model)
        _write_model(model, output_directory)
        return result

    return ModelDirectory(output_directory), processes.on_main(modify_and_save)
