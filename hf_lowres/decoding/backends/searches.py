"""Beam search and sampling. A step consists of device operations on a `BatchState` alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_lowres.decoding.backends.base import Hypothesis, SamplingConfig
from hf_lowres.decoding.backends.batch_state import BatchState, Buffer, Scorer, StepInputs
from hf_lowres.decoding.backends.top_k import sample_tokens, select_top_k

# The score of a beam that must not be continued. It is finite, so that such beams still have an order.
_INACTIVE_SCORE = -1e9


class Constraints(NamedTuple):
    """What every hypothesis must satisfy. Its first token after `prefix` is never `end_id`.

    Args:
        prefix: The start token and the forced tokens.
        end_id: The end-of-sentence token.
        no_repeat_ngram_size: If positive, no n-gram of this size occurs twice.
        suppressed_ids: Tokens that are never selected.
        renormalize: Whether the scores are normalized again after tokens have been excluded.
    """

    prefix: Sequence[int]
    end_id: int
    no_repeat_ngram_size: int = 0
    suppressed_ids: Sequence[int] = ()
    renormalize: bool = False


class TokenSearch(ABC):
    """The part of a step that beam search and sampling share.

    Args:
        state: The batch, in which `scorer` has registered its tensors.
        scorer: Scores the next token.
        constraints: See `Constraints`.
    """

    def __init__(self, state: BatchState, scorer: Scorer, constraints: Constraints) -> None:
        self.state = state
        self.constraints = constraints
        self._scorer = scorer
        self._beam_indices = torch.arange(state.beam_size, device=state.device)
        self._sentence_indices = state.register(torch.arange(state.sentence_count, device=state.device))
        self._parents = state.register(self._beam_indices.repeat(state.sentence_count, 1))
        self._scores = state.register(torch.zeros(state.sentence_count, state.beam_size, device=state.device))
        # For each hypothesis and position: the input token, and the beam whose cache entry holds its key and value.
        self._history = self._register_sequences(state.beam_size, constraints.end_id)
        self._ancestors = self._register_sequences(state.beam_size, -1)
        for index, token_id in enumerate(constraints.prefix):
            self._history.tensor[:, :, index] = token_id

    def _register_sequences(self, count: int, fill_value: int) -> Buffer:
        state = self.state
        tensor = torch.full((state.sentence_count, count, state.capacity), fill_value, device=state.device)
        return state.register(tensor, time_dim=2, fill_value=fill_value)

    def run_step(self, visible_length: int, prefix_index: int | None = None, is_last: bool = False) -> None:
        """Extend every hypothesis by one token.

        Args:
            visible_length: Number of cache positions that attention reads: at least the current position plus 1.
            prefix_index: The current position, while it is inside the prefix.
            is_last: Whether the hypotheses reach the maximum length in this step.
        """
        position, ancestors = self.state.position, self._ancestors.tensor
        ancestors.index_copy_(2, position, self._beam_indices.view(1, -1, 1).expand(len(ancestors), -1, -1))
        is_ancestor = ancestors[:, :, :visible_length, None] == self._beam_indices
        tokens = self._history.tensor.index_select(2, position).squeeze(2)
        inputs = StepInputs(tokens, self._parents.tensor, is_ancestor, prefix_index)
        if prefix_index is not None and prefix_index + 1 < len(self.constraints.prefix):
            self._scorer.consume_prefix(inputs)
            position += 1
            return
        scores = self._apply_constraints(self._scorer.compute_scores(inputs), is_first=prefix_index is not None)
        position += 1
        self._select_tokens(scores, is_last)

    def _apply_constraints(self, scores: Tensor, is_first: bool) -> Tensor:
        constraints = self.constraints
        excluded_ids = [*constraints.suppressed_ids, constraints.end_id] if is_first else constraints.suppressed_ids
        for token_id in excluded_ids:
            scores[:, :, token_id].fill_(-math.inf)
        size = constraints.no_repeat_ngram_size
        if 0 < size <= self.state.capacity:
            history, position = self._history.tensor, self.state.position
            ngrams = history.unfold(2, size, 1)
            suffix_positions = position + torch.arange(2 - size, 1, device=history.device)
            suffix = history.index_select(2, suffix_positions.clamp(min=0)).unsqueeze(2)
            is_complete = torch.arange(size - 1, history.shape[2], device=history.device) <= position
            is_repeat = (ngrams[..., :-1] == suffix).all(dim=3) & is_complete
            scores.scatter_add_(2, ngrams[..., -1], torch.where(is_repeat, -math.inf, 0.0).to(scores.dtype))
        if constraints.renormalize and (excluded_ids or size):
            return scores.log_softmax(dim=2)
        return scores

    def _create_hypothesis(self, history: list[int], total_score: float) -> Hypothesis:
        end_id = self.constraints.end_id
        token_ids = history[len(self.constraints.prefix) :]
        is_finished = end_id in token_ids
        if is_finished:
            token_ids = token_ids[: token_ids.index(end_id)]
        return Hypothesis(token_ids, is_finished, total_score / (len(token_ids) + is_finished))

    @abstractmethod
    def _select_tokens(self, scores: Tensor, is_last: bool) -> None:
        """Write the tokens at `state.position`, which has already been advanced."""

    @abstractmethod
    def find_finished(self, length: int) -> Tensor:
        """Return whether each sentence needs no further step, when hypotheses have `length` tokens after the prefix."""

    @abstractmethod
    def read_hypotheses(self, rows: Tensor) -> dict[int, list[Hypothesis]]:
        """Return the results of the finished sentences in `rows`, by each sentence's original index."""


class BeamSearch(TokenSearch):
    """Selects what `generate(num_beams=state.beam_size, early_stopping=True)` does. One beam is greedy search.

    A sentence is finished once `beam_size` hypotheses have ended. They are ranked by their score divided by their
    length, and the first `n_best` are returned.
    """

    def __init__(self, state: BatchState, scorer: Scorer, constraints: Constraints, n_best: int = 1) -> None:
        super().__init__(state, scorer, constraints)
        self._scores.tensor[:, 1:] = _INACTIVE_SCORE
        self._ended_count = state.register(torch.zeros(state.sentence_count, 1, dtype=torch.long, device=state.device))
        self._best_scores = state.register(torch.full((state.sentence_count, n_best), -math.inf, device=state.device))
        self._best_history = self._register_sequences(n_best, constraints.end_id)

    def _select_tokens(self, scores: Tensor, is_last: bool) -> None:
        beam_size = self.state.beam_size
        # One candidate of each beam may be the end token.
        token_scores, token_ids = select_top_k(scores, beam_size + 1)
        candidate_count = token_ids.shape[2]
        totals = (token_scores + self._scores.tensor.unsqueeze(2)).flatten(1)
        token_ids = token_ids.flatten(1)
        is_end = token_ids == self.constraints.end_id

        def extend_history(indices: Tensor) -> tuple[Tensor, Tensor]:
            parents = indices // candidate_count
            history = _gather_sequences(self._history.tensor, parents)
            return parents, history.index_copy_(2, self.state.position, token_ids.gather(1, indices).unsqueeze(2))

        top_totals, top_indices = totals.topk(beam_size)
        has_ended = self._ended_count.tensor < beam_size
        has_ended = has_ended.expand(-1, beam_size) if is_last else has_ended & is_end.gather(1, top_indices)
        self._record_ended(has_ended, top_totals, extend_history(top_indices)[1])

        next_totals, next_indices = totals.masked_fill(is_end, -math.inf).topk(beam_size)
        parents, history = extend_history(next_indices)
        self._scores.tensor.copy_(next_totals)
        self._parents.tensor.copy_(parents)
        self._history.tensor.copy_(history)
        self._ancestors.tensor.copy_(_gather_sequences(self._ancestors.tensor, parents))

    def _record_ended(self, has_ended: Tensor, totals: Tensor, history: Tensor) -> None:
        best_scores, best_history = self._best_scores.tensor, self._best_history.tensor
        scores = (totals / self.state.position).masked_fill_(~has_ended, -math.inf)
        scores, indices = torch.cat([best_scores, scores], dim=1).topk(best_scores.shape[1])
        best_scores.copy_(scores)
        best_history.copy_(_gather_sequences(torch.cat([best_history, history], dim=1), indices))
        self._ended_count.tensor += has_ended.sum(dim=1, keepdim=True)

    def find_finished(self, length: int) -> Tensor:
        return self._ended_count.tensor[:, 0] >= self.state.beam_size

    def read_hypotheses(self, rows: Tensor) -> dict[int, list[Hypothesis]]:
        forced_count = len(self.constraints.prefix) - 1

        def create_hypothesis(history: list[int], score: float) -> Hypothesis:
            # The ranking counts the forced tokens in the length, and `log_probability` does not.
            hypothesis = self._create_hypothesis(history, score)
            length = forced_count + len(hypothesis.ids) + hypothesis.finished
            return hypothesis._replace(log_probability=hypothesis.log_probability * length)

        histories = self._best_history.tensor[rows, :, : self.state.max_length + 1].tolist()
        scores = self._best_scores.tensor[rows].tolist()
        results = zip(self._sentence_indices.tensor[rows].tolist(), histories, scores, strict=True)
        return {index: list(map(create_hypothesis, *ranked)) for index, *ranked in results}


class SamplingSearch(TokenSearch):
    """Draws `state.beam_size` independent samples for each sentence.

    Args:
        state: See `TokenSearch`.
        scorer: See `TokenSearch`.
        constraints: See `TokenSearch`.
        sampling: The distribution.
        quantiles: A uniform random number for each sample and each token after the prefix, of shape
            `(sentences, beams, length)`.
        max_lengths: The maximum number of tokens after the prefix, of shape `(sentences, beams)`.
    """

    def __init__(
        self,
        state: BatchState,
        scorer: Scorer,
        constraints: Constraints,
        sampling: SamplingConfig,
        quantiles: Tensor,
        max_lengths: Tensor,
    ) -> None:
        super().__init__(state, scorer, constraints)
        self._sampling = sampling
        self._quantiles = state.register(quantiles, is_cache=True)
        self._max_lengths = state.register(max_lengths, is_cache=True)
        self._is_open = state.register(torch.ones_like(max_lengths, dtype=torch.bool))

    def _select_tokens(self, scores: Tensor, is_last: bool) -> None:
        position, is_open = self.state.position, self._is_open.tensor
        token_index = position - len(self.constraints.prefix)
        tokens = sample_tokens(scores, self._sampling, self._quantiles.tensor.index_select(2, token_index))
        self._history.tensor.index_copy_(2, position, tokens)
        self._scores.tensor += scores.gather(2, tokens).squeeze(2).masked_fill_(~is_open, 0)
        is_open &= (tokens.squeeze(2) != self.constraints.end_id) & (token_index + 1 < self._max_lengths.tensor)

    def find_finished(self, length: int) -> Tensor:
        return ~self._is_open.tensor.any(dim=1)

    def read_hypotheses(self, rows: Tensor) -> dict[int, list[Hypothesis]]:
        def create_hypothesis(history: list[int], score: float, max_length: int) -> Hypothesis:
            return self._create_hypothesis(history[: len(self.constraints.prefix) + max_length], score)

        buffers = (self._sentence_indices, self._history, self._scores, self._max_lengths)
        results = zip(*(buffer.tensor[rows].tolist() for buffer in buffers), strict=True)
        return {index: list(map(create_hypothesis, *samples)) for index, *samples in results}


def _gather_sequences(sequences: Tensor, indices: Tensor) -> Tensor:
    return sequences.gather(1, indices.unsqueeze(2).expand(-1, -1, sequences.shape[2]))
