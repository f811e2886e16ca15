"""Sampling translations during an optimizer step, from encoder states that the step already has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_lowres.decoding.backends.base import Hypothesis, SamplingConfig
from hf_lowres.decoding.backends.batch_state import BatchState
from hf_lowres.decoding.backends.search_loop import SYNC_INTERVAL, configure_inference, run_search
from hf_lowres.decoding.backends.searches import Constraints, SamplingSearch
from hf_lowres.decoding.backends.static_decoder import ModelScorer, StaticDecoder
from hf_lowres.decoding.checks.degeneration import compute_length_limit, has_repetition
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.training.network import ForwardPass
from hf_lowres.training.runtime.dropout import disable_dropout_mode
from hf_lowres.training.runtime.precision import create_sampling_autocast

# Tokens between two checks for repetitions.
_REPETITION_CHECK_INTERVAL = 2 * SYNC_INTERVAL


class _RepetitionCheckedSearch(SamplingSearch):
    """Ends a sample, unfinished, once it repeats itself and its entry of `sources` does not."""

    def __init__(self, sources: Sequence[Sequence[int]], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sources = sources

    def find_finished(self, length: int) -> Tensor:
        if self._sources and length % _REPETITION_CHECK_INTERVAL == 0:
            start = len(self.constraints.prefix)
            is_open = self._is_open.tensor
            histories = self._history.tensor[:, :, start : start + length][is_open].tolist()
            indices = self._sentence_indices.tensor.unsqueeze(1).expand_as(is_open)[is_open].tolist()
            repetition_flags = [
                has_repetition(ids, self._sources[index]) for ids, index in zip(histories, indices, strict=True)
            ]
            if any(repetition_flags):
                repetition_mask = torch.zeros_like(is_open).masked_scatter_(
                    is_open, is_open.new_tensor(repetition_flags)
                )
                self._max_lengths.tensor.masked_fill_(repetition_mask, length)
                is_open &= ~repetition_mask
        return super().find_finished(length)


def sample_translations(
    step: ForwardPass,
    tokenizer: TranslationTokenizer,
    sample_count: int,
    sampling: SamplingConfig,
    allowed_ids: np.ndarray | None = None,
    sources: Sequence[Sequence[int]] = (),
) -> list[Hypothesis]:
    """Sample translations of a batch. Each depends on the step's seed and its source, and not on the rest of the batch.

    Args:
        step: The forward pass whose sources are translated, with its network and in its autocast precision.
        tokenizer: The tokenizer of the direction to sample.
        sample_count: Number of samples for each source.
        sampling: The temperature and truncation of the distribution.
        allowed_ids: If given, the only tokens that may be sampled, besides the end token.
        sources: If given, the ids of each source. A sample that repeats itself is then left unfinished.

    Returns:
        The samples of each source in turn.
    """
    batch = step.batch
    special_ids = tokenizer.special_ids
    architecture = step.network.loaded_model.architecture
    device = batch.labels.device
    source_lengths = torch.bincount(batch.source.pair_indices.flatten() + 1, minlength=batch.sentence_count + 1)[1:]
    host_lengths = source_lengths.tolist()
    position_limit = tokenizer.spec.max_tokens - len(special_ids.forced_ids) - 1
    max_lengths = [min(compute_length_limit(length), position_limit) for length in host_lengths]
    generators = (np.random.default_rng([step.seed or 0, index]) for index in batch.indices)
    quantiles = np.stack([generator.random((max(max_lengths), sample_count), np.float32).T for generator in generators])

    positions = torch.arange(max(host_lengths), device=device)
    pair_indices = torch.arange(batch.sentence_count, device=device).unsqueeze(1)
    encoder_states = step.gather_encoder_states(pair_indices, positions).detach()
    step.network.vocabulary.sync_embeddings()
    step.network.loaded_model.adapters.activate_adapters(batch.direction)
    with create_sampling_autocast(device.type, encoder_states.shape[-1]):
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32

    row_count = len(architecture.model.lm_head.weight)
    all_special_ids = tokenizer.spec.vocabulary.special_tokens.values()
    banned_ids = [token_id for token_id in all_special_ids if token_id != special_ids.eos_id and token_id < row_count]
    # The search works on indices into `output_ids`.
    output_ids = np.arange(row_count) if allowed_ids is None else np.union1d(allowed_ids, [special_ids.eos_id])
    device_ids = None if allowed_ids is None else torch.from_numpy(output_ids).to(device)
    prefix = [special_ids.decoder_start_id, *special_ids.forced_ids]
    with disable_dropout_mode(), configure_inference(device):
        decoder = StaticDecoder(architecture, dtype, banned_ids, device_ids)
        state = BatchState(batch.sentence_count, sample_count, len(special_ids.forced_ids) + max(max_lengths), device)
        scorer = ModelScorer(decoder, state, encoder_states, positions < source_lengths[:, None], prefix, device_ids)
        search = _RepetitionCheckedSearch(
            sources,
            state,
            scorer,
            Constraints(prefix, int(np.searchsorted(output_ids, special_ids.eos_id))),
            sampling,
            torch.from_numpy(quantiles).to(device),
            torch.tensor(max_lengths, device=device).unsqueeze(1).repeat(1, sample_count),
        )
        hypotheses = run_search(search, decoder.vocabulary_size, dtype)
    # The encoder may have run without gradients, and the optimizer step must not reuse the weights that it cast.
    torch.clear_autocast_cache()
    return [hypothesis._replace(ids=output_ids[hypothesis.ids].tolist()) for hypothesis in hypotheses]
