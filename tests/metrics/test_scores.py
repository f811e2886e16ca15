import math
import os
from pathlib import Path

import evaluate
import pytest
import sacrebleu

from hf_lowres import metrics
from hf_lowres.metrics.scores import compare_systems, compute_score
from hf_lowres.metrics.verdict import compare_with_baseline, format_verdict, is_significant_gain
from hf_lowres.text.languages import Direction

from fixtures import toys

SOURCES, REFERENCES = map(list, zip(*toys.create_pairs(60), strict=True))
TRUNCATED = [" ".join(reference.split()[1:]) for reference in REFERENCES]


def test_compute_score_matches_hand_computed_bleu():
    # 4/5, 3/4, 2/3 and 1/2 of the n-grams match, and the lengths are equal.
    assert compute_score("bleu", ["a b c d x"], ["a b c d e"], "en") == pytest.approx(100 * math.pow(0.2, 0.25))


@pytest.mark.parametrize(
    ("tgt", "text"), [("zh", "今天天气很好我们去公园"), ("ja", "きょうはいいてんきですね"), ("th", "วันนี้อากาศดีมาก")]
)
def test_compute_score_tokenizes_languages_without_spaces(tgt, text):
    assert compute_score("bleu", [text[:-1]], [text], "en") == 0
    assert compute_score("bleu", [text[:-1]], [text], tgt) > 80


def test_compare_systems_detects_only_real_differences():
    result = compare_systems([TRUNCATED, REFERENCES, TRUNCATED, [REFERENCES[0], *TRUNCATED[1:]]], REFERENCES, "de")
    assert result.scores[0]["chrf"] == sacrebleu.corpus_chrf(TRUNCATED, [REFERENCES]).score
    assert result.scores[0]["chrf++"] == sacrebleu.corpus_chrf(TRUNCATED, [REFERENCES], word_order=2).score
    assert result.p_values[1]["chrf"] < 0.01
    assert result.p_values[2] == {"chrf": 1, "chrf++": 1, "bleu": 1}
    assert result.p_values[3]["chrf"] > 0.05
    assert "tok:13a" in result.signatures["bleu"]


@pytest.mark.parametrize(
    ("before", "after", "pair_count", "expected"),
    [
        (TRUNCATED, REFERENCES, 60, "is better than the starting model"),
        (None, REFERENCES, 60, "is better than copying"),
        (TRUNCATED, REFERENCES, 3, "too few to tell"),
        (TRUNCATED, TRUNCATED, 60, "could be chance"),
        (REFERENCES, TRUNCATED, 60, "is worse"),
        (["?"] * 60, SOURCES, 60, "copying the source scores"),
    ],
)
def test_format_verdict_describes_each_outcome(before, after, pair_count, expected):
    test = compare_with_baseline(
        Direction("en", "de"),
        SOURCES[:pair_count],
        REFERENCES[:pair_count],
        before and before[:pair_count],
        after[:pair_count],
    )
    assert expected in format_verdict(test)
    assert is_significant_gain(test) == ("is better" in expected)


@pytest.mark.parametrize("name", ["chrf", "chrf++", "bleu"])
def test_load_works_offline_and_caches_no_text(name, hub):
    module = metrics.load(name)
    result = module.compute(predictions=TRUNCATED, references=REFERENCES, tgt="German")
    assert isinstance(module, evaluate.Metric)
    assert not hub.requests
    assert result["score"] == compute_score(name, TRUNCATED, REFERENCES, "de")
    assert "version:" in result["signature"]
    assert not list(Path(os.environ["HF_HOME"], "metrics").rglob("*.arrow"))
