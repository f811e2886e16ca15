import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, TrainerCallback

from hf_lowres import Translator, UserError, export, inspect, push, run
from hf_lowres.decoding.search import get_base_search
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.text.languages import Direction
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.network import ForwardPass

from fixtures import many_languages, toys
from fixtures.many_languages import DEV, create_adapter_trainer


def compute_exact_match(model, src, tgt, **options):
    sources, targets = zip(*toys.convert_to_languages(toys.UNSEEN, src, tgt), strict=True)
    hypotheses = Translator(model, src, tgt, beam=1, guards=False, **options)(sources)
    return np.mean([hypothesis == target for hypothesis, target in zip(hypotheses, targets, strict=True)])


def train_and_save(trainer, output_directory="model"):
    trainer.train()
    trainer.save_model(output_directory)
    return Path(output_directory)


def test_online_backtranslation_learns_zero_shot_direction_with_frozen_base(trilingual):
    trainer = create_adapter_trainer(
        trilingual, dev=DEV, adapter_options={"adapters": 8}, max_steps=160, eval_steps=160
    )
    model = train_and_save(trainer)
    assert compute_exact_match(trilingual, "de", "fr") < 0.1
    assert compute_exact_match(model, "de", "fr") > 0.6
    assert compute_exact_match(model, "en", "de") > 0.8
    assert trainer.selection.step == 160
    assert trainer.compute_direction_metrics()["fr-de"]["off_target"] == 0
    base_weights = load_file(model / "model.base.safetensors")
    initial_weights = toys.load_weights(trilingual)
    torch.testing.assert_close(base_weights, initial_weights, atol=0, rtol=0)


def test_online_backtranslation_loss_matches_transformers(trilingual):
    trainer = create_adapter_trainer(
        trilingual,
        toys.create_rows_in_languages(toys.UNSEEN[:1], "en", "de")
        + toys.create_rows_in_languages(toys.UNSEEN[1:2], "en", "fr"),
    )
    route, task, *_ = trainer.model.objectives["online"].data_by_task["online de-fr"]
    trainer.model.objectives["online"].smoothing = 0
    loss = trainer.model.objectives["online"](
        ForwardPass(trainer.model.eval().networks, pack_batch(task, np.array([0])), None)
    )

    english, french = toys.convert_to_languages(toys.UNSEEN[1:2], "en", "fr")[0]
    german = Translator(trilingual, "en", "de", beam=1, backend="transformers")(english)
    reference_model = AutoModelForSeq2SeqLM.from_pretrained(trilingual).eval()
    expected = 0
    for source, target, src, tgt in ((german, french, "de_DE", "fr_XX"), (french, german, "fr_XX", "de_DE")):
        tokenizer = AutoTokenizer.from_pretrained(trilingual, src_lang=src, tgt_lang=tgt)
        inputs = tokenizer(source, text_target=target, return_tensors="pt")
        expected -= reference_model(**inputs).logits[0].log_softmax(-1).gather(1, inputs["labels"].T)[1:].sum()
    assert route.generation_direction == ("en", "de")
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)


def test_anchor_loss_equals_kl_divergence_from_initial_model(trilingual):
    def compute_loss(trainer):
        objective = trainer.model.objectives["online"]
        return objective(
            ForwardPass(
                trainer.model.eval().networks,
                pack_batch(objective.data_by_task["online de-fr"].task, np.arange(1)),
                None,
            )
        )

    anchored_trainer = create_adapter_trainer(trilingual, adapter_options={"anchor": 2})
    assert compute_loss(anchored_trainer).item() == pytest.approx(
        compute_loss(create_adapter_trainer(trilingual)).item()
    )
    train_and_save(anchored_trainer)
    initial_state = copy.deepcopy(anchored_trainer.model.get_trained_state())
    anchored_loss = compute_loss(anchored_trainer).item()
    anchored_trainer.model.objectives["online"].anchor = 0
    torch.testing.assert_close(anchored_trainer.model.get_trained_state(), initial_state, atol=0, rtol=0)

    exported_model = export("model", "plain", src_lang="en", tgt_lang="de")
    english = toys.TRAIN[300][0]
    german = Translator(exported_model, beam=1, backend="transformers", guards=False)(english)
    inputs = AutoTokenizer.from_pretrained(exported_model)(english, text_target=german, return_tensors="pt")
    initial_log_probabilities, final_log_probabilities = (
        AutoModelForSeq2SeqLM.from_pretrained(model_directory)(**inputs).logits[0, 1:].log_softmax(1)
        for model_directory in (trilingual, exported_model)
    )
    expected = (
        2 * (initial_log_probabilities.exp() * (initial_log_probabilities - final_log_probabilities)).sum().item()
    )
    assert expected > 0.01
    assert anchored_loss - compute_loss(anchored_trainer).item() == pytest.approx(expected, rel=0.01)


def test_adapter_recipe_adds_language_without_changing_existing_adapters(trilingual):
    first_model = train_and_save(create_adapter_trainer(trilingual), "first")
    overrides = {"training.max_steps": 3, "training.learning_rate": 1e-2, "clean": False}
    result = run(
        "language-adapters",
        overrides,
        model=first_model,
        train=toys.write_data_item("new", toys.TRAIN[:300], "en", "cs"),
    )
    assert "cs-fr" in result.metrics["stages"][0]["directions"]
    for file in (first_model / "adapters").glob("*/*.safetensors"):
        assert file.read_bytes() == (result.model / file.relative_to(first_model)).read_bytes()
    assert list(result.metrics["stages"][0]["first"]["directions"]) == ["en-cs", "cs-en"]
    repeated_result = run(result.folder / "recipe.yaml", out="again")
    file = "adapters/decoder-cs/adapter_model.safetensors"
    assert (repeated_result.model / file).read_bytes() == (result.model / file).read_bytes()
    assert run(result.folder / "recipe.yaml", out=result.folder).metrics == result.metrics


def test_adapter_recipe_trains_zero_shot_direction_from_unidirectional_pairs(trilingual):
    train = [toys.write_data_item("a", toys.TRAIN[:100], "en", code, reverse=False) for code in ("de", "fr")]
    overrides = {"training.max_steps": 2, "stages.adapters.zero_shot": [["de", "fr"]], "clean": False}
    result = run("language-adapters", overrides, model=trilingual, train=train)
    assert list(result.metrics["stages"][0]["directions"]) == ["en-de", "en-fr", "de-fr"]


def test_adapter_gradients_match_with_accumulation_in_two_processes(trilingual):
    expected = many_languages.compute_gradients(trilingual, size=400)
    adapters_by_step = [{name.split(".")[-2] for name in step_gradients} for step_gradients in expected[0]]
    assert all(len(names) < 6 for names in adapters_by_step)
    assert len(set().union(*adapters_by_step)) == 6
    process = toys.launch_processes(many_languages.__file__, trilingual)
    assert process.returncode == 0, process.stderr
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(f"gradients-{rank}.pt"), expected, atol=1e-5, rtol=1e-4)


def test_adapter_trainer_resumes_to_identical_weights(trilingual):
    class InterruptCallback(TrainerCallback):
        def on_save(self, args, state, control, **_):
            raise KeyboardInterrupt

    uninterrupted = create_adapter_trainer(trilingual, output_directory="a", max_steps=6)
    interrupted = create_adapter_trainer(trilingual, max_steps=6, save_steps=3)
    uninterrupted.train()
    interrupted.add_callback(InterruptCallback())
    with pytest.raises(KeyboardInterrupt):
        interrupted.train()
    resumed = create_adapter_trainer(trilingual, max_steps=6)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(
        resumed.model.get_trained_state(), uninterrupted.model.get_trained_state(), atol=0, rtol=0
    )


@pytest.mark.parametrize("family", ["marian", "mbart50", "m2m100", "t5"])
def test_adding_language_leaves_existing_directions_unchanged(toy, family):
    first_model = train_and_save(create_adapter_trainer(toy(family, trained=True)), "first")
    second_model = train_and_save(
        create_adapter_trainer(first_model, toys.create_rows_in_languages(toys.TRAIN, "en", "cs"), max_steps=6),
        "second",
    )
    sources = ["red čiwa ɛ dog.", *(source for source, _ in toys.UNSEEN[:5])]
    for direction in (Direction("en", "de"), Direction("de", "fr")):
        old_model, new_model = (
            LoadedModel.load(fetch_model(model_directory).select_direction(direction))
            for model_directory in (first_model, second_model)
        )
        assert new_model.tokenizer(sources) == old_model.tokenizer(sources)
        torch.testing.assert_close(new_model.model.state_dict(), old_model.model.state_dict(), atol=0, rtol=0)
    assert Translator(second_model, "en", "de")(sources) == Translator(first_model, "en", "de")(sources)
    for name in ("encoder-cs", "decoder-cs"):
        weights = load_file(second_model / "adapters" / name / "adapter_model.safetensors")
        assert all(weight.abs().sum() > 0 for key, weight in weights.items() if "lora_B" in key)
    assert Translator(second_model, "cs", "fr").tgt_lang == "fr"
    assert (
        inspect(toys.write_data_item("new", toys.UNSEEN, "en", "cs"), model=second_model)["tokenizer"]["target"][
            "damaged_share"
        ]
        == 0
    )


def test_train_base_updates_shared_weights(trilingual):
    base_weights = load_file(
        train_and_save(create_adapter_trainer(trilingual, adapter_options={"train_base": True}))
        / "model.base.safetensors"
    )
    name = "model.encoder.layers.0.fc1.weight"
    assert not torch.equal(base_weights[name], toys.load_weights(trilingual)[name])


def test_adapters_can_be_pushed_loaded_by_name_and_merged_on_export(hub, trilingual, tmp_path):
    model = train_and_save(create_adapter_trainer(shutil.copytree(trilingual, "secret-base"), max_steps=8))
    with pytest.raises(OSError, match=r"model\.safetensors"):
        AutoModelForSeq2SeqLM.from_pretrained(model)
    push(model, "me/many")
    files = hub.repos["me/many"].files
    assert not [name for name, content in files.items() if b"secret-base" in content]
    assert len(files["adapters/decoder-fr/adapter_model.safetensors"]) < len(files["model.base.safetensors"]) / 4
    namespace = {}
    exec(files["README.md"].decode().split("```python")[1].split("```")[0], namespace)
    assert type(get_base_search(namespace["translator"]._search).backend).__name__ == "CTranslate2Backend"

    sources = [german for german, _ in toys.convert_to_languages(toys.UNSEEN, "de", "fr")]
    exported_model = export("me/many", "plain", src_lang="de", tgt_lang="fr")
    inputs = AutoTokenizer.from_pretrained(exported_model)(sources[0], text_target="chien.", return_tensors="pt")
    unmerged = PeftModel.from_pretrained(
        AutoModelForSeq2SeqLM.from_pretrained("me/many", variant="base"),
        "me/many",
        "encoder",
        subfolder="adapters/encoder-de",
    )
    unmerged.load_adapter("me/many", "decoder", subfolder="adapters/decoder-fr")
    unmerged.base_model.set_adapter(["encoder", "decoder"])
    merged_logits = AutoModelForSeq2SeqLM.from_pretrained(exported_model)(**inputs).logits
    torch.testing.assert_close(merged_logits, unmerged.eval()(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(
        merged_logits, AutoModelForSeq2SeqLM.from_pretrained(trilingual)(**inputs).logits, atol=1e-2
    )
    assert Translator(exported_model, guards=False)(sources) == Translator("me/many", "de", "fr", guards=False)(sources)

    for attempt in (lambda: Translator(model, "de", "es"), lambda: export(model, "x", src_lang="de", tgt_lang="es")):
        with pytest.raises(UserError, match="from de, en, fr into de, en, fr"):
            attempt()
    with pytest.raises(UserError, match="first `export`"):
        run("finetune", model=model, train=toys.write_data_item("a", toys.TRAIN, "en", "de"), clean=False)
