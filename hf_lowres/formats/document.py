"""The interface between a file format and the code that translates its messages."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from hf_lowres.formats.access_keys import AccessKeyDetector
from hf_lowres.formats.locales import Locales

NOTE_AUTHOR = "hf-lowres"


@dataclass(frozen=True)
class Message:
    """A text to translate.

    Attributes:
        location (`int` or `str`): Its line number or id.
        text (`str`): With inline codes as `<g1>words</g1>` and `<x2/>`.
        access_keys (`AccessKeyDetector`, *optional*): Set if the text may contain an access key.
        format_flags (`tuple[str, ...]`): gettext's flags for its format string syntax, such as `c-format`.
        count_samples (`tuple[tuple[str, tuple[int, ...]], ...]`):
            For a plural form: each placeholder of a count, with numbers that select this form.
        collapses_whitespace (`bool`): Whether a line break followed by indentation is only source formatting.
    """

    location: int | str
    text: str
    access_keys: AccessKeyDetector | None = None
    format_flags: tuple[str, ...] = ()
    count_samples: tuple[tuple[str, tuple[int, ...]], ...] = ()
    collapses_whitespace: bool = False


# Stores a translation and its flags in the document. `None` leaves the message untranslated, with a note.
TranslationWriter = Callable[[str | None, tuple[str, ...]], None]


class Document(Protocol):
    """A parsed file. Its methods are called in the order of their definition."""

    def __init__(self, content: bytes, path: Path, encoding: str | None) -> None:
        """Parse `content`, or raise a `UserError` that names `path`."""

    def check_languages(self, locales: Locales) -> None:
        """Raise a `UserError` if the document is in other languages than `locales`."""

    def get_target_locale(self) -> str | None:
        """Return the target locale that the document declares."""

    def merge(self, template: Self) -> None:
        """Add the messages of `template`, keeping all translations and comments of this document."""

    def extract_messages(self, locales: Locales) -> list[tuple[Message, TranslationWriter]]:
        """Declare `locales` in the document's metadata, and return the messages that lack a translation."""

    def serialize(self) -> bytes:
        """Return the file's new content."""


def format_flag_note(flags: tuple[str, ...]) -> str:
    """Return the note for the reviewer of a translation that has `flags`."""
    return f"Check this translation: {', '.join(flags)}"


def is_flag_note(text: str) -> bool:
    """Return whether `text` was returned by `format_flag_note`, and has not been edited."""
    return re.fullmatch(r"Check this translation: [a-z_]+(?:, [a-z_]+)*", text) is not None
