"""Converting text in capitals to normal case and back, without touching placeholders, codes or units."""

from collections.abc import Callable

import regex

from hf_lowres.text.languages import get_base_language
from hf_lowres.text.placeholders import blank_protected_spans

_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_CAPITALS_WORD = r"\p{Lu}[\p{Lu}\p{M}]*(?:['’]\p{Lu}+)?(?![\p{L}\p{N}])"
_CAPITALS_RUN = regex.compile(rf"(?<![\p{{L}}\p{{N}}]){_CAPITALS_WORD}(?:[ -]{_CAPITALS_WORD})+")
_TWO_CAPITALS = regex.compile(r"\p{Lu}{2}")
# Shorter words in capitals are usually acronyms.
_MIN_WORD_LENGTH = 5
_ONE_LETTER_WORDS = "AÀEOYSTВИКОСУЯ"
_DOTTED_I_LANGUAGES = ("tr", "az")


def is_in_capitals(text: str) -> bool:
    """Test whether `text` is ordinary words in capitals. Units, such as "mg", may be in lower case."""
    if not _TWO_CAPITALS.search(text):
        return False
    words = [word for word in _WORD.findall(blank_protected_spans(text)) if word.isalpha()]
    lengths = [len(word) for word in words if word.isupper()]
    other_lengths = [len(word) for word in words if not word.isupper()]
    if not lengths or any(length > 3 for length in other_lengths) or 4 * sum(other_lengths) > sum(lengths):
        return False
    return max(lengths) >= _MIN_WORD_LENGTH or (len(lengths) >= 2 and sum(lengths) >= 7)


def find_capitals_runs(text: str) -> list[tuple[int, int]]:
    """Return the offsets of each phrase in capitals, as opposed to a list of acronyms, in mixed-case `text`."""
    if not _TWO_CAPITALS.search(text):
        return []
    runs = []
    for run in _CAPITALS_RUN.finditer(blank_protected_spans(text, "\0")):
        lengths = [len(word) for word in _WORD.findall(run[0])]
        if len(lengths) >= 3 and max(lengths) >= _MIN_WORD_LENGTH:
            runs.append(run.span())
    return runs


def convert_to_lower_case(text: str, language: str, is_acronym: Callable[[str], bool]) -> str:
    """Lowercase the words in capitals. Acronyms, words with digits, and single letters that are no words, stay."""

    def convert_word(word: str) -> str:
        if not word.isupper() or any(map(str.isdigit, word)) or (word == "I" and get_base_language(language) == "en"):
            return word
        if is_acronym(word) or (len(word) == 1 and word not in _ONE_LETTER_WORDS):
            return word
        if get_base_language(language) in _DOTTED_I_LANGUAGES:
            word = word.replace("I", "ı").replace("İ", "i")
        return word.lower()

    return _convert_words(text, convert_word)


def convert_to_capitals(text: str, source: str, language: str) -> str:
    """Uppercase `text`, except for the words that `source` does not write in capitals either."""
    kept_words = {word for word in _WORD.findall(blank_protected_spans(source)) if not word.isupper()}

    def convert_word(word: str) -> str:
        if word in kept_words:
            return word
        if get_base_language(language) in _DOTTED_I_LANGUAGES:
            word = word.replace("i", "İ")
        return word.upper()

    return _convert_words(text, convert_word)


def capitalize_first_word(text: str) -> str:
    """Uppercase the first letter, unless a digit or a mixed-case word comes first."""
    word = _WORD.search(blank_protected_spans(text))
    if not word or not word[0].islower():
        return text
    return text[: word.start()] + text[word.start()].title() + text[word.start() + 1 :]


def _convert_words(text: str, convert_word: Callable[[str], str]) -> str:
    parts, position = [], 0
    for word in _WORD.finditer(blank_protected_spans(text)):
        parts += [text[position : word.start()], convert_word(word[0])]
        position = word.end()
    return "".join(parts) + text[position:]
