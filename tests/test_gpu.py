"""Whole runs on a GPU, with its default precision. This file imports only what a stock PyTorch image has."""

from pathlib import Path

import pytest

from fixtures import toys
from fixtures.recorded_graphs import GraphCounter

pytestmark = pytest.mark.gpu
GPU_DEFAULTS = {"use_cpu": False, "bf16": None, "fp16": None}


@pytest.mark.parametrize(
    ("family", "options"), [*((family, {}) for family in toys.FAMILIES), ("marian", {"fp16": True})]
)
def test_trainer_learns_in_mixed_precision_with_cuda_graphs(toy, family, options):
    trainer = toys.create_trainer(toy(family), dev=toys.UNSEEN, max_steps=300, eval_steps=100, **GPU_DEFAULTS | options)
    counter = GraphCounter(trainer)
    trainer.train()
    assert trainer.translation_model.device.type == "cuda"
    assert trainer.selection.score > 85
    assert counter.replay_count > 280


def write_recipe_data(name):
    """Return the recipe keys that name the files."""
    if name == "language-adapters":
        train = [toys.write_data_item("train", toys.TRAIN[:100], "en", code) for code in ("de", "fr")]
        return {"train": train, "test": toys.write_data_item("test", toys.UNSEEN[:8], "de", "fr")}
    splits = {"train": toys.TRAIN[:100], "dev": toys.UNSEEN[:8], "test": toys.UNSEEN[8:16]}
    if name == "domain-discriminator":
        splits["general"] = toys.TRAIN[100:200]
    keys = {"src": "en", "tgt": "de"} | {key: toys.write_tsv(f"{key}.tsv", pairs) for key, pairs in splits.items()}
    if name == "doc2doc":
        lines = Path(keys["train"]).read_text(encoding="utf-8").splitlines(keepends=True)
        documents = ["".join(lines[start : start + 4]) for start in range(0, len(lines), 4)]
        Path(keys["train"]).write_text("\n".join(documents), encoding="utf-8")
        keys["train"] = {"path": keys["train"], "documents": True}
    if name == "dual-learning":
        for side, key in enumerate(("mono_src", "mono_tgt")):
            keys[key] = f"{key}.txt"
            sentences = [pair[side] for pair in toys.TRAIN[200 + 100 * side :][:100]]
            Path(keys[key]).write_text("\n".join(sentences), encoding="utf-8")
    return keys


@pytest.mark.parametrize("name", ["dual-learning", "domain-discriminator", "language-adapters", "doc2doc"])
def test_signature_recipe_runs_on_a_gpu(name, trilingual, messages):
    pytest.importorskip("pydantic")
    from hf_lowres import run

    result = run(name, {"model": trilingual, "clean": False, "training.max_steps": 8} | write_recipe_data(name))
    assert result.metrics["stages"][-1]["updates"] > 0
    assert result.metrics["test"][0]["after"]["chrf"] > 10
    assert "CUDA graph" not in " ".join(record.message for record in messages.records if record.levelname == "WARNING")
