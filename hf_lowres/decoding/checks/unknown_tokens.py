"""Output in which the model has generated the unknown token."""

import math
from collections.abc import Iterator
from functools import cached_property

import regex

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.checks.base import RETRY_N_BEST, Attempt, Check
from hf_lowres.decoding.search import Search
from hf_lowres.models.vocabulary import UNKNOWN_CHARACTER
from hf_lowres.text.locales import count_letters

_DAMAGED_WORD = regex.compile(rf"(?<![\p{{L}}{UNKNOWN_CHARACTER}])(\p{{L}}*){UNKNOWN_CHARACTER}(\p{{L}}*)")
_WORD = regex.compile(r"\p{L}+")
# In nats. A restored letter that is less far ahead of the next one is flagged.
_MIN_MARGIN = 1.0
# The cost, in nats, of each further subword that a spelling needs.
_SUBWORD_COST = 2.0


class UnknownTokenCheck(Check):
    """Restores a letter that the vocabulary has only in the other case, or else searches without the unknown token.

    t5-small has "ö" but not "Ö", and generates "<unk>ffnen". The letter is chosen by the model's probability of the
    lowercase word, its number of subwords, and the letter's frequency in the language.
    What stays unknown is written as U+FFFD.
    """

    flag = "unknown_character"

    def __init__(self, search: Search) -> None:
        super().__init__()
        self._search, self._vocabulary = search, search.tokenizer.spec.vocabulary
        self._spellings: dict[str, str] = {}

    def count_errors(self, source: str, candidate: Candidate) -> float:
        return candidate.text.count(UNKNOWN_CHARACTER) if self.flag in candidate.flags else 0

    def generate_repairs(self, source: str, candidate: Candidate) -> Iterator[Attempt]:
        certainties = []

        def restore_word(word: regex.Match) -> str:
            spelling, is_certain = self._find_spelling(source, word)
            certainties.append(is_certain)
            return spelling

        restored = _DAMAGED_WORD.sub(restore_word, candidate.text)
        is_repaired = UNKNOWN_CHARACTER not in restored and all(certainties)
        flags = candidate.flags - {self.flag} if is_repaired else candidate.flags
        yield Attempt([], result=candidate._replace(text=restored, flags=flags), event="unknown_restored")

        # Without the unknown token, a model often generates the rest of the word all the same.
        remainders = {(word[1] + word[2]).lower() for word in _DAMAGED_WORD.finditer(candidate.text)}
        remainders -= {word.lower() for word in _WORD.findall(_DAMAGED_WORD.sub(" ", candidate.text))}
        endings = tuple(word[2].lower() for word in _DAMAGED_WORD.finditer(candidate.text) if len(word[2]) > 2)

        def reject_damaged_words(translations: list[str]) -> str | None:
            new_words = set(_WORD.findall(translations[0].lower())) - set(_WORD.findall(source.lower()))
            new_words -= set(_WORD.findall(_DAMAGED_WORD.sub(" ", candidate.text).lower()))
            return None if any(word in remainders or word.endswith(endings) for word in new_words) else translations[0]

        options = {"suppress_unknown": True, "n_best": RETRY_N_BEST}
        # A word that the model cannot spell may be replaced with a wrong one.
        yield Attempt([source], reject_damaged_words, options, "unknown_suppressed", self.flag if endings else None)

    @cached_property
    def _missing_capitals(self) -> list[str]:
        """The capitals that the vocabulary lacks although it has their lowercase letters."""
        letters = sorted(subword for subword in self._vocabulary.ids if len(subword) == 1 and subword.islower())
        letter_counts = count_letters(self._search.direction.tgt)
        letters = [letter for letter in letters if letter_counts[letter] or not letter_counts]
        capitals = [letter.upper() for letter in letters if letter.upper().lower() == letter]
        encoded = self._vocabulary.encode(capitals, target=True)
        return [capital for capital, ids in zip(capitals, encoded, strict=True) if self._vocabulary.unk_id in ids]

    def _find_spelling(self, source: str, word: regex.Match) -> tuple[str, bool]:
        """Return the likeliest spelling of a `_DAMAGED_WORD`, and whether it is clearly ahead of the next."""
        before, after = word[1], word[2]
        may_be_capital = (before + after).isupper() if before else bool(after)
        if not may_be_capital or not self._missing_capitals:
            return word[0], False
        if word[0] not in self._spellings:
            spellings = [(before + capital + after).lower() for capital in self._missing_capitals]
            context = word.string[: word.start()].replace(UNKNOWN_CHARACTER, "")
            scores = self._search.compute_log_probabilities([(source, context + spelling) for spelling in spellings])
            letter_counts = count_letters(self._search.direction.tgt)
            ranking = sorted(
                (score + math.log(1 + letter_counts[capital.lower()]) - _SUBWORD_COST * len(ids), capital)
                for score, capital, ids in zip(
                    scores, self._missing_capitals, self._vocabulary.encode(spellings, target=True), strict=True
                )
            )
            margin = ranking[-1][0] - ranking[-2][0] if len(ranking) > 1 else math.inf
            if not margin >= _MIN_MARGIN:
                return before + ranking[-1][1] + after, False
            self._spellings[word[0]] = before + ranking[-1][1] + after
        return self._spellings[word[0]], True
