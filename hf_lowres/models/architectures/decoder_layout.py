"""The modules of each architecture's decoder, under names that do not depend on the architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn


class AttentionModules(NamedTuple):
    """An attention block. The projections are linear layers, possibly wrapped by peft."""

    norm: nn.Module
    query: nn.Module
    key: nn.Module
    value: nn.Module
    output: nn.Module


class FeedForwardModules(NamedTuple):
    """`output(activation(input(x)))`. With a `gate`, the activation is multiplied by `gate(x)`."""

    norm: nn.Module
    input: nn.Module
    activation: Callable[[Tensor], Tensor]
    output: nn.Module
    gate: nn.Module | None = None


class LayerModules(NamedTuple):
    self_attention: AttentionModules
    cross_attention: AttentionModules
    feed_forward: FeedForwardModules


@dataclass(frozen=True)
class DecoderLayout:
    """What an incremental decoder needs to reproduce a Transformers decoder in evaluation mode.

    Args:
        embed_tokens: Maps token ids and their common position, of shape `(1,)`, to the first layer's input.
        layers: The modules of each layer.
        head_count: Number of attention heads.
        attention_scale: Factor of the attention logits. `None` is the inverse square root of the head size.
        is_pre_norm: Whether a block normalizes its input, rather than the sum of its input and output.
        final_norm: Applied to the last layer's output.
        compute_distance_bias: Maps a length to the self-attention bias for each distance between a query and an
            earlier key, of shape `(head_count, length)`.
    """

    embed_tokens: Callable[[Tensor, Tensor], Tensor]
    layers: list[LayerModules]
    head_count: int
    attention_scale: float | None
    is_pre_norm: bool
    final_norm: nn.Module | None
    compute_distance_bias: Callable[[int], Tensor] | None = None


def describe_bart_decoder(decoder: Any, position_table: Tensor, is_pre_norm: bool) -> DecoderLayout:
    """Describe the decoder of Marian, mBART or M2M100.

    Args:
        decoder: The Transformers decoder.
        position_table: Position embeddings, including the rows before the module's `offset`.
        is_pre_norm: See `DecoderLayout`.
    """
    positions = position_table[getattr(decoder.embed_positions, "offset", 0) :]
    # mBART and M2M100 scale inside their embedding module.
    scale = getattr(decoder, "embed_scale", 1.0)
    norm = getattr(decoder, "layernorm_embedding", nn.Identity())

    def embed_tokens(tokens: Tensor, position: Tensor) -> Tensor:
        return norm(positions.index_select(0, position).add(decoder.embed_tokens(tokens), alpha=scale))

    def describe_attention(norm: nn.Module, block: Any) -> AttentionModules:
        return AttentionModules(norm, block.q_proj, block.k_proj, block.v_proj, block.out_proj)

    layers = [
        LayerModules(
            describe_attention(layer.self_attn_layer_norm, layer.self_attn),
            describe_attention(layer.encoder_attn_layer_norm, layer.encoder_attn),
            FeedForwardModules(layer.final_layer_norm, layer.fc1, layer.activation_fn, layer.fc2),
        )
        for layer in decoder.layers
    ]
    final_norm = decoder.layer_norm if is_pre_norm else None
    return DecoderLayout(embed_tokens, layers, decoder.config.decoder_attention_heads, None, is_pre_norm, final_norm)


def describe_t5_decoder(decoder: Any) -> DecoderLayout:
    """Describe the decoder of T5 or mT5.

    Args:
        decoder: The Transformers decoder.
    """

    def describe_attention(norm: nn.Module, block: Any) -> AttentionModules:
        return AttentionModules(norm, block.q, block.k, block.v, block.o)

    def describe_feed_forward(norm: nn.Module, block: Any) -> FeedForwardModules:
        if hasattr(block, "wi"):
            return FeedForwardModules(norm, block.wi, block.act, block.wo)
        return FeedForwardModules(norm, block.wi_0, block.act, block.wo, gate=block.wi_1)

    def embed_tokens(tokens: Tensor, position: Tensor) -> Tensor:
        return decoder.embed_tokens(tokens)

    def compute_distance_bias(length: int) -> Tensor:
        # Query n is at distance n from key 0.
        return decoder.block[0].layer[0].SelfAttention.compute_bias(length, 1)[0, :, :, 0]

    layers = [
        LayerModules(
            describe_attention(first.layer_norm, first.SelfAttention),
            describe_attention(second.layer_norm, second.EncDecAttention),
            describe_feed_forward(third.layer_norm, third.DenseReluDense),
        )
        for first, second, third in (block.layer for block in decoder.block)
    ]
    head_count = decoder.config.num_heads
    return DecoderLayout(embed_tokens, layers, head_count, 1.0, True, decoder.final_layer_norm, compute_distance_bias)
