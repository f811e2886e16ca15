"""Base classes of the stages that need only monolingual data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field

from hf_lowres.corpus.monolingual import split_held_out
from hf_lowres.errors import UserError
from hf_lowres.lexicon.dictionaries.anchors import expand_entries
from hf_lowres.lexicon.embeddings.induction import AlignedVectors, InductionOptions, WordPairs, align_vectors
from hf_lowres.lexicon.words import TokenizedText, split_words
from hf_lowres.methods.training_stage import TrainingStage
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.recipe import MONOLINGUAL
from hf_lowres.pipeline.stage import Context, DirectionName, Stage, State
from hf_lowres.text.alphabet import sample_by_stride

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

# Approximate size limit of the text per language that is split into words.
_MAX_TEXT_BYTES = 25_000_000


def split_training_words(sentences: Sequence[str], language: str) -> TokenizedText:
    """Split the sentences that are not held out into words, subsampling them above `_MAX_TEXT_BYTES`."""
    training_sentences, _ = split_held_out(sentences)
    byte_count = sum(len(sentence.encode()) for sentence in training_sentences)
    sample_size = len(training_sentences) * _MAX_TEXT_BYTES // byte_count
    return split_words(sample_by_stride(training_sentences, sample_size), language)


def get_dictionary_entries(context: Context) -> WordPairs:
    """Return the expanded entries of the run's dictionary, or an empty list if it has none."""
    dictionary = context.splits.dictionary
    return expand_entries(zip(*dictionary.sides, strict=True)) if dictionary else []


def has_views(context: Context) -> bool:
    """Return whether an earlier `anchor` stage has created a separate model (view) for each direction."""
    return any(stage.use == "anchor" for stage in context.earlier_stages.values())


class MonolingualStage(Stage):
    """A stage that needs no parallel data. It takes no `reverse_model`: the recipe creates any reverse model."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(
        requires_parallel_data=False, uses_monolingual_vocabulary=True
    )

    @property
    def uses_reverse_model(self) -> bool:
        return False

    def get_initial_direction(self, context: Context) -> None:
        return None

    def needs(self) -> list[str]:
        return list(MONOLINGUAL)

    def get_optional_inputs(self) -> list[str]:
        return ["dev"]


class MonolingualTrainingStage(MonolingualStage, TrainingStage):
    """A stage that runs a trainer on monolingual data."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(
        requires_parallel_data=False, may_degrade_model=True, uses_monolingual_vocabulary=True
    )

    view: DirectionName | None = Field(None, description="After an `anchor` stage: the direction whose model to train.")

    @property
    def direction_name(self) -> DirectionName:
        return self.view or "forward"

    @property
    def trained_directions(self) -> tuple[DirectionName, ...]:
        return (self.direction_name,)

    @property
    def has_pairs(self) -> bool:
        """Whether the stage also trains on real parallel data."""
        return False

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        from hf_lowres.methods.pretraining.monolingual_trainer import validate_monolingual_arguments

        if self.view and not has_views(context):
            raise UserError(f"stages.{name}.view needs an `anchor` stage before it. Add one, or remove `view`.")
        stage = super().checked(name, context, model)
        if not self.has_pairs:
            validate_monolingual_arguments(stage.create_arguments(context))
        return stage

    def get_trainer_inputs(self, state: State, context: Context) -> dict[str, Any]:
        """Return the keyword arguments that all monolingual trainers take."""
        src, tgt = context.get_direction(self.direction_name)
        return {
            "model": state.get_model(self.direction_name),
            "args": self.create_arguments(context),
            "seconds_left": context.get_remaining_seconds,
            "mono_src": context.splits.get_monolingual_text(src) or None,
            "mono_tgt": context.splits.get_monolingual_text(tgt) or None,
            "src": src,
            "tgt": tgt,
        }


class InductionStage(MonolingualStage, InductionOptions):
    """A stage that can use bilingual lexicon induction from cross-lingual word vectors."""

    file_options: ClassVar[tuple[str, ...]] = ("src_vectors", "tgt_vectors")

    def get_optional_inputs(self) -> list[str]:
        return [*super().get_optional_inputs(), "dictionary"]

    def uses_induction(self, context: Context, model: "LoadedModel") -> bool:
        return True

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if self.uses_induction(context, model):
            self.validate_induction(bool(context.splits.dictionary))
        else:
            for option, field in InductionOptions.model_fields.items():
                if getattr(self, option) != field.default:
                    raise UserError(f"stages.{name}.{option} would have no effect, as nothing is induced. Remove it.")
        paths = {key: file and str(file.absolute()) for key, file in zip(self.file_options, self.files, strict=True)}
        return super().checked(name, context, model).model_copy(update=paths)

    def induce_lexicon(self, words: Sequence[TokenizedText], context: Context) -> tuple[AlignedVectors, dict[str, Any]]:
        """Map the word vectors of both languages into one space.

        Args:
            words: Tokenized source text and target text.
            context: Stage context. Its dictionary, if any, seeds the mapping.

        Returns:
            The aligned vectors, and their entries for the stage record.
        """
        source_vectors, target_vectors = self.load_vectors(words, context.seed, context.encoding)
        dictionary = get_dictionary_entries(context)
        vectors = align_vectors(source_vectors, target_vectors, self.mapping, dictionary, context.seed)
        return vectors, {"mapping": vectors.mapping, "fit": round(vectors.fit, 3), "mapping_failed": vectors.has_failed}
