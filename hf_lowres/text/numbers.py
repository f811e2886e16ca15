"""Comparing the numbers of a sentence and its translation by value, whatever their notation."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial

import regex

from hf_lowres.text.languages import Direction
from hf_lowres.text.number_words import (
    count_number_words,
    get_decimal_separator,
    get_scale,
    get_sign_words,
)
from hf_lowres.text.placeholders import blank_protected_spans

_DIGIT = regex.compile(r"\d")
_DIGITS = regex.compile(r"\d+")
_SPACES = " \xa0\u202f\u2009"
_CLOCK = r"(?<hour>\d{1,2})(?:(?:[:.](?<minute>\d\d))? ?(?<half>[apAP])\.? ?[mM]\b|(?::| ?h ?)(?<minute>\d\d))(?![:\d])"
_GROUPED = rf"\d{{1,3}}(?:[{_SPACES}'’]\d{{3}}(?!\d))+(?:[.,]\d+)?"
_NUMBER = regex.compile(
    rf"(?<minus>(?<![^\s(\[=<>≤≥:])[-−–](?=\d))?(?<digits>{_CLOCK}|{_GROUPED}|\d+(?:[.,٫٬]\d+)*|(?<!\S)\.\d+)"
)
_SIGN_NEAR_DIGIT = regex.compile(r"[<>≤≥±%‰\p{Sc}+=](?= ?[-−]?\d)|(?<=\d ?)[%‰\p{Sc}]")
_SIGNED_NUMBER = regex.compile(rf"(?:[<>≤≥±%‰\p{{Sc}}+=] ?){{0,2}}(?:{_NUMBER.pattern})(?: ?[%‰\p{{Sc}}](?! ?\d))?")
_DECIMAL_FORMATS = {
    ".": regex.compile(r"(\d*|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.(\d+))?"),
    ",": regex.compile(r"(\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,(\d+))?"),
}
_ARABIC_SEPARATORS = str.maketrans("٫٬", ".,", f"{_SPACES}'’")
_METRIC_UNIT = regex.compile(r"(?:[kcmnµμu]|mc)?[glm](?![\p{L}\p{N}])")
# Words such as "once" and "both" are rightly translated with digits. English has these further ones.
_ALWAYS_IMPLIED_VALUES = {1, 2}
_ENGLISH_IMPLIED_VALUES = {"noon": 12, "midday": 12, "dozen": 12, "thrice": 3, "triple": 3, "quarter": 4, "decade": 10}
_MAX_CHECKED_NUMBER_WORD = 12


@dataclass(frozen=True)
class Number:
    """A number in a text, with every value that it can stand for.

    Attributes:
        start, end: Its offsets, without the minus sign.
        values: Its absolute value in each plausible notation; empty for a date, a version or a malformed number.
        times: Its readings as `(hour, minute)`.
        is_time: Whether it is certainly a time of day.
        following_text: The next few characters, lowercased, which may be a word such as "million".
    """

    start: int
    end: int
    text: str
    is_negative: bool
    values: frozenset[Decimal]
    times: frozenset[tuple[int, int]] = frozenset()
    is_time: bool = False
    following_text: str = ""

    @property
    def integer(self) -> int | None:
        return next((int(value) for value in self.values if value == value.to_integral_value()), None)


@dataclass(frozen=True)
class NumberErrors:
    """The source's numbers and signs that the translation lacks, and the translation's numbers that it invents."""

    missing: list[Number]
    invented: list[Number]
    missing_signs: list[regex.Match]

    def __len__(self) -> int:
        return len(self.missing) + len(self.invented) + len(self.missing_signs)


def compare_numbers(source: str, translation: str, direction: Direction) -> NumberErrors:
    """Find the numbers whose value `translation` changes, drops or invents.

    Another locale's notation, other digits, a 24-hour clock, a number word and a month's name are not errors.
    """
    if not _DIGIT.search(source) and not _DIGIT.search(translation):
        return NumberErrors([], [], [])
    source, translation = blank_protected_spans(source), blank_protected_spans(translation)
    source_numbers = _find_numbers(source, get_decimal_separator(direction.src))
    target_numbers = _find_numbers(translation, get_decimal_separator(direction.tgt))
    is_match = partial(_is_same_quantity, direction=direction)
    missing, invented = _remove_matches(source_numbers, target_numbers, is_match)
    missing, invented = _remove_matches(_split_components(missing), _split_components(invented), is_match)

    invented = _remove_spelled_numbers(invented, translation, source, direction.reversed)
    if invented and not missing and not _loses_number_word(source, translation, target_numbers, direction):
        # "2 and 3 mg" may become "2 mg and 3 mg", and "twice" may become "2 times".
        implied_values = {value for word, value in _ENGLISH_IMPLIED_VALUES.items() if word in source.lower()}
        invented = [
            number
            for number in invented
            if number.integer not in implied_values | _ALWAYS_IMPLIED_VALUES
            and not any(_has_same_value(source_number, number) for source_number in source_numbers)
        ]
    missing = _remove_spelled_numbers(missing, source, translation, direction)
    return NumberErrors(missing, invented, _find_missing_signs(source, translation, direction.tgt))


def find_number_spans(text: str) -> list[tuple[int, int]]:
    """Return the offsets of each number outside protected spans, together with its signs."""
    return [match.span() for match in _SIGNED_NUMBER.finditer(blank_protected_spans(text, "\0"))]


def localize_number(text: str, direction: Direction) -> str:
    """Swap the separators of a number, with its signs, that the target language would read as another value."""
    source_separator, target_separator = map(get_decimal_separator, direction)
    if {source_separator, target_separator} != {".", ","}:
        return text
    digits = regex.sub(r"[^\d.,]", "", text)
    source_value, target_value = (_parse_decimal(digits, str(mark)) for mark in (source_separator, target_separator))
    # "4.2" is left alone, as it may be a section's number and cannot be misread.
    if source_value is None or (target_value is None and target_separator not in digits):
        return text
    return text.translate(str.maketrans(".,", ",."))


def localize_copied_numbers(translation: str, errors: NumberErrors, direction: Direction) -> str:
    """Localize each number that is wrong only because the source's notation was copied, as "1,125" into German."""
    missing_texts = {number.text for number in errors.missing}
    for number in errors.invented:
        if number.text in missing_texts and translation[number.start : number.end] == number.text:
            localized = localize_number(number.text, direction)
            translation = translation[: number.start] + localized + translation[number.end :]
    return translation


def _find_numbers(text: str, decimal_separator: str | None = None) -> list[Number]:
    numbers = []
    for match in _NUMBER.finditer(text):
        digits = _convert_digits(match["digits"])
        start, end = match.span("digits")
        if match["hour"]:
            hour, minute = int(match["hour"]), int(match["minute"] or 0)
            hours = _get_hour_readings(hour, (match["half"] or "").lower())
            times = frozenset((reading, minute) for reading in hours)
            numbers.append(Number(start, end, match["digits"], False, frozenset(), times, is_time=True))
            continue
        readings = {separator: _parse_decimal(digits, separator) for separator in ".,"}
        own_reading = readings.get(decimal_separator or "")
        values = {own_reading} if own_reading is not None else set(readings.values())
        time = regex.fullmatch(r"(\d{1,2})(?:[.,](\d\d))?", digits)
        numbers.append(
            Number(
                start,
                end,
                match["digits"],
                bool(match["minus"]) and not _DIGIT.search(text[max(0, start - 3) : start]),
                frozenset(value for value in values if value is not None),
                frozenset({(int(time[1]), int(time[2] or 0))} if time else ()),
                following_text=text[end : end + 24].lstrip().lower(),
            )
        )
    return numbers


def _get_hour_readings(hour: int, half: str) -> set[int]:
    """`half` is "a", "p" or empty. Many languages use "3" for 3 pm, but "12" is always noon."""
    if half == "a" and hour == 12:
        return {0, 24}
    return {hour, hour % 12 + 12} if half == "p" else {hour}


def _convert_digits(text: str) -> str:
    """Return `text` with ASCII digits and separators, and without the spaces that group digits."""
    text = text.translate(_ARABIC_SEPARATORS)
    return text if text.isascii() else _DIGIT.sub(lambda digit: str(unicodedata.digit(digit[0], 0)), text)


def _parse_decimal(digits: str, separator: str) -> Decimal | None:
    match = _DECIMAL_FORMATS[separator].fullmatch(digits) if separator in _DECIMAL_FORMATS else None
    if not match:
        return None
    return Decimal(f"0{''.join(_DIGITS.findall(match[1]))}.{match[2] or 0}")


def _has_same_value(source: Number, target: Number) -> bool:
    if source.is_time or target.is_time:
        return bool(source.times & target.times)
    if source.is_negative != target.is_negative:
        return False
    if not source.values or _is_code(source.text):
        return _DIGITS.findall(_convert_digits(source.text)) == _DIGITS.findall(_convert_digits(target.text))
    return bool(source.values & target.values)


def _is_code(text: str) -> bool:
    """Test for "007" and for "1.10", which may be a version: their zeros count."""
    return bool(regex.fullmatch(r"0\d\d+|\d+\.[1-9]0", text))


def _is_same_quantity(source: Number, target: Number, direction: Direction) -> bool:
    """Compare two numbers together with their scale words and metric units."""
    if not source.following_text[:1].isalpha() and not target.following_text[:1].isalpha():
        return _has_same_value(source, target)
    units = [_METRIC_UNIT.match(number.following_text) for number in (source, target)]
    if all(units) and len({regex.sub("^(?:mc|[µμ])", "u", unit[0]) for unit in units}) > 1:
        return False
    source_scale = get_scale(source.following_text, direction.src)
    target_scale = get_scale(target.following_text, direction.tgt)
    # An abbreviation such as "Mio." is not recognized, so one scale word alone proves no error.
    if 1 in (source_scale, target_scale) and _has_same_value(source, target):
        return True
    if source_scale == target_scale:
        return _has_same_value(source, target)
    scaled_values = {value * source_scale for value in source.values}
    is_same_value = any(value * target_scale in scaled_values for value in target.values)
    return is_same_value and source.is_negative == target.is_negative


def _remove_matches(
    source_numbers: list[Number], target_numbers: list[Number], is_match: Callable[[Number, Number], bool]
) -> tuple[list[Number], list[Number]]:
    missing, remaining = [], list(target_numbers)
    for number in source_numbers:
        index = next((index for index, other in enumerate(remaining) if is_match(number, other)), None)
        if index is None:
            missing.append(number)
        else:
            del remaining[index]
    return missing, remaining


def _split_components(numbers: list[Number]) -> list[Number]:
    """Split dates, versions, ratios and space-separated groups into integers. Their offsets stay the whole's."""
    components = []
    for number in numbers:
        is_single_value = number.values and not any(space in number.text for space in _SPACES)
        if is_single_value or number.text.lower().endswith("m"):
            components.append(number)
            continue
        parts = number.text.split() if number.values else _DIGITS.findall(number.text)
        for part in _find_numbers(" ; ".join(parts)):
            components.append(replace(part, start=number.start, end=number.end, is_negative=number.is_negative))
    return components


def _remove_spelled_numbers(numbers: list[Number], text: str, other_text: str, direction: Direction) -> list[Number]:
    """Return the `numbers` of `text` that `other_text` does not spell out. `direction` leads from one to the other."""
    unspelled, used_counts = [], Counter[int]()
    for number in numbers:
        value = number.integer
        if value is None or number.is_negative:
            unspelled.append(number)
            continue
        used_counts[value] += 1
        # A number word that translates a number word stands for no digits. The words for 1 are also articles.
        own_count = count_number_words(text, value, direction.src) if value != 1 else 0
        if count_number_words(other_text, value, direction.tgt) < own_count + used_counts[value]:
            unspelled.append(number)
    return unspelled


def _loses_number_word(source: str, translation: str, target_numbers: list[Number], direction: Direction) -> bool:
    """Test whether `source` spells out a small number that `translation` has in neither digits nor words."""
    target_values = {number.integer for number in target_numbers}
    return any(
        value not in target_values
        and count_number_words(source, value, direction.src)
        and not count_number_words(translation, value, direction.tgt)
        for value in range(2, _MAX_CHECKED_NUMBER_WORD + 1)
    )


def _find_missing_signs(source: str, translation: str, language: str) -> list[regex.Match]:
    letters = "".join(filter(str.isalpha, translation.lower()))
    available = Counter(unicodedata.normalize("NFKC", translation).replace("٪", "%"))
    missing = []
    for sign in _SIGN_NEAR_DIGIT.finditer(source):
        character = unicodedata.normalize("NFKC", sign[0])
        # "5% to 10%" may become "5 to 10%", so one unit sign serves for all.
        is_unit = character in "%‰" or unicodedata.category(sign[0]) == "Sc"
        if available[character] > 0:
            available[character] -= not is_unit
        elif not (is_unit and any(word and word in letters for word in get_sign_words(character, language))):
            missing.append(sign)
    return missing
