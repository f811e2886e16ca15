import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import UserError
from hf_lowres.lexicon.substitution_model import SubstitutionModel
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.extensions.augmentation import apply_switchout, find_best_segmentations
from hf_lowres.training.network import ForwardPass

from fixtures import toys

PAIR_INDICES = np.arange(30)


def test_apply_switchout_replaces_the_expected_number_of_tokens():
    ids = np.zeros(2, int)
    generator = np.random.default_rng(0)
    replaced_counts = [apply_switchout(ids, np.array([7]), 1.0, generator).sum() / 7 for _ in range(4000)]
    assert np.mean(replaced_counts) == pytest.approx(
        (1 / math.e + 2 / math.e**2) / (1 + 1 / math.e + 1 / math.e**2), abs=0.03
    )


def test_find_best_segmentations_matches_a_hand_computed_case():
    scores = {"a": -1.0, "b": -2.0, "ab": -2.5, "ba": -1.0}
    assert find_best_segmentations("aba", scores) == [(-2.0, ("a", "ba")), (-3.5, ("ab", "a")), (-4.0, ("a", "b", "a"))]
    assert find_best_segmentations("abc", scores) == []


def test_find_substitutes_matches_a_hand_computed_case():
    model = SubstitutionModel(map(np.array, [[1, 2, 3], [1, 2, 3], [1, 4, 3], [5, 4, 5], [1, 5]]), edge=0)
    # Token 2 scores 2 x 2 / 2, and token 4 scores 1 x 1 / 2.
    ids, probabilities = model.find_substitutes(np.array([1, 9, 3]), 1)
    assert ids.tolist() == [2, 4]
    assert probabilities == pytest.approx([0.8, 0.2])
    assert not len(model.find_substitutes(np.array([9, 9]), 0)[0])


@pytest.mark.parametrize("family", ["marian-tags", "mbart25", "nllb", "t5"])
def test_augmentation_preserves_text_in_subword_sampling_and_tags_in_switchout(toy, family):
    sampling_task = toys.create_trainer(toy(family), piece_sampling=0.05).tasks[0]
    switchout_task = toys.create_trainer(toy(family), switchout=9).tasks[0]
    tokenizer = sampling_task.tokenizer
    forced_ids = tokenizer.special_ids.forced_ids

    @given(st.integers(0, 599), st.integers(0, 99))
    def check_pair(index, seed):
        source = sampling_task.sources[index]
        target = sampling_task.targets[index]
        resegmented_source, unchanged_target = sampling_task.augmentation(source, target, np.random.default_rng(seed))
        assert tokenizer.decode([resegmented_source.tolist()]) == tokenizer.decode([source.tolist()])
        assert np.array_equal(unchanged_target, target)
        assert np.isin(resegmented_source, sampling_task.get_used_ids()).all()
        switched_source, switched_target = switchout_task.augmentation(source, target, np.random.default_rng(seed))
        prefix, _, suffix = tokenizer.split_source(switched_source)
        expected_prefix, _, expected_suffix = tokenizer.split_source(source)
        assert np.array_equal(prefix, expected_prefix)
        assert np.array_equal(suffix, expected_suffix)
        assert switched_target[-1] == target[-1]
        assert switched_target[: len(forced_ids)].tolist() == forced_ids

    check_pair()
    for task, side in ((sampling_task, "source"), (switchout_task, "target")):
        original, augmented, repeated = (
            getattr(pack_batch(task, PAIR_INDICES, seed), side).ids.tolist() for seed in ((), (1,), (1,))
        )
        assert augmented != original
        assert augmented == repeated


def test_encode_replaces_soft_words_with_embedding_mixtures(toy):
    trainer = toys.create_trainer(toy("marian"), soft_words=0.5)
    network = trainer.model.networks["model"].eval()
    batches = (pack_batch(trainer.tasks[0], indices, (3,)) for indices in PAIR_INDICES[:, None])
    batch = next(batch for batch in batches if batch.source.embedding_mixtures[2][:, 1].any())
    flat_indices, ids, weights = batch.source.embedding_mixtures
    matrix = trainer.translation_model.get_input_embeddings().weight
    embeddings = matrix[batch.source.ids].index_copy(1, flat_indices, (matrix[ids] * weights[..., None]).sum(1)[None])
    expected = trainer.main_model.architecture.encoder(inputs_embeds=embeddings * 32**0.5)[0]
    assert torch.allclose(network.encode(batch.source), expected, atol=1e-5)


def test_r_drop_objective_adds_the_divergence_to_the_mean_loss(tmp_path):
    trainer = toys.create_trainer(
        toys.save_stock_model("mbart50", tmp_path / "m", 0.3), r_drop=4.0, working_vocabulary=False
    )
    batch = pack_batch(trainer.tasks[0], PAIR_INDICES[:3])
    networks = trainer.model.train().networks
    torch.manual_seed(0)
    actual = trainer.model.objectives["translation"](ForwardPass(networks, batch, None))
    torch.manual_seed(0)
    passes = [ForwardPass(networks, batch, None) for _ in range(2)]
    log_p, log_q = (forward_pass.compute_log_probabilities() for forward_pass in passes)
    divergence = sum(
        torch.nn.functional.kl_div(a, b, reduction="sum", log_target=True) for a, b in ((log_p, log_q), (log_q, log_p))
    )
    mean_loss = sum(forward_pass.token_losses(0.1).sum() for forward_pass in passes) / 2
    assert divergence > 0
    assert actual.item() == pytest.approx((mean_loss + divergence).item())


def test_trainer_learns_with_all_augmentations_and_evaluates_without_them(toy):
    options = {"switchout": 0.4, "piece_sampling": 1.0, "soft_words": 0.05, "r_drop": 1.0, "dropout": 0.02}
    trainer = toys.create_trainer(toy("mbart50"), dev=toys.UNSEEN, max_steps=200, eval_strategy="no", **options)
    trainer.train()
    assert trainer.selection.score > 80
    assert trainer.evaluate()["eval_chrf"] == trainer.selection.score


@pytest.mark.parametrize("options", [{"r_drop": 1, "dropout": 0.0}, {"soft_words": 1}, {"switchout": -1}])
def test_trainer_names_invalid_augmentation_arguments(toy, options):
    with pytest.raises(UserError, match=next(iter(options))):
        toys.create_trainer(toy(), **options)
