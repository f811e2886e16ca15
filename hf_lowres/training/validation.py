"""Checks of the arguments and the data that run before training."""

from collections.abc import Collection

import torch
from transformers import Trainer, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from hf_lowres.errors import UserError, summarize_error
from hf_lowres.metrics.scores import METRICS
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.progress import log
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.extensions.factory import create_extensions
from hf_lowres.training.freezing import find_frozen_parameters

LORA_WITH_ENCODER_MESSAGE = "training.lora would freeze the projection from the pretrained encoder. Remove it."


def validate_arguments(
    args: TranslationArguments, model: LoadedModel, metric_names: Collection[str] | None = tuple(METRICS)
) -> None:
    """Raise `UserError` if `args` contradict each other, `model` or the device.

    Args:
        args (`TranslationArguments`):
            The arguments to check.
        model (`LoadedModel`):
            A model that they will train.
        metric_names (`Collection[str]` or `None`, *optional*):
            The allowed values of `metric_for_best_model`, by default those of a recipe. `None` allows any.
    """
    if metric_names is not None:
        validate_selection_metric(args, metric_names)
    find_frozen_parameters(model.architecture, args.freeze)
    for extension in create_extensions(args):
        extension.validate_arguments(model)
    if args.lora and model.spec.manifest.reader:
        raise UserError(LORA_WITH_ENCODER_MESSAGE)
    if args.fp16 and not model.architecture.supports_fp16:
        raise UserError("T5 overflows in fp16, and its loss becomes NaN. Remove training.fp16, or use training.bf16.")
    if args.fp16 and args.device.type == "cpu":
        raise UserError("training.fp16 needs a GPU. Remove it, or use training.bf16.")
    if args.fsdp and args.world_size == 1:
        raise UserError(
            "training.fsdp would have no effect in one process. Remove it, or start several with `accelerate launch`."
        )
    try:
        for callback_class in get_reporting_integration_callbacks(args.report_to):
            callback_class()
        Trainer.get_optimizer_cls_and_kwargs(args, model.model)
        if not args.uses_default_scheduler:
            dummy_optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate or 1e-4)
            get_scheduler(args.lr_scheduler_type, dummy_optimizer, 1, 10, dict(args.lr_scheduler_kwargs or {}))
    except (ValueError, TypeError, ImportError, RuntimeError) as error:
        raise UserError(
            f"Bad training options (report_to, optim or lr_scheduler_*): {summarize_error(error)}."
        ) from error


def validate_selection_metric(args: TranslationArguments, metric_names: Collection[str]) -> None:
    if args.selection_metric not in metric_names:
        raise UserError(
            f"training.metric_for_best_model must be one of {', '.join(metric_names)}, got {args.selection_metric!r}."
        )


def warn_about_data_loss(task: Task) -> None:
    """Log a warning for overlong pairs and for characters that the tokenizer does not cover."""
    if task.overlong_indices:
        message = "Skipped %d pairs that are longer than the model's %d tokens."
        log.warning(message, len(task.overlong_indices), task.tokenizer.spec.max_tokens)
    if (fraction := task.compute_unknown_fraction()) >= 0.01:
        log.warning("%.0f%% of the pairs have characters that this model's tokenizer does not cover.", 100 * fraction)
