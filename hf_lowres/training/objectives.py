"""The terms of the training loss."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from hf_lowres.training.data.packing import Batch
from hf_lowres.training.data.tasks import TRANSLATION_TASK
from hf_lowres.training.network import ForwardPass, Network

# For each metric name, the sum and the count of its values. Either may be a tensor on the device.
MetricTotals = dict[str, tuple[Any, Any]]


def compute_kl_divergences(teacher: Tensor, student: Tensor) -> Tensor:
    """Return KL(teacher ‖ student) for each row of two matrices of log-probabilities."""
    return (teacher.exp() * (teacher - student)).sum(dim=1)


class Objective(nn.Module):
    """A weighted loss term, which may have its own parameters.

    `forward` returns the sum over a batch. The trainer divides it by the number of `unit`s in the entire optimizer
    step, across accumulation steps and processes, so the gradient does not depend on how a step is split into batches.

    Args:
        weight: The factor of this term in the total loss.
    """

    unit: ClassVar[Literal["tokens", "sentences"]] = "tokens"
    # Whether it supports FSDP: it runs each layer a fixed number of times, and holds no model parameters.
    allows_sharding: ClassVar[bool] = False
    # Whether `forward` may be replayed as a CUDA graph: it reads only the tensors of its own batch, reads nothing back
    # from the device, and ignores padding slots. A class that overrides `forward` must declare this again.
    allows_capture: ClassVar[bool] = False

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight
        self._metrics: MetricTotals = {}

    def note(self, step: ForwardPass, **metrics: Any) -> None:
        """Record metrics, whose means are logged with the loss.

        Args:
            step: The current forward pass. Metrics of filler batches are ignored.
            **metrics: An array or tensor of values for each metric name.
        """
        if step.batch.is_filler:
            return
        for name, values in metrics.items():
            total = (values.detach() if isinstance(values, Tensor) else values).sum()
            self.add_metrics({name: (total, len(values))})

    def add_metrics(self, metrics: MetricTotals) -> None:
        """Accumulate sums and counts, without synchronizing with the device."""
        for name, (total, count) in metrics.items():
            previous_total, previous_count = self._metrics.get(name, (0.0, 0))
            self._metrics[name] = (previous_total + total, previous_count + count)

    def pop_metrics(self) -> MetricTotals:
        """Return and reset the accumulated metrics, without synchronizing with the device."""
        metrics = self._metrics
        self._metrics = {}
        return metrics

    def collect_metrics(self) -> dict[str, tuple[Any, int]]:
        """Return and reset the accumulated metrics, as Python numbers."""
        return {name: (float(total), int(count)) for name, (total, count) in self.pop_metrics().items()}

    def applies_to(self, batch: Batch) -> bool:
        """Test whether `forward` should be called for `batch`."""
        return batch.task == TRANSLATION_TASK

    def count_units(self, batch: Batch) -> int:
        """Return the contribution of `batch` to this objective's denominator."""
        return len(batch.labels) if self.unit == "tokens" else batch.sentence_count

    def forward(self, step: ForwardPass) -> Tensor:
        """Return the loss summed over `step.batch`."""
        raise NotImplementedError


class TranslationObjective(Objective):
    """The cross-entropy -Σ w log P(y | x), where w is the weight of a pair.

    Args:
        smoothing: The label smoothing factor.
        weight: The factor of this term in the total loss.
    """

    allows_sharding: ClassVar[bool] = True
    allows_capture: ClassVar[bool] = True

    def __init__(self, smoothing: float = 0.0, weight: float = 1.0) -> None:
        super().__init__(weight)
        self.smoothing = smoothing

    def forward(self, step: ForwardPass) -> Tensor:
        return (step.token_losses(self.smoothing) * step.batch.weights[step.batch.label_pair_indices]).sum()


class RDropObjective(TranslationObjective):
    """R-Drop (Liang et al., 2021): the mean loss of two dropout passes, plus α / 4 (KL(p ‖ q) + KL(q ‖ p)).

    The distributions p and q are over the working vocabulary.

    Args:
        base_objective: Supplies the label smoothing factor and the weight.
        alpha: α, the weight of the consistency term.
    """

    allows_capture: ClassVar[bool] = True

    def __init__(self, base_objective: TranslationObjective, alpha: float) -> None:
        super().__init__(base_objective.smoothing, base_objective.weight)
        self.alpha = alpha

    def forward(self, step: ForwardPass) -> Tensor:
        second_pass = ForwardPass(step.networks, step.batch, step.seed)
        log_p, log_q = (
            forward_pass.network.vocabulary.compute_used_logits(forward_pass.decoder_states).float().log_softmax(dim=1)
            for forward_pass in (step, second_pass)
        )
        divergences = ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(dim=1)
        divergence = divergences @ step.batch.weights[step.batch.label_pair_indices]
        return (super().forward(step) + super().forward(second_pass)) / 2 + self.alpha / 4 * divergence


class WeightDistanceObjective(Objective):
    """‖θ - θ₀‖², the squared distance of the trained parameters from their initial values (Miceli Barone et al., 2017).

    Args:
        networks: The models whose current parameters become θ₀.
        weight: The factor of this term in the total loss.
    """

    unit: ClassVar[Literal["tokens", "sentences"]] = "sentences"

    def __init__(self, networks: Iterable[Network], weight: float) -> None:
        super().__init__(weight)
        # A plain list is not registered with the module, which keeps the initial values out of checkpoints.
        self._parameter_pairs = [
            (parameter, parameter.detach().clone())
            for network in networks
            for parameter in network.get_trained_parameters()
        ]

    def applies_to(self, batch: Batch) -> bool:
        return True

    def forward(self, step: ForwardPass) -> Tensor:
        """Compute the distance once for all sibling passes, times the sentence count that the trainer divides by."""
        real_passes = [sibling for sibling in step.sibling_passes if not sibling.batch.is_filler] or [step]
        if step is not real_passes[0]:
            return torch.zeros((), device=step.batch.labels.device)
        self._parameter_pairs = [(current, initial.to(current.device)) for current, initial in self._parameter_pairs]
        distances = [mse_loss(current, initial, reduction="sum") for current, initial in self._parameter_pairs]
        return torch.stack(distances).sum() * sum(sibling.batch.sentence_count for sibling in real_passes)
