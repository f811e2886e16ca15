"""A language's data in the Unicode CLDR."""

from collections import Counter
from contextlib import suppress
from functools import cache
from typing import Any

from hf_lowres.text.languages import get_base_language


@cache
def load_locale(language: str) -> Any:
    """Return the `babel.Locale` of `language`, or `None` if the CLDR lacks it."""
    from babel import Locale, UnknownLocaleError

    for code in (language, get_base_language(language)):
        with suppress(UnknownLocaleError, ValueError):
            return Locale.parse(code, sep="-")
    return None


@cache
def count_letters(language: str) -> Counter[str]:
    """Count the lowercased letters in the names that `language` has for countries and currencies."""
    locale = load_locale(language)
    return Counter("".join([*locale.territories.values(), *locale.currencies.values()]).lower() if locale else "")
