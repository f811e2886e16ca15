"""`use: dual`: train both directions with `DualLearningTrainer`."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field

from hf_lowres.errors import UserError
from hf_lowres.methods.dual_learning.config import DualLearningConfig
from hf_lowres.methods.training_stage import TrainingStage
from hf_lowres.models.fetch import fetch_model
from hf_lowres.pipeline.recipe import MONOLINGUAL
from hf_lowres.pipeline.stage import Context, DirectionName, Outcome, State

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_LANGUAGE_MODEL_OPTIONS = ("src_language_model", "tgt_language_model")


class DualLearningStage(TrainingStage, DualLearningConfig):
    """Trains the forward and reverse models with round-trip rewards, the duality term, or both."""

    model_options: ClassVar[tuple[str, ...]] = _LANGUAGE_MODEL_OPTIONS

    round_trips: bool = Field(True, description="Train on round trips of the monolingual data.")

    @property
    def trained_directions(self) -> tuple[DirectionName, ...]:
        return "forward", "reverse"

    def needs(self) -> list[str]:
        return ["train", *MONOLINGUAL] if self.round_trips else ["train"]

    def get_optional_inputs(self) -> list[str]:
        options = zip(MONOLINGUAL, _LANGUAGE_MODEL_OPTIONS, strict=True)
        return [data_key for data_key, option in options if not getattr(self, option)]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        from hf_lowres.methods.dual_learning.language_models import CausalLanguageModel

        try:
            self.validate_options(self.round_trips, context.training | self.training)
        except UserError as error:
            raise UserError(f"stages.{name}: {error}") from error
        if not context.splits.training["train"]:
            raise UserError(f"stages.{name} needs real pairs. Provide `train`.")
        model_names = {
            option: fetch_model(model_name).name_or_path
            for option in _LANGUAGE_MODEL_OPTIONS
            if (model_name := getattr(self, option))
        }
        for model_name in model_names.values():
            # Raises `UserError` if the model cannot be loaded.
            CausalLanguageModel(model_name)
        return super().checked(name, context, model).model_copy(update=model_names)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        objectives = []
        if self.round_trips:
            objectives.append(f"round trips of {sum(map(len, context.splits.monolingual.values())):,} sentences")
        if self.duality_weight:
            objectives.append("the duality term")
        pair_count = len(context.splits.training["train"])
        return f"train both directions on {pair_count:,} pairs, with {' and '.join(objectives)}"

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.methods.dual_learning.dual_learning_trainer import DualLearningTrainer

        splits = context.splits
        pairs = splits.training["train"]
        trainer = DualLearningTrainer(
            state.model,
            self.create_arguments(context),
            pairs,
            context.dev or None,
            reverse_model=state.reverse,
            seconds_left=context.get_remaining_seconds,
            mono_src=splits.monolingual.get(context.direction.src),
            mono_tgt=splits.monolingual.get(context.direction.tgt),
            **self.model_dump(include={*DualLearningConfig.model_fields, "round_trips"}),
        )
        initial_gap = trainer.duality_gap() if self.duality_weight and splits.dev else None
        outcome = self.train_and_save(trainer, context, pairs.take(trainer.overlong_indices))
        record = outcome.record | {"log": [entry for entry in trainer.state.log_history if "loss" in entry]}
        if initial_gap is not None:
            final_gap = trainer.duality_gap()
            record["duality_gap"] = {"before": initial_gap, "after": final_gap}
            record["summary"] = f"The duality gap on dev went from {initial_gap:.1f} to {final_gap:.1f} nats per pair."
        return replace(outcome, record=record)
