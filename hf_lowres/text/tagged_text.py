"""Removing the paired tags of a sentence, and inserting them into its translation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

from hf_lowres.text.alphabet import UNSPACED
from hf_lowres.text.normalise import has_letters
from hf_lowres.text.placeholders import TagPair, blank_protected_spans, find_protected_spans, find_tag_pairs
from hf_lowres.text.sentences import PROTECTED
from hf_lowres.text.span_projection import SpanQuery, project_spans

# Each span costs up to two more translations. A sentence with more is translated with its tags masked.
MAX_SPAN_COUNT = 32
_CONTENT = regex.compile(rf"[\p{{L}}\p{{N}}{PROTECTED}]")
_EMPHASIS = regex.compile(r"(?<![\w*~])(\*\*|__|~~|\*)(?=[\p{L}\p{N}])[^*\n]{1,500}?(?<=[^\s*])(\1)(?![\w*~])")
_WORD_CHARACTER = regex.compile(rf"(?V1)[[\p{{L}}\p{{M}}]--[{UNSPACED}]]")
_OPENING_PUNCTUATION = regex.compile(r"(?r)[^\s\p{L}\p{N}]*")
_CLOSING_PUNCTUATION = regex.compile(r"[^\s\p{L}\p{N}]*")


class Tag(NamedTuple):
    start: int
    end: int
    text: str


@dataclass
class TaggedSpan:
    """The `text` at `start:end` of the plain text, between the tags `opening` and `closing`."""

    opening: str
    closing: str
    start: int
    end: int
    text: str
    is_whole_sentence: bool
    children: list["TaggedSpan"] = field(default_factory=list)


@dataclass
class TaggedText:
    """A sentence as its text without paired tags, and the tree of spans that those enclosed.

    Pairs are XML tags, Markdown links and Markdown emphasis. Other placeholders stay in `plain_text`.

    Attributes:
        tags: The removed tags, with their offsets in the sentence.
        roots: The outermost spans.
        inner_spans: All spans that are less than the whole sentence, in the order of their opening tags.
    """

    plain_text: str
    tags: list[Tag]
    roots: list[TaggedSpan]
    inner_spans: list[TaggedSpan]

    @classmethod
    def parse(cls, sentence: str) -> "TaggedText | None":
        """Return `None` if `sentence` has no pair with content, or more than `MAX_SPAN_COUNT`."""
        pairs = _find_pairs(sentence)
        if not 0 < len(pairs) <= MAX_SPAN_COUNT:
            return None
        tags = sorted(Tag(start, end, sentence[start:end]) for pair in pairs for start, end in pair)
        plain_text, position, plain_offsets = "", 0, {}
        for tag in [*tags, Tag(len(sentence), len(sentence), "")]:
            text = sentence[position : tag.start]
            # "<a>Name</a><b>Value</b>" has two words, and "un<b>real</b>" has one.
            is_word_boundary = plain_text[-1:].islower() and text[:1].isupper()
            plain_text += f" {text}" if is_word_boundary else text
            position, plain_offsets[tag.start] = tag.end, len(plain_text)
        content = blank_protected_spans(plain_text, PROTECTED)
        if not has_letters(content):
            return None

        tagged = cls(plain_text, tags, [], [])
        ancestors: list[tuple[TagPair, TaggedSpan]] = []
        for pair in pairs:
            start, end = _align_to_words(plain_text, plain_offsets[pair.opening[0]], plain_offsets[pair.closing[0]])
            is_whole = not _CONTENT.search(content, 0, start) and not _CONTENT.search(content, end)
            opening, closing = (sentence[slice(*offsets)] for offsets in pair)
            span = TaggedSpan(opening, closing, start, end, plain_text[start:end], is_whole)
            while ancestors and ancestors[-1][0].closing < pair.opening:
                ancestors.pop()
            (ancestors[-1][1].children if ancestors else tagged.roots).append(span)
            ancestors.append((pair, span))
            if not is_whole:
                tagged.inner_spans.append(span)
        return tagged

    def insert_tags(self, translation: str, hints: Sequence[Sequence[str]], min_similarity: float) -> str | None:
        """Insert the tags into a translation of `plain_text`.

        Args:
            translation: The translation without tags.
            hints: For each of `inner_spans`, texts that its translation probably resembles.
            min_similarity: The similarity to a hint that each span needs, from 0 to 1.

        Returns:
            The tagged translation, or `None` if a span was not found.
        """
        hints_by_span = {id(span): texts for span, texts in zip(self.inner_spans, hints, strict=True)}
        queries: dict[int, SpanQuery] = {}

        def create_query(span: TaggedSpan) -> SpanQuery:
            texts = [translation] if span.is_whole_sentence else [*hints_by_span[id(span)], span.text]
            position = (span.start + span.end) / 2 / len(self.plain_text)
            queries[id(span)] = SpanQuery(texts, position, [create_query(child) for child in span.children])
            return queries[id(span)]

        def render(spans: Sequence[TaggedSpan], start: int, end: int) -> str:
            spans = sorted(spans, key=lambda span: queries[id(span)].target_span)
            limits = [*(queries[id(span)].target_span[0] for span in spans[1:]), end]
            text = ""
            for span, limit in zip(spans, limits, strict=False):
                span_start, span_end = queries[id(span)].target_span
                if not _CONTENT.match(blank_protected_spans(span.text, PROTECTED)):
                    span_start = _OPENING_PUNCTUATION.match(translation, start, span_start).start()
                if not _CONTENT.match(blank_protected_spans(span.text, PROTECTED)[-1:]):
                    punctuation = _CLOSING_PUNCTUATION.match(translation, span_end, limit)[0]
                    keeps_period_outside = not span.text.endswith((".", "!", "?", "。", ",", ":", ";"))
                    span_end += len(punctuation.rstrip(".,;:!?") if keeps_period_outside else punctuation)
                inner_text = render(span.children, span_start, span_end)
                text += translation[start:span_start] + span.opening + inner_text + span.closing
                start = span_end
            return text + translation[start:end]

        project_spans(translation, [create_query(span) for span in self.roots])
        if any(query.similarity < min_similarity for query in queries.values()):
            return None
        return render(self.roots, 0, len(translation))


def _find_pairs(sentence: str) -> list[TagPair]:
    """Find the pairs that have content and nest properly, in the order of their opening tags."""
    if not any(sign in sentence for sign in ("</", "](", "*", "__", "~~")):
        return []
    content = blank_protected_spans(sentence, PROTECTED)
    candidates = find_tag_pairs(sentence)
    for span in find_protected_spans(sentence):
        if span[0].startswith("](") and (bracket := content.rfind("[", 0, span.start())) >= 0:
            candidates.append(TagPair((bracket - content.startswith("![", bracket - 1), bracket + 1), span.span()))
    candidates += [TagPair(match.span(1), match.span(2)) for match in _EMPHASIS.finditer(content)]

    characters = list(content)
    for start, end in (offsets for pair in candidates for offsets in pair):
        characters[start:end] = " " * (end - start)
    content = "".join(characters)
    pairs: list[TagPair] = []
    for pair in sorted(candidates):
        is_crossing = any(other.opening <= pair.opening < other.closing < pair.closing for other in pairs)
        if not is_crossing and _CONTENT.search(content, pair.opening[1], pair.closing[0]):
            pairs.append(pair)
    return pairs


def _align_to_words(text: str, start: int, end: int) -> tuple[int, int]:
    """Exclude the space at the edges of a span, and include the rest of a word that it splits."""
    start, end = end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())
    while start and _WORD_CHARACTER.match(text[start - 1]) and _WORD_CHARACTER.match(text[start]):
        start -= 1
    while _WORD_CHARACTER.match(text[end : end + 1]) and _WORD_CHARACTER.match(text[end - 1]):
        end += 1
    return start, end
