"""A recurrent language model over a translation model's token ids, with a deep fusion gate (Gulcehre et al., 2015)."""

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from hf_lowres.errors import UserError, summarize_error
from hf_lowres.models.manifest import LANGUAGE_MODEL_FILE

_HIDDEN_SIZE = 256
_DROPOUT = 0.3


class LanguageModel(nn.Module):
    """A GRU with tied embeddings over a subset of the vocabulary.

    The buffer `slots` maps each token id to an embedding index, and `is_rare` marks the domain-specific token ids.

    Args:
        known_ids: The token ids that get an embedding each. All others share the last one.
        vocabulary_size: The number of embedding rows of the translation model.
        decoder_hidden_size: The hidden size of the translation model's decoder.
    """

    slots: Tensor
    is_rare: Tensor

    def __init__(self, known_ids: np.ndarray, vocabulary_size: int, decoder_hidden_size: int) -> None:
        super().__init__()
        slots = torch.full((vocabulary_size,), len(known_ids))
        slots[known_ids] = torch.arange(len(known_ids))
        self.register_buffer("slots", slots)
        self.register_buffer("is_rare", torch.zeros(vocabulary_size, dtype=torch.bool))
        self.table = nn.Embedding(len(known_ids) + 1, _HIDDEN_SIZE)
        self.cells = nn.GRU(_HIDDEN_SIZE, _HIDDEN_SIZE, batch_first=True)
        self.bias = nn.Parameter(torch.zeros(len(known_ids) + 1))
        self.gate = nn.Linear(_HIDDEN_SIZE, 1)
        self.link = nn.Linear(_HIDDEN_SIZE, decoder_hidden_size, bias=False)
        nn.init.normal_(self.table.weight, std=_HIDDEN_SIZE**-0.5)
        nn.init.zeros_(self.link.weight)

    def compute_states(self, ids: Tensor, initial_states: Tensor | None = None) -> Tensor:
        """Run the GRU.

        Args:
            ids: Token ids of shape `(batch_size, length)`.
            initial_states: The states to continue from, of shape `(batch_size, hidden_size)`.

        Returns:
            Hidden states of shape `(batch_size, length, hidden_size)`.
        """
        embeddings = dropout(self.table(self.slots[ids]) * _HIDDEN_SIZE**0.5, _DROPOUT, self.training)
        return self.cells(embeddings, None if initial_states is None else initial_states.unsqueeze(0))[0]

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return logits indexed by slot."""
        return linear(dropout(states, _DROPOUT, self.training), self.table.weight, self.bias).float()

    def compute_log_probabilities(self, states: Tensor) -> Tensor:
        """Return log-probabilities by token id. Each unknown id gets its slot's full mass, so names stay possible."""
        return self.compute_logits(states).log_softmax(dim=-1)[..., self.slots]

    def compute_fusion_states(self, states: Tensor) -> Tensor:
        """Return W g h with g = σ(v·h + b), which is added to the decoder state before the output layer."""
        return self.link(self.gate(states).sigmoid() * states)

    def to_bytes(self) -> bytes:
        return save({name: tensor.cpu().contiguous().clone() for name, tensor in self.state_dict().items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> "LanguageModel":
        try:
            tensors = load(content)
            model = cls(np.arange(len(tensors["bias"]) - 1), len(tensors["slots"]), len(tensors["link.weight"]))
            model.load_state_dict(tensors)
        except Exception as error:  # The exception type depends on how the file is corrupted.
            raise UserError(f"{LANGUAGE_MODEL_FILE} is damaged ({summarize_error(error)}). Restore it.") from error
        return model.eval()
