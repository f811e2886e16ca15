"""Readers of translation memories (TMX) and termbases (TBX), whose entries hold any number of languages."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import islice, product
from operator import itemgetter
from pathlib import Path
from typing import Any

from hf_lowres.corpus.readers import OBSOLETE, UNTRANSLATED, LanguageMismatchError, Request, Row
from hf_lowres.corpus.readers.xml import extract_inline_text, get_local_name, get_xml_language, iterate_elements
from hf_lowres.text.languages import find_same_script_languages
from hf_lowres.text.streams import open_bytes

_INLINE_CODE_NAMES = {"bpt", "ept", "it", "ph", "ut", "sc", "ec"}
_MAX_PAIRS_PER_ENTRY = 1000
# A line number, and the `(text, is_obsolete)` variants by language label.
_Entry = tuple[int, dict[str, list[tuple[str, bool]]]]


class _TermStatus(IntEnum):
    PREFERRED = 0
    UNSPECIFIED = 1
    ADMITTED = 2
    REJECTED = 3


# TBX's `administrativeStatus` and `normativeAuthorization`, TBX-Min's `termStatus`, and tool-specific status fields.
_STATUS_CATEGORY = re.compile("status|normativeAuthorization", re.IGNORECASE)
_STATUS_VALUES = {
    _TermStatus.PREFERRED: re.compile("preferred|standardized|legal|regulated", re.IGNORECASE),
    _TermStatus.ADMITTED: re.compile("admitted|proposed", re.IGNORECASE),
    _TermStatus.REJECTED: re.compile(
        "deprecated|superseded|obsolete|not.?recommended|forbidden|rejected|do.?not.?use", re.IGNORECASE
    ),
}


def read_tmx(path: Path, request: Request) -> Iterator[Row]:
    """Pair each source variant of a translation unit with each of its target variants."""

    def iterate_entries() -> Iterator[_Entry]:
        with open_bytes(path) as stream:
            for unit in iterate_elements(stream, path, "tu"):
                texts = defaultdict(list)
                for variant in unit.iterchildren("{*}tuv"):
                    segment = next(variant.iterchildren("{*}seg"), None)
                    text = extract_inline_text(segment, path, _INLINE_CODE_NAMES)
                    texts[get_xml_language(variant)].append((text, False))
                yield unit.sourceline, texts

    return _extract_rows(iterate_entries(), request, path)


def read_tbx(path: Path, request: Request) -> Iterator[Row]:
    """Pair each source term of a concept with each target term, preferred terms first. Rejected terms are obsolete."""

    def iterate_entries() -> Iterator[_Entry]:
        with open_bytes(path) as stream:
            for concept in iterate_elements(stream, path, "termEntry", "conceptEntry"):
                terms = defaultdict(list)
                for section in concept.iter("{*}langSet", "{*}langSec"):
                    for term in section.iter("{*}term"):
                        status = _read_term_status(term, request.data_version)
                        text = extract_inline_text(term, path, _INLINE_CODE_NAMES)
                        terms[get_xml_language(section)].append((text, status))
                if request.data_version > 1:
                    for variants in terms.values():
                        variants.sort(key=itemgetter(1))
                texts = {
                    label: [(text, status is _TermStatus.REJECTED) for text, status in variants]
                    for label, variants in terms.items()
                }
                yield concept.sourceline, texts

    return _extract_rows(iterate_entries(), request, path)


def _read_term_status(term: Any, data_version: int) -> _TermStatus:
    """Read the sibling notes of the element `term`. Of several statuses, the least favorable applies."""
    statuses = []
    for note in term.getparent().iter():
        name = get_local_name(note).lower()
        value = (note.text or "").strip()
        if name.endswith(("termnote", "status")) and value.startswith(("deprecated", "superseded")):
            return _TermStatus.REJECTED
        if data_version > 1 and name and _STATUS_CATEGORY.search(f"{name} {note.get('type', '')}"):
            statuses += [status for status, pattern in _STATUS_VALUES.items() if pattern.match(value)]
    return max(statuses, default=_TermStatus.UNSPECIFIED)


def _extract_rows(entries: Iterable[_Entry], request: Request, path: Path) -> Iterator[Row]:
    # By the language labels of an entry, those that match the source and those that match the target.
    label_matches: dict[tuple[str, ...], list[list[str]]] = {}
    for line_number, texts in entries:
        labels = tuple(texts)
        if labels not in label_matches:
            source_labels, target_labels = (find_same_script_languages(code, labels) for code in request.direction)
            # For en-US to en-GB, a single English variant must not serve as both sides.
            if source_labels == target_labels and not request.is_monolingual:
                target_labels = []
            label_matches[labels] = [source_labels, target_labels]
        sources, targets = (
            [variant for label in side_labels for variant in texts[label]] or [("", False)]
            for side_labels in label_matches[labels]
        )
        pairs = zip(sources, targets, strict=True) if request.is_monolingual else product(sources, targets)
        for (source, source_is_obsolete), (target, target_is_obsolete) in islice(pairs, _MAX_PAIRS_PER_ENTRY):
            drop_reason = None
            if source_is_obsolete or target_is_obsolete:
                drop_reason = OBSOLETE
            elif not (source.strip() and target.strip()):
                drop_reason = UNTRANSLATED
            yield Row(line_number, source, target, drop_reason)
    if label_matches and not any(map(all, label_matches.values())):
        declared = ", ".join(sorted({label or "no language" for labels in label_matches for label in labels}))
        raise LanguageMismatchError(
            f"{path} has {declared}, and no entry with {' and '.join(request.direction)}. Check `src` and `tgt`."
        )
