"""Saving and uploading a trained model."""

from pathlib import Path
from tempfile import TemporaryDirectory

from hf_lowres.files import catch_write_errors
from hf_lowres.hub import upload
from hf_lowres.models.manifest import AUXILIARY_FILES
from hf_lowres.models.model_directory import SAFETENSORS_FILES
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.arguments import TranslationArguments


def save_model_into(model: LoadedModel, directory: Path) -> None:
    """Save `model` into a directory that may hold other files. Its files are moved there once all are written."""
    with catch_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory, prefix=".", suffix=".partial") as partial:
            model.save(Path(partial))
            # Left over from another model, these files would be loaded as part of this one.
            stale_names = list(AUXILIARY_FILES[1:])
            if model.spec.manifest.has_extra_weights:
                stale_names.append(SAFETENSORS_FILES[0])
            for name in stale_names:
                (directory / name).unlink(missing_ok=True)
            for file in [file for file in Path(partial).rglob("*") if file.is_file()]:
                destination = directory / file.relative_to(partial)
                destination.parent.mkdir(parents=True, exist_ok=True)
                file.replace(destination)


def _get_repository_id(args: TranslationArguments) -> str:
    return args.hub_model_id or Path(args.output_dir).absolute().name


def prepare_hub_repository(args: TranslationArguments) -> None:
    """Check the token and the repository before training, so that the upload cannot fail on them afterwards."""
    upload.prepare_repository(_get_repository_id(args), args.hub_private_repo is False, args.hub_token)


def push_model(model: LoadedModel, args: TranslationArguments, commit_message: str | None, token: str | None) -> str:
    """Upload `model` with its model card to the repository that `args` name, and return the URL."""
    with TemporaryDirectory(dir=args.output_dir) as directory:
        save_model_into(model, Path(directory))
        return upload.push(
            directory,
            _get_repository_id(args),
            public=args.hub_private_repo is False,
            token=token or args.hub_token,
            message=commit_message,
        )
