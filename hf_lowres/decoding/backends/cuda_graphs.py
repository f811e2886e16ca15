"""Replaying a decoding step as a CUDA graph, after checking the graph against eager execution."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_lowres.decoding.backends.graph_capture import capture_graph, use_stream
from hf_lowres.errors import summarize_error
from hf_lowres.progress import log

Step = Callable[[], None]
# For floating-point state. The same kernels on the same inputs are expected to agree exactly.
_TOLERANCE = 1e-3


class GraphRecorder(threading.local):
    """Captures steps into one memory pool for each thread. Only the most recent graph may be replayed."""

    def __init__(self) -> None:
        # False after the first failure.
        self.is_enabled = True
        # Also keeps the memory pool alive for the next capture.
        self._graph: Any = None
        self._stream: Any = None

    def supports(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def release_memory(self) -> None:
        self._graph = None

    def run_and_capture(self, step: Step, tensors: Sequence[Tensor]) -> Step:
        """Run `step` once, and return a function that runs it again.

        Args:
            step: Updates device tensors in place, and reads none of them from the host.
            tensors: Everything that must be restored to repeat `step`. A graph must produce the same values in them.

        Returns:
            The graph's replay function, or `step` itself if the capture failed or the results differed. In both cases
            `tensors` hold the result of eager execution.
        """
        if not self.is_enabled:
            step()
            return step
        initial_values = [tensor.clone() for tensor in tensors]
        try:
            replay = self.capture(step, tensors[0].device)
            replay()
            replayed_values = [tensor.clone() for tensor in tensors]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._disable(f"could not be captured ({summarize_error(error)})")
        for tensor, value in zip(tensors, initial_values, strict=True):
            tensor.copy_(value)
        step()
        if self.is_enabled and not torch.stack(list(map(_compare_tensors, tensors, replayed_values))).all():
            self._disable("differs from eager execution")
        return replay if self.is_enabled else step

    def capture(self, step: Step, device: torch.device) -> Step:
        """Record `step` without running it, and return the function that replays it."""
        if self._stream is None or self._stream.device != device:
            self._stream = torch.cuda.Stream(device)
            self._graph = None
        with use_stream(self._stream):
            pool = torch.cuda.graph_pool_handle() if self._graph is None else self._graph.pool()
            self._graph, _ = capture_graph(step, pool)
        return self._graph.replay

    def _disable(self, reason: str) -> None:
        self.is_enabled = False
        self.release_memory()
        log.warning("The CUDA graph of a decoding step %s. Decoding continues without graphs, more slowly.", reason)


def _compare_tensors(expected: Tensor, actual: Tensor) -> Tensor:
    if expected.is_floating_point():
        return torch.isclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True).all()
    return (actual == expected).all()


RECORDER = GraphRecorder()
