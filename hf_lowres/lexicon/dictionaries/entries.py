"""Dictionary entries and their TSV and CSV serialization."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hf_lowres.errors import UserError
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction, get_three_letter_code
from hf_lowres.text.normalise import has_letters, normalize_nfc

MAX_ENTRIES = 2_000_000
# The first character of a spreadsheet formula, or of a quoted cell that may contain one.
_FORMULA_PREFIX = re.compile(r'[=+\-@"＝＋－＠]')
# Control characters, and text that becomes a formula if a spreadsheet splits rows at commas or semicolons.
_UNSAFE_PATTERN = re.compile(rf"[\x00-\x1f\x7f-\x9f]|[,;]{_FORMULA_PREFIX.pattern}")


class Entry(NamedTuple):
    """A dictionary entry with a `score` in [0, 1]."""

    source: str
    target: str
    score: float


def rank_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Normalize whitespace, deduplicate and sort by descending score. Drop entries with a side that has no letters."""
    best_scores: dict[tuple[str, str], float] = {}
    for *sides, score in entries:
        source, target = (normalize_nfc(" ".join(str(side).split())) for side in sides)
        if has_letters(source) and has_letters(target):
            best_scores[source, target] = max(round(score, 3), best_scores.get((source, target), 0))
        if len(best_scores) > MAX_ENTRIES:
            raise UserError(
                f"The dictionary has over {MAX_ENTRIES:,} entries. Reduce it, for example with --min-score."
            )
    safe_entries = [
        Entry(*pair, score) for pair, score in best_scores.items() if not any(map(_UNSAFE_PATTERN.search, pair))
    ]
    if len(safe_entries) < len(best_scores):
        log.warning(
            "Dropped %d entries that contain control characters, or a formula after a comma or semicolon.",
            len(best_scores) - len(safe_entries),
        )
    return sorted(safe_entries, key=lambda entry: (-entry.score, entry))


def format_entries(entries: Sequence[Entry], direction: Direction, *, is_csv: bool = False) -> str:
    """Return the content of a dictionary file.

    Args:
        entries: One row each.
        direction: The languages for the header row.
        is_csv: Whether to format CSV, with the byte order mark that Excel needs, instead of TSV.
    """
    # Columns named `id` and `no` would be read back as row numbers.
    header = [*(get_three_letter_code(code) if code in ("id", "no") else code for code in direction), "score"]
    rows = ([_escape_formula(source), _escape_formula(target), f"{score:.3f}"] for source, target, score in entries)
    if not is_csv:
        return "".join("\t".join(row) + "\n" for row in (header, *rows))
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows((header, *rows))
    return "\ufeff" + buffer.getvalue()


def _escape_formula(text: str) -> str:
    """Prefix a formula with a no-break space, which the corpus readers strip, unlike the usual apostrophe."""
    return f"\xa0{text}" if _FORMULA_PREFIX.match(text) else text
