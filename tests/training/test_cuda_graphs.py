"""Captured training passes: on CUDA graphs with `--device cuda`, and on a recording of ATen operations otherwise."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TrainerCallback

from hf_lowres import DomainDiscriminatorTrainer, TranslationArguments
from hf_lowres.errors import Interrupted
from hf_lowres.training import working_vocabulary
from hf_lowres.training.data.fixed_shapes import assign_fixed_rows
from hf_lowres.training.objectives import TranslationObjective
from hf_lowres.training.runtime import graphed_module, optimizer
from hf_lowres.training.runtime.cuda_graphs import CudaGraphRecorder

from fixtures import sharded_training, toys, two_domains, two_models
from fixtures.recorded_graphs import EagerRecorder, GraphCounter, TapeRecorder

pytestmark = pytest.mark.device
OPTIONS = {"max_steps": 4, "optim": "sgd", "save_strategy": "no"}
TOLERANCE = {"atol": 1e-5, "rtol": 1e-3}


@pytest.fixture(autouse=True)
def recorder_class(monkeypatch):
    cls = TapeRecorder if toys.USE_CPU else CudaGraphRecorder
    monkeypatch.setattr(working_vocabulary, "SAMPLED_ROW_COUNT", 8)
    monkeypatch.setitem(graphed_module.RECORDERS, toys.DEVICE, cls)
    return cls


@pytest.fixture(scope="module")
def model_with_dropout(tmp_path_factory):
    return toys.save_stock_model("mbart50", tmp_path_factory.mktemp("dropout"), dropout=0.2)


def record_gradients(trainer):
    """Return each optimizer step's gradients, and the graph counts."""
    counter = GraphCounter(trainer)
    trainer.add_callback(recorder := two_models.GradientRecorder())
    trainer.train()
    return recorder.gradients, counter


def record_gradients_with(recorder_class, trainer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(graphed_module.RECORDERS, toys.DEVICE, recorder_class)
        return record_gradients(trainer)


@given(st.lists(st.tuples(st.integers(1, 400), st.integers(1, 400)), min_size=1, max_size=40), st.floats(0.1, 10))
def test_assign_fixed_rows_fits_every_pair_and_keeps_a_padding_position(pair_lengths, source_ratio):
    lengths = np.array(pair_lengths)
    row_indices, shape = assign_fixed_rows(lengths, source_ratio)
    source_tokens, target_tokens = (np.bincount(row_indices, side) for side in lengths.T)
    assert row_indices.max() < shape.row_count
    assert source_tokens.max() <= shape.source_length
    assert target_tokens.max() <= shape.target_length
    assert target_tokens[0] < shape.target_length


def test_assign_fixed_rows_gives_few_shapes_and_little_padding():
    generator = np.random.default_rng(0)
    batches = (generator.lognormal(3, 0.5, (100, 80, 1)) * generator.normal((1, 1.25), 0.1, (100, 80, 2))).astype(int)
    shapes = [assign_fixed_rows(lengths, 0.8)[1] for lengths in batches]
    capacity = sum(shape.row_count * (shape.source_length + shape.target_length) for shape in shapes)
    assert len(set(shapes)) <= 8
    assert batches.sum() / capacity > 0.85


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("marian", {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1}),
        ("mbart50", {"lora": 4}),
        ("nllb", {"r_drop": 1.0}),
        ("t5", {"curriculum": "length", "data": toys.convert_to_new_language(toys.TRAIN)}),
    ],
)
def test_graphs_match_the_gradients_of_the_eager_loop(toy, family, options):
    actual, counter = record_gradients(toys.create_trainer(toy(family), **OPTIONS | options))
    expected, eager_counter = record_gradients(toys.create_trainer(toy(family), cuda_graphs=False, **OPTIONS | options))
    torch.testing.assert_close(actual, expected, **TOLERANCE)
    assert counter.replay_count > counter.graph_count
    assert eager_counter.replay_count == 0


def test_graphs_match_the_eager_discriminator_gradients_and_accuracy(toy):
    def run_training(cuda_graphs):
        options = OPTIONS | {"batch_tokens": 400, "learning_rate": 0.1, "logging_steps": 4, "cuda_graphs": cuda_graphs}
        args = TranslationArguments("out", disable_tqdm=True, **toys.DEVICE_OPTIONS, **options)
        data = two_domains.create_rows(wet=two_domains.WET, dry=two_domains.DRY)
        trainer = DomainDiscriminatorTrainer(toy(), args, data, src="en", tgt="de")
        return *record_gradients(trainer), trainer.state.log_history[0]

    actual, counter, actual_log = run_training(cuda_graphs=True)
    expected, _, expected_log = run_training(cuda_graphs=False)
    torch.testing.assert_close(actual, expected, **TOLERANCE)
    assert counter.replay_count > counter.graph_count
    for name in ("loss", "loss_discriminator", "domain_accuracy"):
        assert actual_log[name] == pytest.approx(expected_log[name], rel=1e-4)


def test_graphs_match_the_dropout_masks_of_eager_passes(model_with_dropout):
    actual, counter = record_gradients(toys.create_trainer(model_with_dropout, **OPTIONS))
    expected, _ = record_gradients_with(EagerRecorder, toys.create_trainer(model_with_dropout, **OPTIONS))
    torch.testing.assert_close(actual, expected, **TOLERANCE)
    assert counter.replay_count > counter.graph_count


def test_graphs_resume_to_the_weights_of_an_uninterrupted_run(model_with_dropout):
    options = OPTIONS | {"max_steps": 5, "optim": "adamw_torch_fused", "adam_epsilon": 1e-3}
    uninterrupted = toys.create_trainer(model_with_dropout, "uninterrupted", **options)
    uninterrupted.train()
    stopped = toys.create_trainer(model_with_dropout, **options)
    stopped.add_callback(sharded_training.ObservingCallback(interrupt_step=1))
    with pytest.raises(Interrupted):
        stopped.train()
    resumed = toys.create_trainer(model_with_dropout, **options)
    resumed.train(resume_from_checkpoint=True)
    tolerance = {"atol": 0, "rtol": 0} if toys.USE_CPU else TOLERANCE
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), **tolerance)


@pytest.mark.parametrize("fault", ["host read", "wrong gradient", "wrong loss"])
def test_graphs_fall_back_to_eager_passes_after_a_fault(model_with_dropout, recorder_class, messages, fault):
    class FaultyRecorder(recorder_class):
        def capture(self, function):
            def run_faulty_pass():
                result = function()
                if trainer.micro_batcher.graphed_module.graph_count == 0:
                    return result
                if fault == "host read":
                    result.loss.item()
                elif fault == "wrong gradient":
                    trainer.micro_batcher.graphed_module.gradients.values.mul_(1.1)
                else:
                    result.loss.fill_(torch.nan)
                return result

            return super().capture(run_faulty_pass)

    def create_trainer():
        options = OPTIONS | {"max_steps": 3, "per_device_train_batch_size": 4, "batch_tokens": None}
        extras = {"other_models": {"reverse": model_with_dropout}}
        return toys.create_trainer(model_with_dropout, cls=two_models.BidirectionalToyTrainer, extras=extras, **options)

    # The fault is in the second model's graph, when the buffer already holds the first model's gradients.
    trainer = create_trainer()
    actual, counter = record_gradients_with(FaultyRecorder, trainer)
    expected, _ = record_gradients_with(EagerRecorder, create_trainer())
    torch.testing.assert_close(actual, expected, **TOLERANCE)
    assert counter.replay_count == 1
    assert counter.graph_count == 0
    assert "CUDA graphs are disabled" in messages.text


def test_graphs_use_micro_batches_when_a_capture_runs_out_of_memory(toy, recorder_class):
    class LimitedRecorder(recorder_class):
        def capture(self, function):
            def run_limited_pass():
                result = function()
                if trainer.micro_batcher.micro_batch_count == 1:
                    raise torch.OutOfMemoryError
                return result

            return super().capture(run_limited_pass)

    options = OPTIONS | {"max_steps": 2, "gradient_accumulation_steps": 2}
    trainer = toys.create_trainer(toy(), **options)
    actual, counter = record_gradients_with(LimitedRecorder, trainer)
    expected, _ = record_gradients(toys.create_trainer(toy(), cuda_graphs=False, **options))
    torch.testing.assert_close(actual, expected, **TOLERANCE)
    assert trainer.micro_batcher.micro_batch_count == 2
    assert counter.replay_count > counter.graph_count


def test_graphs_are_captured_again_after_a_callback_moves_the_parameters(toy):
    class ParameterMover(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                for parameter in model.parameters():
                    parameter.data = parameter.data * 1.1

    extras = {"callbacks": [ParameterMover()]}
    actual, counter = record_gradients(toys.create_trainer(toy(), extras=extras, **OPTIONS))
    expected, _ = record_gradients(toys.create_trainer(toy(), extras=extras, cuda_graphs=False, **OPTIONS))
    torch.testing.assert_close(actual, expected, **TOLERANCE)
    assert counter.graph_count > 0


def test_graphs_are_not_used_for_a_subclass_that_overrides_forward(toy):
    class DoubledObjective(TranslationObjective):
        def forward(self, step):
            return 2 * super().forward(step)

    trainer = toys.create_trainer(toy(), extras={"objectives": {"doubled": DoubledObjective()}}, **OPTIONS)
    assert graphed_module.find_capture_obstacle(trainer.model, trainer.args) == "the objective `doubled`"
    assert record_gradients(trainer)[1].replay_count == 0


def test_compact_adamw_is_independent_of_the_chunk_size(monkeypatch):
    def run_training(chunk_values):
        monkeypatch.setattr(optimizer, "_CHUNK_VALUES", chunk_values)
        monkeypatch.setattr(optimizer, "_CPU_CHUNK_VALUES", chunk_values)
        torch.manual_seed(0)
        parameters = [torch.randn(size, device=toys.DEVICE, requires_grad=True) for size in (5, 70, 3, 40, 9)]
        adam = optimizer.CompactAdamW(parameters, lr=0.1, fused=True)
        for step in range(3):
            # The first parameter gets its state later than the rest of its chunk.
            for parameter in parameters if step else parameters[1:]:
                parameter.grad = torch.randn_like(parameter)
            adam.step()
        return parameters, adam.state_dict()["state"]

    torch.testing.assert_close(run_training(chunk_values=50), run_training(chunk_values=1), atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "precision"), [("mbart50", "bf16"), ("t5", "bf16"), ("marian", "fp16")])
def test_graphs_pass_their_check_in_mixed_precision(family, precision):
    model = toys.save_stock_model(family, Path("model"), dropout=0.1)
    _, counter = record_gradients(toys.create_trainer(model, max_steps=12, use_cpu=False, **{precision: True}))
    assert counter.replay_count >= 8
