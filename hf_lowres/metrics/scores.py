"""chrF, chrF++ and BLEU, with paired bootstrap significance tests."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_lowres.errors import UserError
from hf_lowres.text.languages import get_script, uses_spaces

METRICS = {"chrf": "chrF", "chrf++": "chrF++", "bleu": "BLEU"}
SIGNIFICANCE_LEVEL = 0.05
# With fewer sentences, the bootstrap reports noise as significant; with one sentence, it always does.
MIN_PAIRS_FOR_SIGNIFICANCE = 30
_BOOTSTRAP_SAMPLE_COUNT = 1000

Scores = dict[str, float]


def select_bleu_tokenizer(tgt: str | None) -> str:
    """Return the sacreBLEU tokenizer for `tgt`. The default, `13a`, scores languages without spaces near zero."""
    if tgt is None or uses_spaces(tgt):
        return "13a"
    return "zh" if get_script(tgt) in ("Hans", "Hant", "Hani") else "char"


def create_metric(name: str, tgt: str | None) -> Any:
    """Create the sacreBLEU metric `name`, a key of `METRICS`, for the target language `tgt`."""
    from sacrebleu.metrics import BLEU, CHRF

    if name not in METRICS:
        raise UserError(f"Unknown metric '{name}'. The metrics are {', '.join(METRICS)}.")
    if name == "bleu":
        return BLEU(tokenize=select_bleu_tokenizer(tgt), force=True)
    return CHRF(word_order=2 if name == "chrf++" else 0)


def compute_score(name: str, hypotheses: Sequence[str], references: Sequence[str], tgt: str | None) -> float:
    """Return the corpus-level metric `name`, from 0 to 100, of `hypotheses` against `references` in `tgt`."""
    return create_metric(name, tgt).corpus_score(hypotheses, [references]).score


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_systems`.

    Args:
        scores (`list[Scores]`):
            Scores of each system.
        margins (`list[Scores]`):
            Half-widths of the 95% confidence intervals of each system.
        p_values (`list[Scores]`):
            p-values of each system against the first. A value of 1 means no evidence of a difference.
        signatures (`dict[str, str]`):
            sacreBLEU signature of each metric.
    """

    scores: list[Scores]
    margins: list[Scores]
    p_values: list[Scores]
    signatures: dict[str, str]


def compare_systems(systems: Sequence[Sequence[str]], references: Sequence[str], tgt: str) -> Comparison:
    """Score systems, and test each against the first with paired bootstrap resampling (Koehn, 2004).

    Args:
        systems (`Sequence[Sequence[str]]`):
            Hypotheses of each system. The first is the baseline.
        references (`Sequence[str]`):
            Reference translations.
        tgt (`str`):
            Target language, which selects the BLEU tokenizer.
    """
    from sacrebleu.significance import PairedTest

    logging.getLogger("sacrebleu").setLevel(logging.ERROR)
    metrics = {name: create_metric(name, tgt) for name in METRICS}
    named_systems = [(str(index), hypotheses) for index, hypotheses in enumerate(systems)]
    paired_test = PairedTest(named_systems, metrics, [references], test_type="bs", n_samples=_BOOTSTRAP_SAMPLE_COUNT)
    signatures, results_by_title = paired_test()
    results: dict[str, Any] = dict(zip(METRICS, (results_by_title[title] for title in signatures), strict=True))

    def get_p_value(name: str, index: int) -> float:
        baseline, system = results[name][0], results[name][index]
        # sacreBLEU returns its smallest p-value for a system that equals the baseline.
        if len(references) < MIN_PAIRS_FOR_SIGNIFICANCE or system.score == baseline.score:
            return 1.0
        return float(system.p_value)

    indices = range(len(systems))
    return Comparison(
        [{name: float(results[name][index].score) for name in METRICS} for index in indices],
        [{name: float(results[name][index].ci) for name in METRICS} for index in indices],
        [{name: get_p_value(name, index) for name in METRICS} for index in indices],
        {name: signature.format() for name, signature in zip(METRICS, signatures.values(), strict=True)},
    )
