"""Capturing a CUDA graph so that the device stays usable if the capture fails."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@contextmanager
def use_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Make `stream` current, and order its work between the earlier and the later work of the present stream."""
    previous_stream = torch.cuda.current_stream(stream.device)
    stream.wait_stream(previous_stream)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        previous_stream.wait_stream(stream)


def capture_graph(function: Callable[[], T], pool: Any) -> tuple[torch.cuda.CUDAGraph, T]:
    """Record the kernels of `function` on the current stream, without running them.

    Unlike `torch.cuda.graph`, this neither collects garbage nor empties the allocator's cache.

    Args:
        function: It must not read from the device.
        pool: The memory pool for the tensors that `function` creates.

    Returns:
        The graph, and the result of `function`, which each replay overwrites.
    """
    graph = torch.cuda.CUDAGraph()
    was_collecting = gc.isenabled()
    # Destroying an unreachable graph would invalidate the capture.
    gc.disable()
    try:
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            outputs = function()
        except BaseException:
            _abort_capture(graph, pool)
            raise
        graph.capture_end()
    finally:
        if was_collecting:
            gc.enable()
    return graph, outputs


def _abort_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # After an invalid capture, the allocator and the random generator are still in capture mode.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        # Only the end of a valid capture resets the generator.
        empty_graph = torch.cuda.CUDAGraph()
        empty_graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device="cuda")
        empty_graph.capture_end()
