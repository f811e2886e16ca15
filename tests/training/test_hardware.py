"""The code paths for GPUs, as far as a CPU can run them."""

import pytest
import torch
from torch._dynamo.backends.registry import _COMPILER_FNS
from torch.utils._python_dispatch import TorchDispatchMode

from hf_lowres import UserError
from hf_lowres.errors import Interrupted
from hf_lowres.training import loop_arguments
from hf_lowres.training.runtime import allocator, optimizer, precision
from hf_lowres.training.runtime.optimizer import CompactAdamW

from fixtures import sharded_training, toys, two_models
from fixtures.recorded_graphs import reads_values


def record_gradients(trainer):
    trainer.add_callback(recorder := two_models.GradientRecorder())
    trainer.train()
    return recorder.gradients


def limit_memory(trainer, max_tokens):
    """Raise an out-of-memory error in the middle of the backward pass of every larger batch except the first."""
    call_count = 0

    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError

    def check_batch_size(layer, inputs, output):
        nonlocal call_count
        call_count += 1
        if call_count > 1 and output.shape[:2].numel() > max_tokens and output.requires_grad:
            output.register_hook(raise_out_of_memory)

    trainer.main_model.architecture.encoder.layers[0].fc1.register_forward_hook(check_batch_size)
    return trainer


def test_micro_batches_give_the_same_gradients_after_out_of_memory(toy):
    options = {"max_steps": 3, "optim": "sgd", "gradient_accumulation_steps": 2}
    trainer = limit_memory(toys.create_trainer(toy(), **options), max_tokens=80)
    gradients = record_gradients(trainer)
    expected = record_gradients(toys.create_trainer(toy(), **options))
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=1e-4)
    assert trainer.micro_batcher.micro_batch_count == 4


def test_train_suggests_lora_when_no_batch_fits(toy):
    with pytest.raises(UserError, match=r"ran out of memory.*lora"):
        limit_memory(toys.create_trainer(toy()), max_tokens=0).train()


@pytest.mark.parametrize(
    ("capability", "supports_fp16", "expected"),
    [((7, 5), True, "fp16"), ((7, 5), False, "no"), ((6, 1), True, "no"), ((8, 0), False, "bf16")],
)
def test_default_precision_follows_the_gpu(monkeypatch, capability, supports_fp16, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability[0] >= 8)
    assert precision.get_default_precision("cuda", 512, supports_fp16) == expected


@pytest.mark.parametrize(
    ("family", "options", "expected"), [("marian", {}, True), ("t5", {}, False), ("marian", {"fp16": False}, False)]
)
def test_default_precision_excludes_fp16_for_t5_or_when_disabled(toy, monkeypatch, family, options, expected):
    fp16_flags = []

    def record_flag(device_type, hidden_size, supports_fp16):
        fp16_flags.append(supports_fp16)
        return "no"

    monkeypatch.setattr(loop_arguments, "get_default_precision", record_flag)
    toys.create_trainer(toy(family), **{"bf16": None, "fp16": None} | options)
    assert fp16_flags == [expected]


@pytest.mark.parametrize("family", ["marian", "mbart50", "t5"])
def test_training_step_reads_no_value_from_the_device(toy, family):
    operators = set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operators.add(func)
            return func(*args, **kwargs or {})

    trainer = toys.create_trainer(toy(family), max_steps=1)
    training_step = trainer.training_step

    def record_training_step(*inputs):
        with OperatorRecorder():
            return training_step(*inputs)

    # This disables LayerDrop, for which Transformers compares a random number on the host.
    trainer.model.train = lambda mode=True: torch.nn.Module.train(trainer.model, False)
    trainer.training_step = record_training_step
    trainer.train()
    assert torch.ops.aten.mm.default in operators
    assert not any(map(reads_values, operators))


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_compilation_sees_few_shapes_and_gives_the_same_gradients(toy, monkeypatch, family):
    graphs = []
    monkeypatch.setitem(_COMPILER_FNS, "counting", lambda graph, _: graphs.append(graph) or graph.forward)
    monkeypatch.setitem(torch._dynamo.backends.registry._BACKENDS, "counting", None)
    options = {"max_steps": 12, "optim": "sgd", "soft_words": 0.1}
    gradients = record_gradients(toys.create_trainer(toy(family), torch_compile_backend="counting", **options))
    expected = record_gradients(toys.create_trainer(toy(family), **options))
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=1e-3)
    assert 2 <= len(graphs) <= 10


def test_compact_adam_matches_a_hand_computed_step_and_stores_bfloat16():
    weight = torch.nn.Parameter(torch.tensor([1.0]))
    adam = CompactAdamW([weight], lr=0.1, betas=(0.5, 0.75), weight_decay=0, eps=0, fused=True)
    for gradient in (2.0, -4.0):
        weight.grad = torch.tensor([gradient])
        adam.step()
    # m = 1, then -1.5; v = 1, then 4.75; their bias corrections are 3/4 and 7/16.
    assert weight.item() == pytest.approx(0.9 + 0.1 * 2 / (4.75 * 16 / 7) ** 0.5)
    adam.load_state_dict(adam.state_dict())
    assert adam.state[weight]["exp_avg"].dtype == torch.bfloat16
    assert adam.state[weight]["exp_avg_sq"].dtype == torch.bfloat16


def test_compact_adam_is_selected_for_large_models_and_learns(toy, monkeypatch):
    assert not CompactAdamW.is_suitable(10**9, (0.9, 0.999))
    assert not CompactAdamW.is_suitable(10**8, (0.9, 0.98))
    for module in (optimizer, allocator):
        monkeypatch.setattr(module, "LARGE_MODEL_PARAMETER_COUNT", 1000)
    trainer = toys.create_trainer(toy(), dev=toys.UNSEEN, max_steps=300, eval_strategy="no")
    trainer.train()
    assert isinstance(trainer.optimizer.optimizer, CompactAdamW)
    assert trainer.selection.score > 85


def test_fsdp_shards_the_weights_and_resumes_to_the_single_process_result(toy):
    models = (toy("marian"), toy("t5"))
    process = toys.launch_processes(sharded_training.__file__, *models, config="fsdp")
    assert process.returncode == 0, process.stderr
    for index, model in enumerate(models):
        trainer = toys.create_trainer(model, "single", **sharded_training.OPTIONS)
        trainer.train()
        trainer.save_model("expected")
        assert not toys.has_same_weights("expected", model)
        expected = toys.load_weights("expected")
        torch.testing.assert_close(toys.load_weights(f"sharded-{index}"), expected, atol=1e-4, rtol=1e-3)


def test_fp16_checkpoint_resumes_without_fp16(toy):
    interrupted = toys.create_trainer(toy(), max_steps=4)
    interrupted.add_callback(sharded_training.ObservingCallback(1))
    with pytest.raises(Interrupted):
        interrupted.train()
    torch.save({"scale": 1024.0}, "out/checkpoint-2/scaler.pt")
    assert toys.create_trainer(toy(), max_steps=4).train(resume_from_checkpoint=True).global_step == 4


def test_fsdp_in_one_process_raises(toy):
    with pytest.raises(UserError, match="no effect in one process"):
        toys.create_trainer(toy(), fsdp=True)
