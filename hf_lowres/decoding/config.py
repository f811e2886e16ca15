"""Decoding options and their validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hf_lowres.decoding.backend_loading import BackendName, Precision
from hf_lowres.errors import UserError
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.tokenization.translation_tokenizer import DEFAULT_NUM_BEAMS

if TYPE_CHECKING:
    from hf_lowres.lexicon.terminology.glossary import Glossary

MAX_BEAM = 64


@dataclass(frozen=True)
class DecodingConfig:
    """The options of `create_decoder`. Each field has the meaning of the `Translator` argument of the same name.

    Unlike there, `glossary` is a loaded `Glossary`, and `ensemble` has the fetched models besides the main one.
    """

    beam: int = DEFAULT_NUM_BEAMS
    backend: BackendName = "auto"
    precision: Precision | None = None
    guards: bool = True
    language_contrast: float = 0.0
    source_contrast: float = 0.0
    glossary: "Glossary | None" = None
    word_lists: bool = True
    domain: str | None = None
    ensemble: Sequence[ModelDirectory] = ()
    weights: Sequence[Any] = ()
    lm_weight: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.beam <= MAX_BEAM:
            raise UserError(f"`beam` must be from 1 to {MAX_BEAM}, got {self.beam}.")
        for name, weight in (("language_contrast", self.language_contrast), ("source_contrast", self.source_contrast)):
            if not 0 <= weight <= 2:
                raise UserError(f"`{name}` must be from 0 to 2, got {weight}.")
            if weight:
                self._require_transformers_backend(name)
        if not 0 <= (self.lm_weight or 0) <= 2:
            raise UserError(f"`lm_weight` must be from 0 to 2, got {self.lm_weight}.")
        if self.weights and not self.ensemble:
            raise UserError("`weights` requires `ensemble`. Name the other models with --ensemble.")
        if self.ensemble:
            self._require_transformers_backend("ensemble")
            if self.domain or self.is_contrastive:
                raise UserError("`ensemble` does not combine with `domain`, `language_contrast` or `source_contrast`.")

    @property
    def requires_ctranslate2(self) -> bool:
        return self.backend == "ctranslate2" or self.precision == "int8"

    @property
    def is_contrastive(self) -> bool:
        return bool(self.language_contrast or self.source_contrast)

    def _require_transformers_backend(self, option_name: str) -> None:
        if self.requires_ctranslate2:
            conflict = "backend=ctranslate2" if self.backend == "ctranslate2" else "precision=int8"
            raise UserError(f"`{option_name}` needs the transformers backend, which {conflict} excludes. Remove one.")
