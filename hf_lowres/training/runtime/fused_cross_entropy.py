"""The output layer fused with its cross-entropy, which holds one copy of the logits instead of five."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# The number of logits that are processed together on a CPU, so that they fit in the cache.
_CHUNK_VALUES = 1 << 18
# A GPU's fastest matrix kernels need the number of logits in a row to be a multiple of this.
_ROW_ALIGNMENT = 64


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, matrix: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
        logits = states @ matrix.T
        losses = bias.new_empty(len(labels))
        chunk_size = max(1, _CHUNK_VALUES // len(matrix)) if states.device.type == "cpu" else len(labels)
        chunks = zip(logits.split(chunk_size), labels.split(chunk_size), losses.split(chunk_size), strict=True)
        for chunk, chunk_labels, chunk_losses in chunks:
            log_probabilities = (chunk.float().add_(bias) if chunk.is_cpu else chunk + bias).log_softmax(dim=1)
            label_column = chunk_labels.unsqueeze(1)
            label_log_probabilities = log_probabilities.gather(1, label_column)
            chunk_losses.copy_(-label_log_probabilities.squeeze(1))
            # The logits are overwritten with their gradient, p - onehot.
            chunk.copy_(log_probabilities.exp_().scatter_(1, label_column, label_log_probabilities.expm1()))
        ctx.save_for_backward(states, matrix, logits)
        return losses

    @staticmethod
    def backward(ctx: Any, loss_gradients: Tensor) -> tuple[Tensor | None, ...]:
        states, matrix, logit_gradients = ctx.saved_tensors
        loss_gradients = loss_gradients.unsqueeze(1)
        matrix_gradient = None
        if ctx.needs_input_grad[1]:
            matrix_gradient = logit_gradients.T @ (states * loss_gradients).to(logit_gradients.dtype)
        return (logit_gradients @ matrix) * loss_gradients, matrix_gradient, None, None


def compute_linear_cross_entropy(states: Tensor, matrix: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """Compute `cross_entropy(states @ matrix.T + bias, labels, reduction="none")`.

    Args:
        states: Decoder states of shape `(label_count, hidden_size)`.
        matrix: Output embeddings of shape `(vocabulary_size, hidden_size)`.
        bias: The output bias of shape `(vocabulary_size,)`. It receives no gradient.
        labels: Row indices of `matrix`, of shape `(label_count,)`.
    """
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
    matrix = matrix.to(dtype)
    if device != "cpu":
        padding = -len(matrix) % _ROW_ALIGNMENT
        matrix = pad(matrix, (0, 0, 0, padding))
        bias = pad(bias, (0, padding), value=-torch.inf)
    with torch.autocast(device, enabled=False):
        return _LinearCrossEntropy.apply(states.to(dtype), matrix, bias, labels)
