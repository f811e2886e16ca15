"""Pretrained text encoders such as BERT or XLM-R, as an encoder's initialization or as a frozen feature extractor."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import regex
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from hf_lowres.errors import UserError
from hf_lowres.models.model_directory import READER_PROJECTION_FILE, require_all_weights
from hf_lowres.models.tokenization.subwords import WORD_START
from hf_lowres.models.vocabulary import Vocabulary
from hf_lowres.text.alphabet import UNSPACED

SUPPORTED_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")
# In scripts without spaces, each subword counts as a word.
_UNSPACED = regex.compile(rf"[{UNSPACED}]", regex.VERSION1)
_MARIAN_TO_BERT_MODULES = {
    "self_attn.q_proj": "attention.self.query",
    "self_attn.k_proj": "attention.self.key",
    "self_attn.v_proj": "attention.self.value",
    "self_attn.out_proj": "attention.output.dense",
    "self_attn_layer_norm": "attention.output.LayerNorm",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
    "final_layer_norm": "output.LayerNorm",
}


class TextEncoder:
    """A frozen BERT-like model and its tokenizer, loaded from `model_directory`."""

    def __init__(self, model_directory: Path) -> None:
        options: dict[str, Any] = {"trust_remote_code": False}
        self.tokenizer = AutoTokenizer.from_pretrained(model_directory, add_prefix_space=True, **options)
        self.network, loading_info = AutoModel.from_pretrained(
            model_directory,
            dtype=torch.float32,
            add_pooling_layer=False,
            weights_only=True,
            output_loading_info=True,
            use_kernels=False,
            **options,
        )
        require_all_weights(loading_info, str(model_directory))
        self.network.requires_grad_(False).eval()

    def initialize_translation_model(self, model: Any, vocabulary: Vocabulary) -> Any:
        """Create a Marian model with this encoder's hidden size and layers.

        Each subword's embedding is initialized to the mean embedding of its tokens in this encoder. Position embeddings
        become Marian's sinusoidal ones, to which the layers must adapt.

        Args:
            model: The Marian model whose remaining configuration is copied.
            vocabulary: The vocabulary of `model`.
        """
        from transformers import MarianConfig, MarianMTModel

        config = self.network.config
        embeddings = self.network.embeddings
        shape = {"attention_heads": config.num_attention_heads, "ffn_dim": config.intermediate_size}
        overrides = {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in shape.items()}
        overrides |= {
            "d_model": config.hidden_size,
            "encoder_layers": config.num_hidden_layers,
            "activation_function": config.hidden_act,
        }
        network = MarianMTModel(MarianConfig(**model.config.to_dict() | overrides))
        for marian_layer, bert_layer in zip(network.get_encoder().layers, self.network.encoder.layer, strict=True):
            for marian_name, bert_name in _MARIAN_TO_BERT_MODULES.items():
                marian_layer.get_submodule(marian_name).load_state_dict(
                    bert_layer.get_submodule(bert_name).state_dict()
                )
        subwords = {
            token_id: subword.replace(WORD_START, "")
            for subword, token_id in vocabulary.ids.items()
            if subword not in vocabulary.special_tokens
        }
        encoded_subwords = self.tokenizer(list(subwords.values()), add_special_tokens=False)["input_ids"]
        matrix = network.lm_head.weight.data
        for token_id, bert_ids in zip(subwords, encoded_subwords, strict=True):
            if bert_ids:
                row = embeddings.LayerNorm(embeddings.word_embeddings.weight[bert_ids].mean(dim=0))
                # The random initialization distinguishes subwords that this encoder tokenizes identically.
                matrix[token_id] = row / config.hidden_size**0.5 + 0.3 * matrix[token_id]
        return network

    @torch.no_grad()
    def compute_word_states(self, sentences: list[list[str]]) -> list[Tensor]:
        """Compute the mean hidden state of each word's tokens.

        Args:
            sentences: The words of each sentence.

        Returns:
            For each sentence, a tensor of shape `(word_count, hidden_size)`. Truncated words get zeros.
        """
        max_length = min(512, self.network.config.max_position_embeddings - 2)
        inputs = self.tokenizer(
            sentences,
            is_split_into_words=True,
            padding=True,
            truncation=True,
            max_length=max_length,
            return_tensors="pt",
        )
        states = self.network.eval()(**inputs.to(self.network.device))[0]
        word_states = []
        for index, words in enumerate(sentences):
            word_ids = [-1 if word_id is None else word_id for word_id in inputs.word_ids(index)]
            word_indices = torch.tensor(word_ids, device=states.device)
            mask = (word_indices == torch.arange(len(words), device=states.device).unsqueeze(1)).to(states.dtype)
            word_states.append(mask @ states[index] / mask.sum(dim=1, keepdim=True).clamp(min=1))
        return word_states


class Reader(nn.Module):
    """Computes a frozen text encoder's state of each source word, to be added to the embeddings of its subwords.

    The projection `link` is initialized to zero, so attaching a reader does not change the model's output.

    Args:
        encoder: The text encoder, which tokenizes the source with its own tokenizer.
        hidden_size: The hidden size of the translation model.
        gain: A constant factor of the projected states.
    """

    def __init__(self, encoder: TextEncoder, hidden_size: int, gain: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.link = nn.Linear(encoder.network.config.hidden_size, hidden_size, bias=False)
        self.register_buffer("gain", torch.tensor(gain))
        nn.init.zeros_(self.link.weight)
        # By token id, without special tokens other than `<unk>`.
        self._subwords: dict[int, str] = {}

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._subwords = {
            token_id: subword
            for subword, token_id in vocabulary.ids.items()
            if subword not in vocabulary.special_tokens or token_id == vocabulary.unk_id
        }

    def forward(self, ids: Tensor) -> Tensor:
        """Map `ids` of shape `(row_count, length)` to embedding offsets. Special tokens separate packed sentences."""
        flat_ids = np.pad(ids.cpu().numpy(), [(0, 0), (0, 1)], constant_values=-1).reshape(-1).tolist()
        separators = [index for index, token_id in enumerate(flat_ids) if token_id not in self._subwords]
        sentences = []
        # Words are numbered from 1. Index 0 selects a zero state.
        word_indices = np.zeros(len(flat_ids), np.int64)
        word_count = 0
        for previous_separator, separator in pairwise([-1, *separators]):
            words: list[str] = []
            for index in range(previous_separator + 1, separator):
                subword = self._subwords[flat_ids[index]]
                if subword.startswith(WORD_START) or not words or _UNSPACED.match(subword):
                    words.append("")
                words[-1] += subword.replace(WORD_START, "")
                word_indices[index] = word_count + len(words)
            if words:
                sentences.append(words)
            word_count += len(words)
        self.encoder.network.to(ids.device)
        states = [self.link.weight.new_zeros(1, self.link.in_features)]
        if sentences:
            states += self.encoder.compute_word_states(sentences)
        state_indices = torch.from_numpy(word_indices.reshape(len(ids), -1)[:, :-1]).to(ids.device)
        return self.gain * self.link(torch.cat(states))[state_indices]

    def save(self, directory: Path) -> None:
        from safetensors.torch import save_file

        self.encoder.network.save_pretrained(directory)
        self.encoder.tokenizer.save_pretrained(directory)
        save_file(self.state_dict(), directory / READER_PROJECTION_FILE)

    @classmethod
    def load(cls, directory: Path, hidden_size: int) -> "Reader":
        from safetensors.torch import load_file

        reader = cls(TextEncoder(directory), hidden_size, 1.0)
        reader.load_state_dict(load_file(directory / READER_PROJECTION_FILE))
        return reader


def _register_embedding_hook(encoder: Any, args: Any, kwargs: Any) -> Any:
    """Hook the embeddings for one encoder pass only, because the decoder shares them."""
    if encoder.reader is not None:
        encoder.embedding_hook = encoder.embed_tokens.register_forward_hook(
            lambda _, inputs, embeddings: embeddings + encoder.reader(inputs[0])
        )


def _remove_embedding_hook(encoder: Any, *_: Any) -> None:
    if hook := vars(encoder).pop("embedding_hook", None):
        hook.remove()


def attach_reader(encoder: Any, reader: Reader | None) -> None:
    """Add the output of `reader` to the input embeddings of `encoder`. `None` removes the reader."""
    if not hasattr(encoder, "reader"):
        encoder.register_forward_pre_hook(_register_embedding_hook, with_kwargs=True)
        encoder.register_forward_hook(_remove_embedding_hook, always_call=True)
    encoder.reader = reader


def validate_text_encoder_type(config: dict[str, Any], model_name: str) -> None:
    if config.get("model_type") not in SUPPORTED_MODEL_TYPES:
        raise UserError(
            f"{model_name} has model_type '{config.get('model_type')}'. Name a BERT, RoBERTa or XLM-R checkpoint."
        )
