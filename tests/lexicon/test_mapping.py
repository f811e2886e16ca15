import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import UserError
from hf_lowres.lexicon.embeddings.induction import align_vectors, compute_precision, initialize_rotation
from hf_lowres.lexicon.embeddings.mapping import (
    EmbeddingSpaces,
    compute_csls,
    compute_match_bonus,
    find_best_matches,
    solve_procrustes,
)
from hf_lowres.lexicon.embeddings.vectors import WordVectors


def sample_clustered_points(generator, dimension=6):
    """Sample from clusters of unequal size, like real word vectors."""
    centers = generator.normal(size=(8, dimension))
    return centers[generator.choice(8, 300, p=np.arange(1, 9) / 36)] + 0.45 * generator.normal(size=(300, dimension))


def create_rotated_vectors(seed=0, shared_word_count=0):
    """Return source vectors, shuffled and rotated target vectors, and the gold pairs."""
    generator = np.random.default_rng(seed)
    points = sample_clustered_points(generator)
    order = generator.permutation(300)
    rotated_points = points @ np.linalg.qr(generator.normal(size=(6, 6)))[0] + 0.02 * generator.normal(
        size=points.shape
    )
    source_words = [chr(0x4E00 + i) for i in range(300)]
    target_words = [*source_words[:shared_word_count], *(chr(0x6000 + i) for i in range(shared_word_count, 300))]
    return (
        WordVectors(source_words, points),
        WordVectors([target_words[i] for i in order], rotated_points[order]),
        [*zip(source_words, target_words, strict=True)],
    )


@given(st.integers(0, 1000))
def test_solve_procrustes_recovers_rotation(seed):
    generator = np.random.default_rng(seed)
    points = generator.normal(size=(20, 5))
    rotation = np.linalg.qr(generator.normal(size=(5, 5)))[0]
    assert np.allclose(solve_procrustes(points, points @ rotation), rotation, atol=1e-5)


def test_compute_csls_penalizes_hubs():
    cosines = np.array([[0.9, 0.1], [0.8, 0.7]])
    # r is 0.5 and 0.75 for the rows, and 0.85 and 0.4 for the columns.
    assert compute_csls(cosines) == pytest.approx(np.array([[0.45, -0.7], [0.0, 0.25]]))
    assert find_best_matches(compute_csls(cosines)).tolist() == [[0, 0], [1, 1], [0, 0], [1, 1]]


def test_compute_match_bonus_matches_hand_computed_values():
    source = WordVectors(["hand"], np.ones((1, 2)))
    target = WordVectors(["hund", "xyz"], np.ones((2, 2)))
    expected = [[0.3 * (75 / 50 - 1), -0.07 * np.log(6 / 5)]]
    assert compute_match_bonus(source, target, slice(None), slice(None)) == pytest.approx(np.array(expected), abs=1e-6)


@pytest.mark.parametrize("mapping", ["seed", "identical", "adversarial", "gromov-wasserstein"])
def test_align_vectors_recovers_noisy_rotation_from_each_initialization(mapping):
    source, target, gold = create_rotated_vectors(shared_word_count=12 if mapping == "identical" else 0)
    seed_pairs = gold[:12] if mapping == "seed" else []
    spaces = EmbeddingSpaces(source, target, 0)
    rotated_points = spaces.source.matrix @ initialize_rotation(spaces, mapping, seed_pairs, 0)
    # Before any self-learning, each word is near its translation.
    assert (rotated_points * spaces.target.matrix[[spaces.target.rows[word] for _, word in gold]]).sum(
        axis=1
    ).mean() > 0.9
    aligned = align_vectors(source, target, mapping, seed_pairs, 0)
    assert (aligned.source.matrix * spaces.target.matrix[[target.rows[word] for _, word in gold]]).sum(1).mean() > 0.99
    metrics = compute_precision(aligned, gold, seed_pairs)
    assert metrics["words"] == 300 - len(seed_pairs)
    assert metrics["precision_at_10"] > 0.95
    assert not aligned.has_failed


@pytest.mark.parametrize("seed", range(3))
def test_align_vectors_reports_failure_for_unrelated_spaces(seed):
    generator = np.random.default_rng(seed)
    source, target, gold = create_rotated_vectors()
    source, target = (WordVectors(side.words, sample_clustered_points(generator, 24)) for side in (source, target))
    assert align_vectors(source, target, "seed", gold[:12], seed).has_failed


def test_align_vectors_rejects_reversed_seed_dictionary():
    source, target, gold = create_rotated_vectors()
    with pytest.raises(UserError, match="Only 0 of the dictionary's 300 entries"):
        align_vectors(source, target, "seed", [pair[::-1] for pair in gold], 0)
