"""Translating a file or a pipe."""

import json
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from hf_lowres.decoding.messages import is_failure, translate_messages
from hf_lowres.decoding.results import FlagSummary, TranslationResult
from hf_lowres.decoding.translator import Translator
from hf_lowres.errors import UserError
from hf_lowres.files import catch_write_errors, whole
from hf_lowres.formats.document import Message
from hf_lowres.formats.locales import Locales, is_same_language
from hf_lowres.formats.registry import FormatName, get_supported_format, parse_document, select_format
from hf_lowres.progress import create_progress_bar, log
from hf_lowres.text.icu import has_selector
from hf_lowres.text.languages import Direction, get_locale_tag, get_region, parse_language
from hf_lowres.text.lines import read_line_blocks
from hf_lowres.text.streams import MAX_WHOLE_BYTES, check_size, open_plain

_BLOCK_BYTES = 1 << 20
_MAX_DOCUMENT_LINES = 8000
_STANDARD_OUTPUT = Path("standard output")


@dataclass(frozen=True)
class FileOptions:
    """The options of `translate` that concern its input and output.

    Attributes:
        encoding (`str`, *optional*): Of the input.
        format_name (`str`, *optional*): Overrides the extension of the input.
        target_language (`str`, *optional*): As the user spelled it, which may include a region.
        as_json (`bool`): Whether to write one JSON object for each line or message.
        n_best (`int`): The maximum number of translations in each JSON object.
        parses_icu (`bool`): Whether a line of text that is an ICU message is translated branch by branch.
    """

    encoding: str | None = None
    format_name: FormatName | None = None
    target_language: str | None = None
    as_json: bool = False
    n_best: int = 1
    parses_icu: bool = True

    def __post_init__(self) -> None:
        if self.n_best < 1:
            raise UserError(f"--n-best must be at least 1, got {self.n_best}.")
        if self.n_best > 1 and not self.as_json:
            raise UserError(f"--n-best {self.n_best} requires --json, which has a field for the alternatives.")


def translate_file(
    load_translator: Callable[[], Translator],
    input_path: Path | None,
    output_path: Path | None,
    options: FileOptions | None = None,
) -> None:
    """Translate a file. Lines from a pipe are answered as they arrive.

    Args:
        load_translator (`Callable[[], Translator]`): Is called after the files have been validated.
        input_path (`Path` or `None`): `None` is standard input.
        output_path (`Path` or `None`): `None` is standard output. An existing catalog is merged with the input.
        options (`FileOptions`, *optional*): The format and the form of the output.
    """
    options = options or FileOptions()
    with ExitStack() as stack:
        reader: Any = stack.enter_context(open_plain(input_path)) if input_path else sys.stdin.buffer
        format_name = select_format(input_path, options.format_name)
        name = input_path or Path("standard input")
        # With --json, the output is a catalog only if it has a catalog extension.
        is_json_only = options.as_json and (output_path is None or get_supported_format(output_path) != format_name)
        if output_path and (format_name == "text" or is_json_only):
            _check_can_overwrite(output_path, reader)
        if format_name == "text":
            _translate_text(load_translator, reader, name, output_path, options)
            return
        content = _read_whole(reader, name)
    job = _DocumentJob(format_name, content, name, None if is_json_only else output_path, options)
    with open_output(output_path) as writer:
        records = job.translate(load_translator())
        job.check_output_unchanged()
        _write(writer, output_path, records if is_json_only else job.document.serialize())
    if options.as_json and not is_json_only:
        _write(sys.stdout.buffer, None, records)


def _check_can_overwrite(output_path: Path, reader: Any) -> None:
    if not output_path.is_file():
        return
    if os.path.samestat(os.fstat(reader.fileno()), output_path.stat()):
        raise UserError(f"{output_path} is the input too, and would be lost. Choose another output file.")
    if get_supported_format(output_path) != "text" and output_path.stat().st_size:
        raise UserError(
            f"{output_path} is a catalog, and would be overwritten with lines of text. Choose another output file, "
            "or give the format of the input with --format."
        )


def _read_existing_output(output_path: Path | None) -> bytes:
    if output_path is None or not output_path.is_file():
        return b""
    with open_plain(output_path) as reader:
        return _read_whole(reader, output_path)


def _read_whole(reader: Any, name: Path) -> bytes:
    content = b"".join(islice(iter(lambda: reader.read(_BLOCK_BYTES), b""), MAX_WHOLE_BYTES // _BLOCK_BYTES + 1))
    check_size(name, len(content), MAX_WHOLE_BYTES)
    return content


def _resolve_locales(translator: Translator, spellings: Iterable[str | None]) -> Locales:
    """Take the region from the first of `spellings` that is a regional code of the model's target language."""
    direction = Direction(translator.src_lang, translator.tgt_lang)
    for spelling in filter(None, spellings):
        if parse_language(spelling) and get_region(spelling) and is_same_language(direction.tgt, spelling):
            return Locales(direction, get_locale_tag(spelling))
    return Locales(direction, direction.tgt)


class _DocumentJob:
    """The input document and any existing output, which are parsed before the model loads."""

    def __init__(
        self, format_name: FormatName, content: bytes, input_path: Path, output_path: Path | None, options: FileOptions
    ) -> None:
        self._input_path = input_path
        self._output_path = output_path
        self._options = options
        self._template = parse_document(format_name, content, input_path, options.encoding)
        self._existing_content = _read_existing_output(output_path)
        self.document = self._template
        if output_path and self._existing_content.strip() and self._existing_content != content:
            try:
                self.document = parse_document(format_name, self._existing_content, output_path, None)
            except UserError as error:
                raise UserError(f"Cannot merge into the existing output, which is left unchanged: {error}") from error

    def translate(self, translator: Translator) -> bytes:
        """Fill in `document`, and return the JSON lines of its new translations if they are requested."""
        if translator.window:
            raise UserError(
                f"--documents is for running text, and the messages of {self._input_path} stand apart. Leave it out."
            )
        path_spellings: list[str] = []
        if self._output_path:
            # As in `messages.pt-BR.xlf` and `pt_BR/LC_MESSAGES/app.po`.
            path_spellings = [*self._output_path.name.split("."), *reversed(self._output_path.parts[-3:-1])]
        declared_spellings = [self.document.get_target_locale(), self._template.get_target_locale()]
        # The path of a new output states its locale. An existing output declares its own.
        spellings = (
            [*declared_spellings, *path_spellings] if self._existing_content else [*path_spellings, *declared_spellings]
        )
        locales = _resolve_locales(translator, [self._options.target_language, *spellings])
        self._template.check_languages(locales)
        if self.document is not self._template:
            self.document.check_languages(locales)
            self.document.merge(self._template)
        extracted = self.document.extract_messages(locales)
        messages = [message for message, _ in extracted]
        with create_progress_bar("Translating", None, " segments") as progress:
            results = translate_messages(translator, messages, locales, self._options.n_best, progress)
        for (_, write_translation), result in zip(extracted, results, strict=True):
            write_translation(None if is_failure(result) else result.text, result.flags)
        has_line_numbers = all(isinstance(message.location, int) for message in messages)
        summary = FlagSummary("line" if has_line_numbers else "unit")
        for message, result in zip(messages, results, strict=True):
            summary.add(message.location, result.flags)
        summary.log()
        if not self._options.as_json:
            return b""
        return "".join(map(_format_record, (message.location for message in messages), results)).encode()

    def check_output_unchanged(self) -> None:
        if _read_existing_output(self._output_path) != self._existing_content:
            raise UserError(
                f"{self._output_path} was modified during the translation, and is left as it is now. "
                "Run the same command again."
            )


def _format_record(location: int | str, result: TranslationResult) -> str:
    record = {"line" if isinstance(location, int) else "id": location, **result.to_dict()}
    text = json.dumps(record, ensure_ascii=False)
    # Some readers of JSON lines also end a line at these.
    return text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029") + "\n"


def _translate_text(
    load_translator: Callable[[], Translator], reader: Any, name: Path, output_path: Path | None, options: FileOptions
) -> None:
    total = None
    if stat.S_ISREG(os.fstat(reader.fileno()).st_mode):
        # A first pass gives the ETA, and finds invalid bytes before the model loads.
        position = reader.tell()
        total = sum(map(len, read_line_blocks(reader, str(name), options.encoding)))
        reader.seek(position)
    summary = FlagSummary()
    with open_output(output_path) as writer:
        translator = load_translator()
        is_interactive = reader.isatty()
        if is_interactive:
            log.info("Type %s text, and end with Ctrl-D.", translator.src_lang)
        blocks = read_line_blocks(reader, str(name), options.encoding)
        first_line_number = 1
        with create_progress_bar(
            "Translating", total, " lines", show=not is_interactive and not writer.isatty()
        ) as progress:
            for lines in _group_documents(blocks) if translator.window else blocks:
                output_lines = []
                results = _translate_lines(translator, lines, first_line_number, options, progress)
                for line_number, result in enumerate(results, first_line_number):
                    summary.add(line_number, result.flags)
                    output_lines.append(_format_record(line_number, result) if options.as_json else f"{result.text}\n")
                _write(writer, output_path, "".join(output_lines).encode())
                first_line_number += len(lines)
    summary.log()


def _translate_lines(
    translator: Translator, lines: list[str], first_line_number: int, options: FileOptions, progress: Any
) -> Iterator[TranslationResult]:
    messages = {
        index: Message(first_line_number + index, line)
        for index, line in enumerate(lines)
        if options.parses_icu and has_selector(line)
    }
    if not messages:
        return translator.stream_segments(lines, options.n_best, progress=progress)
    locales = _resolve_locales(translator, [options.target_language])
    message_results = iter(translate_messages(translator, list(messages.values()), locales, options.n_best))
    progress.update(len(messages))
    other_lines = [line for index, line in enumerate(lines) if index not in messages]
    other_results = translator.stream_segments(other_lines, options.n_best, progress=progress)
    return (next(message_results if index in messages else other_results) for index in range(len(lines)))


def _group_documents(blocks: Iterable[list[str]]) -> Iterator[list[str]]:
    """Yield the same lines in blocks that end on a blank line, unless a document is very long."""
    buffered: list[str] = []
    for lines in blocks:
        buffered += lines
        new_ends = range(len(buffered), len(buffered) - len(lines), -1)
        end = next((index for index in new_ends if not buffered[index - 1].strip()), 0)
        if not end and len(buffered) > _MAX_DOCUMENT_LINES:
            end = len(buffered)
        if end:
            yield buffered[:end]
            del buffered[:end]
    yield buffered


def _write(writer: BinaryIO, output_path: Path | None, content: bytes) -> None:
    with catch_write_errors(output_path or _STANDARD_OUTPUT):
        writer.write(content)
        writer.flush()


@contextmanager
def open_output(output_path: Path | None) -> Iterator[BinaryIO]:
    """Open `output_path` so that it is written atomically, or standard output if it is `None`."""
    if output_path is None:
        yield sys.stdout.buffer
    elif output_path.exists() and not output_path.is_file():
        # A device or a named pipe, which must not be replaced by a file.
        with catch_write_errors(output_path), output_path.open("wb") as stream:
            yield stream
    else:
        with whole(output_path.resolve()) as partial, partial.open("wb") as stream:
            yield stream
