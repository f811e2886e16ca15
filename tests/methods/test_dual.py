import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from hf_lowres import Translator, UserError
from hf_lowres.decoding.backends.base import Hypothesis, SamplingConfig
from hf_lowres.decoding.checks.degeneration import has_repetition
from hf_lowres.methods.dual_learning import reward
from hf_lowres.methods.dual_learning.language_models import CausalLanguageModel
from hf_lowres.methods.dual_learning.reward import compute_advantages
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.network import ForwardPass, Network
from hf_lowres.training.sampling import sample_translations

from fixtures import dual_gradients, toys
from fixtures.dual_gradients import SOURCES, create_trainer


def compute_log_probability(model_directory, source, target):
    """Return log P(`target` | `source`) as plain Transformers computes it, and the target token count."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    model = AutoModelForSeq2SeqLM.from_pretrained(model_directory).eval()
    inputs = tokenizer(source, text_target=target, return_tensors="pt")
    logits = model(**inputs).logits[0, :, :-1]
    return logits.log_softmax(-1).gather(1, inputs["labels"].T).sum().item(), inputs["labels"].numel()


def test_compute_advantages_matches_hand_computed_values():
    rewards = np.array([[-1.0, -2, -3], [0, -4, -4], [-1, -2, -3]])
    valid_mask = np.array([[1, 1, 1], [0, 1, 1], [0, 0, 0]])
    expected = [[1.5**0.5, 0, -(1.5**0.5)], [-(2**0.5), 0.5**0.5, 0.5**0.5], [0, 0, 0]]
    np.testing.assert_allclose(compute_advantages(rewards, valid_mask.astype(bool)), expected, atol=1e-4)


@given(arrays(float, (3, 4), elements=st.floats(-20, 0)), arrays(bool, (3, 4)))
def test_compute_advantages_ranks_invalid_samples_below_valid_ones(rewards, valid_mask):
    advantages = compute_advantages(rewards, valid_mask)
    assert np.allclose(advantages.sum(axis=1), 0, atol=1e-5)
    for row, row_mask in zip(advantages, valid_mask, strict=True):
        assert row[~row_mask].max(initial=-np.inf) < row[row_mask].min(initial=np.inf)


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_sample_translations_with_top_k_one_matches_greedy_decoding(toy, family):
    trainer = toys.create_trainer(toy(family, trained=True), data=toys.UNSEEN)
    sources = [pair[0] for pair in toys.UNSEEN]
    step = ForwardPass(trainer.model.eval().networks, pack_batch(trainer.tasks[0], np.arange(len(sources))), 0)
    samples = trainer.translation_tokenizer.decode(
        [
            hypothesis.ids
            for hypothesis in sample_translations(step, trainer.translation_tokenizer, 2, SamplingConfig(1))
        ]
    )
    greedy = Translator(toy(family, trained=True), beam=1, backend="transformers", guards=False)(sources)
    assert samples[::2] == samples[1::2] == greedy


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sample_translations_under_autocast_respects_allowed_ids_and_is_batch_independent(toy, device):
    trainer = toys.create_trainer(toy("mbart50", trained=True), data=toys.UNSEEN)
    networks = trainer.model.to(device).eval().networks
    task = trainer.tasks[0]
    allowed_ids = np.unique(np.concatenate([task.targets[index] for index in range(3)]))

    def sample_ids(indices):
        step = ForwardPass(networks, pack_batch(task, indices).to(device), 0)
        sources = [task.sources[index].tolist() for index in step.batch.indices]
        with torch.autocast(device, torch.bfloat16):
            samples = sample_translations(
                step, trainer.translation_tokenizer, 2, SamplingConfig(3, 0.3), allowed_ids, sources
            )
        return {(step.batch.indices[row // 2], row % 2): result.ids for row, result in enumerate(samples)}

    small_batch = sample_ids(np.arange(3))
    large_batch = sample_ids(np.arange(12))
    assert small_batch == {key: large_batch[key] for key in small_batch}
    assert set().union(*large_batch.values()) <= set(allowed_ids)


def test_sample_translations_without_gradients_leaves_no_detached_weights_in_autocast_cache(toy):
    trainer = toys.create_trainer(toy(trained=True), data=toys.UNSEEN)
    networks = trainer.model.networks
    batch = pack_batch(trainer.tasks[0], np.arange(3)).to(trainer.args.device)
    with torch.autocast(trainer.args.device.type, torch.bfloat16):
        with torch.no_grad():
            sample_translations(ForwardPass(networks, batch, 0), trainer.translation_tokenizer, 1, SamplingConfig(1))
        ForwardPass(networks, batch, 0).token_losses().sum().backward()
    assert trainer.main_model.architecture.encoder.layers[0].fc1.weight.grad is not None


def test_sample_translations_truncates_only_repetitive_samples(toy):
    for is_trained in (False, True):
        trainer = toys.create_trainer(toy("t5", trained=is_trained), data=toys.UNSEEN)
        step = ForwardPass(trainer.model.eval().networks, pack_batch(trainer.tasks[0], np.arange(10)), 0)
        sources = [trainer.tasks[0].sources[index].tolist() for index in step.batch.indices]
        full_samples, checked_samples = (
            sample_translations(step, trainer.translation_tokenizer, 1, SamplingConfig(1), None, source_ids)
            for source_ids in ((), sources)
        )
        assert (full_samples == checked_samples) == is_trained
        for full_sample, checked_sample, source in zip(full_samples, checked_samples, sources, strict=True):
            assert full_sample == checked_sample or (
                has_repetition(checked_sample.ids, source)
                and not checked_sample.finished
                and len(checked_sample.ids) < len(full_sample.ids)
            )


@pytest.mark.parametrize("second_sample", ["grün Katze hier.", "red dog here."])
def test_round_trip_loss_matches_hand_computed_value(model_pair, monkeypatch, second_sample):
    forward_model, backward_model = model_pair()
    source = "red dog here."
    first_sample = "rot Hund hier."
    dual_options = {"mono_src": [source], "mono_tgt": None, "alpha": 0.25, "policy_weight": 0.5}
    trainer = create_trainer(forward_model, backward_model, dual_options, label_smoothing_factor=0)
    samples = [
        Hypothesis(ids[:-1], True)
        for ids in trainer.translation_tokenizer.encode_targets([first_sample, second_sample])
    ]
    monkeypatch.setattr(reward, "sample_translations", lambda *_: samples)
    objective = trainer.model.eval().objectives["dual"]
    loss = objective(ForwardPass(trainer.model.networks, pack_batch(trainer.tasks[-1], np.array([0])), 0))

    (first_reconstruction, token_count), (second_reconstruction, _) = (
        compute_log_probability(backward_model, text, source) for text in (first_sample, second_sample)
    )
    policy_log_probabilities = [
        compute_log_probability(forward_model, source, text)[0] for text in (first_sample, second_sample)
    ]
    is_copy = second_sample == source
    # The better sample has advantage 1 and the worse -1. A copy contributes no reconstruction loss.
    reconstruction = first_reconstruction if is_copy else first_reconstruction + second_reconstruction
    expected = -(0.75 * reconstruction + 0.5 * (policy_log_probabilities[0] - policy_log_probabilities[1])) / 2
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    fluency = np.divide(*trainer.language_models[1]([first_sample, second_sample])).mean()
    metrics = trainer.model.collect_metrics()
    assert metrics["reward_en-de"] == pytest.approx(
        0.25 * fluency + 0.75 * (first_reconstruction + second_reconstruction) / 2 / token_count, 1e-4
    )
    assert metrics["copy_rate_en-de"] == is_copy / 2


def test_duality_loss_matches_hand_computed_value(model_pair):
    forward_model, backward_model = model_pair()
    data = [("red dog here.", "grün Hund."), ("small cat.", "klein Katze heute hier.")]
    trainer = create_trainer(
        forward_model,
        backward_model,
        {"duality_weight": 0.01, "round_trips": False},
        data=data,
        label_smoothing_factor=0,
    )
    trainer.model.objectives["duality"].marginals = marginals = np.array([1.0, -2.0])
    batches = trainer._create_batch_sampler().create_batches(0, 0, 1)
    loss, _ = trainer.model.eval()(batches, torch.tensor(trainer.model.count_units(batches)), seed=None)
    scores = np.array(
        [
            [
                compute_log_probability(forward_model, source, target),
                compute_log_probability(backward_model, target, source),
            ]
            for source, target in data
        ]
    )
    forward = scores[:, 0, 0]
    backward = scores[:, 1, 0]
    token_count = scores[:, :, 1].sum()
    expected = (-forward - backward + 0.01 * (marginals + forward - backward) ** 2).sum() / token_count
    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_duality_loss_reduces_duality_gap(model_pair):
    def train_and_measure_gap(weight):
        # A language model trained almost entirely on one sentence gives a large initial duality gap.
        dual_options = {
            "duality_weight": weight,
            "round_trips": False,
            "mono_src": ["red dog here."] * 3000 + SOURCES[:50],
        }
        trainer = create_trainer(
            *model_pair(), dual_options | {"mono_tgt": None}, data=toys.TRAIN[:40], max_steps=40, learning_rate=2e-3
        )
        trainer.model.objectives["duality"].marginals = trainer._compute_marginal_log_ratios(
            trainer._pairs, is_training_data=False
        )
        trainer.train()
        return trainer.duality_gap(toys.create_rows(toys.TRAIN[:40]))

    assert train_and_measure_gap(0.3) < 0.8 * train_and_measure_gap(1e-9)


def test_policy_gradient_improves_weak_model(model_pair):
    """With only `mono_src` and `real_weight=0`, the reward is the forward model's only training signal."""
    dual_options = {"mono_tgt": None, "real_weight": 0, "samples": 4, "temperature": 1, "policy_weight": 1}
    trainer = create_trainer(
        model_pair(confused=True)[0], model_pair()[1], dual_options, max_steps=60, learning_rate=1e-3
    )
    assert [task.name for task in trainer.tasks] == [reward.ROUND_TRIP]
    initial_chrf = trainer.evaluate(toys.create_rows(toys.UNSEEN))["eval_chrf"]
    trainer.train()
    assert trainer.evaluate(toys.create_rows(toys.UNSEEN))["eval_chrf"] > initial_chrf + 5
    first_log, *_, last_log = (entry for entry in trainer.state.log_history if "loss" in entry)
    assert last_log["reward_en-de"] > first_log["reward_en-de"]
    assert last_log["copy_rate_en-de"] == 0


def test_dual_learning_runs_no_redundant_forward_passes(model_pair, monkeypatch):
    trainer = create_trainer(*model_pair(), {"mono_tgt": None, "duality_weight": 0.01}, max_steps=1)
    call_counts = Counter()

    def count_calls(method):
        def wrapper(network, *args):
            call_counts[method.__name__, network.loaded_model is trainer.main_model] += 1
            return method(network, *args)

        return wrapper

    for method in (Network.encode, Network.decode):
        monkeypatch.setattr(Network, method.__name__, count_calls(method))
    trainer.train()
    # For each model: the real pairs, and its half of the round trip.
    assert call_counts == {(method, is_main): 2 for method in ("encode", "decode") for is_main in (True, False)}


def test_dual_gradients_match_with_accumulation_and_two_processes(model_pair, toy):
    models = *model_pair(), toy("mbart50", trained=True)
    expected = dual_gradients.compute_gradients(*models, size=400)
    accumulated = dual_gradients.compute_gradients(*models, size=200, gradient_accumulation_steps=2)
    torch.testing.assert_close(accumulated, expected, atol=1e-4, rtol=1e-3)
    process = toys.launch_processes(dual_gradients.__file__, *models)
    assert process.returncode == 0, process.stderr
    torch.testing.assert_close(torch.load("gradients-1.pt"), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("options", [{"bf16": True}, {"gradient_checkpointing": True}], ids=str)
def test_reward_updates_all_stacks_with_bf16_and_gradient_checkpointing(model_pair, options):
    trainer = create_trainer(
        *model_pair(confused=True), {"mono_tgt": None, "real_weight": 0, "temperature": 1.5}, max_steps=2, **options
    )
    initial_weights = {
        name: tensor.clone() for name, tensor in trainer.model.get_trained_state().items() if "fc" in name
    }
    trainer.train()
    assert not any(
        torch.equal(tensor, trainer.model.get_trained_state()[name]) for name, tensor in initial_weights.items()
    )


def test_causal_language_model_matches_transformers_scores(model_pair, toy):
    tokenizer = AutoTokenizer.from_pretrained(toy("t5"))
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2, n_positions=16)
    ).eval()
    model.save_pretrained("lm")
    tokenizer.save_pretrained("lm")
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer("rot Hund.")["input_ids"]]])
    scores = CausalLanguageModel("lm")(["rot Hund.", "grün Katze " * 30])
    assert scores.log_probabilities[0] == pytest.approx(
        -model(ids, labels=ids).loss.item() * scores.token_counts[0], rel=1e-4
    )
    assert scores.log_probabilities[1] / scores.token_counts[1] == pytest.approx(-math.log(len(tokenizer)), rel=0.1)

    trainer = create_trainer(*model_pair(), {"tgt_language_model": "lm"}, max_steps=1, logging_steps=1)
    trainer.train()
    assert trainer.state.log_history[0]["reward_language_model_en-de"] < -4
    assert trainer.state.log_history[0]["reward_de-en"] > -4
    with pytest.raises(UserError, match="not a causal language model"):
        CausalLanguageModel(toy("t5"))


@pytest.mark.parametrize(
    ("dual_options", "message"),
    [
        ({"reverse_model": None}, "translates one way. Give a reverse_model"),
        ({"mono_src": None, "mono_tgt": None}, "needs mono_src or mono_tgt"),
        ({"mono_src": ["", " "]}, "mono_src is empty"),
        ({"mono_src": SOURCES[0]}, "must be a list of sentences"),
        ({"samples": 1, "policy_weight": 0.1}, "compares samples"),
        ({"alpha": 2}, "alpha: Input should be less than 1"),
        ({"round_trips": False, "duality_weight": 1, "samples": 5}, "samples would have no effect"),
    ],
)
def test_dual_learning_trainer_rejects_invalid_options(model_pair, dual_options, message):
    with pytest.raises(UserError, match=message):
        create_trainer(*model_pair(), dual_options)
