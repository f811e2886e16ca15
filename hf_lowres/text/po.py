"""The syntax of gettext PO files. An entry keeps its lines, so one that is not edited is written back unchanged."""

import re
from dataclasses import dataclass, field

from hf_lowres.errors import UserError
from hf_lowres.text.lines import decode_bytes

_LINE_WIDTH = 79
_DECLARED_CHARSET = re.compile(rb'^(?:msgstr +)?"(?:[^\n]*\\n)?Content-Type:[^\n\\]*charset=(?!CHARSET)([\w-]+)', re.M)
_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"')
_FIELD_LINE = re.compile(
    rf"(msgctxt|msgid_plural|msgid|msgstr(?:\[[0-9]\])?)?\s*((?:{_STRING.pattern}\s*)+)(?P<comment>#.*)?"
)
_ESCAPE = re.compile(r"((?:\\[0-3]?[0-7]{1,2}|\\x[0-9a-fA-F]{2})+)|\\(.)")
_UNESCAPED = {"n": "\n", "t": "\t", "r": "\r", "v": "\v", "b": "\b", "f": "\f", "a": "\a", '"': '"', "\\": "\\"}
_ESCAPED = {code: f"\\{code:03o}" for code in range(32)}
_ESCAPED |= {ord(character): f"\\{letter}" for letter, character in _UNESCAPED.items()}
_PREVIOUS_KEYWORDS = {
    "msgctxt": ("",),
    "msgid": ("", "msgctxt"),
    "msgid_plural": ("msgid",),
    "msgstr": ("msgid",),
}


@dataclass
class PoEntry:
    """One message.

    Attributes:
        line_number (`int`): Of its first line.
        comments (`list[str]`): The lines before its first keyword, as written, blank lines included.
        values (`dict[str, str]`): The unescaped value of each keyword, such as `msgid` or `msgstr[0]`.
        field_lines (`dict[str, list[str]]`): The lines of each keyword, as written.
        is_obsolete (`bool`): Whether its keywords are commented out with `#~`.
    """

    line_number: int = 0
    comments: list[str] = field(default_factory=list)
    values: dict[str, str] = field(default_factory=dict)
    field_lines: dict[str, list[str]] = field(default_factory=dict)
    is_obsolete: bool = False

    @property
    def key(self) -> tuple[str | None, str]:
        return self.values.get("msgctxt"), self.values["msgid"]

    @property
    def is_header(self) -> bool:
        return self.key == (None, "") and not self.is_obsolete

    @property
    def translations(self) -> dict[str, str]:
        return {keyword: value for keyword, value in self.values.items() if keyword.startswith("msgstr")}

    @property
    def is_translated(self) -> bool:
        return any(self.translations.values())

    @property
    def flags(self) -> list[str]:
        lines = [line[2:] for line in self.comments if line.startswith("#,")]
        return [flag.strip() for line in lines for flag in line.split(",") if flag.strip()]

    def set_flags(self, flags: list[str]) -> None:
        """Replace the `#,` comment with one that lists `flags`."""
        if flags != self.flags:
            self.comments = [line for line in self.comments if not line.startswith("#,")]
            if flags:
                self.add_comment("#, " + ", ".join(dict.fromkeys(flags)))

    def mark_fuzzy(self) -> None:
        if "fuzzy" not in self.flags:
            self.set_flags(["fuzzy", *self.flags])

    def add_comment(self, line: str) -> None:
        """Insert a comment `line`, which starts with `#`, in gettext's order of comment types."""
        index = len(self.comments)
        while index and _rank_comment(self.comments[index - 1]) > _rank_comment(line):
            index -= 1
        self.comments.insert(index, line)

    def move_inline_comments(self, keyword: str) -> None:
        """Copy the comments that follow the strings of `keyword` to `comments`, before its lines are replaced."""
        for line in self.field_lines.get(keyword, []):
            match = _FIELD_LINE.fullmatch(line.strip())
            if match and match["comment"]:
                self.add_comment(f"# {match['comment'][1:].strip()}")

    def set_value(self, keyword: str, value: str) -> None:
        """Set the unescaped `value` of `keyword`, and format its lines."""
        self.move_inline_comments(keyword)
        self.values[keyword] = value
        self.field_lines[keyword] = format_field(keyword, value)

    def delete_value(self, keyword: str) -> None:
        """Remove `keyword` and its lines."""
        del self.values[keyword]
        del self.field_lines[keyword]

    def get_lines(self) -> list[str]:
        keywords = sorted(self.field_lines)  # Their alphabetical order is also the order of the grammar.
        return self.comments + [line for keyword in keywords for line in self.field_lines[keyword]]


@dataclass
class PoFile:
    """The entries of a file, the lines after its last entry, and its line terminator."""

    entries: list[PoEntry]
    trailing_lines: list[str]
    newline: str = "\n"

    @property
    def header(self) -> PoEntry | None:
        return next((entry for entry in self.entries if entry.is_header), None)

    @property
    def metadata(self) -> dict[str, str]:
        lines = self.header.values.get("msgstr", "").split("\n") if self.header else []
        return {name.strip(): value.strip() for name, colon, value in (line.partition(":") for line in lines) if colon}

    def set_metadata(self, name: str, value: str) -> None:
        """Set the header field `name` to `value`. A missing header entry is created."""
        if self.metadata.get(name) == value:
            return
        header = self.header
        if header is None:
            header = PoEntry()
            header.set_value("msgid", "")
            if self.entries:
                self.entries[0].comments.insert(0, "")
            self.entries.insert(0, header)
        lines = [line for line in header.values.get("msgstr", "").split("\n") if line]
        names = [line.partition(":")[0].strip() for line in lines]
        index = names.index(name) if name in names else len(lines)
        lines[index : index + 1] = [f"{name}: {value}"]
        header.set_value("msgstr", "".join(f"{line}\n" for line in lines))

    def serialize(self) -> bytes:
        lines = [line for entry in self.entries for line in entry.get_lines()] + self.trailing_lines
        return "".join(line + self.newline for line in lines).encode()


def _rank_comment(line: str) -> int:
    return {"#.": 1, "#:": 2, "#,": 3, "#|": 4, "#~": 4}.get(line[:2], 0)


def format_field(keyword: str, value: str) -> list[str]:
    """Return the lines of a `keyword` and its unescaped `value`, broken after newlines and, if long, after spaces."""
    single_line = f'{keyword} "{value.translate(_ESCAPED)}"'
    if "\n" not in value[:-1] and len(single_line) <= _LINE_WIDTH:
        return [single_line]
    lines = [""]
    for word in re.findall(r"[^ \n]*[ \n]|[^ \n]+", value):
        escaped = word.translate(_ESCAPED)
        if lines[-1] and len(lines[-1]) + len(escaped) > _LINE_WIDTH - 2:
            lines.append("")
        lines[-1] += escaped
        if word.endswith("\n"):
            lines.append("")
    return [f'{keyword} ""', *(f'"{line}"' for line in lines if line)]


def _unescape(match: re.Match[str]) -> str:
    if match[1]:
        return match[1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
    return _UNESCAPED.get(match[2], match[2])


def unescape_string(text: str) -> str:
    """Decode the escape sequences in `text`, the content of a string literal."""
    return _ESCAPE.sub(_unescape, text)


def decode_catalog(content: bytes, name: str, encoding: str | None) -> str:
    """Decode `content` by the charset in its header, or else by `encoding`. `name` is for error messages."""
    declared = _DECLARED_CHARSET.search(content[:100_000])
    if not declared:
        return decode_bytes(content, name, encoding)
    charset = declared[1].decode()
    try:
        return decode_bytes(content, name, charset)
    except UserError as error:
        raise UserError(f"{name} is not {charset} text, as its header says. Correct the header.") from error


def _can_follow(keyword: str, previous_keyword: str) -> bool:
    if keyword.startswith("msgstr["):
        return previous_keyword.startswith(("msgid_plural", "msgstr["))
    return previous_keyword in _PREVIOUS_KEYWORDS[keyword]


def parse_po(content: bytes, name: str, encoding: str | None = None) -> PoFile:
    """Parse a PO or POT file.

    Args:
        content (`bytes`): The file's content.
        name (`str`): The file's name, for error messages.
        encoding (`str`, *optional*): Used if the header declares no charset. Defaults to UTF-8.

    Raises:
        `UserError`: With the number of the first invalid line.
    """
    text = decode_catalog(content, name, encoding)
    lines = [line.rstrip("\r") for line in text.split("\n" if "\n" in text else "\r")]
    if not lines[-1]:
        lines.pop()
    entries: list[PoEntry] = []
    strings: list[dict[str, list[str]]] = []
    pending_comments: list[str] = []
    keyword = ""
    for line_number, line in enumerate(lines, 1):
        code = line.strip()
        is_obsolete = code.startswith("#~")
        match = _FIELD_LINE.fullmatch(code.removeprefix("#~").lstrip())
        if not match and code[:1] in ("", "#"):
            pending_comments.append(line)
            continue
        if match and match[1] in ("msgctxt", "msgid") and (not keyword or keyword.startswith("msgstr")):
            blank_count = next((i for i, comment in enumerate(pending_comments) if comment.strip()), None)
            first_line = line_number if blank_count is None else line_number - len(pending_comments) + blank_count
            entries.append(PoEntry(first_line, pending_comments, is_obsolete=is_obsolete))
            strings.append({})
            pending_comments = []
            keyword = ""
        if not match or not entries or (match[1] and (match[1] in strings[-1] or not _can_follow(match[1], keyword))):
            raise UserError(f"{name} is not a valid gettext catalog: syntax error on line {line_number}.")
        keyword = match[1] or keyword
        strings[-1].setdefault(keyword, []).extend(_STRING.findall(match[2]))
        entries[-1].comments.extend(comment for comment in pending_comments if comment.strip())
        entries[-1].field_lines.setdefault(keyword, []).append(line)
        pending_comments = []
    if entries and not keyword.startswith("msgstr"):
        raise UserError(
            f"{name} is not a valid gettext catalog: the entry on line {entries[-1].line_number} has no msgstr."
        )
    for entry, entry_strings in zip(entries, strings, strict=True):
        entry.values = {key: unescape_string("".join(parts)) for key, parts in entry_strings.items()}
    return PoFile(entries, pending_comments, "\r\n" if "\r\n" in text else "\n")
