"""One reader for each file format. A reader takes a path and a `Request`, and yields `Row`s."""

from dataclasses import dataclass
from typing import NamedTuple

from hf_lowres.corpus.versions import DATA_VERSION
from hf_lowres.errors import UserError
from hf_lowres.text.languages import Direction, find_same_script_languages, parse_language

# Drop reasons that readers assign to the entries of a file.
UNTRANSLATED = "untranslated"
FUZZY = "fuzzy"
OBSOLETE = "obsolete"
OTHER_LANGUAGES = "other languages"


class LanguageMismatchError(UserError):
    """A file declares other languages than the requested ones. In a directory, such a file is skipped."""


@dataclass(frozen=True)
class Request:
    """The options of a reader.

    Args:
        direction (`Direction`):
            Languages to read. Two equal languages request monolingual text.
        columns (`tuple[int | str, int | str]`, *optional*):
            Source and target column, by title or by 1-based index.
        encoding (`str`, *optional*):
            Text encoding.
        separator (`str`, *optional*):
            Cell separator of delimited text, or its name.
        data_version (`int`, *optional*):
            Version of the reading rules; see `corpus.versions`.
    """

    direction: Direction
    columns: tuple[int | str, int | str] | None = None
    encoding: str | None = None
    separator: str | None = None
    data_version: int = DATA_VERSION

    @property
    def is_monolingual(self) -> bool:
        return self.direction.src == self.direction.tgt

    def find_sides(self, source: str | None, target: str | None) -> tuple[int, int] | None:
        """Match the requested direction to the two sides of a bilingual file.

        Args:
            source (`str` or `None`):
                Language that the file declares for side 0.
            target (`str` or `None`):
                Language that the file declares for side 1.

        Returns:
            `tuple[int, int]` or `None`: The sides that hold the requested source and target, or `None` on a mismatch.
        """
        declared_codes = [parse_language(label or "") for label in (source, target)]

        def score_order(order: tuple[int, int]) -> int:
            code_pairs = [
                (requested, declared)
                for requested, side in zip(self.direction, order, strict=True)
                if (declared := declared_codes[side])
            ]
            if not all(find_same_script_languages(requested, [declared]) for requested, declared in code_pairs):
                return -1
            return sum(2 if requested == declared else 1 for requested, declared in code_pairs)

        best_order = max([(0, 0), (1, 1)] if self.is_monolingual else [(0, 1), (1, 0)], key=score_order)
        return best_order if score_order(best_order) >= 0 else None

    def require_sides(self, location: object, source: str | None, target: str | None) -> tuple[int, int]:
        """Return `find_sides(source, target)`, or raise a `LanguageMismatchError` that names `location`."""
        sides = self.find_sides(source, target)
        if sides is None:
            source_label = f" {source}" if source else ""
            raise LanguageMismatchError(
                f"{location} translates{source_label} into {target or 'another language'}, not between "
                f"{self.direction.src} and {self.direction.tgt}. Check `src` and `tgt`."
            )
        return sides


class Row(NamedTuple):
    """One entry of a data file.

    Args:
        line (`int`):
            1-based line, row or record number.
        source (`str`):
            Source text.
        target (`str`):
            Target text.
        flaw (`str`, *optional*):
            Drop reason, if the file marks the entry as unusable.
        sheet (`str`, *optional*):
            Name of the worksheet that `line` refers to.
        document (`str`, *optional*):
            Document id.
        position (`int`, *optional*):
            Index among the non-blank rows of a data item with documents.
    """

    line: int
    source: str
    target: str
    flaw: str | None = None
    sheet: str = ""
    document: str | None = None
    position: int | None = None
