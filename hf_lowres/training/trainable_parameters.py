"""Selecting the parameters that training changes, and handing them to a user's optimizer."""

import copy
from collections.abc import Collection
from typing import Any

from torch import nn

from hf_lowres.errors import UserError
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.freezing import find_frozen_parameters
from hf_lowres.training.training_module import TrainingModule

DEFAULT_LORA_RANK = 16


def select_trainable_parameters(model: LoadedModel, args: TranslationArguments, peft_config: Any = None) -> None:
    """Apply `peft_config` or `args.lora`, and `args.freeze`, to `model`."""
    if peft_config is not None:
        _apply_peft_config(model, args, peft_config)
    elif args.lora and not model.has_adapter:
        model.add_lora(DEFAULT_LORA_RANK if args.lora is True else int(args.lora))
    for parameter in find_frozen_parameters(model.architecture, args.freeze):
        parameter.requires_grad_(False)


def _apply_peft_config(model: LoadedModel, args: TranslationArguments, peft_config: Any) -> None:
    from peft import LoraConfig, get_peft_model
    from peft.tuners.tuners_utils import check_target_module_exists

    if not isinstance(peft_config, LoraConfig):
        raise UserError(f"`peft_config` must be a LoraConfig, got {type(peft_config).__name__}.")
    if args.lora or model.has_adapter or model.spec.manifest.reader:
        raise UserError(
            "`peft_config` does not combine with training.lora, a PEFT model, language adapters or a pretrained "
            "encoder. Remove one of them."
        )
    config = copy.deepcopy(peft_config)
    config.target_modules = config.target_modules or set(model.architecture.lora_targets)
    embedding_names = [
        name for name, module in model.model.named_modules() if isinstance(module, nn.Embedding) or name == "lm_head"
    ]
    targets_embeddings = any(check_target_module_exists(config, name) for name in embedding_names)
    if targets_embeddings or config.modules_to_save or config.trainable_token_indices:
        raise UserError(
            "`peft_config` must not have `modules_to_save`, `trainable_token_indices` or embeddings among its "
            "`target_modules`. Remove them: the trainer itself trains the embedding rows that it adds."
        )
    try:
        model.model = get_peft_model(model.model, config)
    except ValueError as error:
        raise UserError(f"`peft_config` does not fit the model: {error}") from error


def extend_optimizer(optimizer: Any, module: TrainingModule, user_parameters: Collection[nn.Parameter]) -> None:
    """Add the trained parameters that the trainer has created to the first group of a user's optimizer.

    Args:
        optimizer (`torch.optim.Optimizer`):
            Created over some or all of `user_parameters`.
        module (`TrainingModule`):
            The trainer's module.
        user_parameters (`Collection[nn.Parameter]`):
            The models' parameters when they were passed. One that `optimizer` omits stays untrained, and so does the
            working vocabulary if it omits the embedding matrix.
    """
    optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if optimized.isdisjoint(user_parameters):
        raise UserError(
            "`optimizers` holds none of the model's parameters. Create it from the model object that you pass."
        )
    omitted = set(user_parameters) - optimized
    for network in module.networks.values():
        embeddings = network.loaded_model.model.get_input_embeddings().weight
        if embeddings in omitted and embeddings.requires_grad:
            omitted.update(network.vocabulary.parameters())
    excluded = optimized | omitted
    with module.use_working_vocabulary():
        created = [
            parameter for parameter in module.parameters() if parameter.requires_grad and parameter not in excluded
        ]
    optimizer.param_groups[0]["params"] += created
