"""`use: multilingual`: train one model on all directions of the data, with or without language adapters."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from hf_lowres.corpus.table import Corpus
from hf_lowres.decoding.backend_loading import load_inference_spec
from hf_lowres.errors import UserError
from hf_lowres.methods.multilingual.config import MultilingualConfig
from hf_lowres.methods.multilingual.directions import DirectionPlan
from hf_lowres.methods.training_stage import SubstageOptions, TrainingStage, ensure_list
from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.stage import Context, Outcome, State
from hf_lowres.pipeline.stage_record import run_or_load_stage
from hf_lowres.text.languages import Direction

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

# Fraction of the stage's time for the substage that trains on real pairs only.
_SUPERVISED_TIME_FRACTION = 0.2


class MultilingualStage(TrainingStage, MultilingualConfig):
    """Trains with `MultilingualTrainer`, optionally after a supervised substage without online back-translation."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(accepts_any_language_pair=True, is_multilingual=True)

    data: Annotated[list[Literal["train", "general"]], BeforeValidator(ensure_list)] = Field(["train"], min_length=1)
    reverse: bool = Field(True, description="Also train each item's reverse direction, unless the item disables it.")
    real: SubstageOptions | None = Field(
        None, description="Train on the real pairs alone before online back-translation starts."
    )

    @property
    def has_adapters(self) -> bool:
        return bool(self.adapters)

    def needs(self) -> list[str]:
        return list(self.data)

    def get_initial_direction(self, context: Context) -> Direction | None:
        directions = list(self._count_pairs(context))
        return directions[0] if len(directions) == 1 else None

    def _collect_corpora(self, context: Context) -> list[Corpus]:
        corpora = []
        for split in context.splits.all_directions:
            for corpus in filter(None, map(split.training.get, self.data)):
                corpora.append(corpus)
                if self.reverse and split.is_bidirectional:
                    corpora.append(corpus.orient_pairs(corpus.direction.reversed))
        return corpora

    def _count_pairs(self, context: Context) -> Counter[Direction]:
        pair_counts: Counter[Direction] = Counter()
        for corpus in self._collect_corpora(context):
            pair_counts[corpus.direction] += len(corpus)
        return pair_counts

    def _create_plan(self, context: Context, spec: TokenizationSpec) -> DirectionPlan:
        return DirectionPlan.from_pair_counts(self._count_pairs(context), spec, self, context.direction)

    def get_directions(self, context: Context, model: "LoadedModel") -> list[Direction]:
        return self._create_plan(context, model.spec).directions

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        from hf_lowres.methods.multilingual.multilingual_trainer import validate_adapter_options

        stage = super().checked(name, context, model)
        try:
            self.validate_options()
            validate_adapter_options(self, stage.create_arguments(context), model)
            plan = self._create_plan(context, model.spec)
        except UserError as error:
            raise UserError(f"stages.{name}: {error}") from error
        if self.real and self.real.training:
            substage_context = replace(context, training=context.training | stage.training)
            substage = TrainingStage.checked(self._create_supervised_stage(), f"{name}.real", substage_context, model)
            stage = stage.model_copy(update={"real": SubstageOptions(training=substage.training)})
        for split in context.splits.all_directions:
            direction = split.dev.direction
            is_retained = not self.adapters and model.spec.is_bidirectional and model.spec.can_translate(direction)
            if context.is_last and split.tests and direction not in plan.directions and not is_retained:
                directions = ", ".join(map(str, plan.directions))
                raise UserError(
                    f"`test` has {direction}, but stages.{name} gives a model for {directions}. Add its data."
                )
        return stage

    def _create_supervised_stage(self) -> Self:
        assert self.real
        return self.model_copy(update={"real": None, "online": "none", "anchor": 0.0, "training": self.real.training})

    def get_identity_options(self) -> dict[str, Any]:
        supervised_options = self.real and self._create_supervised_stage().get_identity_options()["training"]
        return super().get_identity_options() | {"real": supervised_options}

    def describe(self, context: Context, model: "LoadedModel") -> str:
        pair_counts = self._count_pairs(context)
        plan = self._create_plan(context, model.spec)
        real_directions = [direction for direction in pair_counts if direction in plan.trained_directions]
        synthetic_directions = {direction for route in plan.pivot_routes for direction in route.trained_directions}
        pair_count = sum(pair_counts[direction] for direction in real_directions)
        components = f"the adapters {', '.join(plan.trained_adapters)}" if self.adapters else "one model"
        if self.adapters and self.train_base:
            components += ", and the base,"
        zero_shot = plan.zero_shot_directions
        groups = {
            f"train {components} on {pair_count:,} pairs": real_directions,
            "on synthetic pairs": [direction for direction in zero_shot if direction in synthetic_directions],
            "with no pairs": [direction for direction in zero_shot if direction not in synthetic_directions],
            "unchanged": [direction for direction in plan.directions if direction not in plan.trained_directions],
        }
        return "; ".join(f"{label}: {', '.join(map(str, group))}" for label, group in groups.items() if group)

    def run(self, state: State, context: Context) -> Outcome:
        plan = self._create_plan(context, load_inference_spec(state.model))
        default_direction = plan.directions[0]
        if not (self.real and plan.pivot_routes and set(plan.trained_directions) & set(self._count_pairs(context))):
            return self._run_trainer(state, context, default_direction)

        substage = _SupervisedMultilingualStage(**dict(self._create_supervised_stage()))
        substage_context = replace(context, folder=context.folder / "real", training=context.training | self.training)
        substage_context = substage_context.limit_time(_SUPERVISED_TIME_FRACTION)
        supervised = run_or_load_stage(substage, "real", state, substage_context, "Real pairs first")

        # The adapters that the substage added are no longer new, so `only` must list them.
        trained_adapters = plan.trained_adapters if self.adapters and not self.train_base else None
        online_stage = self.model_copy(update={"only": trained_adapters})
        outcome = online_stage._run_trainer(supervised.apply_to(state, "real"), context, default_direction)
        return replace(
            outcome,
            record=outcome.record | {"first": supervised.record},
            resolved_options=outcome.resolved_options | {"real": supervised.resolved_options},
        )

    def _run_trainer(self, state: State, context: Context, default_direction: Direction, **options: Any) -> Outcome:
        from hf_lowres.methods.multilingual.multilingual_trainer import MultilingualTrainer

        corpora = self._collect_corpora(context)
        languages = {language for corpus in corpora for language in corpus.direction}
        dev_samples = (context.sample_dev(split.dev) for split in context.splits.all_directions)
        dev_sets = [corpus for corpus in dev_samples if corpus and languages.issuperset(corpus.direction)]
        options |= self.model_dump(include=set(MultilingualConfig.model_fields)) | default_direction._asdict()
        trainer = MultilingualTrainer(
            state.model,
            self.create_arguments(context),
            corpora,
            dev_sets or None,
            reverse=False,
            seconds_left=context.get_remaining_seconds,
            **options,
        )
        overlong_pairs = Corpus.concatenate([Corpus.create_empty(default_direction), *trainer.get_overlong_pairs()])
        outcome = self.train_and_save(trainer, context, overlong_pairs)
        if not dev_sets:
            return outcome
        return replace(outcome, record=outcome.record | {"directions": trainer.compute_direction_metrics()})


class _SupervisedMultilingualStage(MultilingualStage):
    """Trains on real pairs only. Checkpoint selection ignores the zero-shot directions, which it does not train."""

    def run(self, state: State, context: Context) -> Outcome:
        default_direction = self._create_plan(context, load_inference_spec(state.model)).directions[0]
        return self._run_trainer(state, context, default_direction, scores_zero_shot=False)
