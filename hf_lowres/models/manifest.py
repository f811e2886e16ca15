"""The metadata that decoding and the model card need in addition to the weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_lowres.errors import UserError
from hf_lowres.files import read_versioned_json, whole, write_json
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction

if TYPE_CHECKING:
    from hf_lowres.text.identification import LanguageIdentifier

MANIFEST_FILE = "hf_lowres.json"
IDENTIFIER_FILE = "identifier.npz"
DOMAIN_HEAD_FILE = "domain_head.safetensors"
GLOSSARY_FILE = "glossary.json"
DICTIONARY_FILE = "dictionary.json"
RARE_WORDS_FILE = "rare_words.json"
# These contain words from the user's data, and are uploaded only on request.
WORD_LIST_FILES = (GLOSSARY_FILE, DICTIONARY_FILE, RARE_WORDS_FILE)
# The model was trained on sources preprocessed with these substitutions, so it is not uploaded without them.
ANCHORS_FILE = "anchors.json"
LANGUAGE_MODEL_FILE = "language_model.safetensors"
COMPONENT_FILES = (DOMAIN_HEAD_FILE, ANCHORS_FILE, LANGUAGE_MODEL_FILE, *WORD_LIST_FILES)
# The files that configure decoding. The CTranslate2 conversion does not depend on them.
AUXILIARY_FILES = (MANIFEST_FILE, IDENTIFIER_FILE, *COMPONENT_FILES)
# Format 1 lacks the keys from `adapters` on, and format 2 those from `phrase_based` on. Missing keys get the defaults.
_FORMAT_VERSION = 3
# Stored key to field name. The keys and their order must not change: model fingerprints hash the manifest file.
_MANIFEST_FIELDS = {
    "base_model": "base_model",
    "licence": "licence",
    "untrained": "untrained",
    "unfamiliar": "unfamiliar",
    "trimmed": "trimmed",
    "added_tags": "added_tags",
    "added_from": "added_from",
    "pieces": "pieces",
    "scores": "scores",
    "adapters": "adapters",
    "pivot": "pivot",
    "pivots": "pivots",
    "domains": "domains",
    "inline_terms": "inline_terms",
    "window": "window",
    "phrase_based": "phrase_based",
    "second_encoder": "second_encoder",
    "reader": "reader",
    "lm_weight": "lm_weight",
    "rare_bonus": "rare_bonus",
    "deep_fusion": "deep_fusion",
}
_TAGS_FIELDS = {"source": "source", "target": "target", "prefix": "prefix"}


def get_adapter_names(direction: Direction) -> list[str]:
    """Return the names of the encoder adapter and the decoder adapter of `direction`."""
    return [f"encoder-{direction.src}", f"decoder-{direction.tgt}"]


@dataclass(frozen=True)
class Tags:
    """The model inputs that select a direction.

    Args:
        source: The source language token, if the model uses one.
        target: The target language token, if the model uses one.
        prefix: The text that T5 expects in front of the source.
    """

    source: str | None = None
    target: str | None = None
    prefix: str = ""

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in _TAGS_FIELDS.items()}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Tags":
        return cls(**{_TAGS_FIELDS[key]: value for key, value in content.items()})


@dataclass
class Manifest:
    """A model's metadata. `MANIFEST_FILE` is uploaded with the model, so it contains no user sentences or paths.

    Args:
        directions: The tags of each trained direction. The first direction is the default.
        base_model: The Hub repository id of the pretrained model.
        licence: The license identifier of the pretrained model.
        untrained: Whether the weights are random, which selects other training defaults and skips baseline scoring.
        unfamiliar: Whether a language was just added, which needs more steps and a higher learning rate than a domain.
        trimmed: Whether the vocabulary was trimmed to the model's direction.
        added_tags: The language tags that were added to the pretrained vocabulary, by language.
        added_from: The first added token id. Embeddings from this id on are trained even with LoRA.
        pieces: For each target language with learned subwords, their log-probabilities.
        scores: The entries of `test` in metrics.json, without their names.
        adapters: For each language adapter, the id of the tokenizer snapshot that it was trained with, or `None` for
            the current tokenizer.
        pivot: The pivot language, if the directory holds a pivot of two models.
        pivots: The number of pivot translations to marginalize over.
        identifier: The language identifier of a multilingual model. It is stored in `IDENTIFIER_FILE`.
        domains: The tag text of each domain.
        inline_terms: Whether the model was trained with target terms inserted into the source.
        window: For a document-level model, the maximum number of characters in one input.
        parts: The content of each of the model's `COMPONENT_FILES`, by file name.
        phrase_based: Whether the model is a phrase table instead of a neural network.
        second_encoder: The weight of the second encoder's states, or 0 without a second encoder.
        reader: Whether a frozen text encoder, such as BERT, adds features to the source embeddings.
        lm_weight: β, the language model's weight in shallow fusion.
        rare_bonus: The score bonus for domain-specific tokens.
        deep_fusion: Whether the language model is integrated by deep fusion.
    """

    directions: dict[Direction, Tags] = field(default_factory=dict)
    base_model: str | None = None
    licence: str | None = None
    untrained: bool = False
    unfamiliar: bool = False
    trimmed: bool = False
    added_tags: dict[str, str] = field(default_factory=dict)
    added_from: int | None = None
    pieces: dict[str, dict[str, float]] = field(default_factory=dict)
    scores: list[dict[str, Any]] = field(default_factory=list)
    adapters: dict[str, int | None] = field(default_factory=dict)
    pivot: str | None = None
    pivots: int = 1
    identifier: "LanguageIdentifier | None" = None
    domains: dict[str, str] = field(default_factory=dict)
    inline_terms: bool = False
    window: int = 0
    parts: dict[str, bytes] = field(default_factory=dict)
    phrase_based: bool = False
    second_encoder: float = 0.0
    reader: bool = False
    lm_weight: float = 0.0
    rare_bonus: float = 0.0
    deep_fusion: bool = False

    @property
    def kind(self) -> str | None:
        """The model's description in messages, or `None` for a single neural network."""
        if self.pivot:
            return "a pivot"
        return "a phrase-based model" if self.phrase_based else None

    @property
    def has_extra_weights(self) -> bool:
        """Whether the model needs weights that Transformers alone would not load."""
        return bool(self.adapters or self.has_two_encoders or self.deep_fusion)

    @property
    def has_two_encoders(self) -> bool:
        return bool(self.second_encoder or self.reader)

    def without_components(self, file_names: Collection[str]) -> "Manifest":
        return replace(self, parts={name: content for name, content in self.parts.items() if name not in file_names})

    def with_component(self, file_name: str, content: bytes | None) -> "Manifest":
        """Return a copy in which the component `file_name` has `content`. Empty content removes the component."""
        if not content:
            return self.without_components([file_name])
        return replace(self, parts=self.parts | {file_name: content})

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `MANIFEST_FILE`, except for its format version."""
        directions = [{"src": src, "tgt": tgt, **tags.to_dict()} for (src, tgt), tags in self.directions.items()]
        return {"directions": directions} | {key: getattr(self, name) for key, name in _MANIFEST_FIELDS.items()}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Manifest":
        """Invert `to_dict`. An unknown key raises `KeyError`."""
        directions = {}
        for entry in content["directions"]:
            tags = {key: value for key, value in entry.items() if key not in ("src", "tgt")}
            directions[Direction(entry["src"], entry["tgt"])] = Tags.from_dict(tags)
        return cls(
            directions, **{_MANIFEST_FIELDS[key]: value for key, value in content.items() if key != "directions"}
        )

    @classmethod
    def read(cls, directory: Path) -> "Manifest | None":
        """Read the manifest and its components from a model `directory`. Return `None` if it has no manifest."""
        if not (directory / MANIFEST_FILE).exists():
            return None
        content = read_versioned_json(directory / MANIFEST_FILE, _FORMAT_VERSION)
        identifier = _read_identifier(directory / IDENTIFIER_FILE)
        components = {name: (directory / name).read_bytes() for name in COMPONENT_FILES if (directory / name).exists()}
        try:
            return replace(cls.from_dict(content), identifier=identifier, parts=components)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{directory / MANIFEST_FILE} is damaged ({error!r}). Restore it.") from error

    def write(self, directory: Path) -> None:
        """Write the manifest and its components into a model `directory`, and delete stale component files."""
        if self.identifier:
            with whole(directory / IDENTIFIER_FILE) as partial_path:
                self.identifier.save(partial_path)
        else:
            (directory / IDENTIFIER_FILE).unlink(missing_ok=True)
        for name in set(COMPONENT_FILES).difference(self.parts):
            (directory / name).unlink(missing_ok=True)
        for name, content in self.parts.items():
            with whole(directory / name) as partial_path:
                partial_path.write_bytes(content)
        write_json(directory / MANIFEST_FILE, {"format": _FORMAT_VERSION, **self.to_dict()})


def remove_language_model(manifest: Manifest, operation: str) -> Manifest:
    """Return `manifest` without its language model. If it had one, log a warning that names `operation`."""
    if LANGUAGE_MODEL_FILE in manifest.parts:
        log.warning("The model's language model is left behind by %s. `lm-fusion` trains a new one.", operation)
        manifest = replace(manifest, lm_weight=0.0, rare_bonus=0.0, deep_fusion=False, scores=[])
    return manifest.without_components([LANGUAGE_MODEL_FILE])


def _read_identifier(file: Path) -> "LanguageIdentifier | None":
    if not file.exists():
        return None
    from hf_lowres.text.identification import LanguageIdentifier

    try:
        return LanguageIdentifier.load(file)
    except Exception as error:  # The exception type depends on how the file is corrupted.
        raise UserError(f"{file} is damaged ({error}). Restore it, or delete it.") from error
