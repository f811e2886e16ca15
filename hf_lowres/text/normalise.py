"""Unicode normalization, and the key by which sentences are compared."""

import unicodedata

import regex

_NON_CONTENT = regex.compile(r"[\p{P}\p{Z}\p{Cc}\p{Cf}]+")
_LETTER = regex.compile(r"\p{L}")


class _ContentTable(dict[int, int | None]):
    """A lazy `str.translate` table that deletes `_NON_CONTENT`, several times faster than a regex substitution."""

    def __missing__(self, code_point: int) -> int | None:
        return self.setdefault(code_point, None if _NON_CONTENT.match(chr(code_point)) else code_point)


_CONTENT_TABLE = _ContentTable()


def normalize_nfc(text: str) -> str:
    """Apply NFC, which, unlike NFKC, preserves the meaning of text in every script."""
    return unicodedata.normalize("NFC", text)


def identity(text: str) -> str:
    """Return the comparison key of a sentence: NFKC and casefolded, without whitespace and punctuation.

    Held-out splits hash this key, so a change would move users' pairs between the training and test sets.
    """
    folded_text = unicodedata.normalize("NFKC", text).casefold()
    return folded_text.translate(_CONTENT_TABLE) or folded_text.strip()


def has_letters(text: str) -> bool:
    return _LETTER.search(text) is not None
