"""The special tokens and language tags with which each architecture selects a translation direction."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from hf_lowres.errors import UserError
from hf_lowres.models.manifest import Manifest, Tags, get_adapter_names
from hf_lowres.models.vocabulary import Vocabulary
from hf_lowres.text.languages import (
    Direction,
    find_closest_languages,
    get_base_language,
    get_english_name,
    get_script,
    get_three_letter_code,
    is_compatible_language,
    parse_language,
)


@dataclass(frozen=True)
class SpecialTokenIds:
    """The special token ids around a source and a target.

    Args:
        source_prefix: The ids before the source text.
        source_suffix: The ids after the source text.
        decoder_start_id: The decoder's first input.
        forced_ids: The ids that the decoder is forced to generate first.
        eos_id: The id that ends a target.
    """

    source_prefix: list[int]
    source_suffix: list[int]
    decoder_start_id: int
    forced_ids: list[int]
    eos_id: int


class TokenizationSpec:
    """A model's vocabulary, directions, language tags and length limit. It needs no weights and no torch.

    Args:
        config: The Transformers configuration, as a dictionary.
        vocabulary: The model's vocabulary.
        manifest: The model's manifest, whose directions and tags override those of the pretrained model.
    """

    name: str
    # Whether language tags are special tokens of the tokenizer.
    has_special_tags: ClassVar[bool] = False
    # Whether tags or a prefix can select either direction of a language pair.
    is_bidirectional: ClassVar[bool] = True

    def __init__(self, config: dict[str, Any], vocabulary: Vocabulary, manifest: Manifest) -> None:
        self.config = config
        self.vocabulary = vocabulary
        self.manifest = manifest

    @property
    def max_tokens(self) -> int:
        """The maximum sequence length of a source or a target."""
        return self.config["max_position_embeddings"]

    @property
    def eos_id(self) -> int:
        return self.config["eos_token_id"]

    @property
    def decoder_start_id(self) -> int | None:
        """The decoder's first input, or `None` if it depends on the target language."""
        return self.config["decoder_start_token_id"]

    def get_directions(self) -> list[Direction]:
        """Return the directions that the model is known to be trained for, the default first. May be empty."""
        return list(self.manifest.directions) or self._get_pretrained_directions()

    def _get_pretrained_directions(self) -> list[Direction]:
        return []

    def may_support_direction(self, direction: Direction) -> bool:
        """Return `False` only if the model was certainly not trained for `direction`."""
        directions = self.get_directions()
        return not directions or any(
            is_compatible_language(direction.src, src) and is_compatible_language(direction.tgt, tgt)
            for src, tgt in directions
        )

    def can_translate(self, direction: Direction) -> bool:
        """Test whether the model can be expected to translate `direction` without further training."""
        if self.manifest.untrained or (self.manifest.trimmed and direction not in self.manifest.directions):
            return False
        return self.can_select_direction(direction) and self.may_support_direction(direction)

    def can_select_direction(self, direction: Direction) -> bool:
        """Test whether the model has the adapters or, without adapters, the tags that `direction` needs."""
        if adapters := self.manifest.adapters:
            return all(name in adapters for name in get_adapter_names(direction))
        return not self.find_untagged_languages(direction)

    def can_distinguish_target(self, direction: Direction, other_target: str) -> bool:
        """Test whether the language `other_target` has tags, and whether they differ from those of `direction`."""
        alternative = Direction(direction.src, other_target)
        return not self.find_untagged_languages(alternative) and self.get_tags(alternative) != self.get_tags(direction)

    def require_selectable_direction(self, direction: Direction, model_name: str) -> None:
        """Raise `UserError` if the model lacks the adapters or tags of `direction`."""
        if self.manifest.adapters and not self.can_select_direction(direction):
            sources, targets = (", ".join(sorted(set(side))) for side in zip(*self.get_directions(), strict=True))
            raise UserError(
                f"{model_name} has no adapters for {direction}. It translates from {sources} into {targets}. "
                "Choose among those, or add the language with `language-adapters`."
            )
        self.get_tags(direction)

    def require_direction(self, direction: Direction, model_name: str) -> None:
        """Raise `UserError` if the model cannot select `direction`, or was certainly not trained for it."""
        self.require_selectable_direction(direction, model_name)
        if self.manifest.trimmed and direction not in self.manifest.directions:
            raise UserError(
                f"{model_name} was trimmed for {self.get_directions()[0]}, and lacks the vocabulary for {direction}."
            )
        if not self.may_support_direction(direction):
            supported = ", ".join(map(str, self.get_directions()))
            raise UserError(
                f"{model_name} translates {supported}, not {direction}. Choose another model, or fine-tune this one."
            )

    def get_tags(self, direction: Direction) -> Tags:
        return self.manifest.directions.get(direction) or self._get_default_tags(direction)

    def _get_default_tags(self, direction: Direction) -> Tags:
        raise NotImplementedError

    def get_special_ids(self, tags: Tags) -> SpecialTokenIds:
        start_id = self.config["decoder_start_token_id"]
        return SpecialTokenIds(self._encode_tag(tags.target), [self.eos_id], start_id, [], self.eos_id)

    def get_transformers_prefix(self, tags: Tags) -> str:
        """Return the text to prepend to each source when using the model directly with Transformers."""
        return tags.prefix

    def get_transformers_setup(self, tags: Tags) -> list[str]:
        """Return the Python statements to run on `tokenizer` when using the model directly with Transformers."""
        return []

    def set_languages(self, tokenizer: Any, direction: Direction, tags: Tags) -> None:
        """Make `direction`, whose tags are `tags`, the default of the Transformers `tokenizer`."""

    def _encode_tag(self, tag: str | None) -> list[int]:
        return [self.vocabulary.ids[tag]] if tag else []

    def supports_source(self, language: str) -> bool:
        """Test whether the model is known to be trained on sources in `language`."""
        return any(is_compatible_language(language, src) for src, _ in self.get_directions())

    def _find_tag_tokens(self) -> dict[str, str]:
        """Return the vocabulary's language tokens, keyed by the language code that they contain."""
        return {}

    def get_language_tags(self) -> dict[str, str]:
        """Return the language tokens, keyed by normalized language code."""
        added_tags = self.manifest.added_tags
        pretrained_tags = [
            (parse_language(code), tag)
            for code, tag in self._find_tag_tokens().items()
            if tag not in added_tags.values()
        ]
        return {language: tag for language, tag in reversed(pretrained_tags) if language} | added_tags

    def find_tag(self, language: str) -> str | None:
        """Return the tag of `language` or of its closest variety, if there is one."""
        tags = self.get_language_tags()
        return next((tags[match] for match in find_closest_languages(language, tags)), None)

    def find_untagged_languages(self, direction: Direction, target_languages: Collection[str] = ()) -> list[str]:
        """Return the languages that need a tag and have none.

        Args:
            direction: The languages to check.
            target_languages: All targets that the model must distinguish.
        """
        return []

    def _lacks_tag(self, language: str, target_languages: Collection[str]) -> bool:
        """A variety may use the tag of its language, unless another target uses it too."""
        tag = self.find_tag(language)
        is_shared = language in target_languages and any(
            other != language and self.find_tag(other) == tag for other in target_languages
        )
        return tag is None or (is_shared and self.get_language_tags().get(language) != tag)

    def get_multilingual_tags(self, direction: Direction, target_languages: Collection[str]) -> Tags:
        """Return tags for `direction` that distinguish `target_languages`. Missing tokens must have been added."""
        return self._get_default_tags(direction)

    def create_tag(self, language: str) -> str:
        """Return a new language token in this architecture's format."""
        raise NotImplementedError

    def _require_tag(self, language: str) -> str:
        """Raise `UserError` for a missing tag, which a tokenizer would silently map to `<unk>`."""
        if tag := self.find_tag(language):
            return tag
        raise UserError(
            f"This {self.name} model has no tag for {get_english_name(language)} ({language}). "
            f"It has {', '.join(sorted(self.get_language_tags()))}. Choose one of those, or add it with `new-language`."
        )


class MarianSpec(TokenizationSpec):
    """One direction, or several targets that a leading `>>xx<<` token in the source selects."""

    name = "Marian"
    is_bidirectional = False

    def _find_tag_tokens(self) -> dict[str, str]:
        return {token[2:-2]: token for token in self.vocabulary.ids if token[:2] == ">>" and token[-2:] == "<<"}

    def _get_pretrained_directions(self) -> list[Direction]:
        src, tgt = (
            parse_language(self.vocabulary.settings.get(key) or "") or "mul" for key in ("source_lang", "target_lang")
        )
        return [Direction(src, target) for target in sorted(self.get_language_tags()) or [tgt]]

    def may_support_direction(self, direction: Direction) -> bool:
        if self._find_tag_tokens():
            return self.supports_source(direction.src)
        return super().may_support_direction(direction)

    def find_untagged_languages(self, direction: Direction, target_languages: Collection[str] = ()) -> list[str]:
        uses_tags = len(target_languages) > 1 or self._find_tag_tokens()
        return [direction.tgt] if uses_tags and self._lacks_tag(direction.tgt, target_languages) else []

    def create_tag(self, language: str) -> str:
        return f">>{'_'.join([get_three_letter_code(language), *language.split('-')[1:]])}<<"

    def _get_default_tags(self, direction: Direction) -> Tags:
        return Tags(target=self._require_tag(direction.tgt) if self._find_tag_tokens() else None)

    def get_transformers_prefix(self, tags: Tags) -> str:
        return f"{tags.target} " if tags.target else ""

    def set_languages(self, tokenizer: Any, direction: Direction, tags: Tags) -> None:
        tokenizer.source_lang, tokenizer.target_lang = direction


class _LanguageTokenSpec(TokenizationSpec):
    """The source is `src X </s>`, and the decoder sequence is `</s> tgt Y </s>`."""

    has_special_tags = True
    _TAG_PATTERN: ClassVar[re.Pattern[str]]

    @property
    def decoder_start_id(self) -> int | None:
        return self.eos_id

    def may_support_direction(self, direction: Direction) -> bool:
        return True

    def supports_source(self, language: str) -> bool:
        return self.find_tag(language) is not None

    def _find_tag_tokens(self) -> dict[str, str]:
        tokens = self.vocabulary.special_tokens
        return {match[1]: token for token in tokens if (match := self._TAG_PATTERN.fullmatch(token))}

    def find_untagged_languages(self, direction: Direction, target_languages: Collection[str] = ()) -> list[str]:
        return [language for language in direction if self._lacks_tag(language, target_languages)]

    def _get_default_tags(self, direction: Direction) -> Tags:
        return Tags(*map(self._require_tag, direction))

    def _is_added_tag(self, tag: str | None) -> bool:
        return tag in self.manifest.added_tags.values()

    def get_special_ids(self, tags: Tags) -> SpecialTokenIds:
        eos_id = self.eos_id
        return SpecialTokenIds(self._encode_tag(tags.source), [eos_id], eos_id, self._encode_tag(tags.target), eos_id)

    def set_languages(self, tokenizer: Any, direction: Direction, tags: Tags) -> None:
        tokenizer.src_lang = tags.source
        tokenizer.tgt_lang = tags.target


class _MBartSpec(_LanguageTokenSpec):
    _TAG_PATTERN = re.compile(r"([a-z]{2,3}_[A-Z]{2})")

    def create_tag(self, language: str) -> str:
        return f"{language.replace('-', '_')}_XX"


class MBart50Spec(_MBartSpec):
    name = "mBART-50"

    def set_languages(self, tokenizer: Any, direction: Direction, tags: Tags) -> None:
        # A tokenizer that is saved with an added source language fails to load.
        tokenizer.src_lang = "en_XX" if self._is_added_tag(tags.source) else tags.source
        tokenizer.tgt_lang = tags.target

    def get_transformers_setup(self, tags: Tags) -> list[str]:
        return [f'tokenizer.src_lang = "{tags.source}"'] if self._is_added_tag(tags.source) else []


class MBart25Spec(_MBartSpec):
    """The source is `X </s> src`, and the decoder sequence is `tgt Y </s>`."""

    name = "mBART-25"

    @property
    def decoder_start_id(self) -> int | None:
        return None

    def get_special_ids(self, tags: Tags) -> SpecialTokenIds:
        source_suffix = [self.eos_id, *self._encode_tag(tags.source)]
        return SpecialTokenIds([], source_suffix, self._encode_tag(tags.target)[0], [], self.eos_id)


class M2M100Spec(_LanguageTokenSpec):
    name = "M2M100"
    _TAG_PATTERN = re.compile(r"__([a-z]{2,3})__")

    def create_tag(self, language: str) -> str:
        return f"__{language}__"

    def set_languages(self, tokenizer: Any, direction: Direction, tags: Tags) -> None:
        # The tokenizer's languages are hard-coded, so it rejects an added one.
        codes = ("en" if self._is_added_tag(tag) else str(tag).strip("_") for tag in (tags.source, tags.target))
        tokenizer.src_lang, tokenizer.tgt_lang = codes

    def get_transformers_setup(self, tags: Tags) -> list[str]:
        tag = tags.source
        if not self._is_added_tag(tag):
            return []
        code = str(tag).strip("_")
        return [
            f'tokenizer.lang_code_to_token["{code}"] = "{tag}"',
            f'tokenizer.lang_token_to_id["{tag}"] = tokenizer.convert_tokens_to_ids("{tag}")',
            f'tokenizer.src_lang = "{code}"',
        ]


class NllbSpec(_LanguageTokenSpec):
    name = "NLLB"
    _TAG_PATTERN = re.compile(r"([a-z]{3}_[A-Z][a-z]{3})")

    def create_tag(self, language: str) -> str:
        tag = f"{get_three_letter_code(language)}_{get_script(language) or 'Latn'}"
        return f"{tag}_{language.rpartition('-')[2]}" if tag in self.vocabulary.ids else tag

    def get_special_ids(self, tags: Tags) -> SpecialTokenIds:
        if self.vocabulary.settings.get("legacy_behaviour"):
            source_suffix = [self.eos_id, *self._encode_tag(tags.source)]
            return SpecialTokenIds([], source_suffix, self.eos_id, self._encode_tag(tags.target), self.eos_id)
        return super().get_special_ids(tags)


class T5Spec(TokenizationSpec):
    """A text prefix in the source selects the direction."""

    name = "T5"

    @property
    def max_tokens(self) -> int:
        # Relative positions set no limit; this is the length that T5 was trained on.
        return self.config.get("n_positions") or 512

    def can_translate(self, direction: Direction) -> bool:
        # mT5 lists no direction, and was not trained to translate.
        return bool(self.get_directions()) and super().can_translate(direction)

    def get_directions(self) -> list[Direction]:
        return list(dict.fromkeys([*self.manifest.directions, *self._get_pretrained_directions()]))

    def _get_pretrained_directions(self) -> list[Direction]:
        matches = (
            re.fullmatch(r"translation_(\w+)_to_(\w+)", task) for task in self.config.get("task_specific_params") or {}
        )
        return [Direction.from_names(*match.groups()) for match in matches if match]

    def _get_default_tags(self, direction: Direction) -> Tags:
        return Tags(prefix=f"translate {get_english_name(direction.src)} to {get_english_name(direction.tgt)}: ")

    def get_multilingual_tags(self, direction: Direction, target_languages: Collection[str]) -> Tags:
        prefix = self._get_default_tags(direction).prefix
        language, _, variety = direction.tgt.partition("-")
        is_ambiguous = variety and sum(get_base_language(target) == language for target in target_languages) > 1
        return Tags(prefix=f"{prefix[:-2]} ({variety}): " if is_ambiguous else prefix)


class NonNeuralSpec(TokenizationSpec):
    """A pivot or a phrase-based model, which has a direction but no vocabulary."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.name = "pivot" if manifest.pivot else "phrase-based"

    def can_select_direction(self, direction: Direction) -> bool:
        return self.may_support_direction(direction)

    def require_selectable_direction(self, direction: Direction, model_name: str) -> None:
        if not self.may_support_direction(direction):
            supported = self.get_directions()[0]
            raise UserError(f"{model_name} is {self.manifest.kind} for {supported}, and cannot translate {direction}.")


# Keyed by `model_type`, then by a prefix of the tokenizer's class name.
_SPEC_CLASSES: dict[str, dict[str, type[TokenizationSpec]]] = {
    "marian": {"": MarianSpec},
    "mbart": {"MBart50": MBart50Spec, "MBart": MBart25Spec},
    "m2m_100": {"M2M100": M2M100Spec, "": NllbSpec},
    "t5": {"": T5Spec},
    "mt5": {"": T5Spec},
}


def validate_architecture(config: dict[str, Any]) -> None:
    """Raise `UserError` if the `model_type` of `config` is not supported."""
    if config.get("model_type") not in _SPEC_CLASSES:
        raise UserError(
            f"A model of type '{config.get('model_type')}' cannot be used. "
            "Choose a Marian, mBART, M2M100, NLLB, T5 or mT5 checkpoint."
        )


def is_bidirectional_architecture(config: dict[str, Any]) -> bool:
    """Test whether one model with this `config` can translate in both directions of a language pair."""
    validate_architecture(config)
    return all(spec_class.is_bidirectional for spec_class in _SPEC_CLASSES[config["model_type"]].values())


def create_tokenization_spec(config: dict[str, Any], vocabulary: Vocabulary, manifest: Manifest) -> TokenizationSpec:
    """Instantiate the `TokenizationSpec` subclass that matches the model type and the tokenizer class."""
    validate_architecture(config)
    for prefix, spec_class in _SPEC_CLASSES[config["model_type"]].items():
        if vocabulary.tokenizer_class.startswith(prefix):
            return spec_class(config, vocabulary, manifest)
    raise UserError(
        f"A {config['model_type']} model with a {vocabulary.tokenizer_class} cannot be used: its tags are unknown."
    )
