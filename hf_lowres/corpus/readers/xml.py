"""Shared XML utilities: parsing without external resources, and extraction of text without inline markup."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lxml import etree

from hf_lowres.corpus.readers.control_characters import ControlCharacterFilter
from hf_lowres.errors import UserError, summarize_error
from hf_lowres.progress import log
from hf_lowres.text.alphabet import UNSPACED

_PARSER_OPTIONS: dict[str, Any] = {"resolve_entities": False, "load_dtd": False, "no_network": True, "huge_tree": False}
# Marks the position of a standalone inline code.
_CODE_MARKER = "\0"
_CODE_BETWEEN_WORDS = re.compile(rf"(?<=[\w.,;:!?]){_CODE_MARKER}+(?=[^\W{UNSPACED}])")


@contextmanager
def _catch_syntax_errors(location: object) -> Iterator[None]:
    try:
        yield
    except etree.XMLSyntaxError as error:
        raise UserError(
            f"{location} is not valid XML: {summarize_error(error)}. Repair it, or export it again as UTF-8."
        ) from error


def parse_xml(stream: Any, location: Path) -> Any:
    """Parse the binary `stream` into an element tree. Errors name the file `location`."""
    with _catch_syntax_errors(location):
        return etree.parse(stream, etree.XMLParser(strip_cdata=False, **_PARSER_OPTIONS))


def iterate_elements(stream: Any, location: object, *names: str) -> Iterator[Any]:
    """Parse XML incrementally. Each element is cleared after it is yielded, so memory use is constant.

    Args:
        stream (binary file):
            The XML document.
        location (`object`):
            Name of the file, for messages.
        *names (`str`):
            Local names of the elements to yield, in any namespace.
    """
    filtered_stream = ControlCharacterFilter(stream)
    with _catch_syntax_errors(location):
        for _, element in etree.iterparse(filtered_stream, tag=[f"{{*}}{name}" for name in names], **_PARSER_OPTIONS):
            yield element
            element.clear()
            while element.getprevious() is not None:
                del element.getparent()[0]
    if filtered_stream.replacement_count:
        log.warning("%s: replaced %d control characters that XML forbids.", location, filtered_stream.replacement_count)


def get_local_name(element: Any) -> str:
    """Return the tag of `element` without its namespace, or an empty string for a comment or an entity."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def get_xml_language(element: Any) -> str:
    return element.get("{http://www.w3.org/XML/1998/namespace}lang") or element.get("lang") or ""


def check_not_entity(element: Any, location: object) -> None:
    """Raise a `UserError` that names the file `location` if `element` is an unexpanded entity reference."""
    if element.tag is etree.Entity:
        line_number = element.getparent().sourceline
        raise UserError(
            f"{location}, line {line_number}: the entity {element.text} is not expanded. Replace it with its text."
        )


def extract_inline_text(element: Any, location: object, code_names: Collection[str]) -> str:
    """Return the text of an element without its inline markup.

    Args:
        element (`lxml.etree._Element` or `None`):
            A segment. `None` gives an empty string.
        location (`object`):
            Name of the file, for error messages.
        code_names (`Collection[str]`):
            Local names of the elements that contain native formatting codes. Their content is omitted.
    """
    if element is None:
        return ""
    if not len(element):
        return element.text or ""

    def iterate_fragments(parent: Any) -> Iterator[str]:
        yield parent.text or ""
        for child in parent:
            check_not_entity(child, location)
            name = get_local_name(child)
            if name == "cp":
                if code_point := re.fullmatch(r"(?!0+$)[0-9a-fA-F]{1,5}", child.get("hex", "")):
                    yield chr(int(code_point[0], 16))
            elif name in ("ph", "x", "ut"):
                yield _CODE_MARKER
            elif name and name not in code_names and child.get("mtype") != "x-sdl-deleted":
                yield from iterate_fragments(child)
            yield child.tail or ""

    # A standalone code between two words is a line break or an image, and becomes a space.
    text = _CODE_BETWEEN_WORDS.sub(" ", "".join(iterate_fragments(element))).replace(_CODE_MARKER, "")
    return re.sub(" {2,}", " ", text)
