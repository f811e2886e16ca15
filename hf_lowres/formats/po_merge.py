"""Merging a gettext template into an existing catalog, without losing a translation or a comment."""

import re
from collections import defaultdict
from copy import deepcopy

from hf_lowres.formats.format_strings import is_valid_plural_form, list_arguments
from hf_lowres.text.plurals import parse_plural_forms
from hf_lowres.text.po import PoEntry, PoFile, format_field


def merge_catalogs(catalog: PoFile, template: PoFile) -> None:
    """Update `catalog` in place. Its entries all stay, in their order, also those that `template` lacks.

    Args:
        catalog (`PoFile`): The existing output. Its translations take precedence, unless they are fuzzy and the
            input's are not. The other translation stays as a comment.
        template (`PoFile`): The input. Each new entry is inserted after the entry that precedes it here.
    """
    plural_rule = template.metadata.get("Plural-Forms", "")
    catalog_forms = parse_plural_forms(catalog.metadata.get("Plural-Forms", ""))
    has_same_plural_rule = catalog_forms in (None, parse_plural_forms(plural_rule))
    # An active entry takes precedence over an obsolete one with the same key.
    existing_entries = {entry.key: entry for entry in sorted(catalog.entries, key=lambda e: not e.is_obsolete)}
    new_entries: defaultdict[int | None, list[PoEntry]] = defaultdict(list)
    predecessor = id(catalog.header) if catalog.header else None
    for entry in template.entries:
        existing = existing_entries.get(entry.key)
        if entry.is_header:
            continue
        entry = deepcopy(entry)
        if "msgid_plural" in entry.values and entry.is_translated:
            if not has_same_plural_rule:
                _move_translations_to_comments(entry)
            elif catalog_forms is None and plural_rule:
                catalog.set_metadata("Plural-Forms", plural_rule)
        if existing is None:
            if not entry.comments or entry.comments[0].strip():
                entry.comments.insert(0, "")
            new_entries[predecessor].append(entry)
        elif not entry.is_obsolete:
            if not existing.is_obsolete:
                predecessor = id(existing)
            _update_entry(existing, entry)
    if catalog.header:
        new_entries[id(catalog.header)][:0] = new_entries.pop(None, [])
    merged = new_entries[None]
    if merged and catalog.entries:
        catalog.entries[0].comments.insert(0, "")
    for entry in catalog.entries:
        merged += [entry, *new_entries[id(entry)]]
    catalog.entries = merged
    trailing_lines = set(catalog.trailing_lines)
    catalog.trailing_lines += [line for line in template.trailing_lines if line.strip() and line not in trailing_lines]


def _move_translations_to_comments(entry: PoEntry) -> None:
    for keyword, text in entry.translations.items():
        if text:
            for line in format_field(f"previous {keyword}", text):
                entry.add_comment(f"# {line}")
            entry.set_value(keyword, "")


def _reactivate_entry(entry: PoEntry) -> None:
    entry.is_obsolete = False
    entry.comments = [re.sub(r"^#~\|", "#|", line) for line in entry.comments]
    for lines in entry.field_lines.values():
        lines[:] = [line.lstrip().removeprefix("#~").lstrip() for line in lines]


def _update_plural(entry: PoEntry, template_entry: PoEntry) -> None:
    """Handle a `msgid_plural` that was changed, added or removed. It is not part of an entry's key."""
    plural = template_entry.values.get("msgid_plural")
    old_plural = entry.values.get("msgid_plural")
    if plural == old_plural or not entry.is_translated:
        return
    flags = entry.flags + template_entry.flags
    if plural is None or old_plural is None or list_arguments(plural, flags) != list_arguments(old_plural, flags):
        # msgfmt would reject the translations.
        _move_translations_to_comments(entry)
    else:
        entry.set_value("msgid_plural", plural)
        entry.mark_fuzzy()


def _rank_entry(entry: PoEntry) -> tuple[bool, bool, bool]:
    return entry.is_translated, "fuzzy" not in entry.flags, all(entry.translations.values())


def _merge_flags(entry: PoEntry, template_entry: PoEntry) -> list[str]:
    """Return the flags of both entries except `fuzzy`. Of `c-format` and `no-c-format`, the template's is kept."""
    flags = {re.sub("^(?:no|possible)-", "", flag): flag for flag in entry.flags + template_entry.flags}
    return [flag for flag in flags.values() if flag != "fuzzy"]


def _has_valid_directives(entry: PoEntry) -> bool:
    flags = entry.flags
    translations = filter(None, entry.translations.values())
    if "msgid_plural" in entry.values:
        return all(is_valid_plural_form(text, entry.values["msgid_plural"], flags) for text in translations)
    return all(list_arguments(text, flags) == list_arguments(entry.values["msgid"], flags) for text in translations)


def _update_entry(entry: PoEntry, template_entry: PoEntry) -> None:
    was_obsolete = entry.is_obsolete
    if was_obsolete:
        _reactivate_entry(entry)
    _update_plural(entry, template_entry)
    winner, loser = entry, template_entry
    if not entry.is_translated or _rank_entry(template_entry) > _rank_entry(entry):
        winner, loser = template_entry, entry
    if loser.translations != winner.translations:
        _move_translations_to_comments(loser)
    flags = _merge_flags(entry, template_entry)
    has_new_flags = not set(flags) <= set(winner.flags)
    if "fuzzy" in winner.flags:
        flags.insert(0, "fuzzy")
    if winner is template_entry:
        for keyword in entry.values:
            entry.move_inline_comments(keyword)
        entry.values = template_entry.values
        entry.field_lines = template_entry.field_lines
    if set(flags) != set(entry.flags):
        entry.set_flags(flags)
    if (was_obsolete or has_new_flags) and not _has_valid_directives(entry):
        entry.mark_fuzzy()

    # References are generated from the source code, so that the template's replace the catalog's.
    references = [line for line in template_entry.comments if line.startswith("#:")]
    if references and references != [line for line in entry.comments if line.startswith("#:")]:
        entry.comments = [line for line in entry.comments if not line.startswith("#:")]
    for line in template_entry.comments:
        if line.startswith(("# ", "#.", "#:")) and line not in entry.comments:
            entry.add_comment(line)
