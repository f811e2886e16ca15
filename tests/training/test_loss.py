import math

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, dropout, scaled_dot_product_attention

from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training import working_vocabulary
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.network import ForwardPass
from hf_lowres.training.runtime import fused_cross_entropy, precision
from hf_lowres.training.runtime.dropout import FastDropoutMode
from hf_lowres.training.working_vocabulary import WorkingVocabulary

from fixtures import toys


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_forward_pass_matches_transformers_loss_and_gradients(toy, family):
    trainer = toys.create_trainer(toy(family, trained=True), data=toys.UNSEEN, working_vocabulary=False)
    (task,) = trainer.tasks
    network = trainer.model.networks["model"]
    model = trainer.translation_model
    special_ids = task.tokenizer.special_ids
    expected = []
    allowed_ids = network.vocabulary.used
    for index in range(len(task)):
        source = torch.tensor(task.sources[index]).long()
        target = torch.tensor(task.targets[index]).long()
        inputs = torch.cat([torch.tensor([special_ids.decoder_start_id]), target[:-1]])
        logits = model(input_ids=source[None], decoder_input_ids=inputs[None]).logits[0, :, allowed_ids]
        expected.append(
            cross_entropy(logits, target, reduction="none", label_smoothing=0.1)[len(special_ids.forced_ids) :]
        )
    torch.cat(expected).sum().backward()
    expected_gradients = {
        name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None
    }
    head_gradient = model.lm_head.weight.grad[allowed_ids]
    model.zero_grad()

    batch = pack_batch(task, np.arange(len(task)))
    with trainer.model.use_working_vocabulary():
        losses = ForwardPass({"model": network}, batch, seed=0).token_losses(smoothing=0.1)
        losses.sum().backward()
    assert 1 < len(batch.source.ids) < len(task)
    torch.testing.assert_close(losses, torch.cat(expected), atol=1e-4, rtol=1e-4)
    actual_gradients = {
        name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None
    }
    assert len(actual_gradients) == len(expected_gradients) - len(network.vocabulary.rows)
    torch.testing.assert_close(
        actual_gradients, {name: expected_gradients[name] for name in actual_gradients}, atol=2e-3, rtol=1e-3
    )
    torch.testing.assert_close(network.vocabulary.rows[0].grad, head_gradient, atol=2e-3, rtol=1e-3)


def test_working_vocabulary_matches_hand_computed_losses(toy, monkeypatch):
    monkeypatch.setattr(working_vocabulary, "SAMPLED_ROW_COUNT", 4)
    architecture = LoadedModel.load(toy("mbart50")).architecture
    head = architecture.model.lm_head.weight.data.zero_()
    head[5, 0] = math.log(6)
    head[6, 0] = math.log(2)
    vocabulary = WorkingVocabulary(architecture, np.array([5, 6]))
    state = torch.eye(32)[:1]
    # exp(logit) is 6 and 2 for the used rows, and 1 for each sampled row, which is scaled to all unused rows.
    partition = 6 + 2 + (len(head) - 2)
    first_loss = -math.log(6 / partition)
    second_loss = -math.log(2 / partition)
    assert vocabulary.compute_losses(state, torch.tensor([5]), seed=0).item() == pytest.approx(first_loss)
    smoothed = 0.8 * first_loss + 0.2 * (first_loss + second_loss) / 2
    assert first_loss + 0.2 * vocabulary.compute_margins(state, torch.tensor([5])).item() == pytest.approx(smoothed)


def test_sampled_softmax_lowers_the_probability_of_unused_rows(toy, monkeypatch):
    def compute_unused_probability(sample_unused_ids):
        monkeypatch.setattr(WorkingVocabulary, "_sample_unused_ids", sample_unused_ids)
        trainer = toys.create_trainer(toy("mt5"), max_steps=100, label_smoothing_factor=0)
        trainer.train()
        network = trainer.model.networks["model"]
        states = ForwardPass({"model": network}, pack_batch(trainer.tasks[0], np.arange(50)), 0).decoder_states
        logits = trainer.translation_model.lm_head(states * network.loaded_model.architecture.output_scale)
        return logits.softmax(-1)[:, network.vocabulary.unused].sum(-1).mean().item()

    monkeypatch.setattr(working_vocabulary, "SAMPLED_ROW_COUNT", 8)
    with_sampling = compute_unused_probability(WorkingVocabulary._sample_unused_ids)
    without_sampling = compute_unused_probability(lambda self, seed: (self.unused[:0], 0.0))
    assert with_sampling < without_sampling / 2


def test_translation_objective_counts_a_pair_of_weight_two_twice(toy):
    trainer = toys.create_trainer(toy())
    (task,) = trainer.tasks
    network = trainer.model.networks["model"]
    objective = trainer.model.objectives["translation"]
    expected = objective(ForwardPass({"model": network}, pack_batch(task, np.array([0, 1, 1])), 0))
    task.weights[1] = 2
    torch.testing.assert_close(
        objective(ForwardPass({"model": network}, pack_batch(task, np.array([0, 1])), 0)), expected
    )


def test_fast_dropout_mode_has_the_statistics_of_dropout():
    ones = torch.ones(400, 500, requires_grad=True)
    with FastDropoutMode(seed=0):
        dropped = torch.nn.Dropout(0.1)(ones)
        second_sample = dropout(ones, 0.1)
        assert dropout(ones, 0.1, training=False).equal(ones)
    dropped.sum().backward()
    assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert dropped.mean().item() == pytest.approx(1, abs=0.003)
    assert ones.grad.equal(dropped)
    assert not dropped.equal(second_sample)
    with FastDropoutMode(seed=0):
        assert dropout(ones, 0.1).equal(dropped)


def test_fast_dropout_mode_keeps_attention_unbiased():
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, 3, 4).expand(4000, -1, -1, -1) for _ in range(3))
    options = {"attn_mask": torch.randn(1, 1, 3, 3), "scale": 0.7}
    with FastDropoutMode(seed=0):
        noisy = scaled_dot_product_attention(query, key, value, dropout_p=0.2, **options)
    assert noisy.std(dim=0).min() > 0
    torch.testing.assert_close(
        noisy.mean(dim=0), scaled_dot_product_attention(query, key, value, **options)[0], atol=0.06, rtol=0
    )


@pytest.mark.parametrize("bf16", [False, True])
def test_compute_linear_cross_entropy_matches_torch(monkeypatch, bf16):
    monkeypatch.setattr(fused_cross_entropy, "_CHUNK_VALUES", 40)
    torch.manual_seed(0)
    inputs = torch.randn(9, 8, requires_grad=True), torch.randn(20, 8, requires_grad=True)
    bias = torch.randn(20)
    labels = torch.randint(20, (9,))
    weights = torch.rand(9)
    expected = cross_entropy(inputs[0] @ inputs[1].T + bias, labels, reduction="none")
    with torch.autocast("cpu", enabled=bf16):
        actual = fused_cross_entropy.compute_linear_cross_entropy(*inputs, bias, labels)
    results = [(losses, *torch.autograd.grad(losses @ weights, inputs)) for losses in (actual, expected)]
    torch.testing.assert_close(*results, atol=0.08 if bf16 else 1e-5, rtol=0)


@pytest.mark.parametrize(
    ("is_native", "requested_bf16", "expects_bf16"), [(True, None, True), (True, False, False), (False, None, False)]
)
def test_trainer_defaults_to_bf16_where_it_is_native(toy, monkeypatch, is_native, requested_bf16, expects_bf16):
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: is_native)
    assert not toys.create_trainer(toy()).args.bf16
    monkeypatch.setattr(precision, "_MIN_BF16_HIDDEN_SIZE", 32)
    trainer = toys.create_trainer(toy(), bf16=requested_bf16, max_steps=1)
    dtypes = set()
    trainer.main_model.architecture.encoder.layers[0].fc1.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
    trainer.train()
    assert dtypes == {torch.bfloat16 if expects_bf16 else torch.float32}
    assert trainer.translation_model.dtype == torch.float32


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_dropout_argument_affects_training_but_not_the_saved_config(toy, tmp_path, family):
    for rate in (None, 0.3):
        trainer = toys.create_trainer(toy(family), dropout=rate, max_steps=2)
        trainer.train()
        trainer.save_model(f"rate-{rate}")
    assert not toys.has_same_weights("rate-None", "rate-0.3")
    assert len({(tmp_path / f"rate-{rate}/config.json").read_bytes() for rate in (None, 0.3)}) == 1
