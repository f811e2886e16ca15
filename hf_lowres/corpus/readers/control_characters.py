"""Repair of the control characters that word processors leave in exported XML, and that XML 1.0 forbids."""

import codecs
import re
from typing import Any

_BLOCK_BYTES = 1 << 16
# Word's non-breaking and optional hyphens. The others, such as its line and page breaks, become a space.
_REPLACEMENTS = {0x1E: "-", 0x1F: ""}
_CONTROL_CHARACTER = re.compile(
    r"[\x01-\x08\x0b\x0c\x0e-\x1f]"
    r"|&#x0{0,6}(?P<hexadecimal>[0-8bcefBCEF]|1[0-9a-fA-F]);"
    r"|&#0{0,6}(?P<decimal>[0-8]|1[124-9]|2\d|3[01]);"
)
_INCOMPLETE_REFERENCE = re.compile(r"&#?x?[0-9a-fA-F]{0,8}\Z")


def _get_replacement(match: re.Match[str]) -> str:
    if match["hexadecimal"]:
        code_point = int(match["hexadecimal"], 16)
    else:
        code_point = int(match["decimal"]) if match["decimal"] else ord(match[0])
    return _REPLACEMENTS.get(code_point, " ")


def _select_codec(head: bytes) -> str | None:
    """A codec that round-trips the bytes and exposes ASCII, or `None` for an encoding that must pass unchanged."""
    if b"\0\0" in head[:4] or re.match(rb"<\?xml[^>]*2022", head):
        return None
    if head.startswith((codecs.BOM_UTF16_LE, b"<\0")):
        return "utf-16-le"
    return "utf-16-be" if head.startswith((codecs.BOM_UTF16_BE, b"\0<")) else "latin-1"


class ControlCharacterFilter:
    """A binary stream of XML in which forbidden control characters, raw or as references, are replaced.

    Args:
        stream (binary file):
            The XML document, in any encoding.
    """

    def __init__(self, stream: Any) -> None:
        self.replacement_count = 0
        self._stream = stream
        self._pending = stream.read(_BLOCK_BYTES)
        self._codec = _select_codec(self._pending[:200])

    def read(self, size: int = -1) -> bytes:
        """Return the next block, whatever `size` is, as lxml's parsers allow. An empty one ends the document."""
        while True:
            block = self._stream.read(_BLOCK_BYTES)
            content, self._pending = self._pending, block
            if self._codec is None or not content:
                return content
            # A truncated UTF-16 file ends inside a code unit.
            content = content if self._codec == "latin-1" else content[: len(content) // 2 * 2]
            text = content.decode(self._codec, "surrogatepass")
            if block and (reference := _INCOMPLETE_REFERENCE.search(text[-12:])):
                text = text.removesuffix(reference[0])
                self._pending = reference[0].encode(self._codec) + block
            text, count = _CONTROL_CHARACTER.subn(_get_replacement, text)
            self.replacement_count += count
            if text:
                return text.encode(self._codec, "surrogatepass")
