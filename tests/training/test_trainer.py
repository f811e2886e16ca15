import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from datasets import Dataset
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    EarlyStoppingCallback,
    Seq2SeqTrainingArguments,
    TrainerCallback,
)

from hf_lowres import TranslationArguments, TranslationTrainer, Translator, UserError
from hf_lowres.corpus.table import Corpus
from hf_lowres.errors import Interrupted
from hf_lowres.text.languages import Direction
from hf_lowres.training import callbacks
from hf_lowres.training.data.inputs import SyntheticData
from hf_lowres.training.history import TrainingHistory
from hf_lowres.training.runtime.micro_batcher import MicroBatcher
from hf_lowres.training.schedule import TrainingSchedule

from fixtures import toys, two_models
from fixtures.dev_scores import list_checkpoint_steps, mock_dev_scores


class StepCallback(TrainerCallback):
    """Calls `action` after the optimizer step `step`."""

    def __init__(self, step, action):
        self.step = step
        self.action = action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action()


def test_trainer_works_with_transformers_objects(toy):
    model = AutoModelForSeq2SeqLM.from_pretrained(toy())
    tokenizer = AutoTokenizer.from_pretrained(toy())
    args = Seq2SeqTrainingArguments(
        "out", learning_rate=1e-2, per_device_train_batch_size=30, num_train_epochs=8, use_cpu=toys.USE_CPU
    )
    # The model's direction takes precedence over the order of the column.
    dataset = Dataset.from_list([{"translation": {"de": de, "en": en}} for en, de in toys.TRAIN])
    trainer = TranslationTrainer(model, args, dataset, dataset.select(range(20)), processing_class=tokenizer)
    assert trainer.train().global_step == 160
    assert trainer.evaluate()["eval_chrf"] > 70
    assert trainer.predict(toys.create_rows(toys.UNSEEN)).metrics["test_chrf"] > 70
    output_ids = model.generate(**tokenizer("red dog sees here.", return_tensors="pt"))
    assert "Hund" in tokenizer.decode(output_ids[0])
    assert model.config.use_cache


@pytest.mark.parametrize("family", ["marian", "mt5"])
def test_train_keeps_unused_embedding_rows_and_constants(toy, family):
    trainer = toys.create_trainer(toy(family), dev=[("quiz 0123", "QUIZ 456")], weight_decay=0.5, eval_strategy="no")
    initial_weights = {name: value.clone() for name, value in trainer.translation_model.state_dict().items()}
    trainer.dev_sets = {}
    trainer.train()
    used_ids = torch.from_numpy(trainer.tasks[0].get_used_ids())
    if family == "marian":
        used_ids = used_ids[used_ids != trainer.translation_model.config.pad_token_id]
    for name, value in trainer.translation_model.state_dict().items():
        if "embed_positions" in name:
            assert value.equal(initial_weights[name])
        elif name.endswith(("shared.weight", "lm_head.weight")):
            assert (value != initial_weights[name]).any(dim=1).nonzero().flatten().tolist() == used_ids.tolist()
            assert len(used_ids) < len(value) / 2


@pytest.mark.parametrize("family", ["marian", "mbart50", "t5"])
def test_lora_learns_and_is_saved_merged(toy, family):
    pairs = [(source, target.replace("Hund", "Katze")) for source, target in toys.TRAIN if "cat" not in source]
    trainer = toys.create_trainer(toy(family, trained=True), data=pairs, dev=pairs[:30], lora=True, max_steps=50)
    trainer.train()
    trainer.save_model("merged")
    initial_weights = toys.load_weights(toy(family, trained=True))
    merged_weights = toys.load_weights("merged")
    assert merged_weights.keys() == initial_weights.keys()
    frozen_names = [name for name in initial_weights if "shared" in name or "norm" in name]
    assert all(merged_weights[name].equal(initial_weights[name]) for name in frozen_names)
    assert "Katze" in Translator("merged")("red dog sees here.")


def test_train_changes_only_the_adapted_layers_of_a_peft_model(toy):
    config = peft.LoraConfig(r=2, target_modules=["v_proj"])
    trainer = toys.create_trainer(peft.get_peft_model(AutoModelForSeq2SeqLM.from_pretrained(toy()), config))
    trainer.train()
    trainer.save_model("merged")
    initial_weights = toys.load_weights(toy())
    changed = [name for name, value in toys.load_weights("merged").items() if not value.equal(initial_weights[name])]
    assert changed
    assert all(name.endswith("v_proj.weight") for name in changed)


@pytest.mark.parametrize("options", [{"bf16": True}, {"lr_scheduler_type": "cosine"}, {"working_vocabulary": False}])
def test_train_lowers_the_loss_under_other_settings(toy, options):
    trainer = toys.create_trainer(toy("mbart50"), max_steps=40, **options)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == 4
    assert losses[-1] < 0.75 * losses[0]


def test_train_restores_the_baseline_when_dev_gets_worse(toy):
    harmful_pairs = [(source, "Haus") for source, _ in toys.TRAIN]
    trainer = toys.create_trainer(toy(trained=True), data=harmful_pairs, dev=toys.UNSEEN, max_steps=20, eval_steps=10)
    trainer.train()
    trainer.save_model("result")
    assert trainer.selection.kind == "start"
    assert toys.has_same_weights("result", toy(trained=True))


def test_early_stopping_selects_the_best_and_keeps_two_checkpoints(toy, monkeypatch):
    mock_dev_scores(monkeypatch, 10, 20, 30, 25, 29, 28)
    trainer = toys.create_trainer(toy(), dev=toys.UNSEEN[:2], max_steps=40, eval_steps=2, early_stopping_patience=2)
    trainer.train()
    assert trainer.selection.kind == "checkpoint"
    assert trainer.selection.step == 4
    assert trainer.history.step == 8
    assert list_checkpoint_steps() == [4, 8]
    saved = toys.load_weights("out/checkpoint-4")
    assert all(value.equal(saved[name]) for name, value in trainer.model.state_dict().items() if name in saved)


def test_train_selects_the_average_when_it_scores_best(toy, monkeypatch):
    mock_dev_scores(monkeypatch, 10, 20, 21, 22, 23)
    trainer = toys.create_trainer(toy(), dev=toys.UNSEEN[:2], max_steps=6, eval_steps=2, save_steps=1)
    bias = trainer.translation_model.model.encoder.layers[0].fc1.bias
    snapshots = []
    for step in (2, 4, 6):
        trainer.add_callback(StepCallback(step, lambda: snapshots.append(bias.detach().clone())))
    trainer.train()
    assert trainer.selection.kind == "average"
    torch.testing.assert_close(bias.detach(), torch.stack(snapshots).mean(dim=0))


def test_schedule_matches_hand_computed_factors():
    schedule = TrainingSchedule(100, False, 1.0, requested_steps=9, max_steps=9, warmup_steps=2)
    factors = [schedule.get_learning_rate_factor(step) * 6 for step in range(9)]
    assert factors == pytest.approx([3, 6, 6, 6, 5, 4, 3, 2, 1])


def test_schedule_keeps_its_stored_keys():
    stored = {"update_size": 1, "in_pairs": True, "learning_rate": 0.5, "most_steps": 9, "max_steps": 8}
    stored |= {"warmup_steps": 2, "eval_steps": 3, "stop_at_step": 7}
    assert TrainingSchedule.from_dict(stored) == TrainingSchedule(*stored.values())
    assert TrainingSchedule.from_dict(stored).to_dict() == stored


def test_history_keeps_its_stored_keys():
    stored = {"step": 1, "tokens": 2, "seconds": 3.0, "scoring_seconds": 4.0, "saving_seconds": 5.0, "dev": [(1, 6.0)]}
    stored |= {"finished": True, "reverse_start": 7.0, "reverse_end": 8.0, "figures": [{"update": 1}]}
    assert TrainingHistory.from_dict(stored) == TrainingHistory(*stored.values())
    assert TrainingHistory.from_dict(stored).to_dict().items() >= stored.items()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
def test_signal_checkpoints_every_model_and_objective(toy, tmp_path, signal_number):
    model_with_dropout = toys.save_stock_model("marian", tmp_path / "noisy", dropout=0.1)
    options = {"max_steps": 9, "dev": toys.UNSEEN[:5], "eval_steps": 3}
    reference, interrupted, resumed = (
        two_models.create_trainer(model_with_dropout, toy("t5"), directory, **options)
        for directory in ("reference", "out", "out")
    )
    reference.train()
    interrupted.add_callback(StepCallback(5, lambda: os.kill(os.getpid(), signal_number)))
    with pytest.raises(Interrupted):
        interrupted.train()
    assert list_checkpoint_steps()[-1] == 5
    resumed.train(resume_from_checkpoint=True)
    assert resumed.history.dev_scores == reference.history.dev_scores
    assert resumed.selection == reference.selection
    torch.testing.assert_close(resumed.model.state_dict(), reference.model.state_dict(), atol=0, rtol=0)
    expected_weights = toys.load_weights("reference/checkpoint-9")
    torch.testing.assert_close(toys.load_weights("out/checkpoint-9"), expected_weights, atol=0, rtol=0)


def test_log_has_the_loss_of_each_objective(toy):
    trainer = two_models.create_trainer(toy(), toy(), "logged", max_steps=2, logging_steps=2)
    trainer.train()
    entry = trainer.state.log_history[0]
    assert entry["loss"] == pytest.approx(entry["loss_translation"] + 0.5 * entry["loss_parity"], rel=1e-3)


def test_train_saves_a_checkpoint_after_the_time_interval(toy, monkeypatch):
    monkeypatch.setattr(callbacks, "CHECKPOINT_INTERVAL_SECONDS", 0)
    trainer = toys.create_trainer(toy())
    steps = []
    trainer.add_callback(StepCallback(4, lambda: steps.extend(list_checkpoint_steps())))
    trainer.train()
    assert steps == [3]


def test_new_run_archives_earlier_checkpoints(toy):
    for max_steps in (5, 3):
        toys.create_trainer(toy(), max_steps=max_steps).train()
    assert list_checkpoint_steps() == [3]
    assert list_checkpoint_steps("out/earlier-1") == [5]


def test_nan_stops_training_and_leaves_checkpoints_intact(toy):
    trainer = toys.create_trainer(toy(), save_steps=2)
    trainer.add_callback(StepCallback(3, lambda: trainer.translation_model.final_logits_bias.fill_(torch.nan)))
    with pytest.raises(UserError, match=r"NaN or infinite at step 4\. Lower training\.learning_rate"):
        trainer.train()
    assert list_checkpoint_steps() == [2]
    assert all(value.isfinite().all() for value in toys.load_weights("out/checkpoint-2").values())


@pytest.mark.parametrize("slowdown", [1, 3])
def test_train_fits_the_time_budget_and_its_schedule_repeats_it(toy, monkeypatch, slowdown):
    """Only forward passes advance the mock clock: by one second, or by `slowdown` in the second half."""
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    run_forward = MicroBatcher.run_forward
    pass_counter = itertools.count()

    def run_slow_forward(*args):
        clock[0] += slowdown if next(pass_counter) > 30 else 1
        return run_forward(*args)

    monkeypatch.setattr(MicroBatcher, "run_forward", run_slow_forward)
    options = {"dev": toys.UNSEEN[:4], "early_stopping_patience": 0}
    timed = toys.create_trainer(toy(), max_steps=1000, **options, extras={"seconds_left": lambda: 60 - clock[0]})
    timed.train()
    assert 55 <= clock[0] <= 61
    assert (timed.schedule.stop_at_step is None) == (slowdown == 1)
    repeated = toys.create_trainer(toy(), "again", **options, **timed.schedule.to_options(shard_count=1))
    repeated.train()
    assert repeated.history.dev_scores == timed.history.dev_scores
    torch.testing.assert_close(repeated.model.state_dict(), timed.model.state_dict(), atol=0, rtol=0)


def test_default_schedule_follows_the_architecture_and_the_data(toy):
    def create_schedule(family, repeat_count):
        args = TranslationArguments("out", use_cpu=toys.USE_CPU)
        dataset = toys.create_rows(toys.TRAIN * repeat_count)
        return TranslationTrainer(toy(family), args, dataset, src="en", tgt="de").schedule

    small = create_schedule("marian", 1)
    large = create_schedule("marian", 30)
    assert small.global_batch_size < large.global_batch_size
    assert small.max_steps < large.max_steps
    assert small.learning_rate < create_schedule("t5", 1).learning_rate


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp16": True}, "T5 overflows in fp16"),
        ({"batch_tokens": 0}, "batch_tokens must be above 0"),
        ({"per_device_train_batch_size": 4}, "not both"),
        ({"neftune_noise_alpha": 5}, "does not work with this trainer"),
        ({"metric_for_best_model": "rouge"}, "one of chrf"),
        ({"report_to": "nowhere"}, "nowhere is not supported"),
    ],
)
def test_constructor_rejects_invalid_arguments(toy, options, message):
    with pytest.raises(UserError, match=message):
        toys.create_trainer(toy("t5"), **options)


def test_trainer_needs_no_package_that_gpu_images_lack(toy):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['datasets', 'evaluate', 'ctranslate2', 'pydantic']))\n"
        "from fixtures import toys\n"
        f"trainer = toys.create_trainer({str(toy())!r}, dev=toys.UNSEEN[:2], max_steps=2)\n"
        "print(trainer.train().global_step)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == "2\n", process.stderr


def test_trainer_respects_callbacks_and_changed_attributes(toy):
    options = {"dev": toys.UNSEEN[:5], "eval_steps": 1, "early_stopping_patience": 0}
    trainer = toys.create_trainer(toy(), extras={"callbacks": [EarlyStoppingCallback(2)]}, **options)
    optimizer = trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0)
    trainer.args.max_steps = 30
    trainer.train()
    assert trainer.schedule.max_steps == 30
    assert trainer.history.step == 3
    assert trainer.optimizer.param_groups == optimizer.param_groups
    trainer.create_model_card()
    assert "English to German" in Path("out/README.md").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="max_steps=30, not 8"):
        toys.create_trainer(toy(), **options).train(resume_from_checkpoint=True)


def test_flat_dev_score_stops_early_only_without_synthetic_data(toy):
    corpus = Corpus.from_pairs(Direction("en", "de"), *map(list, zip(*toys.TRAIN[:50], strict=True)))
    for synthetic, expected_steps in (([], 5), ([SyntheticData(corpus)], 8)):
        options = {"dev": toys.UNSEEN[:2], "eval_steps": 1, "learning_rate": 0, "extras": {"synthetic": synthetic}}
        assert toys.create_trainer(toy(), **options).train().global_step == expected_steps
