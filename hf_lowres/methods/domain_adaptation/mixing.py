"""`use: mix` trains on in-domain and general pairs together, and `use: discriminate` adds a domain discriminator."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field

from hf_lowres.corpus.table import Corpus
from hf_lowres.errors import UserError
from hf_lowres.methods.domain_adaptation.selection import SelectionStage
from hf_lowres.methods.training_stage import TrainingStage
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.stage import Context, Outcome, State

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel
    from hf_lowres.training.arguments import TranslationArguments


class _MixedTrainingStage(TrainingStage):
    capabilities: ClassVar[StageCapabilities] = StageCapabilities(holds_out_general_test=True)

    share: float = Field(0.5, gt=0, lt=1, description="Sampling ratio of the pairs of `train`.")

    def _validate_share(self, name: str, has_both_corpora: bool) -> None:
        if self.share != 0.5 and not has_both_corpora:
            raise UserError(f"stages.{name}.share would have no effect without both `train` and `general`. Remove it.")

    def _run_trainer(
        self, trainer_class: type, state: State, context: Context, general_pairs: Corpus | None, **options: Any
    ) -> Outcome:
        primary_pairs = context.splits.training["train"]
        if not primary_pairs and general_pairs is not None:
            primary_pairs = general_pairs
            general_pairs = None
        trainer = trainer_class(
            state.model,
            self.create_arguments(context),
            primary_pairs,
            context.dev or None,
            general=general_pairs or None,
            share=self.share,
            seconds_left=context.get_remaining_seconds,
            **options,
        )
        overlong_corpora = [primary_pairs.take(trainer.overlong_indices)]
        if overlong_general_pairs := trainer.get_overlong_general_pairs():
            overlong_corpora.append(overlong_general_pairs)
        return self.train_and_save(trainer, context, Corpus.concatenate(overlong_corpora))


class MixingStage(_MixedTrainingStage):
    """Runs mixed fine-tuning with `MixedTrainer`."""

    general: str = Field("general", description="Source of the general pairs: `general`, or an earlier `select` stage.")
    schedule: Literal["fixed", "shrinking", "growing"] = Field(
        "fixed", description="How the fraction of the selected pairs that is used changes across epochs."
    )
    narrowest: float = Field(0.25, gt=0, lt=1, description="Minimum fraction of the selected pairs in the schedule.")

    def needs(self) -> list[str]:
        return ["train", "general"] if self.general == "general" else ["train"]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        selection_stages = [key for key, stage in context.earlier_stages.items() if isinstance(stage, SelectionStage)]
        valid_keys = ["general", *selection_stages]
        if self.general not in valid_keys:
            raise UserError(f"stages.{name}.general: '{self.general}' is none of {', '.join(valid_keys)}.")
        if self.schedule != "fixed" and self.general == "general":
            raise UserError(
                f"stages.{name}.schedule={self.schedule} needs pairs that a `select` stage has ranked: "
                "see the recipe data-selection."
            )
        if self.schedule == "fixed" and self.narrowest != 0.25:
            raise UserError(f"stages.{name}.narrowest would have no effect with schedule=fixed. Remove it.")
        self._validate_share(name, bool(context.splits.training["train"]))
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        data = f"the pairs of {self.general}"
        if in_domain_pairs := context.splits.training["train"]:
            data = f"{len(in_domain_pairs):,} pairs of train, at a sampling ratio of {self.share:.0%}, and {data}"
        return f"train on {data}" if self.schedule == "fixed" else f"train on {data}, {self.schedule}"

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.methods.domain_adaptation.mixed_trainer import MixedTrainer

        splits = context.splits
        if self.general == "general":
            general_pairs = splits.training["general"]
        else:
            general_pairs = Corpus.load(state.data[self.general].file)
        if not splits.training["train"]:
            # Without `train`, dev and test were sampled from the selected pairs after the stage saved them.
            general_pairs, _ = splits.without_leaks(general_pairs)
        return self._run_trainer(
            MixedTrainer, state, context, general_pairs, schedule=self.schedule, narrowest=self.narrowest
        )


class DiscriminatorStage(_MixedTrainingStage):
    """Trains the model jointly with a domain discriminator, with `DomainDiscriminatorTrainer`."""

    def needs(self) -> list[str]:
        return ["train"]

    def get_optional_inputs(self) -> list[str]:
        return ["general"]

    def create_arguments(self, context: Context) -> "TranslationArguments":
        args = super().create_arguments(context)
        args.discriminator = args.discriminator or 1.0
        return args

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        self._validate_share(name, "general" in context.splits.training)
        if (context.training | self.training).get("discriminator") in (0, "0"):
            raise UserError(
                f"stages.{name} always trains a discriminator, got training.discriminator=0. "
                "To train without one, use finetune or mixed-finetune."
            )
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        article = "an adversarial" if self.create_arguments(context).adversarial else "a"
        return f"train with {article} domain discriminator for {', '.join(context.splits.list_domains())}"

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.methods.domain_adaptation.domain_discriminator_trainer import DomainDiscriminatorTrainer

        return self._run_trainer(DomainDiscriminatorTrainer, state, context, context.splits.training.get("general"))
