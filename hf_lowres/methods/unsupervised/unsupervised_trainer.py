"""`UnsupervisedTrainer`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hf_lowres.decoding.strategies.word_lists import preprocess_sources
from hf_lowres.errors import UserError
from hf_lowres.methods.backtranslation.online import BacktranslationData, OnlineBacktranslationObjective
from hf_lowres.methods.multilingual.directions import PivotRoute
from hf_lowres.methods.pretraining.denoising import DenoisingObjective
from hf_lowres.methods.pretraining.monolingual_trainer import MonolingualTrainer
from hf_lowres.methods.unsupervised.round_trips import (
    compute_round_trip_metrics,
    compute_round_trip_score,
    find_failure_reason,
)
from hf_lowres.metrics.scores import METRICS
from hf_lowres.models.manifest import ANCHORS_FILE
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.progress import log
from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.identification import MAX_TRAINING_LINES, train_identifier
from hf_lowres.text.languages import Direction
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.batch_sampler import find_epoch_task
from hf_lowres.training.data.inputs import SentencePairs, SyntheticData, extract_pairs
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.evaluator import Evaluator
from hf_lowres.training.history import CheckpointSelection
from hf_lowres.training.objectives import Objective
from hf_lowres.training.trainer_signature import public_trainer

# A token belongs to a language if its frequency there exceeds this fraction of its frequency in the other language.
_MIN_FREQUENCY_RATIO = 0.05
# Before this step, a model that is trained from scratch may still generate the same text for every source.
MIN_STEPS_BEFORE_COLLAPSE_CHECK = 200


def find_language_tokens(language_ids: np.ndarray, other_language_ids: np.ndarray) -> np.ndarray:
    """Return the ids that belong to a language, given the token ids of its text and of the other language's text."""
    size = int(max(language_ids.max(), other_language_ids.max())) + 1
    frequencies = np.bincount(language_ids, minlength=size) / len(language_ids)
    other_frequencies = np.bincount(other_language_ids, minlength=size) / len(other_language_ids)
    return np.flatnonzero(frequencies > _MIN_FREQUENCY_RATIO * other_frequencies)


@public_trainer
class UnsupervisedTrainer(MonolingualTrainer):
    """Trains both directions from monolingual data alone, with denoising and online back-translation.

    Round trips of held-out text select the checkpoint, unless a dev set does. Training stops when the model collapses
    or copies its input.

    Args:
        train_dataset (`None`):
            Not supported. With parallel data, use `DualLearningTrainer`.
        denoising (`float`, *optional*, defaults to `0.25`):
            The sampling ratio of the denoising tasks.
        chooses_on_dev (`bool`, *optional*, defaults to `True`):
            Whether an `eval_dataset` selects the checkpoint, or is only reported.
        synthetic (`Sequence[SyntheticData]`, *optional*):
            Synthetic parallel data for both directions, which replaces online back-translation.
    """

    default_epochs = 1
    default_epochs_for_new_language = 3
    # Generating for a batch takes about the same time regardless of its size.
    max_tasks_per_step = 2

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        src: str | None = None,
        tgt: str | None = None,
        mono_src: Any = None,
        mono_tgt: Any = None,
        denoising: float = 0.25,
        chooses_on_dev: bool = True,
        synthetic: Sequence[SyntheticData] = (),
        objectives: Mapping[str, Objective] | None = None,
        seconds_left: Callable[[], float] | None = None,
        callbacks: list[Any] | None = None,
        compute_metrics: Callable[[Any], dict[str, float]] | None = None,
        model_init: Callable[..., Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
    ) -> None:
        if not 0 <= denoising < 1:
            raise UserError(f"`denoising` must be in [0, 1), got {denoising}.")
        self._denoising_ratio = denoising
        self._selects_on_dev = chooses_on_dev and eval_dataset is not None
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            src=src,
            tgt=tgt,
            mono_src=mono_src,
            mono_tgt=mono_tgt,
            synthetic=synthetic,
            objectives=objectives,
            seconds_left=seconds_left,
            callbacks=callbacks,
            compute_metrics=compute_metrics,
            model_init=model_init,
            optimizers=optimizers,
            peft_config=peft_config,
        )

    @property
    def is_bidirectional(self) -> bool:
        return True

    @property
    def dev_size(self) -> int:
        return super().dev_size + 2 * sum(map(len, self.held_out_sentences))

    @property
    def dev_metric_label(self) -> str:
        return super().dev_metric_label if self._selects_on_dev else "round-trip BLEU"

    @property
    def learning_rate_multiplier(self) -> float:
        """The default rate for a new language would undo much of what the initialization has learned."""
        manifest = self.main_model.spec.manifest
        needs_full_rate = manifest.untrained or self.synthetic_data or ANCHORS_FILE in manifest.parts
        return (
            0.375
            if manifest.unfamiliar and not needs_full_rate and not (self.user_args.lora or self._peft_config)
            else 1.0
        )

    @property
    def stop_reason(self) -> str | None:
        """The failure that the last evaluation shows, if the one before failed too and both were late enough."""
        min_step = max(MIN_STEPS_BEFORE_COLLAPSE_CHECK, self.schedule.decay_start)
        failures = [entry["fault"] for entry in self.history.dev_metrics if entry["update"] >= min_step]
        return failures[-1] if len(failures) > 1 and all(failures[-2:]) else None

    def resolve_arguments(self, args: TranslationArguments, model: LoadedModel) -> TranslationArguments:
        if not self._selects_on_dev:
            if args.selection_metric not in METRICS:
                raise UserError(
                    f"training.metric_for_best_model={args.selection_metric} needs an `eval_dataset` and "
                    "`chooses_on_dev`. Otherwise round-trip BLEU selects the checkpoint, so set it to bleu."
                )
            args.metric_for_best_model = "bleu"
            args.greater_is_better = True
        return super().resolve_arguments(args, model)

    def validate_arguments(self, args: TranslationArguments, models: Mapping[str, LoadedModel]) -> None:
        if self.has_pairs:
            raise UserError("UnsupervisedTrainer takes no train_dataset. With real pairs, use DualLearningTrainer.")
        if not all(self.held_out_sentences):
            raise UserError("Unsupervised training needs mono_src and mono_tgt, each of at least 20 sentences.")
        super().validate_arguments(args, models)

    def prepare_models(self, direction: Direction, pairs: SentencePairs) -> None:
        super().prepare_models(direction, pairs)
        samples = {
            language: sample_by_stride(sentences, MAX_TRAINING_LINES)
            for language, sentences in zip(direction, self._raw_sentences, strict=True)
        }
        spec = self.main_model.spec
        spec.manifest = replace(spec.manifest, identifier=train_identifier(samples, [spec.manifest.identifier]))
        forward_tokenizer = TranslationTokenizer(spec, direction)
        reverse_tokenizer = TranslationTokenizer(spec, direction.reversed)
        self.translation_tokenizers = {direction: forward_tokenizer, direction.reversed: reverse_tokenizer}
        if self.anchors:
            # The reverse direction generates anchored text, which is only useful for this training.
            self.main_model.set_default_direction(forward_tokenizer)
        else:
            self.main_model.set_default_direction(forward_tokenizer, reverse_tokenizer)

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        ratio = self._denoising_ratio
        self._denoising_tasks = self._create_reconstruction_tasks("denoise", ratio) if ratio else {}
        self._online_data = {} if self.synthetic_data else self._create_backtranslation_data()
        tasks = [data.task for data in self._online_data.values()]
        for data in self.synthetic_data:
            direction = data.pairs.direction
            tokenizer = self.translation_tokenizers[direction]
            tasks.append(self.task_builder.create_task(tokenizer, extract_pairs(data.pairs, direction)))
        for task in tasks:
            task.sampling_ratio = (1 - ratio) / len(tasks)
        return [*tasks, *self._denoising_tasks.values()]

    def _create_backtranslation_data(self) -> dict[str, BacktranslationData]:
        tokenizers = self.translation_tokenizers
        tasks = [
            Task.from_text(
                tokenizers[direction],
                sentences,
                sentences,
                name=f"online {direction.reversed}",
                target_tokenizer=tokenizers[direction.reversed],
            )
            for direction, sentences in zip(tokenizers, self.monolingual_sentences, strict=True)
        ]
        data_by_task = {}
        for task, reverse_task, sentences in zip(tasks, tasks[::-1], self.monolingual_sentences, strict=True):
            direction = task.tokenizer.direction
            route = PivotRoute(direction.reversed, direction.reversed, direction, [direction.reversed])
            fitting_sentences = np.delete(np.array(sentences, object), task.overlong_indices).tolist()
            # Without this restriction, copying would be the easiest round trip.
            allowed_ids = find_language_tokens(reverse_task.targets.ids, task.targets.ids)
            data_by_task[task.name] = BacktranslationData(route, task, fitting_sentences, False, allowed_ids)
        return data_by_task

    def create_primary_task(self, tasks: Sequence[Task]) -> Task:
        return find_epoch_task([task for task in tasks if task.name not in self._denoising_tasks])

    def create_objectives(self) -> dict[str, Objective]:
        objectives: dict[str, Objective] = {}
        if self._online_data:
            objectives["online"] = OnlineBacktranslationObjective(
                self._online_data, self.translation_tokenizers, self.label_smoothing, 0
            )
        else:
            objectives |= super().create_objectives()
        if weight := self._denoising_ratio / (1 - self._denoising_ratio):
            objectives["denoise"] = DenoisingObjective(self._denoising_tasks, self.label_smoothing, weight)
        return objectives

    def _evaluate_round_trips(self, evaluator: Evaluator) -> dict[str, dict[str, float]]:
        """Return the result of `compute_round_trip_metrics` for each initial direction."""

        def translate(sentences: Sequence[str], direction: Direction) -> list[str]:
            return evaluator.translate_sentences(sentences, self.translation_tokenizers[direction])

        def preprocess(sentences: Sequence[str], direction: Direction) -> Sequence[str]:
            return preprocess_sources(sentences, self.translation_tokenizers[direction])

        identifier = evaluator.manifest.identifier
        # Anchored text is in neither language.
        identifiers = (identifier, None if self.anchors else identifier)
        cases = zip(self.translation_tokenizers, self.held_out_sentences, identifiers, strict=True)
        return {
            str(direction): compute_round_trip_metrics(sentences, direction, translate, preprocess, identifier)
            for direction, sentences, identifier in cases
        }

    def compute_dev_metrics(self, evaluator: Evaluator) -> dict[str, float]:
        round_trips: dict[str, Any] = self._evaluate_round_trips(evaluator)
        metric_name = self.user_args.selection_metric
        # These keys are stored in checkpoints and in metrics.json.
        entry: dict[str, Any] = {
            "update": self.history.step,
            "merit": compute_round_trip_score(round_trips),
            "fault": find_failure_reason(round_trips),
            "directions": round_trips,
        }
        metrics = super().compute_dev_metrics(evaluator)
        if metric_name in metrics:
            entry["dev"] = metrics[metric_name]
        self.history.dev_metrics.append(entry)
        if not self._selects_on_dev:
            metrics[metric_name] = entry["merit"]
        return metrics

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
        num_beams: int | None = None,
        **gen_kwargs: Any,
    ) -> dict[str, float]:
        """Evaluate as `TranslationTrainer` does. Without pairs, return the round-trip score as `eval_round_trip`."""
        if not self.is_in_train and eval_dataset is None and self.eval_dataset is None:
            round_trips = self._evaluate_round_trips(self._create_evaluator(num_beams, gen_kwargs))
            return {f"{metric_key_prefix}_round_trip": compute_round_trip_score(round_trips)}
        metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, num_beams, **gen_kwargs)
        if self.is_in_train and not self.history.finished and (reason := self.stop_reason):
            log.warning("Stopping at step %d: %s.", self.history.step, reason)
            self.history.finished = True
            self.control.should_training_stop = True
        return metrics

    def _select_checkpoint(self) -> CheckpointSelection:
        # Selection evaluates the average, which appends an entry that `stop_reason` must not see.
        stop_reason = self.stop_reason
        selection = super()._select_checkpoint()
        entries = [entry for entry in self.history.dev_metrics if entry["update"] == selection.step]
        self.failure_reason = entries[-1 if selection.kind == "average" else 0]["fault"]
        if stop_reason and self.failure_reason:
            raise UserError(
                f"Unsupervised training has failed: {self.failure_reason}. Use a better initialization (a dictionary, "
                "the phrase-based model or a pretrained model), in a new output directory."
            )
        return selection
