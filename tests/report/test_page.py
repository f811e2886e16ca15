import shutil
import statistics
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import html

from hf_lowres import UserError, compare, run
from hf_lowres.corpus.table import Corpus
from hf_lowres.metrics.domains import compute_domain_scores
from hf_lowres.report.advice import generate_advice
from hf_lowres.report.examples import mark_differences
from hf_lowres.text.languages import Direction

from fixtures import toys

HTML_INJECTION = '<img src=x onerror="alert(1)"> & {{ 7*7 }}'


def test_mark_differences_compares_words_or_characters():
    assert mark_differences("a red dog", "a green dog", "en") == [("a ", False), ("red", True), (" dog", False)]
    assert mark_differences("我喜欢狗", "我喜欢猫", "zh") == [("我喜欢", False), ("狗", True)]


@given(st.text(max_size=30), st.text(max_size=30), st.sampled_from(["ar", "ja"]))
def test_mark_differences_preserves_text_and_ignores_equal_texts(text, other_text, code):
    assert "".join(span for span, _ in mark_differences(text, other_text, code)) == text
    assert not any(differs for _, differs in mark_differences(text, text, code))


@pytest.fixture
def finetune(toy):
    train = toys.write_tsv("pairs.tsv", toys.TRAIN[:200])

    def run_finetune(out, test=toys.UNSEEN, steps=30, **overrides):
        tests = [{"path": toys.write_tsv("test.tsv", test), "domain": HTML_INJECTION}]
        training = {"max_steps": steps, "learning_rate": 1e-2, "batch_tokens": 400}
        overrides |= {"model": toy(), "src": "en", "tgt": "de", "train": train, "test": tests}
        return run("finetune", out=out, training=training, **overrides)

    return run_finetune


def test_report_has_all_sections_and_escapes_user_text(finetune):
    result = finetune("run", [(f"{HTML_INJECTION} {source}", target) for source, target in toys.UNSEEN], steps=80)
    page = html.parse(result.folder / "report.html").getroot()
    text = page.text_content()
    (test,) = result.metrics["test"]
    assert page.find_class("verdict")[0].text == test["verdict"]
    assert f"± {test['margins']['after']['chrf']:.1f}" in text
    headings = ["by sentence length", "What to try next", "Lowest-confidence", "Most improved", "what it cost"]
    assert all(fragment in text for fragment in [*headings, HTML_INJECTION, "quotes your test data"])
    assert not page.xpath("//img|//script")
    assert page.xpath("//ins")
    assert len(page.xpath("//circle")) == len(result.metrics["stages"][0]["dev"])
    assert all(0 < row["confidence"] <= 1 for row in result.sentences)


def test_compare_uses_stored_test_set_and_groups_seeds(finetune):
    runs = [finetune("a"), finetune("longer", steps=90), finetune("b", seed=1)]
    shutil.copytree("a", "copy")
    (test,) = compare(["a", "longer", "b", "copy"])["test"]
    scores = [result.metrics["test"][0]["after"]["chrf"] for result in runs]
    assert [system["chrf"] for system in test["systems"][:3]] == scores
    seed_group, longer_group = test["groups"]
    assert seed_group["runs"] == ["a", "b"]
    assert longer_group["updates"] == {"mean": 90, "deviation": None}
    assert seed_group["chrf"] == {"mean": statistics.fmean(scores[::2]), "deviation": statistics.stdev(scores[::2])}

    process = toys.run_cli("evaluate", "a", "longer", "b", "--report", "all.html")
    page = html.parse("all.html").getroot().text_content()
    assert "a, b" in process.stdout
    assert "longer is better than a" in page
    assert "a, b" in page

    finetune("other", toys.UNSEEN[1:])
    with pytest.raises(UserError, match="a and other were tested on different pairs"):
        compare(["a", "other"])
    assert compare(["a", "other"], "test.tsv", sentences=True)["sentences"][0]["confidence"] > 0


@pytest.mark.parametrize("name", ["test.tsv", "existing.html"])
def test_report_option_never_overwrites_other_file(name):
    Path(name).write_text("user data", encoding="utf-8")
    process = toys.run_cli("evaluate", "model", "--test", "test.tsv", "--report", name)
    assert process.returncode == 2
    assert name in process.stderr
    assert Path(name).read_text(encoding="utf-8") == "user data"


def test_compute_domain_scores_scores_each_domain():
    test = Corpus.from_pairs(
        Direction("en", "de"), ["a", "b", "c"], ["eins", "zwei", "drei"], domains=["law", "it", "law"]
    )
    assert compute_domain_scores(test, ["eins", "x", "drei"]) == {
        "law": {"pairs": 2, "chrf": 100},
        "it": {"pairs": 1, "chrf": 0},
    }


def test_generate_advice_depends_on_metrics():
    def get_advice(scores, **data):
        stages = [{"use": "train", "dev": [{"score": score} for score in scores]}]
        return " ".join(generate_advice({"data": {"train": 100, "dropped": {}} | data, "test": [], "stages": stages}))

    assert "still rising" in get_advice([20, 30])
    assert "still rising" not in get_advice([20, 30, 29])
    assert "mono_tgt" in get_advice([])
    assert "mono_tgt" not in get_advice([], mono_tgt=500)
    assert "dropped.jsonl" in get_advice([], dropped={"duplicate": 30})
