"""Output that changes, drops or invents a number."""

from collections.abc import Iterator

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.checks.base import RETRY_N_BEST, Attempt, Check
from hf_lowres.decoding.checks.clauses import create_clause_attempt
from hf_lowres.decoding.checks.masking import MaskedSentence, Span
from hf_lowres.text.languages import Direction
from hf_lowres.text.number_words import has_number_words
from hf_lowres.text.numbers import (
    NumberErrors,
    compare_numbers,
    find_number_spans,
    localize_copied_numbers,
    localize_number,
)

# Up to this value, a number that is missing from the output may have been spelled out.
_MAX_SPELLED_VALUE = 100


class NumberCheck(Check):
    """Corrects the notation, or tries the other candidates, masks, the clauses, and last the fragments."""

    flag = "number"

    def __init__(self, direction: Direction) -> None:
        super().__init__()
        self._direction = direction

    def count_errors(self, source: str, candidate: Candidate) -> float:
        return len(compare_numbers(source, candidate.text, self._direction))

    def generate_repairs(self, source: str, candidate: Candidate) -> Iterator[Attempt]:
        errors = compare_numbers(source, candidate.text, self._direction)
        # Output that repeats itself despite its own repairs does not improve by getting the numbers right.
        if "repetition" in candidate.flags or self._may_be_spelled_out(errors):
            return
        localized = localize_copied_numbers(candidate.text, errors, self._direction)
        yield Attempt([], result=candidate._replace(text=localized), event="numbers_localized")
        min_length = 0.9 * len(candidate.text)

        def reject_shorter(translations: list[str]) -> str | None:
            """Dropping the words around a wrong number is no repair."""
            return translations[0] if len(translations[0]) >= min(min_length, len(source)) else None

        yield Attempt([source], reject_shorter, {"n_best": RETRY_N_BEST}, "numbers_reranked")
        lost_offsets = {number.start for number in errors.missing} | {sign.start() for sign in errors.missing_signs}
        spans = [
            Span(start, end, localize_number(source[start:end], self._direction))
            for start, end in find_number_spans(source)
        ]
        lost_spans = [span for span in spans if any(span.start <= offset < span.end for offset in lost_offsets)]
        if lost_spans:
            yield MaskedSentence(source, lost_spans).create_masked_attempt("numbers_masked")
        if clause_attempt := create_clause_attempt(source, self._direction.tgt, "numbers_split"):
            yield clause_attempt
        elif lost_spans:
            yield MaskedSentence(source, lost_spans).create_piecewise_attempt("numbers_pieced", self.flag)
            yield MaskedSentence(source, spans).create_piecewise_attempt("numbers_pieced", self.flag)

    def _may_be_spelled_out(self, errors: NumberErrors) -> bool:
        """Without rules for the target's number words, such output may be right. It is flagged, but not changed."""
        if errors.invented or errors.missing_signs or has_number_words(self._direction.tgt):
            return False
        return all(number.integer is not None and number.integer <= _MAX_SPELLED_VALUE for number in errors.missing)
