"""`use: unsupervised`: train with `UnsupervisedTrainer`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from pydantic import Field

from hf_lowres.corpus.table import Corpus
from hf_lowres.errors import UserError
from hf_lowres.methods.pretraining.monolingual_stage import MonolingualTrainingStage, has_views
from hf_lowres.models.manifest import ANCHORS_FILE
from hf_lowres.pipeline.stage import Context, DirectionName, Outcome, State
from hf_lowres.progress import log

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel
    from hf_lowres.training.data.inputs import SyntheticData

_MIN_SENTENCES = 20


class UnsupervisedStage(MonolingualTrainingStage):
    """Trains on monolingual data with denoising and online back-translation (Lample et al., 2018)."""

    denoising: float = Field(
        0.25, ge=0, lt=1, description="Sampling ratio of denoising; the remainder is back-translation."
    )
    chooses_on_dev: bool = Field(
        True, description="If false, `dev` is only logged, and the round-trip score selects the checkpoint."
    )

    @property
    def trained_directions(self) -> tuple[DirectionName, ...]:
        return (self.view,) if self.view else ("forward", "reverse")

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        sentence_count = min(map(len, context.splits.monolingual.values()))
        if sentence_count < _MIN_SENTENCES:
            raise UserError(
                f"stages.{name} needs at least {_MIN_SENTENCES} sentences in each language, got {sentence_count}. "
                "Learning to translate takes thousands."
            )
        if not self.view and (has_views(context) or ANCHORS_FILE in model.spec.manifest.parts):
            raise UserError(f"An anchored model has one direction. Set stages.{name}.view, after an `anchor` stage.")
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        sentence_count = sum(map(len, context.splits.monolingual.values()))
        criterion = "dev" if self.chooses_on_dev and context.splits.dev else "round-trip"
        return f"denoise and back-translate {sentence_count:,} sentences; select the checkpoint by {criterion} score"

    def run(self, state: State, context: Context, synthetic_data: Sequence["SyntheticData"] = ()) -> Outcome:
        from hf_lowres.methods.unsupervised.unsupervised_trainer import UnsupervisedTrainer

        dev = context.dev.orient_pairs(context.get_direction(self.direction_name))
        trainer = UnsupervisedTrainer(
            **self.get_trainer_inputs(state, context),
            eval_dataset=dev or None,
            synthetic=synthetic_data,
            denoising=self.denoising,
            chooses_on_dev=self.chooses_on_dev,
        )
        outcome = self.train_and_save(trainer, context, Corpus.create_empty(dev.direction))
        record = outcome.record | {"round_trips": trainer.history.dev_metrics}
        if trainer.failure_reason:
            record["warning"] = (
                f"The model has not learned to translate yet: {trainer.failure_reason}. Train it for longer."
            )
        elif trainer.stop_reason:
            record["warning"] = f"Training stopped, and an earlier checkpoint is kept: {trainer.stop_reason}."
        if "warning" in record:
            log.warning(record["warning"])
        return replace(outcome, record=record)
