"""Scoring several systems' translations of the same test sets, and aggregating runs that differ only in their seed."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hf_lowres.corpus.table import Corpus
from hf_lowres.metrics import scores
from hf_lowres.pipeline.jsonl_files import create_sentence_rows
from hf_lowres.pipeline.result import Result
from hf_lowres.pipeline.run_directory import RunDirectory


def tabulate_systems(
    names: list[str],
    test_sets: dict[str, Corpus],
    outputs: list[list[list[str]]],
    runs: Sequence[Result | None],
    get_extra_metrics: Callable[[int, int], dict[str, Any]],
    get_confidences: Callable[[int, int], list[float | None]] | None,
) -> dict[str, Any]:
    """Score every system on every test set, with the first system as the baseline.

    Args:
        names (`list[str]`):
            The name of each system.
        test_sets (`dict[str, Corpus]`):
            The test sets, by name.
        outputs (`list[list[list[str]]]`):
            The translations, indexed by system, test set and sentence.
        runs (`Sequence[Result | None]`):
            For each of the leading systems, its finished run, or `None` if it is not a run.
        get_extra_metrics (`Callable[[int, int], dict[str, Any]]`):
            Returns further metrics for a system index and a test set index.
        get_confidences (`Callable[[int, int], list[float | None]]` or `None`):
            Returns the sentence confidences for the same indices. If set, the result includes `sentences`.

    Returns:
        `dict[str, Any]`: The result of `compare`.
    """
    test_results = []
    sentence_rows = []
    has_starting_weights = [_has_starting_weights(name) for name in names]
    for test_index, (test_name, corpus) in enumerate(test_sets.items()):
        # The last system copies the source.
        hypotheses = [*(output[test_index] for output in outputs), corpus.sources]
        comparison = scores.compare_systems(hypotheses, corpus.targets, corpus.direction.tgt)
        systems = []
        for index, name in enumerate(names):
            system: dict[str, Any] = {"name": name, **comparison.scores[index], **get_extra_metrics(index, test_index)}
            system["margins"] = comparison.margins[index]
            if has_starting_weights[index]:
                system["start_won"] = True
            if index:
                system["p_value"] = comparison.p_values[index]
            systems.append(system)
        result = {"name": test_name, **corpus.direction._asdict(), "pairs": len(corpus), "systems": systems}
        if any(runs):
            result["groups"] = _aggregate_seeds(runs, systems)
        test_results.append(result | {"copy": comparison.scores[-1], "signatures": comparison.signatures})
        if get_confidences:
            best_index = systems.index(select_best_candidate(systems))
            baseline = hypotheses[0] if best_index else None
            confidences = get_confidences(best_index, test_index)
            sentence_rows += create_sentence_rows(test_name, corpus, baseline, hypotheses[best_index], confidences)
    results = {"format": 1, "test": test_results}
    if get_confidences:
        results["sentences"] = sentence_rows
    return results


def _has_starting_weights(name: str) -> bool:
    """Return whether `name` is a run that kept its initial weights, or that run's model/."""
    path = Path(name).expanduser().resolve()
    if path.name == "model" and RunDirectory(path.parent, is_default=False).read_identities():
        path = path.parent
    run = Result.open(path)
    return bool(run and run.start_won)


def select_best_candidate(systems: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the system with the highest chrF, excluding the baseline unless it is the only one of `systems`."""
    return max(systems[1:] or systems, key=lambda system: system["chrf"])


def _aggregate_seeds(runs: Sequence[Result | None], systems: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Group the runs that differ only in their seed, and return each group's means and standard deviations."""
    groups: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for run, system in zip(runs, systems, strict=False):
        if not run:
            continue
        identities = RunDirectory(run.folder, is_default=False).read_identities()
        # A run without a run.json forms its own group.
        identity = identities[0] if identities else {"directory": str(run.folder), "seed": ""}
        costs = {"updates": sum(stage["updates"] for stage in run.metrics["stages"]), "seconds": run.metrics["seconds"]}
        # Each seed counts once, because a copy of a run would understate the deviation.
        groups[json.dumps(identity | {"seed": ""}, sort_keys=True)].setdefault(identity["seed"], system | costs)

    summaries = []
    for group in groups.values():
        summary: dict[str, Any] = {"runs": [system["name"] for system in group.values()]}
        for key in (*scores.METRICS, "updates", "seconds"):
            values = [system[key] for system in group.values()]
            deviation = statistics.stdev(values) if len(values) > 1 else None
            summary[key] = {"mean": statistics.fmean(values), "deviation": deviation}
        summaries.append(summary)
    return summaries
