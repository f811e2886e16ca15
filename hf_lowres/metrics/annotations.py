"""Tense consistency, conjunction presence and pronoun translation (Sun et al., 2022), from annotated words."""

import math
from collections.abc import Sequence
from pathlib import Path

import regex

from hf_lowres.errors import UserError
from hf_lowres.text.lines import read_lines

ANNOTATION_KINDS = ("tc", "cp", "pt")
# In tokens, on either side of the expected position.
_WINDOW_RADIUS = 20
# Moses-style tokens: punctuation is split off, except inside a number, an abbreviation or a hyphenated word.
_TOKEN = regex.compile(r"(?:\p{L}\.){2,}|\p{N}+(?:[.,]\p{N}+)+|\w+(?:-\w+)*|'\p{L}+|\S")


class Annotations:
    """Annotated words of the reference documents.

    Args:
        file (`Path`):
            A file with one line per document, of tab-separated `position:word,alternative` labels.
        counts (`Sequence[int]`):
            Number of documents that are annotated for tense, conjunctions and pronouns, in that order.
        document_count (`int`):
            Number of documents in the test set.
        encoding (`str`, *optional*):
            Encoding of `file`.
    """

    def __init__(self, file: Path, counts: Sequence[int], document_count: int, encoding: str | None = None) -> None:
        lines = "\n".join(read_lines(file, encoding)).rstrip().split("\n")
        if len(counts) != 3 or min(counts) < 0 or not len(lines) == sum(counts) == document_count:
            raise UserError(
                f"{file} has {len(lines)} lines, and the test data {document_count} documents. Provide one line per "
                "document, and set --annotated to the document counts for tense, conjunctions and pronouns, such as "
                "50,46,52."
            )
        self._kinds = [kind for kind, count in zip(ANNOTATION_KINDS, counts, strict=True) for _ in range(count)]
        self._labels = [
            [_parse_label(label, file, line_number) for label in line.split("\t") if label.strip()]
            for line_number, line in enumerate(lines, 1)
        ]

    def compute_scores(self, hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        """Score the percentage of annotated words that occur within 20 tokens of their length-scaled position.

        Args:
            hypotheses (`Sequence[str]`):
                Translated documents.
            references (`Sequence[str]`):
                Reference documents.

        Returns:
            `dict[str, float]`: The score of each annotated kind, and their geometric mean `tcp` if there are three.
        """
        matches: dict[str, list[bool]] = {}
        for kind, labels, *texts in zip(self._kinds, self._labels, hypotheses, references, strict=True):
            hypothesis_tokens, reference_tokens = map(_TOKEN.findall, texts)
            for position, alternatives in labels:
                center = position * len(hypothesis_tokens) // max(1, len(reference_tokens))
                window = " ".join(hypothesis_tokens[max(center - _WINDOW_RADIUS, 0) : center + _WINDOW_RADIUS])
                matches.setdefault(kind, []).append(any(f" {word} " in f" {window} " for word in alternatives))
        scores = {kind: 100 * sum(is_match) / len(is_match) for kind, is_match in matches.items()}
        if len(scores) == 3:
            scores["tcp"] = math.prod(scores.values()) ** (1 / 3)
        return scores


def _parse_label(text: str, file: Path, line_number: int) -> tuple[int, list[str]]:
    position, _, words = text.strip().partition(":")
    if not (position.isdecimal() and words.strip()):
        raise UserError(f"{file}, line {line_number}: '{text[:40]}' is not of the form 12:word,other word.")
    return int(position), [" ".join(_TOKEN.findall(word)) for word in words.split(",") if word.strip()]
