import json
import shutil
from pathlib import Path

import pytest
import torch

from hf_lowres import UserError
from hf_lowres.training.checkpoint_store import CheckpointStore
from hf_lowres.training.history import TrainingHistory
from hf_lowres.training.schedule import TrainingSchedule

from fixtures import toys

FILE_NAMES = ["model.safetensors", "average.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json"]
FILE_NAMES += ["progress.json"]
CORRUPTIONS = {
    "missing": Path.unlink,
    "empty": lambda file: file.write_bytes(b""),
    "halved": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "clipped": lambda file: file.write_bytes(file.read_bytes()[:-3]),
}


def save_checkpoints(scores, state_names=("optimizer.pt", "scheduler.pt"), finished=False):
    """Save a checkpoint for each (step, dev score) in `scores`, and return the store."""
    store = CheckpointStore(Path("out"))
    history = TrainingHistory()
    for step, score in scores:
        history.step = step
        history.finished = finished and step == scores[-1][0]
        history.dev_scores.append((step, score))
        store.save(
            TrainingSchedule(100, False, 1.0, 9, 9),
            history,
            {"weight": torch.ones(50)},
            dict.fromkeys(state_names if step else (), torch.ones(50)),
            lambda directory: (directory / "trainer_state.json").write_text('{"global_step": 1}', encoding="utf-8"),
            averages=True,
        )
    return store


@pytest.mark.parametrize("lists_files", [True, False])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", FILE_NAMES)
def test_select_for_resume_names_the_corrupted_file(name, corruption, lists_files):
    store = save_checkpoints([(2, 10.0), (4, 20.0)])
    if not lists_files:
        file = store.get_path(4) / "progress.json"
        progress = json.loads(file.read_bytes())
        del progress["files"]
        file.write_text(json.dumps(progress), encoding="utf-8")
    assert store.select_for_resume(True, averages=True) == store.get_path(4)
    CORRUPTIONS[corruption](store.get_path(4) / name)
    with pytest.raises(UserError, match=rf"checkpoint-4.{name} is (missing|truncated)"):
        store.select_for_resume(True, averages=True)
    assert store.get_path(4).exists()


def test_select_for_resume_requires_a_saved_gradient_scaler():
    store = save_checkpoints([(2, 10.0)], ["optimizer.pt", "scheduler.pt", "scaler.pt"])
    (store.get_path(2) / "scaler.pt").unlink()
    with pytest.raises(UserError, match=r"scaler\.pt is missing"):
        store.select_for_resume(True, averages=True)


def test_select_for_resume_requires_the_best_weights():
    store = save_checkpoints([(2, 20.0), (4, 10.0)])
    CORRUPTIONS["halved"](store.get_path(2) / "model.safetensors")
    with pytest.raises(UserError, match=r"checkpoint-2.model\.safetensors is truncated"):
        store.select_for_resume(True, averages=True)


@pytest.mark.parametrize("requested", [True, "out/checkpoint-2"])
def test_select_for_resume_rejects_a_checkpoint_with_weights_only(requested):
    store = save_checkpoints([(2, 20.0), (4, 10.0)])
    shutil.rmtree(store.get_path(4))
    with pytest.raises(UserError, match=r"checkpoint-2.* is missing"):
        store.select_for_resume(requested, averages=True)


def test_select_for_resume_needs_no_optimizer_after_the_last_step():
    store = save_checkpoints([(2, 20.0), (4, 10.0)], finished=True)
    (store.get_path(4) / "optimizer.pt").unlink()
    assert store.select_for_resume(True, averages=True) == store.get_path(4)


def test_train_falls_back_to_a_complete_checkpoint_and_reaches_the_same_weights(toy, messages):
    def create_trainer():
        return toys.create_trainer(toy(trained=True), dev=toys.UNSEEN[:5], max_steps=4, eval_steps=2, learning_rate=0.1)

    uninterrupted = create_trainer()
    uninterrupted.train()
    expected_weights = toys.load_weights("out/checkpoint-4")
    expected_weights = {name: tensor.clone() for name, tensor in expected_weights.items()}
    CORRUPTIONS["halved"](Path("out/checkpoint-4/model.safetensors"))
    resumed = create_trainer()
    resumed.train(resume_from_checkpoint=True)
    assert "Falling back to checkpoint-0" in messages.text
    assert Path("out/damaged-1/checkpoint-4/optimizer.pt").exists()
    torch.testing.assert_close(toys.load_weights("out/checkpoint-4"), expected_weights, atol=0, rtol=0)
