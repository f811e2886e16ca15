"""Suggestions for next steps, derived from the metrics of a run."""

from collections.abc import Iterator
from typing import Any

from hf_lowres.metrics.scores import MIN_PAIRS_FOR_SIGNIFICANCE
from hf_lowres.pipeline.recipe import MONOLINGUAL, TRAINING_DATA

# In points of the dev score, over the last evaluation interval.
_MIN_DEV_IMPROVEMENT = 0.3


def _is_still_improving(stage: dict[str, Any]) -> bool:
    scores = [point["score"] for point in stage.get("dev", ())]
    return len(scores) > 1 and scores[-1] >= max(scores[:-1]) + _MIN_DEV_IMPROVEMENT


def generate_advice(metrics: dict[str, Any]) -> Iterator[str]:
    """Yield the suggestions that apply to `metrics`, the content of a run's `metrics.json`."""
    data_counts = metrics["data"]
    tests = metrics["test"]
    stages = [part for stage in metrics["stages"] for part in stage.get("parts", [stage]) if part.get("kept", True)]
    stage_kinds = {stage.get("use") for stage in stages}
    results = [test["after"] for test in tests]
    smallest_test = min(tests, key=lambda test: test["pairs"], default={"pairs": 0})
    has_small_test = smallest_test["pairs"] < 10 * MIN_PAIRS_FOR_SIGNIFICANCE
    if has_small_test and "sample" in smallest_test:
        yield "Score the whole test set with evaluate. On a small sample, only a large gain is significant."
    elif has_small_test:
        yield "Provide a few hundred pairs as test=FILE. With fewer, only a large gain is significant."
    if _is_still_improving(next((stage for stage in reversed(stages) if stage.get("dev")), {})):
        yield "Train for longer: the dev score was still rising. Increase minutes or training.num_train_epochs."
    if any(result.get("off_target", 0) > 0.1 for result in results):
        yield "Over 10% of the output is in the wrong language. Try new-language, pivot or language-adapters."
    has_weak_baseline = any(
        test["before"]["chrf"] < test["copy"]["chrf"] + 5 for test in tests if not test["before_is_copy"]
    )
    if has_weak_baseline and not stage_kinds & {"add-language", "new-vocabulary", "multilingual"}:
        yield "The starting model scores little better than copying in these languages. Try the recipe new-language."
    kept_count = sum(data_counts.get(key, 0) for key in (*TRAINING_DATA, *MONOLINGUAL))
    if sum(data_counts["dropped"].values()) > 0.2 * kept_count > 0:
        yield "Much data was dropped. dropped.jsonl lists each line with its drop reason; some may be worth correcting."
    if "student" in stage_kinds:
        yield "A student gets closer to its teacher with more minutes, and with more source text as mono_src=FILE."
    elif "mono_tgt" not in data_counts:
        yield "Add monolingual data in the target language, as mono_tgt=FILE with the recipe auto or backtranslation."
    if any(result.get("untranslated_words", 0) > 0.03 and "terms" not in result for result in results):
        yield "Some source words remain untranslated. Provide the important ones as glossary=FILE."
    yield "Have a speaker review the sentences below: a score cannot show whether they are good enough for your use."
