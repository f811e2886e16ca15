"""The default mixed-precision mode of each device."""

from contextlib import nullcontext
from typing import Any

import torch

# Below this hidden size, casting to bf16 on a CPU costs more than the matrix multiplications save.
_MIN_BF16_HIDDEN_SIZE = 128


def create_sampling_autocast(device: str, hidden_size: int) -> Any:
    """Return a context that disables autocast while a small model samples on a CPU.

    A bf16 kernel is compiled for each new matrix shape, which costs more than a small model's decoding steps save.

    Args:
        device: The device type.
        hidden_size: The model's hidden size.
    """
    if device == "cpu" and hidden_size < 2 * _MIN_BF16_HIDDEN_SIZE:
        return torch.autocast(device, enabled=False)
    return nullcontext()


def has_native_bf16(device: str) -> bool:
    """Test whether this `device` type computes in bf16 without emulation."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device != "cpu" or not torch.backends.mkldnn.is_available() or not torch.cpu._is_avx512_bf16_supported():
        return False
    # ATEN_CPU_CAPABILITY and ONEDNN_MAX_CPU_ISA can disable instructions that the processor has.
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def get_default_precision(device: str, hidden_size: int, supports_fp16: bool) -> str:
    """Return accelerate's `mixed_precision` value: `"bf16"`, `"fp16"` or `"no"`.

    Args:
        device: The device type.
        hidden_size: The model's hidden size.
        supports_fp16: Whether the model trains in fp16 without overflow.
    """
    if has_native_bf16(device):
        return "bf16" if device != "cpu" or hidden_size >= _MIN_BF16_HIDDEN_SIZE else "no"
    has_tensor_cores = device == "cuda" and torch.cuda.get_device_capability()[0] >= 7
    return "fp16" if has_tensor_cores and supports_fp16 else "no"
