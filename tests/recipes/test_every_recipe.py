from pathlib import Path

import pytest

from hf_lowres import Translator, run
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.recipes import catalog, recipe_loader, schema

from fixtures import manual, monolingual, toys


def write_data(*keys):
    parallel_data = {
        "train": toys.TRAIN[:40],
        "general": toys.TRAIN[40:80],
        "dictionary": toys.LEXICON.items(),
        "dev": toys.UNSEEN[:3],
        "test": toys.UNSEEN[3:6],
    }
    files = {key: toys.write_tsv(f"{key}.tsv", pairs) for key, pairs in parallel_data.items()}
    files["mono_src"] = monolingual.write_lines("a.en", [source for source, _ in toys.TRAIN[100:125]])
    files["mono_tgt"] = monolingual.write_lines("b.de", [target for _, target in toys.TRAIN[140:165]])
    return {key: file for key, file in files.items() if key in keys}


def create_recipe_overrides(name, model):
    if name == "single-encoder":
        dual_encoder_model = LoadedModel.load(model)
        dual_encoder_model.set_second_encoder(LoadedModel.load(model), 0.1)
        model = Path("dual")
        dual_encoder_model.save(model)
    german_to_french = {"src": "de", "tgt": "fr", "test": toys.write_data_item("test", toys.UNSEEN[:3], "de", "fr")}
    return {
        "doc2doc": lambda: {"train.documents": "files"},
        "filtering": lambda: {"stages.filter.scorer": "model", "stages.filter.threshold": 0.01},
        "mining": lambda: (
            {
                "stages.mine.scorer": "model",
                "mono_tgt": monolingual.write_lines("c.de", [target for _, target in toys.TRAIN[100:125]]),
            }
            | write_data("train")
        ),
        "data-selection": lambda: write_data("train"),
        "domain-discriminator": lambda: write_data("general"),
        "pivot": lambda: german_to_french | {"training": None},
        "teacher-student": lambda: (
            german_to_french | {"train": toys.write_data_item("train", toys.TRAIN[:30], "de", "en"), "dev": None}
        ),
        "pretrain": lambda: write_data("mono_tgt"),
        "mixed-pretrain": lambda: write_data("mono_tgt"),
        "pretrained-encoder": lambda: {"stages.encoder.encoder": str(toys.save_bert())},
        "single-encoder": lambda: {"model": model},
        "unsupervised-phrase": lambda: write_data("dictionary") | {"training": None, "stages.phrases.rounds": 1},
        "word-by-word": lambda: write_data("dictionary") | {"training": None},
        "word-vectors": lambda: {"model": "scratch"},
    }.get(name, dict)()


@pytest.mark.parametrize("name", sorted(set(catalog.list_builtin_names()) - manual.list_documented_recipes()))
def test_undocumented_recipe_writes_a_working_model_and_a_report(name, trilingual):
    stages = schema.parse_stages(recipe_loader.read_recipe(catalog.find_recipe(name)))
    required_keys = schema.get_required_keys(stages)
    keys = {"src": "en", "tgt": "de", "model": trilingual, "clean": False, "training": {"max_steps": 2}}
    held_out_keys = ["test", "dev"] if "train" in required_keys else ["test"]
    keys |= write_data(*required_keys, *held_out_keys) | create_recipe_overrides(name, trilingual)
    result = run(name, {key: value for key, value in keys.items() if value is not None})
    assert [stage["name"] for stage in result.metrics["stages"]] == list(stages)
    assert result.metrics["test"]
    assert (result.folder / "report.html").exists()
    assert len(Translator(result.model, beam=1)(["red dog."])) == 1
