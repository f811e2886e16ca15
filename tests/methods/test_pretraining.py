from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import PretrainingTrainer, TranslationArguments, Translator, UserError, run
from hf_lowres.methods.pretraining.denoising import mask_span, mask_tokens
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.network import ForwardPass

from fixtures import monolingual, toys
from fixtures.monolingual import ENGLISH, GERMAN


def create_trainer(model, objective, max_steps, **options):
    args = TranslationArguments(
        "out", max_steps=max_steps, batch_tokens=600, learning_rate=8e-3, disable_tqdm=True, logging_steps=5
    )
    return PretrainingTrainer(
        model, args, src="en", tgt="de", mono_src=ENGLISH, mono_tgt=GERMAN, objective=objective, **options
    )


@given(st.integers(1, 40), st.integers(0, 99))
def test_mask_span_masks_contiguous_half_of_sentence(length, seed):
    token_ids = np.arange(length) + 5
    corrupted, masked_indices = mask_span(token_ids, 1, np.random.default_rng(seed))
    assert len(masked_indices) == (length + 1) // 2
    assert (np.diff(masked_indices) == 1).all()
    assert np.flatnonzero(corrupted != token_ids).tolist() == masked_indices.tolist()
    assert (corrupted[masked_indices] == 1).all()


def test_mask_tokens_selects_15_percent_and_masks_80_percent_of_them():
    token_ids = np.full(100_000, 5)
    corrupted, masked_indices = mask_tokens(token_ids, 1, np.array([9]), np.random.default_rng(0))
    assert len(masked_indices) == 15_000
    assert (np.delete(corrupted, masked_indices) == 5).all()
    assert [(corrupted[masked_indices] == token_id).mean() for token_id in (1, 9, 5)] == pytest.approx(
        [0.8, 0.1, 0.1], abs=0.01
    )


@pytest.mark.parametrize("objective", ["mass", "mlm"])
def test_pretraining_loss_matches_transformers_on_corrupted_input(toy, objective):
    trainer = create_trainer(toy("mbart50"), objective, 1)
    trainer.model.eval()
    objective_module = trainer.model.objectives[objective]
    task = trainer.tasks[0]
    objective_module.smoothing = 0.0
    model = trainer.translation_model

    prefix_ids, token_ids, suffix_ids = task.tokenizer.split_source(task.sources[0])
    corrupted, masked_indices = objective_module.corrupt_tokens(task, token_ids, np.random.default_rng([0, 0]))
    states = model.get_encoder()(torch.tensor(np.concatenate([prefix_ids, corrupted, suffix_ids]))[None])[0]
    if objective == "mass":
        decoder_input_ids = torch.tensor(
            [
                [
                    task.tokenizer.special_ids.decoder_start_id,
                    *task.tokenizer.special_ids.forced_ids,
                    *token_ids[masked_indices][:-1],
                ]
            ]
        )
        with trainer.main_model.architecture.override_positions(
            model.get_decoder(), torch.arange(decoder_input_ids.shape[1])[None] + masked_indices[0]
        ):
            states = model.get_decoder()(decoder_input_ids, encoder_hidden_states=states)[0][0, 1:]
    else:
        states = states[0, masked_indices + len(prefix_ids)]
    expected = torch.nn.functional.cross_entropy(
        model.lm_head(states), torch.tensor(token_ids[masked_indices]), reduction="sum"
    )
    loss = objective_module(ForwardPass(trainer.model.networks, pack_batch(task, np.array([0])), None))
    assert loss.item() == pytest.approx(expected.item() / objective_module.mask_ratio, rel=1e-4)


@pytest.mark.parametrize("objective", ["denoise", "mass", "mlm"])
def test_pretraining_objective_reduces_loss_from_scratch(objective):
    trainer = create_trainer(monolingual.create_model(), objective, 120)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.7 * losses[0]
    assert trainer.main_model.spec.manifest.unfamiliar
    encoder, decoder = (stack.layers[0].fc1.weight for stack in trainer.main_model.architecture.stacks)
    assert torch.equal(encoder, decoder) == (objective == "mlm")


@pytest.mark.parametrize(
    ("family", "recipe"), [("marian", "pretrain"), ("marian", "mixed-pretrain"), ("t5", "mixed-pretrain")]
)
def test_pretraining_preserves_translation_quality_and_adds_no_language_tags(toy, family, recipe):
    monolingual_file = monolingual.write_lines("text.de", [target for _, target in toys.TRAIN[300:]])
    data = {"train": toys.write_tsv("pairs.tsv", toys.TRAIN[:300]), "mono_tgt": monolingual_file, "clean": False}
    result = run(recipe, src="en", tgt="de", model=toy(family, trained=True), training={"max_steps": 12}, **data)
    assert result.metrics["test"][0]["after"]["chrf"] > 80
    assert result.metrics["stages"][0]["updates"] == 12
    assert not LoadedModel.load(result.model).spec.get_language_tags()


@pytest.mark.parametrize("frozen", [True, False])
def test_word_vectors_initialize_embeddings_and_can_be_frozen(frozen):
    vectors = np.random.default_rng(0).normal(size=(len(monolingual.WORDS), 40))
    for name, words in (("en.vec", monolingual.WORDS), ("de.vec", monolingual.WORDS.values())):
        monolingual.write_lines(
            name, [" ".join([word, *map(str, row)]) for word, row in zip(words, vectors, strict=True)]
        )
    options = {"stages.vectors": {"src_vectors": "en.vec", "tgt_vectors": "de.vec", "frozen": frozen}}
    train = toys.write_tsv("pairs.tsv", monolingual.create_pairs()[100:200])
    result = monolingual.run_recipe("word-vectors", monolingual.create_model(), 5, options, train=train)
    initial_model, final_model = map(LoadedModel.load, (result.folder / "stages/vectors/model", result.model))
    embeddings = initial_model.model.lm_head.weight
    ids = initial_model.spec.vocabulary.ids
    assert embeddings[ids["▁dog"]] @ embeddings[ids["▁Hund"]] > 0.8
    assert embeddings[ids["▁dog"]] @ embeddings[ids["▁Katze"]] < 0.6
    assert torch.equal(embeddings, final_model.model.lm_head.weight) == frozen
    assert Translator(result.model)("The dog.")
    Path("de.vec").write_text(Path("en.vec").read_text(encoding="utf-8"), encoding="utf-8")
    with pytest.raises(UserError, match="stages"):
        monolingual.run_recipe("word-vectors", "new", 5, options, train=train, out=result.folder)


def test_pretraining_recipes_reject_invalid_options_before_training(toy):
    recipe_keys = {
        "src": "en",
        "tgt": "de",
        "train": toys.write_tsv("pairs.tsv", toys.TRAIN),
        "model": toy(trained=True),
    }
    with pytest.raises(UserError, match="needs text"):
        run("pretrain", **recipe_keys, dry_run=True)
    with pytest.raises(UserError, match="model=scratch"):
        run("word-vectors", **recipe_keys, dry_run=True)
