"""Choosing a file's format by its extension."""

from importlib import import_module
from pathlib import Path
from typing import Literal

from hf_lowres.errors import UserError
from hf_lowres.formats.document import Document
from hf_lowres.text.streams import get_format_suffix, strip_compression_suffix

FormatName = Literal["text", "po", "xliff"]

# The module and the class of each format. They are imported lazily, to keep startup fast for text files.
_DOCUMENT_CLASSES = {"po": ("po", "PoDocument"), "xliff": ("xliff", "XliffDocument")}
_UNSUPPORTED_EXTENSIONS = {
    "JSON": ".json .jsonl .ndjson .json5 .arb .xcstrings .ipynb",
    "Markdown": ".md .markdown .mdx",
    "HTML": ".html .htm .xhtml",
    "CSV": ".csv",
    "TSV": ".tsv",
    "SubRip": ".srt",
    "WebVTT": ".vtt",
    "SubStation Alpha": ".ass .ssa",
    "USFM": ".usfm .sfm .usx",
    "Word": ".docx .doc .rtf",
    "Excel": ".xlsx .xlsm .xls",
    "PowerPoint": ".pptx .ppt",
    "OpenDocument": ".odt .ods .odp",
    "YAML": ".yaml .yml",
    "TOML": ".toml",
    "INI": ".ini",
    "XML": ".xml .resx .plist .stringsdict .svg .dita .idml .lift",
    "TMX": ".tmx",
    "TBX": ".tbx",
    "Qt Linguist": ".ts",
    "Apple strings": ".strings",
    "Java properties": ".properties",
    "Fluent": ".ftl",
    "compiled gettext": ".mo .gmo",
    "LaTeX": ".tex",
    "reStructuredText": ".rst",
    "AsciiDoc": ".adoc",
    "PDF": ".pdf",
    "EPUB": ".epub",
    "Parquet": ".parquet",
    "ZIP": ".zip",
}


def get_supported_format(path: Path) -> FormatName:
    """Return the format that the extension of `path` names; `text` for any other extension."""
    extension = get_format_suffix(path)
    if extension in (".po", ".pot"):
        return "po"
    return "xliff" if extension.endswith(("xlf", "xliff")) else "text"


def select_format(path: Path | None, format_name: FormatName | None) -> FormatName:
    """Return the format in which to translate a file.

    Args:
        path (`Path` or `None`): The input file, or `None` for standard input.
        format_name (`str` or `None`): The value of `--format`, which overrides the extension.

    Raises:
        `UserError`: If the file is compressed, or its extension is that of an unsupported structured format.
    """
    if path is None:
        return format_name or "text"
    if strip_compression_suffix(path) != path:
        raise UserError(f"{path} is compressed. Unpack it, or pipe its text in.")
    if format_name:
        return format_name
    for name, extensions in _UNSUPPORTED_EXTENSIONS.items():
        if get_format_suffix(path) in extensions.split():
            raise UserError(
                f"{path}: the {name} format ({get_format_suffix(path)}) is not supported, and translating it "
                "line by line would corrupt it. Convert it to XLIFF or PO. If it is plain text, pass --format text."
            )
    return get_supported_format(path)


def parse_document(format_name: FormatName, content: bytes, path: Path, encoding: str | None) -> Document:
    """Parse a file.

    Args:
        format_name (`str`): Any format but `text`.
        content (`bytes`): The file's content.
        path (`Path`): The file, for error messages.
        encoding (`str` or `None`): The value of `--encoding`.
    """
    module_name, class_name = _DOCUMENT_CLASSES[format_name]
    return getattr(import_module(f"hf_lowres.formats.{module_name}"), class_name)(content, path, encoding)
