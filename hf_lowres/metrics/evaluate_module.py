"""chrF, chrF++ and BLEU as `evaluate` modules."""

from typing import Any

import datasets
import evaluate

from hf_lowres.metrics.scores import create_metric
from hf_lowres.text.languages import normalize_language


class TranslationMetric(evaluate.Metric):
    """A metric whose `compute(predictions=..., references=..., tgt="zh")` returns `score` and `signature`.

    Args:
        name (`str`):
            `"chrf"`, `"chrf++"` or `"bleu"`.
    """

    def __init__(self, name: str) -> None:
        # Raises `UserError` for an unknown name.
        create_metric(name, None)
        # Without `keep_in_memory`, `evaluate` writes the user's text to a shared cache.
        super().__init__(config_name=name, keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        text_feature = datasets.Value("string")
        return evaluate.MetricInfo(
            description=f"Corpus-level {self.config_name}, computed by sacreBLEU.",
            citation="",
            features=datasets.Features({"predictions": text_feature, "references": text_feature}),
        )

    def _compute(self, predictions: list[str], references: list[str], tgt: str | None = None) -> dict[str, Any]:
        metric = create_metric(self.config_name, tgt and normalize_language(tgt))
        result = metric.corpus_score(list(predictions), [list(references)])
        return {"score": result.score, "signature": metric.get_signature().format()}
