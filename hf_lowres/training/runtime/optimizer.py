"""A memory-efficient AdamW, for models of mBART's size."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# The number of trained parameters from which the moments are stored in bf16.
LARGE_MODEL_PARAMETER_COUNT = 200_000_000
# bf16 has an 8-bit significand, and would round away the updates of a moving average with a higher beta.
_MAX_BETA = 0.99
_MOMENTS = ("exp_avg", "exp_avg_sq")
# On a GPU, parameters with about this many values share their kernel launches. Their float32 moments take 256 MB.
_CHUNK_VALUES = 1 << 25
# On a CPU each chunk is a single parameter, so that it fits in the cache.
_CPU_CHUNK_VALUES = 1


class CompactAdamW(torch.optim.AdamW):
    """Computes in float32, a few parameters at a time, and stores both moments in bf16: 4 bytes per weight."""

    @staticmethod
    def is_suitable(parameter_count: int, betas: tuple[float, float]) -> bool:
        """Test whether a model with `parameter_count` trained values and Adam's `betas` should use this class."""
        return parameter_count >= LARGE_MODEL_PARAMETER_COUNT and max(betas) <= _MAX_BETA

    def step(self, closure: Any = None) -> Any:
        loss = closure and closure()
        groups = self.param_groups
        try:
            for group in groups:
                for chunk in _split_parameters(group["params"]):
                    self.param_groups = [group | {"params": chunk}]
                    self._step_chunk(chunk)
        finally:
            self.param_groups = groups
        return loss

    def _step_chunk(self, parameters: Sequence[Tensor]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        slots = [(state, name) for state in states for name in _MOMENTS if name in state]
        stored_moments = [state[name] for state, name in slots]
        working_moments = [torch.empty_like(moment, dtype=parameters[0].dtype) for moment in stored_moments]
        _copy_tensors(working_moments, stored_moments)
        for (state, name), moment in zip(slots, working_moments, strict=True):
            state[name] = moment
        super().step()
        # Copied in place, because allocating new tensors at every step would fragment memory.
        _copy_tensors(stored_moments, working_moments)
        for (state, name), moment in zip(slots, stored_moments, strict=True):
            state[name] = moment
        if len(slots) < len(_MOMENTS) * len(states):
            for state in states:
                _compress_moments(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for state in self.state.values():
            _compress_moments(state)


def _split_parameters(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield chunks of the parameters that have a gradient."""
    chunk: list[Tensor] = []
    value_count = 0
    for parameter in parameters:
        if parameter.grad is None:
            continue
        chunk.append(parameter)
        value_count += parameter.numel()
        if value_count >= (_CPU_CHUNK_VALUES if parameter.is_cpu else _CHUNK_VALUES):
            yield chunk
            chunk = []
            value_count = 0
    if chunk:
        yield chunk


def _copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    if sources and type(sources[0]) is Tensor:
        torch._foreach_copy_(destinations, sources)
        return
    # FSDP's tensors have no sharding rule for the operation above.
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


def _compress_moments(state: dict[str, Any]) -> None:
    state.update({name: state[name].bfloat16() for name in _MOMENTS if name in state})
