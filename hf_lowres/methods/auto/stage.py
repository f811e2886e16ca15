"""`use: auto`: greedy search over the steps of a plan, each starting from the best model so far."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

from hf_lowres import processes
from hf_lowres.decoding.backend_loading import load_inference_spec
from hf_lowres.errors import DeviceMemoryError, MachineError, UserError, summarize_error
from hf_lowres.files import catch_space_errors, delete_directory, write_text
from hf_lowres.methods.auto.planning import SearchPlan, Step, create_search_plan
from hf_lowres.methods.kinds import KINDS
from hf_lowres.methods.training_stage import TrainingStage, merge_substage_records
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.stage import Context, Outcome, Stage, State
from hf_lowres.pipeline.stage_record import delete_stage_outputs, get_dev_scores, run_substage
from hf_lowres.progress import log

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

# Maximum fraction of the time budget for the first step, if a step with an expected gain follows.
_FIRST_STEP_TIME_FRACTION = 0.4
# A step starts only if the remaining time covers this fraction of its expected duration.
_MIN_COST_FRACTION = 0.3
_SKIP_REASON_FILE = "not-tried.txt"


def _can_skip_step(error: Exception) -> bool:
    """Return whether the run can continue without the optional step that raised `error`."""
    # A full disk stops the run, because the step can resume afterwards. So does an error that may have occurred on
    # only one of several processes.
    if isinstance(error, MachineError):
        return isinstance(error, DeviceMemoryError) and processes.get_world_size() == 1
    return isinstance(error, UserError) or processes.get_world_size() == 1


@dataclass
class _SearchState:
    """The best pipeline state so far, the stages that produced it, and the records of all attempts."""

    best_state: State
    best_score: float | None = None
    kept_stages: dict[str, Stage] = field(default_factory=dict)
    stage_records: list[dict[str, Any]] = field(default_factory=list)
    step_records: list[dict[str, Any]] = field(default_factory=list)

    def list_kept_steps(self) -> list[str]:
        return [record["name"] for record in self.step_records if record["result"] == "kept"]

    def run_step(self, step: Step, context: Context) -> None:
        """Run the stages of `step`, and keep their result if it improves the dev score."""
        state = self.best_state
        stages = dict(self.kept_stages)
        records = []
        time_weights = [stage.time_weight for stage in step.stages.values()]
        for index, (name, stage) in enumerate(step.stages.items()):
            time_fraction = time_weights[index] / sum(time_weights[index:])
            outcome = run_substage(stage, name, state, replace(context, earlier_stages=stages), time_fraction)
            state = outcome.apply_to(state, name)
            stages = stages | stage.resolve_stages(name, outcome.resolved_options)
            records.append(outcome.record)

        initial_score = get_dev_scores(records[-1])[0]
        selection = records[-1]["chosen"]
        is_kept = self.best_score is None or (selection["kind"] != "start" and selection["score"] > self.best_score)
        self.record_step(step, "kept" if is_kept else "dropped", self.best_score or initial_score, selection["score"])
        self.step_records[-1]["seconds"] = round(sum(record["seconds"] for record in records), 1)
        self.stage_records += [record | {"kept": is_kept} for record in records]
        if is_kept:
            self.best_state = state
            self.best_score = selection["score"]
            self.kept_stages = stages
            context.publish_model(state.model)
        else:
            for name in step.stages:
                processes.on_main(partial(delete_stage_outputs, context.folder / name))

    def record_step(
        self, step: Step, result: str, score_before: float | None = None, score_after: float | None = None
    ) -> None:
        self.step_records.append(
            {"name": step.name, "reason": step.reason, "result": result, "before": score_before, "after": score_after}
        )
        score_text = "" if score_after is None else f", at a dev score of {score_after:.1f}"
        log.info("Step %s: %s%s.", step.name, result, score_text)


class AutoStage(TrainingStage):
    """Tries the methods that apply to the run's data, and keeps those that improve the dev score."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(
        may_use_reverse_model=True, uses_monolingual_vocabulary=True
    )

    @property
    def training_count(self) -> int:
        """Number of training runs in a typical plan. The actual number depends on the dev scores."""
        return 3

    def needs(self) -> list[str]:
        return ["train"]

    def get_optional_inputs(self) -> list[str]:
        return ["general", "mono_src", "mono_tgt", "dictionary"]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if context.earlier_stages or not context.is_last:
            raise UserError(f"stages.{name} plans the entire run, so it must be the only stage. Remove the others.")
        if self.training:
            raise UserError(f"Set the options in stages.{name}.training as training.NAME: they apply to all steps.")
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return str(create_search_plan(model.spec, context))

    def resolve_stages(self, name: str, resolved_options: dict[str, Any]) -> dict[str, Stage]:
        return {key: KINDS[options["use"]].model_validate(options) for key, options in resolved_options.items()}

    def run(self, state: State, context: Context) -> Outcome:
        plan = create_search_plan(load_inference_spec(state.model), context)
        log.info("The plan is to %s", plan)
        search = _SearchState(state)
        time_fraction = _FIRST_STEP_TIME_FRACTION if any(step.gain for step in plan.optional_steps) else 1
        search.run_step(plan.first_step, context.limit_time(time_fraction))
        log.info("Training throughput: %s tokens per second.", f"{search.stage_records[-1]['tokens_per_second']:,.0f}")
        for index, step in enumerate(plan.optional_steps):
            remaining_steps = plan.optional_steps[index + 1 :]
            self._run_optional_step(step.use_filtered_data(search.kept_stages), remaining_steps, search, context)
        return self._create_outcome(plan, search)

    def _run_optional_step(
        self, step: Step, remaining_steps: list[Step], search: _SearchState, context: Context
    ) -> None:
        if step.after and step.after not in search.list_kept_steps():
            search.record_step(step, f"not tried, as {step.after} was not kept")
            return

        # The decision to skip is persisted: if a resumed run decided differently, a later step's checkpoints would
        # belong to another model.
        skip_file = context.folder / next(iter(step.stages)) / _SKIP_REASON_FILE
        min_seconds = _MIN_COST_FRACTION * step.cost * search.step_records[0]["seconds"]
        get_remaining_seconds = context.get_remaining_seconds
        remaining_seconds = processes.on_main(get_remaining_seconds) if get_remaining_seconds else math.inf
        if processes.on_main(lambda: not skip_file.parent.exists() and remaining_seconds < min_seconds):
            processes.on_main(lambda: write_text(skip_file, "not tried, for lack of time"))
        if processes.on_main(skip_file.exists):
            search.record_step(step, skip_file.read_text(encoding="utf-8"))
            return

        reserved_cost = sum(later_step.cost for later_step in remaining_steps if later_step.has_reserved_time)
        try:
            with catch_space_errors():
                search.run_step(step, context.limit_time(step.cost / (step.cost + reserved_cost)))
            return
        except Exception as error:
            if not _can_skip_step(error):
                raise
            reason = error if isinstance(error, UserError) else f"{type(error).__name__}: {summarize_error(error)}"
            result = f"given up ({reason})"
        for name in step.stages:
            processes.on_main(partial(delete_directory, context.folder / name))
        processes.on_main(lambda: write_text(skip_file, result))
        search.record_step(step, result)

    def _create_outcome(self, plan: SearchPlan, search: _SearchState) -> Outcome:
        output_records = [
            record for record in search.stage_records if record["kept"] and record.get("direction") == "forward"
        ]
        summary = f"The best plan was {', then '.join(search.list_kept_steps())}."
        record = merge_substage_records(search.stage_records, output_records, summary)
        record |= {"direction": "forward", "steps": search.step_records, "passed_over": plan.exclusion_notes}
        resolved_options = {name: stage.model_dump(mode="json") for name, stage in search.kept_stages.items()}
        return Outcome(record, resolved_options, search.best_state.model)
