"""The tensors of one batch that is being decoded. A step updates them in place, so a CUDA graph can replay it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Attention kernels on CUDA copy a mask whose length is not a multiple of this.
LENGTH_MULTIPLE = 8
INITIAL_CAPACITY = 32


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass
class Buffer:
    """A tensor whose first dimension is the sentence. `BatchState` replaces it between steps, never during one."""

    tensor: Tensor
    time_dim: int | None
    fill_value: int
    is_cache: bool


class BatchState:
    """Owns every per-sentence tensor of a search and of its scorers.

    Args:
        sentence_count: Number of source sentences.
        beam_size: Number of hypotheses for each sentence.
        max_length: Number of decoder positions, which is also the maximum number of tokens after the start token.
        device: Device of all tensors.
    """

    def __init__(self, sentence_count: int, beam_size: int, max_length: int, device: torch.device) -> None:
        self.sentence_count = sentence_count
        self.beam_size = beam_size
        self.max_length = max_length
        self.device = device
        self._max_capacity = round_up(max_length + 1, LENGTH_MULTIPLE)
        # Length of every time dimension.
        self.capacity = min(INITIAL_CAPACITY, self._max_capacity)
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self._buffers: list[Buffer] = []

    def register(
        self, tensor: Tensor, time_dim: int | None = None, fill_value: int = 0, is_cache: bool = False
    ) -> Buffer:
        """Add a tensor to the state.

        Args:
            tensor: Its first dimension has length `sentence_count`.
            time_dim: The dimension of length `capacity`, if it has one.
            fill_value: Value of the positions that `reserve` appends to `time_dim`.
            is_cache: Whether a step can be repeated without restoring the tensor first.
        """
        self._buffers.append(Buffer(tensor, time_dim, fill_value, is_cache))
        return self._buffers[-1]

    def get_mutable_tensors(self) -> list[Tensor]:
        """Return the tensors that must be restored to repeat a step."""
        return [self.position, *(buffer.tensor for buffer in self._buffers if not buffer.is_cache)]

    def reserve(self, length: int) -> None:
        """Double `capacity` if it is less than `length`."""
        if length <= self.capacity:
            return
        capacity = min(2 * self.capacity, self._max_capacity)
        for buffer in self._buffers:
            if buffer.time_dim is not None:
                padding = [0, 0] * (buffer.tensor.dim() - buffer.time_dim - 1) + [0, capacity - self.capacity]
                buffer.tensor = torch.nn.functional.pad(buffer.tensor, padding, value=buffer.fill_value)
        self.capacity = capacity

    def remove_sentences(self, is_removed: list[bool]) -> None:
        """Move the last remaining sentences into the rows of removed ones, so that no other row is copied."""
        count = is_removed.count(False)
        vacant_rows = [row for row in range(count) if is_removed[row]]
        moved_rows = [row for row in range(count, self.sentence_count) if not is_removed[row]]
        destinations, origins = torch.tensor([vacant_rows, moved_rows], dtype=torch.long, device=self.device)
        for buffer in self._buffers:
            if moved_rows:
                buffer.tensor.index_copy_(0, destinations, buffer.tensor.index_select(0, origins))
            buffer.tensor = buffer.tensor[:count]
        self.sentence_count = count


class StepInputs(NamedTuple):
    """What a scorer reads in one step.

    Args:
        tokens: The last token of each hypothesis, of shape `(sentences, beams)`.
        parents: The beam that each hypothesis occupied in the previous step, of the same shape.
        is_ancestor: Whether the cache entry at a position and beam belongs to a hypothesis, of shape
            `(sentences, beams, positions, beams)`.
        prefix_index: While the input is a start token or a forced token, its index in the prefix.
    """

    tokens: Tensor
    parents: Tensor
    is_ancestor: Tensor
    prefix_index: int | None


class Scorer(Protocol):
    """Scores the next token of every hypothesis. It keeps its tensors in a `BatchState` and never reads them."""

    def consume_prefix(self, inputs: StepInputs) -> None:
        """Process a token whose successor is forced."""

    def compute_scores(self, inputs: StepInputs) -> Tensor:
        """Return a new tensor of log-domain scores, of shape `(sentences, beams, vocabulary)`."""
