"""Dual learning from monolingual data (He et al., 2016)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hf_lowres.decoding.backends.base import Hypothesis, SamplingConfig
from hf_lowres.decoding.checks.degeneration import has_repetition
from hf_lowres.methods.dual_learning.config import RewardConfig
from hf_lowres.methods.dual_learning.language_models import LanguageModel
from hf_lowres.methods.dual_learning.reward_functions import RewardFunctions
from hf_lowres.text.copy_detection import CopyDetector
from hf_lowres.text.languages import Direction
from hf_lowres.training.data.packing import Batch, pack_ids
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.network import ForwardPass
from hf_lowres.training.objectives import Objective
from hf_lowres.training.sampling import sample_translations

ROUND_TRIP = "round trip"


@dataclass(frozen=True)
class RoundTrip:
    """The tasks and the language model of the round trip that starts from one language.

    Attributes:
        forward_task: Holds each monolingual sentence as a source of the forward model, and as a target of the
            backward model.
        backward_task: Task of the model that reconstructs the sentences.
        language_model: Scores the fluency of the intermediate translations.
    """

    forward_task: Task
    backward_task: Task
    language_model: LanguageModel


def compute_advantages(rewards: np.ndarray, valid_mask: np.ndarray, epsilon: float = 1e-6) -> np.ndarray:
    """Normalize the rewards of each source's samples to zero mean and unit variance.

    An invalid sample receives the source's minimum valid reward minus 1.

    Args:
        rewards: Reward of each sampled translation, of shape `(batch_size, sample_count)`.
        valid_mask: Same shape; `False` for copied, empty, unfinished, overlong or repetitive samples.
        epsilon: Added to the standard deviation.

    Returns:
        Advantages of the same shape; all zero for a source without valid samples.
    """
    min_valid_reward = np.where(valid_mask, rewards, np.inf).min(axis=1, keepdims=True)
    invalid_reward = np.where(np.isfinite(min_valid_reward), min_valid_reward - 1, 0)
    rewards = np.where(valid_mask, rewards, invalid_reward)
    mean_reward = rewards.mean(axis=1, keepdims=True)
    reward_std = rewards.std(axis=1, keepdims=True)
    return (rewards - mean_reward) / (reward_std + epsilon)


def _deduplicate_samples(
    samples: list[Hypothesis], sample_count: int
) -> tuple[list[Hypothesis], np.ndarray, np.ndarray]:
    """Return the unique samples, each one's source index, and the inverse indices of shape `(batch_size, K)`."""
    keys = [(index // sample_count, tuple(sample.ids)) for index, sample in enumerate(samples)]
    unique_samples = dict(zip(keys, samples, strict=True))
    unique_indices = {key: index for index, key in enumerate(unique_samples)}
    source_indices = np.array([source_index for source_index, _ in unique_samples])
    inverse_indices = np.array([unique_indices[key] for key in keys]).reshape(-1, sample_count)
    return list(unique_samples.values()), source_indices, inverse_indices


def _create_forward_pass(
    step: ForwardPass, task: Task, sources: list, targets: list, indices: np.ndarray
) -> ForwardPass:
    source_ids = [np.array(ids) for ids in sources]
    target_ids = [np.array(ids) for ids in targets]
    batch = pack_ids(task, source_ids, target_ids, indices, np.ones(len(indices), np.float32))
    return ForwardPass(step.networks, batch.to(step.batch.labels.device), seed=None)


class DualRewardObjective(Objective):
    """The reconstruction loss and the policy gradient of dual learning.

    For a sentence s and K sampled translations m:

        r = α log P_lm(m) / |m| + (1 - α) log P_backward(s | m) / |s|
        loss = -mean over m of [(1 - α) log P_backward(s | m) + w advantage(r) log P_forward(m | s)]

    Sampling and the policy gradient share the encoder states of s, and the reward and the reconstruction loss share
    one pass of the backward model. Duplicate samples are evaluated once.

    Args:
        round_trips: Round trips by the direction of their first translation.
        config: Sampling options and loss weights: K is `samples`, α is `alpha` and w is `policy_weight`.
        copy_detector: Detects samples that copy their source.
        smoothing: Label smoothing factor of the reconstruction loss.
        reward_functions: The user's functions, whose rewards are added to r.
    """

    def __init__(
        self,
        round_trips: Mapping[Direction, RoundTrip],
        config: RewardConfig,
        copy_detector: CopyDetector,
        smoothing: float,
        reward_functions: RewardFunctions | None = None,
    ) -> None:
        super().__init__()
        self.round_trips = round_trips
        self.config = config
        self.copy_detector = copy_detector
        self.smoothing = smoothing
        self.reward_functions = reward_functions

    def applies_to(self, batch: Batch) -> bool:
        return batch.task == ROUND_TRIP

    def forward(self, step: ForwardPass) -> Tensor:
        config = self.config
        direction = step.batch.direction
        round_trip = self.round_trips[direction]
        forward_tokenizer = round_trip.forward_task.tokenizer
        backward_tokenizer = round_trip.backward_task.tokenizer

        # The sampling policy must equal the policy whose gradient is computed, so both run without dropout.
        with step.network.disable_dropout(), torch.set_grad_enabled(config.policy_weight > 0):
            sampling = SamplingConfig(config.top_k, config.temperature)
            samples = sample_translations(step, forward_tokenizer, config.samples, sampling)
        hypotheses, source_indices, inverse_indices = _deduplicate_samples(samples, config.samples)

        indices = step.batch.indices[source_indices]
        texts = forward_tokenizer.decode([hypothesis.ids for hypothesis in hypotheses])
        original_ids = [round_trip.forward_task.targets[index].tolist() for index in indices]
        backward_sources = backward_tokenizer.encode_sources(texts)
        max_tokens = backward_tokenizer.spec.max_tokens
        original_texts = backward_tokenizer.decode(original_ids)
        is_copy = self.copy_detector.find_copies(original_texts, texts)
        valid_mask = ~is_copy & [
            hypothesis.finished
            and bool(text)
            and len(source) <= max_tokens
            and not has_repetition(hypothesis.ids, original)
            for hypothesis, text, source, original in zip(
                hypotheses, texts, backward_sources, original_ids, strict=True
            )
        ]

        # Invalid samples have weight 0 in the reconstruction loss, so truncation only keeps them within the limit.
        backward_sources = [ids[:max_tokens] for ids in backward_sources]
        backward_pass = _create_forward_pass(step, round_trip.backward_task, backward_sources, original_ids, indices)
        lengths = torch.bincount(backward_pass.batch.label_pair_indices)
        reconstruction_rewards = -(backward_pass.sentence_losses().detach() / lengths).cpu().numpy()
        fluency_rewards = np.divide(*round_trip.language_model(texts))
        rewards = config.alpha * fluency_rewards + (1 - config.alpha) * reconstruction_rewards
        metrics = {}
        if self.reward_functions:
            metrics["reward_funcs"] = self.reward_functions.compute_rewards(original_texts, texts, direction)
            rewards = rewards + metrics["reward_funcs"]
        metrics |= {
            "reward": rewards,
            "reward_language_model": fluency_rewards,
            "reward_reconstruction": reconstruction_rewards,
            "copy_rate": is_copy,
            "unsound_rate": ~valid_mask,
        }
        self.note(step, **{f"{name}_{direction}": values[inverse_indices.ravel()] for name, values in metrics.items()})

        def sum_weighted_losses(sample_weights: np.ndarray, losses: Tensor) -> Tensor:
            weights = np.bincount(inverse_indices.ravel(), sample_weights.ravel(), len(texts)) / config.samples
            return (torch.from_numpy(weights).to(losses) * losses).sum()

        reconstruction_losses = backward_pass.sentence_losses(self.smoothing)
        loss = (1 - config.alpha) * sum_weighted_losses(valid_mask[inverse_indices], reconstruction_losses)
        if config.policy_weight:
            policy_losses = self._compute_policy_losses(step, round_trip.forward_task, source_indices, hypotheses)
            advantages = compute_advantages(rewards[inverse_indices], valid_mask[inverse_indices])
            loss = loss + config.policy_weight * sum_weighted_losses(advantages, policy_losses)
        return loss

    def _compute_policy_losses(
        self, step: ForwardPass, task: Task, source_indices: np.ndarray, hypotheses: list[Hypothesis]
    ) -> Tensor:
        """Compute -log P_forward(m | s) for each sample m, reusing the encoder states of `step`."""
        special_ids = task.tokenizer.special_ids
        indices = step.batch.indices[source_indices]
        targets = []
        for hypothesis in hypotheses:
            suffix = [special_ids.eos_id] if hypothesis.finished else []
            targets.append([*special_ids.forced_ids, *hypothesis.ids, *suffix])
        policy_pass = _create_forward_pass(step, task, [task.sources[index] for index in indices], targets, indices)
        source = policy_pass.batch.source
        token_source_indices = torch.from_numpy(source_indices).to(source.ids)[source.pair_indices]
        policy_pass.encoder_states = step.gather_encoder_states(token_source_indices, source.positions)
        with step.network.disable_dropout():
            return policy_pass.sentence_losses()
