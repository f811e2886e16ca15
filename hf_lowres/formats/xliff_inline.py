"""Converting between the inline elements of XLIFF and text with `<g1>words</g1>` and `<x2/>`."""

import re
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lxml import etree

from hf_lowres.corpus.readers.xliff import INLINE_CODE_NAMES
from hf_lowres.corpus.readers.xml import check_not_entity, get_local_name
from hf_lowres.formats.rewrites import INLINE_CODE, generate_code_numbers

_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_OPENING_CODES = {"bpt": "ept", "bx": "ex", "sc": "ec", "sm": "em"}
# Angular writes both tags of an HTML element as standalone codes.
_ANGULAR_TAG = re.compile(r"(START|CLOSE)_(.+?)(?:_\d+)?")


class _Token(NamedTuple):
    """`value` is a string for translatable `text` and for `protected` text, and otherwise an element."""

    kind: Literal["text", "protected", "start", "end", "code"]
    value: Any


def _tokenize(element: Any, is_translatable: bool, protected_spans: set[str], path: Path) -> Iterator[_Token]:
    def make_text_token(text: str) -> _Token:
        return _Token("text" if is_translatable and not protected_spans else "protected", text)

    if element.text:
        yield make_text_token(element.text)
    for child in element:
        check_not_entity(child, path)
        name = get_local_name(child)
        if name == "sm" and child.get("translate") == "no":
            protected_spans.add(child.get("id"))
        elif name == "em":
            protected_spans.discard(child.get("startRef"))
        if not name or name in INLINE_CODE_NAMES or not (len(child) or child.text):
            yield _Token("code", child)
        else:
            setting = "no" if child.get("mtype") in ("protected", "x-sdl-deleted") else child.get("translate")
            yield _Token("start", child)
            yield from _tokenize(child, setting == "yes" if setting else is_translatable, protected_spans, path)
            yield _Token("end", child)
        if child.tail:
            yield make_text_token(child.tail)


def _get_pair_key(token: _Token) -> tuple[bool, object] | None:
    """Return whether `token` opens a pair, and a key that the token at the other end of the pair shares."""
    element = token.value
    if token.kind in ("start", "end"):
        return token.kind == "start", element
    name = get_local_name(element) if token.kind == "code" else ""
    if name in _OPENING_CODES:
        return True, (_OPENING_CODES[name], element.get("rid") or element.get("id"))
    if name in _OPENING_CODES.values():
        return False, (name, element.get("startRef") or element.get("rid") or element.get("id"))
    if name == "x" and (match := _ANGULAR_TAG.fullmatch(element.get("id", ""))):
        return match[1] == "START", match[2]
    return None


def _match_pairs(tokens: list[_Token]) -> dict[int, int]:
    """Map the index of each opening token to that of its closing token, for well-nested pairs only."""
    pairs = {}
    stack: list[tuple[object, int]] = []
    for index, token in enumerate(tokens):
        pair_key = _get_pair_key(token)
        if pair_key is None:
            continue
        is_opening, key = pair_key
        if is_opening:
            stack.append((key, index))
            continue
        while token.kind == "end" and stack[-1][0] is not key:
            stack.pop()
        if stack and stack[-1][0] == key:
            pairs[stack.pop()[1]] = index
    return pairs


class InlineContent:
    """The content of a `<source>` or of one of its segments.

    Args:
        element (`lxml.etree._Element`): The element.
        path (`Path`): Its file, for error messages.
        is_translatable (`bool`): The inherited value of the `translate` attribute.
        protected_spans (`set[str]`):
            The ids of the open `<sm translate="no"/>` markers. It is updated, since a span may cross segments.

    Attributes:
        text (`str`): The translatable text. Everything else is behind inline codes.
        has_text (`bool`): Whether any translatable text is not whitespace.
    """

    def __init__(self, element: Any, path: Path, is_translatable: bool, protected_spans: set[str]) -> None:
        tokens = list(_tokenize(element, is_translatable, protected_spans, path))
        text_counts = [0]
        for token in tokens:
            text_counts.append(text_counts[-1] + (token.kind == "text" and not token.value.isspace()))
        self.has_text = text_counts[-1] > 0
        self._codes: dict[str, list[_Token]] = {}
        pairs = _match_pairs(tokens)
        numbers = generate_code_numbers("".join(token.value for token in tokens if token.kind == "text"))
        closing_tags: dict[int, str] = {}
        parts = []
        index = 0
        while index < len(tokens):
            end = pairs.get(index, index)
            if tokens[index].kind == "text":
                parts.append(tokens[index].value)
            elif index in closing_tags:
                parts.append(closing_tags[index])
                self._codes[parts[-1]] = [tokens[index]]
            elif text_counts[end] > text_counts[index]:
                number = next(numbers)
                parts.append(f"<g{number}>")
                closing_tags[end] = f"</g{number}>"
                self._codes[parts[-1]] = [tokens[index]]
            else:
                if not parts or parts[-1] not in self._codes or not parts[-1].startswith("<x"):
                    parts.append(f"<x{next(numbers)}/>")
                self._codes.setdefault(parts[-1], []).extend(tokens[index : end + 1])
                index = end
            index += 1
        self.text = "".join(parts)

    def _decode(self, translation: str) -> Iterator[_Token]:
        position = 0
        for match in INLINE_CODE.finditer(translation):
            if match[0] in self._codes:
                yield _Token("text", translation[position : match.start()])
                yield from self._codes[match[0]]
                position = match.end()
        yield _Token("text", translation[position:])

    def build_element(self, translation: str) -> Any:
        """Return a new element whose content is `translation`, or `None` if its paired codes are not well nested."""
        root = etree.Element("content")
        stack = [(root, None)]
        last_child = None
        for kind, value in self._decode(_INVALID_XML_CHARACTER.sub("", translation)):
            parent, source_element = stack[-1]
            if kind == "start":
                stack.append((etree.SubElement(parent, value.tag, value.attrib, value.nsmap), value))
                last_child = None
            elif kind == "end":
                if source_element is not value:
                    return None
                last_child = stack.pop()[0]
            elif kind == "code":
                last_child = deepcopy(value)
                last_child.tail = None
                parent.append(last_child)
            elif last_child is None:
                parent.text = (parent.text or "") + value or None
            else:
                last_child.tail = (last_child.tail or "") + value or None
        return root if len(stack) == 1 else None


def rename_duplicate_ids(target: Any) -> None:
    """Make the ids in `target` unique, as XLIFF 2 requires. Each branch of an ICU message repeats the codes."""
    occurrences: Counter[str] = Counter()
    for element in target.iterdescendants(etree.Element):
        start_id = element.get("startRef")
        if occurrences[start_id] > 1:
            element.set("startRef", f"{start_id}_copy{occurrences[start_id]}")
        code_id = element.get("id")
        if code_id is None:
            continue
        occurrences[code_id] += 1
        if occurrences[code_id] > 1:
            element.set("id", f"{code_id}_copy{occurrences[code_id]}")
            has_original_data = any(name.startswith("dataRef") for name in element.attrib)
            if get_local_name(element) in ("ph", "pc", "sc") and not has_original_data:
                element.set("copyOf", code_id)
