"""The interface through which optional training methods plug into every trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hf_lowres.errors import UserError
from hf_lowres.models.manifest import Manifest
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.text.languages import Direction
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.batch_sampler import BatchSampler
from hf_lowres.training.data.inputs import SentencePairs
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.history import TrainingHistory
from hf_lowres.training.network import Network
from hf_lowres.training.objectives import Objective
from hf_lowres.training.schedule import TrainingSchedule


@dataclass(frozen=True)
class ObjectiveContext:
    """What an extension may use to create its objectives."""

    networks: Mapping[str, Network]
    tasks: Sequence[Task]
    trainer_name: str
    has_dev: bool


class TrainingExtension:
    """Implements one group of `TranslationArguments` fields, and does nothing while they have their defaults.

    The trainer calls the hooks in the order in which they are defined here.
    """

    def __init__(self, args: TranslationArguments) -> None:
        self.args = args

    def prepare_model(self, model: LoadedModel) -> None:
        """Change a model before its vocabulary is extended."""

    def get_marker_characters(self) -> tuple[str, str]:
        """Return the characters that it inserts into sources and into targets, which the vocabulary must cover."""
        return "", ""

    def validate_arguments(self, model: LoadedModel) -> None:
        """Raise `UserError` if its fields contradict other fields or `model`. Recipes call it before any stage runs."""

    def transform_sources(self, sources: Sequence[str], pairs: SentencePairs, direction: Direction) -> Sequence[str]:
        """Change the preprocessed `sources` of `pairs` before they are tokenized."""
        return sources

    def transform_task(self, task: Task, pairs: SentencePairs) -> Task:
        """Change or replace the task that was tokenized from `pairs`."""
        return task

    def finalize_tasks(self, tasks: Sequence[Task]) -> None:
        """Validate or change the tasks once all of them exist."""

    def create_objectives(self, objectives: Mapping[str, Objective], context: ObjectiveContext) -> dict[str, Objective]:
        """Return objectives to add. One with the name of an entry in `objectives` replaces that entry."""
        return {}

    def on_step_begin(self, batch_sampler: BatchSampler, schedule: TrainingSchedule, history: TrainingHistory) -> None:
        """Run before the batches of an optimizer step are drawn, under autocast."""

    @property
    def allows_early_stopping(self) -> bool:
        return True

    @property
    def allows_rescheduling(self) -> bool:
        """Whether the time budget may change `max_steps` during training."""
        return True

    def update_manifest(self, manifest: Manifest, model_name: str) -> Manifest:
        """Return the manifest of a model that has been trained with these arguments."""
        return manifest

    def _require_option(self, required_name: str, dependent_names: Sequence[str]) -> None:
        if getattr(self.args, required_name):
            return
        for name in dependent_names:
            if getattr(self.args, name) != getattr(TranslationArguments, name):
                raise UserError(f"training.{name} would have no effect without training.{required_name}. Set both.")
