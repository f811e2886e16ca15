"""Finding the spans of a sentence that a tokenizer would corrupt, and readable substitutes for them."""

import unicodedata
from typing import Literal, NamedTuple

import regex

from hf_lowres.models.tokenization.round_trip import RoundTrip
from hf_lowres.text.alphabet import UNSPACED
from hf_lowres.text.languages import get_script
from hf_lowres.text.placeholders import blank_protected_spans
from hf_lowres.text.sentences import PROTECTED

_WORD_CHARACTER = rf"[[\p{{L}}\p{{M}}\p{{N}}\u200c\u200d]--[{UNSPACED}]]"
# A pictograph with its modifiers, a word, or any other character with its marks.
_UNIT = regex.compile(
    rf"(?V1)(?<symbol>[\d#*]\ufe0f?\u20e3|[\p{{So}}\p{{Extended_Pictographic}}][\p{{So}}\p{{Sk}}\p{{M}}\p{{Cf}}]*)"
    rf"|(?<word>{_WORD_CHARACTER}+)|[^\s{PROTECTED}]\p{{M}}*"
)
_FOLLOWING_DIGITS = regex.compile(r" ?\d+(?![\p{L}\p{N}])")
_REPLACEABLE_PUNCTUATION = regex.compile(r"[[\p{Quotation_Mark}\p{Pd}\p{Terminal_Punctuation}…\p{Cf}]]", regex.V1)
# A model may read these and still drop them.
_FRAGILE = regex.compile(r"(?V1)[[\p{Extended_Pictographic}\p{No}\p{Sm}]--\p{ASCII}]")
_LETTER = regex.compile(r"\p{L}")
_WORD = regex.compile(r"[\p{L}\p{M}]+")
# A sentence is unreadable if fewer than this fraction of its letters are in words that the tokenizer can read.
_MIN_READABLE_SHARE = 0.25
_SCRIPT_NAMES = {"Hans": "Han", "Hant": "Han", "Jpan": "Han", "Kore": "Hangul"}


class LossySpan(NamedTuple):
    """`text`, at `start:end`, is given to the model as `surrogate`, which is empty if it has no readable form.

    `role` is `verbatim` for a symbol or a name, which the translation must contain; `word` for a word of the source
    language, which the model translates from an approximate spelling; and `equivalent` where the substitute means the
    same, as a straight quote does for a curly one.
    """

    start: int
    end: int
    text: str
    surrogate: str
    role: Literal["verbatim", "word", "equivalent"]


class LossySpanFinder:
    """Finds the lossy spans of sentences in `language`, outside their protected spans."""

    def __init__(self, round_trip: RoundTrip, language: str) -> None:
        self._round_trip = round_trip
        code = get_script(language) or "Latn"
        try:
            self._native_letter = regex.compile(rf"\p{{Script={_SCRIPT_NAMES.get(code, code)}}}|\p{{M}}|\p{{Cf}}")
        except regex.error:  # ISO 15924 has codes for script variants that Unicode does not distinguish.
            self._native_letter = _LETTER

    def is_unreadable(self, sentence: str) -> bool:
        """Test whether the tokenizer lacks the alphabet of most of `sentence`."""
        lossy = self._round_trip.find_lossy_characters(sentence)
        unknown = {letter for letter in lossy if letter.isalpha() and not self._round_trip.has_readable_case(letter)}
        if not unknown:
            return False
        words = _WORD.findall(blank_protected_spans(sentence))
        readable_length = sum(len(word) for word in words if 2 * sum(map(unknown.__contains__, word)) < len(word))
        return readable_length < _MIN_READABLE_SHARE * sum(map(len, words))

    def find_spans(self, sentence: str) -> list[LossySpan]:
        """Return the lossy spans of `sentence`, in order."""
        lossy = self._round_trip.find_lossy_characters(sentence)
        if not sentence.isascii():
            lossy = lossy | set(_FRAGILE.findall(sentence))
        if not lossy:
            return []
        text, spans = blank_protected_spans(sentence, PROTECTED), list[LossySpan]()
        for unit in _UNIT.finditer(text):
            start, end = unit.span()
            if lossy.isdisjoint(unit[0]) or (spans and start < spans[-1].end):
                continue
            surrogate = "".join(map(self._round_trip.get_readable_form, unit[0]))
            role = self._classify(unit, lossy.intersection(unit[0]), surrogate)
            digits = _FOLLOWING_DIGITS.match(text, end)
            # A sign is found again by the number that it precedes.
            is_sign = role == "verbatim" and unicodedata.category(unit[0][0]) in ("Sm", "Sc", "Po")
            if is_sign and digits and lossy.isdisjoint(digits[0]):
                end, surrogate = digits.end(), (surrogate + digits[0]).strip()
            spans.append(LossySpan(start, end, sentence[start:end], surrogate, role))
        return spans

    def _classify(
        self, unit: regex.Match, lossy: set[str], surrogate: str
    ) -> Literal["verbatim", "word", "equivalent"]:
        if unit["symbol"]:
            return "verbatim"
        if not _LETTER.search(unit[0]):
            is_inside_word = unit.string[unit.start() - 1 : unit.end() + 1 : 2].isalpha() and unit[0] in "'’"
            is_invisible = unicodedata.category(unit[0][0]) == "Cf"
            has_equivalent = surrogate or is_inside_word or is_invisible
            return "equivalent" if has_equivalent and _REPLACEABLE_PUNCTUATION.fullmatch(unit[0]) else "verbatim"
        if all(self._round_trip.has_readable_case(c) or unicodedata.category(c) == "Cf" for c in lossy):
            return "equivalent"
        is_native = all(self._native_letter.match(character) for character in lossy) and not any(
            unicodedata.decomposition(character).startswith("<") for character in lossy
        )
        is_name = unit[0][0].isupper() or any(map(str.isdigit, unit[0]))
        return "word" if is_native and surrogate and not is_name and len(unit[0]) > 2 else "verbatim"
