"""Splitting text into sentences and clauses, in time proportional to its length."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import regex

from hf_lowres.text.abbreviations import ends_with_abbreviation
from hf_lowres.text.languages import get_base_language, get_script, uses_spaces
from hf_lowres.text.normalise import has_letters
from hf_lowres.text.placeholders import blank_protected_spans

# A longer sentence is split, which bounds the cost of every per-sentence operation.
MAX_SENTENCE_LENGTH = 2000
# Replaces a character of a protected span: it is neither a letter, a space nor punctuation.
PROTECTED = "\ue000"

_TERMINAL = regex.compile(r"\p{Sentence_Terminal}")
_CLAUSE_BOUNDARY = regex.compile(r"\p{Terminal_Punctuation}(?:\s+|(?<![\x00-\x7f]))")
_STRONG_CLAUSE_BOUNDARY = regex.compile(r"[;:.!?]\s+|[；：。！？؛]\s*|\s[-–—]\s+(?=\p{L})")
_SPACE = regex.compile(r"\s+")
_CHARACTER = regex.compile(r"(?s).(?![\p{M}\u200d])")
_ENUMERATOR = regex.compile(r"\W{0,9}(?:[\d.]{1,20}|\w|[ivxIVX]{1,6})\W{0,9}")


def get_sentence_separator(code: str) -> str:
    """Return the text between two sentences. Thai, Lao, Khmer and Burmese have a space, though none between words."""
    return " " if uses_spaces(code) or get_script(code) in ("Thai", "Laoo", "Khmr", "Mymr") else ""


def find_sentence_ends(text: str, language: str) -> Iterator[int]:
    """Yield the offset at which each sentence of `text` ends; the last is `len(text)`.

    Args:
        text: One paragraph, in which each character of a protected span has been replaced with `PROTECTED`.
        language: Its language code.
    """
    start = 0
    while len(text) - start > MAX_SENTENCE_LENGTH:
        window = text[start : start + MAX_SENTENCE_LENGTH]
        # The window's last sentence may continue, so the next window begins with it.
        ends = _find_inner_sentence_ends(window, language) or [_find_middle_boundary(window)]
        yield from (start + end for end in ends[:-1])
        start += ends[-1]
        while text[start - 1] == PROTECTED == text[start : start + 1]:
            start += 1
        yield start
    if start < len(text):
        yield from (start + end for end in _find_inner_sentence_ends(text[start:], language))
        yield len(text)


def _find_inner_sentence_ends(text: str, language: str) -> list[int]:
    first_terminal = _TERMINAL.search(text)
    if not first_terminal or not has_letters(text[first_terminal.end() :]):
        return []
    import sentencex

    parts = sentencex.segment(get_base_language(language), text)
    if "".join(parts) != text:
        return []
    ends = [0]
    for end, following_part in zip(accumulate(map(len, parts[:-1])), parts[1:], strict=True):
        if _is_sentence_boundary(text[ends[-1] : end], following_part, language):
            ends.append(end)
    return ends[1:]


def _is_sentence_boundary(sentence: str, following_part: str, language: str) -> bool:
    if not has_letters(following_part) or not has_letters(sentence) or following_part.lstrip()[0].islower():
        return False
    # No space after an ASCII period: a URL, a file name or a version.
    if "!" <= sentence[-1] <= "~" or sentence[-1] == PROTECTED == following_part[0]:
        return False
    if sentence.isascii() and _ENUMERATOR.fullmatch(sentence):
        return False
    return not ends_with_abbreviation(sentence, following_part, language)


def _find_middle_boundary(
    text: str, boundaries: tuple[regex.Pattern, ...] = (_CLAUSE_BOUNDARY, _SPACE, _CHARACTER)
) -> int:
    """Return the end of the match of the first usable pattern that is nearest to the middle of `text`."""
    middle = len(text) / 2
    for boundary in boundaries:
        offsets = [match.end() for match in boundary.finditer(text) if abs(match.end() - middle) < middle * 0.6]
        if offsets:
            return min(offsets, key=lambda offset: abs(offset - middle))
    return int(middle)


def split_in_half(text: str) -> list[str]:
    """Split an overlong sentence near its middle: at punctuation, else at a space, else between characters."""
    offset = _find_middle_boundary(text)
    return [text[:offset].strip(), text[offset:].strip()]


def split_clauses(sentence: str) -> list[str]:
    """Split at every semicolon, colon, dash and sentence end; without any, at the comma nearest to the middle.

    Returns:
        The clauses with their punctuation, each of which has letters. Only `[sentence]` if there is no boundary.
    """
    text = blank_protected_spans(sentence, PROTECTED)

    def find_offsets(boundary: regex.Pattern) -> list[int]:
        offsets = [0]
        for match in boundary.finditer(text):
            is_abbreviation = match[0][0] == "." and not text[match.end() : match.end() + 1].isupper()
            if (
                not is_abbreviation
                and has_letters(text[offsets[-1] : match.end()])
                and has_letters(text[match.end() :])
            ):
                offsets.append(match.end())
        return offsets[1:]

    offsets = (
        find_offsets(_STRONG_CLAUSE_BOUNDARY)
        or sorted(find_offsets(_CLAUSE_BOUNDARY), key=lambda offset: abs(offset - len(text) / 2))[:1]
    )
    return [sentence[start:end].strip() for start, end in pairwise([0, *offsets, len(text)])]
