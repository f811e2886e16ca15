import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from hf_lowres import UserError, run
from hf_lowres.methods.domain_adaptation.mixing import MixingStage
from hf_lowres.recipes import catalog, recipe_loader
from hf_lowres.recipes.schema import parse_stages

from fixtures import toys

DEFAULT_STAGES = ["general", "mixed"]


def get_stage_names(recipe, *arguments):
    recipe_dict = recipe_loader.apply_user_overrides(
        recipe_loader.read_recipe(catalog.find_recipe(recipe)), recipe_loader.parse_overrides(arguments)
    )
    return list(parse_stages(recipe_dict))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], DEFAULT_STAGES),
        (["stages.polish="], DEFAULT_STAGES),
        (["training.max_steps=5", "stages.mixed.share=0.6"], DEFAULT_STAGES),
        (["stages.polish.enabled=false", "stages.polish.time=2"], DEFAULT_STAGES),
        (["stages.polish.enabled=true"], [*DEFAULT_STAGES, "polish"]),
        (["stages.polish.training.max_steps=7"], [*DEFAULT_STAGES, "polish"]),
        (["stages.general.enabled=false"], ["mixed"]),
    ],
)
def test_mixed_finetune_runs_polish_only_on_request(arguments, expected):
    assert get_stage_names("mixed-finetune", *arguments) == expected


def test_extending_file_enables_a_stage_at_its_position():
    Path("custom.yaml").write_text(
        "extends: mixed-finetune\nstages: {last: {use: train}, polish: {time: 1}}\n", "utf-8"
    )
    assert get_stage_names("custom.yaml") == [*DEFAULT_STAGES, "polish", "last"]


def test_dictionary_enables_polish_unless_the_caller_disables_it(toy):
    keys = {key: toys.write_tsv(f"{key}.tsv", toys.TRAIN[:5]) for key in ("train", "general", "dictionary")}
    keys |= {"model": toy(), "src": "en", "tgt": "de"}
    assert "stage polish" in run("mixed-finetune", keys, dry_run=True)
    with pytest.raises(UserError, match="No stage of mixed-finetune uses `dictionary`"):
        run("mixed-finetune", keys | {"stages.polish.enabled": False})


def test_enabled_must_be_a_boolean():
    with pytest.raises(UserError, match=r"stages\.polish\.enabled"):
        get_stage_names("mixed-finetune", "stages.polish.enabled=perhaps")


def test_run_from_when_polish_was_the_default_resumes_with_it(toy, monkeypatch):
    files = {"train": toys.write_tsv("t.tsv", toys.TRAIN[:30]), "general": toys.write_tsv("g.tsv", toys.TRAIN[30:60])}
    keys = files | {"model": toy(trained=True), "src": "en", "tgt": "de", "training.max_steps": 2, "out": "run"}
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(MixingStage, "run", Mock(side_effect=KeyboardInterrupt))
        run("mixed-finetune", keys | {"stages.polish.enabled": True})
    with pytest.raises(UserError, match="changed: stages"):
        run("mixed-finetune", keys)
    identities = json.loads(Path("run/run.json").read_bytes())["identities"]
    Path("run/run.json").write_text(json.dumps({"format": 1, "identities": identities}), encoding="utf-8")
    with pytest.raises(UserError, match="is occupied"):
        run("mixed-finetune", keys | {"seed": 1})
    for _ in ("resumed", "finished"):
        assert [stage["name"] for stage in run("mixed-finetune", keys).metrics["stages"]] == [*DEFAULT_STAGES, "polish"]
