"""Putting each pair of inline tags around the translation of the words that it enclosed."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import regex

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.checks.base import Attempt, Check
from hf_lowres.decoding.checks.masking import MaskedSentence, Span
from hf_lowres.text.placeholders import keeps_placeholders
from hf_lowres.text.span_projection import GUESS_SIMILARITY
from hf_lowres.text.tagged_text import TaggedText

# The similarity that every span needs: with its translation alone as the hint, and with one made in context too.
_MIN_SIMILARITY_ALONE, _MIN_SIMILARITY_IN_CONTEXT = 0.8, 0.35
_QUOTED = regex.compile(r"[\"„“«「]\s*([^\"„“”«»「」]+?)\s*[\"“”»」]")


class InlineTagCheck(Check):
    """Translates a sentence without its paired tags, so that they cannot affect the translation, and projects them.

    A span is located by its similarity to the translation of its words alone. If that is unclear, the sentence is
    also translated with the span in quotation marks, which models move along with their words. If that fails too,
    the tags go to the likeliest position and are flagged. Only a translation with too few words for its tags is
    replaced with that of the fragments between them.
    """

    flag = "placeholder"

    def __init__(self) -> None:
        super().__init__()
        self._parse = lru_cache(maxsize=8192)(TaggedText.parse)

    def create_first_attempt(self, source: str) -> Attempt | None:
        tagged = self._parse(source)
        if tagged is None:
            return None
        span_texts = [span.text for span in tagged.inner_spans]

        def assemble(translations: list[str]) -> str:
            hints = [[hint] for hint in translations[1:]]
            return tagged.insert_tags(translations[0], hints, _MIN_SIMILARITY_ALONE) or translations[0]

        return Attempt([tagged.plain_text, *span_texts], assemble, hint_count=len(span_texts))

    def count_errors(self, source: str, candidate: Candidate) -> float:
        tagged = self._parse(source)
        if tagged is None:
            return 0
        has_all_tags = all(tag.text in candidate.text for tag in tagged.tags)
        return not (has_all_tags and keeps_placeholders(source, candidate.text))

    def generate_repairs(self, source: str, candidate: Candidate) -> Iterator[Attempt]:
        tagged = self._parse(source)
        assert tagged is not None
        unquoted = regex.sub(r"[\"„“”«»]", " ", tagged.plain_text)
        spans = tagged.inner_spans
        quoted = [f'{unquoted[: span.start]}"{span.text}"{unquoted[span.end :]}' for span in spans]

        def assemble(translations: list[str], min_similarity: float) -> str | None:
            alone, in_context = translations[1 : 1 + len(spans)], translations[1 + len(spans) :]
            hints = [[text, *_find_quoted_text(sentence)] for text, sentence in zip(alone, in_context, strict=True)]
            return tagged.insert_tags(translations[0], hints, min_similarity)

        texts = [tagged.plain_text, *(span.text for span in spans), *quoted]
        attempt = Attempt(texts, hint_count=len(texts) - 1)
        yield attempt._replace(
            assemble=partial(assemble, min_similarity=_MIN_SIMILARITY_IN_CONTEXT), event="tags_quoted"
        )
        guess = partial(assemble, min_similarity=GUESS_SIMILARITY)
        yield attempt._replace(assemble=guess, event="tags_guessed", flag=self.flag)
        masked = MaskedSentence(source, [Span(*tag) for tag in tagged.tags])
        yield masked.create_piecewise_attempt("pieced", self.flag)
        yield Attempt([source], flag=self.flag)


def _find_quoted_text(translation: str) -> Sequence[str]:
    quotations = _QUOTED.findall(translation)
    return quotations if len(quotations) == 1 else []
