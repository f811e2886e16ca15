import json
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import MultilingualTrainer, Translator, UserError, compare, run
from hf_lowres.decoding.search import get_base_search
from hf_lowres.methods.multilingual.directions import compute_sampling_ratios, find_pivot_routes
from hf_lowres.methods.multilingual.evaluation import compute_direction_score
from hf_lowres.text.languages import Direction
from hf_lowres.training.data.batch_sampler import BatchSampler, TaskScheduler

from fixtures import toys
from fixtures.many_languages import DATA, create_arguments, load_with_all_words

FAST_OPTIONS = {"training.max_steps": 2, "training.use_cpu": toys.USE_CPU}


def parse_directions(text):
    return [Direction(*word.split("-")) for word in text.split()]


def write_train_items(**item_options):
    return [
        toys.write_data_item("a", toys.TRAIN[:300], "en", "de", **item_options),
        toys.write_data_item("b", toys.TRAIN[300:], "en", "fr", **item_options),
    ]


def test_compute_sampling_ratios_matches_hand_computed_values():
    assert compute_sampling_ratios([3200, 100], 5) == pytest.approx([2 / 3, 1 / 3])
    assert compute_sampling_ratios([300, 100], 1) == pytest.approx([0.75, 0.25])


@given(st.lists(st.floats(0.01, 1), min_size=2, max_size=12), st.integers(1, 4), st.integers(0, 60))
def test_task_scheduler_follows_sampling_ratios_and_depends_only_on_step(sampling_ratios, slot_count, step):
    scheduler = TaskScheduler(sampling_ratios, slot_count)
    scheduler.get_slot_counts(70)
    before, after = scheduler.get_slot_counts(step)
    assert (after - before).sum() == slot_count
    assert (after == TaskScheduler(sampling_ratios, slot_count).get_slot_counts(step)[1]).all()
    assert np.abs(after - (step + 1) * slot_count * np.array(sampling_ratios) / sum(sampling_ratios)).max() < 2


def test_small_direction_is_oversampled_uniformly(toy):
    data = [
        toys.create_rows_in_languages(toys.TRAIN[:480], "en", "de"),
        toys.create_rows_in_languages(toys.TRAIN[480:495], "en", "fr"),
    ]
    trainer = MultilingualTrainer(toy("mbart50"), create_arguments(), data)
    sampler = BatchSampler(trainer.tasks, 12, True, 0, max_batches=2)
    draw_counts = Counter()
    for step in range(60):
        draw_counts.update(
            (str(batch.direction), index) for batch in sampler.create_batches(step, 0, 1) for index in batch.indices
        )
    assert {draw_counts["en-fr", index] for index in range(15)} == {8}
    assert max(draw_counts["en-de", index] for index in range(480)) == 1
    assert Counter(name for name, _ in draw_counts.elements()) == {
        "en-de": 240,
        "de-en": 240,
        "en-fr": 120,
        "fr-en": 120,
    }


def test_find_pivot_routes_selects_generation_direction_by_mode():
    supervised = parse_directions("en-de de-en en-fr fr-en")
    zero_shot = parse_directions("de-fr fr-de")
    assert find_pivot_routes(supervised, zero_shot, "paired", bool)[0] == (
        *parse_directions("de-fr en-fr en-de"),
        zero_shot,
    )
    assert find_pivot_routes(supervised, zero_shot, "target", bool)[0] == (
        *parse_directions("de-fr en-fr fr-de"),
        zero_shot[:1],
    )
    assert not find_pivot_routes(supervised, zero_shot, "none", bool)
    # No supervised direction generates German, so the French side is translated directly.
    assert find_pivot_routes(parse_directions("de-en en-fr"), zero_shot[:1], "paired", lambda _: False)[
        0
    ].generation_direction == (
        "fr",
        "de",
    )


def test_compute_direction_score_discounts_off_target_round_trips():
    assert compute_direction_score({"round_trip": 100, "off_target": 1}) == 0
    assert compute_direction_score({"round_trip": 60, "off_target": 0.25}) == 45


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_multilingual_trainer_learns_requested_target_language(toy, family):
    trainer = MultilingualTrainer(
        load_with_all_words(toy(family, trained=True)), create_arguments(max_steps=250), DATA, reverse=False
    )
    trainer.train()
    trainer.save_model("model")
    for code in ("de", "fr"):
        sources, targets = zip(*toys.convert_to_languages(toys.UNSEEN, "en", code), strict=True)
        hypotheses = Translator("model", tgt_lang=code, beam=1, guards=False)(sources)
        assert np.mean([hypothesis == target for hypothesis, target in zip(hypotheses, targets, strict=True)]) > 0.6
    if family != "nllb":
        with pytest.raises(UserError, match=r"de, fr|en-de, en-fr"):
            Translator("model", "en", "es")


def test_multilingual_recipe_scores_all_directions_and_removes_test_leakage(trilingual):
    test = toys.write_data_item("test", toys.TRAIN[280:320], "de", "fr")
    result = run("multilingual", FAST_OPTIONS, model=trilingual, train=write_train_items(), test=test, clean=False)
    scores = {f"{test_record['src']}-{test_record['tgt']}": test_record for test_record in result.metrics["test"]}
    assert set(scores) == {"en-de", "de-en", "en-fr", "fr-en", "de-fr", "fr-de"}
    before = scores["de-fr"]["before"]
    assert before["off_target"] > 0.5
    assert list(before["produced"]) == ["en"]
    assert scores["en-de"]["before"]["off_target"] == 0
    assert "round_trip" in result.metrics["stages"][0]["directions"]["fr-de"]
    assert "Off target, before: English" in (result.folder / "report.html").read_text(encoding="utf-8")
    lines = (result.folder / "dropped.jsonl").read_text(encoding="utf-8").splitlines()
    leak_counts = Counter(row["origin"][:1] for row in map(json.loads, lines) if row["reason"] == "overlaps test")
    assert leak_counts["a"] > 12
    assert leak_counts["b"] > 12
    repeated_result = run(result.folder / "recipe.yaml", out=result.folder)
    assert repeated_result.metrics == result.metrics


def test_reverse_false_limits_directions_and_changes_run_identity(toy):
    recipe_keys = {"model": toy("marian"), "out": "out"}
    result = run("multilingual", FAST_OPTIONS, train=write_train_items(reverse=False), **recipe_keys)
    assert [(test_record["src"], test_record["tgt"]) for test_record in result.metrics["test"]] == parse_directions(
        "en-de en-fr"
    )
    with pytest.raises(UserError, match="changed: train"):
        run("multilingual", FAST_OPTIONS, train=write_train_items(), **recipe_keys)


def test_scratch_vocabulary_covers_all_languages():
    result = run("multilingual", FAST_OPTIONS, model="scratch", train=write_train_items())
    assert result.metrics["stages"][0]["added"]["characters"] == ""
    assert len(result.metrics["directions"]) == 6


def test_compare_accepts_test_sets_of_several_directions(trilingual):
    tests = [
        toys.write_data_item("test", toys.UNSEEN, "de", "fr"),
        toys.write_data_item("test", toys.UNSEEN, "en", "fr"),
    ]
    zero_shot, supervised = (test_record["systems"][0] for test_record in compare(trilingual, tests)["test"])
    assert zero_shot["off_target"] > 0.5
    assert supervised["off_target"] == 0
    assert supervised["chrf"] > 90


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("multilingual", {"dev": "a.en-de.tsv"}, "does not say which languages"),
        ("multilingual", {"stages.multilingual.zero_shot": [["de", "es"]]}, "no data is in es"),
        ("multilingual", {"stages.multilingual.train_base": True}, "train_base would have no effect"),
        ("language-adapters", {"training.gradient_checkpointing": True}, "does not combine"),
        ("language-adapters", {"training.lora": True}, "does not combine"),
        ("language-adapters", {"stages.adapters.real.training.max_step": 8}, "real.training.max_step"),
        ("language-adapters", {"stages.adapters.only": ["decoder-es"]}, "but the adapters are"),
        ("language-adapters", {"stages.adapters.online": "target"}, "anchor would have no effect"),
        ("language-adapters", {"model": "scratch"}, "random weights"),
        ("language-adapters", {"test": {"path": "a.en-de.tsv", "src": "it", "tgt": "es"}}, "gives a model for en-de"),
        ("finetune", {}, "one direction is needed"),
        ("finetune", {"train": {"path": "a.en-de.tsv", "src": "en", "tgt": "de", "reverse": False}}, "no effect"),
    ],
)
def test_multilingual_recipes_reject_invalid_options_before_training(toy, tmp_path, recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        run(recipe, {"model": toy("mbart50"), "train": write_train_items(), "clean": False} | overrides)
    assert not (tmp_path / "runs").exists()


def test_multilingual_trainer_creates_six_directions_from_trilingual_rows(toy):
    trainer = MultilingualTrainer(
        toy("mbart50"), create_arguments(), toys.create_rows_in_languages(toys.UNSEEN, "en", "de", "fr")
    )
    assert len(trainer.tasks) == 6
    assert not trainer.direction_plan.zero_shot_directions
    assert (
        "test_fr-de_off_target" in trainer.predict(toys.create_rows_in_languages(toys.UNSEEN[:3], "de", "fr")).metrics
    )
    with pytest.raises(UserError, match="training is for en-de"):
        trainer.predict(toys.create_rows_in_languages(toys.UNSEEN, "en", "cs"))


@pytest.mark.parametrize("family", ["marian", "marian-tags", "mbart50", "m2m100", "nllb", "t5"])
def test_language_varieties_get_distinct_tags(toy, family):
    swiss_rows = [{"translation": {"en": source, "de-CH": target}} for source, target in toys.UNSEEN]
    trainer = MultilingualTrainer(
        toy(family), create_arguments(), [toys.create_rows(toys.UNSEEN), swiss_rows], reverse=False
    )
    trainer.save_model("model")
    tokenizers = [
        get_base_search(Translator("model", "en", code, backend="transformers")._search).tokenizer
        for code in ("de", "de-CH")
    ]
    assert [tokenizer.direction.tgt for tokenizer in tokenizers] == ["de", "de-CH"]
    assert len({str((tokenizer.encode_sources(["dog"]), tokenizer.special_ids)) for tokenizer in tokenizers}) == 2


def test_multiparallel_data_holds_out_same_lines_in_all_languages():
    items = [toys.write_data_item("train", toys.TRAIN, code, "en") for code in ("de", "fr", "cs")]
    multilingual_plan = run("multilingual", model="scratch", train=items, clean=False, dry_run=True)
    bilingual_plan = run("finetune", model="scratch", train=items[0], clean=False, dry_run=True)
    counts = [
        int(re.search(r"([\d,]+) train", text)[1].replace(",", "")) for text in (multilingual_plan, bilingual_plan)
    ]
    assert counts[0] == 3 * counts[1]


def test_selected_initial_model_supports_all_directions_and_defaults_to_src_tgt(toy):
    overrides = FAST_OPTIONS | {"training.learning_rate": 0, "clean": False, "src": "de", "tgt": "fr"}
    result = run("multilingual", overrides, model=toy("marian", trained=True), train=write_train_items())
    assert "starting model won" in result.metrics["notes"][0]
    assert (Translator(result.model).src_lang, Translator(result.model, "en", "de").tgt_lang) == ("de", "de")
