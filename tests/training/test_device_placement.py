"""Each trainer's forward and backward pass on a simulated device, where a tensor left on the host raises."""

import pytest
import torch

import hf_lowres
from hf_lowres.training import working_vocabulary
from hf_lowres.training.runtime.static_batch import map_tensors, pad_to_static_size

from fixtures import many_languages, toys, two_domains
from fixtures.simulated_device import TransferLog, simulate_device

MONOLINGUAL_DATA = {
    "mono_src": [pair[0] for pair in toys.TRAIN[:20]],
    "mono_tgt": [pair[1] for pair in toys.TRAIN[20:40]],
}


def run_pass(trainer, device):
    """Return the loss of the first batches. Like the Trainer, this moves only the training module."""
    module = trainer.model.to(device).train()
    if "online" in module.objectives:
        # The trainer does this after it has moved the module.
        module.objectives["online"].store_initial_parameters(module.networks["model"].get_trained_parameters())
    batches = trainer._create_batch_sampler().create_batches(0, 0, 1)
    denominators = torch.tensor(module.count_units(batches), dtype=torch.float32).to(device)
    with module.use_working_vocabulary():
        loss, _ = module([batch.to(device) for batch in batches], denominators, 0)
        loss.backward()
    module.collect_metrics()
    return loss


def assert_pass_stays_on_device(trainer):
    with simulate_device() as device:
        loss = run_pass(trainer, device)
        assert loss.device == device
        assert loss.isfinite()


def test_simulated_device_rejects_a_host_tensor():
    with simulate_device() as device, pytest.raises(RuntimeError, match="on the host and on the device"):
        torch.ones(2, device=device) + torch.ones(2)


def test_transfer_log_lists_copies_and_reads():
    with simulate_device() as device, TransferLog() as log:
        (torch.ones(2).to(device) * 2).sum().item()
    assert log.transfers == ["aten._to_copy.default", "aten._local_scalar_dense.default"]


@pytest.mark.parametrize(
    ("family", "options"),
    [("marian", {"r_drop": 1.0}), ("mbart50", {"discriminator": 1.0}), ("m2m100", {"lora": 2}), ("t5", {})],
)
def test_captured_pass_moves_nothing_between_host_and_device(toy, monkeypatch, family, options):
    monkeypatch.setattr(working_vocabulary, "SAMPLED_ROW_COUNT", 8)
    data = two_domains.create_rows(known=toys.TRAIN[:9], new=toys.convert_to_new_language(toys.TRAIN[9:18]))
    args = many_languages.create_arguments(use_cpu=True, **options)
    trainer = hf_lowres.TranslationTrainer(toy(family), args, data, src="en", tgt="de")
    (batch,) = trainer._create_batch_sampler().create_batches(0, 0, 1, fixed_shapes=True)
    with simulate_device() as device, trainer.model.to(device).train().use_working_vocabulary():
        batch = map_tensors(pad_to_static_size(batch), lambda tensor: tensor.to(device))
        denominators = torch.ones(len(trainer.model.objectives), device=device)
        trainer.model.networks["model"].vocabulary.load_sample(0)
        with TransferLog() as log:
            trainer.model([batch], denominators, 0)[0].backward()
    assert log.transfers == []


def test_regularized_pass_stays_on_the_device(toy):
    assert_pass_stays_on_device(
        toys.create_trainer(toy(), data=toys.TRAIN[:20], use_cpu=True, soft_words=0.2, l2_to_start=0.1)
    )


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("DomainDiscriminatorTrainer", two_domains.create_rows(wet=two_domains.WET[:9], dry=two_domains.DRY[:9]), {}),
        ("Doc2DocTrainer", [row | {"document": 0} for row in toys.create_rows(toys.TRAIN[:4])], {}),
        ("DualLearningTrainer", toys.create_rows(toys.TRAIN[:20]), MONOLINGUAL_DATA),
        ("UnsupervisedTrainer", None, MONOLINGUAL_DATA),
        ("MultitaskTrainer", toys.create_rows(toys.TRAIN[:20]), {"mono_tgt": MONOLINGUAL_DATA["mono_tgt"]}),
        ("PretrainingTrainer", None, MONOLINGUAL_DATA | {"objective": "mass"}),
    ],
)
def test_method_pass_stays_on_the_device(trilingual, name, data, options):
    args = many_languages.create_arguments(batch_tokens=80, use_cpu=True)
    assert_pass_stays_on_device(getattr(hf_lowres, name)(trilingual, args, data, src="en", tgt="de", **options))


def test_language_adapter_pass_stays_on_the_device(trilingual):
    data = [rows[:20] for rows in many_languages.DATA]
    assert_pass_stays_on_device(
        many_languages.create_adapter_trainer(
            trilingual, data, adapter_options={"anchor": 2}, batch_tokens=80, use_cpu=True
        )
    )


def test_distillation_pass_stays_on_the_device(trilingual):
    assert_pass_stays_on_device(
        many_languages.create_student_trainer(trilingual, "token", batch_tokens=80, use_cpu=True)
    )
