"""Terminal output of run results and model comparisons."""

import re
from typing import Any

from hf_lowres.metrics.diagnostics import RATE_TITLES
from hf_lowres.metrics.documents import format_document_scores
from hf_lowres.metrics.domains import describe_domain_tradeoff
from hf_lowres.metrics.off_target import format_off_target_languages
from hf_lowres.metrics.scores import METRICS, Scores
from hf_lowres.pipeline.result import EXPORT_DIRECTORY, Result
from hf_lowres.report.examples import select_representative
from hf_lowres.report.page import REPORT_FILE_NAME
from hf_lowres.report.view import describe_starting_weights, format_pair_count, format_seed_statistics

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]+")


def _format_score_table(test: dict[str, Any], rows: list[tuple[str, Scores, Scores | None]]) -> list[str]:
    """Each of `rows` has the title, the metrics and the p-values of one system."""
    width = max(len(title) for title, _, _ in rows)
    direction = f", {test['src']}-{test['tgt']}"
    lines = [f"{test['name'].removesuffix(direction)}: {format_pair_count(test)} pairs{direction}"]
    titles = [f"{title:>8}" for title in METRICS.values()] + [f"{title:>12}" for title in RATE_TITLES.values()]
    lines.append(" " * (width + 2) + "".join(titles))
    for title, scores, p_values in rows:
        cells = [f"{scores[name]:8.1f}" for name in METRICS]
        cells += [f"{scores[name]:12.1%}" for name in RATE_TITLES if name in scores]
        significance = f"   p = {p_values['chrf']:.3f} (chrF)" if p_values else ""
        lines.append(f"  {title:<{width}}{''.join(cells)}{significance}")
    lines += [
        f"  Terms, {title}: {scores['term_accuracy']:.1%} of the {scores['terms']:,.0f} that the references use"
        for title, scores, _ in rows
        if "term_accuracy" in scores
    ]
    lines += [
        f"  Discriminator, {title}: {scores['domain_accuracy']:.1%} accuracy"
        for title, scores, _ in rows
        if "domain_accuracy" in scores
    ]
    for label, format_details in (("Documents", format_document_scores), ("Off target", format_off_target_languages)):
        for title, scores, _ in rows:
            if details := format_details(scores):
                lines.append(f"  {label}, {title}: {details}")
    return lines


def join_printable_lines(lines: list[str]) -> str:
    """Join `lines`, replacing control characters, with which user text could inject terminal escape sequences."""
    return "\n".join(_CONTROL_CHARACTERS.sub(" ", line) for line in lines)


def format_summary(result: Result) -> str:
    """Format the example sentences, scores, notes and output paths of a run's `result`."""
    lines = []
    for row in select_representative(result.sentences, 3):
        lines += [
            f"  {key:<10}{row[key]}" for key in ("source", "reference", "before", "after") if row[key] is not None
        ]
        lines.append("")
    for test in result.metrics["test"]:
        systems = ("copy", "after") if test["before_is_copy"] else ("copy", "before", "after")
        lines += _format_score_table(test, [(system, test[system], None) for system in systems])
        lines += [test["verdict"], ""]
    stages = result.metrics["stages"]
    lines += [f"{step['name']}: {step['result']}" for stage in stages for step in stage.get("steps", ())]
    if domain_tradeoff := describe_domain_tradeoff(result.metrics["test"]):
        lines.append(domain_tradeoff)
    lines += [stage["summary"] for stage in stages if "teacher" in stage and "student" in stage]
    lines += result.metrics["notes"]
    export_directory = result.folder / EXPORT_DIRECTORY
    if export_directory.exists():
        lines.append(f"Export: {export_directory}")
    models = f"{result.model}, and {result.reverse_model}" if result.reverse_model else result.model
    return join_printable_lines([*lines, f"Model:  {models}", f"Report: {result.folder / REPORT_FILE_NAME}"])


def format_comparison(scores: dict[str, Any]) -> str:
    """Format the `scores` that `hf_lowres.compare` returns."""
    lines = []
    for test in scores["test"]:
        systems = [(system["name"], system, system.get("p_value")) for system in test["systems"]]
        lines += [*_format_score_table(test, [*systems, ("copying the source", test["copy"], None)]), ""]
        if "groups" in test:
            for group in test["groups"]:
                statistics = ", ".join(f"{title} {text}" for title, text in format_seed_statistics(group).items())
                lines += [f"  {', '.join(group['runs'])}:", f"    {statistics}"]
            lines.append("")
    if notes := describe_starting_weights(scores["test"]):
        lines += [*notes, ""]
    for test in scores.get("contrastive", ()):
        lines.append(f"{test['name']}: {test['pairs']:,} contrastive pairs")
        lines += [f"  {system['name']}: {system['accuracy']:.1%} accuracy" for system in test["systems"]]
        lines.append("")
    signatures = scores["test"][0]["signatures"] if scores["test"] else {}
    return join_printable_lines(lines + [f"{METRICS[name]}: {signature}" for name, signature in signatures.items()])
