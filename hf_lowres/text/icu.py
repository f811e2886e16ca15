"""A parser and a serializer for ICU MessageFormat. Both take time linear in the length of the message."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias

MAX_NESTING_DEPTH = 20

_SELECTOR_START = re.compile(r"\{\s*+([\w.-]++)\s*+,\s*+(plural|selectordinal|select)\s*+,")
_OFFSET = re.compile(r"\s*+offset\s*+:\s*+([0-9]{1,9})")
_BRANCH_START = re.compile(r"\s*+([^\s{}]++)\s*+\{")
_SELECTOR_END = re.compile(r"\s*+\}")
_BRACE = re.compile(r"[{}]")
_PLAIN_TEXT = re.compile(r"[^{}#']+")
_QUOTED_TEXT = re.compile(r"'((?:[^']++|'')*+)'?")
_TEXT_TOKEN = re.compile(r"[^{}#']+|.")


class IcuError(ValueError):
    """A message has invalid syntax or exceeds a limit."""


@dataclass(frozen=True)
class Argument:
    """An argument without branches, such as `{name}` or `{day, date, short}`, exactly as it is written."""

    source: str


@dataclass(frozen=True)
class QuotedText:
    """Text that starts with a syntax character and is quoted with apostrophes, such as `'{'`."""

    text: str


@dataclass(frozen=True)
class Count:
    """A `#`: the value of the argument `name`, minus `offset`."""

    name: str
    offset: int = 0


@dataclass(frozen=True)
class Selector:
    """An argument whose `kind` is `plural`, `selectordinal` or `select`. `branches` maps each key to a message."""

    name: str
    kind: str
    branches: dict[str, list["Node"]]
    offset: int = 0

    @property
    def count(self) -> Count | None:
        """What `#` stands for directly inside its branches."""
        return None if self.kind == "select" else Count(self.name, self.offset)


Node: TypeAlias = str | Argument | QuotedText | Count | Selector


def has_selector(text: str) -> bool:
    """Return whether `text` contains the start of a `plural`, `selectordinal` or `select` argument."""
    return "{" in text and _SELECTOR_START.search(text) is not None


def parse_message(text: str) -> list[Node]:
    """Parse a message. Adjacent text is one `str` node, with its apostrophes unescaped.

    Args:
        text (`str`): The message.

    Raises:
        `IcuError`: If a brace is unclosed, a key is repeated, or selectors nest deeper than `MAX_NESTING_DEPTH`.
    """
    return _parse_nodes(text, 0, None, 0)[0]


def merge_text_nodes(nodes: Iterable[Node]) -> list[Node]:
    """Return `nodes` with adjacent strings concatenated and empty strings removed."""
    merged: list[Node] = []
    for is_text, group in groupby(nodes, key=lambda node: isinstance(node, str)):
        if not is_text:
            merged.extend(group)
        elif text := "".join(map(str, group)):
            merged.append(text)
    return merged


def _parse_nodes(text: str, position: int, count: Count | None, depth: int) -> tuple[list[Node], int]:
    """Parse to the end of `text` at depth 0, and past the closing brace of the current branch at any other depth."""
    nodes: list[Node] = []
    quotable = ("'{", "'}", "'#") if count else ("'{", "'}")
    while position < len(text):
        character = text[position]
        node: Node
        if match := _PLAIN_TEXT.match(text, position):
            node, position = match[0], match.end()
        elif character == "{":
            node, position = _parse_argument(text, position, depth)
        elif character == "}" and depth:
            return merge_text_nodes(nodes), position + 1
        elif character == "}":
            node, position = QuotedText("}"), position + 1
        elif character == "#":
            node, position = count or "#", position + 1
        elif text.startswith("''", position):
            node, position = "'", position + 2
        elif text.startswith(quotable, position) and (match := _QUOTED_TEXT.match(text, position)):
            node, position = QuotedText(match[1].replace("''", "'")), match.end()
        else:
            node, position = "'", position + 1
        nodes.append(node)
    if depth:
        raise IcuError("a branch has no closing brace")
    return merge_text_nodes(nodes), position


def _parse_argument(text: str, start: int, depth: int) -> tuple[Node, int]:
    if match := _SELECTOR_START.match(text, start):
        return _parse_selector(text, match, depth + 1)
    open_brace_count = 0
    for brace in _BRACE.finditer(text, start):
        open_brace_count += 1 if brace[0] == "{" else -1
        if not open_brace_count:
            return Argument(text[start : brace.end()]), brace.end()
    raise IcuError(f"the brace at character {start + 1} is not closed")


def _parse_selector(text: str, start: re.Match[str], depth: int) -> tuple[Selector, int]:
    if depth > MAX_NESTING_DEPTH:
        raise IcuError(f"selectors are nested more than {MAX_NESTING_DEPTH} levels deep")
    name, kind = start.groups()
    position = start.end()
    offset = 0
    if kind != "select" and (match := _OFFSET.match(text, position)):
        offset = int(match[1])
        position = match.end()
    selector = Selector(name, kind, {}, offset)
    while match := _BRANCH_START.match(text, position):
        if match[1] in selector.branches:
            raise IcuError(f"the key at character {match.start(1) + 1} is repeated")
        selector.branches[match[1]], position = _parse_nodes(text, match.end(), selector.count, depth)
    end = _SELECTOR_END.match(text, position)
    if not end or not selector.branches:
        raise IcuError(f"expected a key and a branch at character {position + 1}")
    return selector, end.end()


def serialize_message(nodes: list[Node], count: Count | None = None) -> str:
    """Serialize a message on one line, escaping only the characters that would otherwise be syntax.

    Args:
        nodes (`list[Node]`): The message.
        count (`Count`, *optional*): What `#` stands for, if `nodes` is a branch of a plural argument.
    """
    parts = []
    for is_text, group in groupby(nodes, key=lambda node: isinstance(node, str | QuotedText)):
        if is_text:
            parts.append(_escape_text(group, "{}#" if count else "{}"))
        else:
            parts.extend(_serialize_argument(node, count) for node in group)
    return "".join(parts)


def _serialize_argument(node: Node, count: Count | None) -> str:
    if isinstance(node, Argument):
        return node.source
    if isinstance(node, Selector):
        offset = f" offset:{node.offset}" if node.offset else ""
        branches = " ".join(f"{key} {{{serialize_message(body, node.count)}}}" for key, body in node.branches.items())
        return f"{{{node.name}, {node.kind},{offset} {branches}}}"
    assert isinstance(node, Count)
    if node == count:
        return "#"
    # `#` refers only to the selector directly around it.
    if node.offset:
        return f"{{{node.name}, plural, offset:{node.offset} other {{#}}}}"
    return f"{{{node.name}, number}}"


def _escape_text(nodes: Iterable[Node], syntax_characters: str) -> str:
    tokens: list[str] = []
    for node in nodes:
        if isinstance(node, QuotedText) and node.text[0] in syntax_characters:
            tokens.append(node.text)
        else:
            tokens.extend(_TEXT_TOKEN.findall(node.text if isinstance(node, QuotedText) else str(node)))
    parts = []
    is_quoting = False
    for token, next_token in zip(tokens, [*tokens, "}"][1:], strict=True):
        if token == "'":
            is_unambiguous = not is_quoting and next_token[0] not in f"{syntax_characters}'|"
            parts.append("'" if is_unambiguous else "''")
            continue
        if is_quoting != (token[0] in syntax_characters):
            parts.append("'")
            is_quoting = not is_quoting
        parts.append(token.replace("'", "''"))
    if is_quoting:
        parts.append("'")
    return "".join(parts)
