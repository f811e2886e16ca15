"""Output that repeats itself where its source does not."""

from collections.abc import Iterator

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.checks.base import Attempt, Check
from hf_lowres.decoding.checks.clauses import create_clause_attempt


class RepetitionCheck(Check):
    """Searches again with repeated trigrams banned, then clause by clause. The search itself finds repetitions."""

    flag = "repetition"

    def __init__(self, target_language: str) -> None:
        super().__init__()
        self._target_language = target_language

    def count_errors(self, source: str, candidate: Candidate) -> float:
        if self.flag not in candidate.flags:
            return 0
        # Of two outputs that never end, the one with fewer repeated words is better.
        words = candidate.text.split()
        return 2 - len(set(words)) / max(1, len(words)) + (not candidate.is_finished)

    def generate_repairs(self, source: str, candidate: Candidate) -> Iterator[Attempt]:
        yield Attempt([source], options={"ban_repeats": True}, event="looped")
        if clause_attempt := create_clause_attempt(source, self._target_language, "repetitions_split"):
            yield clause_attempt
