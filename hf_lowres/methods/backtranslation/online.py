"""Online back-translation: at each optimizer step, the current model generates pairs for directions without data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hf_lowres.decoding.backends.base import SamplingConfig
from hf_lowres.decoding.checks.degeneration import has_repetition
from hf_lowres.methods.multilingual.directions import PivotRoute
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction
from hf_lowres.training.data.packing import Batch, pack_ids
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.network import ForwardPass
from hf_lowres.training.objectives import Objective, compute_kl_divergences
from hf_lowres.training.sampling import sample_translations

_GREEDY = SamplingConfig(top_k=1)


class BacktranslationData(NamedTuple):
    """The data from which one route's synthetic pairs are generated.

    Attributes:
        route: Direction of generation, and directions to train.
        task: Task whose sources x are translated.
        real_sentences: The real sentence y for each x.
        is_anchored: Whether the generating direction is regularized toward its initial distribution.
        allowed_ids: Token ids that a translation may contain, or `None` for all.
    """

    route: PivotRoute
    task: Task
    real_sentences: Sequence[str]
    is_anchored: bool
    allowed_ids: np.ndarray | None = None


class OnlineBacktranslationObjective(Objective):
    """The loss -log P(y | z) - log P(z | y) + a KL(P_initial(z | x) ‖ P(z | x)), for the greedy translation z of x.

    The KL term regularizes the direction that generates z, whose decoder would drift under the other two terms.

    Args:
        data_by_task: Input data by task name.
        tokenizers: Tokenizer of each trained direction.
        smoothing: Label smoothing factor for real targets.
        anchor: Weight a of the KL term.
    """

    def __init__(
        self,
        data_by_task: Mapping[str, BacktranslationData],
        tokenizers: Mapping[Direction, TranslationTokenizer],
        smoothing: float,
        anchor: float,
    ) -> None:
        super().__init__()
        self.data_by_task = data_by_task
        self.tokenizers = tokenizers
        self.smoothing = smoothing
        self.anchor = anchor
        self._initial_values: list[tuple[nn.Parameter, Tensor]] = []

    def store_initial_parameters(self, parameters: Sequence[nn.Parameter]) -> None:
        """Copy the current values of all trainable `parameters`, if the KL term needs them."""
        if any(data.is_anchored for data in self.data_by_task.values()):
            self._initial_values = [(parameter, parameter.detach().clone()) for parameter in parameters]

    @contextmanager
    def _use_initial_parameters(self) -> Iterator[None]:
        current_values = [parameter.data for parameter, _ in self._initial_values]
        # Autocast would otherwise reuse its cached casts of the swapped-out values.
        torch.clear_autocast_cache()
        try:
            for parameter, value in self._initial_values:
                parameter.data = value
            with torch.no_grad():
                yield
        finally:
            for (parameter, _), value in zip(self._initial_values, current_values, strict=True):
                parameter.data = value
            torch.clear_autocast_cache()

    def applies_to(self, batch: Batch) -> bool:
        return batch.task in self.data_by_task

    def count_units(self, batch: Batch) -> int:
        """Count target tokens. The length of y approximates that of z, which is unknown before the forward pass."""
        return len(batch.labels) * len(self.data_by_task[batch.task].route.trained_directions)

    def forward(self, step: ForwardPass) -> Tensor:
        data = self.data_by_task[step.batch.task]
        task = data.task
        indices = step.batch.indices
        input_ids = [task.sources[index].tolist() for index in indices]
        with step.network.disable_dropout(), torch.no_grad():
            generation_pass = ForwardPass(step.networks, step.batch, step.seed)
            hypotheses = sample_translations(generation_pass, task.tokenizer, 1, _GREEDY, data.allowed_ids, input_ids)
        synthetic_texts = task.tokenizer.decode([hypothesis.ids for hypothesis in hypotheses])
        real_texts = [data.real_sentences[index] for index in indices]
        valid_mask = np.array(
            [
                hypothesis.finished and not has_repetition(hypothesis.ids, source_ids)
                for hypothesis, source_ids in zip(hypotheses, input_ids, strict=True)
            ]
        )
        self.note(step, unsound_rate=~valid_mask)

        def create_batch(tokenizer: TranslationTokenizer, *sides: list[list[int]]) -> Batch:
            """Invalid and overlong pairs have weight 0, so truncation only keeps them within the position limit."""
            max_tokens = tokenizer.spec.max_tokens
            length_mask = [max(map(len, pair)) <= max_tokens for pair in zip(*sides, strict=True)]
            weights = task.weights[indices] * valid_mask * length_mask
            sources, targets = ([np.array(ids[:max_tokens]) for ids in side] for side in sides)
            batch = pack_ids(replace(task, tokenizer=tokenizer), sources, targets, indices, weights)
            return batch.to(step.batch.labels.device)

        loss_terms = []
        for direction in data.route.trained_directions:
            tokenizer = self.tokenizers[direction]
            has_real_target = tokenizer.direction == data.route.direction
            sources, targets = (synthetic_texts, real_texts) if has_real_target else (real_texts, synthetic_texts)
            batch = create_batch(tokenizer, tokenizer.encode_sources(sources), tokenizer.encode_targets(targets))
            # A synthetic target may contain any token, so it needs the full softmax, which `seed=None` selects.
            training_pass = ForwardPass(step.networks, batch, step.seed if has_real_target else None)
            loss_terms.append((batch, training_pass.token_losses(self.smoothing if has_real_target else 0.0)))
        if data.is_anchored:
            batch = create_batch(task.tokenizer, input_ids, task.tokenizer.encode_targets(synthetic_texts))
            loss_terms.append((batch, self._compute_anchor_losses(step, batch)))
        weighted_sums = [(losses * batch.weights[batch.label_pair_indices]).sum() for batch, losses in loss_terms]
        return torch.stack(weighted_sums).sum()

    def _compute_anchor_losses(self, step: ForwardPass, batch: Batch) -> Tensor:
        with step.network.disable_dropout():
            with self._use_initial_parameters():
                initial_log_probabilities = ForwardPass(step.networks, batch, None).compute_log_probabilities()
            log_probabilities = ForwardPass(step.networks, batch, None).compute_log_probabilities()
            return self.anchor * compute_kl_divergences(initial_log_probabilities, log_probabilities)
