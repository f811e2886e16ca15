"""Extension of a vocabulary with a language's tag, characters and subwords.

Text that the tokenizer covered before keeps its tokenization. The encoder produces only those new subwords that contain
a new character. The others serve as training targets (see `TargetSubwordEncoder`), and decoding only concatenates them.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sentencepiece import SentencePieceProcessor

from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec
from hf_lowres.models.editing.subword_models import SubwordModel
from hf_lowres.models.editing.tokenizer_editor import TokenizerEditor
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.subwords import WORD_START, train_sentencepiece
from hf_lowres.text.alphabet import collect_characters, format_characters, sample_by_stride
from hf_lowres.text.identification import detect_with_cld2
from hf_lowres.text.languages import Direction, find_related_language, get_english_name
from hf_lowres.text.normalise import normalize_nfc

# Subwords are added if the model needs at least this many times the tokens that a dedicated vocabulary would.
_MIN_FERTILITY_RATIO = 1.3
# A supported source language counts as new if more than this fraction of its lines has an unknown character.
_MAX_UNKNOWN_LINE_FRACTION = 0.05


@dataclass
class VocabularyExtension:
    """What was added to a vocabulary.

    Args:
        tags: For each new tag, the tag that its embedding was initialized from.
        characters: The new characters, sorted.
        pieces: The number of new subwords, by language.
    """

    tags: dict[str, str] = field(default_factory=dict)
    characters: str = ""
    pieces: dict[str, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.tags or self.characters or self.pieces)

    def __add__(self, other: "VocabularyExtension") -> "VocabularyExtension":
        characters = "".join(sorted({*self.characters, *other.characters}))
        subword_counts = dict(Counter(self.pieces) + Counter(other.pieces))
        return VocabularyExtension(self.tags | other.tags, characters, subword_counts)

    def to_dict(self) -> dict[str, Any] | None:
        """Return the entry of a stage record, or `None` if nothing was added."""
        if not self:
            return None
        return {
            "tags": dict(self.tags),
            "characters": self.characters,
            "pieces": dict(self.pieces),
            "summary": str(self),
        }

    def __str__(self) -> str:
        parts = [f"the tag {tag}, started from {origin}" for tag, origin in self.tags.items()]
        if self.characters:
            parts.append(f"{len(self.characters):,} characters ({format_characters(self.characters)})")
        parts += [f"{count:,} subwords for {get_english_name(language)}" for language, count in self.pieces.items()]
        return "; ".join(parts) or "nothing"


def add_languages(
    model: LoadedModel,
    direction: Direction,
    texts: Sequence[Sequence[str]],
    *,
    add_characters: bool = True,
    max_subwords: int | None = 0,
    related_language: str | None = None,
    target_languages: Collection[str] = (),
) -> VocabularyExtension:
    """Add the tags, characters and subwords that a direction's text needs.

    Args:
        model: The model to extend in place.
        direction: The languages of `texts`.
        texts: The source lines and the target lines.
        add_characters: `False` adds only tags.
        max_subwords: The maximum number of subwords to learn for each side. `None` derives it from the text's size.
        related_language: The language whose tag initializes a new tag. By default it is detected.
        target_languages: All targets of a multilingual model, each of which needs a distinct tag.
    """
    spec = model.spec
    extension = VocabularyExtension()
    untagged_languages = spec.find_untagged_languages(direction, target_languages)
    tags = {language: spec.create_tag(language) for language in untagged_languages}
    copied_from = {
        tag: _find_related_tags(spec, language, texts[direction.index(language)], related_language)
        for language, tag in tags.items()
    }
    extension.tags = {
        tag: origins[0] if len(origins) == 1 else "the mean of all" for tag, origins in copied_from.items()
    }
    prefix = "" if untagged_languages else spec.get_tags(direction).prefix

    with TokenizerEditor.from_model(model) as editor:
        initial_token_count = len(editor.tokens)
        target_subwords = dict(spec.manifest.pieces)
        initialized_from: dict[str, list[str]] = {}
        for tag in tags.values():
            if spec.has_special_tags:
                editor.add_special_token(tag)
            else:
                editor.assign_ids([tag])
        extenders = [
            _SubwordExtender(editor, 0, texts[0], not spec.supports_source(direction.src), prefix),
            _SubwordExtender(editor, 1, texts[1], preserve_characters=True),
        ]
        # Both sides are analyzed before either edits a subword model that they may share.
        learned_scores = [extender.learn_subwords(max_subwords) if max_subwords != 0 else {} for extender in extenders]
        if add_characters:
            for language, extender, scores in zip(direction, extenders, learned_scores, strict=True):
                token_count = len(editor.tokens)
                initialized_from |= extender.add_subwords(scores)
                if scores and extender.is_target:
                    target_subwords[language] = scores
                if subword_count := sum(len(token) > 1 for token in list(editor.tokens)[token_count:]):
                    extension.pieces[language] = subword_count
                extension.characters = "".join(sorted(extender.new_characters.union(extension.characters)))
        if not extension and len(editor.tokens) == initial_token_count:
            return extension
        model.replace_tokenizer(editor.load_tokenizer(), initialized_from, copied_from)
    manifest = model.spec.manifest
    model.spec.manifest = replace(manifest, added_tags=manifest.added_tags | tags, pieces=target_subwords)
    return extension


def _find_related_tags(
    spec: TokenizationSpec, language: str, texts: Sequence[str], related_language: str | None
) -> list[str]:
    """Return the tag of the requested, the detected or the closest language, in that order, or else all tags."""
    tags = spec.get_language_tags()
    if not tags:
        return []
    detected_language = detect_with_cld2(" ".join(sample_by_stride(texts, 200)), best_effort=True)
    for candidate in (related_language or language, detected_language, find_related_language(language, tags)):
        if candidate and (tag := spec.find_tag(candidate)):
            return [tag]
    return list(tags.values())


class _SubwordExtender:
    """Extends the subword model of one side: 0 for the source, and 1 for the target.

    `new_characters` are those of `texts` that the model maps to `<unk>` or, with `preserve_characters`, normalizes.
    """

    def __init__(
        self, editor: TokenizerEditor, side: int, texts: Sequence[str], preserve_characters: bool, prefix: str = ""
    ) -> None:
        self.editor = editor
        self.texts = texts
        self.is_target = side == 1
        self.subword_model: SubwordModel = editor.subword_models[side]
        self._known_characters = {subword for subword in self.subword_model.subwords if len(subword) == 1}
        characters = (collect_characters(texts) | collect_characters([prefix])) - {WORD_START}
        normal_forms = {character: self.subword_model.normalize_text(character) for character in characters}
        self.new_characters = {
            character
            for character, normal_form in normal_forms.items()
            if not self._known_characters.issuperset("".join(normal_form.split()))
        }
        self._sample = [normalize_nfc(text) for text in sample_by_stride(texts, 2000)]
        unknown_line_count = sum(not self.new_characters.isdisjoint(text) for text in self._sample)
        if preserve_characters or unknown_line_count > _MAX_UNKNOWN_LINE_FRACTION * len(self._sample):
            self.new_characters |= {character for character, form in normal_forms.items() if form != character}
        self._new_character_pattern = re.compile(
            f"([{re.escape(''.join(self.new_characters))}])" if self.new_characters else "(?!)"
        )

    def tokenize(self, text: str) -> list[str]:
        """Segment `text` into existing subwords and single new characters."""
        tokens: list[str] = []
        for span in filter(None, self._new_character_pattern.split(text)):
            tokens += [span] if span in self.new_characters else self.subword_model.tokenize(span)
        return tokens

    def learn_subwords(self, max_subwords: int | None) -> dict[str, float]:
        """Return subwords by descending log-probability, or none if they would shorten the text too little."""
        model_proto = train_sentencepiece(self.texts, max_subwords or _choose_subword_count(self.texts))
        model = SentencePieceProcessor(model_proto=model_proto)
        word_counts = Counter(word for text in self._sample for word in text.split())
        current_length = sum(count * len(self.tokenize(WORD_START + word)) for word, count in word_counts.items())
        learned_length = sum(count * len(model.encode(word)) for word, count in word_counts.items())
        if current_length < _MIN_FERTILITY_RATIO * learned_length:
            return {}
        return {model.id_to_piece(index): round(model.get_score(index), 3) for index in range(2, len(model))}

    def add_subwords(self, scores: dict[str, float]) -> dict[str, list[str]]:
        """Edit the tokenizer, and return the existing subwords that initialize each new token's embedding."""
        self.subword_model.disable_normalization(self.new_characters)
        encodable: dict[str, float | None] = {
            subword: score for subword, score in scores.items() if not self.new_characters.isdisjoint(subword)
        }
        encodable |= {character: None for character in sorted(self.new_characters) if character not in encodable}
        segmentations = {subword: self.tokenize(subword) for subword in encodable}
        added = self.subword_model.add_subwords(encodable, segmentations, self.new_characters)
        self.editor.assign_ids([*added, *self._find_subwords_without_id()])
        if self.is_target:
            self.editor.add_decode_only_subwords(scores)
        return {subword: self._find_initial_subwords(subword) for subword in (*added, *scores)}

    def _find_subwords_without_id(self) -> list[str]:
        """Marian's and M2M100's SentencePiece models can produce subwords that vocab.json lacks."""
        if not (missing_subwords := self.subword_model.subwords.difference(self.editor.tokens)):
            return []
        words = {word for text in self.texts for word in normalize_nfc(text).split()}
        return sorted(
            missing_subwords.intersection(token for word in words for token in self.tokenize(WORD_START + word))
        )

    def _find_initial_subwords(self, subword: str) -> list[str]:
        approximation = "".join(
            self._approximate_character(character) if character in self.new_characters else character
            for character in subword
        )
        return self.subword_model.tokenize(approximation) if approximation.strip(WORD_START) else []

    def _approximate_character(self, character: str) -> str:
        """Return similar known characters: c for č, `...` for …, e for ɛ (OPEN E), or an empty string."""
        decomposed = "".join(filter(self._known_characters.__contains__, unicodedata.normalize("NFKD", character)))
        match = re.fullmatch(r"LATIN (SMALL|CAPITAL) LETTER .*?\b([A-Z])\b.*", unicodedata.name(character, ""))
        letter = match and (match[2].lower() if match[1] == "SMALL" else match[2])
        return decomposed or (letter if letter and letter in self._known_characters else "")


def _choose_subword_count(texts: Sequence[str]) -> int:
    """Return a vocabulary size at which a subword occurs about a hundred times."""
    return min(max(sum(map(len, texts)) // 400, 200), 16_000)
