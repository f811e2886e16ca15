"""Pretraining objectives that reconstruct a sentence from a corrupted version."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from hf_lowres.training.data.packing import Batch, pack_ids
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.network import ForwardPass
from hf_lowres.training.objectives import TranslationObjective


def mask_span(token_ids: np.ndarray, mask_id: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Mask a random contiguous half of `token_ids`, and return the corrupted ids and the masked positions."""
    span_length = -(-len(token_ids) // 2)
    positions = generator.integers(len(token_ids) - span_length + 1) + np.arange(span_length)
    return np.where(np.isin(np.arange(len(token_ids)), positions), mask_id, token_ids), positions


def mask_tokens(
    token_ids: np.ndarray, mask_id: int, replacement_ids: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Select 15% of the positions, and at least one: 80% of them are masked, 10% replaced and 10% unchanged.

    Args:
        token_ids: Token ids of one sentence.
        mask_id: Id of the mask token.
        replacement_ids: Ids from which the random replacements are sampled.
        generator: Random number generator.

    Returns:
        The corrupted ids and the selected positions.
    """
    shuffled_positions = generator.permutation(len(token_ids))
    positions = shuffled_positions[: max(1, int(0.15 * len(token_ids) + generator.random()))]
    random_values = generator.random(len(positions))
    random_ids = generator.choice(replacement_ids, len(positions))
    corrupted_ids = token_ids.copy()
    corrupted_ids[positions] = np.select(
        [random_values < 0.8, random_values < 0.9], [mask_id, random_ids], token_ids[positions]
    )
    return corrupted_ids, positions


class DenoisingObjective(TranslationObjective):
    """The denoising autoencoder loss -log P(x | noise(x)) (Lample et al., 2018).

    Args:
        tasks: Denoising tasks by name. The tasks apply the noise.
        smoothing: Label smoothing factor.
        weight: Weight of the loss.
    """

    def __init__(self, tasks: Mapping[str, Task], smoothing: float, weight: float = 1.0) -> None:
        super().__init__(smoothing, weight)
        self.tasks = tasks

    def applies_to(self, batch: Batch) -> bool:
        return batch.task in self.tasks


class _MaskingObjective(DenoisingObjective):
    # Fraction of the tokens that is predicted. The loss is divided by it, because the trainer normalizes by all tokens.
    mask_ratio: ClassVar[float]

    def corrupt_tokens(
        self, task: Task, token_ids: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the corrupted ids and the positions to predict."""
        raise NotImplementedError

    def compute_losses(self, step: ForwardPass, task: Task, sources: list, labels: list, positions: list) -> Tensor:
        """Compute the token losses of `labels`, the original ids at `positions` (which exclude the source prefix)."""
        raise NotImplementedError

    def forward(self, step: ForwardPass) -> Tensor:
        task = self.tasks[step.batch.task]
        sources = []
        labels = []
        positions = []
        for index in step.batch.indices:
            prefix, token_ids, suffix = task.tokenizer.split_source(task.sources[index])
            if not len(token_ids):
                # A sentence that tokenizes to nothing still needs one token to predict.
                token_ids = np.array([task.tokenizer.spec.vocabulary.unk_id])
            generator = np.random.default_rng([step.seed or 0, index])
            corrupted_ids, masked_positions = self.corrupt_tokens(task, token_ids, generator)
            sources.append(np.concatenate([prefix, corrupted_ids, suffix]))
            labels.append(token_ids[masked_positions])
            positions.append(masked_positions)
        return self.compute_losses(step, task, sources, labels, positions).sum() / self.mask_ratio


class MassObjective(_MaskingObjective):
    """MASS: the decoder predicts only the masked span, at its original positions (Song et al., 2019)."""

    mask_ratio: ClassVar[float] = 0.5

    def corrupt_tokens(
        self, task: Task, token_ids: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        return mask_span(token_ids, task.tokenizer.spec.vocabulary.unk_id, generator)

    def compute_losses(self, step: ForwardPass, task: Task, sources: list, labels: list, positions: list) -> Tensor:
        indices = step.batch.indices
        forced_ids = np.array(task.tokenizer.special_ids.forced_ids, np.int64)
        targets = [np.append(forced_ids, span_ids) for span_ids in labels]
        batch = pack_ids(task, sources, targets, indices, task.weights[indices])
        span_starts = [span_positions[0] for span_positions in positions]
        # The appended 0 is the offset of padding tokens.
        offsets = torch.tensor([*span_starts, 0])[batch.target.pair_indices]
        batch = replace(batch, target=replace(batch.target, positions=batch.target.positions + offsets))
        return ForwardPass(step.networks, batch.to(step.batch.labels.device), step.seed).token_losses(self.smoothing)


class MaskedLanguageModelObjective(_MaskingObjective):
    """MLM: the output layer predicts the masked tokens from the encoder states (Devlin et al., 2019)."""

    mask_ratio: ClassVar[float] = 0.15

    def corrupt_tokens(
        self, task: Task, token_ids: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        return mask_tokens(token_ids, task.tokenizer.spec.vocabulary.unk_id, task.sources.ids, generator)

    def compute_losses(self, step: ForwardPass, task: Task, sources: list, labels: list, positions: list) -> Tensor:
        indices = step.batch.indices
        device = step.batch.labels.device
        targets = [task.targets[index] for index in indices]
        batch = pack_ids(task, sources, targets, indices, task.weights[indices]).to(device)
        pair_indices = np.repeat(np.arange(len(positions)), list(map(len, positions)))
        source_positions = np.concatenate(positions) + task.tokenizer.source_prefix_length
        states = ForwardPass(step.networks, batch, step.seed).gather_encoder_states(
            torch.from_numpy(pair_indices).to(device), torch.from_numpy(source_positions).to(device)
        )
        label_ids = torch.from_numpy(np.concatenate(labels)).to(device)
        return step.network.vocabulary.compute_losses(states, label_ids, step.seed)


OBJECTIVES: dict[str, type[DenoisingObjective]] = {
    "denoise": DenoisingObjective,
    "mass": MassObjective,
    "mlm": MaskedLanguageModelObjective,
}
