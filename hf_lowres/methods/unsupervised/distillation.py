"""`use: bi-view` and `use: single-encoder`: train on synthetic pairs generated from monolingual data."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field

from hf_lowres.decoding.config import MAX_BEAM
from hf_lowres.errors import UserError
from hf_lowres.methods.backtranslation.shards import ShardLimit
from hf_lowres.methods.backtranslation.synthetic_data import generate_synthetic_pairs, split_held_out_pairs
from hf_lowres.methods.pretraining.monolingual_stage import MonolingualTrainingStage
from hf_lowres.models.tokenization.translation_tokenizer import DEFAULT_NUM_BEAMS
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.stage import Context, Outcome, State

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_GENERATION_TIME_FRACTION = 0.4


class _SyntheticTrainingStage(MonolingualTrainingStage):
    """Generates synthetic pairs and trains on them. Without real dev pairs, held-out synthetic pairs replace them."""

    # `back`: the other direction's model generates the sources. `forward`: the trained model generates the targets.
    kind: ClassVar[Literal["back", "forward"]]
    # Replaces "dev" in the metric label when the dev pairs are synthetic.
    synthetic_dev_label: ClassVar[str]

    beam: int = Field(DEFAULT_NUM_BEAMS, ge=1, le=MAX_BEAM, description="Beam size for generating the synthetic pairs.")
    shards: ShardLimit = None

    def load_student(self, state: State) -> Any:
        return state.get_model(self.direction_name)

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.training.translation_trainer import TranslationTrainer

        synthesis = generate_synthetic_pairs(
            self, state, context, _GENERATION_TIME_FRACTION, direction=self.direction_name, kind=self.kind
        )
        pairs, held_out_pairs = split_held_out_pairs(synthesis, real_side=1 if self.kind == "back" else 0)
        real_dev = context.dev.orient_pairs(context.get_direction(self.direction_name))
        trainer = TranslationTrainer(
            self.load_student(state),
            self.create_arguments(context),
            pairs,
            real_dev or context.sample_dev(held_out_pairs) or None,
            seconds_left=context.get_remaining_seconds,
        )
        outcome = self.train_and_save(trainer, context, pairs.take(trainer.overlong_indices))
        metric_label = trainer.dev_metric_label
        if not real_dev:
            metric_label = metric_label.replace("dev", self.synthetic_dev_label)
        record = outcome.record | {"summary": synthesis.record["summary"], "dev_title": metric_label}
        return replace(outcome, record=record, resolved_options=outcome.resolved_options | synthesis.resolved_options)


class BiViewStage(_SyntheticTrainingStage):
    """Trains one view on the other view's back-translations (Duan et al., 2020)."""

    kind: ClassVar[Literal["back", "forward"]] = "back"
    synthetic_dev_label: ClassVar[str] = "round-trip"

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if not self.view:
            raise UserError(f"stages.{name} needs a `view`: forward or reverse.")
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"train {context.get_direction(self.direction_name)} on the other model's back-translations"


class SingleEncoderStage(_SyntheticTrainingStage):
    """Distills a dual-encoder model into its single-encoder copy at the sequence level (Kim and Rush, 2016)."""

    kind: ClassVar[Literal["back", "forward"]] = "forward"
    synthetic_dev_label: ClassVar[str] = "teacher-referenced"
    capabilities: ClassVar[StageCapabilities] = StageCapabilities(
        requires_parallel_data=False, is_inference_only=True, may_degrade_model=True, uses_monolingual_vocabulary=True
    )

    def needs(self) -> list[str]:
        return ["mono_tgt" if self.direction_name == "reverse" else "mono_src"]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if not any(getattr(stage, "kind", None) in ("encoders", "fused") for stage in context.earlier_stages.values()):
            if not model.spec.manifest.has_two_encoders:
                raise UserError(
                    f"stages.{name} needs a model with two encoders. Set `model` to the output of `dual-encoder`."
                )
            model.spec.require_direction(context.direction, "The model")
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return "translate the monolingual data, remove the second encoder, and train on the translations"

    def load_student(self, state: State) -> Any:
        from hf_lowres.models.pretrained_model import LoadedModel

        model = LoadedModel.load(state.get_model(self.direction_name))
        model.set_second_encoder(None)
        model.set_reader(None)
        return model
