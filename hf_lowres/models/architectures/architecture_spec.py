"""Each architecture's module layout, training defaults and CTranslate2 conversion."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import Tensor, nn

from hf_lowres.models.architectures.decoder_layout import DecoderLayout, describe_bart_decoder, describe_t5_decoder


class ArchitectureSpec:
    """Uniform access to a model's modules. This class describes the BART layout of Marian, mBART and M2M100.

    Args:
        model: A Transformers sequence-to-sequence model, without a peft wrapper.
    """

    lora_targets: ClassVar[list[str]] = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
    # A substring of the names of cross-attention parameters.
    cross_attention: ClassVar[str] = ".encoder_attn"
    # The peak learning rate times the hidden size. Adam's optimal learning rate falls as the hidden size grows.
    learning_rate_scale: ClassVar[float] = 0.06
    # The value used in the architecture's pretraining.
    label_smoothing: ClassVar[float] = 0.1
    decoder_depth_key: ClassVar[str] = "decoder_layers"
    supports_fp16: ClassVar[bool] = True
    is_pre_norm: ClassVar[bool] = True

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def encoder(self) -> Any:
        return self.model.get_encoder()

    @property
    def encoders(self) -> list[Any]:
        """The encoder, followed by the second encoder if there is one."""
        return [encoder for encoder in (self.encoder, getattr(self.encoder, "partner", None)) if encoder is not None]

    @property
    def stacks(self) -> list[Any]:
        """All encoders and the decoder."""
        return [*self.encoders, self.decoder]

    @property
    def decoder(self) -> Any:
        return self.model.get_decoder()

    def get_layers(self, stack: Any) -> Any:
        return stack.layers

    def get_self_attention(self, layer: Any) -> Any:
        return layer.self_attn

    @property
    def output_scale(self) -> float:
        """The factor of the decoder states before the output layer."""
        return 1.0

    @property
    def output_bias(self) -> Tensor | None:
        bias = getattr(self.model, "final_logits_bias", None)
        return None if bias is None else bias[0]

    def freeze_constants(self) -> None:
        """Freeze the parameters that are not saved with the model."""

    @contextmanager
    def override_dropout(self, rate: float | None) -> Iterator[None]:
        """Set the dropout of each layer's output, and all other nonzero dropout, to `rate`. `None` changes nothing."""
        original_rates = [
            (module, name, value)
            for module in self.model.modules()
            for name in ("p", "dropout", "activation_dropout")
            if isinstance(value := vars(module).get(name), float) and rate is not None
            if value or (name != "activation_dropout" and not type(module).__name__.endswith("Attention"))
        ]
        for module, name, _ in original_rates:
            setattr(module, name, rate)
        try:
            yield
        finally:
            for module, name, value in original_rates:
                setattr(module, name, value)

    def replace_embeddings(self, transform: Callable[[Tensor], Tensor], map_token_id: Callable[[int], int]) -> None:
        """Replace each tensor that is indexed by token id, and update the configuration.

        Args:
            transform: Maps an old embedding matrix or output bias to the new one.
            map_token_id: Maps an old token id to the new one.
        """
        model = self.model
        embeddings = dict.fromkeys([model.get_input_embeddings(), *(stack.embed_tokens for stack in self.stacks)])
        matrices = {module.weight for module in [*embeddings, model.lm_head]}
        # All other tensors are cloned: while any is memory-mapped from the model file, so are the old matrices.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = transform(tensor.data) if tensor in matrices else tensor.data.clone()
            tensor.grad = None
        if self.output_bias is not None:
            model.final_logits_bias = transform(self.output_bias).unsqueeze(0)
        vocabulary_size = model.lm_head.out_features = len(model.lm_head.weight)
        for embedding in embeddings:
            embedding.num_embeddings = vocabulary_size
            embedding.padding_idx = embedding.padding_idx and map_token_id(embedding.padding_idx)
        for config in {id(module.config): module.config for module in (model, *self.stacks)}.values():
            for name, value in config.to_dict().items():
                if name.endswith("_token_id") and isinstance(value, int):
                    setattr(config, name, map_token_id(value))
                elif name.endswith("vocab_size"):
                    setattr(config, name, vocabulary_size)

    def prune_decoder(self, layer_count: int) -> None:
        """Keep `layer_count` evenly spaced layers, from the first to the last. Save and reload the model before use."""
        layers = self.get_layers(self.decoder)
        kept_indices = {round(index * (len(layers) - 1) / max(1, layer_count - 1)) for index in range(layer_count)}
        for index in sorted(set(range(len(layers))) - kept_indices, reverse=True):
            del layers[index]
        setattr(self.model.config, self.decoder_depth_key, layer_count)

    def describe_decoder(self) -> DecoderLayout:
        position_table = self._get_position_table(self.decoder.embed_positions)
        return describe_bart_decoder(self.decoder, position_table, self.is_pre_norm)

    def get_suppressed_ids(self) -> list[int]:
        """Return the token ids that decoding suppresses. Their embeddings are never trained."""
        return []

    @contextmanager
    def override_positions(self, stack: Any, positions: Tensor) -> Iterator[None]:
        """Make a stack use explicit positions, because it ignores a `position_ids` argument.

        Args:
            stack: An encoder or the decoder.
            positions: Position ids of shape `(row_count, length)`.
        """
        module = stack.embed_positions
        embeddings = nn.functional.embedding(positions + getattr(module, "offset", 0), self._get_position_table(module))
        # A hook would run too late: the module's lookup fails on a packed row that is longer than its table.
        module.forward = lambda *args, **kwargs: embeddings
        try:
            yield
        finally:
            del module.forward

    def _get_position_table(self, module: Any) -> Tensor:
        return module.weight

    def extend_positions(self, position_count: int) -> None:
        """Raise the maximum sequence length to `position_count`."""
        for stack in self.stacks:
            self._extend_position_table(stack.embed_positions, position_count)
        for module in (self.model, *self.stacks):
            module.config.max_position_embeddings = position_count

    def _extend_position_table(self, module: Any, position_count: int) -> None:
        """Initialize learned positions by tiling the existing ones (Beltagy et al., 2020)."""
        old_count = len(module.weight) - module.offset
        indices = [*range(module.offset), *(module.offset + index % old_count for index in range(position_count))]
        module.weight.data = module.weight.data[indices]
        module.num_embeddings = len(module.weight)

    def create_ctranslate2_spec(self) -> Any:
        """Return a CTranslate2 model specification, which shares the model's tensors."""
        raise NotImplementedError


class MarianArchitecture(ArchitectureSpec):
    is_pre_norm = False

    def freeze_constants(self) -> None:
        for stack in self.stacks:
            stack.embed_positions.requires_grad_(False)

    def _extend_position_table(self, module: Any, position_count: int) -> None:
        module.weight.data = module.weight.new_empty(position_count, module.weight.shape[1])
        module.num_embeddings = position_count
        module.weight.data.copy_(module.create_weight())

    def get_suppressed_ids(self) -> list[int]:
        return [self.model.config.pad_token_id]

    def create_ctranslate2_spec(self) -> Any:
        from ctranslate2.converters.transformers import BartLoader

        # CTranslate2's Marian loader drops the padding embedding and starts decoding from zeros. That is wrong if the
        # embedding is nonzero, so it is kept as the start vector, and a bias suppresses it in the output.
        self.model.config.normalize_before = self.model.config.normalize_embedding = False
        model_spec = BartLoader().get_model_spec(self.model)
        model_spec.decoder.projection.bias = self.model.final_logits_bias[0].clone()
        model_spec.decoder.projection.bias[self.get_suppressed_ids()] = -1e4
        return model_spec


class MBartArchitecture(ArchitectureSpec):
    def create_ctranslate2_spec(self) -> Any:
        from ctranslate2.converters.transformers import MBartLoader

        self.model.config.normalize_before = self.model.config.normalize_embedding = True
        return MBartLoader().get_model_spec(self.model)


class M2M100Architecture(ArchitectureSpec):
    def _get_position_table(self, module: Any) -> Tensor:
        return module.weights

    def _extend_position_table(self, module: Any, position_count: int) -> None:
        module.make_weights(position_count + module.offset, module.embedding_dim, module.padding_idx)

    def create_ctranslate2_spec(self) -> Any:
        from ctranslate2.converters.transformers import M2M100Loader

        return M2M100Loader().get_model_spec(self.model)


class T5Architecture(ArchitectureSpec):
    lora_targets: ClassVar[list[str]] = ["q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo"]
    # T5's weights are several times larger in magnitude than those of the other architectures.
    learning_rate_scale = 0.5
    label_smoothing = 0.0
    supports_fp16 = False
    decoder_depth_key = "num_decoder_layers"
    cross_attention = ".layer.1."

    def get_layers(self, stack: Any) -> Any:
        return stack.block

    def get_self_attention(self, layer: Any) -> Any:
        return layer.layer[0].SelfAttention

    def describe_decoder(self) -> DecoderLayout:
        return describe_t5_decoder(self.decoder)

    @property
    def output_scale(self) -> float:
        config = self.model.config
        return config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0

    @contextmanager
    def override_positions(self, stack: Any, positions: Tensor) -> Iterator[None]:
        # Positions are relative, so a sentence may start anywhere in a packed row.
        yield

    def extend_positions(self, position_count: int) -> None:
        self.model.config.n_positions = position_count

    def create_ctranslate2_spec(self) -> Any:
        from ctranslate2.converters.transformers import MT5Loader, T5Loader

        loader_class = MT5Loader if self.model.config.model_type == "mt5" else T5Loader
        return loader_class().get_model_spec(self.model)


_ARCHITECTURE_CLASSES: dict[str, type[ArchitectureSpec]] = {
    "marian": MarianArchitecture,
    "mbart": MBartArchitecture,
    "m2m_100": M2M100Architecture,
    "t5": T5Architecture,
    "mt5": T5Architecture,
}


def create_architecture_spec(model: Any) -> ArchitectureSpec:
    """Instantiate the `ArchitectureSpec` subclass for the `model_type` of the Transformers `model`."""
    return _ARCHITECTURE_CLASSES[model.config.model_type](model)
