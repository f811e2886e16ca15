"""Text in capitals, which models translate badly or not at all."""

from collections.abc import Callable

import regex

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.checks.base import Attempt, Check
from hf_lowres.text.casing import (
    capitalize_first_word,
    convert_to_capitals,
    convert_to_lower_case,
    find_capitals_runs,
    is_in_capitals,
)
from hf_lowres.text.languages import Direction
from hf_lowres.text.normalise import has_letters

_OPENING, _CLOSING = "<hf-capitals>", "</hf-capitals>"
_TAGGED_RUN = regex.compile(f"{_OPENING}(.*?){_CLOSING}")


class CapitalsCheck(Check):
    """Translates text in capitals in normal case, and converts the result. Its only repair is that first attempt.

    A phrase in capitals inside a sentence is marked with a pair of tags, which `InlineTagCheck` projects.

    Args:
        direction: Of the translation.
        count_subwords: Counts the subwords of a source word. One that has fewer in capitals is an acronym.
    """

    def __init__(self, direction: Direction, count_subwords: Callable[[str], int]) -> None:
        super().__init__()
        self._direction, self._count_subwords = direction, count_subwords

    def create_first_attempt(self, source: str) -> Attempt | None:
        source_language, target_language = self._direction

        def restore_capitals(translation: str) -> str:
            return convert_to_capitals(translation, source, target_language)

        if is_in_capitals(source):
            text = capitalize_first_word(convert_to_lower_case(source, source_language, self._is_acronym))
            return Attempt([text], lambda translations: restore_capitals(translations[0]), event="capitals")
        runs = find_capitals_runs(source)
        if not runs:
            return None
        text = source
        for start, end in reversed(runs):
            run = convert_to_lower_case(source[start:end], source_language, self._is_acronym)
            if not has_letters(source[:start]):
                run = capitalize_first_word(run)
            text = text[:start] + _OPENING + run + _CLOSING + text[end:]

        def assemble(translations: list[str]) -> str:
            return _TAGGED_RUN.sub(lambda run: convert_to_capitals(run[1], "", target_language), translations[0])

        return Attempt([text], assemble, event="capitals")

    def _is_acronym(self, word: str) -> bool:
        return self._count_subwords(word) < self._count_subwords(word.lower())

    def count_errors(self, source: str, candidate: Candidate) -> float:
        return 0
