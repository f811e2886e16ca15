"""Forward and backward passes of a `TrainingModule`, replayed as one CUDA graph for each task and batch shape."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_lowres.errors import summarize_error
from hf_lowres.progress import log
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.packing import Batch
from hf_lowres.training.objectives import MetricTotals, Objective
from hf_lowres.training.runtime.cuda_graphs import CudaGraphRecorder
from hf_lowres.training.runtime.gradient_buffer import GradientBuffer
from hf_lowres.training.runtime.static_batch import list_tensors, map_tensors
from hf_lowres.training.training_module import TrainingModule

# By device type.
RECORDERS: dict[str, Callable[[], Any]] = {"cuda": CudaGraphRecorder}
# Further shapes run eagerly.
MAX_GRAPH_COUNT = 48
# A replay launches the eager pass's kernels. Only the order of atomic additions differs, and the rounding after it.
_RELATIVE_TOLERANCE = 0.02
# Optimizers that work inside the backward pass, or that change the weights before the forward pass.
_EAGER_OPTIMIZERS = ("lomo", "layerwise", "schedule_free")
_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def find_capture_obstacle(module: TrainingModule, args: TranslationArguments) -> str | None:
    """Return what prevents the capture of this module's passes under `args`, or `None` if nothing does."""
    for name, objective in module.objectives.items():
        if not _allows_capture(objective):
            return f"the objective `{name}`"
    for network in module.networks.values():
        if any(getattr(stack, "layerdrop", 0) for stack in network.loaded_model.architecture.stacks):
            return "LayerDrop"
        if network.loaded_model.spec.manifest.has_two_encoders:
            return "a second encoder"
    if len({parameter.dtype for parameter in module.parameters() if parameter.requires_grad}) != 1:
        return "trained parameters of several dtypes"
    for option in ("gradient_checkpointing", "activation_checkpointing", "soft_words", "torch_compile_mode"):
        if getattr(args, option, None):
            return f"training.{option}"
    if any(name in args.optim for name in _EAGER_OPTIMIZERS):
        return "training.optim"
    return None


def _allows_capture(objective: Objective) -> bool:
    """A subclass that overrides `forward` does not inherit its parent's `allows_capture`."""
    members = next(vars(cls) for cls in type(objective).__mro__ if {"forward", "allows_capture"} & vars(cls).keys())
    return members.get("allows_capture", False)


@dataclass(frozen=True)
class PassResult:
    loss: Tensor
    objective_losses: Tensor
    # What each objective noted for the log.
    figures: list[MetricTotals]
    parameter_indices: list[int]


@dataclass(frozen=True)
class CapturedPass:
    inputs: list[Tensor]
    replay: Callable[[], None]
    result: PassResult


class GraphedModule(nn.Module):
    """Takes the position of DDP's wrapper for one training loop, with any number of processes.

    The first optimizer step runs eagerly, and so does the first batch of each shape. The next batch of that shape is
    run eagerly, captured and replayed, and the two losses and gradients are compared. If they differ or the capture
    fails, all further batches run eagerly.

    Args:
        module (`TrainingModule`):
            The module, on its device and inside `in_training()`. `find_capture_obstacle` must accept it.
        mixed_precision (`str`):
            `bf16`, `fp16` or `no`.
        scaler (`torch.amp.GradScaler`, *optional*):
            Scales the loss under fp16.
    """

    def __init__(self, module: TrainingModule, mixed_precision: str, scaler: Any = None) -> None:
        super().__init__()
        self.module = module
        self.replay_count = 0
        self._scaler = scaler
        self._parameter_list = list(module.parameters())
        self.gradients = GradientBuffer([parameter for parameter in self._parameter_list if parameter.requires_grad])
        self._device = self.gradients.values.device
        self._autocast_dtype = _AUTOCAST_DTYPES.get(mixed_precision)
        self._denominators = torch.ones(len(module.objectives), device=self._device)
        self._loss_scale = torch.ones((), device=self._device)
        self._recorder = RECORDERS[self._device.type]()
        self._captured_passes: dict[Hashable, CapturedPass] = {}
        self._seen_keys: set[Hashable] = set()
        # A graph's memory pool is never lent out, so the optimizer allocates its state first.
        self._has_optimizer_stepped = False
        self._parameter_states = self._get_parameter_states()

    @property
    def graph_count(self) -> int:
        return len(self._captured_passes)

    def accumulate_gradients(
        self, batches: Sequence[Batch], denominators: Tensor, sampling_seed: int, dropout_seed: int
    ) -> tuple[Tensor, Tensor]:
        """Add the gradients of `batches` to the parameters' `grad`.

        Args:
            batches (`Sequence[Batch]`):
                Results of `pad_to_static_size`, on the host.
            denominators (`Tensor` of shape `(objective_count,)`):
                Each objective's token or sentence count in the whole optimizer step.
            sampling_seed (`int`):
                Selects the unused vocabulary rows in the softmax.
            dropout_seed (`int`):
                Selects the dropout masks.

        Returns:
            `tuple[Tensor, Tensor]`: What `TrainingModule.forward` returns, detached.
        """
        if self.gradients.is_empty:
            self._release_stale_graphs()
        self._denominators.copy_(denominators)
        if self._scaler:
            self._loss_scale.copy_(self._scaler.scale(torch.ones_like(self._loss_scale)))
        loss = torch.zeros_like(self._loss_scale)
        objective_losses = torch.zeros_like(denominators)
        for batch_index, batch in enumerate(batches):
            self.module.networks[batch.model].vocabulary.load_sample(sampling_seed)
            result = self._run_batch(batch, sampling_seed, dropout_seed + batch_index)
            self.gradients.attach(result.parameter_indices)
            loss += result.loss
            objective_losses += result.objective_losses
            for objective, figures in zip(self.module.objectives.values(), result.figures, strict=True):
                objective.add_metrics(figures)
        return loss, objective_losses

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The training loop calls this before its first step and after each optimizer step."""
        self._has_optimizer_stepped |= not self.gradients.is_empty
        self.gradients.clear()

    def release_graphs(self) -> None:
        """Free the graphs and their memory pool. Shapes are captured again as they recur."""
        self._captured_passes.clear()
        if self._recorder:
            self._recorder = RECORDERS[self._device.type]()

    def _get_parameter_states(self) -> list[tuple[int, bool]]:
        return [(parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameter_list]

    def _release_stale_graphs(self) -> None:
        """A callback may have moved or frozen parameters, and a graph would go on using the old ones."""
        states = self._get_parameter_states()
        if states != self._parameter_states:
            self._parameter_states = states
            self.release_graphs()
            self.gradients = GradientBuffer([weight for weight in self._parameter_list if weight.requires_grad])

    def _run_batch(self, batch: Batch, sampling_seed: int, dropout_seed: int) -> PassResult:
        tensors = list_tensors(batch)
        objective_weights = tuple(objective.weight for objective in self.module.objectives.values())
        shapes = tuple(tensor.shape for tensor in tensors)
        key = (batch.task, batch.model, batch.direction, batch.is_filler, shapes, objective_weights)
        if captured := self._captured_passes.get(key):
            for destination, source in zip(captured.inputs, tensors, strict=True):
                destination.copy_(source, non_blocking=True)
            return self._replay(captured, dropout_seed)

        self.module.train()
        device_batch = map_tensors(batch, lambda tensor: tensor.to(self._device, non_blocking=True, copy=True))
        run_pass = partial(self._run_pass, device_batch, sampling_seed)
        may_capture = self._recorder and self._has_optimizer_stepped and self.graph_count < MAX_GRAPH_COUNT
        if may_capture and key in self._seen_keys:
            if captured := self._capture_or_disable(run_pass, list_tensors(device_batch), dropout_seed):
                self._captured_passes[key] = captured
                return self._replay(captured, dropout_seed)
        elif self._recorder:
            self._seen_keys.add(key)
        self._seed_dropout(dropout_seed)
        return run_pass()

    def _run_pass(self, batch: Batch, sampling_seed: int) -> PassResult:
        objectives = list(self.module.objectives.values())
        earlier_figures = [objective.pop_metrics() for objective in objectives]
        dtype = self._autocast_dtype
        try:
            with torch.autocast(self._device.type, dtype, enabled=dtype is not None, cache_enabled=False):
                loss, objective_losses = self.module([batch], self._denominators, sampling_seed)
        finally:
            figures = [objective.pop_metrics() for objective in objectives]
            for objective, earlier in zip(objectives, earlier_figures, strict=True):
                objective.add_metrics(earlier)
        parameter_indices = self.gradients.add_gradients(loss * self._loss_scale) if loss.requires_grad else []
        return PassResult(loss.detach(), objective_losses, figures, parameter_indices)

    def _replay(self, captured: CapturedPass, dropout_seed: int) -> PassResult:
        self._seed_dropout(dropout_seed)
        captured.replay()
        self.replay_count += 1
        return captured.result

    def _seed_dropout(self, seed: int) -> None:
        """A replay reads the generator's seed and offset, so it draws the masks of an eager pass."""
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def _capture_or_disable(
        self, run_pass: Callable[[], PassResult], inputs: list[Tensor], dropout_seed: int
    ) -> CapturedPass | None:
        """Leaves the accumulated gradients as they are, whatever the graph does to the buffer."""
        earlier_gradients = None if self.gradients.is_empty else self.gradients.values.to("cpu", copy=True)
        loss_scale = self._loss_scale.clone()
        # The scaler's first values overflow on purpose, and infinite gradients cannot be compared.
        self._loss_scale.fill_(1.0)
        try:
            return self._capture_and_verify(run_pass, inputs, dropout_seed)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.warning("CUDA graphs are disabled, and training continues eagerly: %s", summarize_error(error))
            self._recorder = None
            self.release_graphs()
            return None
        finally:
            self._loss_scale.copy_(loss_scale)
            if earlier_gradients is None:
                self.gradients.values.zero_()
            else:
                self.gradients.values.copy_(earlier_gradients)

    def _capture_and_verify(
        self, run_pass: Callable[[], PassResult], inputs: list[Tensor], dropout_seed: int
    ) -> CapturedPass:
        self.gradients.values.zero_()
        self._seed_dropout(dropout_seed)
        expected_loss = self._recorder.warm_up(run_pass).loss
        expected_gradients = self.gradients.sample_values()
        replay, result = self._recorder.capture(run_pass)
        self.gradients.values.zero_()
        self._seed_dropout(dropout_seed)
        replay()
        _check_match("loss", result.loss, expected_loss)
        _check_match("gradient", self.gradients.sample_values(), expected_gradients)
        return CapturedPass(inputs, replay, result)


def _check_match(name: str, actual: Tensor, expected: Tensor) -> None:
    difference = float(torch.linalg.vector_norm(actual - expected))
    norm = float(torch.linalg.vector_norm(expected))
    # Written so that NaN fails.
    if not difference <= _RELATIVE_TOLERANCE * norm:
        raise RuntimeError(f"a graph's {name} differs from the eager one by {difference:.3g}, at a norm of {norm:.3g}.")
