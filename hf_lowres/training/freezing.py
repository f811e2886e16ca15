"""Selection of parameters to freeze, by group names that are the same for every architecture."""

import re
from collections.abc import Sequence
from fnmatch import fnmatch

from torch import nn

from hf_lowres.errors import UserError
from hf_lowres.models.architectures.architecture_spec import ArchitectureSpec


def _group_parameters(architecture: ArchitectureSpec) -> dict[str, list[nn.Parameter]]:
    embeddings = [*(stack.embed_tokens.weight for stack in architecture.stacks), architecture.model.lm_head.weight]
    embedding_ids = set(map(id, embeddings))
    groups = {"embeddings": embeddings}
    for stack_name, stack in (("encoder", architecture.encoder), ("decoder", architecture.decoder)):
        groups[stack_name] = [
            parameter
            for name, parameter in stack.named_parameters()
            if not name.startswith("reader.") and id(parameter) not in embedding_ids
        ]
        for layer_number, layer in enumerate(architecture.get_layers(stack), 1):
            groups[f"{stack_name}.{layer_number}"] = list(layer.parameters())
    groups["cross-attention"] = [
        parameter for name, parameter in architecture.decoder.named_parameters() if architecture.cross_attention in name
    ]
    return groups


def _expand_layer_range(selector: str) -> list[str]:
    """Return the group names of a range such as `encoder.1-3`, or the lowercased `selector` itself."""
    if match := re.fullmatch(r"(\w+)\.(\d{1,3})-(\d{1,3})", selector):
        return [f"{match[1].lower()}.{layer_number}" for layer_number in range(int(match[2]), int(match[3]) + 1)]
    return [selector.lower()]


def find_frozen_parameters(architecture: ArchitectureSpec, selectors: str | Sequence[str] | None) -> list[nn.Parameter]:
    """Return the parameters that the `freeze` argument selects.

    Args:
        architecture: The model.
        selectors: A list or a comma-separated string. Each entry is a group name, a layer range such as `encoder.1-3`,
            or a glob pattern for parameter names.

    Raises:
        UserError: If an entry matches nothing, or if no trainable parameter would remain.
    """
    if isinstance(selectors, str):
        selectors = selectors.split(",")
    groups = _group_parameters(architecture)
    frozen = []
    for selector in filter(None, map(str.strip, selectors or ())):
        group_names = _expand_layer_range(selector)
        if group_names and all(name in groups for name in group_names):
            frozen += [parameter for name in group_names for parameter in groups[name]]
            continue
        matches = [parameter for name, parameter in architecture.model.named_parameters() if fnmatch(name, selector)]
        if not matches:
            raise UserError(f"training.freeze: the model has no '{selector}'. Its parts are {', '.join(groups)}.")
        frozen += matches
    is_fully_frozen = {id(parameter) for group in groups.values() for parameter in group} <= set(map(id, frozen))
    if is_fully_frozen and not getattr(architecture.encoder, "reader", None):
        raise UserError("training.freeze selects all parameters, which leaves nothing to train.")
    return frozen
