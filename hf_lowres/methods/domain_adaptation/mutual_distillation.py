"""`use: take-turns`: mutual distillation between an in-domain model and a general model (Zeng et al., 2019)."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.table import Corpus
from hf_lowres.errors import UserError
from hf_lowres.methods.model_saving import save_modified_copy
from hf_lowres.methods.training_stage import (
    DURATION_OPTIONS,
    TrainingStage,
    merge_substage_records,
    merge_training_options,
)
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.stage import Context, Outcome, State
from hf_lowres.pipeline.stage_record import run_or_load_stage
from hf_lowres.pipeline.training_record import TrainingRecord
from hf_lowres.progress import log

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

# The recipe key of each model's training data.
_DATA_KEYS = {"general": "general", "in-domain": "train"}


class _TeacherWeightedStage(TrainingStage):
    teacher_weight: float = Field(0.4, gt=0, lt=1, description="λ in (1 - λ) NLL + λ KL(teacher ‖ student).")


class _DistillationTurnStage(_TeacherWeightedStage):
    """One turn: trains one model on `data`, with the other model as its teacher."""

    data: str
    teacher: ModelDirectory

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.methods.distillation.objectives import DISTILLATION, DistillationObjective
        from hf_lowres.models.pretrained_model import LoadedModel
        from hf_lowres.training.data.tasks import TRANSLATION_TASK
        from hf_lowres.training.network import Network
        from hf_lowres.training.translation_trainer import TranslationTrainer

        teacher = LoadedModel.load(self.teacher)
        teacher.model.requires_grad_(False)
        pairs = context.splits.training[self.data]
        # The dev set is in-domain, so it cannot select checkpoints of the general model.
        dev = context.dev if self.data == "train" else None
        objectives = {DISTILLATION: DistillationObjective(Network(teacher, None), weight=self.teacher_weight)}
        trainer = TranslationTrainer(
            state.model,
            self.create_arguments(context),
            pairs,
            dev or None,
            objectives=objectives,
            seconds_left=context.get_remaining_seconds,
        )
        trainer.model.objectives[TRANSLATION_TASK].weight = 1 - self.teacher_weight
        return self.train_and_save(trainer, context, pairs.take(trainer.overlong_indices))


class MutualDistillationStage(_TeacherWeightedStage):
    """Trains an in-domain model and a general model alternately, each with the other as its teacher.

    Both are initialized from the current model. The in-domain model is trained first and last, and is the output.
    """

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(holds_out_general_test=True)

    rounds: int = Field(
        2,
        ge=2,
        le=20,
        description="Maximum number of in-domain turns. A turn that does not improve the dev score is the last.",
    )
    parts: dict[str, dict[str, Any]] = Field(default_factory=dict, description="Training option overrides by turn.")

    def needs(self) -> list[str]:
        return ["train", "general"]

    def _list_turns(self) -> dict[str, str]:
        """Return the data key of each turn by turn name, in execution order."""
        turns = {
            f"{round_number}-{model_name}": data_key
            for round_number in range(1, self.rounds + 1)
            for model_name, data_key in _DATA_KEYS.items()
        }
        del turns["1-general"]
        return turns

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        from hf_lowres.training.recipe_options import parse_training_options

        if self.create_arguments(context).discriminator and len(context.splits.training["train"].list_domains()) < 2:
            raise UserError(f"stages.{name} never trains on two domains at once, as training.discriminator requires.")
        turns = self._list_turns()
        for key in self.parts:
            if key not in turns:
                raise UserError(f"stages.{name}.parts: there is no turn '{key}', only {', '.join(turns)}.")
        overrides = {
            key: parse_training_options(options, f"stages.{name}.parts.{key}") for key, options in self.parts.items()
        }
        return super().checked(name, context, model).model_copy(update={"parts": overrides})

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"train two models in up to {len(self._list_turns())} turns, each with the other as its teacher"

    def _save_initial_model(self, state: State, context: Context) -> ModelDirectory:
        """Extend the vocabulary for both corpora in advance, so that the two models keep identical vocabularies."""
        from hf_lowres.models.editing.vocabulary_extension import add_languages
        from hf_lowres.training.task_builder import TaskBuilder

        args = self.create_arguments(context)

        def extend_vocabulary(model: "LoadedModel") -> None:
            pairs = Corpus.concatenate([*context.splits.training.values()])
            texts = TaskBuilder(args).add_marker_characters(pairs.sides)
            add_languages(model, context.direction, texts, add_characters=args.add_characters)

        output_directory = context.folder / "start"
        if not processes.on_main(output_directory.exists):
            save_modified_copy(state.model, output_directory, extend_vocabulary)
        return ModelDirectory(output_directory)

    def run(self, state: State, context: Context) -> Outcome:
        turns = self._list_turns()
        models = dict.fromkeys(_DATA_KEYS.values(), self._save_initial_model(state, context))
        records: list[dict[str, Any]] = []
        overrides: dict[str, dict[str, Any]] = {}
        has_duration = bool(DURATION_OPTIONS & {*context.training, *self.training})
        duration: dict[str, Any] = {} if has_duration else {"num_train_epochs": 3}
        for index, (name, data_key) in enumerate(turns.items()):
            training = merge_training_options(merge_training_options(self.training, duration), self.parts.get(name, {}))
            turn = _DistillationTurnStage(
                use="turn",
                time=self.time,
                data=data_key,
                teacher=models["general" if data_key == "train" else "train"],
                teacher_weight=self.teacher_weight,
                training=training,
            )
            turn_context = replace(context, folder=context.folder / name).limit_time(1 / (len(turns) - index))
            outcome = run_or_load_stage(turn, name, State(models[data_key]), turn_context, f"Turn {name}")
            models[data_key] = outcome.apply_to(state, name).model
            overrides[name] = outcome.resolved_options["training"]
            records.append(outcome.record)
            if index == 0:
                # Later turns run as many steps as the first, regardless of the amount of general data.
                duration = {"max_steps": overrides[name]["max_steps"]}
            elif TrainingRecord.from_dict(outcome.record).selected_initial_weights:
                log.info("Turn %s did not improve the dev score, and is the last.", name)
                break

        in_domain_records = records[::2]
        record = merge_substage_records(records, in_domain_records, f"{len(records)} turns of mutual distillation.")
        record["direction"] = "forward"
        return Outcome(record, {"rounds": len(in_domain_records), "parts": overrides}, models["train"])
