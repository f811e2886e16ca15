"""Terminal output of the `inspect` command."""

from typing import Any

from hf_lowres.report.terminal import join_printable_lines
from hf_lowres.text.alphabet import format_characters
from hf_lowres.text.languages import get_english_name

_MAX_TEXT_WIDTH = 110
_MAX_LISTED_FILES = 10
_MAX_LISTED_TERMS = 20


def _format_pairs(rows: list[dict[str, Any]]) -> list[str]:
    lines = []
    for row in rows:
        source, target = (
            text if len(text) <= _MAX_TEXT_WIDTH else f"{text[:_MAX_TEXT_WIDTH]}…"
            for text in (row["source"], row["target"])
        )
        lines += [f"  {row['line']:>7}  {source}", f"  {'':>7}  {target}"]
    return lines


def _format_tokenizer_coverage(coverage: dict[str, Any]) -> list[str]:
    lines = ["", f"The tokenizer of {coverage['model']}:"]
    for side in (coverage["source"], coverage["target"]):
        lines.append(
            f"  {get_english_name(side['language'])}: {side['damaged_share']:.1%} of lines altered by tokenization, "
            f"{side['pieces_per_word']:.2f} subwords per word"
        )
        for kind in ("missing", "changed"):
            if characters := side[f"{kind}_characters"]:
                lines.append(f"    {kind}: {format_characters(characters)}")
    lines += [f"  It has no tag for {get_english_name(code)}." for code in coverage["untagged"]]
    if coverage["untagged"] or coverage["source"]["missing_characters"] or coverage["target"]["damaged_share"]:
        lines.append("  Training adds the tags and characters. The recipe new-language also learns subwords.")
    return lines


def _format_contradicted_terms(terms: list[dict[str, Any]]) -> list[str]:
    lines = ["", f"The pairs contradict {len(terms):,} of the glossary's terms{':' if terms else '.'}"]
    for term in terms[:_MAX_LISTED_TERMS]:
        lines.append(
            f"  {term['term']}: not {' or '.join(term['targets'])} in {term['without']:,} of {term['pairs']:,}"
        )
        lines += _format_pairs([term["example"]])
    if len(terms) > _MAX_LISTED_TERMS:
        lines.append("  --json lists the rest.")
    return lines


def format_inspection(result: dict[str, Any]) -> str:
    """Format the `result` of `hf_lowres.inspect` for the terminal."""
    files = list(result["files"].items())
    lines = [f"{result['pairs']:,} pairs, {result['src']}-{result['tgt']}; cleaning keeps {result['kept']:,}."]
    lines += [f"  {count:>7,}  {name}" for name, count in files[:_MAX_LISTED_FILES]]
    if len(files) > _MAX_LISTED_FILES:
        lines.append(f"           and {len(files) - _MAX_LISTED_FILES:,} more files")
    lines += [f"  {count:>7,}  not read: {reason}" for reason, count in result["not_read"].items()]
    for code, characters in result["extra_letters"].items():
        if characters:
            lines.append(f"Symbols inside {get_english_name(code)} words: {format_characters(characters)}")
    lines += ["", "Samples, by line:", *_format_pairs(result["samples"])]
    for reason, count in result["dropped"].items():
        lines += ["", f"Would drop {count:,}: {reason}", *_format_pairs(result["dropped_samples"][reason])]
    if "tokenizer" in result:
        lines += _format_tokenizer_coverage(result["tokenizer"])
    if "contradicted_terms" in result:
        lines += _format_contradicted_terms(result["contradicted_terms"])
    notes = [f"Warning: {warning}" for warning in result["warnings"]]
    notes += [f"A run would stop: {error}" for error in result["faults"]]
    if notes:
        lines += ["", *notes]
    return join_printable_lines(lines)
