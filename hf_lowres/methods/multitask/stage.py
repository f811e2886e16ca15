"""`use: multitask`: fine-tuning with auxiliary tasks."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field

from hf_lowres.errors import UserError
from hf_lowres.methods.finetuning import FineTuningStage
from hf_lowres.pipeline.stage import Context

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel


class MultitaskStage(FineTuningStage):
    """Fine-tunes with `MultitaskTrainer`, which adds source reordering and target language modeling."""

    direction: Literal["forward"] = "forward"
    reordering: float = Field(0.3, ge=0, description="Loss weight of predicting the source in target word order.")
    language_model: float = Field(
        0.5, ge=0, description="Loss weight of language modeling on `mono_tgt` in the first decoder layer."
    )

    def needs(self) -> list[str]:
        required_inputs = super().needs()
        return [*required_inputs, "mono_tgt"] if self.language_model else required_inputs

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        from hf_lowres.methods.multitask.multitask_trainer import validate_auxiliary_tasks

        stage = super().checked(name, context, model)
        try:
            validate_auxiliary_tasks(
                stage.create_arguments(context), self.reordering, self.language_model, bool(self.language_model)
            )
        except UserError as error:
            raise UserError(f"stages.{name}: {error}") from error
        return stage

    def describe(self, context: Context, model: "LoadedModel") -> str:
        weights = {"reordering": self.reordering, "language modeling": self.language_model}
        tasks = " and ".join(task for task, weight in weights.items() if weight)
        return f"{super().describe(context, model)}; auxiliary tasks: {tasks}"

    def create_trainer(self, context: Context, *args: Any, **kwargs: Any) -> Any:
        from hf_lowres.methods.multitask.multitask_trainer import MultitaskTrainer

        mono_tgt = context.splits.monolingual[context.direction.tgt] if self.language_model else None
        return MultitaskTrainer(
            *args, mono_tgt=mono_tgt, reordering=self.reordering, language_model=self.language_model, **kwargs
        )
