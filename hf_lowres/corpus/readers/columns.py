"""Detection of the source and target among the columns of a table or the fields of a record."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from hf_lowres.corpus.readers import OTHER_LANGUAGES, Request, Row
from hf_lowres.errors import UserError
from hf_lowres.text.languages import find_closest_languages, parse_language

_SOURCE_WORDS = {"source", "src", "original", "msgid"}
_TARGET_WORDS = {"target", "tgt", "trg", "translation", "translated", "msgstr"}
_ROLE_WORDS = (_SOURCE_WORDS, _TARGET_WORDS)
_GENERIC_WORDS = {
    "text",
    "texts",
    "sentence",
    "sentences",
    "string",
    "segment",
    "term",
    "terms",
    "word",
    "words",
    "phrase",
}
_METADATA_TITLES = {
    "",
    "#",
    "id",
    "no",
    "nr",
    "key",
    "index",
    "number",
    "note",
    "notes",
    "comment",
    "comments",
    "context",
}
_WORD_BREAK = re.compile(r"[\s_.:()\[\]-]+|(?<=[a-z]{2})(?=[A-Z][a-z])")
_MAX_TITLE_LENGTH = 40


class AmbiguousColumnsError(UserError):
    """The source and target columns of a table cannot be determined."""


@dataclass(frozen=True)
class Columns:
    """The 0-based indices of the columns that hold a pair.

    Args:
        source (`int`):
            Column of the source text.
        target (`int`):
            Column of the target text.
        languages (`tuple[int, ...]`, *optional*):
            The two columns in which each row declares its source and target language.
    """

    source: int
    target: int
    languages: tuple[int, ...] = ()

    def extract_row(self, line_number: int, cells: Sequence[str], request: Request, sheet: str = "") -> Row:
        """Return the pair in `cells`, oriented to the direction of `request`. A missing cell is empty."""
        column_count = len(cells)
        texts = (
            cells[self.source] if self.source < column_count else "",
            cells[self.target] if self.target < column_count else "",
        )
        if not self.languages:
            return Row(line_number, *texts, None, sheet)
        sides = _find_sides_cached(request, *(cells[index] if index < column_count else "" for index in self.languages))
        source_side, target_side = sides or (0, 1)
        return Row(line_number, texts[source_side], texts[target_side], None if sides else OTHER_LANGUAGES, sheet)


_find_sides_cached = lru_cache(256)(Request.find_sides)


@lru_cache(1024)
def _split_title(title: str) -> list[str]:
    """Return the case-folded words of `title`, without generic words unless it has no others."""
    words = [word.casefold() for word in _WORD_BREAK.split(title) if word]
    return [word for word in words if word not in _GENERIC_WORDS] or words


@lru_cache(1024)
def _find_language_label(title: str) -> str | None:
    """Return the language label in a title such as `de-DE`, `German`, `text_de` or `Target (German)`."""
    words = [word for word in _split_title(title) if word not in _SOURCE_WORDS | _TARGET_WORDS]
    return next(filter(parse_language, [title, "-".join(words), " ".join(words)]), None)


def _match_by_language(titles: Sequence[str], code: str) -> list[int]:
    """`id` and `no` are row numbers, unless every title is a language and no other title matches `code`."""
    labels = [_find_language_label(title) or "" for title in titles]
    unambiguous_labels = ["" if label.lower() in ("id", "no") else label for label in labels]
    for candidates in (unambiguous_labels, labels if all(labels) else []):
        if matches := find_closest_languages(code, candidates):
            return [index for index, label in enumerate(candidates) if label in matches]
    return []


def _extract_titles(header: Sequence[str]) -> list[str]:
    # A sentence may start with the name of a language, so long cells are not treated as titles.
    return [title.strip(' "\ufeff') if len(title) <= _MAX_TITLE_LENGTH else "?" for title in header]


def _match_by_role(titles: Sequence[str], role_words: set[str], *suffixes: str) -> list[int]:
    """Return the indices of the titles that consist of one of `role_words`, and one of `suffixes` if there are any."""
    return [
        index
        for index, words in enumerate(map(_split_title, titles))
        if words and words[0] in role_words and " ".join(words[1:]) in (suffixes or [""])
    ]


def normalize_title(title: object) -> str:
    return " ".join(str(title).replace("_", " ").casefold().split())


def find_columns(header: Sequence[str], request: Request, location: str) -> Columns | None:
    """Match column titles against `request.columns`, the requested languages, or words such as `source`.

    Args:
        header (`Sequence[str]`):
            A candidate header row.
        request (`Request`):
            Reader options.
        location (`str`):
            Name of the table, for error messages.

    Returns:
        `Columns` or `None`: `None` unless `header` identifies both columns.
    """
    if request.columns:
        names = list(map(normalize_title, header))
        name_matches = [
            [index for index, name in enumerate(names) if name == requested]
            for requested in map(normalize_title, request.columns)
        ]
        return _select_columns(name_matches, header, request, location)
    titles = _extract_titles(header)
    language_matches = [_match_by_language(titles, code) for code in request.direction]
    role_matches = [
        _match_by_role(titles, _GENERIC_WORDS if request.is_monolingual else words) for words in _ROLE_WORDS
    ]
    if request.data_version > 1 and role_matches[1] and not role_matches[0]:
        role_matches[0] = _match_by_role(titles, {"text", "sentence"})
    language_columns = [
        matches[0] for words in _ROLE_WORDS if (matches := _match_by_role(titles, words, "lang", "language", "locale"))
    ]
    if len(language_columns) == 2 and not all(language_matches):
        source_columns, target_columns = (_match_by_role(titles, words) for words in _ROLE_WORDS)
        if source_columns and target_columns:
            return Columns(source_columns[0], target_columns[0], tuple(language_columns))
    # Language titles take precedence: next to one, a `Source` column may hold the provenance of a sentence.
    return _select_columns(language_matches if any(language_matches) else role_matches, header, request, location)


def infer_columns(header: Sequence[str], request: Request, location: str) -> Columns | None:
    """Resolve a header that names one requested language, and has exactly one candidate column for the other.

    Args:
        header (`Sequence[str]`):
            A first row for which `find_columns` returns `None`.
        request (`Request`):
            Reader options.
        location (`str`):
            Name of the table, for error messages.

    Returns:
        `Columns` or `None`: `None` if the row is not a header.
    """
    titles = _extract_titles(header)
    source_matches, target_matches = (_match_by_language(titles, code) for code in request.direction)
    language_labels = {index: label for index, title in enumerate(titles) if (label := _find_language_label(title))}
    if not (source_matches or target_matches):
        # A word list may start with `the die`, both of which are three-letter language codes.
        if len([label for label in language_labels.values() if len(label) != 3]) > 1:
            raise create_ambiguous_columns_error(location, header, request)
        return None
    matched_index = (source_matches or target_matches)[0]
    candidates = [
        index
        for index, title in enumerate(titles)
        if index != matched_index and " ".join(_split_title(title)) not in _METADATA_TITLES
    ]
    has_role = any(_match_by_role(titles, words) for words in _ROLE_WORDS)
    # A short lowercase code such as `en`, next to an arbitrary word, may be an entry of a word list.
    is_title = has_role or len(titles[matched_index]) > 3 or titles[matched_index].isupper()
    if len(candidates) != 1 or candidates[0] in language_labels or not is_title or request.is_monolingual:
        raise create_ambiguous_columns_error(location, header, request)
    return Columns(matched_index, candidates[0]) if source_matches else Columns(candidates[0], matched_index)


def _select_columns(matches: list[list[int]], header: Sequence[str], request: Request, location: str) -> Columns | None:
    source_indices, target_indices = matches
    if not source_indices or not target_indices:
        return None
    is_same_column = source_indices == target_indices and not request.is_monolingual
    if len(source_indices) > 1 or len(target_indices) > 1 or is_same_column:
        titles = [header[index] for index in dict.fromkeys(source_indices + target_indices)]
        raise create_ambiguous_columns_error(location, titles, request)
    return Columns(source_indices[0], target_indices[0])


def get_numbered_columns(request: Request, location: str) -> Columns | None:
    """Return the columns if `request.columns` consists of 1-based indices. Errors name the table `location`."""
    if not request.columns or not all(str(column).isdecimal() for column in request.columns):
        return None
    source_index, target_index = (int(column) - 1 for column in request.columns)
    if min(source_index, target_index) < 0 or (source_index == target_index and not request.is_monolingual):
        raise UserError(
            f"{location}: `columns` must be two different columns, counted from 1, got {list(request.columns)}."
        )
    return Columns(source_index, target_index)


def create_ambiguous_columns_error(location: str, header: Sequence[str], request: Request) -> AmbiguousColumnsError:
    """Create the error for the table `location`, whose `header` does not identify the columns of `request`."""
    expected = " and ".join(map(str, dict.fromkeys(request.columns or request.direction)))
    titles = ", ".join(repr(cell[:30]) for cell in header[:12])
    example = "COLUMN" if request.is_monolingual else "[SOURCE, TARGET]"
    return AmbiguousColumnsError(
        f"{location}: cannot tell which of the columns {titles} hold {expected}. "
        f"Add a header with the languages, or set the column titles or numbers: {{path: FILE, columns: {example}}}."
    )
