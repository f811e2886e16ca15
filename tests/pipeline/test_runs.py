import json
import os
import shutil
from pathlib import Path

import pytest
import sacrebleu
import yaml
from filelock import FileLock

from hf_lowres import Translator, UserError, compare, run
from hf_lowres.methods.finetuning import FineTuningStage

from fixtures import toys

SHORT_TRAINING = {"training.max_steps": 4, "training.use_cpu": toys.USE_CPU}


@pytest.fixture
def finetune(toy):
    toys.write_tsv("pairs.tsv", toys.TRAIN)

    def run_recipe(overrides=SHORT_TRAINING, recipe="finetune", **keys):
        return run(
            recipe, overrides, **{"model": toy(trained=True), "src": "en", "tgt": "de", "train": "pairs.tsv"} | keys
        )

    return run_recipe


def read_directory(directory):
    return {file.relative_to(directory): file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


def test_run_reports_the_scores_of_translator_output(finetune, toy):
    test = toys.write_tsv("test.tsv", [*toys.UNSEEN, ("<script>alert(1)</script> red dog.", "☃ rot Hund.")])
    result = finetune({"training.max_steps": 200, "training.learning_rate": "1e-2"}, model=toy(), test=test)
    assert result.folder == Path("runs/finetune")
    metrics = json.loads((result.folder / "metrics.json").read_text(encoding="utf-8"))
    (scores,) = metrics["test"]
    (stage,) = metrics["stages"]
    assert (metrics["format"], scores["name"], scores["src"], scores["tgt"]) == (1, "test.tsv", "en", "de")
    assert scores["after"]["chrf"] > scores["before"]["chrf"] + 50
    assert scores["p_value"]["chrf"] < 0.05
    assert stage["name"] == "finetune"
    assert stage["updates"] <= 200
    assert stage["seconds"] > 0
    assert stage["tokens_per_second"] > 0

    sources, references = zip(*(line.split("\t") for line in Path(test).read_text("utf-8").splitlines()), strict=True)
    assert scores["after"]["chrf"] == sacrebleu.corpus_chrf(Translator(result.model)(sources), [references]).score
    assert scores["copy"]["bleu"] == sacrebleu.corpus_bleu(sources, [references]).score
    assert compare(result.folder, test)["test"][0]["systems"][0]["chrf"] == scores["after"]["chrf"]

    page = (result.folder / "report.html").read_text(encoding="utf-8")
    assert scores["verdict"] in page
    assert "<script" not in page
    assert "http" not in page.replace("http-equiv", "")
    cached = [file.read_bytes() for file in Path(os.environ["HF_HOME"]).rglob("*") if file.is_file()]
    assert not any(b"alert(1)" in content for content in [*cached, *read_directory(result.model).values()])


def test_run_trains_a_model_from_scratch(finetune):
    result = finetune({"training.max_steps": 150, "training.batch_tokens": 400}, model="scratch")
    (scores,) = result.metrics["test"]
    assert scores["before"].items() >= scores["copy"].items()
    assert scores["after"]["chrf"] > 60
    assert "Hund" in Translator(result.model)("red dog sees here.")


def test_run_skips_training_if_only_paths_and_spellings_differ(finetune, toy, monkeypatch):
    first = finetune().metrics
    shutil.copy("pairs.tsv", "renamed.tsv")
    shutil.copytree(toy(trained=True), "elsewhere")
    monkeypatch.setattr(FineTuningStage, "run", None)
    repeated = finetune(
        {"training.max_steps": "4", "training.save_steps": 3}, train="renamed.tsv", model="elsewhere", tgt="German"
    )
    assert repeated.metrics["stages"] == first["stages"]
    assert repeated.metrics["test"] == first["test"]
    assert run("runs/finetune/recipe.yaml", out="runs/finetune").metrics["test"] == first["test"]
    assert os.listdir("runs") == ["finetune"]


def test_resolved_recipe_reproduces_the_run_from_any_directory(finetune, toy, monkeypatch):
    first = finetune({"training.max_steps": 500}, model=toy(), minutes=0.001)
    directory = first.folder.absolute()
    recipe = yaml.safe_load((directory / "recipe.yaml").read_text(encoding="utf-8"))
    assert recipe["stages"]["finetune"]["training"]["max_steps"] == first.metrics["stages"][0]["updates"] < 500
    assert "took longer than minutes" in first.metrics["notes"][-1]
    monkeypatch.chdir(directory / "stages")
    repeated = run(directory / "recipe.yaml")
    assert toys.has_same_weights(repeated.model, directory / "model")
    assert repeated.metrics["test"] == first.metrics["test"]


def test_changed_run_renames_the_default_directory_and_rejects_an_explicit_one(finetune):
    finetune()
    first = read_directory("runs/finetune")
    toys.write_tsv("pairs.tsv", toys.TRAIN[:-1])
    with pytest.raises(UserError, match=r"is occupied: it holds another run \(changed: train\)"):
        finetune(out="runs/finetune")
    finetune()
    finetune(seed=1)
    assert sorted(os.listdir("runs")) == ["finetune", "finetune.1", "finetune.2"]
    assert read_directory("runs/finetune.1") == first


def test_run_starts_from_a_model_in_the_renamed_directory(finetune):
    finetune()
    result = finetune(model="runs/finetune/model")
    assert Path(result.metrics["model"]) == Path("runs/finetune.1/model").resolve()


def test_run_rejects_an_unrelated_or_locked_directory(finetune):
    with pytest.raises(UserError, match="holds files that do not belong to a run"):
        finetune(out=".")
    assert os.listdir() == ["pairs.tsv"]
    with FileLock("runs/finetune/.lock"), pytest.raises(UserError, match="is locked"):
        finetune()


def test_dry_run_and_invalid_options_modify_no_files(finetune):
    finetune()
    before = read_directory("runs")
    plan = finetune(seed=1, dry_run=True)
    assert "finetune.1" in plan
    assert "at most 4 updates" in plan
    with pytest.raises(UserError, match="learning_rate"):
        finetune({"stages.finetune.training.learning_rat": 1})
    assert read_directory("runs") == before


def test_run_keeps_and_reports_a_better_initial_model(finetune, toy):
    result = finetune({"training.max_steps": 5, "training.learning_rate": 0.5})
    assert "The starting model won" in result.metrics["notes"][0]
    assert toys.has_same_weights(result.model, toy(trained=True))
    assert result.metrics["test"][0]["p_value"]["chrf"] == 1


@pytest.mark.parametrize("count", [2, 40])
def test_run_claims_no_gain_with_too_few_pairs(finetune, count):
    result = finetune(train=toys.write_tsv("few.tsv", toys.TRAIN[:count]))
    assert "No gain is proven" in (result.folder / "report.html").read_text(encoding="utf-8")


def test_run_weights_are_independent_of_the_test_set(finetune, toy):
    options = {"training.max_steps": 30, "training.eval_steps": 10, "clean": False}
    tests = [toys.UNSEEN, [(source, "quiz") for source, _ in toys.UNSEEN]]
    first, second = (
        finetune(options, model=toy(), test=toys.write_tsv("t.tsv", test), out=f"r{i}") for i, test in enumerate(tests)
    )
    assert toys.has_same_weights(first.model, second.model)


def test_run_chains_stages_and_scores_each_test_set(finetune, toy):
    Path("two.yaml").write_text(
        "stages:\n  first: {use: train, data: [general, train]}\n  second: {use: train}\n", "utf-8"
    )
    tests = [
        {"path": toys.write_tsv("t.tsv", toys.UNSEEN), "lines": lines, "domain": lines} for lines in ("1-9", "10-40")
    ]
    general = toys.write_tsv("general.tsv", [*toys.create_pairs(900)[640:], toys.UNSEEN[0]])
    metrics = finetune(
        {"training.max_steps": 20, "clean": False}, "two.yaml", model=toy(), general=general, test=tests
    ).metrics
    first, second = metrics["stages"]
    assert second["dev"][0]["score"] == first["chosen"]["score"] > first["dev"][0]["score"]
    assert [(test["name"], test["pairs"]) for test in metrics["test"]] == [("1-9", 9), ("10-40", 31)]
    (dropped,) = map(json.loads, Path("runs/two/dropped.jsonl").read_text("utf-8").splitlines())
    assert (dropped["origin"], dropped["line"], dropped["reason"]) == ("general.tsv", 261, "overlaps test")


def test_new_language_recipe_trains_a_language_without_a_tag(finetune, toy):
    pairs = toys.convert_to_new_language(toys.TRAIN)
    toys.write_tsv("new.tsv", [*pairs, pairs[0], ("here " * 70, "meta " * 70)])
    Path("plain.txt").write_text("ʔuki\n", encoding="utf-8")
    options = {"training.max_steps": 200, "training.learning_rate": "1e-2", "stages.vocabulary.related": "de"}
    keys = {"model": toy("mbart50", trained=True), "tgt": "hch", "train": "new.tsv", "mono_tgt": "plain.txt"}
    assert "add the tag hch_XX, started from de_DE" in finetune(options, "new-language", dry_run=True, **keys)
    result = finetune(options, "new-language", **keys)
    (scores,) = result.metrics["test"]
    added, _ = result.metrics["stages"]
    assert scores["before_is_copy"]
    assert scores["after"]["chrf"] > 70
    assert "ʔ" in added["added"]["characters"]
    assert added["added"]["pieces"]["hch"] >= 12
    assert added["added"]["summary"] in (result.folder / "report.html").read_text(encoding="utf-8")
    dropped = [json.loads(line) for line in (result.folder / "dropped.jsonl").read_text("utf-8").splitlines()]
    assert {("duplicate", 601), ("too long", 602)} <= {(row["reason"], row["line"]) for row in dropped}


def test_finished_run_is_not_modified_and_overrides_replace_its_resolved_options(finetune):
    first = finetune()
    shutil.rmtree(first.folder / "stages")
    (first.model / "README.md").write_text("Mine", encoding="utf-8")
    before = {name: content for name, content in read_directory(first.folder).items() if name.name != "clock.json"}
    assert finetune().metrics == first.metrics
    assert before.items() <= read_directory(first.folder).items()
    overrides = {"training.max_steps": 6, "training.per_device_train_batch_size": 8, "train.weight": 2}
    assert run(first.folder / "recipe.yaml", overrides, out="other").metrics["stages"][0]["updates"] == 6
    for key in ("trian", "stages.polsh", "training.max_stps"):
        with pytest.raises(UserError, match="cannot be unset"):
            finetune({key: None})
