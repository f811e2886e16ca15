"""Selecting and loading a model's backend."""

from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import TYPE_CHECKING, Literal

from hf_lowres.decoding.backends.base import Backend
from hf_lowres.decoding.backends.conversion_cache import get_conversion_path, store_conversion
from hf_lowres.errors import UserError
from hf_lowres.files import catch_write_errors, create_temporary_directory
from hf_lowres.models.architectures.tokenization_spec import NonNeuralSpec, TokenizationSpec, create_tokenization_spec
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.vocabulary import Vocabulary

if TYPE_CHECKING:
    import torch

    from hf_lowres.models.pretrained_model import LoadedModel

BackendName = Literal["auto", "ctranslate2", "transformers"]
Precision = Literal["int8", "float32"]


def load_inference_spec(model_directory: ModelDirectory) -> TokenizationSpec:
    """Load the spec of `model_directory`, from its CTranslate2 conversion if it has one, which needs no torch."""
    manifest = model_directory.read_manifest()
    if manifest.kind:
        return NonNeuralSpec(manifest)
    if manifest.adapters and not model_directory.is_converted:
        # The newest tokenizer has every language's tag, and a direction that uses it may have a conversion.
        for merged_model in map(model_directory.select_direction, manifest.directions):
            if merged_model.get_tokenizer_directory() == model_directory:
                spec = load_inference_spec(merged_model)
                spec.manifest = manifest
                return spec
    path = model_directory.path if model_directory.is_converted else get_conversion_path(model_directory, "int8")
    if path and path.exists():
        return create_tokenization_spec(ModelDirectory(path).read_config(), Vocabulary.load(path), manifest)
    from hf_lowres.models.pretrained_model import load_tokenization_spec

    return load_tokenization_spec(model_directory)


def load_inference_model(model_directory: ModelDirectory) -> "LoadedModel":
    """Load the model in `model_directory`, onto the GPU if there is one."""
    import torch

    from hf_lowres.models.pretrained_model import LoadedModel

    model = LoadedModel.load(model_directory)
    model.model.to("cuda" if torch.cuda.is_available() else "cpu")
    return model


def get_torch_dtype(precision: Precision | None) -> "torch.dtype | None":
    """Return the `dtype` argument of a PyTorch backend: `None` leaves the choice to the device and the model."""
    import torch

    return torch.float32 if precision == "float32" else None


def load_backend(
    model_directory: ModelDirectory, name: BackendName, precision: Precision | None, seed: int | None = None
) -> Backend:
    """Load a model into a backend, converting it to CTranslate2 first if necessary.

    Args:
        model_directory (`ModelDirectory`):
            The model. One with adapters must have a direction selected.
        name (`str`):
            `"ctranslate2"`, `"transformers"`, or `"auto"` for the former on a CPU and the latter on a GPU.
        precision (`str` or `None`):
            `"int8"`, `"float32"`, or `None` for the backend's default.
        seed (`int`, *optional*):
            Makes sampling reproducible.
    """
    if name not in ("auto", "ctranslate2", "transformers"):
        raise UserError(f"`backend` must be auto, ctranslate2 or transformers, got {name!r}.")
    validate_precision(precision)
    if name == "transformers" and precision == "int8":
        raise UserError("The transformers backend has no int8. Remove `precision`, or use ctranslate2.")
    if model_directory.is_converted and precision:
        raise UserError(f"{model_directory} is an export, whose precision is fixed. Remove `precision`, or re-export.")
    manifest = model_directory.read_manifest()
    assert not manifest.adapters, "Call `select_direction` on a model with adapters before loading it."
    use_gpu = _has_gpu()
    if manifest.has_two_encoders and name == "auto" and precision != "int8":
        name = "transformers"
    if name == "auto":
        # CTranslate2 needs CUDA libraries that torch does not install, so it uses a GPU only on explicit request.
        prefers_ctranslate2 = not use_gpu and find_spec("ctranslate2") is not None
        if model_directory.is_converted or precision == "int8" or prefers_ctranslate2:
            name = "ctranslate2"
            use_gpu = False
        else:
            name = "transformers"

    if name == "transformers":
        from hf_lowres.decoding.backends.transformers_backend import TransformersBackend

        return TransformersBackend(load_inference_model(model_directory), seed, get_torch_dtype(precision))

    from hf_lowres.decoding.backends.ctranslate2_backend import CTranslate2Backend

    precision = precision or "int8"
    with create_temporary_directory() as temporary_directory:
        if model_directory.is_converted:
            path = model_directory.path
        else:
            path = get_conversion_path(model_directory, precision) or Path(temporary_directory, "model")
        if not path.exists():
            store_conversion(model_directory, path, precision)
        return CTranslate2Backend(path, "cuda" if use_gpu else "cpu", seed)


def validate_precision(precision: str | None) -> None:
    """Raise `UserError` unless `precision` is a `Precision` or `None`."""
    if precision not in (None, "int8", "float32"):
        raise UserError(f"`precision` must be int8 or float32, got {precision!r}.")


def _has_gpu() -> bool:
    """Return whether torch can use CUDA, without importing torch on a machine that has no GPU."""
    if find_spec("ctranslate2"):
        import ctranslate2

        if not ctranslate2.get_cuda_device_count():
            return False
    import torch

    return torch.cuda.is_available()


def create_training_backend(model: "LoadedModel", temporary_directory: Path | None) -> Backend:
    """Return a backend for the current weights of a model that is being trained.

    Args:
        model (`LoadedModel`):
            The model. On a CPU it is converted to CTranslate2, if its architecture allows that.
        temporary_directory (`Path` or `None`):
            Where the conversion is written while it loads; `None` uses the system's temporary directory.
    """
    from hf_lowres.decoding.backends.transformers_backend import TransformersBackend

    if model.model.device.type == "cuda" or model.spec.manifest.has_two_encoders or find_spec("ctranslate2") is None:
        return TransformersBackend(model)
    from hf_lowres.decoding.backends.ctranslate2_backend import CTranslate2Backend
    from hf_lowres.models.conversion import convert_to_ctranslate2

    with (
        catch_write_errors(temporary_directory or Path(gettempdir())),
        TemporaryDirectory(dir=temporary_directory, prefix=".", suffix=".partial") as conversion_root,
    ):
        convert_to_ctranslate2(model, Path(conversion_root, "model"), "int8")
        return CTranslate2Backend(Path(conversion_root, "model"))
