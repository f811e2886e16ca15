"""The classifier that predicts a source's domain from its mean encoder state."""

import json
from collections.abc import Sequence

import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

from hf_lowres.errors import UserError, summarize_error
from hf_lowres.models.manifest import DOMAIN_HEAD_FILE


class DomainHead(nn.Module):
    """A linear classifier. It normalizes its input, so that one learning rate suits encoder states of any scale.

    Args:
        hidden_size: The size of an encoder state.
        domains: The class names, in the order of the logits.
    """

    def __init__(self, hidden_size: int, domains: Sequence[str]) -> None:
        super().__init__()
        self.domains = list(domains)
        self.weight = nn.Parameter(torch.zeros(len(domains), hidden_size))
        self.bias = nn.Parameter(torch.zeros(len(domains)))

    def forward(self, states: Tensor) -> Tensor:
        return linear(layer_norm(states, states.shape[-1:]), self.weight, self.bias).float()

    def to_bytes(self) -> bytes:
        encoded_names = torch.tensor(list(json.dumps(self.domains).encode()), dtype=torch.uint8)
        return save({name: tensor.cpu() for name, tensor in self.state_dict().items()} | {"domains": encoded_names})

    @classmethod
    def from_bytes(cls, content: bytes) -> "DomainHead":
        try:
            tensors = load(content)
            head = cls(tensors["weight"].shape[1], json.loads(bytes(tensors.pop("domains").tolist())))
            head.load_state_dict(tensors)
        except Exception as error:  # The exception type depends on how the file is corrupted.
            raise UserError(
                f"{DOMAIN_HEAD_FILE} is damaged ({summarize_error(error)}). Restore it, or delete it."
            ) from error
        return head
