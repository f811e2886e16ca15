"""Two repairs for text that must appear verbatim in a translation: masking it, and translating around it."""

import re
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import regex

from hf_lowres.decoding.checks.base import Attempt
from hf_lowres.text.alphabet import UNSPACED
from hf_lowres.text.languages import uses_spaces
from hf_lowres.text.normalise import has_letters
from hf_lowres.text.placeholders import blank_protected_spans

# Numbers are what models copy best. Smaller ones are often spelled out.
_FIRST_MASK = 21
_SPACE_AROUND_UNSPACED = re.compile(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])")
_FIRST_WORD = regex.compile(r"[^\W_]+")
_LAST_WORD = regex.compile(r"(?r)[^\W_]+\Z")
_LEADING_PUNCTUATION = regex.compile(r"[\s\p{Terminal_Punctuation}\p{Pe}\p{Pf}\p{Pd}]*")


class Span(NamedTuple):
    """The `text` that a translation must have for `source[start:end]`."""

    start: int
    end: int
    text: str


class MaskedSentence:
    """A sentence with a number in place of each of its `spans`. Spans with only space between them count as one.

    Args:
        sentence: The source sentence.
        spans: In order, and without overlaps.
        word_language: The target language, if the spans are words that are spaced as that language spaces words.
            Otherwise they are codes, which stay attached to whatever they touch in the source.
    """

    def __init__(self, sentence: str, spans: Sequence[Span], word_language: str | None = None) -> None:
        self._word_language = word_language
        self._fragments: list[str] = []
        self._masked_texts: list[str] = []
        position = 0
        for start, end, text in spans:
            gap = sentence[position:start]
            if self._masked_texts and not gap.strip():
                self._masked_texts[-1] += (" " if word_language else gap) + text
            else:
                self._fragments.append(gap)
                self._masked_texts.append(text)
            position = end
        self._fragments.append(sentence[position:])
        used_numbers = set(re.findall(r"\d+", sentence))
        unused_numbers = (str(number) for number in count(_FIRST_MASK) if str(number) not in used_numbers)
        self._masks = [next(unused_numbers) for _ in self._masked_texts]

        self.text = self._fragments[0]
        for mask, fragment in zip(self._masks, self._fragments[1:], strict=True):
            self.text = _join_words(_join_words(self.text, mask), fragment)

    def restore(self, translation: str) -> str | None:
        """Replace the masks in a translation of `text`, or return `None` unless each occurs exactly once."""
        if not self._masks:
            return translation
        # A mask may touch a hyphen or a period, but must not have become part of another number.
        parts = re.split(rf"(?<!\d)({'|'.join(self._masks)})(?!\d)", translation)
        fragments, masks = parts[::2], parts[1::2]
        if sorted(masks) != sorted(self._masks):
            return None
        indices = [self._masks.index(mask) for mask in masks]
        if self._word_language is None:
            for position, index in enumerate(indices):
                fragments[position : position + 2] = self._reattach(index, *fragments[position : position + 2])
        return self._interleave(fragments, [self._masked_texts[index] for index in indices])

    def _reattach(self, index: int, before: str, after: str) -> tuple[str, str]:
        """Remove the spaces that set mask `index` apart from a word that its span touches in the source."""
        word_before = _LAST_WORD.search(self._fragments[index])
        word_after = _FIRST_WORD.match(self._fragments[index + 1])
        if word_before and word_after:
            # "x^2" is one token; two translated words that a code divides may have moved apart.
            is_copied = before.rstrip().endswith(word_before[0]) and after.lstrip().startswith(word_after[0])
            return (before.rstrip(), after.lstrip()) if is_copied else (before, after)
        return before.rstrip() if word_before else before, after.lstrip() if word_after else after

    def create_masked_attempt(self, event: str | None = None) -> Attempt:
        """Return the attempt that translates `text` and restores the masks."""
        return Attempt([self.text], lambda translations: self.restore(translations[0]), event=event)

    def create_piecewise_attempt(self, event: str | None = None, flag: str | None = None) -> Attempt:
        """Return the attempt that translates each fragment between the spans by itself. It cannot lose a span."""
        cores = [fragment[_LEADING_PUNCTUATION.match(fragment).end() :].rstrip() for fragment in self._fragments]
        texts = [core for core in cores if has_letters(blank_protected_spans(core))]

        def assemble(translations: list[str]) -> str:
            translated = dict(zip(texts, translations, strict=True))
            fragments = [
                fragment.replace(core, translated.get(core, core), 1)
                for fragment, core in zip(self._fragments, cores, strict=True)
            ]
            return self._interleave(fragments, self._masked_texts)

        # With one fragment, nothing has been translated out of context.
        return Attempt(texts, assemble, {"is_fragment": True}, event, flag if len(texts) > 1 else None)

    def _interleave(self, fragments: Sequence[str], masked_texts: Sequence[str]) -> str:
        text = fragments[0]
        for masked_text, fragment in zip(masked_texts, fragments[1:], strict=True):
            if self._word_language is None:
                text += masked_text + fragment
            elif uses_spaces(self._word_language):
                needs_space = text[-1:].isalnum() or text.endswith(tuple(",.;:!?"))
                text += (" " if needs_space else "") + masked_text + (" " if fragment[:1].isalnum() else "") + fragment
            else:
                text = text.rstrip() + _SPACE_AROUND_UNSPACED.sub("", masked_text) + fragment.lstrip()
        return text


def _join_words(left: str, right: str) -> str:
    return f"{left} {right}" if left[-1:].isalnum() and right[:1].isalnum() else left + right
