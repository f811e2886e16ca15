"""Output that loses a placeholder, or text that the tokenizer would drop or rewrite."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

import regex

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.checks.base import Attempt, Check
from hf_lowres.decoding.checks.lossy_spans import LossySpan, LossySpanFinder
from hf_lowres.decoding.checks.masking import MaskedSentence, Span
from hf_lowres.models.tokenization.round_trip import RoundTrip
from hf_lowres.text.normalise import has_letters, normalize_nfc
from hf_lowres.text.numbers import find_number_spans
from hf_lowres.text.placeholders import blank_protected_spans, find_protected_spans, keeps_placeholders

# Models copy short placeholders well, and garble long ones.
_MAX_UNMASKED_LENGTH = 40
_CONTENT = regex.compile(r"[\p{L}\p{N}]")
# At the edge of a sentence these are markup, not a value that its grammar needs.
_MARKUP = regex.compile(r"\\|\x1b|<!--")


class ProtectedSpanCheck(Check):
    """Brings placeholders, code, paths, symbols and foreign names through a model.

    The first attempt leaves symbols at the sentence's edges out, and writes the rest in a form that the tokenizer
    keeps: "Łódź" as "Lodz", "µg" as "ug", and what has no such form as a number. If a span is lost, all are masked
    with numbers, and last the fragments between them are translated one by one.

    Args:
        round_trip: Of the model's tokenizer.
        language: The source language.
    """

    flag = "placeholder"

    def __init__(self, round_trip: RoundTrip, language: str) -> None:
        super().__init__()
        self._round_trip, self._finder = round_trip, LossySpanFinder(round_trip, language)
        self._find_lossy_spans = lru_cache(maxsize=8192)(self._finder.find_spans)

    def create_first_attempt(self, source: str) -> Attempt | None:
        if self._finder.is_unreadable(source):
            return _create_unchanged_attempt(source, "unreadable")
        lossy_spans, protected_spans = self._find_lossy_spans(source), find_protected_spans(source)
        if not lossy_spans and not protected_spans:
            return None
        start, end = _find_core(source, lossy_spans, protected_spans)
        core = source[start:end]
        if not has_letters(blank_protected_spans(core)):
            return Attempt([], result=Candidate(source))
        text, masked, surrogates = self._create_readable_text(core)

        def assemble(translations: list[str]) -> str:
            translation = masked.restore(translations[0]) or translations[0]
            return source[:start] + _restore_surrogates(translation, surrogates) + source[end:]

        is_approximate = any(span.role == "word" for span in lossy_spans)
        options = {"is_fragment": True} if source[end:].strip() else {}
        return Attempt([text], assemble, options, flag="unknown_character" if is_approximate else None)

    def count_errors(self, source: str, candidate: Candidate) -> float:
        if not keeps_placeholders(source, candidate.text):
            return 1
        verbatim = Counter(span.text for span in self._find_lossy_spans(source) if span.role == "verbatim")
        return any(candidate.text.count(text) < expected_count for text, expected_count in verbatim.items())

    def generate_repairs(self, source: str, candidate: Candidate) -> Iterator[Attempt]:
        lossy_spans, protected_spans = self._find_lossy_spans(source), find_protected_spans(source)
        if not protected_spans:
            yield Attempt([], result=candidate._replace(text=_remove_protected_spans(candidate.text)))
        verbatim = [(span.start, span.end) for span in lossy_spans if span.role == "verbatim"]
        offsets = _merge_with_numbers(source, verbatim) + [span.span() for span in protected_spans]
        masked = MaskedSentence(source, [Span(start, end, source[start:end]) for start, end in sorted(offsets)])
        flag = "unknown_character" if any(span.role == "word" for span in lossy_spans) else None
        for attempt in (masked.create_masked_attempt("masked"), masked.create_piecewise_attempt("pieced", self.flag)):
            yield self._adapt_attempt(attempt._replace(flag=attempt.flag or flag))
        yield _create_unchanged_attempt(source, self.flag)

    def _adapt_attempt(self, attempt: Attempt) -> Attempt:
        """Make the texts of `attempt` readable, and remove the placeholders that their translations invent."""

        def assemble(translations: list[str]) -> str | None:
            assert attempt.assemble
            cleaned = [
                _remove_protected_spans(translation if "%" in text else translation.replace("%", ""))
                for text, translation in zip(attempt.texts, translations, strict=True)
            ]
            return attempt.assemble(cleaned)

        texts = [_replace_spans(text, self._find_lossy_spans(text)) for text in attempt.texts]
        return attempt._replace(texts=texts, assemble=assemble)

    def _create_readable_text(self, sentence: str) -> tuple[str, MaskedSentence, list[LossySpan]]:
        """Return the text for the model, its masks, and the spans whose substitutes are to be replaced afterwards."""
        lossy_spans = self._find_lossy_spans(sentence)
        text = _replace_spans(sentence, lossy_spans)
        surrogate_counts = Counter((span.surrogate, span.text) for span in lossy_spans)
        masks = [
            Span(*span.span(), span[0])
            for span in find_protected_spans(sentence)
            if len(span[0]) > _MAX_UNMASKED_LENGTH or not self._round_trip.is_readable(span[0])
        ]
        surrogates = []
        for span in lossy_spans:
            # A substitute can be located in the output only if it is unique in the sentence.
            expected_count = surrogate_counts[span.surrogate, span.text]
            is_unique = bool(span.surrogate) and len(_compile_surrogate(span.surrogate).findall(text)) == expected_count
            if span.role == "verbatim" and not is_unique:
                masks.append(Span(span.start, span.end, span.text))
            elif is_unique and (span.role != "equivalent" or has_letters(span.text)):
                surrogates.append(span)
        masked = MaskedSentence(sentence, sorted(masks))
        return _replace_spans(masked.text, self._find_lossy_spans(masked.text)), masked, surrogates


def _create_unchanged_attempt(source: str, flag: str) -> Attempt:
    return Attempt([], result=Candidate(source, -float("inf"), frozenset({flag})))


def _find_core(
    sentence: str, lossy_spans: Sequence[LossySpan], protected_spans: Sequence[re.Match[str]]
) -> tuple[int, int]:
    """Return the offsets of `sentence` without the pictographs and markup at its edges."""
    edges = [(span.start, span.end) for span in lossy_spans if span.role == "verbatim" and not span.surrogate]
    edges = [(start, end) for start, end in edges if not _CONTENT.search(sentence, start, end)]
    edges += [span.span() for span in protected_spans if _MARKUP.match(span[0]) and not span[0].startswith("\\\\")]
    start, end = 0, len(sentence)
    for edge_start, edge_end in sorted(edges):
        if not sentence[start:edge_start].strip():
            start = edge_end + len(sentence[edge_end:]) - len(sentence[edge_end:].lstrip())
    for edge_start, edge_end in sorted(edges, reverse=True):
        # A sign that touches a number, as in "5°", belongs to it.
        is_unit = sentence[:edge_start].rstrip()[-1:].isdigit()
        if edge_start >= start and not is_unit and not sentence[edge_end:end].strip(" .!?"):
            end = len(sentence[:edge_start].rstrip())
    return start, max(start, end)


def _replace_spans(sentence: str, spans: Sequence[LossySpan]) -> str:
    parts, position = [], 0
    for span in spans:
        parts += [sentence[position : span.start], span.surrogate]
        position = span.end
    return normalize_nfc("".join(parts) + sentence[position:])


def _compile_surrogate(surrogate: str) -> regex.Pattern:
    """Match `surrogate` as a whole word or number, in any letter case, and with any spacing after a sign."""
    pattern = regex.sub(r"(?<=\W)(?=\d)", " ?", regex.escape(surrogate.replace(" ", "")))
    if surrogate[0].isalnum():
        pattern = (r"(?<![\p{N}]|\d[.,])" if surrogate[0].isdigit() else r"(?<![\p{Lu}\p{Ll}])") + pattern
    if surrogate[-1].isalnum():
        pattern += r"(?!\p{N})" if surrogate[-1].isdigit() else r"(?![\p{Lu}\p{Ll}])"
    return regex.compile(pattern, regex.IGNORECASE)


def _restore_surrogates(translation: str, spans: Sequence[LossySpan]) -> str:
    expected_counts = Counter((span.surrogate, span.text) for span in spans)
    searchable = blank_protected_spans(translation, "\0")
    replacements: list[Span] = []
    for (surrogate, text), expected_count in expected_counts.items():
        matches = list(_compile_surrogate(surrogate).finditer(searchable))
        if len(matches) == expected_count:
            replacements += [Span(match.start(), match.end(), text) for match in matches]
    limit = len(translation)
    for start, end, text in sorted(replacements, reverse=True):
        if end <= limit:
            translation, limit = translation[:start] + text + translation[end:], start
    return translation


def _merge_with_numbers(sentence: str, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Extend `spans` over the numbers that they touch, so that "50 µg" and "≤ 2.5" are masked whole."""
    touching = [
        (start, end)
        for start, end in find_number_spans(sentence)
        if any(start - 1 <= span_end and span_start <= end + 1 for span_start, span_end in spans)
    ]
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans + touching):
        if merged and start <= merged[-1][1]:
            start, previous_end = merged.pop()
            end = max(end, previous_end)
        merged.append((start, end))
    return merged


def _remove_protected_spans(translation: str) -> str:
    return " ".join(blank_protected_spans(translation).split()) if find_protected_spans(translation) else translation
