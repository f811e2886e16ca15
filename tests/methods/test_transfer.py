import pytest
import torch
from transformers import AutoTokenizer

from hf_lowres import Translator, UserError, run
from hf_lowres.models.editing.vocabulary_replacement import replace_vocabulary
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction

from fixtures import toys

CHILD_PAIRS = toys.convert_to_languages(toys.TRAIN, "en", "cs")
FAST_OPTIONS = {"training.learning_rate": 1e-2, "training.batch_tokens": 400, "clean": False}


@pytest.mark.parametrize("family", ["marian-tags", "mbart50", "m2m100", "nllb", "t5"])
def test_replace_vocabulary_preserves_shared_embeddings_after_reload(toy, family, tmp_path):
    model = LoadedModel.load(toy(family))
    texts = [side for pair in CHILD_PAIRS for side in pair]
    old_ids = model.spec.vocabulary.ids
    old_embeddings = model.model.lm_head.weight.detach().clone()
    shared_count, new_count = replace_vocabulary(model, texts, 150)
    model.save(tmp_path / "saved")
    model = LoadedModel.load(tmp_path / "saved")
    ids = model.spec.vocabulary.ids
    embeddings = model.model.lm_head.weight
    assert shared_count > 10
    assert new_count > 10
    assert "▁Wasser" in old_ids.keys() - ids.keys()
    assert all(
        torch.equal(embeddings[ids[token]], old_embeddings[old_ids[token]]) for token in ids.keys() & old_ids.keys()
    )
    tokenizer = TranslationTokenizer(model.spec, Direction("en", "de"))
    lines = [*texts[:40], "Wasser, Quiz 7?"]
    assert tokenizer.decode(tokenizer.encode_targets(lines)) == lines
    assert len(model.spec.vocabulary.encode(["wakana tateu"])[0]) == 2
    transformers_ids = AutoTokenizer.from_pretrained(tmp_path / "saved")(lines, add_special_tokens=False)["input_ids"]
    assert transformers_ids == model.spec.vocabulary.encode(lines)


@pytest.mark.parametrize("family", ["marian", "t5"])
@pytest.mark.parametrize(
    ("names", "is_frozen"),
    [
        ("embeddings, Encoder", lambda name: "encoder." in name or "shared" in name),
        (["decoder.1-1"], lambda name: "decoder.layers" in name or "decoder.block" in name),
        ("cross-attention", lambda name: "encoder_attn" in name or "decoder.block.0.layer.1" in name),
        ("*.fc1.*,*.wi.*", lambda name: ".fc1." in name or ".wi." in name),
    ],
)
def test_freeze_excludes_only_named_modules_from_training(toy, family, names, is_frozen):
    if "fc1" in names:
        names = names.split(",")[1 if family == "t5" else 0]
    trainer = toys.create_trainer(toy(family), freeze=names, max_steps=3)
    trainer.train()
    trainer.save_model("model")
    initial_weights = toys.load_weights(toy(family))
    final_weights = toys.load_weights("model")
    constant_names = ("final_logits_bias", "embed_positions", "k_proj.bias")
    for name in (name for name in initial_weights if not any(part in name for part in constant_names)):
        assert torch.equal(initial_weights[name], final_weights[name]) == is_frozen(name), name


@pytest.mark.parametrize(
    ("names", "message"),
    [("encoder.2", "parts are embeddings, encoder, encoder.1"), ("embeddings,encoder,decoder", "nothing")],
)
def test_freeze_rejects_unknown_modules_and_fully_frozen_model(toy, names, message):
    with pytest.raises(UserError, match=message):
        toys.create_trainer(toy("marian"), freeze=names)


def test_transfer_recipe_learns_child_language(toy):
    result = run(
        "transfer",
        FAST_OPTIONS | {"training.max_steps": 200},
        model=toy("marian", trained=True),
        train=toys.write_data_item("c", toys.TRAIN, "en", "cs"),
    )
    assert result.metrics["test"][0]["after"]["chrf"] > 80
    assert Translator(result.model).tgt_lang == "cs"


@pytest.mark.parametrize("recipe", ["transfer", "transfer-three-step"])
def test_transfer_recipe_trains_parent_on_general_data(toy, recipe):
    data = {
        "train": toys.write_data_item("c", toys.TRAIN[:200], "en", "cs"),
        "general": toys.write_data_item("p", toys.TRAIN, "en", "de"),
    }
    result = run(recipe, FAST_OPTIONS | {"training.max_steps": 20}, model="scratch", **data)
    stages = {stage["name"]: stage for stage in result.metrics["stages"]}
    assert list(stages["parent"]["directions"]) == ["en-de"]
    assert stages["parent"]["updates"] == 20
    assert [(test_record["src"], test_record["tgt"]) for test_record in result.metrics["test"]] == [("en", "cs")]
    if "together" in stages:
        joint_weights, parent_weights = (
            toys.load_weights(result.folder / "stages" / name / "model") for name in ("together", "parent")
        )
        assert all(
            torch.equal(joint_weights[name], parent_weights[name]) for name in parent_weights if ".encoder." in name
        )


def test_transfer_recipe_keeps_parent_with_better_dev_score(toy):
    parent = toy("marian", trained=True)
    overrides = {
        "training.max_steps": 10,
        "training.learning_rate": 0.1,
        "stages.vocabulary.pieces": 50,
        "clean": False,
    }
    result = run("transfer", overrides, model=parent, train=toys.write_data_item("c", toys.TRAIN, "en", "de"))
    assert toys.has_same_weights(result.model, parent)
    assert "starting model won" in result.metrics["notes"][0]
