"""The base class of all trainers. It is the only module that overrides private methods of Transformers' `Trainer`."""

import copy
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback, Seq2SeqTrainer, TrainerState, set_seed
from transformers.trainer import (
    DEFAULT_PROGRESS_CALLBACK,
    OPTIMIZER_NAME,
    SCALER_NAME,
    SCHEDULER_NAME,
    TRAINER_STATE_NAME,
)
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import IntervalStrategy, PredictionOutput, TrainOutput

from hf_lowres import processes
from hf_lowres.corpus.table import TextColumn
from hf_lowres.errors import DeviceMemoryError, UserError
from hf_lowres.files import whole, write_text
from hf_lowres.hub.card import render_model_card
from hf_lowres.metrics.scores import METRICS
from hf_lowres.models.editing.vocabulary_extension import VocabularyExtension
from hf_lowres.models.manifest import Manifest
from hf_lowres.models.model_directory import MODEL_CARD_FILE
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction
from hf_lowres.training import validation
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.callbacks import (
    StderrProgressCallback,
    TrainingControlCallback,
    count_affordable_evaluations,
    count_affordable_steps,
    create_divergence_error,
    get_save_interval,
)
from hf_lowres.training.checkpoint_store import AVERAGE_WEIGHTS_NAME, WEIGHTS_NAME, CheckpointStore
from hf_lowres.training.data.batch_sampler import BatchSampler, find_epoch_task
from hf_lowres.training.data.inputs import (
    UNNAMED_EVAL_SET,
    SentencePairs,
    SyntheticData,
    extract_pairs,
    infer_direction,
    load_model,
    name_eval_sets,
)
from hf_lowres.training.data.tasks import MAIN_MODEL, TRANSLATION_TASK, Task
from hf_lowres.training.evaluator import Evaluator, Metrics, add_metric_prefix, merge_metrics
from hf_lowres.training.extensions.base import ObjectiveContext
from hf_lowres.training.history import CheckpointSelection, TrainingHistory
from hf_lowres.training.loop_arguments import create_loop_arguments, get_loop_overrides
from hf_lowres.training.model_saving import prepare_hub_repository, push_model, save_model_into
from hf_lowres.training.network import Network
from hf_lowres.training.objectives import Objective, TranslationObjective
from hf_lowres.training.runtime import fsdp
from hf_lowres.training.runtime.allocator import retain_freed_memory
from hf_lowres.training.runtime.micro_batcher import MicroBatcher, select_attention_kernels
from hf_lowres.training.runtime.optimizer import CompactAdamW
from hf_lowres.training.schedule import TrainingSchedule, create_schedule, set_schedule_intervals
from hf_lowres.training.task_builder import TaskBuilder
from hf_lowres.training.trainable_parameters import extend_optimizer, select_trainable_parameters
from hf_lowres.training.trainer_model import TrainerModel
from hf_lowres.training.trainer_signature import public_trainer
from hf_lowres.training.training_module import TrainingModule
from hf_lowres.training.vocabulary_extension import Sides, extend_vocabulary

_DEFAULT_EARLY_STOPPING_PATIENCE = 4
# Copies of the trained weights that DDP's buckets need, with a margin.
_DDP_WEIGHT_COPIES = 1.2
# These are `None` from the call of `Trainer.train` until its loop begins. Otherwise it would overwrite the special
# token ids in the model's configuration with the tokenizer's, and apply `model_init` and the trial a second time.
_HIDDEN_FROM_TRAIN_SETUP = ("processing_class", "model_init", "hp_search_backend")


class _TrainerInputs(NamedTuple):
    train_dataset: Any
    eval_dataset: Any
    tokenizer: Any
    src: str | None
    tgt: str | None
    objectives: Mapping[str, Objective]


class _EndlessDataLoader:
    """Has no length, so that the Trainer counts steps instead of epochs."""

    def __iter__(self) -> Iterator[int]:
        return count()


@public_trainer
class TranslationTrainer(Seq2SeqTrainer):
    """Fine-tunes a translation model on a dataset with a `translation` column. All other trainers derive from it.

    With an `eval_dataset` and `load_best_model_at_end`, training ends on the weights with the best dev score: a
    checkpoint, the average of the last checkpoints, or the baseline model. The model is trained in place, and is
    available as `translation_model`. Missing characters and language tags are first added to it and its tokenizer.

    A subclass defines a method through the hooks from `resolve_arguments` to `finalize_models`. They are called in the
    order of their definition, and those up to `create_objectives` run before `Trainer.__init__`.

    `user_args` holds the arguments as the user passed them, and `args` those that the Transformers loop runs on.
    Changes to `args` are copied to `user_args` when training starts.
    """

    # With more tasks than this, the tasks take turns; see `BatchSampler`.
    max_tasks_per_step: int | None = None
    # The built-in metrics that can select a checkpoint.
    dev_metric_names: tuple[str, ...] = (*METRICS, "loss")
    loss_is_scaled_for_ga = True
    model: Any
    optimizer: Any
    control: Any
    batch_sampler: BatchSampler
    translation_tokenizer: TranslationTokenizer
    vocabulary_extension: VocabularyExtension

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
        other_models: Mapping[str, Any] | None = None,
        synthetic: Sequence[SyntheticData] = (),
        real_share: float | None = None,
        objectives: Mapping[str, Objective] | None = None,
        seconds_left: Callable[[], float] | None = None,
        callbacks: list[Any] | None = None,
        compute_metrics: Callable[[Any], dict[str, float]] | None = None,
        model_init: Callable[..., Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
    ) -> None:
        if train_dataset is None:
            raise UserError(f"{type(self).__name__} needs a `train_dataset`.")
        if (model is None) == (model_init is None):
            raise UserError(f"{type(self).__name__} needs either `model` or `model_init`.")
        if model_init and (other_models or any(optimizers)):
            raise UserError("`model_init` renews only the main model. Remove it, or the second model and `optimizers`.")
        self.user_args = TranslationArguments.from_arguments(TranslationArguments() if args is None else args)
        if self.user_args.fsdp and any(optimizers):
            raise UserError(
                "`optimizers` does not combine with training.fsdp, which replaces the parameters. Set `optim`."
            )
        self.synthetic_data = synthetic
        self._real_ratio = real_share
        self._seconds_left = seconds_left
        self.compute_metrics = compute_metrics
        # With synthetic data, the dev score stays flat at the peak learning rate and improves as the rate decays.
        self._default_patience = 0 if synthetic else _DEFAULT_EARLY_STOPPING_PATIENCE
        self._fsdp_wrapper: fsdp.FsdpWrapper | None = None
        self._peft_config = peft_config
        self._user_optimizer, self._user_scheduler = optimizers
        self._trial = None
        self._inputs = _TrainerInputs(train_dataset, eval_dataset, processing_class, src, tgt, objectives or {})
        self.model_init = model_init
        set_seed(self.user_args.seed)
        if model_init:
            module = self._create_module_from_model_init(None)
        else:
            self.models = {MAIN_MODEL: load_model(model, processing_class)}
            self.models |= {name: load_model(other_model) for name, other_model in (other_models or {}).items()}
            user_parameters = [weight for loaded in self.models.values() for weight in loaded.model.parameters()]
            module = self._create_module(self._inputs.objectives)
            if self._user_optimizer:
                extend_optimizer(self._user_optimizer, module, user_parameters)
        loop_args = create_loop_arguments(self.user_args, self.schedule, list(self.models.values()))
        super().__init__(
            module,
            loop_args,
            processing_class=self.main_model.tokenizer,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self.model_init = model_init
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.loss_is_scaled_for_ga = True
        self.model_accepts_loss_kwargs = True
        for callback_class in (ProgressCallback, PrinterCallback, DEFAULT_PROGRESS_CALLBACK):
            self.remove_callback(callback_class)
        self.micro_batcher = MicroBatcher(module, self.user_args, self.accelerator)
        self.finalize_module(module)
        self._args_snapshot = dict(vars(self.args))

    def _create_module_from_model_init(self, trial: Any) -> TrainingModule:
        # Training changes the tokenizer and the objectives' parameters, so every new model gets its own copies.
        self.models = {MAIN_MODEL: load_model(self.call_model_init(trial), copy.deepcopy(self._inputs.tokenizer))}
        return self._create_module(copy.deepcopy(self._inputs.objectives))

    def _create_module(self, user_objectives: Mapping[str, Objective]) -> TrainingModule:
        """Prepare `models`, and derive the tasks, the objectives and a provisional schedule."""
        inputs = self._inputs
        direction = infer_direction(inputs.train_dataset, self.main_model.spec, inputs.src, inputs.tgt)
        pairs = extract_pairs(inputs.train_dataset, direction)
        args = self.user_args = self.resolve_arguments(self.user_args, self.main_model)
        self.validate_arguments(args, self.models)
        self.task_builder = TaskBuilder(args)
        self.extensions = self.task_builder.extensions
        for model in self.models.values():
            for extension in self.extensions:
                extension.prepare_model(model)
        self.prepare_models(direction, pairs)
        eval_datasets = name_eval_sets(inputs.eval_dataset)
        for model in self.models.values():
            validation.validate_arguments(args, model, self._list_dev_metric_names(eval_datasets))
            select_trainable_parameters(model, args, self._peft_config)

        self.tasks = self.create_tasks(pairs)
        for extension in self.extensions:
            extension.finalize_tasks(self.tasks)
        self.primary_task = self.create_primary_task(self.tasks)
        validation.warn_about_data_loss(self.tasks[0])
        self.dev_sets = {name: self.prepare_eval_set(dataset) for name, dataset in eval_datasets.items()}

        networks = {name: Network(model, self._get_working_vocabulary(name)) for name, model in self.models.items()}
        objectives = self.create_objectives()
        context = ObjectiveContext(networks, self.tasks, type(self).__name__, has_dev=self.dev_size > 0)
        for extension in self.extensions:
            objectives |= extension.create_objectives(objectives, context)
        self.schedule = self._create_schedule()
        self.history = TrainingHistory()
        self.selection: CheckpointSelection | None = None
        return TrainerModel(networks, objectives | dict(user_objectives))

    def _list_dev_metric_names(self, eval_set_names: Collection[str]) -> list[str] | None:
        """With `compute_metrics`, the names are unknown until the first evaluation."""
        if self.compute_metrics:
            return None
        return list(
            merge_metrics(
                {name: dict.fromkeys(self.dev_metric_names, 0.0) for name in eval_set_names or [UNNAMED_EVAL_SET]}
            )
        )

    def _get_working_vocabulary(self, model_name: str) -> np.ndarray | None:
        used_ids = self.get_used_ids(model_name)
        return np.unique(np.concatenate(used_ids)) if used_ids and self.user_args.working_vocabulary else None

    @property
    def main_model(self) -> LoadedModel:
        return self.models[MAIN_MODEL]

    @property
    def translation_model(self) -> Any:
        """The Transformers or PEFT model that is trained. `model` is the module around it and the objectives."""
        return self.main_model.model

    @property
    def checkpoint_store(self) -> CheckpointStore:
        return CheckpointStore(Path(self._get_output_dir(self._trial)))

    @property
    def shard_count(self) -> int:
        """The number of batches in an optimizer step: processes × accumulation steps."""
        return self.micro_batcher.shard_count

    @property
    def dev_size(self) -> int:
        """The number of sentences that one evaluation translates."""
        return sum(len(pairs.sources) for pairs in self.dev_sets.values())

    @property
    def dev_metric_label(self) -> str:
        name = self.user_args.selection_metric
        return f"dev {METRICS.get(name, name)}"

    @property
    def label_smoothing(self) -> float:
        factor = self.user_args.label_smoothing_factor
        return self.main_model.architecture.label_smoothing if factor is None else factor

    @property
    def learning_rate_multiplier(self) -> float:
        """Multiplies the default learning rate."""
        return 1.0

    @property
    def overlong_indices(self) -> Sequence[int]:
        """The indices in `train_dataset` of the pairs that do not fit the model."""
        return self.tasks[0].overlong_indices if self.tasks[0].name == TRANSLATION_TASK else ()

    # Hooks for subclasses.

    def resolve_arguments(self, args: TranslationArguments, model: LoadedModel) -> TranslationArguments:
        """Return `args`, the trainer's private copy, with the defaults of this method for the main `model`."""
        return args

    def validate_arguments(self, args: TranslationArguments, models: Mapping[str, LoadedModel]) -> None:
        """Raise `UserError` if this method cannot train `models` with `args`. Nothing has been modified yet."""
        for model in models.values():
            model.require_no_language_adapters()

    def prepare_models(self, direction: Direction, pairs: SentencePairs) -> None:
        """Extend each model's vocabulary, and set `vocabulary_extension` and `translation_tokenizer`."""
        self.vocabulary_extension = self._extend_vocabulary(self.main_model, direction, pairs)
        self.translation_tokenizer = TranslationTokenizer(self.main_model.spec, direction)
        self.main_model.set_default_direction(self.translation_tokenizer)

    def _extend_vocabulary(self, model: LoadedModel, direction: Direction, pairs: SentencePairs) -> VocabularyExtension:
        sides = [
            TextColumn.concatenate(side) for side in zip(pairs[:2], *self.get_additional_texts(direction), strict=True)
        ]
        texts = [(direction, self.task_builder.add_marker_characters(sides))]
        return extend_vocabulary(model, texts, self.user_args.add_characters)

    def get_additional_texts(self, direction: Direction) -> list[Sides]:
        """Return the sources and targets, besides the real pairs, that the model for `direction` is trained on."""
        return [data.pairs.sides for data in self.synthetic_data if data.pairs.direction == direction]

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        """Return the tasks. Every optimizer step has a batch of each, and the first holds the real pairs."""
        return self._create_translation_tasks(self.translation_tokenizer, pairs, MAIN_MODEL)

    def _create_translation_tasks(
        self, tokenizer: TranslationTokenizer, pairs: SentencePairs, model_name: str
    ) -> list[Task]:
        return self.task_builder.create_translation_tasks(
            tokenizer, pairs, model_name, self.synthetic_data, self._real_ratio
        )

    def create_primary_task(self, tasks: Sequence[Task]) -> Task:
        """Return the task whose size and sampling ratio determine the default length of training."""
        return find_epoch_task(tasks)

    def prepare_eval_set(self, dataset: Any) -> Any:
        """Convert one dataset of `eval_dataset` into the form that `score_dev_set` reads."""
        return extract_pairs(dataset, self.translation_tokenizer.direction)

    def get_used_ids(self, model_name: str) -> list[np.ndarray]:
        """Return the token ids that form the working vocabulary of `model_name`."""
        return [task.get_used_ids() for task in self.tasks if task.model == model_name]

    def create_objectives(self) -> dict[str, Objective]:
        """Return the method's loss terms, by name."""
        return {TRANSLATION_TASK: TranslationObjective(self.label_smoothing)}

    def finalize_module(self, module: TrainingModule) -> None:
        """Run once `module` is complete and on its device."""

    def compute_dev_metrics(self, evaluator: Evaluator) -> Metrics:
        """Return the metrics of an evaluation during training, without a prefix. They include the selection metric."""
        return merge_metrics({name: self.score_dev_set(dev_set, evaluator) for name, dev_set in self.dev_sets.items()})

    def score_dev_set(self, dev_set: Any, evaluator: Evaluator) -> Metrics:
        """Return those metrics for one of `dev_sets`."""
        # In a hyperparameter search, `compute_objective` may read any metric.
        metric_names = [self.user_args.sacrebleu_metric] if self._trial is None else METRICS
        return evaluator.predict_pairs(dev_set, self.translation_tokenizer, metric_names).metrics

    def predict_dataset(self, dataset: Any, evaluator: Evaluator) -> PredictionOutput:
        """Return the result of `predict`, with metric names that have no prefix."""
        pairs = extract_pairs(dataset, self.translation_tokenizer.direction)
        return evaluator.predict_pairs(pairs, self.translation_tokenizer, METRICS)

    def update_manifest(self, manifest: Manifest, model_name: str) -> Manifest:
        """Return the manifest of `model_name` for weights that this trainer has trained."""
        for extension in self.extensions:
            manifest = extension.update_manifest(manifest, model_name)
        return replace(manifest, untrained=False, unfamiliar=False, scores=[])

    def finalize_models(self, selection: CheckpointSelection) -> None:
        """Run after training, once the selected weights are loaded."""
        if selection.kind != "start":
            for name, model in self.models.items():
                model.spec.manifest = self.update_manifest(model.spec.manifest, name)

    # Training.

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Train, and with `load_best_model_at_end`, load the best checkpoint, their average or the baseline model.

        Args:
            resume_from_checkpoint (`str`, `Path` or `bool`, *optional*):
                Any checkpoint directory, or `True` for the latest complete checkpoint in `output_dir`, if there is one.
            trial (`optuna.Trial`, *optional*):
                Passed by `hyperparameter_search`.
            ignore_keys_for_eval (`list[str]`, *optional*):
                Unused, because evaluation decodes texts.
        """
        self._trial = trial
        if trial is not None:
            self._apply_trial(trial)
        self._synchronize_arguments()
        if self.model_init:
            self._renew_model(trial)
        args = self.user_args
        if args.push_to_hub:
            processes.on_main(lambda: prepare_hub_repository(args))
        self.selection = None
        checkpoint = processes.on_main(
            lambda: self.checkpoint_store.select_for_resume(resume_from_checkpoint, args.keeps_average)
        )
        with ExitStack() as stack:
            stack.enter_context(self.model.use_working_vocabulary())
            if self.args.device.type == "cpu":
                stack.enter_context(retain_freed_memory(self.model))
            stack.callback(lambda: self._args_snapshot.update(vars(self.args)))
            try:
                if checkpoint:
                    checkpoint = self._resume_run(checkpoint)
                else:
                    self._start_run()
                output = self._run_training_loop(checkpoint, trial)
            except torch.OutOfMemoryError as error:
                raise DeviceMemoryError(
                    "The GPU ran out of memory. Set training.lora=true or training.gradient_checkpointing=true. "
                    "With several GPUs, lower training.batch_tokens or set training.fsdp=true."
                ) from error
            self.selection = self._select_checkpoint()
        self.finalize_models(self.selection)
        self._update_best_state()
        if self.selection.kind == "average" and args.save_full_model:
            average_directory = self.checkpoint_store.get_path(self.selection.step) / "average"
            processes.on_main(lambda: self._save_average_model(average_directory))
            self.state.best_model_checkpoint = str(average_directory)
        if trial is not None:
            # The last evaluation is not that of the selected weights. `None` makes the search evaluate those.
            self.objective = self.selection.score if self.compute_objective == self._get_selection_score else None
        elif args.push_to_hub:
            self.push_to_hub()
        return output

    def hyperparameter_search(
        self,
        hp_space: Callable[[Any], dict[str, Any]] | None = None,
        compute_objective: Callable[[Metrics], Any] | None = None,
        n_trials: int = 20,
        direction: str | list[str] | None = None,
        backend: str | None = None,
        hp_name: Callable[[Any], str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Search with Optuna, and return the `BestRun`. Each trial writes to `output_dir/run-N`.

        Args:
            hp_space (`Callable[[optuna.Trial], dict[str, Any]]`, *optional*):
                Returns a trial's values for any fields of `args`. Defaults to Transformers' search space.
            compute_objective (`Callable[[dict[str, float]], float]`, *optional*):
                Returns the objective for an evaluation's metrics. Defaults to `metric_for_best_model`.
            n_trials (`int`, *optional*, defaults to `20`):
                The number of trials.
            direction (`str` or `list[str]`, *optional*):
                `"minimize"` or `"maximize"`. Defaults to `greater_is_better`; with `compute_objective`, to the former.
            backend (`str`, *optional*):
                Only `"optuna"` is supported.
            hp_name (`Callable[[optuna.Trial], str]`, *optional*):
                Returns a trial's name.
            kwargs:
                Passed to `optuna.create_study`.
        """
        if backend not in (None, "optuna") or not find_spec("optuna"):
            raise UserError("`hyperparameter_search` supports backend='optuna' only, which needs `pip install optuna`.")
        if not (self.model_init and self.dev_size):
            raise UserError("`hyperparameter_search` needs a trainer with `model_init` and an `eval_dataset`.")
        self._synchronize_arguments()
        maximizes = compute_objective is None and self.user_args.prefers_higher_scores
        direction = direction or ("maximize" if maximizes else "minimize")
        compute_objective = compute_objective or self._get_selection_score
        return super().hyperparameter_search(
            hp_space, compute_objective, n_trials, direction, "optuna", hp_name, **kwargs
        )

    def _get_selection_score(self, metrics: Metrics) -> float:
        return metrics[f"eval_{self.user_args.selection_metric}"]

    def _apply_trial(self, trial: Any) -> None:
        for name, value in self.hp_space(trial).items():
            # Other names are for `model_init`.
            if hasattr(self.user_args, name):
                setattr(self.user_args, name, value)
                setattr(self.args, name, value)
        self.user_args.validate_values()

    def _renew_model(self, trial: Any) -> None:
        set_seed(self.user_args.seed)
        self.model = self._create_module_from_model_init(trial).to(self.args.device)
        self.model_wrapped = self.model
        self.processing_class = self.callback_handler.processing_class = self.main_model.tokenizer
        self.optimizer = None
        self.lr_scheduler: Any = None
        # A trial may have changed `gradient_accumulation_steps`.
        self.create_accelerator_and_postprocess()
        self.micro_batcher = MicroBatcher(self.model, self.user_args, self.accelerator)
        self.finalize_module(self.model)

    def _synchronize_arguments(self) -> None:
        """Copy to `user_args` what the caller has changed on `args`, and restore the values that the loop needs."""
        for name, value in vars(self.args).items():
            if value is not self._args_snapshot.get(name, value):
                setattr(self.user_args, name, value)
        self.args.__dict__.update(get_loop_overrides(self.user_args, self.schedule))
        self._args_snapshot = dict(vars(self.args))

    def _create_schedule(self, affordable_size: int | None = None) -> TrainingSchedule:
        multiplier = self.learning_rate_multiplier
        return create_schedule(self.user_args, self.main_model, self.primary_task, affordable_size, multiplier)

    def _create_batch_sampler(self) -> BatchSampler:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        schedule = self.schedule
        return BatchSampler(
            self.tasks, schedule.global_batch_size, schedule.counts_pairs, seed, self.max_tasks_per_step
        )

    def _resume_run(self, checkpoint: Path) -> Path:
        """Load the checkpoint's weights and progress, and return its path in the output directory."""
        self.schedule, self.history = CheckpointStore.read_progress(checkpoint)
        stored_values = {
            "max_steps": (self.schedule.requested_steps, self.schedule.max_steps),
            "learning_rate": (self.schedule.learning_rate,),
        }
        for name, values in stored_values.items():
            if (value := getattr(self.user_args, name)) not in (None, -1, *values):
                raise UserError(
                    f"{checkpoint} belongs to a run with {name}={values[0]}, not {value}, and resumes only with that "
                    "value. To start a new schedule from its weights, pass it as `model` instead."
                )
        self.batch_sampler = self._create_batch_sampler()
        self._load_from_checkpoint(str(checkpoint))
        imported_checkpoint = processes.on_main(lambda: self.checkpoint_store.import_checkpoint(checkpoint))
        _, self.history = CheckpointStore.read_progress(imported_checkpoint)
        log.info("Resuming from step %d of %d.", self.history.step, self.schedule.max_steps)
        return imported_checkpoint

    def _start_run(self) -> None:
        processes.on_main(self.checkpoint_store.archive_checkpoints)
        if self.history.step:
            self.optimizer = self._user_optimizer
        self.schedule = self._create_schedule()
        self.history = TrainingHistory(greater_is_better=self.user_args.prefers_higher_scores)
        self.state = TrainerState()
        self.batch_sampler = self._create_batch_sampler()
        if self.dev_size and not self.main_model.spec.manifest.untrained:
            self._evaluate_baseline()
        if seconds_left := self._seconds_left:
            step_seconds = self._estimate_step_seconds()
            affordable_steps = processes.on_main(
                lambda: count_affordable_steps(0.9 * seconds_left(), step_seconds, self.history, 1e9)
            )
            self.schedule = self._create_schedule(affordable_steps * self.schedule.global_batch_size)
            self.batch_sampler = self._create_batch_sampler()
        max_evaluations = processes.on_main(lambda: count_affordable_evaluations(self._seconds_left, self.history))
        set_schedule_intervals(
            self.schedule, self.user_args, self.main_model, self.primary_task, self.dev_size, max_evaluations
        )
        if self.history.dev_scores:
            self._save_checkpoint()

    def _evaluate_baseline(self) -> None:
        metrics = self._evaluate_dev("Baseline model")
        self.history.dev_scores.append((0, metrics[self.user_args.selection_metric]))

    def _estimate_step_seconds(self) -> float:
        if self.args.gradient_checkpointing or self.user_args.fsdp:
            # A trial pass runs without either, and might not fit in memory. The first steps correct this estimate.
            return self.history.evaluation_seconds / 10 + 1e-3
        start_time = time.perf_counter()
        self.micro_batcher.run_trial_pass(self.batch_sampler)
        pass_seconds = time.perf_counter() - start_time
        return pass_seconds * self.args.gradient_accumulation_steps * self.micro_batcher.micro_batch_count

    def _run_training_loop(self, checkpoint: Path | None, trial: Any) -> TrainOutput:
        if self.history.finished:
            return TrainOutput(self.history.step, float("nan"), {})
        self._synchronize_arguments()
        if self.dev_size:
            # For callbacks such as EarlyStoppingCallback. The control callback decides when to evaluate.
            self.args.eval_strategy = IntervalStrategy.STEPS
            self.args.eval_steps = self.schedule.eval_steps
        allows_rescheduling = all(extension.allows_rescheduling for extension in self.extensions)
        uses_default_scheduler = self.user_args.uses_default_scheduler and self._user_scheduler is None
        self._control_callback = TrainingControlCallback(
            self.user_args,
            self.schedule,
            self.history,
            self.batch_sampler,
            pop_loss=self.micro_batcher.pop_loss,
            has_dev=self.dev_size > 0,
            seconds_left=self._seconds_left,
            may_reschedule=allows_rescheduling and uses_default_scheduler,
        )
        with ExitStack() as stack:
            progress_callback = StderrProgressCallback()
            stack.callback(progress_callback.close)
            for callback in (self._control_callback, progress_callback):
                self.add_callback(callback)
                stack.callback(self.remove_callback, callback)
            for model in self.models.values():
                stack.enter_context(model.architecture.override_dropout(self.user_args.dropout))
            stack.enter_context(self._control_callback.catch_signals())
            stack.callback(setattr, self, "is_in_train", False)
            self._hidden_attributes = stack.enter_context(ExitStack())
            for name in _HIDDEN_FROM_TRAIN_SETUP:
                self._hidden_attributes.callback(setattr, self, name, getattr(self, name))
                setattr(self, name, None)
            return super().train(str(checkpoint) if self.history.step else None, trial)

    def _select_checkpoint(self) -> CheckpointSelection:
        history = self.history
        if history.best is None:
            return CheckpointSelection("last", history.step)
        if not self.user_args.load_best_model_at_end:
            last_score = history.dev_scores[-1][1] if history.is_step_evaluated else None
            return CheckpointSelection("last", history.step, last_score)
        best_step, best_score = history.best
        average_file = self.checkpoint_store.get_path(history.step) / AVERAGE_WEIGHTS_NAME
        if len(history.trained_scores) > 1 and average_file.exists():
            self.model.load_trained_state(average_file)
            average_score = self._evaluate_dev("Average of the last checkpoints")[self.user_args.selection_metric]
            if history.rank_score(average_score) > history.rank_score(best_score):
                return CheckpointSelection("average", history.step, average_score)
        self.model.load_trained_state(self.checkpoint_store.get_path(best_step) / WEIGHTS_NAME)
        return CheckpointSelection("checkpoint" if best_step else "start", best_step, best_score)

    def _update_best_state(self) -> None:
        """Set the `best_*` fields of `state`. Unlike in Transformers, the baseline and the average are candidates."""
        if self.history.best is None:
            return
        step, score = self.history.best
        if self.selection and self.selection.kind == "average":
            step = self.selection.step
            score = self.selection.score or 0.0
        self.state.best_metric = score
        self.state.best_global_step = step
        self.state.best_model_checkpoint = str(self.checkpoint_store.get_path(step))

    # Evaluation.

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
        num_beams: int | None = None,
        **gen_kwargs: Any,
    ) -> Metrics:
        """Return chrF, chrF++ and BLEU against the raw references, the loss, and the results of `compute_metrics`.

        During training, only one of the three sacreBLEU metrics is computed.

        Args:
            eval_dataset (`Dataset`, `list[dict]`, a dictionary of these, or `str`, *optional*):
                Defaults to the trainer's `eval_dataset`. A string names one of its entries.
            ignore_keys (`list[str]`, *optional*):
                Unused, because evaluation decodes texts.
            metric_key_prefix (`str`, *optional*, defaults to `"eval"`):
                The prefix of the metric names.
            num_beams (`int`, *optional*):
                The beam size. Defaults to `args.generation_num_beams`, or else to 1.
            gen_kwargs:
                Other generation arguments raise `UserError`.
        """
        if self.is_in_train and eval_dataset is None:
            metrics = self._evaluate_dev(f"Step {self.history.step}")
            score = metrics[self.user_args.selection_metric]
            self._control_callback.record_score(score, self.control, self._get_early_stopping_patience())
        else:
            datasets = self._resolve_eval_sets(eval_dataset)
            evaluator = self._create_evaluator(num_beams, gen_kwargs)
            metrics = merge_metrics(
                {name: self.predict_dataset(data, evaluator).metrics for name, data in datasets.items()}
            )
        metrics = add_metric_prefix(metric_key_prefix, metrics)
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _resolve_eval_sets(self, eval_dataset: Any) -> dict[str, Any]:
        default_sets = name_eval_sets(self.eval_dataset)
        if isinstance(eval_dataset, str):
            if eval_dataset not in default_sets:
                raise UserError(f"The trainer's `eval_dataset` has no entry {eval_dataset!r}. Pass a dataset.")
            eval_dataset = default_sets[eval_dataset]
        if datasets := name_eval_sets(eval_dataset) or default_sets:
            return datasets
        raise UserError("There is nothing to evaluate on. Pass an `eval_dataset`.")

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: Any = None,
        metric_key_prefix: str = "test",
        num_beams: int | None = None,
        **gen_kwargs: Any,
    ) -> PredictionOutput:
        """Translate `test_dataset`. In the result, `predictions` and `label_ids` are texts.

        Args:
            test_dataset (`Dataset` or `list[dict]`):
                Parallel data with a `translation` column.
            ignore_keys (`list[str]`, *optional*):
                Unused, because evaluation decodes texts.
            metric_key_prefix (`str`, *optional*, defaults to `"test"`):
                The prefix of the metric names.
            num_beams (`int`, *optional*):
                The beam size. Defaults to `args.generation_num_beams`, or else to 1.
            gen_kwargs:
                Other generation arguments raise `UserError`.
        """
        output = self.predict_dataset(test_dataset, self._create_evaluator(num_beams, gen_kwargs))
        return output._replace(metrics=add_metric_prefix(metric_key_prefix, output.metrics))

    def _create_evaluator(self, num_beams: int | None = None, gen_kwargs: Collection[str] = ()) -> Evaluator:
        if gen_kwargs:
            raise UserError(
                f"Evaluation takes `num_beams`, but not {', '.join(gen_kwargs)}; the output length is automatic. "
                "For other settings, call `trainer.model.generate`."
            )
        if num_beams is not None and num_beams < 1:
            raise UserError(f"`num_beams` must be at least 1, got {num_beams}.")
        self.model.sync_embeddings()
        return Evaluator(
            networks=self.model.networks,
            manifest=self._get_current_manifest(MAIN_MODEL),
            scratch_directory=self.checkpoint_store.directory,
            num_beams=num_beams or self.args.generation_num_beams or 1,
            computes_loss=self.args.compute_eval_loss or self.user_args.selection_metric.endswith("loss"),
            compute_metrics=self.compute_metrics,
            show_progress=not self.args.disable_tqdm,
        )

    def _get_current_manifest(self, model_name: str) -> Manifest:
        """A model's own manifest is only updated after training, because the baseline may be selected."""
        manifest = self.models[model_name].spec.manifest
        return self.update_manifest(manifest, model_name) if self.history.step and not self.selection else manifest

    def _evaluate_dev(self, title: str) -> Metrics:
        start_time = time.perf_counter()
        self._check_weights()
        metrics = self.compute_dev_metrics(self._create_evaluator())
        self.history.evaluation_seconds = time.perf_counter() - start_time
        validation.validate_selection_metric(self.user_args, metrics)
        name = self.user_args.selection_metric
        log.info("%s: %s %.*f", title, self.dev_metric_label, 1 if name in METRICS else 3, metrics[name])
        return metrics

    def _get_early_stopping_patience(self) -> int:
        if not all(extension.allows_early_stopping for extension in self.extensions):
            return 0
        if self.user_args.early_stopping_patience is not None:
            return self.user_args.early_stopping_patience
        return self._default_patience if self.user_args.load_best_model_at_end else 0

    def _check_weights(self) -> None:
        """A step with a finite loss can still produce NaN weights, which must be neither evaluated nor saved."""
        if not all(tensor.sum().isfinite() for tensor in self.model.get_trained_state().values()):
            raise create_divergence_error(self.history.step, self.schedule, self.args)

    # Saving.

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Save a plain Transformers model, with the full vocabulary, LoRA merged and the trained direction set."""
        self.model.sync_embeddings()
        processes.on_main(lambda: save_model_into(self.main_model, Path(output_dir or self.args.output_dir)))

    def _save_full_models(self, directory: Path) -> None:
        """Save the main model as `directory/model`, where `Translator` finds it, and each other as `NAME-model`."""
        for name, model in self.models.items():
            manifest = model.spec.manifest
            model.spec.manifest = self._get_current_manifest(name)
            try:
                model.save(directory / ("model" if name == MAIN_MODEL else f"{name}-model"))
            finally:
                model.spec.manifest = manifest

    def _save_average_model(self, directory: Path) -> None:
        with whole(directory) as partial_directory:
            self._save_full_models(partial_directory)

    def create_model_card(self) -> None:
        """Write the model card that `push_to_hub` uploads into `output_dir`."""
        card = render_model_card(self.main_model.spec, ".")
        processes.on_main(lambda: write_text(Path(self.args.output_dir, MODEL_CARD_FILE), card))

    def push_to_hub(self, commit_message: str | None = None, *, token: str | None = None) -> str:
        """Upload only the model and its card to `hub_model_id`, which is private unless `hub_private_repo=False`."""
        self.model.sync_embeddings()
        return processes.on_main(lambda: push_model(self.main_model, self.args, commit_message, token))

    # Public hooks of the Transformers loop.

    def get_train_dataloader(self) -> Any:
        self._last_logged_step = self.history.step
        self.micro_batcher.reset_losses()
        self.model.collect_metrics()
        return _EndlessDataLoader()

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list, Tensor]:
        self._control_callback.step_start_time = time.perf_counter()
        with self.accelerator.autocast():
            for extension in self.extensions:
                extension.on_step_begin(self.batch_sampler, self.schedule, self.history)
        return self.micro_batcher.begin_step(self.batch_sampler, self.state.global_step, num_batches)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        return self.micro_batcher.run_shard(model, inputs, num_items_in_batch, super().training_step)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        return self.micro_batcher.record_loss(*self.micro_batcher.run_forward(model, inputs, num_items_in_batch))

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def get_optimizer_cls_and_kwargs(self, args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        optimizer_class, options = super().get_optimizer_cls_and_kwargs(args, model)
        is_adamw = optimizer_class is torch.optim.AdamW
        if is_adamw and CompactAdamW.is_suitable(self.get_num_trainable_parameters(), options["betas"]):
            return CompactAdamW, options
        return optimizer_class, options

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and self.user_args.uses_default_scheduler:
            # A function, because LambdaLR would copy the attributes of any other callable into its state.
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                optimizer or self.optimizer, lambda step: self.schedule.get_learning_rate_factor(step)
            )
            self._created_lr_scheduler = True
        return super().create_scheduler(self.schedule.max_steps, optimizer)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs["tokens_per_second"] = self.history.tokens / self.history.seconds
            sums = self.accelerator.reduce(self.micro_batcher.objective_losses, "sum")
            means = sums / (self.history.step - self._last_logged_step)
            if len(means) > 1:
                logs |= {f"loss_{name}": mean for name, mean in zip(self.model.objectives, means.tolist(), strict=True)}
            logs |= self.model.collect_metrics()
            self._last_logged_step = self.history.step
            self.micro_batcher.objective_losses = 0.0
        super().log(logs, start_time)

    # Private hooks of the Transformers loop. tests/training/test_transformers_hooks.py checks their signatures.

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._hidden_attributes.close()
        run_loop = partial(super()._inner_training_loop, *args, **kwargs)
        with select_attention_kernels(self.args.device):
            if self.user_args.fsdp and fsdp.can_shard(self.model):
                return self._run_with_fsdp(run_loop)
            if self.user_args.fsdp:
                log.warning("FSDP does not work with this model or method, so each process keeps all weights (DDP).")
            overrides_loss = type(self).compute_loss is not TranslationTrainer.compute_loss
            if not self.micro_batcher.can_use_graphs(f"{type(self).__name__}.compute_loss" if overrides_loss else None):
                return run_loop()
            try:
                with self.micro_batcher.use_graphs(self.args.mixed_precision):
                    return run_loop()
            finally:
                self.model_wrapped = self.model

    def _run_with_fsdp(self, run_loop: Callable[[], Any]) -> Any:
        wrapper = self._fsdp_wrapper = fsdp.FsdpWrapper(self.model, self.accelerator.autocast)
        try:
            output = run_loop()
            wrapper.unshard()
        finally:
            wrapper.unshard(gather=False)
            self._fsdp_wrapper = None
            self.optimizer = None
            self.model_wrapped = self.model
        return output

    def _wrap_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self.micro_batcher.graphed_module:
            return self.micro_batcher.graphed_module
        is_unwrapped = model is self.model and not hasattr(model, "_original_forward")
        if not self._fsdp_wrapper and processes.get_world_size() > 1 and is_unwrapped:
            # Under DDP, a process cannot retry in the middle of a step, so the micro-batch count is found now.
            weight_copies = _DDP_WEIGHT_COPIES + (1 if isinstance(self.optimizer, CompactAdamW) else 2)
            reserved_floats = int(weight_copies * self.get_num_trainable_parameters())
            self.micro_batcher.run_trial_pass(self.batch_sampler, reserved_floats)
            self.model.collect_metrics()
        self.micro_batcher.synchronize_micro_batch_count()
        return self._fsdp_wrapper or super()._wrap_model(model, *args, **kwargs)

    def _clip_grad_norm(self, model: Any) -> Tensor:
        if not self.micro_batcher.graphed_module:
            return super()._clip_grad_norm(model)
        self.accelerator.unscale_gradients()
        return self.micro_batcher.graphed_module.gradients.clip_norm(self.args.max_grad_norm)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        reads_weights = self.control.should_evaluate or self.control.should_save
        with self._fsdp_wrapper.gather_parameters() if self._fsdp_wrapper and reads_weights else nullcontext():
            super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: Any = None, trial: Any = None) -> None:
        start_time = time.perf_counter()
        self._check_weights()
        self._update_best_state()
        states = self._collect_optimization_states() if self.history.step else {}
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                self.state.stateful_callbacks[type(callback).__name__] = callback.state()
        processes.on_main(
            lambda: self.checkpoint_store.save(
                self.schedule,
                self.history,
                self.model.get_trained_state(),
                states,
                self._write_checkpoint_extras,
                self.user_args.keeps_average,
                get_save_interval(self.user_args, self.schedule, self.batch_sampler),
                self.user_args.save_total_limit,
            )
        )
        self.history.saving_seconds = time.perf_counter() - start_time

    def _write_checkpoint_extras(self, directory: Path) -> None:
        self.state.save_to_json(str(directory / TRAINER_STATE_NAME))
        if self.user_args.save_full_model:
            self.model.sync_embeddings()
            self._save_full_models(directory)

    def _collect_optimization_states(self) -> dict[str, Any]:
        owners = {
            OPTIMIZER_NAME: self.optimizer,
            SCHEDULER_NAME: self.lr_scheduler,
            SCALER_NAME: self.accelerator.scaler,
        }
        states = {name: owner.state_dict() for name, owner in owners.items() if owner}
        if self._fsdp_wrapper:
            states[OPTIMIZER_NAME] = fsdp.gather_optimizer_state(self.optimizer)
        return states

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.model.load_trained_state(Path(resume_from_checkpoint, WEIGHTS_NAME))

    def _load_best_model(self) -> None:
        """`train` selects the weights after the loop."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not (self._fsdp_wrapper and checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        # Transformers would first load the full state onto every GPU.
        load_state = partial(torch.load, map_location="cpu", weights_only=True, mmap=True)
        optimizer_state = load_state(Path(checkpoint, OPTIMIZER_NAME))
        self.optimizer.load_state_dict(fsdp.shard_optimizer_state(self.optimizer, optimizer_state))
        self.lr_scheduler.load_state_dict(load_state(Path(checkpoint, SCHEDULER_NAME)))

    def _load_scaler(self, checkpoint: str | None) -> None:
        """A run that started in fp16 may resume on hardware that needs no loss scaling."""
        if self.accelerator.scaler:
            super()._load_scaler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Checkpoints hold no random state, because every seed derives from the step."""
