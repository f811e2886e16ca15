"""Training of subword vocabularies, and encoding of targets with the learned subwords."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from sentencepiece import SentencePieceTrainer, sentencepiece_model_pb2

from hf_lowres.models.vocabulary import Vocabulary
from hf_lowres.text.alphabet import collect_characters, find_extra_letters, sample_by_stride
from hf_lowres.text.normalise import normalize_nfc

# The protobuf classes are generated at import time, so type checkers cannot resolve them.
protos: Any = sentencepiece_model_pb2
WORD_START = "▁"
_MAX_TRAINING_SENTENCES = 200_000
_PLACEHOLDER_LETTERS = [chr(code_point) for code_point in range(0xA723, 0xA770, 2)]


def train_sentencepiece(texts: Sequence[str], max_subwords: int, is_bpe: bool = False) -> bytes:
    """Train a SentencePiece model without normalization that covers every character.

    Args:
        texts: The training lines.
        max_subwords: The maximum number of multi-character subwords.
        is_bpe: Whether to train BPE instead of a unigram model.

    Returns:
        The serialized model.
    """
    characters = collect_characters(texts) - {WORD_START}
    texts = [" ".join(normalize_nfc(text).split()) for text in sample_by_stride(texts, _MAX_TRAINING_SENTENCES)]
    # A subword cannot mix scripts, so symbols that serve as letters are replaced with rare Latin letters in training.
    unused_letters = (letter for letter in _PLACEHOLDER_LETTERS if letter not in characters)
    placeholders = dict(zip(find_extra_letters(texts), unused_letters, strict=False))
    substitution_table = str.maketrans(placeholders)
    model_buffer = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=(text.translate(substitution_table) for text in [*texts, *sorted(characters)]),
        model_writer=model_buffer,
        vocab_size=max_subwords + len(characters) + 3,
        model_type="bpe" if is_bpe else "unigram",
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=1 << 16,
        eos_id=0,
        unk_id=1,
        bos_id=-1,
        num_threads=1,  # The result depends on the number of threads.
        minloglevel=2,
    )
    model = protos.ModelProto.FromString(model_buffer.getvalue())
    inverse_table = {ord(letter): symbol for symbol, letter in placeholders.items()}
    for entry in model.pieces:
        entry.piece = entry.piece.translate(inverse_table)
    return model.SerializeToString()


class TargetSubwordEncoder:
    """A unigram encoder that prefers the subwords that were learned for a target language.

    Args:
        scores: The log-probability of each learned subword.
        vocabulary: The model's vocabulary. Its other subwords score below all learned ones, and remain available so
            that names can be copied from the source.
    """

    def __init__(self, scores: Mapping[str, float], vocabulary: Vocabulary) -> None:
        from tokenizers import Tokenizer, models, pre_tokenizers

        fallback_score = min(scores.values()) - 2
        entries = [
            (subword, scores.get(subword, fallback_score))
            for subword in vocabulary.ids
            if subword not in vocabulary.special_tokens
        ]
        self._ids = [*(vocabulary.ids[subword] for subword, _ in entries), vocabulary.unk_id]
        self._tokenizer = Tokenizer(models.Unigram([*entries, ("<unk>", fallback_score)], unk_id=len(entries)))
        self._tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast([" ".join(text.split()) for text in texts])
        return [[self._ids[index] for index in encoding.ids] for encoding in encodings]
