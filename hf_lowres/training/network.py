"""One model's forward pass over a packed batch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.data.packing import Batch, PackedSequences
from hf_lowres.training.working_vocabulary import WorkingVocabulary


class Network(nn.Module):
    """A model with its working vocabulary.

    Args:
        loaded_model: The model to train.
        used_ids: The token ids that occur in the training data, or `None` for the full vocabulary.
    """

    def __init__(self, loaded_model: LoadedModel, used_ids: np.ndarray | None) -> None:
        super().__init__()
        self.loaded_model = loaded_model
        self.model = loaded_model.model
        self.vocabulary = WorkingVocabulary(loaded_model.architecture, used_ids, loaded_model.get_added_token_ids())
        self._all_modules = tuple(self.modules())

    def get_trained_parameters(self) -> list[nn.Parameter]:
        with self.vocabulary.use_working_vocabulary():
            return [parameter for parameter in self.parameters() if parameter.requires_grad]

    @contextmanager
    def disable_dropout(self) -> Iterator[None]:
        """Switch to evaluation mode without `eval()`, which costs a forward pass in a small model with adapters."""
        training_modules = [vars(module) for module in self._all_modules if module.training]
        for attributes in training_modules:
            attributes["training"] = False
        try:
            yield
        finally:
            for attributes in training_modules:
                attributes["training"] = True

    def encode(self, source: PackedSequences) -> Tensor:
        """Return encoder states of shape `(row_count, source_length, hidden_size)`."""
        architecture = self.loaded_model.architecture
        with self.vocabulary.patch_input_embeddings(), ExitStack() as stack:
            for encoder in architecture.encoders:
                stack.enter_context(architecture.override_positions(encoder, source.positions))
                if source.embedding_mixtures:
                    stack.enter_context(_register_mixture_hook(encoder.embed_tokens, *source.embedding_mixtures))
            return architecture.encoder(input_ids=source.ids, attention_mask=create_attention_mask(source, source))[0]

    def decode(self, target: PackedSequences, source: PackedSequences, encoder_states: Tensor) -> Tensor:
        """Return decoder states of shape `(row_count, target_length, hidden_size)`."""
        architecture = self.loaded_model.architecture
        decoder = architecture.decoder
        with self.vocabulary.patch_input_embeddings(), architecture.override_positions(decoder, target.positions):
            return decoder(
                input_ids=target.ids,
                attention_mask=create_attention_mask(target, target, causal=True),
                encoder_hidden_states=encoder_states,
                encoder_attention_mask=create_attention_mask(target, source),
                use_cache=False,
            )[0]


def _register_mixture_hook(embed_tokens: Any, flat_indices: Tensor, ids: Tensor, weights: Tensor) -> Any:
    mixtures = (embed_tokens(ids) * weights.unsqueeze(2)).sum(dim=1)
    return embed_tokens.register_forward_hook(
        lambda _, __, embeddings: embeddings.flatten(0, 1).index_copy(0, flat_indices, mixtures).view_as(embeddings)
    )


def create_attention_mask(queries: PackedSequences, keys: PackedSequences, causal: bool = False) -> Tensor:
    """Create a mask in which each token attends only to its own pair.

    Padding attends to all keys, because a fully masked row gives NaN.

    Args:
        queries: The attending sequences.
        keys: The attended sequences.
        causal: Whether to mask later positions too.

    Returns:
        An additive mask of shape `(row_count, 1, query_length, key_length)`.
    """
    query_pairs = queries.pair_indices.unsqueeze(2)
    is_visible = (query_pairs == keys.pair_indices.unsqueeze(1)) | (query_pairs < 0)
    if causal:
        is_visible = is_visible.tril()
    return torch.where(is_visible, 0.0, torch.finfo(torch.float32).min).unsqueeze(1)


class ForwardPass:
    """The hidden states and losses of one batch, which objectives share. Each is computed lazily, at most once.

    Args:
        networks: All models, by name.
        batch: The batch, which names its model.
        seed: The seed of the sampled softmax. With `None`, losses use the full softmax.
        sibling_passes: All passes of the same `TrainingModule.forward` call, including this one.
    """

    def __init__(
        self,
        networks: Mapping[str, Network],
        batch: Batch,
        seed: int | None,
        sibling_passes: Sequence["ForwardPass"] = (),
    ) -> None:
        self.networks = networks
        self.network = networks[batch.model]
        self.batch = batch
        self.seed = seed
        self.sibling_passes = sibling_passes

    @cached_property
    def encoder_states(self) -> Tensor:
        """Encoder states of shape `(row_count, length, hidden_size)`, in the layout of `batch.source`."""
        self.network.loaded_model.adapters.activate_adapters(self.batch.direction)
        return self.network.encode(self.batch.source)

    @cached_property
    def sentence_states(self) -> Tensor:
        """The mean encoder state of each source, of shape `(sentence_count, hidden_size)`."""
        pair_indices = torch.arange(self.batch.sentence_count, device=self.encoder_states.device)
        mask = (self.batch.source.pair_indices.flatten() == pair_indices.unsqueeze(1)).to(self.encoder_states.dtype)
        return mask @ self.encoder_states.flatten(0, 1) / mask.sum(dim=1, keepdim=True).clamp(min=1)

    @cached_property
    def decoder_states(self) -> Tensor:
        """The decoder state that predicts each label, of shape `(label_count, hidden_size)`."""
        encoder_states = self.encoder_states
        self.network.loaded_model.adapters.activate_adapters(self.batch.direction)
        states = self.network.decode(self.batch.target, self.batch.source, encoder_states)
        return states.flatten(0, 1).index_select(0, self.batch.label_indices)

    def gather_encoder_states(self, pair_indices: Tensor, positions: Tensor) -> Tensor:
        """Return encoder states in another layout. Entries for tokens that do not exist are arbitrary.

        Args:
            pair_indices: For each output entry, the index of a pair in the batch.
            positions: For each output entry, a position in that pair's source. Broadcast with `pair_indices`.
        """
        source = self.batch.source
        states = self.encoder_states.flatten(0, 1)
        flat_indices = source.ids.new_zeros(self.batch.sentence_count + 1, source.ids.shape[1])
        token_indices = torch.arange(len(states), device=flat_indices.device)
        flat_indices[source.pair_indices.flatten(), source.positions.flatten()] = token_indices
        return embedding(flat_indices[pair_indices, positions], states)

    @cached_property
    def _losses(self) -> Tensor:
        return self.network.vocabulary.compute_losses(self.decoder_states, self.batch.labels, self.seed)

    def compute_log_probabilities(self) -> Tensor:
        """Return the full softmax's log-probabilities, of shape `(label_count, vocabulary_size)`."""
        return self.network.vocabulary.compute_logits(self.decoder_states).float().log_softmax(dim=1)

    def token_losses(self, smoothing: float = 0.0) -> Tensor:
        """Return the cross-entropy of each label in nats, with the label smoothing factor `smoothing`."""
        if not smoothing:
            return self._losses
        return self._losses + smoothing * self.network.vocabulary.compute_margins(
            self.decoder_states, self.batch.labels
        )

    def sentence_losses(self, smoothing: float = 0.0) -> Tensor:
        """Return the sum of each pair's `token_losses`, which is -log P(y | x) if `smoothing` is 0."""
        losses = self.token_losses(smoothing)
        return losses.new_zeros(self.batch.sentence_count).index_add(0, self.batch.label_pair_indices, losses)
