"""`use: start`: initialize a model with the cross-lingual signal that unsupervised training requires."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field

from hf_lowres.errors import UserError
from hf_lowres.lexicon.embeddings.induction import InductionOptions
from hf_lowres.methods.backtranslation.shards import ShardLimit
from hf_lowres.methods.backtranslation.synthetic_data import MonolingualTranslationStage, split_held_out_pairs
from hf_lowres.methods.pretraining.monolingual_stage import InductionStage
from hf_lowres.methods.pretraining.stage import PretrainingStage
from hf_lowres.methods.pretraining.word_vectors import WordVectorsStage
from hf_lowres.methods.training_stage import SubstageOptions, TrainingStage
from hf_lowres.methods.unsupervised.phrase_based import PhraseBasedStage, WordByWordStage
from hf_lowres.methods.unsupervised.stage import UnsupervisedStage
from hf_lowres.pipeline.stage import Context, Outcome, State
from hf_lowres.pipeline.stage_record import run_substage

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_DESCRIPTIONS = {
    "model": "nothing: the model has been pretrained on both languages",
    "phrases": "train on a phrase-based model's translations",
    "words": "train on word-by-word translations",
    "rewritten": "train on word-by-word translations that a denoising model has rewritten",
    "embeddings": "freeze cross-lingual word vectors as embeddings, and pretrain by denoising",
    "denoise": "pretrain on both languages by denoising",
    "mass": "pretrain on both languages by MASS",
    "mlm": "pretrain on both languages by MLM",
}
_SYNTHETIC_DATA_KINDS = ("phrases", "words", "rewritten")
# Fractions of the remaining time for the substages.
_PHRASE_MODEL_TIME_FRACTION = 0.4
_REWRITER_TIME_FRACTION = 0.4
_GENERATION_TIME_FRACTION = 0.15


class InitializationStage(InductionStage, TrainingStage):
    """Initializes the model by pretraining, or by training on the output of a word-based or phrase-based model."""

    kind: Literal["auto", "model", "phrases", "words", "rewritten", "embeddings", "denoise", "mass", "mlm"] = Field(
        "auto",
        description="`auto` selects `model` if that has tags for both languages and there is no dictionary, and "
        "otherwise `phrases`.",
    )
    rounds: int = Field(3, ge=0, description="Number of refinement rounds of the phrase-based model.")
    rewriter: SubstageOptions | None = Field(
        None, description="For `rewritten`: training options of the denoising model."
    )
    shards: ShardLimit = None

    @property
    def time_weight(self) -> float:
        return 0.0 if self.kind == "model" else self.time

    @property
    def downstream_training_options(self) -> dict[str, Any]:
        return self._create_word_vectors_stage().downstream_training_options if self.kind == "embeddings" else {}

    def _get_induction_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(InductionOptions.model_fields))

    def _create_word_vectors_stage(self) -> WordVectorsStage:
        return WordVectorsStage(use="word-vectors", frozen=True, **self._get_induction_options())

    def _create_phrase_model_stage(self) -> WordByWordStage:
        if self.kind == "phrases":
            return PhraseBasedStage(use="phrase-based", rounds=self.rounds, **self._get_induction_options())
        return WordByWordStage(use="word-by-word", **self._get_induction_options())

    def _create_pretraining_stage(self, training: dict[str, Any]) -> PretrainingStage:
        objective = self.kind if self.kind in ("mass", "mlm") else "denoise"
        return PretrainingStage.model_validate({"use": "pretrain", "objective": objective, "training": training})

    def uses_induction(self, context: Context, model: "LoadedModel") -> bool:
        return self.kind in (*_SYNTHETIC_DATA_KINDS, "embeddings")

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        from hf_lowres.training.recipe_options import parse_training_options

        spec = model.spec
        direction = context.direction
        if self.kind == "auto":
            supports_both_directions = (
                spec.can_translate(direction)
                and spec.can_distinguish_target(direction, direction.src)
                and spec.can_translate(direction.reversed)
            )
            kind = "model" if supports_both_directions and not context.splits.dictionary else "phrases"
            return self.model_copy(update={"kind": kind}).checked(name, context, model)

        default_rounds = InitializationStage.model_fields["rounds"].default
        is_unused_by_option = {
            "`dictionary`": context.splits.dictionary and not self.uses_induction(context, model),
            f"stages.{name}.rounds": self.kind != "phrases" and self.rounds != default_rounds,
            f"stages.{name}.shards": self.shards and self.kind not in _SYNTHETIC_DATA_KINDS,
            f"stages.{name}.rewriter": self.rewriter and self.kind != "rewritten",
            f"stages.{name}.training": self.kind == "model" and (self.training or self.time != 1),
        }
        for option, is_unused in is_unused_by_option.items():
            if is_unused:
                raise UserError(f"{option} would have no effect with stages.{name}.kind={self.kind}. Remove one.")
        if self.kind == "model" and spec.manifest.untrained:
            raise UserError(f"A model from scratch is no start by itself. Choose another stages.{name}.kind.")
        if self.kind == "embeddings":
            self._create_word_vectors_stage().checked(name, context, model)
        rewriter = None
        if self.rewriter:
            option_name = f"stages.{name}.rewriter.training"
            rewriter = SubstageOptions(training=parse_training_options(self.rewriter.training, option_name))
        return super().checked(name, context, model).model_copy(update={"rewriter": rewriter})

    def get_identity_options(self) -> dict[str, Any]:
        from hf_lowres.training.recipe_options import get_identity_options

        rewriter_options = self.rewriter and get_identity_options(self.rewriter.training)
        return super().get_identity_options() | {"rewriter": rewriter_options}

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return _DESCRIPTIONS[self.kind]

    def run(self, state: State, context: Context) -> Outcome:
        if self.kind == "model":
            return Outcome({"summary": "The pretrained model is used as the initialization."})
        if self.kind in _SYNTHETIC_DATA_KINDS:
            *substages, outcome = self._train_on_synthetic_data(state, context)
        else:
            *substages, outcome = self._run_pretraining(state, context)
        records = [substage.record for substage in substages]
        warnings = " ".join(record["warning"] for record in (*records, outcome.record) if "warning" in record)
        return replace(outcome, record=outcome.record | {"first_parts": records, "warning": warnings})

    def _run_pretraining(self, state: State, context: Context) -> list[Outcome]:
        """Return the outcomes of all substages. The last one has the initialized model."""
        outcomes = []
        if self.kind == "embeddings":
            outcomes.append(run_substage(self._create_word_vectors_stage(), "vectors", state, context, 0))
            state = outcomes[-1].apply_to(state, "")
            context = replace(context, training=self.downstream_training_options | context.training)
        outcomes.append(self._create_pretraining_stage(self.training).run(state, context))
        return outcomes

    def _train_on_synthetic_data(self, state: State, context: Context) -> list[Outcome]:
        """Return the outcomes of all substages. The last one has the initialized model and all resolved options."""
        from hf_lowres.training.data.inputs import SyntheticData

        phrase_stage = self._create_phrase_model_stage()
        phrase_outcome = run_substage(phrase_stage, phrase_stage.use, state, context, _PHRASE_MODEL_TIME_FRACTION)
        phrase_state = phrase_outcome.apply_to(state, "")
        resolved_options = phrase_outcome.resolved_options
        outcomes = [phrase_outcome]

        rewriter_model = None
        if self.kind == "rewritten":
            rewriter_stage = self._create_pretraining_stage(self.rewriter.training if self.rewriter else self.training)
            rewriter_outcome = run_substage(rewriter_stage, "rewriter", state, context, _REWRITER_TIME_FRACTION)
            state = rewriter_outcome.apply_to(state, "")
            rewriter_model = rewriter_outcome.model
            resolved_options = resolved_options | {"rewriter": rewriter_outcome.resolved_options}
            outcomes.append(rewriter_outcome)

        # The larger corpus is translated first, under a time limit. The other one gets the same number of shards.
        languages = sorted(context.direction, key=lambda language: -len(context.splits.get_monolingual_text(language)))
        synthetic_data = []
        for language, time_fraction in zip(languages, (_GENERATION_TIME_FRACTION, 0.0), strict=True):
            direction_name = "forward" if language == context.direction.tgt else "reverse"
            shard_count = resolved_options.get("shards", self.shards)
            generation_stage = MonolingualTranslationStage.model_validate(
                {"direction": direction_name, "beam": 3, "shards": shard_count, "rewriter": rewriter_model}
            )
            synthesis = run_substage(generation_stage, f"{direction_name}-pairs", phrase_state, context, time_fraction)
            resolved_options = synthesis.resolved_options | resolved_options
            synthetic_data.append(SyntheticData(split_held_out_pairs(synthesis, real_side=1)[0]))
            outcomes.append(synthesis)

        training_stage = UnsupervisedStage.model_validate(
            {"use": "unsupervised", "denoising": 0, "chooses_on_dev": False, "training": self.training}
        )
        outcome = training_stage.run(state, context, synthetic_data)
        return [*outcomes, replace(outcome, resolved_options=outcome.resolved_options | resolved_options)]
