from pathlib import Path

import pytest
import torch
import transformers

from hf_lowres import Translator, UserError, run
from hf_lowres.models.pretrained_model import LoadedModel

from fixtures import monolingual, toys


def save_deep_model(model_directory, depth):
    model = LoadedModel.load(model_directory)
    config = model.model.config
    setattr(config, model.architecture.decoder_depth_key, depth)
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained("deep")
    model.tokenizer.save_pretrained("deep")
    return "deep"


@pytest.mark.parametrize("family", ["marian", "mbart50", "m2m100", "t5"])
@pytest.mark.parametrize(("layer_count", "kept_indices"), [(1, [0]), (2, [0, 4]), (3, [0, 2, 4])])
def test_prune_decoder_keeps_evenly_spaced_layers(toy, family, layer_count, kept_indices):
    model = LoadedModel.load(save_deep_model(toy(family), 5))
    expected = [model.architecture.get_layers(model.architecture.decoder)[index].state_dict() for index in kept_indices]
    model.architecture.prune_decoder(layer_count)
    model.save(Path("pruned"))
    pruned = LoadedModel.load("pruned").architecture
    torch.testing.assert_close([layer.state_dict() for layer in pruned.get_layers(pruned.decoder)], expected)


def test_student_learns_from_teacher_with_few_real_pairs(toy):
    toys.train_model(save_deep_model(toy(), 2), "teacher")
    data = {"train": toys.TRAIN[:12], "dev": toys.UNSEEN[:10], "test": toys.UNSEEN[10:]}
    recipe_keys = {key: toys.write_tsv(f"{key}.tsv", pairs) for key, pairs in data.items()}
    recipe_keys["mono_src"] = monolingual.write_lines("text.en", [source for source, _ in toys.TRAIN[12:]])
    training = {"max_steps": 200, "learning_rate": 5e-3, "batch_tokens": 400, "eval_strategy": "no"}
    result = run("student", model="teacher", src="en", tgt="de", clean=False, training=training, **recipe_keys)

    (stage,) = result.metrics["stages"]
    (test,) = result.metrics["test"]
    assert stage["dev"][0]["score"] < 70
    assert test["after"]["chrf"] > 90
    assert "times as fast" in stage["summary"]
    student_config, teacher_config = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(model_directory).config
        for model_directory in (result.model, "teacher")
    )
    assert student_config.decoder_layers == 1
    assert student_config.vocab_size < teacher_config.vocab_size
    sources = [row["source"] for row in result.sentences]
    assert Translator(result.folder / "ctranslate2")(sources) == [row["after"] for row in result.sentences]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"model": "scratch"}, "needs a teacher"), ({"stages.student.decoder_layers": 2}, "teacher's 1")],
)
def test_student_recipe_rejects_invalid_options(toy, overrides, message):
    recipe_keys = {
        "model": toy(trained=True),
        "src": "en",
        "tgt": "de",
        "train": toys.write_tsv("pairs.tsv", toys.TRAIN),
    }
    with pytest.raises(UserError, match=message):
        run("student", recipe_keys | overrides)
