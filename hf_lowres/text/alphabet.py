"""Corpus-specific alphabets, and deterministic sampling.

Some orthographies use symbols as letters: Wixarika writes a vowel as `+`, and many write a glottal stop as `'`.
"""

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import regex

from hf_lowres.text.normalise import normalize_nfc

T = TypeVar("T")
# Character class ranges of the scripts without spaces: Thai to Myanmar, Khmer, and the Chinese and Japanese blocks.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uff00-\uffef"
_SYMBOL_CLASS = r"[^\p{L}\p{M}\p{N}\s]"
_SYMBOL = regex.compile(_SYMBOL_CLASS)
_WORD_INTERNAL_SYMBOL = regex.compile(rf"(?<=[\p{{L}}\p{{M}}]){_SYMBOL_CLASS}(?=\p{{Ll}})")
_MAX_FORMATTED_CHARACTERS = 30


def sample_by_stride(items: Sequence[T], max_count: int) -> Sequence[T]:
    """Return every n-th item, with the smallest stride n that gives at most `max_count` items."""
    return items[:: max(1, -(-len(items) // max_count))]


def sample_evenly(items: Sequence[T], count: int) -> list[T]:
    """Return exactly `count` evenly spaced items, or all items if there are fewer."""
    return [items[index * len(items) // count] for index in range(count)] if count < len(items) else list(items)


def find_extra_letters(texts: Sequence[str]) -> str:
    """Return the symbols that function as letters: at least 5, and 30%, of their occurrences are word-internal."""
    text = "\n".join(sample_by_stride(texts, 5000))
    total_counts = Counter(_SYMBOL.findall(text))
    internal_counts = Counter(_WORD_INTERNAL_SYMBOL.findall(text))
    letters = (symbol for symbol, count in internal_counts.items() if count >= max(5, 0.3 * total_counts[symbol]))
    return "".join(sorted(letters))


def build_letter_class(texts: Sequence[str]) -> str:
    """Return a `regex` character class, without brackets, of the Unicode letters and `find_extra_letters(texts)`."""
    return r"\p{L}\p{M}\u200c\u200d" + "".join(f"\\U{ord(symbol):08x}" for symbol in find_extra_letters(texts))


def collect_characters(texts: Sequence[str]) -> set[str]:
    """Return the characters of `texts` in NFC, without whitespace, which every tokenizer normalizes to a space."""
    characters: set[str] = set()
    for start in range(0, len(texts), 1000):
        characters.update(normalize_nfc("\n".join(texts[start : start + 1000])))
    return {character for character in characters if not character.isspace()}


def format_characters(characters: Sequence[str]) -> str:
    """Format the first 30 characters for a message, with control characters and combining marks as code points."""
    text = " ".join(
        character if regex.match(r"[^\p{C}\p{M}]", character) else f"U+{ord(character):04X}"
        for character in characters[:_MAX_FORMATTED_CHARACTERS]
    )
    omitted_count = len(characters) - _MAX_FORMATTED_CHARACTERS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
