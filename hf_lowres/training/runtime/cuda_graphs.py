"""The stream and the memory pool that training passes are captured on."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

from hf_lowres.decoding.backends.graph_capture import capture_graph, use_stream

T = TypeVar("T")


class CudaGraphRecorder:
    """Records graphs that share one memory pool. The outputs of a graph are valid until any graph is replayed."""

    def __init__(self) -> None:
        self._stream = _get_capture_stream(torch.cuda.current_device())
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], T]) -> T:
        """Run `function` eagerly on the capture stream. A read from the device raises here, before any capture."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with use_stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)

    def capture(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record `function` without running its kernels. Return the function that replays it, and its outputs."""
        # The pool cannot use the blocks that eager passes left in the allocator's cache.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with use_stream(self._stream):
            graph, outputs = capture_graph(function, self._pool)
        return graph.replay, outputs


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """One for the process, as cuBLAS keeps a workspace for every stream that it has run on."""
    return torch.cuda.Stream(device_index)
