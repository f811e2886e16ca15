"""The layout of a model directory."""

import hashlib
import os
import re
import shutil
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

from hf_lowres.errors import UserError
from hf_lowres.files import compute_file_digest, read_json
from hf_lowres.models.manifest import AUXILIARY_FILES, Manifest, get_adapter_names
from hf_lowres.text.languages import Direction

MODEL_CARD_FILE = "README.md"
SAFETENSORS_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
PICKLED_WEIGHT_FILES = ["pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"]
# A model's files other than its weights. Files that match none of these lists are never fetched, copied or uploaded.
NON_WEIGHT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "target_vocab.json",
    "source.spm",
    "target.spm",
    "spiece.model",
    "sentencepiece.bpe.model",
    *AUXILIARY_FILES,
]
# A model with extra weights saves its base weights as this variant, so that Transformers cannot load them alone.
BASE_VARIANT = "base"
ADAPTERS_DIRECTORY = "adapters"
SNAPSHOTS_DIRECTORY = "earlier"
READER_DIRECTORY = "reader"
SECOND_ENCODER_FILE = "second_encoder.safetensors"
PHRASE_TABLE_FILE = "phrases.npz"
READER_PROJECTION_FILE = "link.safetensors"
# The subdirectories of a pivot's two models. If one model serves both directions, only the first exists.
PIVOT_DIRECTORIES = ("first", "second")
_EXTRA_FILES = [
    f"model.{BASE_VARIANT}.safetensors",
    SECOND_ENCODER_FILE,
    PHRASE_TABLE_FILE,
    *(f"{READER_DIRECTORY}/{name}" for name in (*NON_WEIGHT_FILES, *SAFETENSORS_FILES, READER_PROJECTION_FILE)),
    *(f"{ADAPTERS_DIRECTORY}/*/adapter_{name}" for name in ("config.json", "model.safetensors")),
    *(f"{SNAPSHOTS_DIRECTORY}/*/{name}" for name in NON_WEIGHT_FILES),
]
_SINGLE_MODEL_FILES = NON_WEIGHT_FILES + SAFETENSORS_FILES + _EXTRA_FILES
# All model files except pickled weights.
SAFE_FILES = _SINGLE_MODEL_FILES + [f"{prefix}/{name}" for prefix in PIVOT_DIRECTORIES for name in _SINGLE_MODEL_FILES]
MODEL_FILES = SAFE_FILES + PICKLED_WEIGHT_FILES
# CTranslate2 writes its own config.json, so a converted model's Transformers configuration has this name.
CONVERTED_CONFIG_FILE = "transformers_config.json"


def matches_any_pattern(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def require_all_weights(loading_info: dict, model_name: str) -> None:
    """Raise `UserError` for missing weights, which `from_pretrained` would initialize randomly.

    Args:
        loading_info: The result of `output_loading_info=True`.
        model_name: The model's name in the error message.
    """
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise UserError(
            f"Model {model_name} lacks {len(missing_keys)} of its weights, such as {missing_keys[0]}. "
            "Check that its files are complete."
        )


@dataclass(frozen=True)
class ModelDirectory:
    """A model's files on disk.

    Args:
        path: The local directory.
        hub_name: The repository id, if the model came from the Hub.
        direction: If set, the object represents the model that results from merging this direction's adapters.
    """

    path: Path
    hub_name: str | None = None
    direction: Direction | None = None

    def __str__(self) -> str:
        return self.hub_name or str(self.path)

    @property
    def name_or_path(self) -> str:
        """The repository id or the absolute path, either of which is valid in any working directory."""
        return self.hub_name or str(self.path.resolve())

    @property
    def is_converted(self) -> bool:
        """Whether it holds a CTranslate2 model."""
        return (self.path / CONVERTED_CONFIG_FILE).exists()

    def select_direction(self, direction: Direction) -> "ModelDirectory":
        """Return a copy with `direction` set if the model has adapters for it, and `self` otherwise."""
        has_adapters = not self.is_converted and all(
            name in self.read_manifest().adapters for name in get_adapter_names(direction)
        )
        return replace(self, direction=direction) if has_adapters else self

    def get_tokenizer_directory(self) -> "ModelDirectory":
        """Locate the tokenizer and configuration that the direction's newer adapter was trained with."""
        if not self.direction:
            return self
        adapters = ModelDirectory(self.path).read_manifest().adapters
        snapshot_ids = [
            snapshot_id for name in get_adapter_names(self.direction) if (snapshot_id := adapters[name]) is not None
        ]
        if len(snapshot_ids) == 2:
            return ModelDirectory(self.path / SNAPSHOTS_DIRECTORY / str(max(snapshot_ids)))
        return replace(self, direction=None)

    def get_pivot_models(self) -> list["ModelDirectory"]:
        """Return a pivot's source-to-pivot and pivot-to-target models."""
        paths = [self.path / name for name in PIVOT_DIRECTORIES]
        return [ModelDirectory(path if path.exists() else paths[0]) for path in paths]

    def list_named_files(self) -> dict[str, Path]:
        """Return the files that match `MODEL_FILES`, sorted and keyed by relative path."""
        subdirectories = (ADAPTERS_DIRECTORY, SNAPSHOTS_DIRECTORY, READER_DIRECTORY, *PIVOT_DIRECTORIES)
        nested_files = (file for name in subdirectories for file in (self.path / name).rglob("*"))
        files = {file.relative_to(self.path).as_posix(): file for file in sorted([*self.path.iterdir(), *nested_files])}
        return {name: file for name, file in files.items() if matches_any_pattern(name, MODEL_FILES)}

    def list_files(self) -> list[Path]:
        return list(self.list_named_files().values())

    def read_config(self) -> dict:
        """Read the Transformers configuration. A pivot or a phrase-based model raises `UserError`."""
        if (self.path / PIVOT_DIRECTORIES[0]).is_dir() and self.read_manifest().pivot:
            raise UserError(f"{self} is a pivot, which can only translate. Its models are in first/ and second/.")
        if (self.path / PHRASE_TABLE_FILE).exists() and self.read_manifest().phrase_based:
            raise UserError(f"{self} is a phrase-based model, which can only translate. Give a neural model.")
        return read_json(self.path / (CONVERTED_CONFIG_FILE if self.is_converted else "config.json"))

    def read_manifest(self) -> Manifest:
        """Read the manifest. For a pretrained model without one, return one with its origin and license."""
        if self.direction:
            manifest = self.get_tokenizer_directory().read_manifest()
            directions = {
                direction: tags for direction, tags in manifest.directions.items() if direction == self.direction
            }
            return replace(manifest, directions=directions, adapters={})
        return Manifest.read(self.path) or Manifest(base_model=self.hub_name, licence=self._read_license())

    def _read_license(self) -> str | None:
        card = self.path / MODEL_CARD_FILE
        text = card.read_text(encoding="utf-8", errors="replace") if card.exists() else ""
        metadata = re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)
        match = metadata and re.search(r"^license:\s*(?:- *)?['\"]?([\w.+-]+)", metadata[1], re.MULTILINE)
        return match[1] if match else None

    def compute_fingerprint(self) -> str:
        """Hash the names and contents of the model's files. The result does not depend on `path`."""
        digest = hashlib.sha256()
        for name, file in self.list_named_files().items():
            digest.update(name.encode() + bytes.fromhex(compute_file_digest(file)))
        return digest.hexdigest()

    def copy_to(self, destination: Path) -> None:
        """Copy the model into the new directory `destination`.

        Weights are hard-linked where the file system allows it, because nothing edits them in place. A link shares its
        permissions with the original, so weights whose mode differs from that of a new file are copied.
        """
        destination.mkdir()
        new_file_mode = destination.stat().st_mode & 0o666
        for name, file in self.list_named_files().items():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            if file.suffix == ".safetensors" and file.stat().st_mode & 0o777 == new_file_mode:
                try:
                    os.link(file.resolve(), destination / name)
                    continue
                except OSError:
                    pass
            shutil.copyfile(file, destination / name)
