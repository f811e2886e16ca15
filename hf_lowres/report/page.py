"""Rendering of `report.html`, a self-contained page without external resources."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hf_lowres.errors import UserError
from hf_lowres.files import write_text
from hf_lowres.metrics.diagnostics import RATE_TITLES
from hf_lowres.metrics.documents import format_document_scores
from hf_lowres.metrics.domains import describe_domain_tradeoff
from hf_lowres.metrics.off_target import format_off_target_languages
from hf_lowres.metrics.scores import METRICS
from hf_lowres.pipeline.result import Result
from hf_lowres.pipeline.stage_record import get_dev_scores
from hf_lowres.report import view
from hf_lowres.report.advice import generate_advice
from hf_lowres.report.examples import mark_differences, rank_by_chrf_change, select_least_confident
from hf_lowres.text.languages import get_english_name

REPORT_FILE_NAME = "report.html"
_EXAMPLE_COUNT = 5
_GENERATOR_TAG = b'<meta name="generator" content="hf-lowres">'


def _create_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        metric_titles=METRICS,
        rate_titles=RATE_TITLES,
        create_learning_curve=view.create_learning_curve,
        format_document_scores=format_document_scores,
        format_off_target_languages=format_off_target_languages,
        format_pair_count=view.format_pair_count,
        format_seed_statistics=view.format_seed_statistics,
        get_dev_scores=get_dev_scores,
        mark_differences=mark_differences,
    )
    return environment


def _render_page(
    tests: list[view.EvaluationView], directions: list[dict], sentences: list[dict[str, Any]], **context: Any
) -> str:
    directions_by_test = {test.entry["name"]: {side: test.entry[side] for side in ("src", "tgt")} for test in tests}
    rows = [row | directions_by_test[row["test"]] for row in sentences]
    ranked_rows = rank_by_chrf_change(rows)
    source_codes, target_codes = ([direction[side] for direction in directions] for side in ("src", "tgt"))
    source_names, target_names = (
        ", ".join(map(get_english_name, dict.fromkeys(codes))) for codes in (source_codes, target_codes)
    )
    template = _create_environment().get_template("report.html.jinja")
    return template.render(
        tests=tests,
        title=source_names if set(source_codes) == set(target_codes) else f"{source_names} to {target_names}",
        improved=[row for row in ranked_rows[:_EXAMPLE_COUNT] if row["change"] > 0],
        worsened=[row for row in ranked_rows[::-1][:_EXAMPLE_COUNT] if row["change"] < 0],
        least_confident=select_least_confident(rows, _EXAMPLE_COUNT),
        **context,
    )


def _flatten_stage(stage: dict[str, Any]) -> list[dict[str, Any]]:
    return [*filter(None, [stage.get("first")]), stage, *stage.get("parts", ())]


def write_report(result: Result) -> None:
    """Write the report of `result` into its run directory."""
    metrics = result.metrics
    notes = list(metrics["notes"])
    if domain_tradeoff := describe_domain_tradeoff(metrics["test"]):
        notes.append(domain_tradeoff)
    page = _render_page(
        [view.create_run_view(test) for test in metrics["test"]],
        metrics.get("directions", [metrics]),
        result.sentences,
        run=metrics,
        stages=[part for stage in metrics["stages"] for part in _flatten_stage(stage)],
        notes=notes,
        advice=list(generate_advice(metrics)),
        system_names=("Before", "After"),
    )
    write_text(result.folder / REPORT_FILE_NAME, page)


def check_destination(file: Path) -> None:
    """Raise `UserError` unless `file` is a new HTML file or an existing report, so that no data is overwritten."""
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise UserError(f"--report must be an HTML file, such as comparison.html, got {file}.")
    if file.exists() and _GENERATOR_TAG not in file.read_bytes()[:600]:
        raise UserError(f"{file} exists, and is not a report. Choose another name.")


def write_comparison(file: Path, scores: dict[str, Any], sentences: list[dict[str, Any]]) -> None:
    """Write a report to `file`, from the `scores` and `sentences` that `hf_lowres.compare` returns."""
    if not scores["test"]:
        raise UserError("--report needs --test, or run directories.")
    page = _render_page(
        [view.create_comparison_view(test) for test in scores["test"]],
        scores["test"],
        sentences,
        run=None,
        notes=view.describe_starting_weights(scores["test"]),
        system_names=("First", "Best other"),
    )
    write_text(file, page)
