"""Output that leaves out part of its source."""

from collections.abc import Iterator

import regex

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.checks.base import RETRY_N_BEST, Attempt, Check
from hf_lowres.decoding.checks.clauses import create_clause_attempt
from hf_lowres.text.languages import Direction
from hf_lowres.text.lengths import estimate_length_ratio
from hf_lowres.text.normalise import has_letters

# Lengths relative to the expected length: below the first a sentence is translated again, below the second flagged.
_SUSPECT_RATIO, _DOUBTFUL_RATIO = 0.8, 0.6
# A shortfall under this many characters of English, about three words, is within the variation of short sentences.
# Half as many count if a comma is missing too.
_MIN_SHORTFALL = 18
# A repair must be this much longer. If it is not, it has confirmed that the first translation is complete.
_MIN_GAIN = 1.15
_PAUSE = regex.compile(r"[,;:.] |[，、；：،؛]")
_CLAUSE_END = regex.compile(r"[;；؛](?=\W*\w)")


class OmissionCheck(Check):
    """Translates a sentence again, clause by clause, if its translation is short or has lost a semicolon."""

    flag = "omission"

    def __init__(self, direction: Direction) -> None:
        super().__init__()
        self._length_ratio = estimate_length_ratio(direction)
        self._min_shortfall = _MIN_SHORTFALL * estimate_length_ratio(Direction("en", direction.tgt))
        self._target_language = direction.tgt

    def count_errors(self, source: str, candidate: Candidate) -> float:
        if not has_letters(candidate.text) and has_letters(source):
            return 2
        expected_length = len(source) * self._length_ratio
        shortfall = expected_length - len(candidate.text)
        loses_pause = len(_PAUSE.findall(candidate.text)) < len(_PAUSE.findall(source))
        if loses_pause and len(_CLAUSE_END.findall(candidate.text)) < len(_CLAUSE_END.findall(source)):
            return max(shortfall, 1) / expected_length
        if shortfall < self._min_shortfall / (2 if loses_pause else 1):
            return 0
        return shortfall / expected_length if len(candidate.text) < _SUSPECT_RATIO * expected_length else 0

    def generate_repairs(self, source: str, candidate: Candidate) -> Iterator[Attempt]:
        min_length = len(candidate.text) + min((_MIN_GAIN - 1) * len(candidate.text), 2 * self._min_shortfall)

        def reject_short(translations: list[str]) -> str | None:
            return translations[0] if len(translations[0]) >= min_length else None

        clause_attempt = create_clause_attempt(source, self._target_language, "omissions_split", min_length)
        yield clause_attempt or Attempt([source], reject_short, {"n_best": RETRY_N_BEST}, "omissions_reranked")

    def is_doubtful(self, source: str, candidate: Candidate) -> bool:
        return self.count_errors(source, candidate) > 1 - _DOUBTFUL_RATIO
