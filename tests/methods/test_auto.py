import errno
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from hf_lowres import Translator, UserError, run
from hf_lowres.errors import DeviceMemoryError
from hf_lowres.methods.auto import stage as auto
from hf_lowres.methods.auto.planning import Step
from hf_lowres.methods.backtranslation.offline import BacktranslationStage
from hf_lowres.methods.finetuning import FineTuningStage

from fixtures import monolingual, toys
from fixtures.dual_gradients import SOURCES, TARGETS

TRAINING = {"max_steps": 120, "learning_rate": 1e-2, "eval_strategy": "no", "batch_tokens": 400}


@pytest.fixture
def recipe_keys(toy, model_pair):
    data = {"train": toys.TRAIN[:30], "dev": toys.TRAIN[100:140], "test": toys.UNSEEN}
    files = {key: toys.write_tsv(f"{key}.tsv", pairs) for key, pairs in data.items()}
    files["mono_tgt"] = monolingual.write_lines("plain.de", TARGETS)
    return files | {"model": toy(), "reverse_model": model_pair()[1], "src": "en", "tgt": "de", "training": TRAINING}


def get_step_results(result):
    return {step["name"]: step["result"] for step in result.metrics["stages"][0]["steps"]}


def test_auto_resumes_after_interrupt_and_saved_recipe_reproduces_model(recipe_keys, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BacktranslationStage, "run", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run("auto", recipe_keys)
    assert Translator("runs/auto")("red dog.").startswith("rot")

    result = run("auto", recipe_keys)
    first_step, second_step, _ = result.metrics["stages"][0]["steps"]
    assert (first_step["result"], second_step["name"], second_step["result"]) == ("kept", "backtranslation", "kept")
    assert second_step["after"] > first_step["after"] + 5
    assert first_step["after"] == second_step["before"]
    assert second_step["reason"] in (result.folder / "report.html").read_text(encoding="utf-8")

    saved_recipe = yaml.safe_load((result.folder / "recipe.yaml").read_text(encoding="utf-8"))
    assert list(saved_recipe["stages"])[:4] == ["finetune", "reverse", "synthesis", "mixed"]
    assert "minutes" not in saved_recipe
    assert toys.has_same_weights(run(result.folder / "recipe.yaml", out="again").model, result.model)


def test_auto_discards_step_without_dev_improvement(recipe_keys, toy):
    recipe_keys["dictionary"] = toys.write_tsv("words.tsv", toys.LEXICON.items())
    result = run("auto", recipe_keys | {"model": toy(trained=True), "training": {"max_steps": 2, "learning_rate": 0.1}})
    assert list(get_step_results(result).values()) == ["kept", "dropped", "dropped", "dropped"]
    saved_recipe = yaml.safe_load((result.folder / "recipe.yaml").read_text(encoding="utf-8"))
    assert list(saved_recipe["stages"]) == ["finetune"]
    assert not {"mono_tgt", "reverse_model", "dictionary"} & saved_recipe.keys()
    assert result.reverse_model is None
    assert "starting model won" in result.metrics["notes"][0]
    assert [file.name for file in (result.folder / "stages/auto/mixed").iterdir()] == ["stage.json"]


def test_auto_lists_each_dropped_pair_once(recipe_keys):
    long_pair = " ".join(toys.ENGLISH * 6), " ".join(toys.GERMAN * 6)
    recipe_keys |= {"train": toys.write_tsv("long.tsv", [*toys.TRAIN[:30], long_pair]), "clean": False}
    result = run("auto", recipe_keys | {"training": {"max_steps": 2}})
    assert (result.folder / "dropped.jsonl").read_text(encoding="utf-8").count(f'"source": "{long_pair[0]}"') == 1


def test_step_uses_filtered_pairs_after_filtering():
    step = Step(
        "back",
        "",
        {
            "pairs": BacktranslationStage(use="backtranslate"),
            "mixed": FineTuningStage(use="train", data=["train", "pairs"]),
        },
    )
    assert step.use_filtered_data(["finetune"]) == step
    assert step.use_filtered_data(["finetune", "filter"]).stages["mixed"].data == ["filter", "pairs"]


@pytest.mark.parametrize("key", ["train", "general"])
def test_auto_plans_filtering_only_for_noisy_train_data(recipe_keys, key):
    noisy_pairs = [(source, " ".join([target] * 12)) for source, target in toys.TRAIN[400:420]]
    recipe_keys["general"] = toys.write_tsv("general.tsv", toys.TRAIN[200:400])
    recipe_keys[key] = toys.write_tsv("faulty.tsv", toys.TRAIN[200:400] + noisy_pairs)
    assert ("filtering:" in run("auto", recipe_keys, dry_run=True)) == (key == "train")


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (UserError("No pairs."), "No pairs."),
        (DeviceMemoryError("No memory."), "No memory."),
        (RuntimeError("bad shape\nat line 3"), "RuntimeError: bad shape"),
    ],
)
def test_auto_skips_failed_step_and_records_reason(recipe_keys, monkeypatch, error, reason):
    monkeypatch.setattr(BacktranslationStage, "run", Mock(side_effect=error))
    result = run("auto", recipe_keys | {"training": {"max_steps": 2}})
    assert get_step_results(result)["backtranslation"] == f"given up ({reason})"
    assert [file.name for file in (result.folder / "stages/auto/reverse").iterdir()] == ["not-tried.txt"]


def test_auto_stops_on_full_disk_and_keeps_completed_stages(recipe_keys, monkeypatch):
    monkeypatch.setattr(BacktranslationStage, "run", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(UserError, match="The disk is full"):
        run("auto", recipe_keys | {"training": {"max_steps": 2}})
    assert Path("runs/auto/stages/auto/reverse/stage.json").exists()


def test_auto_runs_offline_and_resumes_online(recipe_keys, hub, monkeypatch, messages):
    # No other test uses this language, so the model cannot be in the shared cache.
    hub.add("Helsinki-NLP/opus-mt-lb-en", recipe_keys.pop("reverse_model"))
    recipe_keys |= {"tgt": "lb", "clean": False, "training": {"max_steps": 2}, "out": "run"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr(BacktranslationStage, "run", Mock(side_effect=KeyboardInterrupt))
        run("auto", recipe_keys)
    assert "Continuing without a pretrained reverse_model for lb-en" in messages.text
    monkeypatch.setattr(BacktranslationStage, "run", Mock(side_effect=UserError("No pairs.")))
    assert "backtranslation" in get_step_results(run("auto", recipe_keys))


def test_auto_skips_steps_that_exceed_time_budget(recipe_keys, monkeypatch):
    monkeypatch.setattr(auto, "_MIN_COST_FRACTION", 1e6)
    step_results = get_step_results(run("auto", recipe_keys | {"training": {"max_steps": 2}}))
    assert step_results == {"finetune": "kept"} | dict.fromkeys(
        ["backtranslation", "longer"], "not tried, for lack of time"
    )


def test_auto_plan_depends_on_data_and_lists_reasons(recipe_keys):
    extra_data = {
        "mono_src": monolingual.write_lines("plain.en", SOURCES),
        "general": toys.write_tsv("more.tsv", toys.TRAIN[200:]),
    }
    plan = run("auto", recipe_keys | extra_data, dry_run=True)
    steps = [line.split(":")[0].strip() for line in plan.splitlines() if line[2:3].isdigit()]
    assert steps == ["1. finetune", "2. data-selection", "3. backtranslation", "4. second round", "5. longer"]

    new_language_file = toys.write_tsv("new.tsv", toys.convert_to_new_language(toys.TRAIN))
    plan = run(
        "auto", model=recipe_keys["model"], src="en", tgt="cs", train=new_language_file, clean=False, dry_run=True
    )
    assert "1. new-language: the model was not trained for en-cs" in plan
    assert "No back-translation" in plan


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"mono_tgt": None}, "no effect without mono_tgt"), ({"stages.more.use": "train"}, "must be the only stage")],
)
def test_auto_rejects_unused_options(recipe_keys, overrides, message):
    with pytest.raises(UserError, match=message):
        run("auto", {key: value for key, value in (recipe_keys | overrides).items() if value})
