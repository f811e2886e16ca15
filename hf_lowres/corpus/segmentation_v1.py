"""Sentence splitting and placeholder removal of data version 1. Stored runs resume with these, so they never change."""

import re
from itertools import accumulate, pairwise

import regex

from hf_lowres.text.languages import get_base_language
from hf_lowres.text.normalise import has_letters

_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uff00-\uffef"
_ATTRIBUTE = r"\s+[\w:.-]+\s*=\s*(?:\"[^\"]*\"|'[^']*'|[^\s<>\"']+)"
_URL = rf"(?:(?:https?|ftp)://|www\.)(?:[!#-;=?-~]|[^\W\x00-\x7f{_UNSPACED}])*(?:[/#=&%~+-]|[^\W{_UNSPACED}])"
_EMAIL = r"[A-Za-z0-9_.+-]{1,64}@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+"
_PLACEHOLDER = re.compile(
    rf"<(?:{_URL}|{_EMAIL})>|(?<![A-Za-z0-9]){_URL}|(?<![A-Za-z0-9_.+-]){_EMAIL}"
    rf"|</?(?:[A-Za-z][\w:.-]*(?:{_ATTRIBUTE}(?:{_ATTRIBUTE}|\s+[a-z-]+\b)*+|\s+[a-z]+)?|\d+)\s*/?>"
    r"|<!--.{0,500}?-->|\{\w{1,3}>|<\w{1,3}\}|%[A-Z_]{2,}%"
    r"|(?<![\d%])%(?:\([\w .-]{1,40}\)|\d+\$)?[-+#0]?[\d*]*(?:\.[\d*]+)?(?:hh|ll|[hlzj])?(?:[sd@]|[A-Za-z](?![^\W\d]))"
    r"|(?<=\d)%[sd]\b|(?<![\d%])%L?\d{1,2}(?![\d$]|[.,]\d)|\{\{[^{}\n]{1,80}\}\}|\{%[^{}\n]{1,200}%\}"
    r"|[$%#]?\{ ?[\w.\[\]$-]*(?:[!:,][^{}\n]{0,40})? ?\}|(?<!\w)\$[A-Za-z_][A-Za-z0-9_]+"
    r"|&(?:[a-z]{2,8}|#\d{1,7}|#x[\da-fA-F]{1,6});|\\[ntr]|\x1b\[[\d;]*m|\a|%%"
)
_LINE_BREAKS = regex.compile(r"(\s*[\n\r\t\f\v\x85\u2028\u2029]\s*)")
_INNER_TERMINAL = regex.compile(r"\p{Sentence_Terminal}.*\p{L}")
_LIST_MARKER = regex.compile(r"\W*(?:[\d.]+|\w|[ivxIVX]+)\W*")


def remove_placeholders(text: str) -> str:
    """Replace each format string, tag, entity and address in `text` with a space."""
    return _PLACEHOLDER.sub(" ", text)


def split_sentences(text: str, language: str) -> list[str]:
    """Split `text`, which is in `language`, at line breaks, tabs and sentence ends."""
    lines = filter(_has_words, _merge_inside_placeholders(_LINE_BREAKS.split(text)))
    return [sentence.strip() for line in lines for sentence in _split_line(line.strip(), language)]


def _has_words(text: str) -> bool:
    return has_letters(remove_placeholders(text))


def _merge_inside_placeholders(parts: list[str]) -> list[str]:
    text = "".join(parts)
    if len(parts) == 1:
        return parts
    protected = {offset for match in _PLACEHOLDER.finditer(text) for offset in range(match.start() + 1, match.end())}
    offsets = [offset for offset in accumulate(map(len, parts), initial=0) if offset not in protected]
    return [text[start:end] for start, end in pairwise(offsets)]


def _split_line(line: str, language: str) -> list[str]:
    if not _INNER_TERMINAL.search(line):
        return [line]
    import sentencex

    parts = sentencex.segment(get_base_language(language), line)
    if "".join(parts) != line:
        return [line]
    sentences: list[str] = []
    for part in _merge_inside_placeholders(parts):
        if sentences and _is_continuation(sentences[-1], part):
            sentences[-1] += part
        else:
            sentences.append(part)
    return sentences


def _is_continuation(previous: str, part: str) -> bool:
    if not _has_words(part) or not _has_words(previous) or part.lstrip()[0].islower():
        return True
    return bool(previous.isascii() and _LIST_MARKER.fullmatch(previous)) or "!" <= previous[-1] <= "~"
