"""A model prepared for generation: its Transformers encoder, and its decoder in the precision of the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_lowres.decoding.backends.batch_state import INITIAL_CAPACITY, BatchState
from hf_lowres.decoding.backends.search_loop import configure_inference
from hf_lowres.decoding.backends.static_decoder import ModelScorer, StaticDecoder
from hf_lowres.models.architectures.tokenization_spec import SpecialTokenIds
from hf_lowres.models.pretrained_model import LoadedModel


def select_dtype(models: Sequence[LoadedModel]) -> torch.dtype:
    """Return bfloat16 from Ampere on, float16 on earlier tensor cores if all `models` tolerate it, else float32."""
    device = models[0].model.device
    major_version = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    if major_version >= 8:
        return torch.bfloat16
    if major_version == 7 and all(model.architecture.supports_fp16 for model in models):
        return torch.float16
    return torch.float32


@contextmanager
def evaluation_mode(model: LoadedModel) -> Iterator[Any]:
    """Yield the Transformers model without dropout or gradients, and restore each module's mode afterwards."""
    network = model.architecture.model
    training_modules = [vars(module) for module in network.modules() if module.training]
    for attributes in training_modules:
        attributes["training"] = False
    try:
        with torch.no_grad():
            yield network
    finally:
        for attributes in training_modules:
            attributes["training"] = True


def create_inputs(
    model: LoadedModel, sources: Sequence[Sequence[int]], decoder_inputs: Sequence[Sequence[int]] = ()
) -> dict[str, Tensor]:
    """Return padded keyword arguments for the Transformers model, on its device."""
    network = model.architecture.model

    def pad_rows(rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        lengths = np.fromiter(map(len, rows), np.int64)
        mask = np.arange(lengths.max()) < lengths[:, None]
        token_ids = np.full(mask.shape, network.config.pad_token_id, np.int64)
        token_ids[mask] = np.fromiter(chain.from_iterable(rows), np.int64)
        return torch.from_numpy(token_ids).to(network.device), torch.from_numpy(mask).to(network.device).long()

    input_ids, attention_mask = pad_rows(sources)
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    if decoder_inputs:
        inputs["decoder_input_ids"] = pad_rows(decoder_inputs)[0]
    return inputs


class InferenceModel:
    """Creates the scorer of each batch.

    Args:
        model: It is not modified: its encoder runs under autocast, and `decoder` holds copies of what it casts.
        dtype: Type of the matrix products.
    """

    def __init__(self, model: LoadedModel, dtype: torch.dtype) -> None:
        self._model = model
        with evaluation_mode(model):
            self.decoder = StaticDecoder(model.architecture, dtype)

    def create_scorer(
        self,
        state: BatchState,
        sources: Sequence[Sequence[int]],
        special_ids: SpecialTokenIds,
        input_ids: Tensor | None = None,
    ) -> ModelScorer:
        """Encode `sources`. `special_ids` gives the prefix; for `state` and `input_ids`, see `ModelScorer`."""
        inputs = create_inputs(self._model, sources)
        with evaluation_mode(self._model), configure_inference(state.device, self.decoder.dtype):
            encoder_states = self._model.architecture.encoder(**inputs)[0]
        prefix = [special_ids.decoder_start_id, *special_ids.forced_ids]
        return ModelScorer(self.decoder, state, encoder_states, inputs["attention_mask"].bool(), prefix, input_ids)

    def estimate_bytes(self, source_length: int, beam_size: int, max_length: int) -> int:
        """Estimate the peak memory for one sentence whose translation is about as long as its source."""
        decoder = self.decoder
        hidden_size = self._model.model.config.d_model
        target_length = min(max_length, max(INITIAL_CAPACITY, 2 * source_length))
        # Keys and values. The self-attention cache exists twice while it grows.
        cache_size = 2 * len(decoder.layers) * hidden_size * (source_length + 2 * beam_size * target_length)
        encoder_size = source_length * (16 * hidden_size + 4 * decoder.layout.head_count * source_length)
        logits_size = 4 * beam_size * decoder.vocabulary_size
        return (cache_size + encoder_size + logits_size) * decoder.dtype.itemsize
