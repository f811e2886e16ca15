"""How a language writes numbers, months, percentages and currencies in words, from the Unicode CLDR."""

from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import regex

from hf_lowres.text.languages import get_base_language, uses_spaces
from hf_lowres.text.locales import load_locale

_WORD = regex.compile(r"[\p{L}\p{M}]+")
# Only smaller integers are spelled out in running text.
_MAX_SPELLED_VALUE = 10**13
# A number word of at least this length may begin a compound, as in "zweimal" and "fivefold".
_MIN_PREFIX_LENGTH = 4
# Enough to tell "Millionen" from "Milliarden", and short enough to leave out the plural ending.
_SCALE_STEM_LENGTH = 6


@cache
def _load_speller(language: str) -> Any:
    from unicode_rbnf import RbnfEngine

    code = get_base_language(language)
    return RbnfEngine.for_language(code) if code in RbnfEngine.get_supported_languages() else None


def has_number_words(language: str) -> bool:
    """Test whether the CLDR has rules for spelling out numbers in `language`."""
    return _load_speller(language) is not None


@cache
def get_decimal_separator(language: str) -> str | None:
    """Return `.` or `,`, or `None` for a language that the CLDR lacks."""
    locale = load_locale(language)
    return locale and locale.number_symbols["latn"]["decimal"]


@lru_cache(maxsize=4096)
def spell_number(value: int, language: str) -> frozenset[str]:
    """Return every cardinal and ordinal form of `value`, with its words lowercased and joined by single spaces."""
    from unicode_rbnf import FormatPurpose
    from unicode_rbnf.engine import RbnfError

    speller, forms = _load_speller(language), set[str]()
    if speller is None or value > _MAX_SPELLED_VALUE:
        return frozenset()
    for purpose in (FormatPurpose.CARDINAL, FormatPurpose.ORDINAL):
        # Not every language has ordinal rules, or rules for every value.
        with suppress(ValueError, RbnfError):
            forms.update(speller.format_number(value, purpose).text_by_ruleset.values())
    return frozenset(filter(None, map(_join_words, forms)))


def _join_words(text: str) -> str:
    return " ".join(_WORD.findall(text.lower()))


def count_number_words(text: str, value: int, language: str) -> int:
    """Count how often `text` spells out `value`, also as the start of a compound, or names the month of that number."""
    words = f" {_join_words(text)} "
    # "sixty" does not spell out 6.
    for larger_value in (value + 10, value * 10, value * 100, value * 1000):
        for form in spell_number(larger_value, language) - spell_number(value, language):
            words = words.replace(f" {form}", " ") if " " not in form else words
    offsets: set[int] = set()
    for form in spell_number(value, language):
        if not uses_spaces(language):
            pattern = form
        elif len(form) >= _MIN_PREFIX_LENGTH:
            pattern = f" {form}"
        else:
            pattern = f" {form}(?= )"
        offsets.update(match.start() for match in regex.finditer(pattern, words))
    return len(offsets) + sum(get_month_number(word, language) == value for word in words.split())


def get_month_number(word: str, language: str) -> int | None:
    """Return 1 to 12 if `word` is a month's name or abbreviation."""
    return _load_months(language).get(word.lower())


@cache
def _load_months(language: str) -> dict[str, int]:
    locale = load_locale(language)
    if locale is None:
        return {}
    tables = (forms[width] for forms in locale.months.values() for width in ("wide", "abbreviated"))
    return {name.lower().rstrip("."): number for table in tables for number, name in table.items()}


def get_scale(following_text: str, language: str) -> int:
    """Return the product of the words such as "million" that `following_text` begins with, or 1."""
    stems = _load_scale_stems(language)
    if not uses_spaces(language):
        return max((scale for stem, scale in stems if following_text.startswith(stem)), default=1)
    product = 1
    for word in following_text.split()[:2]:
        word = word.rstrip(".,;:)")
        scales = [scale for stem, scale in stems if word[:_SCALE_STEM_LENGTH] == stem]
        if not scales:
            break
        product *= max(scales)
    return product


@cache
def _load_scale_stems(language: str) -> set[tuple[str, int]]:
    stems = set()
    for exponent in (3, 4, 5, 6, 7, 8, 9, 12):
        for form in spell_number(5 * 10**exponent, language):
            five = max((word for word in spell_number(5, language) if form.startswith(word)), key=len, default="")
            word = form.removeprefix(five).strip()
            # A power of ten without a word of its own leaves a remainder, as "ty thousand" does.
            if five and word and " " not in word:
                stems.add((word[:_SCALE_STEM_LENGTH], 10**exponent))
    return stems


@cache
def get_sign_words(sign: str, language: str) -> tuple[str, ...]:
    """Return the lowercased words and codes that may be written for a percent or currency `sign`."""
    from babel.units import get_unit_name

    locale, english = load_locale(language), load_locale("en")
    if sign == "%":
        return (_join_words((locale and get_unit_name("concentr-percent", locale=locale)) or "").replace(" ", ""),)
    codes = [code for code, symbol in english.currency_symbols.items() if symbol == sign]
    names = " ".join(locale.currencies.get(code, "") for code in codes) if locale else ""
    stems = [word[:5] for word in _join_words(names).split() if len(word) > 2]
    return (*map(str.lower, codes), *stems)
