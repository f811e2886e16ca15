import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from hf_lowres import TranslationArguments, Translator, UnsupervisedTrainer, UserError, export, push, run
from hf_lowres.methods.unsupervised import unsupervised_trainer
from hf_lowres.methods.unsupervised.round_trips import (
    compute_round_trip_metrics,
    compute_round_trip_score,
    find_failure_reason,
)
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.text.languages import Direction

from fixtures import monolingual, toys
from fixtures.monolingual import ENGLISH, GERMAN, TEST, WORDS, compute_accuracy, create_model, run_recipe

EN_DE = Direction("en", "de")
FULL_DICTIONARY = WORDS | {"the": "das"}


def compute_metrics(translate):
    return {"en-de": compute_round_trip_metrics(ENGLISH[:20], EN_DE, translate, lambda texts, _: texts, None)}


def test_round_trip_score_penalizes_copying_and_collapse():
    translations = dict(monolingual.create_pairs()) | {target: source for source, target in monolingual.create_pairs()}
    correct, copying, collapsed = (
        compute_metrics(lambda texts, _, translate=translate: list(map(translate, texts)))
        for translate in (translations.get, str, lambda _: "Das.")
    )
    assert correct["en-de"]["round_trip"] == copying["en-de"]["round_trip"] == pytest.approx(100)
    assert compute_round_trip_score(correct) > 98
    assert compute_round_trip_score(copying) == pytest.approx(0, abs=1e-6)
    assert compute_round_trip_score(collapsed) < 1
    assert find_failure_reason(correct) is None
    assert "copies" in find_failure_reason(copying)
    assert "collapsed: 95%" in find_failure_reason(collapsed)
    metrics = {
        "a": {"round_trip": 50, "copied": 0.2, "off_target": 0.1},
        "b": {"round_trip": 30, "copied": 0, "off_target": 0.5},
    }
    assert compute_round_trip_score(metrics) == (50 * 0.8 + 30 * 0.5) / 2


def test_language_vocabulary_contains_only_frequent_tokens():
    assert unsupervised_trainer.find_language_tokens(
        np.array([1] * 98 + [2, 3]), np.array([2] * 90 + [3] * 5 + [4] * 5)
    ).tolist() == [
        1,
        3,
    ]


def test_phrase_based_model_outperforms_word_by_word_in_both_directions(hub):
    word_result = run("word-by-word", {"stages.words.induce": False}, **monolingual.create_recipe_keys(FULL_DICTIONARY))
    phrase_result = run(
        "unsupervised-phrase",
        {"stages.phrases": {"induce": False, "rounds": 1}},
        **monolingual.create_recipe_keys(FULL_DICTIONARY),
    )
    assert Translator(word_result.model)("The old dog sees 3 {cat}.") == "Das alt Hund sieht 3 {cat}."
    assert compute_accuracy(word_result.model) == 0
    assert compute_accuracy(phrase_result.model) > 0.9
    assert compute_accuracy(phrase_result.reverse_model, True) > 0.9
    assert [test["after"]["bleu"] > 90 for test in phrase_result.metrics["test"]] == [True, True]
    with pytest.raises(UserError, match="contains words from your data"):
        push(phrase_result.folder, "me/phrases")
    push(phrase_result.folder, "me/phrases", word_lists=True)
    assert Translator("me/phrases")(TEST[0][0]) == Translator(phrase_result.model)(TEST[0][0])
    for attempt in (
        lambda: export(phrase_result.model, "plain"),
        lambda: Translator(phrase_result.model, backend="transformers"),
    ):
        with pytest.raises(UserError, match="phrase-based"):
            attempt()


def test_unsupervised_trainer_learns_direction_without_parallel_data(trilingual):
    german, french = (
        [row[side] for row in toys.convert_to_languages(toys.TRAIN[side::2], "de", "fr")] for side in (0, 1)
    )
    args = TranslationArguments("out", max_steps=180, batch_tokens=500, learning_rate=3e-3, eval_strategy="no")
    trainer = UnsupervisedTrainer(trilingual, args, src="de", tgt="fr", mono_src=german, mono_tgt=french)
    test = toys.create_rows_in_languages(toys.UNSEEN, "de", "fr")
    initial_chrf = trainer.predict(test).metrics["test_chrf"]
    trainer.train()
    # Any French sentence scores about 45.
    assert initial_chrf < 30
    assert trainer.predict(test).metrics["test_chrf"] > 62
    assert trainer.evaluate()["eval_round_trip"] > 25
    assert trainer.failure_reason is None


@pytest.mark.parametrize("kind", ["auto", "words", "rewritten", "embeddings", "mass", "mlm"])
def test_unsupervised_initialization_runs_and_saved_recipe_resumes(kind, monkeypatch):
    monkeypatch.setattr("hf_lowres.lexicon.embeddings.mapping.EmbeddingSpaces.has_failed", lambda *_: False)
    monkeypatch.setattr("hf_lowres.lexicon.embeddings.induction._MIN_VOCABULARY_SIZE", 0)
    overrides = {"stages.start.kind": kind} | ({"stages.start.rounds": 1} if kind == "auto" else {})
    result = run_recipe(
        "unsupervised", create_model(), 2, overrides, None if kind[0] == "m" else FULL_DICTIONARY, test=None
    )
    assert [stage["updates"] for stage in result.metrics["stages"]] == [2, 2]
    assert any("has not learned" in note for note in result.metrics["notes"])
    assert run(result.folder / "recipe.yaml", out=result.folder).metrics == result.metrics
    assert "Round-trip BLEU" in (result.folder / "report.html").read_text(encoding="utf-8")
    initial_model, final_model = (
        LoadedModel.load(result.folder / f"stages/{name}/model") for name in ("start", "unsupervised")
    )
    token_id = initial_model.spec.vocabulary.ids["▁dog"]
    if kind == "embeddings":
        assert torch.equal(initial_model.model.lm_head.weight[token_id], final_model.model.lm_head.weight[token_id])


def test_unsupervised_recipe_keeps_pretrained_model_when_training_degrades_it(trilingual):
    files = [monolingual.write_lines(f"text.{side}", [pair[side] for pair in toys.TRAIN[side::2]]) for side in (0, 1)]
    options = {"training": {"max_steps": 3, "learning_rate": 0.3}, "clean": False}
    result = run("unsupervised", src="en", tgt="de", mono_src=files[0], mono_tgt=files[1], model=trilingual, **options)
    assert [stage["updates"] for stage in result.metrics["stages"]] == [0, 3]
    assert result.metrics["stages"][1]["chosen"]["kind"] == "start"
    assert toys.has_same_weights(result.model, trilingual)


def test_unsupervised_trainer_raises_on_collapse(monkeypatch):
    monkeypatch.setattr(unsupervised_trainer, "MIN_STEPS_BEFORE_COLLAPSE_CHECK", 0)
    args = TranslationArguments(
        "out", max_steps=30, eval_steps=2, learning_rate=1e-6, disable_tqdm=True, early_stopping_patience=0
    )
    trainer = UnsupervisedTrainer(
        create_model(), args, src="en", tgt="de", mono_src=ENGLISH[:100], mono_tgt=GERMAN[:100]
    )
    with pytest.raises(UserError, match="has failed: en-de has collapsed"):
        trainer.train()
    assert trainer.history.step == 12


def test_unsupervised_trainer_only_logs_dev_when_selecting_by_round_trips():
    args = TranslationArguments("out", max_steps=2, disable_tqdm=True)
    data_options = {"src": "en", "tgt": "de", "mono_src": ENGLISH[:60], "mono_tgt": GERMAN[:60]}
    for selects_on_dev, key in ((True, "dev"), (False, "merit")):
        trainer = UnsupervisedTrainer(
            create_model(), args, None, toys.create_rows(TEST[:3]), chooses_on_dev=selects_on_dev, **data_options
        )
        trainer.train()
        assert trainer.history.dev_scores == [(2, trainer.history.dev_metrics[0][key])]
        assert "dev" in trainer.history.dev_metrics[0]
    assert not set(trainer.held_out_sentences[0]) & set(trainer.monolingual_sentences[0])
    assert len(trainer.held_out_sentences[0]) == 3


def test_anchored_recipe_learns_both_directions_from_incomplete_dictionary(trilingual):
    texts = ([row[side] for row in toys.convert_to_languages(toys.TRAIN[side::2], "de", "fr")] for side in (0, 1))
    recipe_keys = dict(
        zip(("mono_src", "mono_tgt"), map(monolingual.write_lines, ("a.de", "b.fr"), texts), strict=True)
    )
    recipe_keys["dictionary"] = toys.write_tsv("words.tsv", list(zip(toys.GERMAN, toys.FRENCH, strict=True))[:10])
    recipe_keys["test"] = toys.write_tsv("test.tsv", toys.convert_to_languages(toys.UNSEEN, "de", "fr"))
    training = {"max_steps": 45, "batch_tokens": 500, "learning_rate": 3e-3, "eval_strategy": "no"}
    result = run("anchored", src="de", tgt="fr", model=trilingual, clean=False, training=training, **recipe_keys)
    assert result.metrics["stages"][0]["coverage"] == pytest.approx({"de": 10 / 12, "fr": 10 / 12}, abs=0.02)
    assert [test["before"]["chrf"] < 30 for test in result.metrics["test"]] == [True, True]
    assert [test["after"]["chrf"] > 68 for test in result.metrics["test"]] == [True, True]
    assert "anchors.json" in (result.model / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("raw", [True, False])
def test_anchoring_replaces_source_words_and_raw_keeps_originals(raw):
    removed_stages = dict.fromkeys(
        f"stages.{name}{suffix}" for name in ("pretrain", "anchored", "bi-view") for suffix in ("", "-reverse")
    )
    model = (
        run_recipe("anchored", create_model(), 1, removed_stages | {"stages.anchors.raw": raw}, test=None).folder
        / "stages/anchors/model"
    )
    trainer = UnsupervisedTrainer(
        model, TranslationArguments("out"), src="en", tgt="de", mono_src=ENGLISH, mono_tgt=GERMAN
    )
    sources, targets = (" ".join(text) for text in trainer.monolingual_sentences)
    assert " Hund" in sources
    assert (" dog" in sources) == raw
    assert " dog" not in targets


def test_embedding_fusion_copies_only_replaced_words_from_reverse_view():
    removed_stages = dict.fromkeys(
        f"stages.{name}{suffix}" for name in ("anchored", "bi-view") for suffix in ("", "-reverse")
    )
    stages_directory = run_recipe("embedding-fusion", create_model(), 2, removed_stages, test=None).folder / "stages"
    forward_model, reverse_model, fused_model = (
        LoadedModel.load(stages_directory / name / "model") for name in ("pretrain", "pretrain-reverse", "fusion")
    )
    for subword, expected_model in (("▁dog", reverse_model), ("▁Hund", forward_model), ("▁the", forward_model)):
        token_id = forward_model.spec.vocabulary.ids[subword]
        assert torch.equal(fused_model.model.lm_head.weight[token_id], expected_model.model.lm_head.weight[token_id])
        assert not torch.equal(
            forward_model.model.lm_head.weight[token_id], reverse_model.model.lm_head.weight[token_id]
        )


@pytest.mark.parametrize("family", ["marian", "mbart50", "t5"])
def test_second_encoder_output_is_added_after_reload(toy, family):
    model = LoadedModel.load(toy(family))
    second_model = LoadedModel.load(toy(family, trained=True))
    ids = torch.tensor([[5, 6]])
    first_states, second_states = (loaded.architecture.encoder(input_ids=ids)[0] for loaded in (model, second_model))
    model.set_second_encoder(second_model, 0.8)
    model.save(Path("dual"))
    assert torch.allclose(
        LoadedModel.load("dual").architecture.encoder(input_ids=ids)[0], first_states + 0.8 * second_states, atol=1e-5
    )


def test_dual_encoder_can_be_trained_saved_pushed_and_distilled(hub):
    removed_stages = dict.fromkeys(["stages.bi-view", "stages.bi-view-reverse", "stages.anchored-reverse"])
    result = run_recipe(
        "dual-encoder",
        create_model(),
        3,
        removed_stages,
        test=None,
        mono_src=monolingual.write_lines("few.en", ENGLISH[:25]),
        mono_tgt=monolingual.write_lines("few.de", GERMAN[:25]),
    )
    fused_model, finetuned_model = (LoadedModel.load(result.folder / "stages/fusion/model") for _ in range(2))
    toys.create_trainer(finetuned_model, data=TEST, max_steps=2).train()
    assert fused_model.spec.manifest.second_encoder == 0.8
    assert len(finetuned_model.architecture.encoders) == 2
    for before, after in zip(fused_model.architecture.encoders, finetuned_model.architecture.encoders, strict=True):
        assert not torch.equal(before.layers[0].fc1.weight, after.layers[0].fc1.weight)
        assert not torch.equal(before.embed_tokens.weight, after.embed_tokens.weight)
    with pytest.raises(OSError):
        transformers.AutoModelForSeq2SeqLM.from_pretrained(result.model)
    for attempt in (lambda: export(result.model, "plain"), lambda: Translator(result.model, backend="ctranslate2")):
        with pytest.raises(UserError, match="single-encoder"):
            attempt()
    push(result.folder, "me/dual", word_lists=True)
    assert Translator("me/dual", beam=1)(TEST[0][0]) == Translator(result.model, beam=1)(TEST[0][0])
    options = {"stages.student.beam": 1, "training.max_steps": 2, "mono_src": "few.en"}
    student = run("single-encoder", options, src="en", tgt="de", model=result.model, clean=False)
    assert not json.loads((student.model / "hf_lowres.json").read_text(encoding="utf-8"))["second_encoder"]
    assert transformers.AutoModelForSeq2SeqLM.from_pretrained(student.model)
    assert (student.model / "anchors.json").exists()


@pytest.mark.parametrize(
    ("recipe", "dictionary", "overrides", "message"),
    [
        ("anchored", None, {}, "dictionary"),
        ("anchored", {"xyz": "abc", "uvw": "def"}, {}, "covers just 0.0%"),
        ("unsupervised", WORDS, {"stages.start.kind": "mlm"}, "`dictionary` would have no effect"),
        ("unsupervised", None, {"stages.start.kind": "model"}, "no start by itself"),
        ("unsupervised", None, {"stages.start.mapping": "seed"}, "needs a dictionary"),
        ("unsupervised", None, {"stages.start.src_vectors": "none.vec"}, "none.vec not found"),
        ("unsupervised", None, {"stages.unsupervised.view": "reverse"}, "needs an `anchor` stage"),
        ("unsupervised", None, {"training.curriculum": "length"}, "is for real pairs"),
    ],
)
def test_unsupervised_recipes_reject_invalid_options_before_training(recipe, dictionary, overrides, message):
    with pytest.raises(UserError, match=message):
        run_recipe(recipe, create_model(), 2, overrides, dictionary, dry_run=True)


def test_induce_dictionary_command_writes_scores_or_reports_failed_mapping():
    generator = np.random.default_rng(0)
    source_vectors = generator.normal(size=(300, 24))
    vocabularies = [
        [f"{side}{chr(first_code_point + i)}" for i in range(300)]
        for side, first_code_point in (("a", 0x4E00), ("b", 0x6000))
    ]
    for file, words, vectors in (
        ("a", vocabularies[0], source_vectors),
        ("b", vocabularies[1], -source_vectors),
        ("c", vocabularies[1], generator.normal(size=(300, 24))),
    ):
        monolingual.write_lines(
            f"{file}.vec", [" ".join([word, *map(str, row)]) for word, row in zip(words, vectors, strict=True)]
        )
    pairs = list(zip(*vocabularies, strict=True))
    arguments = ["--src-lang", "en", "--tgt-lang", "de", "--dictionary", toys.write_tsv("seed.tsv", pairs[:40])]
    process = toys.run_cli(
        "induce-dictionary",
        "a.vec",
        "b.vec",
        *arguments,
        "--gold",
        toys.write_tsv("gold.tsv", pairs),
        "-o",
        "out.tsv",
        "--json",
    )
    assert json.loads(process.stdout).items() >= {"words": 260, "precision_at_1": 1.0, "failed": False}.items()
    assert Path("out.tsv").read_text(encoding="utf-8").splitlines()[:2] == ["en\tde\tscore", "a一\tb怀\t1.000"]
    failed_process = toys.run_cli("induce-dictionary", "a.vec", "c.vec", *arguments, "-o", "bad.tsv")
    assert failed_process.returncode == 2
    assert "could not be mapped" in failed_process.stderr
    assert not Path("bad.tsv").exists()


def test_dual_encoder_recipe_completes_in_two_processes(trilingual):
    files = [monolingual.write_lines(f"text.{side}", [pair[side] for pair in toys.TRAIN[side:60:2]]) for side in (0, 1)]
    recipe_keys = {
        "mono_src": files[0],
        "mono_tgt": files[1],
        "dictionary": toys.write_tsv("words.tsv", toys.LEXICON.items()),
    }
    recipe_keys |= {"src": "en", "tgt": "de", "model": trilingual, "clean": "false", "training.max_steps": 2}
    recipe_keys |= {"stages.pretrain.objective": "mlm", "stages.anchored-reverse": "", "stages.bi-view-reverse": ""}
    process = toys.launch_processes(
        "-m", "hf_lowres", "run", "dual-encoder", *(f"{key}={value}" for key, value in recipe_keys.items())
    )
    assert process.returncode == 0, process.stderr
    stages = json.loads(Path("runs/dual-encoder/metrics.json").read_text(encoding="utf-8"))["stages"]
    assert [stage["updates"] for stage in stages] == [0, 2, 2, 0, 2, 2]
    assert len(LoadedModel.load("runs/dual-encoder").architecture.encoders) == 2
