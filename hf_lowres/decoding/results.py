"""The structured result of translating a segment, and the summary of flagged segments."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from hf_lowres.progress import log

Origin = Literal["model", "source"]

# What can remain doubtful after repair, in the order in which flags are reported.
FLAG_DESCRIPTIONS = {
    "number": "a number differs from the source, or was inserted without context",
    "unknown_character": "the tokenizer lacks a character of the source or of the translation",
    "omission": "part of the source seems to be missing",
    "repetition": "the output repeats itself or does not end",
    "wrong_language": "the output is not in the target language",
    "placeholder": "check the position of placeholders and tags",
    "term": "a glossary term is missing or was inserted without context",
    "unreadable": "the model cannot read the text, which is left unchanged",
}
_MAX_LISTED_LOCATIONS = 50


@dataclass(frozen=True)
class TranslationResult:
    """The translation of one line or segment.

    Attributes:
        source: The input, unchanged.
        text: The translation.
        confidence: Geometric mean of the model's token probabilities, from 0 to 1. It is not calibrated.
        flags: Keys of `FLAG_DESCRIPTIONS` for the problems that no repair could solve.
        origin: `source` if `text` is a copy of the input that the model never translated, else `model`.
        alternatives: Up to `n_best - 1` other translations, best first.
    """

    source: str
    text: str
    confidence: float
    flags: tuple[str, ...] = ()
    origin: Origin = "model"
    alternatives: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON types."""
        return asdict(self) | {"flags": list(self.flags), "alternatives": list(self.alternatives)}


class FlagSummary:
    """Collects the locations of flagged segments, and logs one warning for each flag."""

    def __init__(self, unit: str = "line") -> None:
        """
        Args:
            unit: What a location is called in the warning, such as `line` or `unit`.
        """
        self._unit = unit
        self._locations: dict[str, list[str]] = {flag: [] for flag in FLAG_DESCRIPTIONS}

    def add(self, location: str | int, flags: Iterable[str]) -> None:
        """Record the `flags` of the segment at `location`, a line number or an identifier."""
        for flag in flags:
            self._locations[flag].append(str(location))

    def log(self) -> None:
        """Write the warnings to stderr."""
        for flag, locations in self._locations.items():
            if not locations:
                continue
            listed = ", ".join(locations[:_MAX_LISTED_LOCATIONS])
            if len(locations) > _MAX_LISTED_LOCATIONS:
                listed += f" and {len(locations) - _MAX_LISTED_LOCATIONS:,} more (--json lists all)"
            unit = self._unit if len(locations) == 1 else f"{self._unit}s"
            log.warning("Review %s %s: %s [%s].", unit, listed, FLAG_DESCRIPTIONS[flag], flag)
