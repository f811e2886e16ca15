"""`use: curriculum`: curriculum learning, preceded if necessary by a baseline run that yields the reference score."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hf_lowres.methods.finetuning import FineTuningStage
from hf_lowres.methods.training_stage import TrainingStage, merge_substage_records, merge_training_options
from hf_lowres.pipeline.stage import Context, Outcome, State
from hf_lowres.pipeline.stage_record import run_substage

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel
    from hf_lowres.training.arguments import TranslationArguments

_BASELINE_TIME_FRACTION = 0.45


def _create_training_stage(training: dict[str, Any]) -> FineTuningStage:
    return FineTuningStage.model_validate({"use": "train", "training": training})


class CurriculumStage(TrainingStage):
    """Trains with a curriculum.

    With `competence=score` and no `reference_score`, a baseline is first trained from the same initial model. The
    output is then the model with the higher dev score.
    """

    def needs(self) -> list[str]:
        return ["train"]

    def has_reference_score(self, args: "TranslationArguments") -> bool:
        return True

    def _needs_baseline_run(self, context: Context) -> bool:
        args = self.create_arguments(context)
        return bool(args.curriculum) and args.competence_schedule == "score" and args.reference_score is None

    def describe(self, context: Context, model: "LoadedModel") -> str:
        args = self.create_arguments(context)
        description = f"train on easy pairs first, by {args.curriculum}, with competence={args.competence_schedule}"
        if self._needs_baseline_run(context):
            return f"train a baseline for the reference score; then, from the same initial model, {description}"
        return description

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.training.arguments import CURRICULUM_OPTIONS

        if not self._needs_baseline_run(context):
            return _create_training_stage(self.training).run(state, context)

        options = merge_training_options(context.training, self.training)
        substage_context = replace(context, training={})
        baseline_stage = _create_training_stage(
            {name: value for name, value in options.items() if name not in ("curriculum", *CURRICULUM_OPTIONS)}
        )
        baseline = run_substage(baseline_stage, "plain", state, substage_context, _BASELINE_TIME_FRACTION)
        reference_score = baseline.record["chosen"]["score"]
        schedule_options = baseline.resolved_options["training"]

        curriculum_stage = _create_training_stage(
            merge_training_options(options, schedule_options) | {"reference_score": reference_score}
        )
        curriculum = run_substage(curriculum_stage, "curriculum", state, substage_context, 1)

        best = max(baseline, curriculum, key=lambda outcome: outcome.record["chosen"]["score"])
        summary = (
            f"The curriculum reached {curriculum.record['chosen']['score']:.1f} on dev, and the baseline "
            f"{reference_score:.1f}. The better model is kept."
        )
        record = merge_substage_records([baseline.record, curriculum.record], [best.record], summary)
        record["direction"] = "forward"
        return Outcome(record, {"training": merge_training_options(self.training, schedule_options)}, best.model)
