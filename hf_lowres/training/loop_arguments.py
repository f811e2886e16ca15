"""The arguments that the Transformers training loop runs on, derived from the user's."""

import copy
from collections.abc import Sequence
from typing import Any

from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.runtime.precision import get_default_precision
from hf_lowres.training.schedule import TrainingSchedule


def get_loop_overrides(user_args: TranslationArguments, schedule: TrainingSchedule) -> dict[str, Any]:
    """Return the values under which the Transformers loop leaves batching, evaluation, saving and uploads to us."""
    return {
        "learning_rate": schedule.learning_rate,
        "warmup_steps": schedule.warmup_steps,
        "max_steps": schedule.requested_steps,
        "num_train_epochs": 1,
        "label_smoothing_factor": 0.0,
        "per_device_train_batch_size": user_args.per_device_train_batch_size or 1,
        "eval_strategy": IntervalStrategy.NO,
        "save_strategy": SaveStrategy.NO,
        "save_steps": 0,
        "eval_on_start": False,
        "metric_for_best_model": user_args.selection_metric,
        "greater_is_better": user_args.prefers_higher_scores,
        # At 1, the Transformers loop would delete the last checkpoint before its average is evaluated.
        "save_total_limit": None if user_args.save_total_limit == 1 else user_args.save_total_limit,
        "ignore_data_skip": True,
        "enable_jit_checkpoint": False,
        "include_num_input_tokens_seen": "no",
        "generation_config": None,
        "push_to_hub": False,
        "logging_nan_inf_filter": False,
        "fsdp": None,
        "torch_compile": False,
        "torch_compile_backend": None,
        "torch_compile_mode": None,
        "ddp_broadcast_buffers": bool(user_args.ddp_broadcast_buffers),
        # One process drives one GPU: DataParallel cannot split a packed batch.
        "_n_gpu": min(user_args.n_gpu, 1),
    }


def create_loop_arguments(
    user_args: TranslationArguments, schedule: TrainingSchedule, models: Sequence[LoadedModel]
) -> TranslationArguments:
    """Return a copy of `user_args` with the loop's overrides, and with the default precision for `models`."""
    args = copy.copy(user_args)
    args.__dict__.update(get_loop_overrides(user_args, schedule))
    # `Trainer.__init__` copies this into the main model's configuration.
    args.use_cache = models[0].model.config.use_cache
    if user_args.bf16 is None and user_args.mixed_precision == "no":
        may_use_fp16 = user_args.fp16 is None and all(model.architecture.supports_fp16 for model in models)
        hidden_size = max(model.model.config.d_model for model in models)
        args.mixed_precision = get_default_precision(args.device.type, hidden_size, may_use_fp16)
        args.bf16 = args.mixed_precision == "bf16"
        args.fp16 = args.mixed_precision == "fp16"
    return args
