"""Dividing a line into the sentences that a model translates and the gaps that are copied."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import chain

import regex

from hf_lowres.text.languages import Direction
from hf_lowres.text.normalise import has_letters
from hf_lowres.text.number_words import get_month_number
from hf_lowres.text.placeholders import TagPair, blank_protected_spans, find_tag_pairs
from hf_lowres.text.sentences import PROTECTED, find_sentence_ends, get_sentence_separator

_PARAGRAPH = regex.compile(r"[^\n\r\t\f\v\x85\u2028\u2029]+")
_BLOCK_TAG = regex.compile(r"(?i)</?(?:p|div|li|[uod]l|d[td]|t[dhr]|table|h[1-6]|blockquote|title|option)[\s>]")
# Bullets, Markdown headings and quotes, "1.", "4.2.", "(a)", "iv)". Without a period, "4.2" needs a capital after it.
_LIST_MARKER = regex.compile(
    r"(?:[-*+•◦▪‣·–—>]|#{1,6}|\[[ xX]\]|\(?(?:\d{1,3}|[A-Za-z]|[ivx]{2,5}|[IVX]{2,5})\)"
    r"|(?<ordinal>\d{1,3})\.|\d{1,3}(?:\.\d{1,3}){1,5}\.|[a-z]\.(?=\s+\p{Lu}))\s+(?=[^\s\d])"
)
# A longer run of protected spans divides its sentence, so that the sentence's length stays bounded.
_MAX_PROTECTED_LENGTH = 1000
_PROTECTED_RUN = regex.compile(f"{PROTECTED}+")
_FIRST_WORD = regex.compile(r"\p{L}+")
# Soft hyphens, word joiners and byte order marks. A tokenizer splits a word at them.
_INVISIBLE = regex.compile(r"(?<=[\p{L}\p{M}])[\xad\u2060\ufeff]|[\xad\u2060\ufeff](?=\p{L})")


@dataclass
class Layout:
    """A line as `gaps[0] + sentences[0] + gaps[1] + ... + gaps[-1]`. Gaps are copied to the translation."""

    sentences: list[str]
    gaps: list[str]

    def join(self, translations: list[str]) -> str:
        return "".join(chain.from_iterable(zip(self.gaps, [*translations, ""], strict=True)))


def create_layout(line: str, direction: Direction) -> Layout:
    """Split `line` at sentence ends, tabs, line breaks and block tags: a model drops all but the first sentence.

    Surrounding space, list markers, and the tags of a pair that spans several sentences go into the gaps.
    """
    if not line.isascii():
        line = _INVISIBLE.sub("", line)
    text = blank_protected_spans(line, PROTECTED)
    if len(text) > _MAX_PROTECTED_LENGTH:
        text = _PROTECTED_RUN.sub(_break_at_long_run, text)
    tag_pairs = find_tag_pairs(line)
    characters = list(text) if tag_pairs else []
    for start, end in chain.from_iterable(tag_pairs):
        # As spaces, inline tags do not hide a sentence end; as line breaks, block tags make one.
        characters[start:end] = ("\n" if _BLOCK_TAG.match(line, start) else " ") * (end - start)
    spans = _find_sentence_spans("".join(characters) if tag_pairs else text, direction.src)
    if tag_pairs:
        spans = _include_own_tags(spans, line, tag_pairs)

    layout, position = Layout([], []), 0
    for start, end, follows_sentence in spans:
        gap = line[position:start]
        layout.gaps.append(
            get_sentence_separator(direction.tgt) if follows_sentence and not gap.strip(" \u3000") else gap
        )
        layout.sentences.append(line[start:end])
        position = end
    layout.gaps.append(line[position:])
    return layout


def split_sentences(text: str, language: str) -> list[str]:
    """Return the sentences of `text` as a model is given them."""
    return create_layout(text, Direction(language, language)).sentences


def _break_at_long_run(run: regex.Match) -> str:
    return "\n" * len(run[0]) if len(run[0]) > _MAX_PROTECTED_LENGTH else run[0]


def _find_sentence_spans(text: str, language: str) -> list[tuple[int, int, bool]]:
    """Return the start and end of each sentence, and whether it follows another in its paragraph."""
    spans = []
    for paragraph in _PARAGRAPH.finditer(text):
        start, follows_sentence = paragraph.start(), False
        for relative_end in find_sentence_ends(paragraph[0], language):
            end = paragraph.start() + relative_end
            sentence = text[start:end]
            if has_letters(sentence):
                start += len(sentence) - len(sentence.lstrip())
                start = _skip_list_markers(text, start, end, language)
                spans.append((start, end - len(sentence) + len(sentence.rstrip()), follows_sentence))
                follows_sentence = True
            start = end
    return spans


def _skip_list_markers(text: str, start: int, end: int, language: str) -> int:
    while (marker := _LIST_MARKER.match(text, start, end)) and has_letters(text[marker.end() : end]):
        word = _FIRST_WORD.match(text, marker.end(), end)
        # "1. Januar" is a date.
        if marker["ordinal"] and word and language != "en" and get_month_number(word[0], language):
            break
        start = marker.end()
    return start


def _include_own_tags(
    spans: list[tuple[int, int, bool]], line: str, tag_pairs: list[TagPair]
) -> list[tuple[int, int, bool]]:
    """Extend each sentence over the tags next to it whose other half is inside it."""
    starts = [start for start, _, _ in spans]
    extended = [list(span[:2]) for span in spans]
    for (opening_start, _), (closing_start, closing_end) in tag_pairs:
        first, last = (bisect_right(starts, offset) - 1 for offset in (opening_start, closing_start))
        opens_inside = first >= 0 and opening_start < spans[first][1]
        closes_inside = last >= 0 and closing_start < spans[last][1]
        if opens_inside and first == last:
            extended[first][1] = max(extended[first][1], closing_end)
        elif closes_inside and not opens_inside and first == last - 1:
            extended[last][0] = min(extended[last][0], opening_start)
    return [(start, end, span[2]) for (start, end), span in zip(extended, spans, strict=True)]
