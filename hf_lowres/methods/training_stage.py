"""Base class of the stages that run a trainer: training arguments, validation, stage record and model saving."""

from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.spec import Options
from hf_lowres.corpus.table import Corpus
from hf_lowres.errors import UserError
from hf_lowres.files import whole
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.pipeline.jsonl_files import DROPPED_FILE, iterate_dropped_rows, write_jsonl
from hf_lowres.pipeline.stage import Context, DirectionName, Outcome, Stage
from hf_lowres.progress import log

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel
    from hf_lowres.training.arguments import TranslationArguments
    from hf_lowres.training.translation_trainer import TranslationTrainer


# Options that add a capability which the dev score may not reflect.
_CAPABILITY_OPTIONS = ("inline_terms", "domain_tags", "discriminator", "documents")
DURATION_OPTIONS = {"max_steps", "num_train_epochs"}


def merge_training_options(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge training options. Either of the `DURATION_OPTIONS` in `overrides` replaces both in `defaults`."""
    if DURATION_OPTIONS & overrides.keys():
        defaults = {name: value for name, value in defaults.items() if name not in DURATION_OPTIONS}
    return defaults | overrides


def merge_substage_records(
    records: list[dict[str, Any]], output_records: list[dict[str, Any]], summary: str
) -> dict[str, Any]:
    """Create the record of a stage that runs several substages.

    Args:
        records: Records of all substages, in execution order.
        output_records: Records of the substages that trained the output model. The last one that improved on its
            initial model supplies the selected checkpoint.
        summary: Summary sentence for the report.
    """
    training_records = [record for record in records if record["updates"]]
    selections = [record["chosen"] for record in output_records]
    mean_throughput = sum(record["tokens_per_second"] for record in training_records) / len(training_records)
    return {
        "updates": sum(record["updates"] for record in training_records),
        "tokens_per_second": round(mean_throughput, 1),
        "chosen": next((choice for choice in reversed(selections) if choice["kind"] != "start"), selections[0]),
        "parts": records,
        "summary": summary,
    }


def ensure_list(value: Any) -> Any:
    """Wrap a single string in a list, and return any other value unchanged."""
    return [value] if isinstance(value, str) else value


class SubstageOptions(Options):
    """Options of a substage that trains."""

    training: dict[str, Any] = Field(default_factory=dict, description="Overrides the stage's `training`.")


class TimeWeightedStage(Stage):
    """A stage whose fraction of the run's time budget is configurable."""

    time: float = Field(1.0, gt=0, description="Weight of this stage when `minutes` is divided among the stages.")

    @property
    def time_weight(self) -> float:
        return self.time


class TrainingStage(TimeWeightedStage):
    """A stage that runs a trainer.

    Its output model is selected by dev score among the checkpoints, their average and the initial model.
    """

    training: dict[str, Any] = Field(default_factory=dict, description="Overrides the recipe's `training`.")

    @property
    def trained_directions(self) -> tuple[DirectionName, ...]:
        return ("forward",)

    def create_arguments(self, context: Context) -> "TranslationArguments":
        """Create the training arguments. The stage's options override the recipe's, which override earlier stages'."""
        from hf_lowres.training.recipe_options import create_arguments

        options: dict[str, Any] = {}
        for stage in context.earlier_stages.values():
            options |= stage.downstream_training_options
        options |= merge_training_options(context.training, self.training)
        return create_arguments(options, context.folder, context.seed)

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        from hf_lowres.training.recipe_options import parse_training_options
        from hf_lowres.training.validation import validate_arguments

        stage = self.model_copy(update={"training": parse_training_options(self.training, f"stages.{name}.training")})
        args = stage.create_arguments(context)
        self._validate_data(args, context)
        has_earlier_adapters = any(earlier_stage.has_adapters for earlier_stage in context.earlier_stages.values())
        for direction_name in self.trained_directions:
            trained_model = (direction_name == "reverse" and context.reverse) or model
            validate_arguments(args, trained_model)
            if not self.has_adapters:
                trained_model.require_no_language_adapters(has_earlier_adapters)
        return stage

    def _validate_data(self, args: "TranslationArguments", context: Context) -> None:
        """Raise `UserError` if `args` enables a feature that the run's data cannot support."""
        from hf_lowres.training.extensions.curriculum import validate_score_competence

        splits = context.splits
        domain_count = len(splits.list_domains())
        if (args.domain_tags or args.discriminator) and domain_count < 2:
            raise UserError(
                f"training.domain_tags and training.discriminator need two domains or more, got {domain_count}. "
                "Provide `general` data, or set each item's domain: "
                "train='[{path: medical.tmx, domain: medical}, {path: law.tmx, domain: law}]'."
            )
        corpora = (corpus for split in splits.all_directions for corpus in split.training.values())
        if args.documents and not any(corpus.has_documents for corpus in corpora):
            raise UserError(
                "Training on documents needs to know where they end, as in train='{path: FILE, documents: true}' for "
                "blank lines. `documents` may also be `files`, or a column or a file of ids."
            )
        validate_score_competence(args, bool(splits.dev), self.has_reference_score(args))

    def has_reference_score(self, args: "TranslationArguments") -> bool:
        """Return whether the reference score that `competence=score` requires will be available."""
        return args.reference_score is not None

    def get_identity_options(self) -> dict[str, Any]:
        from hf_lowres.training.recipe_options import get_identity_options

        return super().get_identity_options() | {"training": get_identity_options(self.training)}

    def create_record(self, trainer: "TranslationTrainer") -> dict[str, Any]:
        """Create the stage record of a trainer that has finished training."""
        history = trainer.history
        selection = trainer.selection
        assert selection
        return {
            "updates": history.step,
            "tokens_per_second": round(history.tokens / history.seconds, 1),
            "update_seconds": round(history.seconds, 1),
            "epochs": round(history.step / trainer.batch_sampler.steps_per_epoch, 2),
            "too_long": len(trainer.overlong_indices),
            "criterion": trainer.user_args.selection_metric,
            "dev_title": trainer.dev_metric_label,
            "dev_pairs": trainer.dev_size,
            "dev": [{"update": step, "score": score} for step, score in history.dev_scores],
            "chosen": {"kind": selection.kind, "update": selection.step, "score": selection.score},
        }

    def get_resolved_options(self, trainer: "TranslationTrainer") -> dict[str, Any]:
        """Return the stage options that reproduce the trainer's schedule without a time budget."""
        options = {name: value for name, value in self.training.items() if name != "num_train_epochs"}
        return {"training": options | trainer.schedule.to_options(trainer.shard_count)}

    def train_and_save(self, trainer: "TranslationTrainer", context: Context, overlong_pairs: Corpus) -> Outcome:
        """Train, resuming from the latest checkpoint if there is one, and save the selected models.

        Args:
            trainer: Trainer to run.
            context: Stage context. The models are saved under `context.folder`.
            overlong_pairs: Pairs that the trainer excluded for their length, to be written to the dropped pairs file.
        """
        from hf_lowres.training.bidirectional_trainer import BidirectionalTrainer
        from hf_lowres.training.extensions.curriculum import CURRICULUM

        def get_seconds_per_dev_sentence() -> float:
            return trainer.history.evaluation_seconds / max(1, trainer.dev_size)

        with context.evaluation_budget.track_dev_speed(get_seconds_per_dev_sentence):
            trainer.train(resume_from_checkpoint=True)

        selection = trainer.selection
        assert selection
        direction = "both" if len(self.trained_directions) == 2 else self.trained_directions[0]
        record = {"direction": direction} | self.create_record(trainer)
        record |= {"too_long": len(overlong_pairs), "added": trainer.vocabulary_extension.to_dict()}
        if trainer.user_args.curriculum in ("loss", "decline"):
            record["rescoring_seconds"] = round(trainer.model.objectives[CURRICULUM].rescoring_seconds, 1)
        capabilities = [name for name in _CAPABILITY_OPTIONS if getattr(trainer.user_args, name)]
        if selection.kind == "start" and capabilities:
            record["summary"] = (
                f"The initial model scored higher on dev and is kept, so {' and '.join(capabilities)} had no effect."
            )
            log.warning(record["summary"])

        models = dict(zip(self.trained_directions, trainer.models.values(), strict=False))
        if isinstance(trainer, BidirectionalTrainer):
            baseline_score = trainer.history.reverse_baseline_score
            final_score = trainer.history.reverse_final_score
            record["reverse_dev"] = {"start": baseline_score, "end": final_score}
            record["reverse_added"] = trainer.reverse_vocabulary_extension.to_dict()
            has_regressed = baseline_score is not None and final_score is not None and final_score < baseline_score
            if len(models) == 2 and has_regressed:
                log.info("The reverse model's dev score decreased, so its initial weights are kept.")
                del models["reverse"]

        directories = {
            direction_name: ModelDirectory(context.folder / directory_name)
            for direction_name, directory_name in zip(models, ("model", "reverse-model"), strict=False)
        }

        def save_outputs() -> None:
            for direction_name, model in models.items():
                with whole(directories[direction_name].path) as temporary_path:
                    model.save(temporary_path)
            write_jsonl(context.folder / DROPPED_FILE, iterate_dropped_rows({"too long": overlong_pairs}))

        processes.on_main(save_outputs)
        resolved_options = self.get_resolved_options(trainer)
        return Outcome(record, resolved_options, directories.get("forward"), directories.get("reverse"))

    def delete_training_state(self, context: Context) -> None:
        from hf_lowres.training.checkpoint_store import CheckpointStore

        CheckpointStore(context.folder).delete_training_state()
