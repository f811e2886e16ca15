"""XLIFF 1.2 and 2, with the extensions by which Trados, memoQ and Phrase lock segments."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, Self

from lxml import etree

from hf_lowres.corpus.readers import UNTRANSLATED
from hf_lowres.corpus.readers.xliff import (
    NEEDS_REVIEW,
    UNIT_NAMES,
    UNREVIEWED,
    find_segments,
    get_drop_reason,
    get_segment_definitions,
    get_unit_languages,
    is_translatable,
)
from hf_lowres.corpus.readers.xml import get_local_name, parse_xml
from hf_lowres.errors import UserError
from hf_lowres.formats.access_keys import AccessKeyDetector
from hf_lowres.formats.document import NOTE_AUTHOR, Message, TranslationWriter, format_flag_note, is_flag_note
from hf_lowres.formats.locales import Locales, check_declared_languages, detect_target_language
from hf_lowres.formats.xliff_elements import (
    UNIT_TAGS,
    add_note,
    create_element,
    has_content,
    insert_after,
    list_notes,
    remove_note,
)
from hf_lowres.formats.xliff_inline import InlineContent, rename_duplicate_ids
from hf_lowres.formats.xliff_merge import merge_documents
from hf_lowres.formats.xliff_targets import is_final

_XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_HOLDER_TAGS = [f"{{*}}{name}" for name in UNIT_NAMES]
_CONFIRMED_IN_TRADOS = ("Translated", "ApprovedTranslation", "ApprovedSignOff")


@dataclass
class _Gap:
    """A missing translation.

    Attributes:
        unit: The `<trans-unit>` or `<unit>`.
        holder: The parent of `<source>` and `<target>`: the `<trans-unit>`, or a `<segment>` in version 2.
        content (`InlineContent`): The source.
        segment_id (`str`, *optional*): The `mid` of a segment of `<seg-source>`.
        definition (*optional*): That segment's `<sdl:seg>`.
    """

    unit: Any
    holder: Any
    content: InlineContent
    segment_id: str | None = None
    definition: Any = None

    @property
    def location(self) -> str:
        unit_id = self.unit.get("id")
        segment_id = self.segment_id or (None if self.holder is self.unit else self.holder.get("id"))
        if unit_id is None:
            return f"on line {self.holder.sourceline}"
        return unit_id if segment_id is None else f"{unit_id}/{segment_id}"

    def write_translation(self, translation: str | None, flags: tuple[str, ...]) -> None:
        content = None if translation is None else self.content.build_element(translation)
        if content is None:
            flags = tuple(dict.fromkeys([*flags, "placeholder"]))
        else:
            target = self._get_or_create_target()
            destination = target if self.segment_id is None else _get_or_create_segment(target, self.segment_id)
            destination[:] = list(content)
            destination.text = content.text
            self._mark_for_review(target, destination)
        if flags:
            add_note(self.unit, NOTE_AUTHOR, format_flag_note(flags))

    def _get_or_create_target(self) -> Any:
        source = self.holder.find("{*}source")
        segmented_source = self.holder.find("{*}seg-source")
        target = self.holder.find("{*}target")
        if target is None:
            target = create_element(source, "target")
            insert_after(source if segmented_source is None else segmented_source, target)
        if source.get(_XML_SPACE) and not target.get(_XML_SPACE):
            target.set(_XML_SPACE, source.get(_XML_SPACE))
        if self.segment_id is not None and not find_segments(target):
            target.text = segmented_source.text
            target[:] = [deepcopy(child) for child in segmented_source]
            for segment in find_segments(target).values():
                segment.text = None
                del segment[:]
        return target

    def _mark_for_review(self, target: Any, destination: Any) -> None:
        if self.holder is not self.unit:
            self.holder.attrib.update({"state": "translated", "subState": UNREVIEWED})
            rename_duplicate_ids(target)
        elif self.definition is not None:
            self.definition.attrib.update({"conf": "Draft", "origin": "mt", "origin-system": NOTE_AUTHOR})
        else:
            # The state is for the whole unit. The comments tell its new segments from its reviewed ones.
            others = [segment for segment in find_segments(target).values() if segment is not destination]
            has_marked_segments = any(segment.get("comment") == UNREVIEWED for segment in others)
            has_reviewed_segments = get_drop_reason(self.holder, target) is None and any(map(has_content, others))
            if has_marked_segments or has_reviewed_segments:
                destination.set("comment", UNREVIEWED)
            target.set("state", NEEDS_REVIEW)


class XliffDocument:
    """A `Document` for XLIFF files. New translations are marked for review, and have the source's inline elements."""

    def __init__(self, content: bytes, path: Path, encoding: str | None) -> None:
        if encoding:
            raise UserError(f"{path} is XML, which names its own encoding. Drop --encoding.")
        self._path = path
        self._tree = parse_xml(BytesIO(content), path)
        root_name = get_local_name(self._tree.getroot())
        if root_name != "xliff":
            raise UserError(f"{path} is not an XLIFF file: its root is <{root_name}>.")

    def _list_targets(self) -> list[Any]:
        return [target for holder in self._tree.iter(*_HOLDER_TAGS) for target in holder.findall("{*}target")]

    def get_target_locale(self) -> str | None:
        elements = self._tree.iter("{*}xliff", "{*}file")
        declared = (element.get("target-language") or element.get("trgLang") for element in elements)
        return next(filter(None, declared), None)

    def check_languages(self, locales: Locales) -> None:
        for source, target in dict.fromkeys(map(get_unit_languages, self._tree.iter(*_HOLDER_TAGS))):
            check_declared_languages(self._path, locales, source, target)
        target_language = self.get_target_locale()
        if target_language is None:
            targets = [target for target in self._list_targets() if has_content(target)]
            target_language = next(filter(None, (target.get(_XML_LANG) for target in targets)), None)
            target_language = target_language or detect_target_language(map(_get_text, targets), locales)
        check_declared_languages(self._path, locales, None, target_language)

    def merge(self, template: Self) -> None:
        merge_documents(self._tree.getroot(), template._tree.getroot(), self._path, template._path)

    def extract_messages(self, locales: Locales) -> list[tuple[Message, TranslationWriter]]:
        for element in self._tree.iter("{*}xliff", "{*}file"):
            for source_attribute, target_attribute in (("source-language", "target-language"), ("srcLang", "trgLang")):
                if element.get(source_attribute) and not element.get(target_attribute):
                    element.set(target_attribute, locales.target_tag)
        access_keys = AccessKeyDetector(map(_get_text, self._tree.iter("{*}source")))
        messages: list[tuple[Message, TranslationWriter]] = []
        for unit in list(self._tree.iter(*UNIT_TAGS)):
            gaps = [gap for gap in self._find_gaps(unit) if gap.content.has_text or is_translatable(gap.holder)]
            if gaps and not any(map(has_content, unit.findall("{*}target") + unit.findall("{*}segment/{*}target"))):
                for note in list_notes(unit):
                    if is_flag_note(note.text or ""):
                        remove_note(note)
            for gap in gaps:
                collapses_whitespace = not _preserves_whitespace(gap.holder.find("{*}source"))
                message = Message(
                    gap.location, gap.content.text, access_keys, collapses_whitespace=collapses_whitespace
                )
                messages.append((message, gap.write_translation))
        return messages

    def _find_gaps(self, unit: Any) -> Iterator[_Gap]:
        protected_spans: set[str] = set()
        holders = [unit] if get_local_name(unit) == "trans-unit" else unit.iterchildren("{*}segment", "{*}ignorable")
        for holder in holders:
            source = holder.find("{*}source")
            if source is None:
                continue
            target = holder.find("{*}target")
            content = InlineContent(source, self._path, is_translatable(holder), protected_spans)
            if get_local_name(holder) == "ignorable" or _has_lock_attribute(holder) or is_final(holder):
                continue
            is_open = not has_content(target) or _is_untranslated_copy(holder, source, target)
            source_segments = find_segments(holder.find("{*}seg-source"))
            target_segments = find_segments(target)
            if not source_segments and is_open:
                yield _Gap(unit, holder, content)
            if not is_open and not target_segments:
                continue
            definitions = get_segment_definitions(holder)
            for segment_id, segment in source_segments.items():
                definition = definitions.get(segment_id)
                is_segment_open = is_open or not has_content(target_segments.get(segment_id))
                if is_segment_open and not _is_segment_locked(definition):
                    content = InlineContent(segment, self._path, is_translatable(holder), protected_spans)
                    yield _Gap(unit, holder, content, segment_id, definition)

    def serialize(self) -> bytes:
        return etree.tostring(self._tree, encoding="UTF-8", xml_declaration=True) + b"\n"


def _get_or_create_segment(target: Any, segment_id: str) -> Any:
    segments = find_segments(target)
    if segment_id in segments:
        return segments[segment_id]
    source_segments = find_segments(target.getparent().find("{*}seg-source"))
    segment_ids = list(source_segments)
    later_ids = segment_ids[segment_ids.index(segment_id) :]
    segment = create_element(target, "mrk", dict(source_segments[segment_id].attrib))
    successor = next((segments[later_id] for later_id in later_ids if later_id in segments), None)
    if successor is None:
        target[-1].tail = target[-1].tail or " "
        target.append(segment)
    else:
        segment.tail = " "
        successor.addprevious(segment)
    return segment


def _get_text(element: Any) -> str:
    return "".join(element.itertext())


def _preserves_whitespace(element: Any) -> bool:
    settings = (ancestor.get(_XML_SPACE) for ancestor in (element, *element.iterancestors()))
    return next(filter(None, settings), None) == "preserve"


def _is_untranslated_copy(holder: Any, source: Any, target: Any) -> bool:
    """Return whether `target` is marked as untranslated, and holds a copy of `source` or only its codes."""
    return (
        _get_text(target).strip() in (_get_text(source).strip(), "") and get_drop_reason(holder, target) == UNTRANSLATED
    )


def _has_lock_attribute(element: Any) -> bool:
    values = (value for name, value in element.attrib.items() if name.rpartition("}")[2] == "locked")
    return any(value.lower() in ("true", "1", "yes", "locked") for value in values)


def _is_segment_locked(definition: Any) -> bool:
    return definition is not None and (
        _has_lock_attribute(definition) or definition.get("conf") in _CONFIRMED_IN_TRADOS
    )
