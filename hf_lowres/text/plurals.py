"""Plural rules, from CLDR through Babel and from gettext expressions."""

import gettext
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

ENGLISH_PLURAL_FORMS = "nplurals=2; plural=(n != 1);"
# Ordered by their value as examples: a model copies 21 as digits, but may spell out 2.
SAMPLE_NUMBERS = (*range(21, 100), *range(2, 21), *range(100, 200), 1, 0, 1_000_000)

_CATEGORIES = ("zero", "one", "two", "few", "many", "other")


@cache
def _load_locale(locale: str) -> Any:
    from babel import Locale, UnknownLocaleError

    for identifier in (locale, locale.split("-")[0]):
        try:
            return Locale.parse(identifier, sep="-")
        except (UnknownLocaleError, ValueError):
            continue
    return None


@cache
def get_plural_categories(locale: str, is_ordinal: bool = False) -> dict[str, tuple[int, ...]] | None:
    """Return each CLDR plural category of a locale, with the `SAMPLE_NUMBERS` that select it.

    Args:
        locale (`str`): A BCP 47 tag.
        is_ordinal (`bool`, *optional*, defaults to `False`): Whether to use the rules for ordinal numbers.

    Returns:
        `dict[str, tuple[int, ...]]` or `None`: A category for fractions has no numbers. `None` if CLDR lacks `locale`.
    """
    locale_data = _load_locale(locale)
    if locale_data is None:
        return None
    rule = locale_data.ordinal_form if is_ordinal else locale_data.plural_form
    categories = [category for category in _CATEGORIES if category in rule.tags or category == "other"]
    return {category: tuple(n for n in SAMPLE_NUMBERS if rule(n) == category) for category in categories}


def get_plural_forms_header(locale: str) -> str:
    """Return the value of gettext's `Plural-Forms` header for a BCP 47 tag: the English one if CLDR lacks it."""
    from babel.messages.plurals import get_plural

    locale_data = _load_locale(locale)
    return ENGLISH_PLURAL_FORMS if locale_data is None else get_plural(locale_data).plural_forms


def parse_plural_forms(header: str) -> list[tuple[int, ...]] | None:
    """Return the `SAMPLE_NUMBERS` that select each form of a `Plural-Forms` header, or `None` if it is invalid."""
    form_count = re.search(r"nplurals\s*=\s*([1-9])\b", header)
    expression = re.search(r"\bplural\s*=([^;]+)", header)
    if not form_count or not expression:
        return None
    try:
        select_form = gettext.c2py(expression[1].strip())
        forms = [select_form(n) for n in SAMPLE_NUMBERS]
    except (ValueError, ZeroDivisionError):
        return None
    return [
        tuple(n for n, form in zip(SAMPLE_NUMBERS, forms, strict=True) if form == index)
        for index in range(int(form_count[1]))
    ]


def choose_source_category(
    numbers: Sequence[int], get_source_category: Callable[[int], str], singular_has_count: bool
) -> tuple[str, tuple[int, ...]]:
    """Choose the form of a source message from which one plural form of the target language is translated.

    Args:
        numbers (`Sequence[int]`): The `SAMPLE_NUMBERS` that select the target form.
        get_source_category (`Callable[[int], str]`): The category of the source form that a number selects.
        singular_has_count (`bool`):
            Whether the source form for 1 has the same placeholders as the plural. "One file" has not, so it cannot
            be the source of a form that also serves 21.

    Returns:
        `tuple[str, tuple[int, ...]]`: The source category, and the `numbers` that select it.
    """
    categories = [get_source_category(n) for n in numbers]
    if not categories:
        return "other", ()
    if singular_has_count and 1 in numbers and 2 * len(numbers) < len(SAMPLE_NUMBERS):
        chosen = get_source_category(1)
    else:
        frequencies = Counter(categories)
        chosen = max(frequencies, key=lambda category: (frequencies[category], category == "other"))
    return chosen, tuple(n for n, category in zip(numbers, categories, strict=True) if category == chosen)
