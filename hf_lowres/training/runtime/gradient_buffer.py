"""The gradients of all trained parameters in one tensor, whose address does not change."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

# Vectorized kernels need each gradient to start at a multiple of this many values.
_ALIGNMENT = 32
_SAMPLE_SIZE = 1 << 20


class GradientBuffer:
    """Static storage that CUDA graphs add gradients to. Clipping and the all-reduce each take it as one tensor.

    Args:
        parameters (`Sequence[nn.Parameter]`):
            The trained parameters, all of one dtype and on one device.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        sizes = [parameter.numel() + -parameter.numel() % _ALIGNMENT for parameter in parameters]
        self.values = parameters[0].new_zeros(sum(sizes))
        self._views = [
            self.values[offset : offset + parameter.numel()].view_as(parameter)
            for parameter, offset in zip(parameters, accumulate([0, *sizes[:-1]]), strict=True)
        ]
        self._attached_indices: set[int] = set()

    @property
    def is_empty(self) -> bool:
        return not self._attached_indices

    def add_gradients(self, loss: Tensor) -> list[int]:
        """Add the gradient of `loss`, and return the indices of the parameters that it depends on."""
        gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        indices = [index for index, gradient in enumerate(gradients) if gradient is not None]
        # One tensor with other strides would send the whole list down the path with one kernel for each tensor.
        torch._foreach_add_([self._views[i] for i in indices], [gradients[i].contiguous() for i in indices])
        return indices

    def attach(self, indices: Sequence[int]) -> None:
        """Set `grad` of these parameters. The others keep `None`, so that the optimizer skips them."""
        for index in indices:
            self.parameters[index].grad = self._views[index]
        self._attached_indices.update(indices)

    def clear(self) -> None:
        """Zero the buffer, and set every `grad` to `None`."""
        self.values.zero_()
        for index in self._attached_indices:
            self.parameters[index].grad = None
        self._attached_indices.clear()

    def sample_values(self) -> Tensor:
        """Return a copy of about a million evenly spaced values."""
        # An odd stride visits every column of a matrix whose width is a power of two.
        return self.values[:: len(self.values) // _SAMPLE_SIZE | 1].clone()

    def clip_norm(self, max_norm: float) -> Tensor:
        """Do what `torch.nn.utils.clip_grad_norm_` does, and return the norm before clipping."""
        norm = torch.linalg.vector_norm(self.values)
        self.values.mul_((max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm
