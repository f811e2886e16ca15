"""Tuning of glibc's allocator for training on a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from hf_lowres.training.runtime.optimizer import LARGE_MODEL_PARAMETER_COUNT

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TRIMS_PER_BACKWARD_PASS = 12


@contextmanager
def retain_freed_memory(module: nn.Module) -> Iterator[None]:
    """Keep freed memory in the process. By default glibc unmaps each large tensor, and the next step page-faults.

    Args:
        module: The module being trained. If it is large, the heap is still trimmed during each pass, because
            fragmentation between activations and gradients would otherwise cost a gigabyte.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)

    def trim_heap(*_: object) -> None:
        libc.malloc_trim(0)

    # Editing a large tokenizer leaves a gigabyte of free blocks that are too small for tensors.
    trim_heap()
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 28)
    libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)
    with ExitStack() as cleanup:
        cleanup.callback(trim_heap)
        # The upper limits of glibc's dynamic thresholds.
        cleanup.callback(libc.mallopt, _M_MMAP_THRESHOLD, 1 << 25)
        cleanup.callback(libc.mallopt, _M_TRIM_THRESHOLD, 1 << 26)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if sum(parameter.numel() for parameter in parameters) >= LARGE_MODEL_PARAMETER_COUNT:
            cleanup.enter_context(module.register_forward_pre_hook(trim_heap))
            for parameter in parameters[:: max(1, len(parameters) // _TRIMS_PER_BACKWARD_PASS)]:
                cleanup.callback(parameter.register_post_accumulate_grad_hook(trim_heap).remove)
        yield
