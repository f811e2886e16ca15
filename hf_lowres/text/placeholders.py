"""Spans that translation must preserve: format placeholders, tags, entities, URLs and e-mail addresses."""

import re
from typing import NamedTuple

from hf_lowres.text.alphabet import UNSPACED

# The delimiters of an inline term annotation, as in [dog | Hund].
TERM_MARKS = "[|]"
_PRINTF = (
    r"(?<![\d%])%(?:\([\w .-]{1,40}\)|\d+\$)?[-+#0]?[\d*]*(?:\.[\d*]+)?(?:hh|ll|[hlzj])?(?:[sd@]|[A-Za-z](?![^\W\d]))"
)
_ATTRIBUTE = r"\s+[\w:.-]+\s*=\s*(?:\"[^\"]*\"|'[^']*'|[^\s<>\"']+)"
_TAG = rf"</?(?:[A-Za-z][\w:.-]*(?:{_ATTRIBUTE}(?:{_ATTRIBUTE}|\s+[a-z-]+\b){{0,60}}+|\s+[a-z]+)?|\d+)\s*/?>"
_URL = rf"(?:(?:https?|ftp)://|www\.)(?:[!#-;=?-~]|[^\W\x00-\x7f{UNSPACED}])*(?:[/#=&%~+-]|[^\W{UNSPACED}])"
_EMAIL_ADDRESS = r"[A-Za-z0-9_.+-]{1,64}@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+"
_PLACEHOLDER_PATTERNS = [
    rf"<(?:{_URL}|{_EMAIL_ADDRESS})>|(?<![A-Za-z0-9]){_URL}|(?<![A-Za-z0-9_.+-]){_EMAIL_ADDRESS}",
    _TAG,
    r"<!--.{0,500}?-->|\{\w{1,3}>|<\w{1,3}\}",
    r"%[A-Z_]{2,}%",
    _PRINTF,
    r"(?<=\d)%[sd]\b",
    r"(?<![\d%])%L?\d{1,2}(?![\d$]|[.,]\d)",
    r"\{\{[^{}\n]{1,80}\}\}|\{%[^{}\n]{1,200}%\}",
    r"[$%#]?\{ ?[\w.\[\]$-]*(?:[!:,][^{}\n]{0,40})? ?\}",
    r"(?<!\w)\$[A-Za-z_][A-Za-z0-9_]+",
    r"&(?:[a-z]{2,8}|#\d{1,7}|#x[\da-fA-F]{1,6});",
    r"\\[ntr]|\x1b\[[\d;]*m|\a",
    "%%",
]
TAG = re.compile(_TAG)
_TAG_NAME = re.compile(r"[\w:.-]+")
_PLACEHOLDER = re.compile("|".join(_PLACEHOLDER_PATTERNS))
# Placeholders whose identity or nesting depends on their order.
_ORDER_DEPENDENT = re.compile(r"\{\w+>|<\w+\}|\{%.*|\{(?:[!:].*)?\}|%(?!\d+\$|L?\d+$|[({%]|[A-Z_]+%).*", re.DOTALL)
_PLACEHOLDER_PREFILTER = re.compile(r"[%{<&$\\@\x1b\a]|://|www\.")

# Translation also protects these spans. Cleaning ignores them, because the dropped pairs affect a run's identity.
# A directory name may have up to three spaces.
_PATH_END = r"(?:[^\s\\<>|\",;:]{1,60}(?: [^\s\\<>|\",;:]{1,60}){0,3}\\(?=\w)){0,40}[^\s<>|\"]*[\w\\]"
_CODE_PATTERNS = [
    r"``[^`\n](?:[^`\n]|`(?!`)){0,500}``|`[^`'\n][^`\n]{0,500}(?<!\s)`(?!\w)",
    r"(?<!\w)\w{0,20}(?:<sub>[^\s<>]{1,12}</sub>\w{0,20}){1,20}|(?:(?<!\w)\d{1,9})?<sup>[^\s<>]{1,12}</sup>",
    r"<(?P<element>code|kbd|samp|tt)>[^<>]{1,500}</(?P=element)>",
    r"\]\((?:[^\s()]|\([^\s()]{0,200}\)){1,2000}(?: \"[^\"\n]{0,200}\")?\)",
    rf"(?<![\w\\])(?:[A-Za-z]:|%[A-Za-z_]+%|\\)\\(?=\w){_PATH_END}",
    r"(?<![^\s(\"'])(?:(?:~|\.{1,2}|/[\w.-]+)(?:/[\w.-]*\w)+/?)",
]
_INTTYPES_FORMAT = r"(?<![\d%])%(?:\d+\$)?\d*<PRI\w{1,12}>"
_PERCENTAGE_FORMAT = r"(?:(?<![\d%])%L?\d{1,2}|(?<![{$%#])\{\w{0,40}\})%(?![\w%({])"
_FORMAT_PATTERNS = [
    r"(?<![\d%])%(?:\d+\$)?[-+#0'I]{1,5}\d*(?:\.\d+)?(?:hh|ll|[hlzjLt])?[diouxXeEfFgGsc](?![^\W\d])",
    r"(?<!\w)\$[A-Za-z_](?!\w)",
    r"\\v \d+(?:-\d+)?|\\\+?[A-Za-z]\w*\*?",
]
_PROTECTED_SPAN = re.compile(
    "|".join([*_CODE_PATTERNS, _INTTYPES_FORMAT, _PERCENTAGE_FORMAT, *_PLACEHOLDER_PATTERNS, *_FORMAT_PATTERNS])
)
_PROTECTED_SPAN_PREFILTER = re.compile(r"[%{<&$\\@\x1b\a`/]|\]\(|www\.")


def find_placeholders(text: str) -> list[re.Match[str]]:
    """Find the format placeholders, tags, entities, escape sequences, URLs and e-mail addresses."""
    return list(_PLACEHOLDER.finditer(text)) if _PLACEHOLDER_PREFILTER.search(text) else []


def remove_placeholders(text: str) -> str:
    """Replace each placeholder with one space."""
    return _PLACEHOLDER.sub(" ", text) if _PLACEHOLDER_PREFILTER.search(text) else text


def find_protected_spans(text: str) -> list[re.Match[str]]:
    """Find the placeholders, and also inline code, link targets, paths and backslash markers."""
    return list(_PROTECTED_SPAN.finditer(text)) if _PROTECTED_SPAN_PREFILTER.search(text) else []


def blank_protected_spans(text: str, filler: str = " ") -> str:
    """Replace each character of each protected span with `filler`, so that offsets stay valid."""
    if not _PROTECTED_SPAN_PREFILTER.search(text):
        return text
    return _PROTECTED_SPAN.sub(lambda span: filler * len(span[0]), text)


class TagPair(NamedTuple):
    """The `(start, end)` offsets of an opening tag and of its closing tag."""

    opening: tuple[int, int]
    closing: tuple[int, int]


def find_tag_pairs(text: str) -> list[TagPair]:
    """Find the well-nested pairs of XML tags, in the order of their opening tags."""
    pairs = []
    open_tags: list[tuple[str, tuple[int, int]]] = []
    stack_indices: dict[str, list[int]] = {}
    for tag in _find_tags(text):
        name = _TAG_NAME.findall(tag[0])[0].lower()
        if not tag[0].startswith("</"):
            if not tag[0].endswith("/>"):
                stack_indices.setdefault(name, []).append(len(open_tags))
                open_tags.append((name, tag.span()))
        elif stack_indices.get(name):
            index = stack_indices[name][-1]
            pairs.append(TagPair(open_tags[index][1], tag.span()))
            # Tags that were opened inside the pair and not closed, such as <br>, stay unpaired.
            for inner_name, _ in open_tags[index:]:
                stack_indices[inner_name].pop()
            del open_tags[index:]
    return sorted(pairs)


def _find_tags(text: str) -> list[re.Match[str]]:
    return [span for span in find_protected_spans(text) if TAG.fullmatch(span[0])] if "<" in text else []


def _describe_tag_structure(text: str) -> tuple[list[tuple[str, list[str]]], list[str]]:
    """Return each pair's opening tag with the tags that it encloses, and the unpaired tags in their order."""
    tags = _find_tags(text)
    pairs = find_tag_pairs(text)
    paired_spans = {span for pair in pairs for span in pair}
    contents = [
        (text[slice(*opening)], sorted(tag[0] for tag in tags if opening[0] < tag.start() < closing[0]))
        for opening, closing in pairs
    ]
    return sorted(contents), [tag[0] for tag in tags if tag.span() not in paired_spans]


def keeps_placeholders(source: str, translation: str) -> bool:
    """Test whether `translation` has exactly the protected spans of `source`.

    Unnumbered placeholders and unpaired tags must keep their order. Tag pairs may move, but must keep their nesting.
    """
    expected, actual = ([span[0] for span in find_protected_spans(text)] for text in (source, translation))
    if sorted(expected) != sorted(actual):
        return False
    if not expected:
        return True
    # One more `%` makes a format string invalid.
    if "%" in "".join(expected) and translation.count("%") > source.count("%"):
        return False
    if list(filter(_ORDER_DEPENDENT.fullmatch, expected)) != list(filter(_ORDER_DEPENDENT.fullmatch, actual)):
        return False
    return _describe_tag_structure(source) == _describe_tag_structure(translation)
