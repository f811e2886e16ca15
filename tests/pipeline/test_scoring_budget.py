"""Runs with `minutes` on a simulated slow machine, whose clock advances only with sentences and optimizer steps."""

import shutil
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from hf_lowres import Translator, compare, run
from hf_lowres.corpus.table import Corpus
from hf_lowres.methods.finetuning import FineTuningStage
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.pipeline import scoring_budget
from hf_lowres.pipeline.execution import RunExecutor
from hf_lowres.pipeline.held_out_samples import sample_indices, sample_pairs
from hf_lowres.pipeline.scoring_budget import find_limit
from hf_lowres.report.terminal import format_comparison, format_summary
from hf_lowres.text.languages import Direction
from hf_lowres.training.translation_trainer import TranslationTrainer

from fixtures import toys

EN_DE = Direction("en", "de")
PAIRS = toys.create_pairs(1200)
TEST_PAIRS = PAIRS[900:]
SECONDS_PER_STEP = 12
MIN_PAIR_COUNTS = scoring_budget.MIN_DEV_PAIRS, scoring_budget.MIN_TEST_PAIRS


class FakeClock:
    def __init__(self, monkeypatch):
        self.seconds = 0.0
        self.seconds_per_line = 0.2
        self.line_count = 0
        translate_documents = Translator.translate_documents
        training_step = TranslationTrainer.training_step

        def translate_slowly(translator, documents, **options):
            self.line_count += len(documents)
            self.seconds += self.seconds_per_line * len(documents)
            return translate_documents(translator, documents, **options)

        def train_slowly(*args, **options):
            self.seconds += SECONDS_PER_STEP
            return training_step(*args, **options)

        monkeypatch.setattr(Translator, "translate_documents", translate_slowly)
        monkeypatch.setattr(TranslationTrainer, "training_step", train_slowly)
        monkeypatch.setattr(time, "monotonic", lambda: self.seconds)
        monkeypatch.setattr(time, "perf_counter", lambda: self.seconds)


def write_inputs(directory, model):
    splits = {"train": PAIRS[:600], "dev": PAIRS[600:900], "test": TEST_PAIRS}
    files = {key: toys.write_tsv(directory / f"{key}.tsv", pairs) for key, pairs in splits.items()}
    training = {"max_steps": 500, "batch_tokens": 100, **toys.DEVICE_OPTIONS}
    return files | {"model": model, "src": "en", "tgt": "de", "clean": False, "training": training}


@pytest.fixture
def keys(tmp_path, toy):
    keys = write_inputs(tmp_path, toy(trained=True))
    keys["training"]["max_steps"] = 2
    return keys


@pytest.fixture(scope="module")
def slow_run(tmp_path_factory, toy):
    """Scoring all 300 dev and 300 test pairs, before and after, would take four of its ten minutes."""
    directory = tmp_path_factory.mktemp("slow")
    keys = write_inputs(directory, toy(trained=True))
    with pytest.MonkeyPatch.context() as monkeypatch:
        FakeClock(monkeypatch)
        return run("finetune", keys, minutes=10, out=directory / "run")


def run_until_training(keys, minutes=2):
    """Return how many dev pairs the stage gets, and how many test pairs the run would score."""
    with (
        patch.object(FineTuningStage, "run", side_effect=KeyboardInterrupt) as train,
        patch.object(RunExecutor, "run", autospec=True, side_effect=RunExecutor.run) as execute,
        pytest.raises(KeyboardInterrupt),
    ):
        run("finetune", keys, minutes=minutes)
    _, context = train.call_args.args
    (executor,) = execute.call_args.args
    return len(context.dev), sum(map(len, executor.evaluator.get_sampled_sets().values()))


def test_minutes_go_mostly_into_optimizer_steps(slow_run):
    assert slow_run.metrics["stages"][0]["update_seconds"] >= 0.75 * 600
    assert slow_run.metrics["seconds"] <= 600


def test_tight_budget_scores_only_the_start_and_the_last_step(slow_run):
    (stage,) = slow_run.metrics["stages"]
    assert [point["update"] for point in stage["dev"]] == [0, stage["updates"]]


def test_sampled_run_states_its_pair_counts(slow_run):
    (test,) = slow_run.metrics["test"]
    dev_count = slow_run.metrics["stages"][0]["dev_pairs"]
    assert 100 <= test["pairs"] <= 130
    assert test["sample"]["total_pairs"] == 300
    assert f"{dev_count} of 300 dev pairs and {test['pairs']} of 300 test pairs" in slow_run.metrics["notes"][0]
    assert f"{test['pairs']} of 300 pairs" in format_summary(slow_run)
    assert f"{test['pairs']} of 300 pairs" in (slow_run.folder / "report.html").read_text(encoding="utf-8")


def test_sampled_run_scores_the_same_pairs_before_and_after(slow_run, toy):
    sources = [TEST_PAIRS[index][0] for index in slow_run.metrics["test"][0]["sample"]["indices"]]
    assert [row["source"] for row in slow_run.sentences] == sources
    assert [row["before"] for row in slow_run.sentences] == Translator(toy(trained=True))(sources)


def test_evaluate_scores_the_whole_set_of_a_sampled_run(slow_run):
    file = slow_run.folder / slow_run.metrics["test"][0]["sample"]["file"]
    rows = compare(slow_run.folder, file, sentences=True)["sentences"]
    assert [(row["source"], row["reference"]) for row in rows] == TEST_PAIRS


def test_resolved_recipe_repeats_the_samples(slow_run):
    recipe = yaml.safe_load((slow_run.folder / "recipe.yaml").read_text(encoding="utf-8"))
    assert recipe["max_test_pairs"] == slow_run.metrics["test"][0]["pairs"]
    assert recipe["max_dev_pairs"] == slow_run.metrics["stages"][0]["dev_pairs"]


def test_compare_runs_uses_the_pairs_that_all_runs_scored(slow_run, keys):
    other_run = run("finetune", keys, max_test_pairs=40, max_dev_pairs=10)
    assert other_run.metrics["stages"][0]["dev_pairs"] == 10
    scores = compare([slow_run.folder, other_run.folder], sentences=True)
    assert [row["source"] for row in scores["sentences"]] == [row["source"] for row in other_run.sentences]
    assert "40 of 300 pairs" in format_comparison(scores)
    assert "off_target" in scores["test"][0]["systems"][0]


def test_fast_machine_scores_every_pair_once(keys, monkeypatch):
    clock = FakeClock(monkeypatch)
    clock.seconds_per_line = 0.001
    assert run_until_training(keys) == (300, 300)
    assert clock.line_count == 300


def test_resumed_run_keeps_its_samples_on_a_faster_machine(keys, monkeypatch):
    clock = FakeClock(monkeypatch)
    assert run_until_training(keys) == MIN_PAIR_COUNTS
    clock.seconds_per_line = 0.001
    shutil.rmtree("runs/finetune/stages")
    assert run_until_training(keys) == MIN_PAIR_COUNTS


def test_resumed_run_without_sample_limits_keeps_whole_sets(keys, monkeypatch):
    clock = FakeClock(monkeypatch)
    clock.seconds_per_line = 0.001
    run_until_training(keys)
    Path("runs/finetune/samples.json").unlink()
    clock.seconds_per_line = 0.2
    assert run_until_training(keys) == (300, 300)


def test_model_that_cannot_translate_yet_is_sized_by_a_forward_pass(keys):
    assert run_until_training(keys | {"model": "scratch"}, minutes=0.0001) == MIN_PAIR_COUNTS


def test_samples_are_nested_and_independent_of_row_order():
    corpus = Corpus.from_pairs(EN_DE, *zip(*TEST_PAIRS, strict=True))
    reordered = corpus.take(range(len(corpus) - 1, -1, -1))
    assert set(sample_indices(corpus, 30)) < set(sample_indices(corpus, 31))
    assert set(sample_pairs(reordered, 30).sources) == set(sample_pairs(corpus, 30).sources)


def test_sample_pairs_keeps_documents_together():
    continuation_mask = [index % 10 != 0 for index in range(len(TEST_PAIRS))]
    corpus = Corpus.from_pairs(EN_DE, *zip(*TEST_PAIRS, strict=True), continuation_mask=continuation_mask)
    assert sample_pairs(corpus, 30).compute_continuation_mask().tolist() == continuation_mask[:30]


@pytest.mark.parametrize(("seconds", "expected"), [(0, 2), (60, 3), (130, 9), (140, None)])
def test_find_limit_gives_a_small_sets_time_to_the_larger(seconds, expected):
    sets = [Corpus.from_pairs(EN_DE, ["äbcd"] * count, ["vwxyz"] * count) for count in (4, 10, 0)]
    assert find_limit(sets, seconds, seconds_per_byte=1, min_pairs=2) == expected


@pytest.mark.parametrize("family", ["t5", "m2m100", "mbart50"])
def test_estimate_seconds_per_byte_runs_any_family_with_adapters(toy, family):
    model = LoadedModel.load(toy(family))
    model.adapters.add_adapters(["encoder-en", "decoder-de"], 2)
    model.save(Path("adapted"))
    assert scoring_budget.estimate_seconds_per_byte(ModelDirectory(Path("adapted"))) > 0
