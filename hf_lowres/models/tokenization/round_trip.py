"""Finding the text that a tokenizer drops or rewrites, by encoding and decoding it."""

import unicodedata

import regex

from hf_lowres.models.vocabulary import UNKNOWN_CHARACTER, Vocabulary

# Unicode decompositions that change a character's meaning: 10⁵ is not 105. The others, such as a ligature or a
# full-width comma, change only its shape.
_MEANINGFUL_DECOMPOSITIONS = ("<super>", "<sub>", "<fraction>", "<circle>", "<square>", "<font>")
_SHAPE_VARIANT = regex.compile(r"[\p{P}\p{Nd}\p{Z}\uff00-\uffef\ufb00-\ufdff\ufe70-\ufeff\u0e00-\u0eff]")


class RoundTrip:
    """Caches what `vocabulary` makes of each character of source text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._intact: set[str] = set()
        self._decoded: dict[str, str] = {}

    def find_lossy_characters(self, text: str) -> set[str]:
        """Return the characters of `text` that become unknown, vanish or change their meaning."""
        if self._intact.issuperset(text):
            return set()
        characters = set(text) - self._intact
        untested = list(characters - self._decoded.keys())
        decoded = self._vocabulary.decode_with_unknown(self._vocabulary.encode(untested))
        for character, result in zip(untested, decoded, strict=True):
            if _is_intact(character, result):
                self._intact.add(character)
            else:
                self._decoded[character] = result
        return characters - self._intact

    def is_readable(self, text: str) -> bool:
        """Test whether `text` survives tokenization."""
        return not self.find_lossy_characters(text)

    def get_readable_form(self, character: str) -> str:
        """Return the nearest spelling of `character` that the tokenizer keeps, which may be empty.

        That is the tokenizer's own normalization, the other letter case, or a transliteration into ASCII.
        """
        if self.is_readable(character):
            return character
        decoded = self._decoded[character]
        if decoded and UNKNOWN_CHARACTER not in decoded and self.is_readable(decoded):
            return decoded
        if self.has_readable_case(character):
            return character.swapcase()
        # The ASCII form of a pictograph is its English name, which the model would translate.
        if unicodedata.category(character) in ("So", "Sk") or unicodedata.category(character)[0] in "MC":
            return ""
        from anyascii import anyascii

        return "".join(filter(self.is_readable, anyascii(character)))

    def has_readable_case(self, character: str) -> bool:
        """Test whether `character` is a letter that the tokenizer has in the other case."""
        swapped = character.swapcase()
        return len(swapped) == 1 and swapped.swapcase() == character != swapped and self.is_readable(swapped)


def _is_intact(character: str, decoded: str) -> bool:
    if character.isspace():
        return True
    if UNKNOWN_CHARACTER in decoded:
        return False
    if decoded == character:
        return True
    if unicodedata.decomposition(character).startswith(_MEANINGFUL_DECOMPOSITIONS):
        return False
    return bool(_SHAPE_VARIANT.match(character)) and decoded == unicodedata.normalize("NFKC", character).strip()
