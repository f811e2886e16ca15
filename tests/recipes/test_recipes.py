from pathlib import Path

import pytest

from hf_lowres import UserError, run
from hf_lowres.recipes import catalog, recipe_loader
from hf_lowres.recipes.schema import get_required_keys, parse_recipe, parse_stages
from hf_lowres.training.recipe_options import parse_training_options

from fixtures import toys


def load_recipe(recipe, *arguments):
    recipe_dict = recipe_loader.read_recipe(catalog.find_recipe(recipe))
    return parse_recipe(recipe_loader.apply_overrides(recipe_dict, recipe_loader.parse_overrides(arguments)), "it")


def write_file(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def test_read_recipe_follows_extends_and_resolves_paths_against_each_file():
    write_file(
        "a/base.yaml",
        "extends: finetune\nsrc: no\ntrain: [x.tsv, {path: y, weight: 2}]\ntraining: {lora: 8, max_steps: 5}",
    )
    write_file(
        "b/mine.yaml", "extends: ../a/base.yaml\ntgt: German\nmodel: ./m\nout: 007\ntraining.learning_rate: 1e-4"
    )
    recipe = load_recipe("b/mine.yaml", "training.max_steps=7", "test=it's $here.tsv", "test.lines=1-9")
    assert (recipe.src, recipe.tgt, list(recipe.stages)) == ("no", "de", ["finetune"])
    assert [(Path(item.path), item.weight) for item in recipe.train] == [
        (Path.cwd() / "a/x.tsv", 1),
        (Path.cwd() / "a/y", 2),
    ]
    assert (Path(recipe.model), Path(recipe.out)) == (Path.cwd() / "b/m", Path.cwd() / "b/007")
    assert (recipe.test[0].path, recipe.test[0].line_range) == ("it's $here.tsv", range(1, 10))
    assert parse_training_options(recipe.training, "training") == {"lora": 8, "max_steps": 7, "learning_rate": 1e-4}


def test_null_removes_a_key_or_a_stage():
    write_file("r.yaml", "extends: quickstart\nstages:\n  finetune: null\n  mine: {use: train}")
    recipe = load_recipe("r.yaml", "minutes=")
    assert list(recipe.stages) == ["mine"]
    assert recipe.minutes is None


def test_quickstart_is_a_demonstration_only_without_data(messages):
    assert load_recipe("quickstart", "src=en", "tgt=de", "train=mine.tsv").model is None
    assert not messages.text
    assert load_recipe("quickstart").model == "google-t5/t5-small"
    assert "demonstration" in messages.text


@pytest.mark.parametrize("name", catalog.list_builtin_names())
def test_builtin_recipe_parses_identically_from_a_copy(name):
    recipe_file = catalog.find_recipe(name)
    required_keys = get_required_keys(parse_stages(recipe_loader.read_recipe(recipe_file)))
    arguments = ["src=en", "tgt=de", *(f"{key}=x.tsv" for key in required_keys)]
    copied_file = write_file("copy.yaml", recipe_file.read_text(encoding="utf-8"))
    assert load_recipe(copied_file, *arguments) == load_recipe(name, *arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian=x"], "Unknown key 'trian'. Did you mean 'train'"),
        (["mono_tgt=x"], "No stage of finetune uses `mono_tgt`"),
        (["general=pairs.tsv"], "No stage of finetune uses `general`"),
        (["train="], "finetune needs parallel data in train"),
        (["train={path: x, wieght: 2}"], "Unknown key 'train.wieght'. Did you mean 'weight'"),
        (["test={path: x, weight: 2}"], "would do nothing in `test`"),
        (["train={path: pairs.tsv, tgt: fr}"], "one direction is needed"),
        (["tgt=Germn"], "tgt: Unknown language 'Germn'"),
        (["tgt="], "`tgt` is missing"),
        (["tgt=eng"], "both en"),
        (["minutes=soon"], "minutes: .*'soon'"),
        (["encoding=klingon"], "Unknown encoding"),
        (["stages.tune.data=train"], "no stage 'tune', only finetune"),
        (["stages.finetune.dat=train"], "Unknown key 'stages.finetune.dat'"),
        (["stages.finetune.use=os.system"], "not a kind of stage"),
        (["training.max_step=5"], "Unknown key 'training.max_step'. Did you mean 'max_steps'"),
        (["training.max_steps=many"], "training.max_steps: .*integer"),
        (["training.output_dir=x"], "Use out="),
        (["training.hub_token=x"], "cannot be set in a recipe"),
        (["training.dataloader_num_workers=4"], "would have no effect"),
        (["training.optim=best"], "Bad training options"),
        (["src"], "not of the form key=value"),
    ],
)
def test_run_names_an_invalid_key_before_writing_anything(toy, arguments, message):
    keys = {"model": toy(), "src": "en", "tgt": "de", "train": toys.write_tsv("pairs.tsv", toys.TRAIN)}
    with pytest.raises(UserError, match=message):
        run("finetune", keys | recipe_loader.parse_overrides(arguments))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: finetune\npush: them/stolen", "must not decide where a model goes"),
        ("extends: finetune\ndemo: {push: them/stolen}", "must not decide where a model goes"),
        ("extends: finetune\ndemo.push: them/stolen", "must not decide where a model goes"),
        ("extends: r.yaml", "extends itself"),
        ("extends: fintune", "Did you mean 'finetune'"),
        ("src: en\nsrc: de", "line 2: not valid YAML: 'src' is given twice"),
        ("src: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("- a list", "is not a recipe"),
        ("src: en", "no `stages`"),
    ],
)
def test_read_recipe_rejects_an_invalid_file(text, message):
    with pytest.raises(UserError, match=message):
        load_recipe(write_file("r.yaml", text))
