"""Creation of a randomly initialized Marian model with a new SentencePiece vocabulary."""

import json
from collections.abc import Sequence

import torch
from sentencepiece import SentencePieceProcessor
from transformers import MarianConfig, MarianMTModel, MarianTokenizer

from hf_lowres.files import create_temporary_directory
from hf_lowres.models.manifest import Manifest
from hf_lowres.models.pretrained_model import LoadedModel, suppress_transformers_output
from hf_lowres.models.tokenization.subwords import train_sentencepiece
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction


def create_marian_tokenizer(model_proto: bytes, extra_tokens: Sequence[str] = ()) -> MarianTokenizer:
    """Create a tokenizer with opus-mt's layout: `</s>` has the first id, and `<pad>` the last.

    Args:
        model_proto: A serialized SentencePiece model for both sides.
        extra_tokens: Further tokens, such as language tags.
    """
    processor = SentencePieceProcessor(model_proto=model_proto)
    subwords = (token for token in map(processor.id_to_piece, range(len(processor))) if token not in ("</s>", "<pad>"))
    ids = {token: token_id for token_id, token in enumerate(["</s>", *subwords, *extra_tokens, "<pad>"])}
    with create_temporary_directory() as directory, suppress_transformers_output():
        model_file = directory / "pieces.spm"
        model_file.write_bytes(model_proto)
        vocab_file = directory / "vocab.json"
        vocab_file.write_text(json.dumps(ids), encoding="utf-8")
        return MarianTokenizer(str(model_file), str(model_file), str(vocab_file))


def create_marian_model(
    vocabulary_size: int, hidden_size: int, layer_count: int, head_count: int, dropout: float
) -> MarianMTModel:
    """Create a randomly initialized model with opus-mt's architecture.

    Args:
        vocabulary_size: The number of embedding rows. The last one is padding.
        hidden_size: The model dimension. The feed-forward dimension is four times as large.
        layer_count: The number of encoder layers, and of decoder layers.
        head_count: The number of attention heads.
        dropout: The dropout probability.
    """
    shape = {"layers": layer_count, "attention_heads": head_count, "ffn_dim": 4 * hidden_size}
    return MarianMTModel(
        MarianConfig(
            vocab_size=vocabulary_size,
            d_model=hidden_size,
            **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in shape.items()},
            activation_function="swish",
            dropout=dropout,
            scale_embedding=True,
            max_position_embeddings=512,
            eos_token_id=0,
            pad_token_id=vocabulary_size - 1,
            decoder_start_token_id=vocabulary_size - 1,
        )
    )


def create_untrained_model(
    sources: Sequence[str], targets: Sequence[str], direction: Direction, seed: int
) -> LoadedModel:
    """Create a model whose vocabulary and size grow with the data, because small models generalize better from little.

    Args:
        sources: Source-language lines for the joint vocabulary.
        targets: Target-language lines for the joint vocabulary.
        direction: The model's default direction.
        seed: The seed of the weight initialization.
    """
    pair_count = max(len(sources), len(targets))
    max_subwords = min(max(pair_count // 3, 500), 16_000)
    tokenizer = create_marian_tokenizer(train_sentencepiece([*sources, *targets], max_subwords))
    if pair_count < 20_000:
        shape = {"hidden_size": 128, "layer_count": 3, "head_count": 4}
    elif pair_count < 200_000:
        shape = {"hidden_size": 256, "layer_count": 4, "head_count": 4}
    else:
        shape = {"hidden_size": 512, "layer_count": 6, "head_count": 8}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = create_marian_model(len(tokenizer), **shape, dropout=0.2 if pair_count < 200_000 else 0.1)
    model = LoadedModel(network, tokenizer, Manifest(untrained=True))
    model.set_default_direction(TranslationTokenizer(model.spec, direction))
    return model
