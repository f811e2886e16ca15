"""Parent-child transfer learning (Zoph et al., 2016).

`use: parent` trains the parent model, and `use: new-vocabulary` adapts its vocabulary to the child's languages (Kocmi
and Bojar, 2020).
"""

from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field

from hf_lowres.corpus.table import TextColumn
from hf_lowres.errors import UserError
from hf_lowres.methods.model_saving import save_modified_copy
from hf_lowres.methods.multilingual.stage import MultilingualStage
from hf_lowres.methods.training_stage import TrainingStage
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.recipe import MONOLINGUAL
from hf_lowres.pipeline.stage import Context, Outcome, Stage, State
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel


class ParentStage(TrainingStage):
    """Trains the parent on `general`, in each item's direction. Without `general`, the initial model is the parent."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(
        accepts_any_language_pair=True, may_degrade_model=True
    )

    def get_optional_inputs(self) -> list[str]:
        return ["general"]

    def _create_training_stage(self, context: Context) -> MultilingualStage | None:
        if not any(split.training.get("general") for split in context.splits.all_directions):
            return None
        return MultilingualStage.model_validate(self.model_dump() | {"data": "general", "reverse": False})

    def get_initial_direction(self, context: Context) -> Direction | None:
        stage = self._create_training_stage(context)
        return stage.get_initial_direction(context) if stage else context.direction

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if self.training and not self._create_training_stage(context):
            raise UserError(
                f"stages.{name}.training is for training a parent on `general`. Provide `general`, or remove it."
            )
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        stage = self._create_training_stage(context)
        return stage.describe(context, model) if stage else "use the model as the parent"

    def run(self, state: State, context: Context) -> Outcome:
        if stage := self._create_training_stage(context):
            return stage.run(state, context)
        return Outcome({"summary": "There is no `general` data, so the initial model is the parent."})


class NewVocabularyStage(Stage):
    """Replaces the vocabulary. Subwords that the parent's vocabulary also has keep their embeddings."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(may_degrade_model=True)

    pieces: int | None = Field(None, ge=50, le=64_000, description="Maximum number of subwords to learn.")
    text: Literal["child", "all"] = Field(
        "child", description="With `all`, the vocabulary also covers the languages of `general`."
    )

    def get_optional_inputs(self) -> list[str]:
        return list(MONOLINGUAL)

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        model.require_no_language_adapters()
        return self

    def _replace_vocabulary(self, model: "LoadedModel", context: Context) -> str:
        """Replace the vocabulary of `model` in place, and return a description of the new one."""
        from hf_lowres.models.editing.vocabulary_extension import add_languages
        from hf_lowres.models.editing.vocabulary_replacement import replace_vocabulary

        splits = context.splits
        child_pairs = splits.training["train"]
        if self.text == "child":
            corpora = [child_pairs]
        else:
            corpora = [corpus for split in splits.all_directions for corpus in split.training.values()]
        sides = [side for corpus in corpora for side in corpus.sides]
        text = TextColumn.concatenate([*sides, *(corpus.sides[0] for corpus in splits.monolingual.values())])
        vocabulary_size = self.pieces or min(max(sum(map(len, text)) // 150, 500), 32_000)
        shared_count, new_count = replace_vocabulary(model, text, vocabulary_size)
        add_languages(model, context.direction, child_pairs.sides)
        model.set_default_direction(TranslationTokenizer(model.spec, context.direction))
        return f"{shared_count + new_count:,} subwords, of which {shared_count:,} keep the parent's embeddings"

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"learn a vocabulary of {self._replace_vocabulary(model, context)}"

    def run(self, state: State, context: Context) -> Outcome:
        model_directory, description = save_modified_copy(
            state.model, context.folder / "model", lambda model: self._replace_vocabulary(model, context)
        )
        summary = f"The new vocabulary has {description}."
        log.info(summary)
        return Outcome({"summary": summary}, model=model_directory)
