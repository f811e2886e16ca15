"""One decoding step of any supported architecture, over a key/value cache that is never reordered.

The beams of a sentence are the queries of one attention call. They share one copy of the cross-attention cache, and in
self-attention a mask selects the cache entries of each beam's ancestors.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, pad, rms_norm, scaled_dot_product_attention

from hf_lowres.decoding.backends.batch_state import LENGTH_MULTIPLE, BatchState, StepInputs, round_up
from hf_lowres.decoding.backends.top_k import CHUNK_SIZE
from hf_lowres.models.architectures.architecture_spec import ArchitectureSpec
from hf_lowres.models.architectures.decoder_layout import DecoderLayout, LayerModules

Transform = Callable[[Tensor], Tensor]


def read_linear(module: Any) -> tuple[Tensor, Tensor | None]:
    """Return the weight and bias of a linear layer with its active adapters merged. The layer is not modified."""
    if type(module) is nn.Linear:
        return module.weight, module.bias
    is_plain_lora = hasattr(module, "lora_A") and not (module.lora_variant or any(module.lora_bias.values()))
    if is_plain_lora:
        weight, bias = read_linear(module.base_layer)
        for name in module.active_adapters:
            if name in module.lora_A and not (module.merged or module.disable_adapters):
                up, down = module.lora_B[name].weight, module.lora_A[name].weight
                weight = weight.addmm(up.to(weight), down.to(weight), alpha=module.scaling[name])
        return weight, bias
    # Any other wrapper is still an affine map, which its outputs for the origin and the unit vectors determine.
    input_size = module.weight.shape[1]
    outputs = module(torch.eye(input_size + 1, input_size).to(module.weight))
    return (outputs[:-1] - outputs[-1]).T, outputs[-1]


def _fuse_linears(dtype: torch.dtype, *modules: nn.Module) -> Transform:
    def concatenate(tensors: Sequence[Tensor]) -> Tensor:
        return (torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]).to(dtype)

    weights, biases = zip(*map(read_linear, modules), strict=True)
    if all(bias is None for bias in biases):
        return partial(linear, weight=concatenate(weights))
    filled = [row.new_zeros(len(row)) if bias is None else bias for row, bias in zip(weights, biases, strict=True)]
    return partial(linear, weight=concatenate(weights), bias=concatenate(filled))


def _read_norm(dtype: torch.dtype, module: Any) -> Transform:
    weight = module.weight.to(dtype)
    if hasattr(module, "variance_epsilon"):
        return partial(rms_norm, normalized_shape=weight.shape, weight=weight, eps=module.variance_epsilon)
    return partial(layer_norm, normalized_shape=weight.shape, weight=weight, bias=module.bias.to(dtype), eps=module.eps)


class _Layer:
    """A decoder layer. Caches have shape `(sentences, 2, heads, ..., head_size)`, with the keys before the values."""

    def __init__(self, modules: LayerModules, layout: DecoderLayout, dtype: torch.dtype) -> None:
        self_attention, cross_attention, feed_forward = modules
        self._layout = layout
        self._norms = [_read_norm(dtype, block.norm) for block in modules]
        self._self_input = _fuse_linears(dtype, self_attention.query, self_attention.key, self_attention.value)
        self._self_output = _fuse_linears(dtype, self_attention.output)
        self._cross_query = _fuse_linears(dtype, cross_attention.query)
        self.cross_key = _fuse_linears(dtype, cross_attention.key)
        self.cross_value = _fuse_linears(dtype, cross_attention.value)
        self._cross_output = _fuse_linears(dtype, cross_attention.output)
        self._expand = _fuse_linears(dtype, feed_forward.input)
        self._gate = None if feed_forward.gate is None else _fuse_linears(dtype, feed_forward.gate)
        self._activation = feed_forward.activation
        self._contract = _fuse_linears(dtype, feed_forward.output)

    def forward(self, states: Tensor, attend_to_target: Transform, attend_to_source: Transform) -> Tensor:
        for norm, block in zip(self._norms, (attend_to_target, attend_to_source, self._feed_forward), strict=True):
            states = block(norm(states)).add_(states) if self._layout.is_pre_norm else norm(block(states).add_(states))
        return states

    def attend_to_target(self, cache: Tensor, mask: Tensor, position: Tensor, states: Tensor) -> Tensor:
        sentence_count, beam_size, _ = states.shape
        projected = self._self_input(states).view(sentence_count, beam_size, 3, self._layout.head_count, -1)
        projected = projected.permute(0, 2, 3, 1, 4)
        cache.index_copy_(3, position, projected[:, 1:, :, None])
        visible_cache = cache.flatten(3, 4).narrow(3, 0, mask.shape[-1])
        return self._self_output(self._attend(projected[:, 0], visible_cache, mask))

    def attend_to_source(self, cache: Tensor, mask: Tensor, states: Tensor) -> Tensor:
        queries = self._cross_query(states).unflatten(2, (self._layout.head_count, -1)).transpose(1, 2)
        return self._cross_output(self._attend(queries, cache, mask))

    def _attend(self, queries: Tensor, cache: Tensor, mask: Tensor) -> Tensor:
        keys, values = cache.unbind(1)
        context = scaled_dot_product_attention(queries, keys, values, mask, scale=self._layout.attention_scale)
        return context.transpose(1, 2).flatten(2)

    def _feed_forward(self, states: Tensor) -> Tensor:
        hidden = self._activation(self._expand(states))
        if self._gate is not None:
            hidden = hidden * self._gate(states)
        return self._contract(hidden)


class StaticDecoder:
    """A model's decoder weights as they are now, fused and cast for inference. The model itself is not modified.

    Args:
        weights: The model.
        dtype: Type of the layers' weights and activations.
        banned_ids: Tokens with probability 0, in addition to those that the architecture never generates.
        output_ids: If given, the output layer has only these tokens, in this order.
    """

    @torch.no_grad()
    def __init__(
        self,
        weights: ArchitectureSpec,
        dtype: torch.dtype,
        banned_ids: Sequence[int] = (),
        output_ids: Tensor | None = None,
    ) -> None:
        self.dtype = dtype
        self.layout = weights.describe_decoder()
        self.layers = [_Layer(modules, self.layout, dtype) for modules in self.layout.layers]
        self.final_norm = None if self.layout.final_norm is None else _read_norm(dtype, self.layout.final_norm)
        self._output_scale = weights.output_scale

        matrix, _ = read_linear(weights.model.lm_head)
        bias = matrix.new_zeros(len(matrix)) if weights.output_bias is None else weights.output_bias.clone()
        bias[[*banned_ids, *weights.get_suppressed_ids()]] = -math.inf
        if output_ids is not None:
            matrix, bias = matrix[output_ids], bias[output_ids]
        self.vocabulary_size = len(matrix)
        if dtype == torch.float16 or (matrix.is_cuda and dtype == torch.bfloat16):
            # The input is normalized, so float16 cannot overflow here, and it rounds logits 8 times finer than
            # bfloat16. Tensor cores need an aligned number of rows.
            padding = -len(matrix) % CHUNK_SIZE
            self._output_matrix = pad(matrix.half(), (0, 0, 0, padding))
            self._output_bias = pad(bias.half(), (0, padding), value=-math.inf)
        else:
            self._output_matrix, self._output_bias = matrix.to(dtype), bias.to(dtype)

    def compute_log_probabilities(self, states: Tensor) -> Tensor:
        """Map final hidden states to a tensor of shape `(sentences, beams, vocabulary_size)`."""
        if self._output_scale != 1:
            states = states * self._output_scale
        logits = linear(states.to(self._output_matrix.dtype), self._output_matrix, self._output_bias)
        dtype = torch.float32 if logits.dtype == torch.bfloat16 else logits.dtype
        return logits.log_softmax(dim=2, dtype=dtype)[..., : self.vocabulary_size]


class ModelScorer:
    """One model's log-probabilities for one batch.

    Args:
        decoder: The model's decoder.
        state: Receives the caches.
        encoder_states: Of shape `(sentences, source_length, hidden_size)`.
        source_mask: `False` for padding, of shape `(sentences, source_length)`.
        prefix: The start token and the forced tokens, as ids of this model.
        input_ids: Maps the ids that the search selects to ids of this model, if they differ.
    """

    def __init__(
        self,
        decoder: StaticDecoder,
        state: BatchState,
        encoder_states: Tensor,
        source_mask: Tensor,
        prefix: Sequence[int],
        input_ids: Tensor | None = None,
    ) -> None:
        self.decoder = decoder
        self._state = state
        self._prefix = prefix
        self._input_ids = input_ids
        encoder_states = encoder_states.to(decoder.dtype)
        self._zero = encoder_states.new_zeros(())
        self._masked = encoder_states.new_full((), -math.inf)
        compute_bias = decoder.layout.compute_distance_bias
        self._distance_bias = None if compute_bias is None else compute_bias(state.max_length).to(decoder.dtype)

        cross_cache = self._create_cross_cache(encoder_states)
        self._cross_cache = state.register(cross_cache, is_cache=True)
        shape = (*cross_cache.shape[:4], state.capacity, state.beam_size, cross_cache.shape[-1])
        self._self_cache = state.register(cross_cache.new_zeros(shape), time_dim=4, is_cache=True)
        source_length = source_mask.shape[1]
        aligned_mask = pad(source_mask, (0, round_up(source_length, LENGTH_MULTIPLE) - source_length))
        additive_mask = torch.where(aligned_mask[:, None, None], self._zero, self._masked)
        self._source_mask = state.register(additive_mask[..., :source_length], is_cache=True)

    def _create_cross_cache(self, encoder_states: Tensor) -> Tensor:
        """Return keys and values of shape `(sentences, layers, 2, heads, source_length, head_size)`."""
        layers, cache = self.decoder.layers, None
        for layer_index, layer in enumerate(layers):
            for index, project in enumerate((layer.cross_key, layer.cross_value)):
                projected = project(encoder_states).unflatten(2, (self.decoder.layout.head_count, -1)).transpose(1, 2)
                if cache is None:
                    cache = projected.new_empty(len(projected), len(layers), 2, *projected.shape[1:])
                cache[:, layer_index, index] = projected
        assert cache is not None
        return cache

    def consume_prefix(self, inputs: StepInputs) -> None:
        self.compute_states(inputs)

    def compute_scores(self, inputs: StepInputs) -> Tensor:
        return self.decoder.compute_log_probabilities(self.compute_states(inputs))

    def compute_states(self, inputs: StepInputs) -> Tensor:
        """Write this position's cache entries, and return hidden states of shape `(sentences, beams, hidden_size)`."""
        decoder, position, tokens = self.decoder, self._state.position, inputs.tokens
        if inputs.prefix_index is not None:
            tokens = torch.full_like(tokens, self._prefix[inputs.prefix_index])
        elif self._input_ids is not None:
            tokens = self._input_ids[tokens]
        states = decoder.layout.embed_tokens(tokens, position).to(decoder.dtype)
        target_mask = self._create_target_mask(inputs.is_ancestor)
        caches = zip(self._self_cache.tensor.unbind(1), self._cross_cache.tensor.unbind(1), strict=True)
        for layer, (self_cache, cross_cache) in zip(decoder.layers, caches, strict=True):
            attend_to_target = partial(layer.attend_to_target, self_cache, target_mask, position)
            attend_to_source = partial(layer.attend_to_source, cross_cache, self._source_mask.tensor)
            states = layer.forward(states, attend_to_target, attend_to_source)
        return states if decoder.final_norm is None else decoder.final_norm(states)

    def _create_target_mask(self, is_ancestor: Tensor) -> Tensor:
        """Return an additive mask of shape `(sentences, 1 or heads, beams, positions * beams)`."""
        bias = self._zero
        if self._distance_bias is not None:
            distances = self._state.position - torch.arange(is_ancestor.shape[2], device=is_ancestor.device)
            bias = self._distance_bias.index_select(1, distances.clamp_(min=0))[:, None, :, None]
        return torch.where(is_ancestor.unsqueeze(1), bias, self._masked).flatten(3)


class CombinedScorer:
    """Base class of scorers that combine the log-probabilities of several `scorers` for the same hypotheses."""

    def __init__(self, scorers: Sequence[ModelScorer]) -> None:
        self._scorers = scorers

    def consume_prefix(self, inputs: StepInputs) -> None:
        for scorer in self._scorers:
            scorer.consume_prefix(inputs)

    def compute_member_scores(self, inputs: StepInputs) -> list[Tensor]:
        """Return each scorer's log-probabilities in float32."""
        return [scorer.compute_scores(inputs).float() for scorer in self._scorers]
