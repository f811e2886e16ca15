"""Auxiliary objectives. Their layers are used only during training, and are not saved with the model."""

from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hf_lowres.lexicon.alignment import Alignment
from hf_lowres.lexicon.terminology.glossary import replace_spans
from hf_lowres.training.data.packing import Batch
from hf_lowres.training.network import ForwardPass, create_attention_mask
from hf_lowres.training.objectives import Objective

REORDERING = "reordering"
LANGUAGE_MODELING = "language-model"
_HEAD_COUNT = 2


def reorder_source(alignment: Alignment, pair_index: int) -> str:
    """Sort a source sentence's words by the mean position of their aligned target words.

    An unaligned word stays after the preceding source word.

    Args:
        alignment: Word alignment of the corpus.
        pair_index: Index of the sentence pair.
    """
    source = alignment.source
    start, end = source.bounds[pair_index : pair_index + 2]
    word_count = end - start
    source_indices, target_indices = alignment.links[slice(*np.searchsorted(alignment.links[:, 0], [start, end]))].T
    link_counts = np.bincount(source_indices - start, minlength=word_count)
    mean_positions = np.bincount(source_indices - start, target_indices, word_count) / link_counts.clip(min=1)
    # 1-based index of the last aligned word up to each word; 0 selects the sort key -1 for leading unaligned words.
    last_aligned_indices = np.maximum.accumulate((np.arange(len(link_counts)) + 1) * (link_counts > 0))
    order = np.argsort(np.append(-1, mean_positions)[last_aligned_indices], kind="stable")

    text = source.texts[pair_index]
    spans = source.spans[start:end].tolist()
    words = [text[slice(*spans[index])] for index in order]
    replacements = [(span_start, span_end, word) for (span_start, span_end), word in zip(spans, words, strict=True)]
    return replace_spans(text, replacements)


class _AuxiliaryObjective(Objective):
    """An objective that predicts tokens from its own hidden states through the model's output layer."""

    def __init__(self, task_name: str, hidden_size: int, output_gain: float, weight: float) -> None:
        super().__init__(weight)
        self._task_name = task_name
        self.norm = nn.LayerNorm(hidden_size)
        nn.init.constant_(self.norm.weight, output_gain)

    def applies_to(self, batch: Batch) -> bool:
        return batch.task == self._task_name

    def _compute_loss(self, step: ForwardPass, states: Tensor, train_embeddings: bool) -> Tensor:
        states = self.norm(states).flatten(0, 1).index_select(0, step.batch.label_indices)
        return step.network.vocabulary.compute_losses(states, step.batch.labels, step.seed, train_embeddings).sum()


class ReorderingObjective(_AuxiliaryObjective):
    """A second, single-layer decoder predicts the source in target word order (Zhang and Zong, 2016).

    Args:
        hidden_size: Hidden size of the model.
        max_positions: Maximum sequence length.
        output_gain: Scales normalized states to the magnitude that the model's output layer expects.
        weight: Weight of the loss.
    """

    def __init__(self, hidden_size: int, max_positions: int, output_gain: float, weight: float) -> None:
        super().__init__(REORDERING, hidden_size, output_gain, weight)
        self.positions = nn.Embedding(max_positions, hidden_size)
        self.memory_norm = nn.LayerNorm(hidden_size)
        self.layer = nn.TransformerDecoderLayer(
            hidden_size, _HEAD_COUNT, 2 * hidden_size, 0.0, batch_first=True, norm_first=True
        )

    def forward(self, step: ForwardPass) -> Tensor:
        source = step.batch.source
        target = step.batch.target
        with step.network.vocabulary.patch_input_embeddings():
            embeddings = step.network.loaded_model.architecture.encoder.embed_tokens(target.ids)
        embeddings = nn.functional.layer_norm(embeddings, embeddings.shape[-1:]) + self.positions(target.positions)
        masks = create_attention_mask(target, target, causal=True), create_attention_mask(target, source)
        self_mask, cross_mask = (mask.squeeze(1).repeat_interleave(_HEAD_COUNT, dim=0) for mask in masks)
        memory = self.memory_norm(step.encoder_states)
        states = self.layer(embeddings, memory, self_mask, cross_mask, tgt_is_causal=False)
        return self._compute_loss(step, states, train_embeddings=True)


class _StopForwardPass(Exception):
    """Raised by a forward hook to skip the remainder of the decoder."""


class DecoderLanguageModelObjective(_AuxiliaryObjective):
    """Next-token prediction on monolingual data from the decoder's first self-attention (Domhan and Hieber, 2017).

    That sublayer does not depend on the encoder. No other part of the model receives gradients from this loss.

    Args:
        hidden_size: Hidden size of the model.
        output_gain: Scales normalized states to the magnitude that the model's output layer expects.
        weight: Weight of the loss.
    """

    def __init__(self, hidden_size: int, output_gain: float, weight: float) -> None:
        super().__init__(LANGUAGE_MODELING, hidden_size, output_gain, weight)
        self.head = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 2 * hidden_size),
            nn.GELU(),
            nn.Linear(2 * hidden_size, hidden_size),
        )

    def forward(self, step: ForwardPass) -> Tensor:
        architecture = step.network.loaded_model.architecture
        decoder = architecture.decoder
        batch = step.batch
        first_layer = architecture.get_layers(decoder)[0]
        activations: dict[str, Tensor] = {}

        def detach_layer_input(module: Any, inputs: tuple) -> tuple:
            activations["input"] = inputs[0].detach()
            return activations["input"], *inputs[1:]

        def capture_attention_output(module: Any, inputs: Any, output: tuple) -> None:
            activations["attention"] = output[0]
            raise _StopForwardPass

        with ExitStack() as hooks, suppress(_StopForwardPass):
            self_attention = architecture.get_self_attention(first_layer)
            hooks.enter_context(first_layer.register_forward_pre_hook(detach_layer_input))
            hooks.enter_context(self_attention.register_forward_hook(capture_attention_output))
            if layerdrop := getattr(decoder, "layerdrop", 0):
                hooks.callback(setattr, decoder, "layerdrop", layerdrop)
                decoder.layerdrop = 0.0
            hidden_size = self.norm.weight.numel()
            dummy_encoder_states = torch.zeros(*batch.source.ids.shape, hidden_size, device=batch.labels.device)
            step.network.decode(batch.target, batch.source, dummy_encoder_states)
        states = self.head(activations["input"] + activations["attention"])
        return self._compute_loss(step, states, train_embeddings=False)
