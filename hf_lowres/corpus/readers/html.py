"""Reader of HTML pages as monolingual text, with one row for each paragraph, heading, list item or table cell."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lxml import etree

from hf_lowres.corpus.readers import Request, Row
from hf_lowres.errors import UserError
from hf_lowres.text.lines import decode_bytes
from hf_lowres.text.streams import read_bytes

_SKIP_TAGS = {"head", "script", "style", "noscript", "template", "svg", "math", "nav", "select", "button", "rt", "rp"}
_INLINE_TAGS = {"a", "abbr", "b", "bdi", "bdo", "big", "cite", "code", "data", "del", "dfn", "em", "font", "i", "img"}
_INLINE_TAGS |= {"ins", "kbd", "mark", "nobr", "q", "rb", "ruby", "s", "samp", "small", "span", "strike", "strong"}
_INLINE_TAGS |= {"sub", "sup", "time", "tt", "u", "var", "wbr", "rt", "rp"}


class _ParagraphCollector:
    """An lxml parser target. It builds no tree, so the nesting depth of tags is unlimited."""

    def __init__(self) -> None:
        self.line_number = 1
        self.paragraphs: list[tuple[int, list[str]]] = []
        self._in_paragraph = False
        self._hidden_stack: list[bool] = [False]

    def start(self, tag: str, attributes: Any) -> None:
        self._hidden_stack.append(self._hidden_stack[-1] or tag in _SKIP_TAGS or "hidden" in attributes)
        self._in_paragraph &= tag in _INLINE_TAGS

    def end(self, tag: str) -> None:
        self._hidden_stack.pop()
        self._in_paragraph &= tag in _INLINE_TAGS

    def data(self, text: str) -> None:
        if not self._hidden_stack[-1] and (self._in_paragraph or text.strip()):
            if not self._in_paragraph:
                self.paragraphs.append((self.line_number, []))
            self.paragraphs[-1][1].append(text)
            self._in_paragraph = True

    def close(self) -> None:
        pass


def read_html(path: Path, request: Request) -> Iterator[Row]:
    """Yield each visible block of text in the page at `path` as both source and target."""
    collector = _ParagraphCollector()
    parser = etree.HTMLParser(target=collector, no_network=True)
    try:
        for line_number, line in enumerate(decode_bytes(read_bytes(path), str(path), request.encoding).split("\n"), 1):
            collector.line_number = line_number
            parser.feed(line + "\n")
        parser.close()
    except etree.XMLSyntaxError as error:
        raise UserError(f"{path} cannot be read as HTML: {error}. Save the page again, or as text.") from error
    for line_number, fragments in collector.paragraphs:
        text = " ".join("".join(fragments).split())
        yield Row(line_number, text, text)
