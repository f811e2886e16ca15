"""Choosing, segment by segment, between the translations of two versions of an XLIFF unit."""

from collections import defaultdict, deque
from copy import deepcopy
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from lxml import etree

from hf_lowres.corpus.readers import UNTRANSLATED
from hf_lowres.corpus.readers.xliff import (
    NEEDS_REVIEW,
    UNREVIEWED,
    find_segments,
    get_drop_reason,
    get_segment_definitions,
    get_segment_drop_reasons,
)
from hf_lowres.corpus.readers.xml import get_local_name
from hf_lowres.corpus.versions import DATA_VERSION
from hf_lowres.formats.xliff_elements import append_child, create_element, has_content, insert_after, insert_before

_ANNOTATION_NAMES = ("mrk", "sm", "em")
_HOLDER_TAGS = ("{*}segment", "{*}ignorable")
_STATE_ATTRIBUTES = ("state", "subState", "approved")


class Rank(IntEnum):
    """The review status of a target. A higher one takes precedence."""

    EMPTY = 0
    UNTRANSLATED_COPY = 1
    UNREVIEWED = 2
    REVIEWED_COPY = 3
    REVIEWED = 4


@dataclass
class Segment:
    """A source and its target.

    Attributes:
        holder: The `<trans-unit>`, `<segment>` or `<ignorable>`.
        source: A `<source>`, or a `<mrk mtype="seg">` of `<seg-source>`.
        target (*optional*): The corresponding `<target>` or `<mrk>`.
        flaw (`str`, *optional*): `UNTRANSLATED` or `FUZZY`, by its state.
    """

    holder: Any
    source: Any
    target: Any
    flaw: str | None

    @property
    def key(self) -> tuple[str, str, str]:
        return get_local_name(self.holder), get_local_name(self.source), format_elements([self.source])

    @property
    def rank(self) -> Rank:
        if not has_content(self.target):
            return Rank.EMPTY
        is_copy = format_elements([self.source]) == format_elements([self.target])
        if self.flaw is None:
            return Rank.REVIEWED_COPY if is_copy else Rank.REVIEWED
        return Rank.UNTRANSLATED_COPY if is_copy and self.flaw == UNTRANSLATED else Rank.UNREVIEWED


def _format_content(element: Any) -> str:
    parts = [element.text or ""]
    for child in element:
        if get_local_name(child) in _ANNOTATION_NAMES:
            parts.append(_format_content(child))
        elif get_local_name(child):
            parts.append(
                f"<{get_local_name(child)} id={child.get('id')}>{_format_content(child)}</{get_local_name(child)}>"
            )
        parts.append(child.tail or "")
    return "".join(parts)


def format_elements(elements: list[Any]) -> str:
    """Return the text of `elements` with normalized whitespace, and with the name and id of each inline code."""
    return " ".join("".join(map(_format_content, elements)).split())


def _list_holders(unit: Any) -> list[Any]:
    return list(unit.iterchildren(*_HOLDER_TAGS)) if get_local_name(unit) == "unit" else [unit]


def _list_sides(unit: Any, name: str) -> list[Any]:
    return [side for holder in _list_holders(unit) for side in holder.iterchildren(f"{{*}}{name}")]


def format_side(unit: Any, name: str) -> str:
    """Return the text of `unit`'s elements called `name`, `source` or `target`, regardless of segmentation."""
    return format_elements(_list_sides(unit, name))


def list_segments(unit: Any) -> list[Segment]:
    """Return the segments of `unit`. In version 1.2, a unit whose target is not segmented is one segment."""
    segments = []
    for holder in _list_holders(unit):
        source = holder.find("{*}source")
        target = holder.find("{*}target")
        flaw = get_drop_reason(holder, target)
        source_marks = find_segments(holder.find("{*}seg-source"))
        target_marks = find_segments(target)
        if source_marks and (target_marks or not has_content(target)):
            flaws = get_segment_drop_reasons(holder, target, DATA_VERSION) if target_marks else {}
            for mid, mark in source_marks.items():
                segments.append(Segment(holder, mark, target_marks.get(mid), flaws.get(mid, flaw)))
        elif source is not None:
            segments.append(Segment(holder, source, target, flaw))
    return segments


def is_translated(unit: Any) -> bool:
    """Return whether `unit` has a target other than an untranslated copy of its source."""
    return any(segment.rank >= Rank.UNREVIEWED for segment in list_segments(unit))


def _rank_unit(segments: list[Segment]) -> tuple[Rank, Rank]:
    ranks = [segment.rank for segment in segments if get_local_name(segment.holder) != "ignorable"] or [Rank.EMPTY]
    return max(ranks), min(ranks)


def _choose_segment(existing: Segment, template: Segment) -> Segment:
    """Return the one with the higher rank, else `existing`, unless `template` has approved the same target."""
    if existing.rank != template.rank:
        return existing if existing.rank > template.rank else template
    has_same_target = existing.rank == Rank.EMPTY or format_elements([existing.target]) == format_elements(
        [template.target]
    )
    return template if has_same_target and is_final(template.holder) and not is_final(existing.holder) else existing


def is_final(holder: Any) -> bool:
    """Return whether the `<trans-unit>` or `<segment>` `holder` is approved or has a final state."""
    target = holder.find("{*}target")
    state = holder.get("state") or (None if target is None else target.get("state"))
    return holder.get("approved") == "yes" or state in ("final", "signed-off")


def _copy_state(donor: Any, holder: Any) -> None:
    """Copy the state attributes of `donor`, including those of extensions. A lock of `holder` stays."""
    for name in _STATE_ATTRIBUTES:
        holder.attrib.pop(name, None)
    for name, value in donor.attrib.items():
        is_extension = name.startswith("{") and not name.startswith("{http://www.w3.org/XML/")
        is_input_lock = name.endswith("}locked") and name in holder.attrib
        if name in _STATE_ATTRIBUTES or (is_extension and not is_input_lock):
            holder.set(name, value)


def _set_target(holder: Any, target: Any) -> None:
    """Make a copy of `target` the target of `holder`."""
    copy = deepcopy(target)
    old_target = holder.find("{*}target")
    if old_target is None:
        *_, source = holder.iterchildren("{*}source", "{*}seg-source")
        insert_after(source, copy)
    else:
        copy.tail = old_target.tail
        holder.replace(old_target, copy)


def _copy_target(donor: Any, holder: Any) -> None:
    _copy_state(donor, holder)
    if (target := donor.find("{*}target")) is not None:
        _set_target(holder, target)


def _copy_segmentation(donor: Any, unit: Any) -> None:
    """Replace the segments of `unit` with those of `donor`, which has the same source text."""
    if get_local_name(unit) == "unit":
        holders = _list_holders(unit)
        for donor_holder in _list_holders(donor):
            insert_before(holders[0], deepcopy(donor_holder))
        for holder in holders:
            unit.remove(holder)
        return
    if (segmented_source := donor.find("{*}seg-source")) is not None:
        for child in unit.findall("{*}seg-source") + unit.findall("{*}seg-defs"):
            unit.remove(child)
        insert_after(unit.find("{*}source"), deepcopy(segmented_source))
        for definitions in donor.iterchildren("{*}seg-defs"):
            append_child(unit, deepcopy(definitions))
    _copy_target(donor, unit)


def _copy_marks(donor: Any, unit: Any, winners: list[Segment], has_same_segments: bool) -> None:
    """Fill the target of `unit`, of version 1.2, with one of `winners` for each segment of its `<seg-source>`."""
    segmented_source = unit.find("{*}seg-source")
    source_marks = find_segments(segmented_source)
    definitions = get_segment_definitions(unit)
    donor_definitions = get_segment_definitions(donor)
    for mid, winner in zip(source_marks, winners, strict=True):
        donor_definition = donor_definitions.get(winner.source.get("mid"))
        if winner.holder is donor and mid in definitions and donor_definition is not None:
            definition = deepcopy(donor_definition)
            definition.attrib.update(
                {name: value for name, value in definitions[mid].items() if name in ("id", "locked")}
            )
            definition.tail = definitions[mid].tail
            definitions[mid].getparent().replace(definitions[mid], definition)
    has_same_ids = list(source_marks) == [winner.source.get("mid") for winner in winners]
    if has_same_segments and has_same_ids and all(winner.holder is donor for winner in winners):
        _copy_target(donor, unit)
        return
    target = deepcopy(segmented_source)
    target.tag = etree.QName(etree.QName(unit).namespace, "target").text
    for mark, winner in zip(find_segments(target).values(), winners, strict=True):
        has_translation = winner.rank >= Rank.UNREVIEWED
        mark.text = winner.target.text if has_translation else None
        mark[:] = map(deepcopy, winner.target) if has_translation else []
        if winner.rank == Rank.UNREVIEWED and not definitions:
            mark.set("comment", UNREVIEWED)
    if not definitions:
        target.set("state", NEEDS_REVIEW if any(winner.rank == Rank.UNREVIEWED for winner in winners) else "translated")
    _set_target(unit, target)


def _update_codes(unit: Any, codes: dict[tuple[str, str], dict[str, str]], donor: Any) -> None:
    """Set the attributes of `unit`'s inline codes to those in `codes`, and copy missing `<data>` from `donor`."""
    references: set[str] = set()
    for side in _list_sides(unit, "source") + _list_sides(unit, "seg-source") + _list_sides(unit, "target"):
        for code in side.iterdescendants(etree.Element):
            attributes = codes.get((get_local_name(code), code.get("id") or code.get("startRef")))
            if attributes is not None:
                code.attrib.clear()
                code.attrib.update(attributes)
            references.update(value for name, value in code.items() if name.startswith("dataRef"))
    references -= {data.get("id") for data in unit.iterfind("{*}originalData/{*}data")}
    for data in donor.iterfind("{*}originalData/{*}data"):
        if data.get("id") in references:
            if unit.find("{*}originalData") is None:
                insert_before(_list_holders(unit)[0], create_element(unit, "originalData"))
            append_child(unit.find("{*}originalData"), deepcopy(data))


def _index_codes(unit: Any) -> dict[tuple[str, str], dict[str, str]]:
    """Map the name and id of each inline code in `unit`'s source to its attributes, unless that id is ambiguous."""
    versions = defaultdict(list)
    for source in _list_sides(unit, "source"):
        for code in source.iterdescendants(etree.Element):
            if get_local_name(code) not in _ANNOTATION_NAMES:
                versions[get_local_name(code), code.get("id") or code.get("startRef")].append(dict(code.attrib))
    return {key: first for key, (first, *others) in versions.items() if all(other == first for other in others)}


def merge_targets(donor: Any, unit: Any) -> None:
    """Copy each target of `donor`, with its state, to the segment of `unit` that has its source and no better target.

    Args:
        donor (`lxml.etree._Element`): A unit of the existing output. It takes precedence at equal `Rank`.
        unit (`lxml.etree._Element`): A copy of the input's unit, which is updated in place.
    """
    codes = _index_codes(unit)
    segments = list_segments(unit)
    donor_segments = list_segments(donor)
    has_same_segments = [segment.key for segment in segments] == [segment.key for segment in donor_segments]
    if not has_same_segments and format_side(unit, "source") == format_side(donor, "source"):
        if is_translated(donor) and _rank_unit(donor_segments) >= _rank_unit(segments):
            _copy_segmentation(donor, unit)
    else:
        candidates: dict[tuple[str, str, str], deque[Segment]] = defaultdict(deque)
        for segment in donor_segments:
            candidates[segment.key].append(segment)
        winners = []
        for segment in segments:
            candidate = candidates[segment.key].popleft() if candidates[segment.key] else segment
            winners.append(_choose_segment(candidate, segment))
        replacements = [pair for pair in zip(segments, winners, strict=True) if pair[0] is not pair[1]]
        if replacements and get_local_name(segments[0].source) == "mrk":
            _copy_marks(donor, unit, winners, has_same_segments)
        else:
            for segment, winner in replacements:
                _copy_target(winner.holder, segment.holder)
        if not has_same_segments:
            for target in _list_sides(unit, "target"):
                target.attrib.pop("order", None)
    _update_codes(unit, codes, donor)


def mark_for_review(unit: Any) -> None:
    """Set the state of each translation in `unit` to that of a new one."""
    definitions = get_segment_definitions(unit)
    for segment in list_segments(unit):
        if segment.rank < Rank.UNREVIEWED:
            continue
        if get_local_name(segment.holder) == "segment":
            segment.holder.attrib.update({"state": "translated", "subState": UNREVIEWED})
        elif segment.source.get("mid") in definitions:
            definitions[segment.source.get("mid")].set("conf", "Draft")
        elif segment.holder is unit:
            unit.attrib.pop("approved", None)
            unit.find("{*}target").set("state", NEEDS_REVIEW)
            if get_local_name(segment.target) == "mrk":
                segment.target.set("comment", UNREVIEWED)
