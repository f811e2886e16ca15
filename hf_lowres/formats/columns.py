"""Messages that are laid out in columns, such as the help text of a command."""

import re

from hf_lowres.formats.rewrites import INLINE_CODE, Rewrite, generate_code_numbers, keep_text

# The first cell of a row, if it names command-line options: `-o, --output=FILE`.
_OPTION_CELL = re.compile(r"^( *+)(--?[A-Za-z0-9]\S*+(?: \S++){0,5}?)( {2,}+)(?=\S)", re.MULTILINE)
# Two spaces alone may be a typing error inside a sentence.
_COLUMN_GAP = re.compile(r"(?<=\S) {3,}+(?=\S)")


def separate_columns(text: str) -> Rewrite:
    """Put a tab into each gap of `text`, so that its cells are translated separately, and mask the names of options."""
    if "\t" in text or "  " not in text:
        return keep_text(text)
    numbers = generate_code_numbers(text)
    options: dict[str, str] = {}

    def mask_option(match: re.Match[str]) -> str:
        code = f"<x{next(numbers)}/>"
        options[code] = match[2]
        return f"{match[1]}{code}{match[3]}\t"

    def restore(translation: str) -> str:
        return INLINE_CODE.sub(lambda match: options.get(match[0], match[0]), translation.replace("\t", ""))

    masked = _OPTION_CELL.sub(mask_option, text)
    return Rewrite(_COLUMN_GAP.sub(lambda match: f"{match[0]}\t", masked), restore)
