"""Forward and backward passes that fit the device's memory, compiler and processes. None of it changes a gradient."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_lowres import processes
from hf_lowres.progress import log
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.batch_sampler import BatchSampler
from hf_lowres.training.runtime.compilation import LENGTH_MULTIPLE, CompiledLayers
from hf_lowres.training.runtime.dropout import FastDropoutMode
from hf_lowres.training.runtime.graphed_module import RECORDERS, GraphedModule, find_capture_obstacle
from hf_lowres.training.runtime.static_batch import map_tensors, pad_to_static_size, pin_for_device
from hf_lowres.training.training_module import TrainingModule

T = TypeVar("T")
# The batches of one forward pass, with their shard index and seeds.
Inputs = dict[str, Any]
# `Trainer.training_step`: (model, inputs, denominators) to the detached loss.
EagerStep = Callable[[Any, Inputs, Tensor], Tensor]

_MAX_MICRO_BATCH_COUNT = 64


def select_attention_kernels(device: torch.device) -> AbstractContextManager:
    """Exclude cuDNN's attention, which builds an execution plan for every new shape."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@dataclass
class _OptimizerStep:
    index: int
    batch_sampler: BatchSampler
    initial_objective_losses: Any
    started_inputs: list[Inputs] = field(default_factory=list)


class MicroBatcher:
    """Runs the passes of an optimizer step, and splits batches into micro-batches when memory runs out.

    The global batch has one shard for each process and accumulation step. The gradients of a shard's micro-batches sum
    to the shard's gradient.

    Args:
        module (`TrainingModule`):
            The unwrapped module.
        args (`TranslationArguments`):
            The user's arguments.
        accelerator (`Accelerator`):
            The trainer's accelerator.
    """

    def __init__(self, module: TrainingModule, args: TranslationArguments, accelerator: Any) -> None:
        self.module = module
        self.args = args
        self.accelerator = accelerator
        self.micro_batch_count = 1
        # Set while a training loop replays CUDA graphs.
        self.graphed_module: GraphedModule | None = None
        # Each objective's loss, summed over the steps since the last log entry.
        self.objective_losses: Any = 0.0
        self._unchecked_loss: Any = 0.0
        self._prefetched_inputs: dict[tuple[int, ...], Inputs] = {}

    @property
    def shard_count(self) -> int:
        return self.args.world_size * self.args.gradient_accumulation_steps

    @cached_property
    def _compiled_layers(self) -> CompiledLayers:
        return CompiledLayers(self.module.get_layers(), self.args.torch_compile_backend, self.args.torch_compile_mode)

    def begin_step(self, batch_sampler: BatchSampler, step: int, accumulation_steps: int) -> tuple[list, Tensor]:
        """Return this process's shards of optimizer step `step`, and each objective's denominator over all shards."""
        self._step = _OptimizerStep(step, batch_sampler, self.objective_losses + 0.0)
        first_shard = self.args.process_index * accumulation_steps
        shards = [self._create_inputs(batch_sampler, step, first_shard + index) for index in range(accumulation_steps)]
        counts = self.module.count_units([batch for inputs in shards for batch in inputs["batches"]])
        device = self.args.device
        denominators = pin_for_device(torch.tensor(counts, dtype=torch.float32), device).to(device, non_blocking=True)
        return shards, self.accelerator.reduce(denominators, "sum")

    def _create_inputs(self, batch_sampler: BatchSampler, step: int, index: int, micro_batch_count: int = 1) -> Inputs:
        """`index` counts the micro-batches of all shards."""
        if prefetched := self._prefetched_inputs.get((batch_sampler.revision, step, index, micro_batch_count)):
            return prefetched
        # Seeds derive from the step, so a resumed run needs no saved random state.
        sampling_seed, dropout_seed = (
            int(np.random.SeedSequence([self.args.seed, step, stream]).generate_state(1)[0])
            for stream in (0, index + 1)
        )
        fixed_shapes = self.graphed_module is not None
        batches = batch_sampler.create_batches(step, index, self.shard_count * micro_batch_count, fixed_shapes)
        inputs = {"batches": batches, "index": index, "sampling_seed": sampling_seed, "dropout_seed": dropout_seed}
        if fixed_shapes:
            pin = partial(pin_for_device, device=self.args.device)
            inputs["static_batches"] = [map_tensors(pad_to_static_size(batch), pin) for batch in batches]
        return inputs

    def _prefetch_inputs(self) -> None:
        """Pack the next optimizer step's batches while the device runs this one's passes."""
        batch_sampler = self._step.batch_sampler
        step = self._step.index + 1
        indices = [inputs["index"] for inputs in self._step.started_inputs]
        self._prefetched_inputs = {
            (batch_sampler.revision, step, index, 1): self._create_inputs(batch_sampler, step, index)
            for index in indices
        }

    def run_forward(self, model: Any, inputs: Inputs, denominators: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted loss and each objective's loss. `model` is the module, or a DDP or FSDP wrapper."""
        args = self.args
        torch.manual_seed(inputs["dropout_seed"])
        batches = inputs["batches"]
        if args.torch_compile:
            batches = [batch.pad_to_multiple(LENGTH_MULTIPLE) for batch in batches]
        uses_fast_dropout = args.device.type == "cpu" and not args.gradient_checkpointing and not args.torch_compile
        with FastDropoutMode(inputs["dropout_seed"]) if uses_fast_dropout else nullcontext():
            return model([batch.to(args.device) for batch in batches], denominators, inputs["sampling_seed"])

    def record_loss(self, loss: Tensor, objective_losses: Tensor) -> Tensor:
        """Add a pass's losses to the running sums, and return the loss to backpropagate."""
        self._unchecked_loss += loss.detach()
        self.objective_losses += objective_losses
        # DDP averages the gradients, but the shards' losses must be summed.
        return loss * self.args.world_size

    def reset_losses(self) -> None:
        self.objective_losses = 0.0
        self._unchecked_loss = 0.0

    def pop_loss(self) -> float:
        """Return the sum of the losses since the last call. It waits for the device."""
        loss = float(self._unchecked_loss)
        self._unchecked_loss = 0.0
        return loss

    def run_shard(self, model: Any, inputs: Inputs, denominators: Tensor, run_eager_step: EagerStep) -> Tensor:
        """Accumulate the gradients of one shard, and return its loss.

        Args:
            model (`nn.Module`):
                The module, or its wrapper.
            inputs (`dict[str, Any]`):
                One of the shards from `begin_step`.
            denominators (`Tensor` of shape `(objective_count,)`):
                From `begin_step`.
            run_eager_step (`Callable`):
                `Trainer.training_step`, for passes without CUDA graphs.
        """
        self._step.started_inputs.append(inputs)
        initial_count = self.micro_batch_count

        def run_passes() -> Tensor:
            if self.micro_batch_count != initial_count:
                # The out-of-memory error also discarded the gradients of this step's earlier shards.
                self.objective_losses = self._step.initial_objective_losses + 0.0
                for earlier_inputs in self._step.started_inputs[:-1]:
                    self._run_micro_batches(model, earlier_inputs, denominators, run_eager_step)
            return self._run_micro_batches(model, inputs, denominators, run_eager_step)

        # DDP and FSDP communicate inside a pass, so no process can repeat one alone.
        can_retry = self.graphed_module or processes.get_world_size() == 1
        with self._compiled_layers.enable_compilation() if self.args.torch_compile else nullcontext():
            loss = self._retry_on_oom(run_passes) if can_retry else run_passes()
        if self.graphed_module and self.accelerator.sync_gradients:
            if processes.get_world_size() > 1:
                torch.distributed.all_reduce(self.graphed_module.gradients.values)
            self._prefetch_inputs()
        return loss

    def _run_micro_batches(self, model: Any, shard: Inputs, denominators: Tensor, run_eager_step: EagerStep) -> Tensor:
        def run_pass(inputs: Inputs) -> Tensor:
            if not self.graphed_module:
                return run_eager_step(model, inputs, denominators)
            losses = self.graphed_module.accumulate_gradients(
                inputs["static_batches"], denominators, inputs["sampling_seed"], inputs["dropout_seed"]
            )
            return self.record_loss(*losses)

        if self.micro_batch_count == 1:
            return run_pass(shard)
        losses = []
        for offset in range(self.micro_batch_count):
            index = shard["index"] + offset * self.shard_count
            inputs = self._create_inputs(self._step.batch_sampler, self._step.index, index, self.micro_batch_count)
            with self.accelerator.no_sync(model) if offset + 1 < self.micro_batch_count else nullcontext():
                losses.append(run_pass(inputs))
        return torch.stack(losses).sum()

    def _retry_on_oom(self, function: Callable[[], T]) -> T:
        while True:
            try:
                return function()
            except torch.OutOfMemoryError:
                if self.micro_batch_count >= _MAX_MICRO_BATCH_COUNT:
                    raise
            # Outside the handler, whose traceback holds the activations.
            self.module.zero_grad()
            if self.graphed_module:
                self.graphed_module.gradients.clear()
                self.graphed_module.release_graphs()
            clear_device_cache(garbage_collection=True)
            self.micro_batch_count *= 2
            message = "Out of memory: each batch is now split into %d micro-batches. The gradients stay the same."
            log.info(message, self.micro_batch_count)

    def run_trial_pass(self, batch_sampler: BatchSampler, reserved_floats: int = 0) -> None:
        """Run forward and backward over the first micro-batch, to time it and to find a micro-batch count that fits.

        Args:
            batch_sampler (`BatchSampler`):
                Provides the batches of step 0.
            reserved_floats (`int`, *optional*, defaults to `0`):
                Device memory to hold during the pass, for buffers that training allocates later.
        """

        def run_pass() -> None:
            denominators = torch.ones(len(self.module.objectives), device=self.args.device)
            inputs = self._create_inputs(batch_sampler, 0, 0, self.micro_batch_count)
            with self.accelerator.autocast():
                loss, _ = self.run_forward(self.module.train(), inputs, denominators)
            loss.backward()
            loss.item()

        reserved_memory = torch.empty(reserved_floats, device=self.args.device)
        with select_attention_kernels(self.args.device):
            self._retry_on_oom(run_pass)
        del reserved_memory
        self.module.zero_grad()

    def synchronize_micro_batch_count(self) -> None:
        self.micro_batch_count = max(processes.gather_results(lambda: self.micro_batch_count))

    def can_use_graphs(self, trainer_obstacle: str | None) -> bool:
        """Return whether CUDA graphs are enabled and possible. `trainer_obstacle` names what the trainer overrides."""
        if not self.args.cuda_graphs or self.args.device.type not in RECORDERS:
            return False
        obstacle = trainer_obstacle or find_capture_obstacle(self.module, self.args)
        if obstacle:
            log.info("Training runs without CUDA graphs, which cannot capture %s.", obstacle)
        return obstacle is None

    @contextmanager
    def use_graphs(self, mixed_precision: str) -> Iterator[None]:
        """Set `graphed_module` for the duration of one training loop."""
        if processes.get_world_size() > 1:
            for parameter in self.module.parameters():
                torch.distributed.broadcast(parameter.data, src=0)
        self.module.zero_grad()
        self.graphed_module = GraphedModule(self.module, mixed_precision, self.accelerator.scaler)
        try:
            yield
        finally:
            self.graphed_module.release_graphs()
            self.module.zero_grad()
            self.graphed_module = None
            self._prefetched_inputs = {}
