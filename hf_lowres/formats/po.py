"""gettext catalogs: PO files and their POT templates."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Self

from hf_lowres.corpus.readers.gettext import get_path_locale
from hf_lowres.errors import UserError
from hf_lowres.formats.access_keys import AccessKeyDetector
from hf_lowres.formats.document import NOTE_AUTHOR, Message, TranslationWriter, format_flag_note, is_flag_note
from hf_lowres.formats.format_strings import find_count_placeholder, is_valid_plural_form, list_arguments
from hf_lowres.formats.locales import Locales, check_declared_languages, detect_target_language
from hf_lowres.formats.po_merge import merge_catalogs
from hf_lowres.text.languages import (
    from_gettext_locale,
    get_base_language,
    is_widespread,
    parse_language,
    to_gettext_locale,
)
from hf_lowres.text.placeholders import find_placeholders
from hf_lowres.text.plurals import (
    ENGLISH_PLURAL_FORMS,
    choose_source_category,
    get_plural_forms_header,
    parse_plural_forms,
)
from hf_lowres.text.po import PoEntry, parse_po

# Messages that ask the translator for information instead of a translation.
_TRANSLATOR_MESSAGE_IDS = {"translator-credits", "translator_credits", "default:LTR"}
_TRANSLATOR_CONTEXTS = {"NAME OF TRANSLATORS", "EMAIL OF TRANSLATORS"}
_NOTE_PREFIX = f"# {NOTE_AUTHOR}: "


class PoDocument:
    """A `Document` for PO and POT files. New translations are fuzzy, and unedited entries keep their lines."""

    def __init__(self, content: bytes, path: Path, encoding: str | None) -> None:
        self._path = path
        self._catalog = parse_po(content, str(path), encoding)
        line_numbers: dict[tuple[str | None, str], int] = {}
        for entry in self._catalog.entries:
            if not entry.is_obsolete and line_numbers.setdefault(entry.key, entry.line_number) != entry.line_number:
                raise UserError(
                    f"{path}, line {entry.line_number}: the message is already defined on line "
                    f"{line_numbers[entry.key]}. Remove the duplicates with msguniq."
                )
        if not self._catalog.entries:
            raise UserError(f"{path} is not a valid gettext catalog: it has no msgid.")

    def _list_active_entries(self) -> list[PoEntry]:
        return [entry for entry in self._catalog.entries if not entry.is_header and not entry.is_obsolete]

    def get_target_locale(self) -> str | None:
        metadata = self._catalog.metadata
        return from_gettext_locale(metadata.get("Language", "")) or metadata.get("X-Poedit-Language") or None

    def check_languages(self, locales: Locales) -> None:
        target = self.get_target_locale() or self._infer_target_language(locales)
        check_declared_languages(self._path, locales, self._catalog.metadata.get("X-Source-Language"), target)

    def _infer_target_language(self, locales: Locales) -> str | None:
        team = self._catalog.metadata.get("Language-Team", "").partition("<")[0].strip()
        # A short or rare name, such as "Dev", is a team's own name that happens to be a language's too.
        team_language = parse_language(team) if len(team) > 3 else None
        if (
            team_language
            and is_widespread(team_language)
            and get_base_language(team_language) != get_base_language(locales.direction.src)
        ):
            return team
        translations = [text for entry in self._list_active_entries() for text in entry.translations.values() if text]
        if not translations:
            return None
        return detect_target_language(translations, locales) or get_path_locale(self._path)

    def merge(self, template: Self) -> None:
        merge_catalogs(self._catalog, template._catalog)

    def extract_messages(self, locales: Locales) -> list[tuple[Message, TranslationWriter]]:
        plural_forms = self._update_header(locales)
        entries = self._list_active_entries()
        access_keys = AccessKeyDetector(entry.values["msgid"] for entry in entries)
        messages: list[tuple[Message, TranslationWriter]] = []
        for entry in entries:
            context, message_id = entry.key
            if message_id in _TRANSLATOR_MESSAGE_IDS or context in _TRANSLATOR_CONTEXTS:
                continue
            gaps = list(_find_gaps(entry, plural_forms))
            if gaps:
                entry.comments = [line for line in entry.comments if not _is_note(line)]
            for keyword, text, samples in gaps:
                placeholder = find_count_placeholder(text) if samples else None
                count_samples = ((placeholder, samples),) if placeholder else ()
                message = Message(entry.line_number, text, access_keys, tuple(entry.flags), count_samples)
                messages.append((message, partial(_write_translation, entry, keyword)))
        return messages

    def _update_header(self, locales: Locales) -> list[tuple[int, ...]]:
        """Set the language, the charset and the plural rule, and return the sample numbers of each plural form."""
        catalog = self._catalog
        metadata = catalog.metadata
        is_template = not self.get_target_locale()
        if not metadata.get("Language"):
            catalog.set_metadata("Language", to_gettext_locale(locales.target_tag))
        if not re.search(r"(?i)charset=utf-8\b", metadata.get("Content-Type", "")):
            catalog.set_metadata("Content-Type", "text/plain; charset=UTF-8")
        if is_template and catalog.header:
            # Babel does not compile a catalog whose header is fuzzy.
            catalog.header.set_flags([flag for flag in catalog.header.flags if flag != "fuzzy"])

        plural_entries = [entry for entry in self._list_active_entries() if "msgid_plural" in entry.values]
        form_counts = {len(entry.translations) for entry in plural_entries if entry.is_translated}
        declared_forms = parse_plural_forms(metadata.get("Plural-Forms", ""))
        # The rule of a template is that of its source language.
        if declared_forms and (form_counts or not is_template):
            return declared_forms
        rule = get_plural_forms_header(locales.target_tag)
        if form_counts == {2} and len(parse_plural_forms(rule) or ()) != 2:
            # Without a rule, gettext has been selecting these two forms as in English.
            rule = ENGLISH_PLURAL_FORMS
        catalog.set_metadata("Plural-Forms", rule)
        return parse_plural_forms(rule) or []

    def serialize(self) -> bytes:
        return self._catalog.serialize()


def _find_gaps(entry: PoEntry, plural_forms: list[tuple[int, ...]]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yield the keyword of each empty translation, its source text, and numbers that select it if it is a plural."""
    singular = entry.values["msgid"]
    plural = entry.values.get("msgid_plural")
    if plural is None:
        if singular and not entry.is_translated:
            yield "msgstr", singular, ()
        return
    keywords = [f"msgstr[{index}]" for index in range(len(plural_forms))]
    for keyword, text in entry.translations.items():
        if not text and keyword not in keywords:
            entry.delete_value(keyword)
    singular_has_count = _list_placeholders(singular, entry.flags) == _list_placeholders(plural, entry.flags)
    singular_category = "one" if is_valid_plural_form(singular, plural, entry.flags) else "other"
    for keyword, numbers in zip(keywords, plural_forms, strict=True):
        if entry.values.get(keyword):
            continue
        if keyword not in entry.values:
            entry.set_value(keyword, "")
        category, samples = choose_source_category(
            numbers, lambda n: singular_category if n == 1 else "other", singular_has_count
        )
        yield keyword, singular if category == "one" else plural, samples


def _list_placeholders(text: str, flags: list[str]) -> object:
    return sorted(match[0] for match in find_placeholders(text)), list_arguments(text, flags)


def _is_note(line: str) -> bool:
    return line.startswith(_NOTE_PREFIX) and is_flag_note(line.removeprefix(_NOTE_PREFIX))


def _write_translation(entry: PoEntry, keyword: str, translation: str | None, flags: tuple[str, ...]) -> None:
    if translation is None and keyword != "msgstr":
        # msgfmt rejects an entry with only some of its plural forms.
        translation = entry.values["msgid_plural"]
    if translation is not None:
        entry.set_value(keyword, translation.replace("\0", ""))
        entry.mark_fuzzy()
    note = _NOTE_PREFIX + format_flag_note(flags)
    if flags and note not in entry.comments:
        entry.add_comment(note)
