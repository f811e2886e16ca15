"""Training of only those embedding rows that occur in the data, with a sampled softmax over the others."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

from hf_lowres.models.architectures.architecture_spec import ArchitectureSpec
from hf_lowres.training.runtime.fused_cross_entropy import compute_linear_cross_entropy
from hf_lowres.training.runtime.static_batch import pin_for_device

SAMPLED_ROW_COUNT = 1024


def _compute_gain(matrix: Tensor) -> float:
    """Return the factor by which added rows are divided in storage, which multiplies their effective learning rate.

    Adam's step size ignores a parameter's scale, and is negligible for T5's embeddings of magnitude 25. The factor is a
    power of two, so the division is exact.
    """
    return 2.0 ** round(math.log2(max(1.0, 2 * matrix.detach().std().item())))


def _create_index_map(token_ids: np.ndarray, vocabulary_size: int) -> np.ndarray:
    """Map each token id to its index in `token_ids`, or to -1."""
    index_map = np.full(vocabulary_size, -1)
    index_map[token_ids] = np.arange(len(token_ids))
    return index_map


class WorkingVocabulary(nn.Module):
    """Holds the used rows of each embedding matrix as separate, small parameters that replace the matrix in training.

    Token ids are unchanged, and the unused rows remain valid inputs. They also remain in the softmax, so that the model
    learns to keep their logits low: each step samples S of the U unused rows, and adds log(U / S) to their logits.

    Args:
        architecture: The model.
        used_ids: The token ids that occur in the data, or `None` for the full vocabulary.
        added_ids: The ids of added tokens. If the embeddings are frozen, as with LoRA, only these rows are trained.

    Attributes:
        used: The used token ids, sorted.
        unused: All other token ids that decoding does not suppress, sorted.
        slots: For each token id, its index in `used`, or -1.
        trained: The token ids whose rows are trained.
        trained_slots: For each token id, its index in `trained`, or -1.
        sampled_indices: The indices in `unused` of the current sample.
        rows: The trained rows of each distinct embedding matrix.
    """

    used: Tensor
    unused: Tensor
    slots: Tensor
    trained: Tensor
    trained_slots: Tensor
    sampled_indices: Tensor

    def __init__(
        self, architecture: ArchitectureSpec, used_ids: np.ndarray | None, added_ids: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self._architecture = architecture
        self._input_embeddings = [stack.embed_tokens for stack in architecture.stacks]
        output_matrix = architecture.model.lm_head.weight
        allowed_ids = np.setdiff1d(np.arange(len(output_matrix)), architecture.get_suppressed_ids())
        used_ids = trained_ids = allowed_ids if used_ids is None else np.intersect1d(used_ids, allowed_ids)
        # Tied embeddings give a single entry.
        modules = {id(module.weight): module for module in [architecture.model.lm_head, *self._input_embeddings]}
        self._trained_modules = [module for module in modules.values() if module.weight.requires_grad]
        self._unfrozen_modules = list(self._trained_modules)
        if not self._trained_modules and np.isin(used_ids, added_ids).any():
            self._trained_modules = list(modules.values())
            trained_ids = used_ids[np.isin(used_ids, added_ids)]

        buffers = {
            "used": used_ids,
            "slots": _create_index_map(used_ids, len(output_matrix)),
            "trained": trained_ids,
            "trained_slots": _create_index_map(trained_ids, len(output_matrix)),
            "unused": np.setdiff1d(allowed_ids, used_ids),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(values).long().to(output_matrix.device), persistent=False)
        self.register_buffer("sampled_indices", self.unused.new_zeros(SAMPLED_ROW_COUNT), persistent=False)
        self._sample_seed: int | None = None
        is_added = torch.from_numpy(np.isin(trained_ids, added_ids)).to(output_matrix.device).unsqueeze(1)
        gains = [_compute_gain(module.weight) if is_added.any() else 1.0 for module in self._trained_modules]
        self._gains = [torch.where(is_added, gain, 1.0) if gain > 1 else None for gain in gains]
        self.rows = nn.ParameterList(self._extract_rows(index) for index in range(len(self._trained_modules)))

    def _extract_rows(self, module_index: int) -> Tensor:
        """Return the trained rows of a full matrix, divided by their gains."""
        rows = self._trained_modules[module_index].weight.detach()[self.trained]
        gains = self._gains[module_index]
        return rows if gains is None else rows / gains.to(rows.device)

    def _get_trained_rows(self, module: Any) -> Tensor | None:
        """Return the trained rows of `module`, multiplied by their gains, or `None` if it is frozen."""
        for index, (candidate, rows, gains) in enumerate(
            zip(self._trained_modules, self.rows, self._gains, strict=True)
        ):
            if candidate.weight is not module.weight:
                continue
            if gains is None:
                return rows
            # Moved once, because a copy from the host in every pass would synchronize with the device.
            gains = self._gains[index] = gains.to(rows.device)
            return rows * gains
        return None

    @contextmanager
    def use_working_vocabulary(self) -> Iterator[None]:
        """Load `rows` from the full matrices and freeze those. On exit, copy `rows` back and unfreeze them."""
        for index, module in enumerate(self._trained_modules):
            self.rows[index].data.copy_(self._extract_rows(index))
            module.weight.requires_grad_(False)
        try:
            yield
        finally:
            self.sync_embeddings()
            for module in self._unfrozen_modules:
                module.weight.requires_grad_(True)

    @torch.no_grad()
    def sync_embeddings(self) -> None:
        """Copy the trained rows into the full matrices."""
        for module in self._trained_modules:
            module.weight.data[self.trained] = self._get_trained_rows(module)

    @contextmanager
    def patch_input_embeddings(self) -> Iterator[None]:
        """Make the model's input embeddings read the trained rows."""

        def substitute_rows(module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            rows = self._get_trained_rows(module)
            if rows is None:
                return output
            slots = self.trained_slots[inputs[0]]
            trained_embeddings = embedding(slots.clamp(min=0), rows) * getattr(module, "embed_scale", 1.0)
            return torch.where(slots.unsqueeze(-1) >= 0, trained_embeddings, output.detach())

        with ExitStack() as hooks:
            for module in dict.fromkeys(self._input_embeddings):
                hooks.enter_context(module.register_forward_hook(substitute_rows))
            yield

    def _get_output_layer(self) -> tuple[Tensor, Tensor]:
        """Return the used rows of the output matrix, and the bias of all rows."""
        head = self._architecture.model.lm_head
        bias = self._architecture.output_bias
        rows = self._get_trained_rows(head)
        if rows is None:
            rows = head.weight[self.used]
        elif len(rows) < len(self.used):
            rows = head.weight.detach()[self.used].index_copy(0, self.slots[self.trained], rows)
        return rows, head.weight.new_zeros(len(head.weight)) if bias is None else bias

    def compute_losses(self, states: Tensor, labels: Tensor, seed: int | None, train_embeddings: bool = True) -> Tensor:
        """Return -log p(label) for each token.

        Args:
            states: Decoder states of shape `(label_count, hidden_size)`.
            labels: Token ids of shape `(label_count,)`.
            seed: Selects the sample of unused rows. With `None` the softmax is exact, and labels may be unused ids.
            train_embeddings: Whether the output embeddings receive a gradient.
        """
        rows, bias = self._get_output_layer()
        rows = rows if train_embeddings else rows.detach()
        sampled_ids, correction = (self.unused, 0.0) if seed is None else self._sample_unused_ids(seed)
        matrix = torch.cat([rows, self._architecture.model.lm_head.weight.detach()[sampled_ids]])
        slots = self.slots[labels]
        if seed is None:
            slots = torch.where(slots >= 0, slots, len(rows) + torch.searchsorted(self.unused, labels))
        biases = torch.cat([bias[self.used], bias[sampled_ids] + correction])
        return compute_linear_cross_entropy(states * self._architecture.output_scale, matrix, biases, slots)

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return logits for the full vocabulary, indexed by token id. Suppressed ids get a bias of -1e4."""
        rows, bias = self._get_output_layer()
        matrix = self._architecture.model.lm_head.weight.detach().index_copy(0, self.used, rows)
        bias = bias.clone()
        bias[self._architecture.get_suppressed_ids()] = -1e4
        return linear(states * self._architecture.output_scale, matrix, bias)

    def compute_used_logits(self, states: Tensor) -> Tensor:
        """Return logits for the ids in `used`."""
        rows, bias = self._get_output_layer()
        return linear(states * self._architecture.output_scale, rows, bias[self.used])

    def compute_margins(self, states: Tensor, labels: Tensor) -> Tensor:
        """Return each label's logit minus the mean logit of the used rows.

        Adding ε times this to `compute_losses` gives -(1 - ε) log p(label) - ε mean log p(used row). The partition
        function cancels, so label smoothing needs no second softmax, and it assigns no mass to unused rows.

        Args:
            states: Decoder states of shape `(label_count, hidden_size)`.
            labels: Used token ids of shape `(label_count,)`.
        """
        rows, bias = self._get_output_layer()
        centered_rows = embedding(self.slots[labels], rows) - rows.mean(dim=0)
        margins = (states * self._architecture.output_scale * centered_rows).sum(dim=-1)
        return margins + bias[labels] - bias[self.used].mean()

    def load_sample(self, seed: int) -> None:
        """Sample the unused rows of `seed` into `sampled_indices`, in place, where a CUDA graph reads them."""
        sample_size = len(self.sampled_indices)
        if seed != self._sample_seed and len(self.unused) > sample_size:
            indices = torch.from_numpy(np.random.default_rng(seed).choice(len(self.unused), sample_size, replace=False))
            self.sampled_indices.copy_(pin_for_device(indices, self.unused.device), non_blocking=True)
            self._sample_seed = seed

    def _sample_unused_ids(self, seed: int) -> tuple[Tensor, float]:
        """Return the sampled token ids and the correction of their logits, log(U / S)."""
        if len(self.unused) <= len(self.sampled_indices):
            return self.unused, 0.0
        self.load_sample(seed)
        return self.unused[self.sampled_indices], math.log(len(self.unused) / len(self.sampled_indices))
