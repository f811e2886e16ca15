"""Default batch size, learning rate, warmup and length of training, derived from the model, the data and the device."""

import math
from dataclasses import dataclass
from typing import Any

from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.tasks import Task

# Applies even when the time budget is exhausted, because a run without an optimizer step has no result.
MIN_STEPS = 2
DEFAULT_EPOCHS = 6
_MAX_EVALUATION_COUNT = 10
# Translating a dev token costs about half as much as training on one, so evaluation takes about an eighth of a run.
_TRAINED_TOKENS_PER_EVALUATED_TOKEN = 4
# Field name to key in a checkpoint's progress.json.
_STORED_KEYS = {
    "global_batch_size": "update_size",
    "counts_pairs": "in_pairs",
    "learning_rate": "learning_rate",
    "requested_steps": "most_steps",
    "max_steps": "max_steps",
    "warmup_steps": "warmup_steps",
    "eval_steps": "eval_steps",
    "stop_at_step": "stop_at_step",
}


@dataclass
class TrainingSchedule:
    """The settings that determine a run's result. Checkpoints store them, so other hardware resumes the same run."""

    # Tokens (pairs if `counts_pairs`) in one optimizer step, over all processes and accumulation steps.
    global_batch_size: int
    counts_pairs: bool
    learning_rate: float
    # The length that the data or the user requires. `max_steps` is lower if the time budget is too short.
    requested_steps: int
    max_steps: int
    warmup_steps: int = 0
    eval_steps: int = 0
    stop_at_step: int | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "TrainingSchedule":
        return cls(**{name: stored[key] for name, key in _STORED_KEYS.items() if key in stored})

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items()}

    @property
    def decay_start(self) -> int:
        """The last step whose learning rate does not depend on `max_steps`, which may change until then."""
        return max(self.warmup_steps, self.max_steps // 3)

    def get_learning_rate_factor(self, step: int) -> float:
        """Return the factor after `step` finished steps: linear warmup, a constant phase, then linear decay."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        return min(1.0, max(0.0, (self.max_steps - step) / max(1, self.max_steps - self.decay_start)))

    def to_options(self, shard_count: int) -> dict[str, Any]:
        """Return the training options that repeat this run with `shard_count` processes × accumulation steps."""
        size_name = "per_device_train_batch_size" if self.counts_pairs else "batch_tokens"
        options = {size_name: max(1, self.global_batch_size // shard_count)}
        for name in ("learning_rate", "max_steps", "warmup_steps", "eval_steps", "stop_at_step"):
            if getattr(self, name) is not None:
                options[name] = getattr(self, name)
        return options


def create_schedule(
    args: TranslationArguments,
    model: LoadedModel,
    task: Task,
    affordable_size: int | None = None,
    learning_rate_multiplier: float = 1.0,
) -> TrainingSchedule:
    """Create a schedule without `warmup_steps` and `eval_steps`, which `set_schedule_intervals` derives from it.

    Args:
        args (`TranslationArguments`):
            The user's arguments. Values that are set there take precedence over the defaults.
        model (`LoadedModel`):
            The main model.
        task (`Task`):
            The task whose size defines an epoch.
        affordable_size (`int`, *optional*):
            The number of tokens (or pairs, if batches count pairs) that fit into the time budget.
        learning_rate_multiplier (`float`, *optional*, defaults to `1.0`):
            Multiplies the default learning rate.
    """
    shard_count = args.world_size * args.gradient_accumulation_steps
    if args.per_device_train_batch_size:
        epoch_size = int(len(task) / task.epoch_ratio)
        batch_size = args.per_device_train_batch_size * shard_count
    else:
        epoch_size = int(task.sizes.sum() / task.epoch_ratio)
        batch_tokens = args.batch_tokens or max(
            1, _get_default_batch_tokens(args, task, epoch_size, affordable_size) // shard_count
        )
        batch_size = batch_tokens * shard_count

    requested_steps = _count_requested_steps(args, model, steps_per_epoch=max(1.0, epoch_size / batch_size))
    max_steps = requested_steps
    if affordable_size is not None:
        max_steps = min(requested_steps, max(affordable_size // batch_size, MIN_STEPS))
    learning_rate = args.learning_rate
    if learning_rate is None:
        learning_rate = _get_default_learning_rate(args, model, task) * learning_rate_multiplier
        learning_rate = float(f"{min(learning_rate, 3e-3):.2g}")
    return TrainingSchedule(
        global_batch_size=batch_size,
        counts_pairs=bool(args.per_device_train_batch_size),
        learning_rate=learning_rate,
        requested_steps=requested_steps,
        max_steps=max_steps,
        stop_at_step=args.stop_at_step,
    )


def _get_default_batch_tokens(
    args: TranslationArguments, task: Task, epoch_tokens: int, affordable_tokens: int | None
) -> int:
    # Many small steps train better than a few large ones, until the optimizer's cost per step dominates.
    target_tokens = epoch_tokens // 50
    if affordable_tokens is not None:
        target_tokens = min(target_tokens, max(affordable_tokens // 300, 768))
    max_tokens = 2048 if args.device.type == "cpu" else 4096 * args.world_size
    # A sequence that is longer than the global batch would be trained on in several steps.
    min_tokens = int(task.sizes.max()) if args.documents else 0
    return max(min(max(target_tokens // 256 * 256, 512), max_tokens), min_tokens)


def _count_requested_steps(args: TranslationArguments, model: LoadedModel, steps_per_epoch: float) -> int:
    if args.max_steps > 0:
        return args.max_steps
    if args.num_train_epochs:
        return math.ceil(args.num_train_epochs * steps_per_epoch)
    if model.spec.manifest.untrained:
        return min(max(math.ceil(40 * steps_per_epoch), 1000), 100_000)
    epoch_count = 20 if model.spec.manifest.unfamiliar else DEFAULT_EPOCHS
    return min(max(math.ceil(epoch_count * steps_per_epoch), 60), 20_000)


def _get_default_learning_rate(args: TranslationArguments, model: LoadedModel, task: Task) -> float:
    manifest = model.spec.manifest
    hidden_size = model.model.config.d_model
    if manifest.untrained:
        learning_rate = 0.03 / math.sqrt(hidden_size)
    else:
        learning_rate = model.architecture.learning_rate_scale / hidden_size
    if args.lora or model.has_frozen_base or (manifest.unfamiliar and not manifest.untrained):
        return learning_rate * 4
    if task.sampling_ratio < 1 and not manifest.untrained:
        # Synthetic data adds information and lowers the risk of overfitting the real pairs.
        return learning_rate * 2
    return learning_rate


def set_schedule_intervals(
    schedule: TrainingSchedule,
    args: TranslationArguments,
    model: LoadedModel,
    task: Task,
    dev_size: int,
    max_evaluations: float,
) -> None:
    """Set `warmup_steps` and `eval_steps`.

    Args:
        schedule (`TrainingSchedule`):
            A result of `create_schedule`, changed in place.
        args (`TranslationArguments`):
            The user's arguments.
        model (`LoadedModel`):
            The main model.
        task (`Task`):
            The task whose size defines an epoch.
        dev_size (`int`):
            The number of sentences that one evaluation translates.
        max_evaluations (`float`):
            The number of evaluations that the time budget allows.
    """
    if args.warmup_steps is not None:
        schedule.warmup_steps = resolve_step_count(args.warmup_steps, schedule.max_steps)
    elif model.spec.manifest.untrained:
        schedule.warmup_steps = min(math.ceil(schedule.max_steps / 5), 2000)
    else:
        schedule.warmup_steps = min(math.ceil(schedule.max_steps / 15), 500)

    pair_count = len(task) / task.epoch_ratio
    pairs_per_step = min(pair_count, schedule.global_batch_size / (1 if schedule.counts_pairs else task.sizes.mean()))
    if args.eval_steps:
        schedule.eval_steps = resolve_step_count(args.eval_steps, schedule.max_steps)
    elif args.eval_strategy == "epoch":
        schedule.eval_steps = math.ceil(pair_count / pairs_per_step)
    elif args.eval_strategy == "no" or max_evaluations < 2:
        # Only the last step is evaluated, even if `max_steps` still grows.
        schedule.eval_steps = schedule.requested_steps
    else:
        affordable = schedule.max_steps * pairs_per_step / (_TRAINED_TOKENS_PER_EVALUATED_TOKEN * max(1, dev_size))
        evaluation_count = int(min(max(round(affordable), 1), max_evaluations, _MAX_EVALUATION_COUNT))
        schedule.eval_steps = math.ceil(schedule.max_steps / evaluation_count)


def resolve_step_count(value: float, total_steps: int) -> int:
    """Apply the Trainer's convention that a `value` below 1 is a fraction of `total_steps`."""
    return int(value) if value >= 1 else math.ceil(value * total_steps)
