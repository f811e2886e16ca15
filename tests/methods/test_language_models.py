import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from hf_lowres import Translator, UserError, export, push, run
from hf_lowres.decoding.backends.lm_fusion import FusionBackend
from hf_lowres.methods.lm_fusion.auxiliary_model_trainer import find_domain_tokens
from hf_lowres.models.components.text_encoders import Reader, TextEncoder
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.training.data.packing import pack_batch

from fixtures import monolingual, toys

SOURCES = [source for source, _ in toys.UNSEEN]
COMMON_KEYS = {"src": "en", "tgt": "de", "clean": False}


def test_find_domain_tokens_matches_hand_computed_mask():
    domain_ids = np.array([1] * 5 + [2] * 3 + [3] * 2)
    parallel_ids = np.array([1] * 19 + [0])
    assert find_domain_tokens(domain_ids, parallel_ids, 4).tolist() == [False, False, True, False]


def convert_to_domain(pairs):
    """Translate `house` by a word that the model knows but would not generate for it."""
    return [(source, target.replace("Haus", "Baum")) for source, target in pairs if "tree" not in source]


@pytest.mark.parametrize("recipe", ["lm-fusion", "deep-fusion"])
def test_lm_fusion_generates_domain_word_without_changing_translation_model(toy, recipe, hub, messages):
    initial_model = Path("ambiguous")
    dev = convert_to_domain(toys.UNSEEN)
    ambiguous_trainer = toys.create_trainer(
        toy("mbart50", trained=True),
        data=toys.TRAIN + convert_to_domain(toys.TRAIN[:350]),
        max_steps=60,
        learning_rate=3e-3,
    )
    ambiguous_trainer.train()
    ambiguous_trainer.save_model(initial_model)
    data = {
        "train": toys.write_tsv("a.tsv", convert_to_domain(toys.TRAIN[:200])),
        "dev": toys.write_tsv("dev.tsv", dev),
    }
    data |= {
        "mono_tgt": monolingual.write_lines("text.de", [target for _, target in convert_to_domain(toys.TRAIN[200:])])
    }
    options = {"stages.finetune": None, "stages.weights": {"weights": [0.3], "bonuses": []}, "training.max_steps": 50}
    if recipe == "deep-fusion":
        options |= {"stages.gate.training.learning_rate": 0.01, "stages.weights.weights": []}
    result = run(recipe, options, model=initial_model, **COMMON_KEYS, **data)
    trials = result.metrics["stages"][-1]["tried"]
    sources = [source for source, _ in dev]
    assert trials[-1]["chrf"] > trials[0]["chrf"] + 1
    baseline_hypotheses = Translator(initial_model, backend="transformers")(sources)
    fused_hypotheses = Translator(result.model)(sources)
    assert "Haus" in " ".join(baseline_hypotheses)
    assert " ".join(fused_hypotheses).count("Haus") < " ".join(baseline_hypotheses).count("Haus") / 2
    assert Translator(result.model, lm_weight=0, backend="transformers")(sources) == baseline_hypotheses
    push(result.folder, "me/fused")
    assert Translator("me/fused")(sources) == fused_hypotheses
    assert "language model" in (result.model / "README.md").read_text()
    if recipe == "deep-fusion":
        with pytest.raises(OSError):
            transformers.AutoModelForSeq2SeqLM.from_pretrained(result.model)
    else:
        model = LoadedModel.load(result.model)
        tokenizer = TranslationTokenizer(model.spec, model.spec.get_directions()[0])
        assert Translator.from_backend(FusionBackend(model, 0.0), tokenizer)(sources) == baseline_hypotheses
    assert toys.has_same_weights(export(result.model, "plain"), initial_model)
    assert "left behind" in messages.text
    with pytest.raises(UserError, match="--lm-weight 0"):
        Translator(result.model, backend="ctranslate2")


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_encoder_initialization_reproduces_pretrained_layer_outputs(toy, kind):
    encoder = TextEncoder(toys.save_bert(kind))
    model = LoadedModel.load(toy())
    input_states = torch.randn(1, 5, 48)
    states = input_states
    for layer in encoder.initialize_translation_model(model.model, model.spec.vocabulary).eval().get_encoder().layers:
        states = layer(states, None).view_as(input_states)
    assert torch.allclose(states, encoder.network.encoder(input_states)[0], atol=1e-4)


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_reader_is_initially_neutral_and_isolates_packed_sentences(toy, family):
    model = LoadedModel.load(toy(family))
    trainer = toys.create_trainer(model)
    task = trainer.tasks[0]
    network = trainer.model.networks["model"].eval()
    packed_source = pack_batch(task, np.arange(4)).source
    single_source = pack_batch(task, np.arange(1)).source
    initial_states = network.encode(single_source)
    model.set_reader(reader := Reader(TextEncoder(toys.save_bert()), 32, 1.0))
    assert torch.equal(network.encode(single_source), initial_states)
    reader.link.weight.data.normal_()
    assert not torch.allclose(network.encode(single_source), initial_states, atol=1e-3)
    assert torch.allclose(
        network.encode(packed_source)[packed_source.pair_indices == 0], network.encode(single_source)[0], atol=1e-4
    )


def test_pretrained_encoder_link_trains_and_pushed_model_is_self_contained(toy, hub):
    pairs = [(source, target.replace("Haus", "Baum")) for source, target in toys.TRAIN if "tree" not in source]
    training = {
        "max_steps": 600,
        "learning_rate": 0.03,
        "freeze": "embeddings,decoder,encoder.1",
        "early_stopping_patience": 0,
    }
    options = {"stages.encoder.encoder": str(toys.save_bert()), "training": training}
    result = run(
        "pretrained-encoder", options, model=toy(trained=True), train=toys.write_tsv("a.tsv", pairs), **COMMON_KEYS
    )
    shutil.rmtree("bert")
    assert result.metrics["test"][0]["after"]["chrf"] > result.metrics["test"][0]["before"]["chrf"]
    with pytest.raises(OSError):
        transformers.AutoModelForSeq2SeqLM.from_pretrained(result.model)
    push(result.folder, "me/reader")
    assert Translator("me/reader")(SOURCES[:5]) == Translator(result.model)(SOURCES[:5])


def test_language_model_recipes_reject_invalid_options_before_training(toy):
    recipe_keys = COMMON_KEYS | {
        "model": toy(trained=True),
        "train": toys.write_tsv("a.tsv", toys.TRAIN),
        "dry_run": True,
    }
    for options, message in (
        ({"encoder": str(toy())}, "Name a BERT"),
        ({"encoder": str(toys.save_bert()), "kind": "start"}, "scratch"),
    ):
        with pytest.raises(UserError, match=message):
            run("pretrained-encoder", {"stages.encoder": options}, **recipe_keys)
    with pytest.raises(UserError, match="needs a `language-model` stage"):
        run("lm-fusion", {"stages.language-model": None}, **recipe_keys)
    with pytest.raises(UserError, match="no language model"):
        Translator(toy(trained=True), lm_weight=0.2)
