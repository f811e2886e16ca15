"""The single module that the trainer optimizes, synchronizes and checkpoints."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from hf_lowres import processes
from hf_lowres.errors import UserError
from hf_lowres.training.data.packing import Batch
from hf_lowres.training.network import ForwardPass, Network
from hf_lowres.training.objectives import Objective


class TrainingModule(nn.Module):
    """Holds all trainable models and all objectives. A loss computed outside its `forward` would bypass DDP.

    Args:
        networks: The models, by the names that tasks refer to.
        objectives: The loss terms, by name.
    """

    def __init__(self, networks: Mapping[str, Network], objectives: Mapping[str, Objective]) -> None:
        super().__init__()
        self.networks: Any = nn.ModuleDict(networks)
        self.objectives: Any = nn.ModuleDict(objectives)

    def get_layers(self) -> list[nn.Module]:
        """Return the encoder and decoder layers of all models."""
        architectures = (network.loaded_model.architecture for network in self.networks.values())
        return [
            layer
            for architecture in architectures
            for stack in architecture.stacks
            for layer in architecture.get_layers(stack)
        ]

    def count_units(self, batches: Sequence[Batch]) -> list[int]:
        """Return the number of tokens or sentences that `batches` add to each objective's denominator."""
        real_batches = [batch for batch in batches if not batch.is_filler]
        return [
            sum(objective.count_units(batch) for batch in real_batches if objective.applies_to(batch))
            for objective in self.objectives.values()
        ]

    def forward(self, batches: Sequence[Batch], denominators: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """Compute the contribution of some batches to the loss of an optimizer step.

        Args:
            batches: One batch for each active task.
            denominators: For each objective, `count_units` summed over the entire optimizer step.
            seed: The seed of the sampled softmax and of any sampling in the objectives.

        Returns:
            The weighted sum of the objectives' losses, and the detached, unweighted loss of each objective.
        """
        sums = [denominators.new_zeros(()) for _ in self.objectives]
        passes: list[ForwardPass] = []
        passes += [ForwardPass(self.networks, batch, seed, passes) for batch in batches]
        for forward_pass in passes:
            for index, objective in enumerate(self.objectives.values()):
                if objective.applies_to(forward_pass.batch):
                    # A filler's loss is multiplied by zero, so that its backward pass still runs.
                    sums[index] = sums[index] + objective(forward_pass) * (not forward_pass.batch.is_filler)
        # This breaks the reference cycle, which would keep the hidden states until the garbage collector runs.
        passes.clear()
        means = torch.stack(sums) / denominators.clamp(min=1)
        weighted = [objective.weight * mean for objective, mean in zip(self.objectives.values(), means, strict=True)]
        return torch.stack(weighted).sum(), means.detach()

    def collect_metrics(self) -> dict[str, float]:
        """Return the mean over all processes of each metric that the objectives recorded since the last call."""
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        gathered = processes.gather_results(
            lambda: [objective.collect_metrics() for objective in self.objectives.values()]
        )
        for process_metrics in gathered:
            for name, total_and_count in chain.from_iterable(map(dict.items, process_metrics)):
                totals[name] += total_and_count
        return {name: float(total / count) for name, (total, count) in totals.items() if count}

    @contextmanager
    def use_working_vocabulary(self) -> Iterator[None]:
        """Enter `WorkingVocabulary.use_working_vocabulary` for every model."""
        with ExitStack() as stack:
            for network in self.networks.values():
                stack.enter_context(network.vocabulary.use_working_vocabulary())
            yield

    def sync_embeddings(self) -> None:
        """Copy the trained rows into each model's full embedding matrices, before decoding or saving."""
        for network in self.networks.values():
            network.vocabulary.sync_embeddings()

    def get_trained_state(self) -> dict[str, Tensor]:
        """Return the tensors that training changes. A checkpoint omits the others, which the initial model has."""
        state = {name: parameter.data for name, parameter in self.named_parameters() if parameter.requires_grad}
        return state | dict(self.objectives.named_buffers("objectives"))

    def load_trained_state(self, file: Path) -> None:
        """Load a safetensors `file` with the keys and shapes of `get_trained_state`."""
        state = self.get_trained_state()
        with safe_open(file, "pt") as saved_state:
            shapes = {name: saved_state.get_slice(name).get_shape() for name in saved_state.keys()}  # noqa: SIM118
            if shapes != {name: list(tensor.shape) for name, tensor in state.items()}:
                raise UserError(
                    f"{file} comes from training on other data or another model. Use a new output directory."
                )
            for name, tensor in state.items():
                tensor.copy_(saved_state.get_tensor(name))

    def activation_checkpointing_enable(self, **options: Any) -> None:
        for network in self.networks.values():
            network.loaded_model.architecture.model.activation_checkpointing_enable(**options)

    def gradient_checkpointing_enable(self, **options: Any) -> None:
        """The name of `activation_checkpointing_enable` in earlier releases of Transformers."""
        for network in self.networks.values():
            network.loaded_model.architecture.model.gradient_checkpointing_enable(**options)
