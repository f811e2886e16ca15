"""Dual supervised learning (Xia et al., 2017)."""

import numpy as np
import torch
from torch import Tensor

from hf_lowres.text.languages import Direction
from hf_lowres.training.data.packing import Batch
from hf_lowres.training.data.tasks import TRANSLATION_TASK
from hf_lowres.training.network import ForwardPass
from hf_lowres.training.objectives import Objective


def compute_duality_gaps(forward_pass: ForwardPass, backward_pass: ForwardPass, marginals: np.ndarray) -> Tensor:
    """Compute log P(x) + log P(y | x) - log P(y) - log P(x | y) for each pair of a batch.

    Args:
        forward_pass: Pass of the source-to-target model.
        backward_pass: Pass of the target-to-source model over the same pairs.
        marginals: log P(x) - log P(y) for every pair of the task, indexed by `batch.indices`.
    """
    conditionals = backward_pass.sentence_losses() - forward_pass.sentence_losses()
    return torch.from_numpy(marginals[forward_pass.batch.indices]).to(conditionals) + conditionals


class DualityObjective(Objective):
    """The regularizer λ gap², added to -log P(y | x) - log P(x | y).

    It reuses the forward passes of both translation losses, and is normalized by the same token count.

    Args:
        direction: Source-to-target direction.
        marginals: log P(x) - log P(y) for every training pair.
        weight: λ.
    """

    def __init__(self, direction: Direction, marginals: np.ndarray, weight: float) -> None:
        super().__init__(weight)
        self.direction = direction
        self.marginals = marginals

    def forward(self, step: ForwardPass) -> Tensor:
        if step.batch.direction != self.direction:
            return step.batch.weights.new_zeros(())
        backward_pass = next(sibling for sibling in step.sibling_passes if self._is_backward(sibling.batch))
        gaps = compute_duality_gaps(step, backward_pass, self.marginals)
        self.note(step, duality_gap=gaps.detach().abs())
        return (step.batch.weights * gaps**2).sum()

    def _is_backward(self, batch: Batch) -> bool:
        return batch.task == TRANSLATION_TASK and batch.direction == self.direction.reversed
