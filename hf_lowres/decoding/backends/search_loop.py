"""The host's side of a search: launching steps, removing finished sentences and growing the cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_lowres.decoding.backends import cuda_graphs
from hf_lowres.decoding.backends.base import Hypothesis
from hf_lowres.decoding.backends.batch_state import LENGTH_MULTIPLE, round_up
from hf_lowres.decoding.backends.searches import TokenSearch

# With more logits in a step than this, the device is slower than the launches, and a graph only takes memory.
MAX_GRAPH_LOGITS = 1 << 27
# A graph is rebuilt for fewer sentences only while it has more logits than this.
MIN_GRAPH_LOGITS = 1 << 24
# Capturing and checking a graph takes about as long as this many eager steps.
MIN_GRAPH_STEPS = 6
# Steps between two reads from an accelerator, each of which waits for its queue to empty.
SYNC_INTERVAL = 4
# cuDNN's attention is left out: it builds a plan for each new shape, which takes longer than a batch.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def configure_inference(device: torch.device, autocast_dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Disable gradients, select the attention kernels, and replace the caller's autocast setting."""
    is_mixed = autocast_dtype != torch.float32
    device_type = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
    # Cached casts have no gradients, and a surrounding training step would reuse them.
    autocast = torch.autocast(device_type, autocast_dtype if is_mixed else None, is_mixed, cache_enabled=False)
    with torch.no_grad(), autocast, sdpa_kernel(_ATTENTION_BACKENDS):
        yield


def run_search(search: TokenSearch, vocabulary_size: int, dtype: torch.dtype) -> list[Hypothesis]:
    """Run steps until every sentence is finished.

    Args:
        search: A search that has not run yet.
        vocabulary_size: Number of logits for each hypothesis, as a measure of a step's cost.
        dtype: Type of the decoder's activations.

    Returns:
        The hypotheses of each sentence in turn.
    """
    # On CUDA, a capture in inference mode would make every later capture outside it fail.
    with torch.inference_mode(search.state.device.type == "cpu"), torch.no_grad():
        return _SearchLoop(search, vocabulary_size, dtype).run()


class _SearchLoop:
    def __init__(self, search: TokenSearch, vocabulary_size: int, dtype: torch.dtype) -> None:
        self._search = search
        self._state = search.state
        self._vocabulary_size = vocabulary_size
        self._dtype = dtype
        self._results: dict[int, list[Hypothesis]] = {}
        # The step for the current sentence count and capacity.
        self._replay: cuda_graphs.Step | None = None
        self._replay_shape = (0, 0)

    @property
    def _is_cpu(self) -> bool:
        return self._state.device.type == "cpu"

    def run(self) -> list[Hypothesis]:
        state = self._state
        for position in range(state.max_length):
            state.reserve(position + 2)
            self._run_step(position)
            length = position + 2 - len(self._search.constraints.prefix)
            if position + 1 == state.max_length:
                self._collect_results([True] * state.sentence_count)
            elif length > 0 and (self._is_cpu or length % SYNC_INTERVAL == 0):
                is_finished = self._search.find_finished(length).tolist()
                if self._should_remove(sum(is_finished), position):
                    self._collect_results(is_finished)
            if not state.sentence_count:
                break
        return [hypothesis for index in sorted(self._results) for hypothesis in self._results[index]]

    def _count_logits(self) -> int:
        return self._state.sentence_count * self._state.beam_size * self._vocabulary_size

    def _suits_graph(self) -> bool:
        return cuda_graphs.RECORDER.supports(self._state.device) and self._count_logits() <= MAX_GRAPH_LOGITS

    def _run_step(self, position: int) -> None:
        search, state = self._search, self._state
        prefix_index = position if position < len(search.constraints.prefix) else None
        is_last = position + 1 == state.max_length
        if prefix_index is not None or is_last or not self._suits_graph():
            visible_length = position + 1 if self._is_cpu else round_up(position + 1, LENGTH_MULTIPLE)
            search.run_step(visible_length, prefix_index, is_last)
            return
        # Shapes do not depend on whether a graph is used, so neither do results.
        step = partial(search.run_step, state.capacity)
        shape = (state.sentence_count, state.capacity)
        if self._replay is not None and self._replay_shape == shape:
            self._replay()
        elif self._count_steps_in_shape(position) < MIN_GRAPH_STEPS:
            step()
        else:
            self._replay = cuda_graphs.RECORDER.run_and_capture(step, state.get_mutable_tensors())
            self._replay_shape = shape

    def _count_steps_in_shape(self, position: int) -> int:
        return min(self._state.capacity, self._state.max_length) - 1 - position

    def _should_remove(self, finished_count: int, position: int) -> bool:
        """Whether the steps that finished sentences would waste cost more than a change of shape."""
        fraction = finished_count / self._state.sentence_count
        if fraction in (0, 1):
            return fraction == 1
        if self._suits_graph():
            is_about_to_grow = self._count_steps_in_shape(position) <= SYNC_INTERVAL
            return is_about_to_grow or (fraction >= 0.5 and self._count_logits() > MIN_GRAPH_LOGITS)
        # A CPU compiles a bfloat16 matrix product for each new shape.
        return fraction >= (0.25 if self._is_cpu and self._dtype != torch.float32 else 0.05)

    def _collect_results(self, is_finished: list[bool]) -> None:
        rows = [row for row, has_finished in enumerate(is_finished) if has_finished]
        self._results |= self._search.read_hypotheses(torch.tensor(rows, device=self._state.device))
        self._state.remove_sentences(is_finished)
