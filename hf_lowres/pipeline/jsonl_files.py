"""Writing sentence pairs as JSON Lines. Unlike CSV, the format carries no risk of formula injection."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_lowres.corpus.table import Corpus
from hf_lowres.files import whole

DROPPED_FILE = "dropped.jsonl"
# These are valid in JSON strings, but many readers treat them as line breaks.
_LINE_BREAK_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def format_json_lines(rows: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Yield each of `rows` as one line of JSON."""
    return (json.dumps(row, ensure_ascii=False).translate(_LINE_BREAK_ESCAPES) + "\n" for row in rows)


def write_jsonl(file: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write `rows` to `file` atomically."""
    with whole(file) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(format_json_lines(rows))


def iterate_dropped_rows(dropped: Mapping[str, Corpus]) -> Iterator[dict[str, Any]]:
    """Yield the rows of dropped.jsonl for `dropped`, which maps each drop reason to its pairs."""
    for reason, corpus in dropped.items():
        for _, chunk in corpus.iterate_chunks():
            for row in chunk.table.select(["origin", "line", "source", "target"]).to_pylist():
                yield {"reason": reason, **row}


def iterate_translation_rows(corpus: Corpus) -> Iterator[dict[str, Any]]:
    """Yield the pairs of `corpus` in the `translation` format of Hugging Face Datasets."""
    for _, chunk in corpus.iterate_chunks():
        for pair in zip(chunk.sources, chunk.targets, strict=True):
            yield {"translation": dict(zip(corpus.direction, pair, strict=True))}


def create_sentence_rows(
    test_name: str,
    corpus: Corpus,
    baseline_hypotheses: Sequence[str] | None,
    hypotheses: Sequence[str],
    confidences: Sequence[float | None],
) -> list[dict[str, Any]]:
    """Return the rows of test.jsonl for one test set.

    Args:
        test_name (`str`):
            The test set's name.
        corpus (`Corpus`):
            The sources and references.
        baseline_hypotheses (`Sequence[str]` or `None`):
            The baseline's translations, stored as `before`.
        hypotheses (`Sequence[str]`):
            The evaluated model's translations, stored as `after`.
        confidences (`Sequence[float | None]`):
            The confidence of each of `hypotheses`, or an empty sequence.
    """
    keys = ("source", "reference", "before", "after", "confidence")
    missing = [None] * len(hypotheses)
    columns = corpus.sources, corpus.targets, baseline_hypotheses or missing, hypotheses, confidences or missing
    return [{"test": test_name, **dict(zip(keys, row, strict=True))} for row in zip(*columns, strict=True)]


def write_scores(stage_directory: Path, pairs: Corpus, scores: Iterable[float]) -> None:
    """Write `pairs` with their `scores` to scores.jsonl in `stage_directory`."""
    rows = zip(scores, iterate_translation_rows(pairs), strict=True)
    write_jsonl(stage_directory / "scores.jsonl", ({"score": round(float(score), 3), **row} for score, row in rows))


def save_stage_pairs(
    stage_directory: Path, pairs: Corpus, dropped: Mapping[str, Corpus], verb: str
) -> tuple[Path, dict[str, Any]]:
    """Write a stage's output pairs as Arrow and as JSON Lines, and its dropped pairs as JSON Lines.

    Args:
        stage_directory (`Path`):
            The stage's output directory.
        pairs (`Corpus`):
            The output pairs.
        dropped (`Mapping[str, Corpus]`):
            The dropped pairs, by reason.
        verb (`str`):
            The first word of the record's summary, such as `"Mined"`.

    Returns:
        `tuple[Path, dict[str, Any]]`: The Arrow file and the stage's record.
    """
    arrow_file = stage_directory / "pairs.arrow"
    pairs.save(arrow_file)
    write_jsonl(stage_directory / "pairs.jsonl", iterate_translation_rows(pairs))
    dropped_in_stage = {f"{reason}, in {stage_directory.name}": corpus for reason, corpus in dropped.items()}
    write_jsonl(stage_directory / DROPPED_FILE, iterate_dropped_rows(dropped_in_stage))
    dropped_counts = {reason: len(corpus) for reason, corpus in dropped.items()}
    summary = f"{verb} {len(pairs):,} pairs"
    if dropped_counts:
        summary += ", and left out " + ", ".join(f"{count:,} ({reason})" for reason, count in dropped_counts.items())
    return arrow_file, {"pairs": len(pairs), "dropped": dropped_counts, "summary": f"{summary}."}
