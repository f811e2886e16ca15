"""Tokenization for one model in one direction, shared by training and decoding."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from hf_lowres.errors import UserError
from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec
from hf_lowres.models.tokenization.subwords import TargetSubwordEncoder
from hf_lowres.text.languages import Direction, find_closest_languages, normalize_language
from hf_lowres.text.normalise import normalize_nfc

DEFAULT_NUM_BEAMS = 4


class TranslationTokenizer:
    """Encodes sources and targets with the special tokens of one direction, and decodes output ids.

    Args:
        spec: The model's vocabulary and tag conventions.
        direction: The source and target languages. A language without a tag raises `UserError`.
    """

    def __init__(self, spec: TokenizationSpec, direction: Direction) -> None:
        self.spec = spec
        self.direction = direction
        self.tags = spec.get_tags(direction)
        self.special_ids = spec.get_special_ids(self.tags)

    def with_synthetic_tag(self) -> "TranslationTokenizer":
        """Return a copy that marks sources as synthetic with a leading EOS token, which no text encodes to."""
        return self._with_tag([self.special_ids.eos_id])

    def with_source_language_targets(self) -> "TranslationTokenizer":
        """Return a copy for targets that are in the source language."""
        tokenizer = copy.copy(self)
        vars(tokenizer)["_target_encoder"] = self.spec.vocabulary.encode
        return tokenizer

    def encode_domain_tag(self, text: str) -> list[int]:
        """Return the subword ids of `text` and an EOS token: a tag that needs no new embedding and matches no text."""
        return [*self.spec.vocabulary.encode([text])[0], self.special_ids.eos_id]

    def with_domain_tag(self, tag: str) -> "TranslationTokenizer":
        """Return a copy that prepends `tag`, a value of the manifest's `domains`, to each source."""
        return self._with_tag(self.encode_domain_tag(tag))

    def _with_tag(self, ids: list[int]) -> "TranslationTokenizer":
        tokenizer = copy.copy(self)
        tokenizer.special_ids = replace(self.special_ids, source_prefix=[*self.special_ids.source_prefix, *ids])
        vars(tokenizer).pop("source_prefix_length", None)
        return tokenizer

    @cached_property
    def source_prefix_length(self) -> int:
        """The number of ids before the text of an encoded source."""
        return len(self.special_ids.source_prefix) + len(self.spec.vocabulary.encode([self.tags.prefix.strip()])[0])

    def split_source(self, source: Any) -> tuple[Any, Any, Any]:
        """Split the ids of an encoded `source` into its prefix, text and suffix."""
        start = self.source_prefix_length
        end = len(source) - len(self.special_ids.source_suffix)
        return source[:start], source[start:end], source[end:]

    def encode_sources(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the encoder input of each text, including special tokens."""
        encoded = self.spec.vocabulary.encode([self.tags.prefix + normalize_nfc(text) for text in texts])
        return [self.special_ids.source_prefix + ids + self.special_ids.source_suffix for ids in encoded]

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids that follow the decoder's start token: forced tokens, the text and the EOS token."""
        encoded = self._target_encoder([normalize_nfc(text) for text in texts])
        return [[*self.special_ids.forced_ids, *ids, self.special_ids.eos_id] for ids in encoded]

    @cached_property
    def _target_encoder(self) -> Callable[[Sequence[str]], list[list[int]]]:
        return create_target_encoder(self.spec, self.direction.tgt)

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return self.spec.vocabulary.decode(sequences)


def create_target_encoder(spec: TokenizationSpec, language: str) -> Callable[[Sequence[str]], list[list[int]]]:
    """Return a function that encodes targets in `language`, with its learned subwords if the model has any."""
    if scores := spec.manifest.pieces.get(language):
        return TargetSubwordEncoder(scores, spec.vocabulary).encode
    return partial(spec.vocabulary.encode, target=True)


def resolve_direction(spec: TokenizationSpec, src: str | None, tgt: str | None, model_name: str) -> Direction:
    """Infer missing languages from the directions that the model was trained for.

    Args:
        spec: The model's tokenization spec.
        src: The requested source language, if any.
        tgt: The requested target language, if any.
        model_name: The model's name in the `UserError` that an ambiguous direction raises.
    """
    src, tgt = (name and normalize_language(name) for name in (src, tgt))
    directions = spec.get_directions()
    known_sources = {direction.src for direction in directions}
    known_targets = {direction.tgt for direction in directions}
    sources = find_closest_languages(src, known_sources) if src else known_sources
    targets = find_closest_languages(tgt, known_targets) if tgt else known_targets
    matches = [direction for direction in directions if direction.src in sources and direction.tgt in targets]
    # A fine-tuned model has a default direction. A pretrained model with several directions has none.
    if matches and (matches[0] in spec.manifest.directions or len(matches) == 1):
        return matches[0]
    if tgt and not src and len(other_sources := known_sources - {tgt}) == 1:
        src = other_sources.pop()
    if src and not tgt and len(directions) == 1:
        tgt = directions[0].tgt
    if not src or not tgt:
        hint = f" It translates {', '.join(map(str, directions[:30]))}." if directions else ""
        raise UserError(f"Specify the languages for {model_name} with --src-lang and --tgt-lang.{hint}")
    return Direction(src, tgt)
