"""`use: train`: fine-tuning on real or synthetic parallel data."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from hf_lowres.corpus.table import Corpus
from hf_lowres.decoding.backend_loading import load_inference_spec
from hf_lowres.decoding.config import DecodingConfig
from hf_lowres.errors import UserError, format_suggestion
from hf_lowres.methods.augmentation.dictionary_pairs import select_dictionary_pairs
from hf_lowres.methods.training_stage import TrainingStage, ensure_list
from hf_lowres.metrics.scores import compute_score
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.pipeline.recipe import TRAINING_DATA
from hf_lowres.pipeline.scoring import translate_sets
from hf_lowres.pipeline.stage import Context, DirectionName, Outcome, State

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_DATA_KEYS = (*TRAINING_DATA, "dictionary")
_DataNames = Annotated[list[str], BeforeValidator(ensure_list)]
_PROBE_PAIR_COUNT = 100
_MIN_CHRF_GAIN_OVER_COPY = 5


def _probe_direction(state: State, context: Context, direction_name: DirectionName) -> bool:
    """Return whether the direction's model scores clearly above a copy of the source on dev."""
    model = state.get_model(direction_name)
    direction = context.get_direction(direction_name)
    if not load_inference_spec(model).can_translate(direction):
        return False
    # Language tags are insufficient evidence: an mBART that was only pretrained has them, and copies its source.
    dev = context.dev.take(range(min(len(context.dev), _PROBE_PAIR_COUNT))).orient_pairs(direction)
    if not dev:
        return True
    (hypotheses,) = translate_sets(model, [dev], "Evaluating the model", DecodingConfig(beam=1))
    model_score = compute_score("chrf", hypotheses, dev.targets, direction.tgt)
    copy_score = compute_score("chrf", dev.sources, dev.targets, direction.tgt)
    return model_score > copy_score + _MIN_CHRF_GAIN_OVER_COPY


class FineTuningStage(TrainingStage):
    """Fine-tunes one or both directions on the run's parallel data and on pairs from earlier stages."""

    data: _DataNames = Field(
        ["train"], min_length=1, description="`train`, `general`, `dictionary` and earlier stages that output pairs."
    )
    direction: Literal["forward", "reverse", "both"] = Field("forward", description="Direction to train.")
    real_share: float | None = Field(
        None, gt=0, lt=1, description="Sampling ratio of real pairs when they are mixed with synthetic pairs."
    )
    only_if_new: bool = Field(False, description="Skip a direction that its model already translates.")

    @property
    def trained_directions(self) -> tuple[DirectionName, ...]:
        return ("forward", "reverse") if self.direction == "both" else (self.direction,)

    def needs(self) -> list[str]:
        return [key for key in self.data if key in _DATA_KEYS]

    def get_fallback_inputs(self) -> list[str]:
        return [] if self.only_if_new else ["dictionary"]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        data_stages = {key: stage for key, stage in context.earlier_stages.items() if stage.makes_pairs}
        valid_keys = [*_DATA_KEYS, *data_stages]
        synthetic_keys = []
        for key in self.data:
            if key not in valid_keys:
                suggestion = format_suggestion(key, valid_keys)
                raise UserError(f"stages.{name}.data: '{key}' is none of {', '.join(valid_keys)}.{suggestion}")
            if key in data_stages and (direction_name := data_stages[key].synthetic_direction):
                if direction_name not in self.trained_directions:
                    raise UserError(
                        f"stages.{name}.data: the pairs of '{key}' are for training in the {direction_name} direction."
                    )
                synthetic_keys.append(key)
        if self.real_share and not synthetic_keys:
            raise UserError(f"stages.{name}.real_share would have no effect without synthetic `data`. Remove it.")
        if set(self.data) <= {*synthetic_keys, "dictionary"}:
            raise UserError(
                f"stages.{name}.data has only synthetic pairs or dictionary entries: {', '.join(self.data)}. "
                "Add `train`; `real_share` can lower its sampling ratio."
            )
        return super().checked(name, context, model)

    def _collect_real_pairs(self, context: Context, stage_corpora: list[Corpus]) -> Corpus:
        input_corpora = [context.splits.training[key] for key in self.data if key in TRAINING_DATA]
        pairs = Corpus.concatenate([*input_corpora, *stage_corpora])
        if context.splits.dictionary and ("dictionary" in self.data or "dictionary" not in context.claimed_data_keys):
            pairs = Corpus.concatenate([pairs, select_dictionary_pairs(pairs, context.splits)])
        return pairs.orient_pairs(context.get_direction(self.trained_directions[0]))

    def _restrict_to_new_directions(
        self, can_translate: Callable[[DirectionName], bool], is_shared_model: bool
    ) -> Self | None:
        """Return a copy that trains only the directions that fail `can_translate`, or `None` if there are none."""
        new_directions = [name for name in self.trained_directions if not can_translate(name)]
        if not new_directions:
            return None
        # A shared model that is trained on one direction alone would forget the other.
        must_retain_reverse = is_shared_model and "forward" in new_directions
        trains_all = len(new_directions) == len(self.trained_directions) or must_retain_reverse
        direction = self.direction if trains_all else new_directions[0]
        return self.model_copy(update={"direction": direction, "only_if_new": False})

    def describe(self, context: Context, model: "LoadedModel") -> str:
        from hf_lowres.models.editing.vocabulary_extension import add_languages
        from hf_lowres.training.data.tasks import Task
        from hf_lowres.training.schedule import create_schedule
        from hf_lowres.training.validation import warn_about_data_loss

        args = self.create_arguments(context)
        models = {"forward": model, "reverse": context.reverse or model}
        if self.only_if_new:
            stage = self._restrict_to_new_directions(
                lambda name: models[name].spec.can_translate(context.get_direction(name)), not context.reverse
            )
            if stage is None:
                return "nothing, unless a model scores no higher on dev than a copy of the source"
            return stage.describe(context, model)

        action = "train"
        if self.direction != "forward":
            action += "".join(f" {context.get_direction(name)}" for name in self.trained_directions)
        setup = f"{' with LoRA' if args.lora else ''}, on {args.device.type}"
        if not set(self.data) <= set(_DATA_KEYS) or args.documents:
            return f"{action} on the {'documents' if args.documents else 'pairs'} of {' and '.join(self.data)}{setup}"

        corpus = self._collect_real_pairs(context, [])
        model = models[self.trained_directions[0]]
        extension = add_languages(model, corpus.direction, corpus.sides, add_characters=args.add_characters)
        task = Task.from_text(TranslationTokenizer(model.spec, corpus.direction), *corpus.sides)
        warn_about_data_loss(task)
        schedule = create_schedule(args, model, task)
        batch_size = f"{schedule.global_batch_size:,} {'pairs' if schedule.counts_pairs else 'tokens'}"
        description = (
            f"{action} on {len(task):,} pairs{setup}: at most {schedule.max_steps:,} updates of {batch_size}, "
            f"at a peak learning rate of {schedule.learning_rate:g}"
        )
        return f"add {extension}; then {description}" if extension else description

    def create_trainer(self, context: Context, *args: Any, **kwargs: Any) -> Any:
        """Create the trainer for a single direction. Subclasses override this to use another trainer class."""
        from hf_lowres.training.translation_trainer import TranslationTrainer

        return TranslationTrainer(*args, **kwargs)

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.training.bidirectional_trainer import BidirectionalTrainer
        from hf_lowres.training.data.inputs import SyntheticData

        if self.only_if_new:
            stage = self._restrict_to_new_directions(
                lambda name: _probe_direction(state, context, name), not state.reverse
            )
            return stage.run(state, context) if stage else Outcome({"summary": "No direction was new to its model."})

        stage_corpora: list[Corpus] = []
        synthetic_data: list[SyntheticData] = []
        for artifact in (state.data[key] for key in self.data if key not in _DATA_KEYS):
            pairs = Corpus.load(artifact.file)
            if artifact.synthetic:
                synthetic_data.append(SyntheticData(pairs, artifact.tagged, artifact.noised))
            elif context.splits.training["train"]:
                stage_corpora.append(pairs)
            else:
                # Without `train`, dev and test were sampled from these pairs after the stage saved them.
                stage_corpora.append(context.splits.without_leaks(pairs)[0])
        corpus = self._collect_real_pairs(context, stage_corpora)
        if not corpus:
            raise UserError(f"No pairs are left in {' and '.join(self.data)} after holding out dev and test.")

        dev = context.dev.orient_pairs(corpus.direction) or None
        trainer_args = state.get_model(self.trained_directions[0]), self.create_arguments(context), corpus, dev
        trainer_kwargs: dict[str, Any] = {
            "synthetic": synthetic_data,
            "real_share": self.real_share,
            "seconds_left": context.get_remaining_seconds,
        }
        if self.direction == "both":
            trainer = BidirectionalTrainer(*trainer_args, reverse_model=state.reverse, **trainer_kwargs)
        else:
            trainer = self.create_trainer(context, *trainer_args, **trainer_kwargs)
        return self.train_and_save(trainer, context, corpus.take(trainer.overlong_indices))
