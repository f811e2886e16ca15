"""Reader of XLIFF 1.2 and 2."""

import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from hf_lowres.corpus.readers import FUZZY, OTHER_LANGUAGES, UNTRANSLATED, Request, Row
from hf_lowres.corpus.readers.xml import extract_inline_text, get_local_name, iterate_elements
from hf_lowres.text.alphabet import UNSPACED
from hf_lowres.text.streams import get_format_suffix, open_bytes

XLIFF_FORMATS = (".xlf", ".xliff", ".sdlxliff", ".mxliff", ".mqxliff")
# The element that contains one source and its target, in version 1.2 and in version 2.
UNIT_NAMES = ("trans-unit", "segment")
INLINE_CODE_NAMES = {"bpt", "ept", "it", "ph", "x", "bx", "ex", "sc", "ec"}
# Version 2 has no standard state for a translation that awaits review.
UNREVIEWED = "hf-lowres:needs-review"
NEEDS_REVIEW = "needs-review-translation"
_SPACED_LETTER = re.compile(rf"[^\W{UNSPACED}]")
# In the type, id or native code of a standalone code that stands for markup instead of a value.
_MARKUP_TYPES = ("lb", "pb", "image", "fmt", "x-br", "x-img", "x-html-br", "x-html-img")
_MARKUP_ID = re.compile(r"(?:START|CLOSE|TAG)_|LINE_BREAK|HORIZONTAL_RULE")
# Phrase writes its inline codes as text.
_PHRASE_CODES = re.compile(r"\{\w{1,3}[>}]|<\w{1,3}\}")


def get_unit_languages(unit: Any) -> tuple[str | None, str | None]:
    """Return the source and target language that the ancestors of `unit` declare."""
    for ancestor in unit.iterancestors("{*}file", "{*}xliff"):
        for names in (("source-language", "target-language"), ("srcLang", "trgLang")):
            if ancestor.get(names[0]):
                return ancestor.get(names[0]), ancestor.get(names[1])
    return None, None


def is_translatable(unit: Any) -> bool:
    return next(filter(None, (ancestor.get("translate") for ancestor in (unit, *unit.iterancestors()))), "yes") != "no"


def get_drop_reason(unit: Any, target: Any) -> str | None:
    """Return the drop reason that the state of `unit` and its `target` element implies, or `None`."""
    if target is None or not is_translatable(unit):
        return UNTRANSLATED
    state = target.get("state") or unit.get("state") or ""
    if state in ("new", "needs-translation", "initial"):
        return UNTRANSLATED
    is_suggestion = not state and target.get("state-qualifier") in ("fuzzy-match", "mt-suggestion", "leveraged-mt")
    return FUZZY if is_suggestion or state.startswith("needs-") or unit.get("subState") == UNREVIEWED else None


def find_segments(element: Any) -> dict[str, Any]:
    """Return the XLIFF 1.2 segment markers inside `element`, by `mid`."""
    marks = () if element is None else element.iter("{*}mrk")
    return {mark.get("mid"): mark for mark in marks if mark.get("mtype") == "seg"}


def get_segment_definitions(unit: Any) -> dict[str, Any]:
    """Return the `<sdl:seg>` elements of `unit`, in which Trados stores the state of each segment, by `mid`."""
    return {definition.get("id", "").replace(" ", "_x0020_"): definition for definition in unit.iter("{*}seg")}


def get_segment_drop_reasons(unit: Any, target: Any, data_version: int) -> dict[str, str | None]:
    """Return the drop reasons of the segments that have a segment-level state, by `mid`."""
    drop_reasons: dict[str, str | None] = {}
    is_new = {mid: segment.get("comment") == UNREVIEWED for mid, segment in find_segments(target).items()}
    if any(is_new.values()) and target.get("state") == NEEDS_REVIEW:
        drop_reasons = {mid: FUZZY if is_new[mid] else None for mid in is_new}
    for mid, definition in get_segment_definitions(unit).items():
        if definition.get("conf") == "Draft":
            drop_reasons[mid if data_version > 1 else definition.get("id")] = FUZZY
    return drop_reasons


def _is_value(code: Any) -> bool:
    """Return whether a standalone code takes the position of a word, and is not a line break, an image or a tag."""
    native_code = code.text or code.get("equiv-text") or code.get("disp") or ""
    code_type = code.get("ctype") or code.get("type")
    code_name = code.get("equiv") or code.get("id") or ""
    if code_type in _MARKUP_TYPES or native_code.startswith(("<", "\\n", "\n")) or _MARKUP_ID.match(code_name):
        return False
    previous = code.getprevious()
    before = (code.getparent().text if previous is None else previous.tail) or ""
    if previous is not None and not before:
        before = "".join(previous.itertext()) if get_local_name(previous) not in ("", *INLINE_CODE_NAMES) else ""
    after = code.tail or ""
    return not _SPACED_LETTER.match(before[-1:]) and not _SPACED_LETTER.match(after[:1])


def _replace_values(sides: tuple[Any, Any]) -> None:
    """Replace each code that stands for a run-time value with a placeholder, which is the same on both sides."""
    codes = [code for side in sides if side is not None for code in side.iter("{*}x", "{*}ph")]
    value_ids = dict.fromkeys(code.get("id") for code in codes if _is_value(code))
    if not value_ids:
        return
    text = "".join(part for side in sides if side is not None for part in side.itertext())
    used_placeholders = set(re.findall(r"\{\d+\}", text))
    unused_placeholders = (placeholder for n in count() if (placeholder := f"{{{n}}}") not in used_placeholders)
    placeholders = dict(zip(value_ids, unused_placeholders, strict=False))
    for code in codes:
        code_id = code.get("id")
        if code_id in placeholders:
            code.clear(keep_tail=True)
            code.tag = "value"
            code.text = placeholders[code_id]


def read_xliff(path: Path, request: Request) -> Iterator[Row]:
    """Yield a row for each unit or segment of the XLIFF file at `path`, in `request`'s direction."""
    sides_by_languages: dict[tuple[str | None, str | None], tuple[int, int] | None] = {}
    with open_bytes(path) as stream:
        for unit in iterate_elements(stream, path, *UNIT_NAMES):
            if (languages := get_unit_languages(unit)) not in sides_by_languages:
                sides_by_languages[languages] = request.find_sides(*languages)
            children = {get_local_name(child): child for child in unit}
            target = children.get("target")
            sides = sides_by_languages[languages]
            sources, targets = find_segments(children.get("seg-source")), find_segments(target)
            pairs = {mid: (source, targets.get(mid)) for mid, source in sources.items() if targets}
            segment_drop_reasons = get_segment_drop_reasons(unit, target, request.data_version) if pairs else {}
            unit_drop_reason = get_drop_reason(unit, target)
            source_side, target_side = sides or (0, 1)
            for mid, pair in (pairs or {"": (children.get("source"), target)}).items():
                if request.data_version > 1:
                    _replace_values(pair)
                texts = [extract_inline_text(element, path, INLINE_CODE_NAMES) for element in pair]
                if not sides:
                    drop_reason: str | None = OTHER_LANGUAGES
                elif not texts[1].strip() or unit_drop_reason == UNTRANSLATED:
                    drop_reason = UNTRANSLATED
                else:
                    drop_reason = segment_drop_reasons.get(mid, unit_drop_reason)
                if get_format_suffix(path) == ".mxliff":
                    texts = [_PHRASE_CODES.sub("", text) for text in texts]
                yield Row(
                    unit.sourceline, texts[source_side], texts[target_side], None if sides == (0, 0) else drop_reason
                )
    if sides_by_languages and not any(sides_by_languages.values()):
        request.require_sides(path, *next(iter(sides_by_languages)))
