"""Fast dropout for CPUs, where torch spends up to a fifth of a training step on sampling masks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_UINT16_RANGE = 1 << 16


def disable_dropout_mode() -> Any:
    """Return a context that bypasses `FastDropoutMode`, whose dispatch overhead slows many small operations."""
    return torch._C.DisableTorchFunction()


class FastDropoutMode(TorchFunctionMode):
    """A mode in which dropout masks use 16 random bits per value, from a NumPy generator.

    The mode is inactive in the backward pass, so it must not be combined with gradient checkpointing.

    Args:
        seed: The generator's seed.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._bit_generator = np.random.SFC64(seed)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and not kwargs["inplace"]:
            return self._apply_dropout(args[0], kwargs["p"])
        if func is functional.scaled_dot_product_attention and len(args) == 3 and not kwargs.get("is_causal"):
            query, key, value = args
            rate = kwargs.get("dropout_p")
            mask = kwargs.get("attn_mask")
            scale = kwargs.get("scale")
            # torch's fused attention samples its own masks, and in bf16 its backward pass is ten times slower.
            if (rate or torch.is_autocast_enabled("cpu")) and mask is not None and mask.is_floating_point() and scale:
                scores = (query * scale) @ key.mT
                attention = (scores + mask.clamp(min=torch.finfo(scores.dtype).min / 2).to(scores.dtype)).softmax(-1)
                return (self._apply_dropout(attention, rate) if rate else attention) @ value
        return func(*args, **kwargs)

    def _apply_dropout(self, values: Tensor, rate: float) -> Tensor:
        size = values.numel()
        threshold = min(round(rate * _UINT16_RANGE), _UINT16_RANGE - 1)
        keep_mask = self._bit_generator.random_raw(size // 4 + 1).view(np.uint16)[:size] >= threshold
        mask = torch.from_numpy(keep_mask.view(np.uint8)).view(values.shape).to(values.dtype)
        return values * mask.mul_(_UINT16_RANGE / (_UINT16_RANGE - threshold))
