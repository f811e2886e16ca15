"""Tokenization without Transformers, whose import alone takes seconds."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from hf_lowres.errors import UserError
from hf_lowres.files import create_temporary_directory, read_json, write_json

# M2M100's tokenizer computes the ids of its language tokens in code, so they are saved in this additional file.
_SPECIAL_IDS_FILE = "special_ids.json"
_MIN_LINES_FOR_WORD_CACHE = 5000
_MAX_CACHED_WORDS = 200_000
_WORD_START = "▁"
UNKNOWN_CHARACTER = "\ufffd"


def get_sentencepiece_files(directory: Path) -> list[Path]:
    """Return the source's and the target's SentencePiece model in a tokenizer `directory`. They may be one file."""
    if (directory / "source.spm").exists():
        return [directory / "source.spm", directory / "target.spm"]
    return [directory / "sentencepiece.bpe.model"] * 2


class Vocabulary(ABC):
    """Converts between text and token ids. It neither adds nor returns special tokens.

    Args:
        directory: A directory that `save` wrote.
        ids: The ids of the regular tokens.

    Attributes:
        settings: The content of tokenizer_config.json.
        special_tokens: The ids of the special tokens.
        added: The ids of the added tokens that are not special.
        ids: The ids of all tokens.
    """

    def __init__(self, directory: Path, ids: dict[str, int]) -> None:
        self.settings: dict[str, Any] = read_json(directory / "tokenizer_config.json")
        metadata = read_json(directory / _SPECIAL_IDS_FILE)
        self.tokenizer_class: str = metadata["class"]
        self.special_tokens: dict[str, int] = metadata["specials"]
        self.added: dict[str, int] = metadata["added"]
        self.unk_id: int = metadata["unknown"]
        self.ids = ids | self.added | self.special_tokens
        self._special_ids = frozenset(self.special_tokens.values())

    @staticmethod
    def save(tokenizer: Any, directory: Path) -> None:
        """Write the current state of a Transformers `tokenizer`, which may differ from the files it was loaded from."""
        if getattr(tokenizer, "separate_vocabs", False):
            raise UserError(
                "This Marian model has separate source and target vocabularies. Choose one with a shared vocabulary."
            )
        tokenizer.save_pretrained(directory)
        special_ids = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        special_ids |= {
            str(token): token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        special_ids |= getattr(tokenizer, "lang_token_to_id", {})
        added_ids = {
            token: token_id for token, token_id in tokenizer.get_added_vocab().items() if token not in special_ids
        }
        metadata = {
            "class": type(tokenizer).__name__,
            "unknown": tokenizer.unk_token_id,
            "specials": special_ids,
            "added": added_ids,
        }
        write_json(directory / _SPECIAL_IDS_FILE, metadata)

    @staticmethod
    def load(directory: Path) -> "Vocabulary":
        """Read a `directory` that `save` wrote."""
        if (directory / "tokenizer.json").exists():
            return _TokenizersVocabulary(directory)
        return _SentencePieceVocabulary(directory)

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> "Vocabulary":
        with create_temporary_directory() as directory:
            cls.save(tokenizer, directory)
            vocabulary = cls.load(directory)
        if isinstance(vocabulary, _TokenizersVocabulary):
            # Shared with `tokenizer`, because mBART's subword model takes 0.3 GB.
            vocabulary._tokenizer.model = tokenizer.backend_tokenizer.model
        return vocabulary

    def encode(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]:
        """Encode texts. A literal `</s>` or language tag in a text never acts as a special token.

        Args:
            texts: The texts to encode.
            target: Whether to use the target side's subword model.
        """
        return [self._replace_special_ids(ids) for ids in self._encode(list(texts), target)]

    def _replace_special_ids(self, ids: list[int]) -> list[int]:
        if self._special_ids.isdisjoint(ids):
            return ids
        return [self.unk_id if token_id in self._special_ids else token_id for token_id in ids]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Decode without special tokens. Line breaks become spaces, so that output lines stay aligned with inputs."""
        texts = self._decode([[token_id for token_id in ids if token_id not in self._special_ids] for ids in sequences])
        return [text.strip().replace("\n", " ").replace("\r", " ") for text in texts]

    def decode_with_unknown(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Decode as `decode` does, but write `UNKNOWN_CHARACTER` for each unknown token instead of deleting it."""
        texts = self.decode(sequences)
        for index, ids in enumerate(sequences):
            if self.unk_id in ids:
                texts[index] = self._mark_unknown(ids)
        return texts

    def _mark_unknown(self, ids: Sequence[int]) -> str:
        text = ""
        for is_unknown, group in groupby(ids, self.unk_id.__eq__):
            if is_unknown:
                text += UNKNOWN_CHARACTER
                continue
            group_ids = list(group)
            if self._subwords.get(group_ids[0], "").startswith(_WORD_START):
                text += " "
            text += self.decode([group_ids])[0]
            if self._subwords.get(group_ids[-1]) == _WORD_START:
                text += " "
        return " ".join(text.split())

    @cached_property
    def _subwords(self) -> dict[int, str]:
        return {token_id: subword for subword, token_id in self.ids.items()}

    def list_tokens(self, row_count: int) -> list[str]:
        """Return a distinct token for each of `row_count` embedding rows, which may outnumber the vocabulary."""
        return [self._subwords.get(token_id, f"<unused_{token_id}>") for token_id in range(row_count)]

    @abstractmethod
    def _encode(self, texts: list[str], target: bool) -> list[list[int]]: ...

    @abstractmethod
    def _decode(self, sequences: list[list[int]]) -> list[str]: ...


class _TokenizersVocabulary(Vocabulary):
    """A tokenizer.json, as used by mBART, NLLB and T5."""

    def __init__(self, directory: Path) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True
        self._word_cache: dict[str, list[int]] = {}
        super().__init__(directory, self._tokenizer.get_vocab())

    def _encode(self, texts: list[str], target: bool) -> list[list[int]]:
        if len(texts) < _MIN_LINES_FOR_WORD_CACHE or self.added:
            return self._encode_uncached(texts)
        # No subword spans a space, so encoding each distinct word once is equivalent, and several times faster.
        lines = [text.split(" ") if text.isprintable() else [""] for text in texts]
        lines = [[text] if "" in words else words for text, words in zip(texts, lines, strict=True)]
        if len(self._word_cache) >= _MAX_CACHED_WORDS:
            self._word_cache = {}
        cache = self._word_cache
        new_words = list(set(chain.from_iterable(lines)).difference(cache))
        cache.update(zip(new_words, self._encode_uncached(new_words), strict=True))
        return [list(chain.from_iterable(map(cache.__getitem__, words))) for words in lines]

    def _encode_uncached(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _decode(self, sequences: list[list[int]]) -> list[str]:
        return self._tokenizer.decode_batch(sequences)


class _SentencePieceVocabulary(Vocabulary):
    """SentencePiece models for segmentation and a vocab.json for ids, as used by Marian and M2M100."""

    def __init__(self, directory: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(directory, read_json(directory / "vocab.json"))
        self._processors = [
            SentencePieceProcessor(model_proto=file.read_bytes()) for file in get_sentencepiece_files(directory)
        ]

    def _encode(self, texts: list[str], target: bool) -> list[list[int]]:
        processor = self._processors[target]
        if self.added:
            added_pattern = re.compile("(" + "|".join(map(re.escape, sorted(self.added, key=len, reverse=True))) + ")")
            tokenized = [
                [
                    token
                    for span in added_pattern.split(text)
                    for token in ([span] if span in self.added else processor.encode(span, str))
                ]
                for text in texts
            ]
        else:
            tokenized = processor.encode(texts, out_type=str)
        return [[self.ids.get(token, self.unk_id) for token in tokens] for tokens in tokenized]

    def _decode(self, sequences: list[list[int]]) -> list[str]:
        tokenized = ([self._subwords[token_id] for token_id in ids if token_id in self._subwords] for ids in sequences)
        # SentencePiece leaves the word-start marker in subwords that only the other side's model has.
        return [self._processors[0].decode_pieces(tokens).replace(_WORD_START, " ") for tokens in tokenized]
