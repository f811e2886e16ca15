"""Reading Moses phrase tables: `source ||| target ||| p(s|t) lex(s|t) p(t|s) lex(t|s) ||| links ||| counts`."""

import math
from collections.abc import Iterator
from pathlib import Path

import regex

from hf_lowres.errors import UserError
from hf_lowres.lexicon.dictionaries.entries import Entry
from hf_lowres.lexicon.words import CONTENT_PATTERN, ELIDING_LANGUAGES
from hf_lowres.progress import create_progress_bar
from hf_lowres.text.alphabet import UNSPACED
from hf_lowres.text.languages import Direction, get_base_language
from hf_lowres.text.lines import read_lines

_ESCAPES = {
    "&amp;": "&",
    "&#124;": "|",
    "&lt;": "<",
    "&gt;": ">",
    "&apos;": "'",
    "&quot;": '"',
    "&#91;": "[",
    "&#93;": "]",
}
_ESCAPE_PATTERN = regex.compile("|".join(_ESCAPES))
_SPACE_IN_UNSPACED_SCRIPT = regex.compile(rf"(?<=[{UNSPACED}]) (?=[{UNSPACED}])")
_CLITIC_SPACE_PATTERNS = {
    "en": regex.compile(r" (?='\p{L})"),
    **dict.fromkeys(ELIDING_LANGUAGES, regex.compile(r"(?<=\p{L}') ")),
}
# Rounding errors make some probabilities slightly greater than 1.
_MAX_PROBABILITY = 1.001


def read_phrase_table(
    path: Path, direction: Direction, max_words: int, min_count: int, min_score: float, encoding: str | None = None
) -> Iterator[Entry]:
    """Stream detokenized entries, each scored by the geometric mean of its four probabilities.

    Args:
        path: The phrase table in text form, optionally compressed.
        direction: Its languages.
        max_words: The maximum word count of each side.
        min_count: The minimum joint count c(s, t).
        min_score: The minimum score.
        encoding: The file's encoding. Defaults to UTF-8.
    """
    with create_progress_bar(f"Reading {path.name}", None, " lines", iterable=read_lines(path, encoding)) as lines:
        for line_number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            fields = line.split("|||")
            try:
                score = _parse_score(fields)
                if score < min_score or (min_count > 1 and _parse_joint_count(fields) < min_count):
                    continue
            except ValueError as error:
                raise UserError(f"{path}, line {line_number}: {error}") from error
            source = _detokenize_phrase(fields[0], direction.src, max_words)
            target = _detokenize_phrase(fields[1], direction.tgt, max_words)
            if source and target:
                yield Entry(source, target, score)


def _parse_score(fields: list[str]) -> float:
    if len(fields) < 3:
        raise ValueError("expected `source ||| target ||| p1 p2 p3 p4`, the text form of a Moses phrase table.")
    if fields[0].rstrip().endswith(" [X]"):
        raise ValueError("found a rule of a hierarchical model. Only phrase-based tables are supported.")
    scores = fields[2].split()
    # Older tables have a fifth score, the constant phrase penalty.
    if len(scores) not in (4, 5):
        raise ValueError(f"found {len(scores)} scores instead of 4. The file may be a reordering table, or truncated.")
    try:
        probabilities = list(map(float, scores[:4]))
    except ValueError:
        probabilities = [math.nan]
    product = math.prod(probabilities)
    # The comparison of `product` rejects NaN, which `min` and `max` can skip.
    if not (min(probabilities) >= 0 and max(probabilities) <= _MAX_PROBABILITY and product >= 0):
        raise ValueError(f"'{' '.join(scores)[:80]}' are not probabilities. Each must be in [0, 1], such as 0.25.")
    return min(1.0, product**0.25)


def _parse_joint_count(fields: list[str]) -> float:
    """The counts field has c(t), c(s) and c(s, t)."""
    try:
        return float(fields[4].split()[2])
    except (IndexError, ValueError) as error:
        raise ValueError("the phrase pair has no count. Remove --min-count.") from error


def _detokenize_phrase(phrase: str, language: str, max_words: int) -> str | None:
    """Undo the Moses tokenizer. Return `None` if `phrase` exceeds `max_words` or has a punctuation token."""
    words = _ESCAPE_PATTERN.sub(lambda match: _ESCAPES[match[0]], phrase.replace(" @-@ ", "-")).split()
    if len(words) > max_words or not all(map(CONTENT_PATTERN.search, words)):
        return None
    text = _SPACE_IN_UNSPACED_SCRIPT.sub("", " ".join(words))
    clitic_space = _CLITIC_SPACE_PATTERNS.get(get_base_language(language))
    return clitic_space.sub("", text) if clitic_space else text
