"""Reader of gettext catalogs, as source (PO) or compiled (MO)."""

import gettext
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import polib

from hf_lowres.corpus.readers import FUZZY, OBSOLETE, UNTRANSLATED, Request, Row
from hf_lowres.errors import UserError, summarize_error
from hf_lowres.files import create_temporary_directory
from hf_lowres.text.languages import find_direction_in_name, from_gettext_locale
from hf_lowres.text.po import PoEntry, decode_catalog, parse_po, unescape_string
from hf_lowres.text.streams import get_format_suffix, read_bytes

# Replaces the backslash of an escape sequence that polib does not decode, such as `\033`.
_BACKSLASH = "\U000f005c"
_MASKED_ESCAPES = re.compile(f"(?:{_BACKSLASH}(?:[0-3]?[0-7]{{1,2}}|x[0-9a-fA-F]{{2}}|a))+")


def get_path_locale(path: Path) -> str:
    """Return the locale that a `path` such as `de.po` or `de/LC_MESSAGES/app.po` names, or an empty string."""
    name = path.parents[1].name if path.parent.name == "LC_MESSAGES" else path.name.split(".")[0]
    is_locale = re.fullmatch(r"[a-z]{2}([_-][A-Za-z]{2,4})?", name) and not find_direction_in_name(name)
    return name if is_locale else ""


def _mask_escapes(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: match[0] if match[1] in '\\ntrvbf"' else _BACKSLASH + match[1], text)


def _decode_masked_escapes(text: str) -> str:
    decoded = _MASKED_ESCAPES.sub(lambda match: unescape_string(match[0].replace(_BACKSLASH, "\\")), text)
    return decoded.replace(_BACKSLASH, "")


def _parse_with_polib(path: Path, encoding: str | None) -> tuple[dict[str, str], list[PoEntry]]:
    """Return the header fields and the entries of an MO file, or of a PO file in data version 1."""
    content = read_bytes(path)
    is_compiled = get_format_suffix(path) == ".mo"
    if not is_compiled:
        content = _mask_escapes(decode_catalog(content, str(path), encoding)).encode()
    with create_temporary_directory() as directory:
        copy_path = Path(directory, "catalog")
        copy_path.write_bytes(content)
        try:
            messages = polib.mofile(str(copy_path)) if is_compiled else polib.pofile(str(copy_path), encoding="utf-8")
        except (OSError, ValueError, struct.error) as error:
            cause = summarize_error(error).replace(f"{copy_path} ", "")
            raise UserError(f"{path} is not a valid gettext catalog: {cause}.") from error
    entries = []
    for index, message in enumerate(messages, 1):
        values = {"msgid": message.msgid}
        if message.msgstr_plural:
            values["msgid_plural"] = message.msgid_plural
            values |= {f"msgstr[{form}]": text for form, text in message.msgstr_plural.items()}
        else:
            values["msgstr"] = message.msgstr
        values = {keyword: _decode_masked_escapes(text) for keyword, text in values.items()}
        entry = PoEntry(getattr(message, "linenum", None) or index, values=values, is_obsolete=bool(message.obsolete))
        entry.set_flags(getattr(message, "flags", []))
        entries.append(entry)
    return messages.metadata, entries


def _get_singular_index(plural_forms: str) -> int:
    """Return the index of the form for 1, which in Arabic is not the first. `plural_forms` may lack `nplurals`."""
    expression = re.search(r"\bplural\s*=([^;]+)", plural_forms)
    try:
        return gettext.c2py(expression[1].strip())(1) if expression else 0
    except (ValueError, ZeroDivisionError):
        return 0


def _extract_pairs(entry: PoEntry, singular_keyword: str) -> list[tuple[str, str]]:
    if "msgid_plural" not in entry.values:
        return [(entry.values["msgid"], entry.values["msgstr"])]
    forms = sorted(entry.translations.items())
    pairs = [
        (entry.values["msgid" if keyword == singular_keyword else "msgid_plural"], text) for keyword, text in forms
    ]
    if len(forms) == 1:
        pairs.append((entry.values["msgid_plural"], forms[0][1]))
    return pairs


def read_gettext(path: Path, request: Request) -> Iterator[Row]:
    """Yield a row for each message of the catalog at `path`, and for each plural form, in `request`'s direction."""
    # polib accepts malformed entries that `parse_po` rejects, and runs of data version 1 have trained on them.
    if get_format_suffix(path) == ".mo" or request.data_version == 1:
        metadata, entries = _parse_with_polib(path, request.encoding)
    else:
        catalog = parse_po(read_bytes(path), str(path), request.encoding)
        metadata = catalog.metadata
        entries = [entry for entry in catalog.entries if not entry.is_header]
    locale = from_gettext_locale(metadata.get("Language") or get_path_locale(path))
    source_side, target_side = request.require_sides(path, metadata.get("X-Source-Language"), locale)
    singular_index = _get_singular_index(metadata.get("Plural-Forms", ""))
    for entry in entries:
        for pair in _extract_pairs(entry, f"msgstr[{singular_index}]"):
            if entry.is_obsolete:
                drop_reason = OBSOLETE
            elif (source_side, target_side) == (0, 0):
                drop_reason = None
            elif not pair[1].strip():
                drop_reason = UNTRANSLATED
            else:
                drop_reason = FUZZY if "fuzzy" in entry.flags else None
            yield Row(entry.line_number, pair[source_side], pair[target_side], drop_reason)
