"""`use: pretrain`: train with `PretrainingTrainer`."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field

from hf_lowres.errors import UserError
from hf_lowres.methods.pretraining.monolingual_stage import MonolingualTrainingStage
from hf_lowres.pipeline.recipe import MONOLINGUAL
from hf_lowres.pipeline.stage import Context, Outcome, State

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel


class PretrainingStage(MonolingualTrainingStage):
    """Trains a reconstruction objective on monolingual data, optionally together with translation."""

    objective: Literal["denoise", "mass", "mlm"] = Field(
        "denoise", description="How a sentence is corrupted and reconstructed."
    )
    share: float | None = Field(
        None, gt=0, lt=1, description="If set, also train on `train`, with this sampling ratio for monolingual data."
    )

    @property
    def has_pairs(self) -> bool:
        return bool(self.share)

    def get_initial_direction(self, context: Context) -> Any:
        return context.direction

    def needs(self) -> list[str]:
        return ["train"] if self.has_pairs else []

    def get_optional_inputs(self) -> list[str]:
        return [*MONOLINGUAL, "dev"] if self.has_pairs else list(MONOLINGUAL)

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if not context.splits.monolingual:
            raise UserError(f"stages.{name} needs text. Provide mono_src=FILE, mono_tgt=FILE or both.")
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        sentence_count = sum(map(len, context.splits.monolingual.values()))
        description = f"reconstruct {sentence_count:,} sentences, with objective={self.objective}"
        return f"{description}, while training on the pairs" if self.has_pairs else description

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.methods.pretraining.pretraining_trainer import PretrainingTrainer

        direction = context.get_direction(self.direction_name)
        pairs = context.splits.training["train"].orient_pairs(direction)
        trainer_kwargs = self.get_trainer_inputs(state, context)
        if self.has_pairs:
            dev = context.dev.orient_pairs(direction)
            trainer_kwargs |= {"train_dataset": pairs, "eval_dataset": dev or None, "share": self.share}
        trainer = PretrainingTrainer(objective=self.objective, **trainer_kwargs)
        return self.train_and_save(trainer, context, pairs.take(trainer.overlong_indices))
