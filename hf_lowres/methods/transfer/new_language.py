"""`use: add-language`: extend the vocabulary with a language's tag, characters and subwords."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field

from hf_lowres.corpus.spec import Language
from hf_lowres.corpus.table import Corpus, TextColumn
from hf_lowres.errors import UserError
from hf_lowres.methods.model_saving import save_modified_copy
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.stage import Context, Outcome, Stage, State
from hf_lowres.progress import log

if TYPE_CHECKING:
    from hf_lowres.models.editing.vocabulary_extension import VocabularyExtension
    from hf_lowres.models.pretrained_model import LoadedModel


class AddLanguageStage(Stage):
    """Extends the vocabulary for a language that the tokenizer covers poorly."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(may_degrade_model=True)

    pieces: int | None = Field(None, ge=50, le=64_000, description="Maximum number of new subwords per language.")
    related: Language | None = Field(None, description="Language whose tag embedding initializes a new tag.")

    def get_optional_inputs(self) -> list[str]:
        return ["mono_src", "mono_tgt"]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        spec = model.spec
        if self.related and not spec.find_untagged_languages(context.direction):
            raise UserError(f"stages.{name}.related would have no effect, as this model needs no new tag. Remove it.")
        if self.related and not spec.find_tag(self.related):
            languages = ", ".join(sorted(spec.get_language_tags()))
            raise UserError(f"stages.{name}.related is {self.related}, but the model has tags only for {languages}.")
        return self

    def _extend_vocabulary(self, model: "LoadedModel", context: Context) -> "VocabularyExtension":
        from hf_lowres.models.editing.vocabulary_extension import add_languages

        direction = context.direction
        pairs = Corpus.concatenate(list(context.splits.training.values()))
        texts = [
            TextColumn.concatenate([side, context.splits.get_monolingual_text(language)])
            for side, language in zip(pairs.sides, direction, strict=True)
        ]
        extension = add_languages(model, direction, texts, max_subwords=self.pieces, related_language=self.related)
        has_new_language = bool(extension.pieces or extension.tags) or not model.spec.may_support_direction(direction)
        model.spec.manifest = replace(model.spec.manifest, unfamiliar=has_new_language)
        model.set_default_direction(TranslationTokenizer(model.spec, direction))
        return extension

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"add {self._extend_vocabulary(model, context)}"

    def run(self, state: State, context: Context) -> Outcome:
        model_directory, extension = save_modified_copy(
            state.model, context.folder / "model", lambda model: self._extend_vocabulary(model, context)
        )
        log.info("Added to the vocabulary: %s.", extension)
        record = {"updates": 0, "tokens_per_second": 0.0, "added": extension.to_dict()}
        return Outcome(record, model=model_directory)
