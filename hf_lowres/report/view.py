"""View models that give the report templates one structure for both runs and model comparisons."""

from dataclasses import dataclass, field
from typing import Any

from hf_lowres.metrics.scores import METRICS, Scores
from hf_lowres.metrics.verdict import format_verdict, is_significant_gain
from hf_lowres.pipeline.system_comparison import select_best_candidate

_COPY_BASELINE_NAME = "Copying the source"


@dataclass(frozen=True)
class SystemView:
    """The results of one system on one test set.

    Args:
        name (`str`):
            Display name.
        metrics (`dict[str, Any]`):
            Scores and diagnostic metrics.
        margins (`Scores`, *optional*):
            Half-widths of the 95% confidence intervals.
        p_values (`Scores`, *optional*):
            p-values against the baseline.
        is_copy (`bool`, *optional*, defaults to `False`):
            Whether the system is the source-copy baseline.
    """

    name: str
    metrics: dict[str, Any]
    margins: Scores = field(default_factory=dict)
    p_values: Scores = field(default_factory=dict)
    is_copy: bool = False


@dataclass(frozen=True)
class EvaluationView:
    """The results of all systems on one test set.

    Args:
        entry (`dict[str, Any]`):
            The entry of the test set in the metrics.
        verdict (`str`):
            One-sentence summary.
        is_significant (`bool`):
            Whether the gain over the baseline is significant.
        systems (`list[SystemView]`):
            The systems, starting with the source-copy baseline.
    """

    entry: dict[str, Any]
    verdict: str
    is_significant: bool
    systems: list[SystemView]

    @property
    def model_systems(self) -> list[SystemView]:
        """The systems other than the source-copy baseline. Only these have diagnostic metrics."""
        return [system for system in self.systems if not system.is_copy]


def format_pair_count(test: dict[str, Any]) -> str:
    """Return the number of scored pairs of a `test` entry, such as `500`, or `120 of 500` for a sample."""
    total = f" of {test['sample']['total_pairs']:,}" if "sample" in test else ""
    return f"{test['pairs']:,}{total}"


def describe_starting_weights(tests: list[dict[str, Any]]) -> list[str]:
    """Return a note for each system of a comparison's `tests` whose run kept its starting weights."""
    names = dict.fromkeys(system["name"] for test in tests for system in test["systems"] if system.get("start_won"))
    return [f"{name} has its starting model's weights: training did not improve them on dev." for name in names]


def create_run_view(test: dict[str, Any]) -> EvaluationView:
    """Create the view of a `test` entry of a run's `metrics.json`."""
    margins = test.get("margins", {})
    systems = [SystemView(_COPY_BASELINE_NAME, test["copy"], margins.get("copy", {}), is_copy=True)]
    if not test["before_is_copy"]:
        systems.append(SystemView("Before", test["before"], margins.get("before", {})))
    systems.append(SystemView("After", test["after"], margins.get("after", {}), test["p_value"]))
    return EvaluationView(test, test["verdict"], is_significant_gain(test), systems)


def create_comparison_view(test: dict[str, Any]) -> EvaluationView:
    """Create the view of a comparison's `test` entry. The verdict compares the first system with the best other one."""
    baseline = test["systems"][0]
    best = select_best_candidate(test["systems"])
    systems = [SystemView(_COPY_BASELINE_NAME, test["copy"], is_copy=True)]
    systems += [
        SystemView(system["name"], system, system["margins"], system.get("p_value", {})) for system in test["systems"]
    ]
    if best is baseline:
        copy_score = test["copy"]["chrf"]
        verdict = f"{baseline['name']} scores chrF {baseline['chrf']:.1f}, and copying the source {copy_score:.1f}."
        return EvaluationView(test, verdict, False, systems)
    comparison = test | {"before": baseline, "after": best, "p_value": best["p_value"], "before_is_copy": False}
    verdict = format_verdict(comparison, best["name"], baseline["name"])
    return EvaluationView(test, verdict, is_significant_gain(comparison), systems)


def format_seed_statistics(group: dict[str, Any]) -> dict[str, str]:
    """Return `mean ± standard deviation` by column title, for a `group` of runs that differ only in their seed."""

    def format_statistic(key: str, digits: int) -> str:
        mean, deviation = group[key]["mean"], group[key]["deviation"]
        return f"{mean:,.{digits}f}" + ("" if deviation is None else f" ± {deviation:,.{digits}f}")

    statistics = {title: format_statistic(key, 1) for key, title in METRICS.items()}
    return statistics | {key: format_statistic(key, 0) for key in ("updates", "seconds")}


@dataclass(frozen=True)
class LearningCurve:
    """The dev scores of a stage, scaled for plotting.

    Args:
        points (`list[dict[str, float]]`):
            `update` and `score` of each evaluation, with its coordinates `x` and `y` in percent of the plot.
        min_score (`float`):
            Lower limit of the y-axis.
        max_score (`float`):
            Upper limit of the y-axis.
    """

    points: list[dict[str, float]]
    min_score: float
    max_score: float


def create_learning_curve(evaluations: list[dict[str, float]]) -> LearningCurve:
    """Scale the dev `evaluations` of a stage record. The y-axis spans at least one point."""
    scores = [evaluation["score"] for evaluation in evaluations]
    max_score = max(scores)
    score_range = max(max_score - min(scores), 1.0)
    last_step = max(1, evaluations[-1]["update"])
    points = [
        point | {"x": 100 * point["update"] / last_step, "y": 100 * (max_score - point["score"]) / score_range}
        for point in evaluations
    ]
    return LearningCurve(points, max_score - score_range, max_score)
