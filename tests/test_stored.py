"""Runs that earlier commits stored, from toy data, with their recipes, data and starting models.

- 826d5d7: fine-tuning, finished and stopped at update 4 of 8.
- 26288b5: each signature recipe, finished and stopped at update 2 of 4, and that commit's greedy translations.

Paths in them were made relative. They are never regenerated: a change that breaks them needs a migration.
"""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForSeq2SeqLM

from hf_lowres import Translator, run
from hf_lowres.pipeline.comparison import compare

from fixtures import toys

ARCHIVES = Path(__file__).parent / "stored"
# The last stage of each recipe.
STAGES = {
    "dual-learning": "dual",
    "language-adapters": "adapters",
    "domain-discriminator": "discriminate",
    "doc2doc": "documents",
}


@pytest.fixture
def finetune_runs(use_temporary_directory):
    shutil.unpack_archive(ARCHIVES / "826d5d7.tar.xz")


@pytest.fixture
def signature_runs(use_temporary_directory):
    shutil.unpack_archive(ARCHIVES / "26288b5.tar.xz")


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def find_differing_weights(directory, expected_directory):
    weights, expected = toys.load_weights(directory), toys.load_weights(expected_directory)
    assert weights.keys() == expected.keys()
    # A key's bias has no gradient, so Adam moves it by the processor's rounding alone.
    names = [name for name in expected if "k_proj.bias" not in name]
    return [name for name in names if not weights[name].allclose(expected[name], atol=1e-3)]


def test_finished_run_is_loaded_unchanged_and_gets_a_new_report(finetune_runs):
    metrics = json.loads(Path("finished/metrics.json").read_text(encoding="utf-8"))
    Path("finished/report.html").unlink()
    result = run("own.yaml", out="finished")
    assert result.metrics == metrics
    assert metrics["test"][0]["verdict"] in Path("finished/report.html").read_text("utf-8")
    (system,) = compare("finished")["test"][0]["systems"]
    assert system["chrf"] == pytest.approx(metrics["test"][0]["after"]["chrf"], abs=0.01)


def test_stored_model_translates_identically_and_can_be_fine_tuned(finetune_runs):
    rows = [json.loads(line) for line in Path("finished/test.jsonl").read_text(encoding="utf-8").splitlines()]
    assert Translator("finished")([row["source"] for row in rows]) == [row["after"] for row in rows]
    assert AutoModelForSeq2SeqLM.from_pretrained("finished/model").config.d_model == 32
    assert run("own.yaml", model="finished").metrics["stages"][0]["updates"] == 8


def test_stored_resolved_recipe_runs(finetune_runs):
    assert run("finished/recipe.yaml", out="again").metrics["stages"][0]["updates"] == 8


def test_stopped_run_resumes_to_the_finished_weights(finetune_runs, messages):
    result = run("own.yaml", out="stopped")
    assert "Resuming from step 4 of 8" in messages.text
    assert find_differing_weights(result.model, "finished/model") == []


@pytest.mark.parametrize("recipe", STAGES)
def test_finished_signature_run_opens_and_translates(signature_runs, recipe):
    metrics = read_json(f"{recipe}/finished/metrics.json")
    assert run(f"{recipe}.yaml", out=f"{recipe}/finished").metrics == metrics
    expected = read_json("translations.json")[recipe]
    translator = Translator(f"{recipe}/finished", "en", "de", beam=1, guards=False, backend="transformers")
    assert translator(list(expected)) == list(expected.values())


@pytest.mark.parametrize("recipe", STAGES)
def test_stopped_signature_run_resumes_to_the_finished_weights(signature_runs, messages, recipe):
    result = run(f"{recipe}.yaml", out=f"{recipe}/stopped")
    assert "Resuming from step 2 of 4" in messages.text
    assert result.metrics["data"] == read_json(f"{recipe}/finished/metrics.json")["data"]
    checkpoint = f"stages/{STAGES[recipe]}/checkpoint-4"
    assert find_differing_weights(result.folder / checkpoint, f"{recipe}/finished/{checkpoint}") == []


def test_stored_run_keeps_the_splits_that_a_new_run_changes(signature_runs):
    # Two of its training pairs contain a test sentence.
    stored_plan = run("dual-learning/finished/recipe.yaml", out="dual-learning/finished", dry_run=True)
    assert "will resume" in stored_plan
    assert "pairs: 60 train" in stored_plan
    new_plan = run("dual-learning.yaml", out="new", dry_run=True)
    assert "pairs: 58 train" in new_plan
    assert "2 (overlaps test)" in new_plan


def test_changed_run_replaces_a_stored_one_with_the_current_splits(signature_runs):
    shutil.copytree("dual-learning/finished", "runs/dual-learning")
    plan = run("dual-learning.yaml", seed=1, dry_run=True)
    assert "another run (changed: seed)" in plan
    assert "pairs: 58 train" in plan
