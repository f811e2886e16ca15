"""`use: iterate`: iterative back-translation (Hoang et al., 2018)."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from hf_lowres.corpus.spec import validate_options
from hf_lowres.errors import UserError
from hf_lowres.methods.backtranslation.offline import BacktranslationStage
from hf_lowres.methods.finetuning import FineTuningStage
from hf_lowres.methods.training_stage import TimeWeightedStage, merge_substage_records, merge_training_options
from hf_lowres.pipeline.recipe import MONOLINGUAL
from hf_lowres.pipeline.stage import Context, DirectionName, Outcome, Stage, State
from hf_lowres.pipeline.stage_record import run_substage
from hf_lowres.pipeline.training_record import TrainingRecord
from hf_lowres.progress import log

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_RESERVED_OPTIONS = ("use", "direction", "data", "only_if_new")


def _merge_stage_options(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    options = defaults | overrides
    if isinstance(defaults.get("training"), dict) and isinstance(overrides.get("training"), dict):
        options["training"] = merge_training_options(defaults["training"], overrides["training"])
    return options


class IterativeBacktranslationStage(TimeWeightedStage):
    """Alternates back-translation and training in both directions.

    Each round trains the reverse model and then the forward model, each on the other's latest translations. A single
    bidirectional model translates the monolingual data of both languages, and is then trained on both results.
    """

    rounds: int = Field(
        3, ge=1, le=20, description="Maximum number of rounds. A round that does not improve the dev score is the last."
    )
    synthesis: dict[str, Any] = Field(default_factory=dict, description="Options of each `backtranslate` substage.")
    mixed: dict[str, Any] = Field(default_factory=dict, description="Options of each `train` substage.")
    parts: dict[str, dict[str, Any]] = Field(default_factory=dict, description="Option overrides by substage name.")

    @property
    def trained_directions(self) -> tuple[DirectionName, ...]:
        return "forward", "reverse"

    def needs(self) -> list[str]:
        return ["train", *MONOLINGUAL]

    def _create_round(self, round_number: int, is_shared_model: bool, error_prefix: str = "") -> dict[str, Stage]:
        """Create the substages of one round by name, in execution order."""
        substages = {}

        def add_substage(stage_class: type[Stage], name: str, option_name: str, **fixed_options: Any) -> None:
            options = _merge_stage_options(getattr(self, option_name), self.parts.get(name, {}))
            if reserved := [option for option in options if option in _RESERVED_OPTIONS]:
                raise UserError(f"{error_prefix}{option_name}.{reserved[0]} is set by the stage itself. Remove it.")
            substages[name] = validate_options(stage_class, options | fixed_options, f"{error_prefix}{option_name}.")

        directions = ["both"] if is_shared_model else ["reverse", "forward"]
        for direction in directions:
            data = ["train"]
            for direction_name in self.trained_directions:
                if direction in (direction_name, "both"):
                    name = f"{round_number}-{direction_name}-pairs"
                    add_substage(BacktranslationStage, name, "synthesis", use="backtranslate", direction=direction_name)
                    data.append(name)
            name = f"{round_number}-{direction}"
            add_substage(FineTuningStage, name, "mixed", use="train", direction=direction, data=data)
        return substages

    def _create_all_rounds(self, is_shared_model: bool, error_prefix: str = "") -> dict[str, Stage]:
        substages: dict[str, Stage] = {}
        for round_number in range(1, self.rounds + 1):
            substages |= self._create_round(round_number, is_shared_model, error_prefix)
        return substages

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        from hf_lowres.training.recipe_options import parse_training_options

        earlier_stages = dict(context.earlier_stages)
        creates_reverse_model = any(stage.trained_directions == ("reverse",) for stage in earlier_stages.values())
        substages = self._create_all_rounds(not (context.reverse or creates_reverse_model), f"stages.{name}.")
        for key in self.parts:
            if key not in substages:
                raise UserError(f"stages.{name}.parts: there is no part '{key}', only {', '.join(substages)}.")
        for key, substage in substages.items():
            option_name = "mixed" if substage.trained_directions else "synthesis"
            substage.checked(f"{name}.{option_name}", replace(context, earlier_stages=earlier_stages), model)
            earlier_stages[key] = substage

        def parse_options(options: dict[str, Any]) -> dict[str, Any]:
            if "training" not in options:
                return options
            return options | {"training": parse_training_options(options["training"], name)}

        overrides = {key: parse_options(options) for key, options in self.parts.items()}
        return self.model_copy(update={"mixed": parse_options(self.mixed), "parts": overrides})

    def get_identity_options(self) -> dict[str, Any]:
        substages = self._create_all_rounds(is_shared_model=False) | self._create_all_rounds(is_shared_model=True)
        substage_options = {name: substage.get_identity_options() for name, substage in substages.items()}
        return {"use": self.use, "time": self.time} | substage_options

    def describe(self, context: Context, model: "LoadedModel") -> str:
        substages = self._create_round(1, context.reverse is None)
        descriptions = "; ".join(substage.describe(context, model) for substage in substages.values())
        return f"up to {self.rounds} rounds of: {descriptions}"

    def run(self, state: State, context: Context) -> Outcome:
        initial_reverse_model = state.reverse
        records = []
        overrides = {}
        for round_number in range(1, self.rounds + 1):
            substages = self._create_round(round_number, state.reverse is None)
            round_weight = sum(substage.time_weight for substage in substages.values())
            remaining_weight = (self.rounds - round_number + 1) * round_weight
            for name, substage in substages.items():
                outcome = run_substage(substage, name, state, context, substage.time_weight / remaining_weight)
                state = outcome.apply_to(state, name)
                remaining_weight -= substage.time_weight
                records.append(outcome.record)
                overrides[name] = self.parts.get(name, {}) | outcome.resolved_options
            if TrainingRecord.from_dict(records[-1]).selected_initial_weights:
                log.info("Round %d did not improve the dev score, and is the last.", round_number)
                break

        forward_records = [record for record in records if record["updates"] and record["direction"] != "reverse"]
        summary = f"{round_number} {'rounds' if round_number > 1 else 'round'} of back-translation."
        record = {"direction": "both", "rounds": round_number}
        record |= merge_substage_records(records, forward_records, summary)
        reverse_model = state.reverse if state.reverse != initial_reverse_model else None
        return Outcome(record, {"rounds": round_number, "parts": overrides}, state.model, reverse_model)
