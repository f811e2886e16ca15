import numpy as np
import pytest

from hf_lowres import MultitaskTrainer, UserError
from hf_lowres.lexicon.alignment import Alignment
from hf_lowres.lexicon.words import split_words
from hf_lowres.methods.multitask.objectives import reorder_source
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.network import ForwardPass

from fixtures import monolingual, toys

TARGET_SENTENCES = [target for _, target in toys.TRAIN]


def create_trainer(model, max_steps=1, **extras):
    return toys.create_trainer(
        model,
        cls=MultitaskTrainer,
        extras={"mono_tgt": TARGET_SENTENCES} | extras,
        max_steps=max_steps,
        logging_steps=5,
    )


def test_reorder_source_follows_target_order_and_attaches_unaligned_words():
    source = split_words(["no", "The old one dog sees."], "en")
    target = split_words(["x", "Hund alt sieht"], "de")
    alignment = Alignment(source, target, np.array([[2, 2], [4, 1], [5, 3]]))
    assert [reorder_source(alignment, index) for index in (0, 1)] == ["no", "The dog old one sees."]


@pytest.mark.parametrize("family", ["marian", "mbart50", "t5"])
def test_auxiliary_objectives_update_only_their_layers(toy, family):
    trainer = create_trainer(toy(family))
    updated_parameters = {}
    for task in trainer.tasks[1:]:
        trainer.model.zero_grad()
        with trainer.model.use_working_vocabulary():
            trainer.model.objectives[task.name](
                ForwardPass(trainer.model.networks, pack_batch(task, np.arange(9)), 0)
            ).backward()
        updated_parameters[task.name] = [
            name for name, parameter in trainer.model.networks.named_parameters() if parameter.grad is not None
        ]
    bottom_sublayer = "decoder.block.0.layer.0." if family == "t5" else "decoder.layers.0.self_attn"
    assert updated_parameters["language-model"]
    assert all(bottom_sublayer in name for name in updated_parameters["language-model"])
    assert any(".encoder." in name for name in updated_parameters["reordering"])
    assert not any(".decoder." in name for name in updated_parameters["reordering"])


def test_multitask_trainer_learns_all_objectives_and_saves_standard_model(toy):
    trainer = create_trainer(toy("mbart50"), 150)
    trainer.train()
    first_log, *_, last_log = (entry for entry in trainer.state.log_history if "loss" in entry)
    assert all(last_log[f"loss_{name}"] < 0.4 * first_log[f"loss_{name}"] for name in trainer.model.objectives)
    trainer.save_model("tuned")
    assert toys.load_weights("tuned").keys() == toys.load_weights(toy("mbart50")).keys()


def test_multitask_trainer_rejects_unused_mono_tgt(toy):
    with pytest.raises(UserError, match="mono_tgt"):
        create_trainer(toy(), mono_tgt=monolingual.GERMAN, language_model=0)
