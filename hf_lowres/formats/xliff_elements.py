"""Editing the structural elements of XLIFF 1.2 and 2, with the indentation of their neighbors."""

from typing import Any

from lxml import etree

from hf_lowres.corpus.readers.xml import get_local_name

# What has an id and notes, in version 1.2 and in version 2.
UNIT_TAGS = ("{*}trans-unit", "{*}unit")


def create_element(relative: Any, name: str, attributes: dict[str, str] | None = None) -> Any:
    """Create an element.

    Args:
        relative (`lxml.etree._Element`): An element in the same namespace.
        name (`str`): The local name.
        attributes (`dict[str, str]`, *optional*): Its attributes.
    """
    return relative.makeelement(etree.QName(etree.QName(relative).namespace, name), attributes)


def _get_leading_whitespace(element: Any) -> str | None:
    previous = element.getprevious()
    return element.getparent().text if previous is None else previous.tail


def insert_after(sibling: Any, element: Any) -> None:
    """Insert `element` after `sibling`, with the same indentation."""
    element.tail = sibling.tail
    sibling.tail = _get_leading_whitespace(sibling)
    sibling.addnext(element)


def insert_before(sibling: Any, element: Any) -> None:
    """Insert `element` before `sibling`, with the same indentation."""
    element.tail = _get_leading_whitespace(sibling)
    sibling.addprevious(element)


def append_child(parent: Any, element: Any) -> None:
    """Append `element` to `parent`, with the indentation of its last child."""
    last_child = next(parent.iterchildren(reversed=True), None)
    if last_child is None:
        parent.append(element)
    else:
        insert_after(last_child, element)


def list_notes(unit: Any) -> list[Any]:
    """Return the `<note>` elements of `unit`."""
    return unit.findall("{*}note") + unit.findall("{*}notes/{*}note")


def append_note(unit: Any, note: Any) -> None:
    """Add the element `note` to `unit`, where the schema of its version allows it."""
    if get_local_name(unit) == "trans-unit":
        *_, last_core_element = unit.iterchildren("{*}source", "{*}seg-source", "{*}target", "{*}note")
        insert_after(last_core_element, note)
        return
    notes = unit.find("{*}notes")
    if notes is None:
        notes = create_element(unit, "notes")
        insert_before(next(unit.iterchildren("{*}originalData", "{*}segment", "{*}ignorable")), notes)
    append_child(notes, note)


def add_note(unit: Any, author: str, text: str) -> None:
    """Add a note with `text` by `author` to `unit`, unless it has one with that text."""
    if all(note.text != text for note in list_notes(unit)):
        note = create_element(unit, "note", {"from" if get_local_name(unit) == "trans-unit" else "category": author})
        note.text = text
        append_note(unit, note)


def remove_note(note: Any) -> None:
    """Remove the element `note`, and a `<notes>` that would be empty."""
    parent = note.getparent()
    element = parent if get_local_name(parent) == "notes" and len(parent) == 1 else note
    if element.getprevious() is not None:
        element.getprevious().tail = element.tail
    element.getparent().remove(element)


def has_content(element: Any) -> bool:
    """Return whether `element` exists and has text other than whitespace, or an inline code."""
    if element is None:
        return False
    has_code = any(get_local_name(child) != "mrk" for child in element.iterdescendants(etree.Element))
    return has_code or bool("".join(element.itertext()).strip())
