"""Reversible rewrites of a message, which hide from the model what it cannot translate."""

import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

INLINE_CODE = re.compile(r"<g([0-9]+)>|</g([0-9]+)>|<x([0-9]+)/>")


class Rewrite(NamedTuple):
    """The `text` to translate. `restore` undoes the rewrite on its translation, or returns `None` if it cannot."""

    text: str
    restore: Callable[[str], str | None]

    def then(self, rewrite_text: Callable[[str], "Rewrite"]) -> "Rewrite":
        """Return this rewrite followed by `rewrite_text`."""
        inner = rewrite_text(self.text)

        def restore(translation: str) -> str | None:
            restored = inner.restore(translation)
            return None if restored is None else self.restore(restored)

        return Rewrite(inner.text, restore)


def keep_text(text: str) -> Rewrite:
    """Return the rewrite that leaves `text` and its translation unchanged."""
    return Rewrite(text, lambda translation: translation)


def generate_code_numbers(text: str) -> Iterator[str]:
    """Yield the numbers that no inline code in `text` has."""
    used = {match[1] or match[2] or match[3] for match in INLINE_CODE.finditer(text)}
    return (number for number in map(str, count(1)) if number not in used)


def strip_whitespace(text: str) -> Rewrite:
    """Remove the whitespace around `text`. gettext requires the same leading and trailing newlines in a translation."""
    stripped = text.strip()
    start = text.find(stripped)
    leading = text[:start]
    trailing = text[start + len(stripped) :]
    return Rewrite(stripped, lambda translation: leading + translation.strip() + trailing)


def require_matches(text: str, pattern: re.Pattern[str]) -> Rewrite:
    """Reject a translation that has other matches of `pattern` than `text` has. Their order may differ."""

    def list_matches(string: str) -> list[str]:
        return sorted(match[0] for match in pattern.finditer(string))

    return Rewrite(text, lambda translation: translation if list_matches(translation) == list_matches(text) else None)


def substitute_count(text: str, placeholder: str, samples: tuple[int, ...]) -> Rewrite:
    """Replace the placeholder of a count with a number, so that the model inflects the sentence for that number.

    Args:
        text (`str`): One plural form of a message.
        placeholder (`str`): Of the count, such as `%d`.
        samples (`tuple[int, ...]`): Numbers that select the target's plural form, best first.
    """
    if text.count(placeholder) != 1:
        return keep_text(text)
    numbers_in_text = set(re.findall(r"\d+", text))
    sample = next((str(number) for number in samples if str(number) not in numbers_in_text), None)
    if sample is None:
        return keep_text(text)
    pattern = re.compile(rf"(?<!\d)(?<!\d[.,]){sample}(?![.,]?\d)")
    substituted = text.replace(placeholder, sample)
    if len(pattern.findall(substituted)) != 1:
        return keep_text(text)

    def restore(translation: str) -> str | None:
        parts = pattern.split(translation)
        return placeholder.join(parts) if len(parts) == 2 else None

    return Rewrite(substituted, restore)
