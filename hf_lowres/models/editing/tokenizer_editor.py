"""Editing of a tokenizer's files. `add_tokens` is no substitute, because it splits words at each added letter."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hf_lowres.files import create_temporary_directory, read_json, write_json
from hf_lowres.models.editing.subword_models import SentencePieceSubwordModel, SubwordModel, TokenizersSubwordModel
from hf_lowres.models.pretrained_model import LoadedModel, suppress_transformers_output
from hf_lowres.models.vocabulary import get_sentencepiece_files


class TokenizerEditor:
    """Saves a model's tokenizer, edits the files and loads the result.

    Args:
        model: The model whose tokenizer is copied. It is not modified.
        directory: An empty working directory.

    Attributes:
        subword_models: The source's and the target's subword model, often the same object.
        tokens: An ordered set of the tokens, in the order of their ids.
    """

    def __init__(self, model: LoadedModel, directory: Path) -> None:
        self._tokenizer = model.tokenizer
        self._directory = directory
        model.tokenizer.save_pretrained(directory)
        vocabulary = model.spec.vocabulary
        tokens = vocabulary.list_tokens(max(vocabulary.ids.values()) + 1)
        self._uses_vocab_json = not (directory / "tokenizer.json").exists()
        self.subword_models: list[SubwordModel]
        # Tokens that vocab.json omits, and tokens that must keep the highest ids.
        self._unlisted_tokens: list[str] = []
        self._trailing_tokens: list[str] = []
        if self._uses_vocab_json:
            files = get_sentencepiece_files(directory)
            models_by_file = {file: SentencePieceSubwordModel(file) for file in dict.fromkeys(files)}
            self.subword_models = [models_by_file[file] for file in files]
            listed_ids = read_json(directory / "vocab.json")
            # M2M100 numbers its tags from the end of vocab.json, and converters treat Marian's last row as padding.
            self._unlisted_tokens = tokens[max(listed_ids.values()) + 1 :]
            if self._unlisted_tokens:
                self._trailing_tokens = self._unlisted_tokens
            elif tokens[-1] == model.tokenizer.pad_token:
                self._trailing_tokens = tokens[-1:]
        else:
            self.subword_models = [TokenizersSubwordModel(directory / "tokenizer.json")] * 2
        self.tokens = dict.fromkeys(tokens[: len(tokens) - len(self._trailing_tokens)])
        self._special_tokens: list[str] = []
        self._decode_only_subwords: list[str] = []

    @classmethod
    @contextmanager
    def from_model(cls, model: LoadedModel) -> Iterator["TokenizerEditor"]:
        """Yield an editor that works in a temporary directory."""
        with create_temporary_directory() as directory, suppress_transformers_output():
            yield cls(model, directory)

    def assign_ids(self, tokens: Iterable[str]) -> None:
        """Assign the next ids to those of `tokens` that have none."""
        self.tokens |= dict.fromkeys(token for token in tokens if token not in self._trailing_tokens)

    def add_special_token(self, token: str) -> None:
        self.assign_ids([token])
        self._special_tokens.append(token)

    def add_decode_only_subwords(self, subwords: Iterable[str]) -> None:
        """Add subwords that the model may generate, but that the encoder never produces."""
        self._decode_only_subwords += (subword for subword in subwords if subword not in self.tokens)
        self.assign_ids(self._decode_only_subwords)

    def retain_tokens(self, tokens: Collection[str]) -> None:
        """Remove all tokens except `tokens` and the subwords that BPE merges them from."""
        required_tokens: set[str] = set()
        for subword_model in dict.fromkeys(self.subword_models):
            required_tokens |= subword_model.find_required_subwords(tokens)
            if isinstance(subword_model, SentencePieceSubwordModel):
                subword_model.is_trimmed = True
        self.tokens = dict.fromkeys(token for token in self.tokens if token in required_tokens)

    def load_tokenizer(self) -> Any:
        """Write the edits, and load them as `from_pretrained` will load them from the saved model."""
        directory = self._directory
        ids = {token: token_id for token_id, token in enumerate([*self.tokens, *self._trailing_tokens])}
        for subword_model in dict.fromkeys(self.subword_models):
            subword_model.save(ids, self._special_tokens, self._decode_only_subwords)
        if self._uses_vocab_json:
            unlisted_tokens = set(self._unlisted_tokens)
            listed_ids = {token: token_id for token, token_id in ids.items() if token not in unlisted_tokens}
            write_json(directory / "vocab.json", listed_ids)
        config = read_json(directory / "tokenizer_config.json")
        if added_tokens := config.get("added_tokens_decoder"):
            config["added_tokens_decoder"] = {ids[token["content"]]: token for token in added_tokens.values()}
        write_json(directory / "tokenizer_config.json", config)
        (directory / "added_tokens.json").unlink(missing_ok=True)
        tokenizer = type(self._tokenizer).from_pretrained(directory)
        if self._special_tokens:
            tokenizer.add_special_tokens(
                {"extra_special_tokens": self._special_tokens}, replace_extra_special_tokens=False
            )
        return tokenizer
