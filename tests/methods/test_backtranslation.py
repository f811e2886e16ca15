import json
from pathlib import Path

import pytest

from hf_lowres import Translator, UserError, run
from hf_lowres.corpus.load import parse_data, read_item
from hf_lowres.methods.backtranslation import shards
from hf_lowres.methods.backtranslation.filtering import SyntheticPairFilter
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.pretrained_model import load_tokenization_spec
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction
from hf_lowres.training.translation_trainer import TranslationTrainer

from fixtures import toys
from fixtures.dual_gradients import SOURCES, TARGETS

FAST_OPTIONS = {"training.max_steps": 3, "training.use_cpu": toys.USE_CPU, "training.batch_tokens": 400}


def write_lines(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name


@pytest.fixture
def recipe_keys(model_pair):
    model, reverse_model = model_pair()
    data = {"train": toys.write_tsv("pairs.tsv", toys.TRAIN), "mono_tgt": write_lines("plain.de", TARGETS)}
    write_lines("plain.en", SOURCES)
    return {"model": model, "reverse_model": reverse_model, "src": "en", "tgt": "de"} | data


def read_synthetic_pairs(result, stage="synthesis"):
    lines = (result.folder / "stages" / stage / "pairs.jsonl").read_text(encoding="utf-8").splitlines()
    return [(row["en"], row["de"]) for row in (json.loads(line)["translation"] for line in lines)]


def is_correct_translation(source, target):
    return " ".join(toys.LEXICON.get(word, "") for word in source[:-1].split()) + "." == target


def test_backtranslation_outperforms_finetuning_on_small_corpus(recipe_keys, toy):
    small_corpus_keys = {
        "train": toys.write_tsv("few.tsv", toys.TRAIN[:30]),
        "dev": toys.write_tsv("dev.tsv", toys.TRAIN[100:140]),
    }
    small_corpus_keys |= {"model": toy("marian"), "test": toys.write_tsv("test.tsv", toys.UNSEEN)}
    options = FAST_OPTIONS | {"training.max_steps": 200, "training.learning_rate": 1e-2, "training.eval_steps": 200}
    result = run(
        "backtranslation", options | {"stages.reverse": None, "stages.polish": None}, **recipe_keys | small_corpus_keys
    )
    baseline = run("finetune", options, src="en", tgt="de", **small_corpus_keys)
    assert result.metrics["test"][0]["after"]["chrf"] > baseline.metrics["test"][0]["after"]["chrf"] + 10
    synthetic_pairs = read_synthetic_pairs(result)
    assert sum(is_correct_translation(*pair) for pair in synthetic_pairs) > 0.9 * len(synthetic_pairs)
    assert 0.9 * len(synthetic_pairs) > 250
    assert result.reverse_model is None
    assert "Generated " in (result.folder / "report.html").read_text(encoding="utf-8")


def test_backtranslation_excludes_test_sentences_on_both_sides(recipe_keys):
    test = toys.write_tsv(
        "test.tsv",
        [("Other words. More.", f"{TARGETS[0]} Andere Worte."), *((source, "Anders.") for source in SOURCES[:40])],
    )
    monolingual_sentences = [
        TARGETS[0],
        *(" ".join(map(toys.LEXICON.get, source[:-1].split())) + "." for source in SOURCES[:80]),
    ]
    result = run(
        "backtranslation",
        FAST_OPTIONS,
        **recipe_keys | {"test": test, "mono_tgt": write_lines("other.de", monolingual_sentences)},
    )
    sources, targets = zip(*read_synthetic_pairs(result), strict=True)
    assert TARGETS[0] not in targets
    assert not set(sources) & set(SOURCES[:40])
    dropped = (result.folder / "dropped.jsonl").read_text(encoding="utf-8")
    assert "overlaps test, in mono_tgt" in dropped
    assert "overlaps test, in synthesis" in dropped
    assert Translator(result.reverse_model)("rot Hund hier.") == "red dog here."


def test_synthetic_pair_filter_reports_drop_reasons(recipe_keys):
    direction = Direction("de", "en")
    real_corpus = read_item(parse_data("pairs.tsv")[0], direction.reversed, "train")
    pair_filter = SyntheticPairFilter(
        real_corpus,
        TranslationTokenizer(load_tokenization_spec(ModelDirectory(recipe_keys["reverse_model"])), direction),
    )
    sentence = "rot grün klein Hund Katze Haus Wasser Baum."
    expected_reasons = {
        "red green small dog cat house water tree.": None,
        "...": "a side is empty",
        "Rot grün klein Hund Katze Haus Wasser tree": "untranslated copy",
        "red " + "dog " * 10: "repeats itself",
        "sieht liebt heute hier sieht hier heute liebt.": "wrong language",
        "red.": "length mismatch",
    }
    assert pair_filter.find_drop_reasons([sentence] * len(expected_reasons), list(expected_reasons)).tolist() == list(
        expected_reasons.values()
    )


@pytest.mark.parametrize(
    ("options", "is_expected_pair"),
    [
        ({"kind": "copy"}, lambda source, target: source == target and target in TARGETS),
        ({"kind": "forward", "tag": True}, lambda source, target: source in SOURCES and source != target),
        ({"decoding": "noised-beam", "beam": 2}, lambda source, target: target in TARGETS and source != target),
    ],
)
def test_synthesis_options_configure_training_tasks(recipe_keys, monkeypatch, options, is_expected_pair):
    trainers = []
    original_train = TranslationTrainer.train
    monkeypatch.setattr(
        TranslationTrainer, "train", lambda self, **kwargs: trainers.append(self) or original_train(self, **kwargs)
    )
    overrides = {
        "stages.reverse": None,
        "stages.polish": None,
        "stages.synthesis": options,
        "stages.mixed.real_share": 0.3,
    }
    if "kind" in options:
        del recipe_keys["reverse_model"]
    if options.get("kind") == "forward":
        recipe_keys["mono_src"] = recipe_keys.pop("mono_tgt").replace(".de", ".en")
    assert all(
        is_expected_pair(*pair)
        for pair in read_synthetic_pairs(run("backtranslation", FAST_OPTIONS | overrides, **recipe_keys))
    )
    real_task, synthetic_task = trainers[0].tasks
    assert (real_task.sampling_ratio, synthetic_task.sampling_ratio) == pytest.approx((0.3, 0.7))
    assert real_task.noise is None
    assert (synthetic_task.noise is not None) == ("decoding" in options)
    eos_id = real_task.tokenizer.special_ids.eos_id
    assert real_task.sources[0][0] != eos_id
    assert (synthetic_task.sources[0][0] == eos_id) == options.get("tag", False)


@pytest.mark.parametrize("decoding", ["sampling", "top-k"])
def test_sampling_resumes_from_shard_with_identical_pairs(recipe_keys, monkeypatch, decoding):
    monkeypatch.setattr(shards, "SHARD_SIZE", 100)
    overrides = FAST_OPTIONS | {"stages.reverse": None, "stages.polish": None}
    overrides["stages.synthesis"] = {"decoding": decoding, "temperature": 1.5}
    uninterrupted_pairs = read_synthetic_pairs(run("backtranslation", overrides, **recipe_keys, out="unbroken"))
    filter_calls = []
    find_drop_reasons = SyntheticPairFilter.find_drop_reasons

    def interrupt_third_call(*args):
        filter_calls.append(args)
        if len(filter_calls) == 3:
            raise KeyboardInterrupt
        return find_drop_reasons(*args)

    monkeypatch.setattr(SyntheticPairFilter, "find_drop_reasons", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        run("backtranslation", overrides, **recipe_keys)
    assert read_synthetic_pairs(run("backtranslation", overrides, **recipe_keys)) == uninterrupted_pairs
    assert len(filter_calls) == 4 + 1
    assert 0.02 < sum(is_correct_translation(*pair) for pair in uninterrupted_pairs) / len(uninterrupted_pairs) < 0.8


def test_iterative_backtranslation_improves_both_models_reproducibly(recipe_keys, model_pair):
    recipe_keys |= dict(zip(("model", "reverse_model"), model_pair(confused=True), strict=True)) | {
        "mono_src": "plain.en"
    }
    options = {
        "training.max_steps": 40,
        "training.learning_rate": 3e-3,
        "training.eval_steps": 40,
        "stages.rounds.rounds": 2,
    }
    result = run("iterative-backtranslation", FAST_OPTIONS | options, **recipe_keys)
    assert [(test["src"], test["after"]["chrf"] > test["before"]["chrf"]) for test in result.metrics["test"]] == [
        ("en", True),
        ("de", True),
    ]
    parts = result.metrics["stages"][1]["parts"]
    assert [part["name"] for part in parts[:4]] == ["1-reverse-pairs", "1-reverse", "1-forward-pairs", "1-forward"]
    first_correct_count, second_correct_count = (
        sum(
            is_correct_translation(*pair)
            for pair in read_synthetic_pairs(result, f"rounds/{round_index}-forward-pairs")
        )
        for round_index in (1, 2)
    )
    assert second_correct_count > first_correct_count
    assert run(result.folder / "recipe.yaml", out=result.folder).metrics == result.metrics
    repeated_result = run(result.folder / "recipe.yaml")
    assert toys.has_same_weights(repeated_result.model, result.model)
    assert toys.has_same_weights(repeated_result.reverse_model, result.reverse_model)


def test_iterative_backtranslation_stops_without_dev_improvement(recipe_keys):
    result = run(
        "iterative-backtranslation", FAST_OPTIONS | {"training.learning_rate": 0}, mono_src="plain.en", **recipe_keys
    )
    assert result.metrics["stages"][1]["rounds"] == 1
    assert "starting model won" in result.metrics["notes"][0]


def test_bidirectional_recipes_run_with_shared_mbart_and_lora_in_two_processes(recipe_keys, toy):
    bidirectional_result = run(
        "finetune",
        FAST_OPTIONS | {"training.max_steps": 200, "training.learning_rate": 1e-2, "stages.finetune.direction": "both"},
        model=toy("mbart50"),
        src="en",
        tgt="de",
        train="pairs.tsv",
    )
    del recipe_keys["reverse_model"]
    recipe_keys |= FAST_OPTIONS | {"model": bidirectional_result.model, "training.lora": 4}
    bidirectional_recipes = dict.fromkeys(
        ["iterative-backtranslation", "dual-learning", "dual-supervised"], recipe_keys | {"mono_src": "plain.en"}
    )
    recipes = {"backtranslation": recipe_keys} | bidirectional_recipes
    script = "import json, sys, hf_lowres.processes\nfor job in json.loads(sys.argv[1]).items(): hf_lowres.run(*job)"
    Path("all.py").write_text(script + "\nhf_lowres.processes.destroy_process_group()", encoding="utf-8")
    process = toys.launch_processes("all.py", json.dumps(recipes, default=str))
    assert process.returncode == 0, process.stderr
    for run_directory in (Path("runs", recipe) for recipe in recipes):
        reverse_directory = run_directory / "reverse-model"
        assert reverse_directory.exists() == (run_directory.name == "backtranslation")
        assert "Hund" in Translator(run_directory)("red dog here.")
        assert "dog" in Translator(reverse_directory if reverse_directory.exists() else run_directory, "de", "en")(
            "rot Hund hier."
        )


def test_dual_learning_recipe_saves_and_evaluates_both_models(recipe_keys, model_pair):
    recipe_keys |= dict(zip(("model", "reverse_model"), model_pair(confused=True), strict=True)) | {
        "mono_src": "plain.en"
    }
    options = FAST_OPTIONS | {
        "training.max_steps": 40,
        "training.learning_rate": 3e-3,
        "training.eval_steps": 40,
        "training.lora": 8,
    }
    assert "round trips of" in run("dual-learning", options, dry_run=True, **recipe_keys)
    result = run("dual-learning", options, **recipe_keys)
    assert all(test["after"]["chrf"] > test["before"]["chrf"] for test in result.metrics["test"])
    assert Translator(result.reverse_model).src_lang == "de"
    assert "copy_rate_de-en" in result.metrics["stages"][1]["log"][0]


FRENCH = [f"Le petit chien numéro {i} regarde toujours la grande maison de nos voisins." for i in range(50)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mono_tgt": []}, "is empty"),
        ({"mono_tgt": ["1.", "***"]}, "`mono_tgt` is empty"),
        ({"mono_tgt": SOURCES}, "`mono_tgt` should be German text, but .* looks like English"),
        ({"mono_tgt": FRENCH}, "looks like French"),
        ({"mono_tgt": None}, "needs text in mono_tgt"),
        ({"reverse_model": "model"}, "translates en-de, but a reverse model must translate de-en"),
        ({"reverse_model": "scratch", "stages.reverse": None}, "needs a model that translates de-en"),
        ({"stages.synthesis.top_k": 3}, "top_k would have no effect with decoding=beam"),
        ({"stages.mixed.data": ["train", "sinthesis"]}, "Did you mean 'synthesis'"),
        ({"stages.mixed.direction": "reverse"}, "for training in the forward direction"),
        ({"stages.polish.real_share": 0.5}, "real_share would have no effect"),
    ],
)
def test_backtranslation_rejects_invalid_options_before_training(recipe_keys, overrides, message):
    if isinstance(overrides.get("mono_tgt"), list):
        overrides = {"mono_tgt": write_lines("other.txt", overrides["mono_tgt"])}
    if overrides.get("reverse_model") == "model":
        overrides = {"reverse_model": recipe_keys["model"]}
    with pytest.raises(UserError, match=message):
        run("backtranslation", FAST_OPTIONS | recipe_keys | overrides)
    assert not Path("runs").exists()


@pytest.mark.parametrize("recipe", ["dual-learning", "dual-supervised"])
def test_dual_recipes_warm_up_untrained_reverse_model(recipe_keys, recipe):
    options = FAST_OPTIONS | {
        "stages.warm-up.training.max_steps": 150,
        "reverse_model": "scratch",
        "mono_src": "plain.en",
    }
    result = run(recipe, recipe_keys | options)
    assert result.metrics["stages"][0]["direction"] == "reverse"
    assert result.metrics["test"][1]["after"]["chrf"] > 50


@pytest.mark.parametrize("family", ["mt5", "mbart25"])
def test_dual_learning_warms_up_model_without_translation_training(recipe_keys, toy, family):
    recipe_keys |= {"model": toy(family), "reverse_model": None, "mono_src": "plain.en"}
    result = run("dual-learning", recipe_keys | FAST_OPTIONS)
    assert result.metrics["stages"][0]["direction"] == "both"
    assert result.reverse_model is None
