"""Merging an XLIFF file into an existing translation of it, without losing a translation or a note."""

from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any

from lxml import etree

from hf_lowres.corpus.readers.xml import get_local_name
from hf_lowres.errors import UserError
from hf_lowres.formats.document import NOTE_AUTHOR
from hf_lowres.formats.xliff_elements import (
    add_note,
    append_child,
    append_note,
    create_element,
    insert_after,
    insert_before,
    list_notes,
)
from hf_lowres.formats.xliff_targets import (
    Rank,
    format_elements,
    format_side,
    is_translated,
    list_segments,
    mark_for_review,
    merge_targets,
)
from hf_lowres.progress import log

_CONTAINER_NAMES = ("file", "body", "group")
# Children of a unit that are not extensions or metadata.
_CONTENT_NAMES = ("source", "seg-source", "target", "segment", "ignorable", "originalData", "note", "notes")


def _index_elements(elements: Iterable[Any]) -> dict[tuple[object, ...], Any]:
    """Key each unit or container by its file, its id and, as ids may be missing or repeated, its occurrence."""
    occurrences: Counter[tuple[object, ...]] = Counter()
    index: dict[tuple[object, ...], Any] = {}
    for element in elements:
        file = next(element.iterancestors("{*}file"), element)
        element_id = element.get("id") or element.get("resname")
        if element is file:
            element_id = None
        elif element_id is None and get_local_name(element) not in _CONTAINER_NAMES:
            element_id = format_side(element, "source")
        key = (file.get("id") or file.get("original"), get_local_name(element), element_id)
        occurrences[key] += 1
        index[(*key, occurrences[key])] = element
    return index


def _serialize_skeletons(file: Any) -> list[tuple[str, list[str]]]:
    elements = file.iter("{*}skeleton", "{*}internal-file")
    return [(element.get("href", ""), "".join(element.itertext()).split()) for element in elements]


def _copy_notes(source_unit: Any, unit: Any) -> None:
    texts = {note.text for note in list_notes(unit)}
    note_ids = {note.get("id") for note in list_notes(unit)}
    for note in map(deepcopy, list_notes(source_unit)):
        if note.text not in texts:
            if note.get("id") in note_ids:
                note.attrib.pop("id", None)
            append_note(unit, note)


def _format_alternative(element: Any) -> tuple[str, str]:
    return format_side(element, "source"), format_side(element, "target")


def _append_alternative(unit: Any, alternative: Any) -> None:
    if _format_alternative(alternative) not in map(_format_alternative, unit.iterchildren("{*}alt-trans")):
        *_, last_core_element = unit.iterchildren(f"{{{etree.QName(unit).namespace or ''}}}*")
        insert_after(last_core_element, alternative)


def _copy_annotations(old_unit: Any, unit: Any) -> None:
    """Copy the notes, comments, suggestions and extension elements of `old_unit` that `unit` lacks."""
    _copy_notes(old_unit, unit)
    tags = {child.tag for child in unit}
    comments = {comment.text for comment in unit.iterchildren(etree.Comment)}
    for child in old_unit:
        if get_local_name(child) == "alt-trans":
            _append_alternative(unit, deepcopy(child))
        elif child.tag is etree.Comment:
            if child.text not in comments:
                append_child(unit, deepcopy(child))
        elif child.tag not in tags and get_local_name(child) not in _CONTENT_NAMES:
            if get_local_name(unit) == "unit":
                insert_before(unit[0], deepcopy(child))
            else:
                append_child(unit, deepcopy(child))


def _list_translations(unit: Any) -> set[tuple[str, str]]:
    segments = (segment for segment in list_segments(unit) if segment.rank >= Rank.UNREVIEWED)
    return {(format_elements([segment.source]), format_elements([segment.target])) for segment in segments}


def _record_superseded_translation(old_unit: Any, unit: Any) -> None:
    """If `unit` lacks a translation that `old_unit` has, add the latter's text as an `<alt-trans>` or a note."""
    source, target = _format_alternative(old_unit)
    if _list_translations(old_unit) <= _list_translations(unit) or (source, target) == _format_alternative(unit):
        return
    if get_local_name(unit) == "trans-unit":
        alternative = create_element(unit, "alt-trans", {"alttranstype": "previous-version"})
        alternative.extend(map(deepcopy, old_unit.iterchildren("{*}source", "{*}seg-source", "{*}target")))
        _append_alternative(unit, alternative)
    else:
        add_note(unit, NOTE_AUTHOR, f'Previous translation, of "{source}": {target}')


def _copy_container(container: Any) -> Any:
    """Copy a `<file>`, `<body>` or `<group>` without the units and containers in it."""
    copy = container.makeelement(container.tag, container.attrib, container.nsmap)
    copy.text = container.text
    copy.extend(deepcopy(child) for child in container if not _is_structural(child))
    return copy


def _is_structural(element: Any) -> bool:
    """Return whether `element` is a unit or a container, and not an extension's element of the same name."""
    if get_local_name(element) not in (*_CONTAINER_NAMES, "trans-unit", "unit"):
        return False
    return get_local_name(element.getparent()) in ("xliff", *_CONTAINER_NAMES)


def merge_documents(root: Any, template_root: Any, path: Path, template_path: Path) -> None:
    """Update an XLIFF document in place. Its units all stay, also those that the template lacks.

    Units are matched by file and id. Each has the template's source and attributes, and for each segment the target
    with the higher `Rank`; the other stays as an `<alt-trans>` or a note. An untranslated unit takes, for review, the
    translation of a unit that had its source under another id.

    Args:
        root (`lxml.etree._Element`): Of the existing output.
        template_root (`lxml.etree._Element`): Of the input.
        path (`Path`): Of the existing output, for error messages.
        template_path (`Path`): Of the input, for error messages.

    Raises:
        `UserError`: If the two differ in their XLIFF version, or embed different original documents.
    """
    if root.tag != template_root.tag:
        raise UserError(f"{path} has another XLIFF version or namespace than {template_path}. Choose another output.")
    existing = _index_elements(filter(_is_structural, root.iter(etree.Element)))
    templates = _index_elements(filter(_is_structural, template_root.iter(etree.Element)))
    displaced_units = {}
    changed_count = 0
    for key, unit in existing.items():
        if get_local_name(unit) not in _CONTAINER_NAMES and is_translated(unit):
            source = format_side(unit, "source")
            if key not in templates or source != format_side(templates[key], "source"):
                displaced_units[source] = deepcopy(unit)
                changed_count += key in templates
    if changed_count:
        message = (
            "%s: the source has changed in %d translated units. Each keeps its previous translation for reference."
        )
        log.info(message, path, changed_count)

    counterparts = {template_root: root}
    last_children: dict[Any, Any] = {}
    for key, template in templates.items():
        element = existing.get(key)
        if get_local_name(template) not in _CONTAINER_NAMES:
            element = _merge_unit(element, template, displaced_units)
        elif element is None:
            element = _copy_container(template)
        elif get_local_name(template) == "file" and _serialize_skeletons(element) != _serialize_skeletons(template):
            raise UserError(
                f"{path} embeds another version of the original document than {template_path}, so that their units "
                "cannot be merged. Choose another output."
            )
        else:
            element.attrib.pop("translate", None)
            element.attrib.update(
                {
                    name: value
                    for name, value in template.items()
                    if name == "translate" or get_local_name(template) == "group"
                }
            )
        template_parent = template.getparent()
        if element.getparent() is None:
            _insert_element(element, counterparts.get(template_parent, root), last_children.get(template_parent))
        counterparts[template] = element
        last_children[template_parent] = element


def _insert_element(element: Any, parent: Any, predecessor: Any) -> None:
    if predecessor is not None:
        insert_after(predecessor, element)
    elif (first_child := next(filter(_is_structural, parent), None)) is not None:
        insert_before(first_child, element)
    else:
        append_child(parent, element)


def _merge_unit(existing: Any, template: Any, displaced_units: dict[str, Any]) -> Any:
    """Return the unit that corresponds to `template`. It is detached if `existing` is `None`."""
    source = format_side(template, "source")
    unit = deepcopy(template)
    is_reusable = existing is not None and source == format_side(existing, "source") and is_translated(existing)
    if source in displaced_units and not is_reusable and not is_translated(template):
        displaced_unit = displaced_units[source]
        merge_targets(displaced_unit, unit)
        _copy_notes(displaced_unit, unit)
        if displaced_unit.get("id") != template.get("id"):
            mark_for_review(unit)
    if existing is not None:
        merge_targets(existing, unit)
        _copy_annotations(existing, unit)
        _record_superseded_translation(existing, unit)
        _record_superseded_translation(template, unit)
        unit.tail = existing.tail
        existing.getparent().replace(existing, unit)
    return unit
