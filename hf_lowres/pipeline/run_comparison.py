"""Comparing finished runs on their common test sets, using their stored translations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_lowres.corpus.table import Corpus
from hf_lowres.errors import UserError
from hf_lowres.metrics.diagnostics import Diagnostics
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.pipeline.held_out_samples import digest_test_set
from hf_lowres.pipeline.result import Result
from hf_lowres.pipeline.system_comparison import tabulate_systems
from hf_lowres.text.languages import Direction

# A test set's direction and digest: two runs may have one file under two names.
_TestKey = tuple[Direction, str]


@dataclass(frozen=True)
class _StoredTest:
    """A test set's entry in metrics.json, and its rows of test.jsonl by their index in the whole set."""

    metrics: dict[str, Any]
    rows: dict[int, dict[str, Any]]


def _get_sides(rows: Sequence[dict[str, Any]]) -> tuple[list[str], list[str]]:
    return [row["source"] for row in rows], [row["reference"] for row in rows]


def _read_tests(run: Result) -> dict[_TestKey, _StoredTest]:
    if not (run.metrics["test"] and run.sentences):
        raise UserError(f"{run.folder} has no test pairs. Pass test data with --test.")
    tests = {}
    for test in run.metrics["test"]:
        rows = [row for row in run.sentences if row["test"] == test["name"]]
        sample = test.get("sample") or {"digest": digest_test_set(*_get_sides(rows)), "indices": range(len(rows))}
        key = Direction(test["src"], test["tgt"]), sample["digest"]
        tests[key] = _StoredTest(test, dict(zip(sample["indices"], rows, strict=False)))
    return tests


def compare_runs(names: list[str], runs: list[Result], include_sentences: bool) -> dict[str, Any]:
    """Compare runs on the pairs that all of them scored. Nothing is translated again.

    Args:
        names (`list[str]`):
            Name of each run in the result.
        runs (`list[Result]`):
            The runs, which must have the same test sets, though each may have scored a sample of another size.
        include_sentences (`bool`):
            Whether the result includes every pair with its translations.
    """
    tests_by_run = list(map(_read_tests, runs))
    keys = list(tests_by_run[0])
    sets: dict[str, Corpus] = {}
    rows: list[list[list[dict[str, Any]]]] = [[] for _ in runs]
    for run, tests in zip(runs, tests_by_run, strict=True):
        if tests.keys() != set(keys):
            raise UserError(
                f"{runs[0].folder} and {run.folder} were tested on different pairs, so they cannot be compared. "
                "Pass --test with pairs that neither was trained on."
            )
    for key in keys:
        common_indices = sorted(set.intersection(*(set(tests[key].rows) for tests in tests_by_run)))
        for run_rows, tests in zip(rows, tests_by_run, strict=True):
            run_rows.append([tests[key].rows[index] for index in common_indices])
        sets[tests_by_run[0][key].metrics["name"]] = Corpus.from_pairs(key[0], *_get_sides(rows[0][-1]))
    outputs = [[[row["after"] for row in test_rows] for test_rows in run_rows] for run_rows in rows]

    def get_metrics(run_index: int, test_index: int) -> dict[str, Any]:
        stored = tests_by_run[run_index][keys[test_index]]
        corpus = list(sets.values())[test_index]
        if len(stored.rows) == len(corpus):
            return stored.metrics["after"]
        identifier = ModelDirectory(runs[run_index].model).read_manifest().identifier
        return Diagnostics(sets.values(), [identifier]).compute_metrics(corpus, outputs[run_index][test_index])

    def get_confidences(run_index: int, test_index: int) -> list[float | None]:
        return [row.get("confidence") for row in rows[run_index][test_index]]

    comparison = tabulate_systems(
        names, sets, outputs, runs, get_metrics, get_confidences if include_sentences else None
    )
    for key, test in zip(keys, comparison["test"], strict=True):
        for tests in tests_by_run:
            if sample := tests[key].metrics.get("sample"):
                test["sample"] = {"total_pairs": sample["total_pairs"]}
    return comparison
