"""Hard wraps: line breaks inside a sentence, which are removed for translation and inserted again afterwards."""

import unicodedata
from bisect import bisect_left
from dataclasses import dataclass

import regex

from hf_lowres.formats.rewrites import Rewrite, keep_text
from hf_lowres.text.placeholders import find_placeholders, remove_placeholders

# In columns. A line of this width may have been broken for its length alone.
_FULL_LINE_WIDTH = 40
# A narrower line in lower case may be an item of a list.
_PROSE_LINE_WIDTH = 30
# Before a capitalized word, a narrower line may be a complete sentence without final punctuation.
_PARAGRAPH_LINE_WIDTH = 60
# English words that rarely end a sentence.
_FUNCTION_WORD = regex.compile(
    r"an?|the|and|n?or|but|of|to|for|from|with|by|at|as|into|than|that|if|when|is|are|your|its"
)
_IDEOGRAPH = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
_SENTENCE_END = regex.compile(r"(?r)[\p{Sentence_Terminal}:：…][\p{Pe}\p{Pf}\"']{0,3}\Z")
# A list item, a command-line option, or the label of a field.
_ITEM_START = regex.compile(
    r"[-*•–+]\s|--?\w|\(?(?:\d{1,3}|\p{L})[.)]\s|\S{1,12} [-=] |(?:[^\s:]{1,30} ){0,2}[^\s:]{1,30}:\s"
)
_COLUMN_GAP = regex.compile(r"(?<=\S)(?:\t|(?<![.!?]) {2}| {3})")
_BREAK_OPPORTUNITY = regex.compile(rf"(?<=[^ ]) ++(?![?!:;»])|(?<={_IDEOGRAPH}|[、。，])(?={_IDEOGRAPH})")
_UNSPACED_JOINT = regex.compile(rf"(?:{_IDEOGRAPH}|[、。，]){_IDEOGRAPH}")


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _get_indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _is_continuation(previous_line: str, line: str, max_width: int, collapses_whitespace: bool) -> bool:
    """Return whether `line` continues the sentence of `previous_line`, in a message that is `max_width` wide."""
    previous = previous_line.strip()
    current = line.strip()
    if not previous or not current or _SENTENCE_END.search(previous) or _ITEM_START.match(current):
        return False
    if collapses_whitespace and _get_indentation(line):
        return True
    if _COLUMN_GAP.search(current):
        return False
    indentation_change = len(_get_indentation(line)) - len(_get_indentation(previous_line))
    if _COLUMN_GAP.search(previous):
        # The last column of a table row continues with a hanging indent.
        return indentation_change > 0
    if previous.startswith(("-", "\\")) and indentation_change > len("- "):
        # A command or an option, with its description below it.
        return False
    previous_words = remove_placeholders(previous).split()
    current_text = remove_placeholders(current).strip()
    if not previous_words or not current_text:
        return False
    previous_width = _measure_width(previous_line)
    if current[0].islower() or current_text[0].islower():
        is_prose = not previous[0].islower() or _SENTENCE_END.search(current) or previous.endswith(",")
        return previous_width >= _PROSE_LINE_WIDTH or (len(previous.split()) > 1 and bool(is_prose))
    # A name, a number or a script without case.
    if previous.endswith((",", "、", "，")):
        return True
    next_word_width = _measure_width(current.split()[0])
    is_full = previous_width + next_word_width >= 0.85 * max_width
    ends_in_lowercase_word = len(previous_words) > 2 and previous_words[-1].islower() and previous[-1].isalpha()
    if current[0].isupper() and not _FUNCTION_WORD.fullmatch(previous_words[-1]):
        return is_full and previous_width >= _PARAGRAPH_LINE_WIDTH and previous[-1].isalnum()
    if ends_in_lowercase_word and _SENTENCE_END.search(current) and len(current.split()) <= 3:
        return True
    min_width = _PROSE_LINE_WIDTH if ends_in_lowercase_word else _FULL_LINE_WIDTH
    return is_full and previous_width >= min_width and previous[-1].isalnum()


@dataclass
class _Paragraph:
    """Consecutive lines that are joined for translation."""

    lines: list[str]

    def join_lines(self) -> str:
        if len(self.lines) == 1:
            return self.lines[0]
        parts = [self.lines[0].rstrip()]
        for line in map(str.strip, self.lines[1:]):
            is_hyphenated = parts[-1].endswith("-") and parts[-1][-2:-1].isalpha()
            is_unspaced = _UNSPACED_JOINT.fullmatch(parts[-1][-1] + line[0])
            parts.append(line if is_hyphenated or is_unspaced else f" {line}")
        return "".join(parts)

    def wrap_translation(self, translation: str) -> str:
        """Break `translation` into as many lines as the source has, or into more if those would be too wide."""
        if len(self.lines) == 1:
            return translation
        indentation = _get_indentation(self.lines[1])
        newline = "\r\n" if self.lines[0].endswith("\r") else "\n"
        words = _split_words(translation.rstrip())
        max_width = max(_FULL_LINE_WIDTH, *map(_measure_width, self.lines))
        # A paragraph of full lines is filled; a short one, such as a label, gets lines of equal width.
        width = max_width
        if max_width == _FULL_LINE_WIDTH or len(_fill_lines(words, max_width, indentation)) < len(self.lines):
            width = bisect_left(
                range(max_width), True, key=lambda limit: len(_fill_lines(words, limit, indentation)) <= len(self.lines)
            )
        trailing_whitespace = self.lines[-1][len(self.lines[-1].rstrip()) :]
        return newline.join(_fill_lines(words, width, indentation)) + trailing_whitespace


def _split_words(text: str) -> list[tuple[str, int]]:
    """Split after each break opportunity outside placeholders. Each word has its width without trailing spaces."""
    inside_placeholders = {
        index for match in find_placeholders(text) for index in range(match.start() + 1, match.end())
    }
    ends = [match.end() for match in _BREAK_OPPORTUNITY.finditer(text) if match.end() not in inside_placeholders]
    words = [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]
    return [(word, _measure_width(word.rstrip(" "))) for word in words]


def _fill_lines(words: list[tuple[str, int]], max_width: int, indentation: str) -> list[str]:
    lines: list[list[str]] = [[]]
    column = 0
    for word, width in words:
        if lines[-1] and column + width > max_width:
            lines.append([indentation])
            column = len(indentation)
        lines[-1].append(word)
        column += width + len(word) - len(word.rstrip(" "))
    return ["".join(line).rstrip(" ") for line in lines]


def unwrap_lines(text: str, collapses_whitespace: bool = False) -> Rewrite:
    """Join the lines of each hard-wrapped sentence, and wrap its translation to the source's width and indentation.

    Line breaks after the end of a sentence, around blank lines, and before list items and table rows are kept.

    Args:
        text (`str`): A message without surrounding whitespace.
        collapses_whitespace (`bool`, *optional*, defaults to `False`):
            Whether an indented line is source formatting, as in XML without `xml:space="preserve"`.
    """
    if "\n" not in text:
        return keep_text(text)
    lines = text.split("\n")
    max_width = max(map(_measure_width, lines))
    paragraphs = [_Paragraph([lines[0]])]
    for line in lines[1:]:
        if _is_continuation(paragraphs[-1].lines[-1], line, max_width, collapses_whitespace):
            paragraphs[-1].lines.append(line)
        else:
            paragraphs.append(_Paragraph([line]))

    def restore(translation: str) -> str:
        translated_paragraphs = translation.split("\n")
        if len(translated_paragraphs) != len(paragraphs):
            return translation
        return "\n".join(map(_Paragraph.wrap_translation, paragraphs, translated_paragraphs))

    return Rewrite("\n".join(paragraph.join_lines() for paragraph in paragraphs), restore)
