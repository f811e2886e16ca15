"""Adam is invariant to the gradient's scale, so these tests compare gradients instead of weights."""

import pytest
import torch

from fixtures import toys, two_models


@pytest.fixture
def models(toy):
    return toy("marian"), toy("mbart50")


@pytest.fixture
def large_batch_gradients(models):
    return two_models.compute_gradients(*models, size=400)


def test_gradient_accumulation_matches_one_large_batch(models, large_batch_gradients):
    accumulated = two_models.compute_gradients(*models, size=200, gradient_accumulation_steps=2)
    torch.testing.assert_close(accumulated, large_batch_gradients, atol=1e-5, rtol=1e-4)
    first_step_gradients = large_batch_gradients[2][0]
    for prefix in ("networks.model.", "networks.reverse.", "objectives.parity.head"):
        assert sum(gradient.norm() for name, gradient in first_step_gradients.items() if name.startswith(prefix)) > 0.01


def test_ddp_matches_one_large_batch(models, large_batch_gradients):
    process = toys.launch_processes(two_models.__file__, *models)
    assert process.returncode == 0, process.stderr
    tolerance = {"atol": 1e-5, "rtol": 1e-4, "check_device": False}
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(f"gradients-{rank}.pt"), large_batch_gradients, **tolerance)
        torch.testing.assert_close(torch.load(f"graphed-gradients-{rank}.pt"), large_batch_gradients[:2], **tolerance)


def test_gradient_checkpointing_preserves_gradients(models, large_batch_gradients):
    recomputed = two_models.compute_gradients(*models, size=400, gradient_checkpointing=True)
    torch.testing.assert_close(recomputed, large_batch_gradients, atol=1e-5, rtol=1e-4)
