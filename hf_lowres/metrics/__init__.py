"""Translation metrics and significance tests, built on sacreBLEU."""

from typing import Any


def load(name: str) -> Any:
    """Return a metric as an `evaluate` module that works offline.

    Args:
        name (`str`):
            `"chrf"`, `"chrf++"` or `"bleu"`.
    """
    from hf_lowres.metrics.evaluate_module import TranslationMetric

    return TranslationMetric(name)
