"""A second encoder, whose states are added to those of the first: output = first(x) + λ second(x)."""

import copy
from pathlib import Path
from typing import Any

from safetensors.torch import load_model, save_model

from hf_lowres.models.model_directory import SECOND_ENCODER_FILE


def _add_second_encoder_states(encoder: Any, args: Any, kwargs: Any, output: Any) -> Any:
    if encoder.partner is not None:
        output.last_hidden_state = output[0] + encoder.partner_weight * encoder.partner(*args, **kwargs)[0]
    return output


def attach_second_encoder(encoder: Any, second_encoder: Any, weight: float) -> None:
    """Add a second encoder through a forward hook.

    Args:
        encoder: The model's encoder.
        second_encoder: Copied, with its embeddings, into the submodule `encoder.partner`. `None` removes it.
        weight: λ, the factor of the second encoder's states.
    """
    needs_hook = not hasattr(encoder, "partner")
    encoder.partner = copy.deepcopy(second_encoder)
    encoder.partner_weight = weight
    if needs_hook:
        encoder.register_forward_hook(_add_second_encoder_states, with_kwargs=True)


def load_second_encoder(encoder: Any, model_directory: Path, weight: float) -> None:
    attach_second_encoder(encoder, encoder, weight)
    load_model(encoder.partner, model_directory / SECOND_ENCODER_FILE)


def save_second_encoder(encoder: Any, model_directory: Path) -> None:
    save_model(encoder.partner, str(model_directory / SECOND_ENCODER_FILE))
