"""Per-layer `torch.compile`. All layers of a stack share one graph for each batch shape."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

# Rows are padded to a multiple of this length, which limits the number of batch shapes.
LENGTH_MULTIPLE = 16
# The maximum number of graphs for each layer class. Further shapes run eagerly.
_MAX_COMPILED_SHAPES = 32


class CompiledLayers:
    """Compiled `forward` methods that are installed only temporarily.

    Args:
        layers: The encoder and decoder layers.
        backend: Passed to `torch.compile`.
        mode: Passed to `torch.compile`.
    """

    def __init__(self, layers: list[nn.Module], backend: str | None, mode: str | None) -> None:
        self._forwards = {layer: _compile_forward(layer, backend, mode) for layer in layers}

    @contextmanager
    def enable_compilation(self) -> Iterator[None]:
        """Install the compiled methods for one training step, so that evaluation, copying and saving are unaffected."""
        for layer, forward in self._forwards.items():
            layer.forward = forward
        try:
            with torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_SHAPES):
                yield
        finally:
            for layer in self._forwards:
                del layer.forward


def _compile_forward(layer: nn.Module, backend: str | None, mode: str | None) -> Callable[..., Any]:
    """Passes without gradients stay eager, because sampling has a new shape for each token."""
    eager = layer.forward
    compiled = torch.compile(eager, dynamic=False, backend=backend or "", mode=mode)
    return lambda *args, **kwargs: (compiled if torch.is_grad_enabled() else eager)(*args, **kwargs)
