"""`use: language-model`, `use: deep-fusion` and `use: shallow-fusion`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.monolingual import split_held_out
from hf_lowres.corpus.table import Corpus, TextColumn
from hf_lowres.decoding.backend_loading import load_inference_model
from hf_lowres.decoding.strategies.word_lists import preprocess_sources
from hf_lowres.decoding.translator import Translator
from hf_lowres.errors import UserError
from hf_lowres.methods.model_saving import save_model
from hf_lowres.methods.training_stage import TrainingStage, merge_training_options
from hf_lowres.metrics.scores import compute_score
from hf_lowres.models.manifest import LANGUAGE_MODEL_FILE
from hf_lowres.models.tokenization.translation_tokenizer import DEFAULT_NUM_BEAMS, TranslationTokenizer
from hf_lowres.pipeline.stage import Context, DirectionName, Outcome, Stage, State
from hf_lowres.progress import log
from hf_lowres.text.alphabet import sample_by_stride

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel
    from hf_lowres.training.arguments import TranslationArguments

_MAX_TUNING_PAIRS = 500
_MAX_TOKEN_COUNT_SENTENCES = 100_000
# Training options that apply only when the translation model is trained.
_TRANSLATION_MODEL_OPTIONS = (
    "dropout",
    "lora",
    "freeze",
    "label_smoothing_factor",
    "l2_to_start",
    "documents",
    "curriculum",
)


def _require_language_model(name: str, context: Context) -> None:
    training_stages = [
        stage
        for stage in context.earlier_stages.values()
        if stage.trained_directions or isinstance(stage, LanguageModelStage)
    ]
    if not training_stages or not isinstance(training_stages[-1], LanguageModelStage):
        raise UserError(f"stages.{name} needs a `language-model` stage before it, and after all training.")


class _AuxiliaryModelStage(TrainingStage):
    """Trains the language model component while the translation model is frozen."""

    default_training_options: ClassVar[dict[str, Any]]

    @property
    def trained_directions(self) -> tuple[DirectionName, ...]:
        return ()

    def create_arguments(self, context: Context) -> "TranslationArguments":
        """Create the training arguments. Only `max_steps` and hardware options are inherited from the recipe."""
        from hf_lowres.training.recipe_options import get_identity_options

        excluded_names = get_identity_options(context.training).keys() - {"max_steps"}
        inherited_options = {name: value for name, value in context.training.items() if name not in excluded_names}
        options = merge_training_options(self.default_training_options, inherited_options)
        return super().create_arguments(replace(context, training=options, earlier_stages={}))

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        from hf_lowres.training.recipe_options import get_identity_options

        unused_options = [key for key in self.training if key in _TRANSLATION_MODEL_OPTIONS or key.startswith("word_")]
        if not any(stage.trained_directions for stage in context.earlier_stages.values()):
            unused_options += [key for key in get_identity_options(context.training) if key != "max_steps"]
        if unused_options:
            raise UserError(f"training.{unused_options[0]} would have no effect on stages.{name}. Remove it.")
        model.require_no_language_adapters(any(stage.has_adapters for stage in context.earlier_stages.values()))
        if not context.will_translate(context.direction, model):
            raise UserError(
                f"stages.{name} needs a model that translates {context.direction}. Train one in an earlier stage."
            )
        return super().checked(name, context, model)

    def _train_and_attach(self, trainer: Any, state: State, context: Context, deep_fusion: bool = False) -> Outcome:
        """Train, and save the input translation model with the trainer's language model as a component."""
        from hf_lowres.models.pretrained_model import LoadedModel

        trainer.train(resume_from_checkpoint=True)
        model = LoadedModel.load(state.model)
        record = self.create_record(trainer)
        if context.direction not in model.spec.manifest.directions:
            model.set_default_direction(trainer.translation_tokenizer)
        manifest = model.spec.manifest.with_component(LANGUAGE_MODEL_FILE, trainer.language_model.to_bytes())
        model.spec.manifest = replace(manifest, lm_weight=0.0, rare_bonus=0.0, deep_fusion=deep_fusion)
        return Outcome(record, self.get_resolved_options(trainer), save_model(model, context.folder / "model"))


class LanguageModelStage(_AuxiliaryModelStage):
    """Trains a language model on `mono_tgt`, which may be in-domain text, with the translation model's vocabulary."""

    default_training_options: ClassVar[dict[str, Any]] = {"learning_rate": 3e-3, "num_train_epochs": 8}

    with_pairs: bool = Field(
        True, description="Also train on the targets of `train`. Disable this for an in-domain language model."
    )

    @property
    def requires_transformers_backend(self) -> bool:
        return True

    def needs(self) -> list[str]:
        return ["mono_tgt"]

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"train a language model on {len(context.splits.monolingual[context.direction.tgt]):,} sentences"

    def run(self, state: State, context: Context) -> Outcome:
        import torch

        from hf_lowres.methods.lm_fusion.auxiliary_model_trainer import (
            LanguageModelTrainer,
            create_target_corpus,
            find_domain_tokens,
        )

        direction = context.direction
        sentences, held_out_sentences = split_held_out(context.splits.monolingual[direction.tgt].sides[0])
        targets = context.splits.training["train"].sides[1]
        training_sentences = TextColumn.concatenate([sentences, targets]) if self.with_pairs else sentences
        trainer = LanguageModelTrainer(
            state.model,
            self.create_arguments(context),
            create_target_corpus(training_sentences, direction),
            create_target_corpus(held_out_sentences, direction) or None,
            seconds_left=context.get_remaining_seconds,
        )
        if targets:
            tokenizer = trainer.translation_tokenizer
            monolingual_ids, parallel_ids = (
                np.concatenate(tokenizer.encode_targets(sample_by_stride(text, _MAX_TOKEN_COUNT_SENTENCES)))
                for text in (sentences, targets)
            )
            is_rare = trainer.language_model.is_rare
            is_rare.copy_(torch.from_numpy(find_domain_tokens(monolingual_ids, parallel_ids, len(is_rare))))
        return self._train_and_attach(trainer, state, context)


class DeepFusionStage(_AuxiliaryModelStage):
    """Trains the deep fusion gate and its projection into the output layer on `train`."""

    default_training_options: ClassVar[dict[str, Any]] = {"learning_rate": 1e-3, "num_train_epochs": 3}

    def needs(self) -> list[str]:
        return ["train"]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        _require_language_model(name, context)
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return "train a gate that fuses the language model's hidden state with the decoder's"

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.methods.lm_fusion.auxiliary_model_trainer import DeepFusionTrainer
        from hf_lowres.models.components.language_model import LanguageModel
        from hf_lowres.models.pretrained_model import LoadedModel

        model = LoadedModel.load(state.model)
        language_model = LanguageModel.from_bytes(model.spec.manifest.parts.pop(LANGUAGE_MODEL_FILE))
        trainer = DeepFusionTrainer(
            model,
            self.create_arguments(context),
            context.splits.training["train"],
            context.dev or None,
            language_model=language_model,
            seconds_left=context.get_remaining_seconds,
        )
        return self._train_and_attach(trainer, state, context, deep_fusion=True)


class ShallowFusionStage(Stage):
    """Tunes the fusion settings greedily by dev chrF: deep fusion, then the weight β, then the rare word bonus.

    The language model is removed if no setting improves on decoding without it.
    """

    weights: list[float] = Field(
        [0.05, 0.1, 0.2, 0.4], description="Values of β to try in ascending order, until one does not improve dev chrF."
    )
    bonuses: list[float] = Field([0.5, 1.0], description="Values of the rare word bonus, tried in the same way.")

    @property
    def time_weight(self) -> float:
        return 1

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        _require_language_model(name, context)
        if not context.splits.dev:
            raise UserError(f"stages.{name} tunes its weights on dev pairs, and there are too few. Provide `dev`.")
        for value in (*self.weights, *self.bonuses):
            if not 0 < value <= 5:
                raise UserError(f"stages.{name}: weights and bonuses must be above 0, and at most 5, got {value:g}.")
        return self

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return "tune the language model weight and the rare word bonus on dev"

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.decoding.backends.lm_fusion import FusionBackend

        model = load_inference_model(state.model)
        dev = context.dev.take(sample_by_stride(range(len(context.dev)), _MAX_TUNING_PAIRS))
        initial_manifest = model.spec.manifest
        tokenizer = TranslationTokenizer(model.spec, context.direction)
        trials: list[dict[str, Any]] = []

        def run_trial(**overrides: Any) -> bool:
            """Evaluate the best settings so far with `overrides`, and return whether the score improved."""
            best_trial: Any = max(trials, key=lambda trial: trial["chrf"], default={"chrf": -1, "settings": {}})
            settings = best_trial["settings"] | overrides
            model.spec.manifest = replace(initial_manifest, **settings)
            translator = Translator.from_backend(FusionBackend(model), tokenizer, DEFAULT_NUM_BEAMS)
            chrf = _compute_dev_chrf(translator, tokenizer, dev)
            trials.append({"settings": settings, "chrf": chrf})
            log.info("%s: dev chrF %.2f", ", ".join(f"{name}={value}" for name, value in settings.items()), chrf)
            return chrf > best_trial["chrf"]

        def is_out_of_time() -> bool:
            if not context.get_remaining_seconds or len(trials) <= 1:
                return False
            return processes.on_main(context.get_remaining_seconds) < 0

        run_trial(deep_fusion=False, lm_weight=0.0, rare_bonus=0.0)
        if initial_manifest.deep_fusion:
            run_trial(deep_fusion=True)
        tried_values: dict[str, list[float]] = {"weights": [], "bonuses": []}
        for option, setting in (("weights", "lm_weight"), ("bonuses", "rare_bonus")):
            for value in sorted(getattr(self, option)):
                if is_out_of_time():
                    break
                tried_values[option].append(value)
                if not run_trial(**{setting: value}):
                    break

        best_trial = max(trials, key=lambda trial: trial["chrf"])
        model.spec.manifest = replace(initial_manifest, **best_trial["settings"])
        if best_trial is trials[0]:
            model.spec.manifest = model.spec.manifest.without_components([LANGUAGE_MODEL_FILE])
            summary = "The language model does not improve dev chrF, and is dropped."
        else:
            summary = f"The language model improves dev chrF from {trials[0]['chrf']:.1f} to {best_trial['chrf']:.1f}."
        record = {"tried": trials, "kept": best_trial["settings"], "summary": summary}
        return Outcome(record, tried_values, save_model(model, context.folder / "model"))


def _compute_dev_chrf(translator: Translator, tokenizer: TranslationTokenizer, dev: Corpus) -> float:
    hypotheses = processes.map_distributed(
        lambda sources: list(translator.stream(preprocess_sources(sources, tokenizer))), dev.sources
    )
    return compute_score("chrf", hypotheses, dev.targets, dev.direction.tgt)
