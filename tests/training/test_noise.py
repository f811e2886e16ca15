import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction
from hf_lowres.training.data.batch_sampler import compute_sampling_ratios
from hf_lowres.training.data.noise import Noise

from fixtures import toys

WORDS = [np.array([token_id, token_id]) for token_id in range(1, 5)]


class FixedGenerator:
    def random(self, shape):
        return np.array([[0.5, 0.05, 0.5, 0.5], [0.5, 0.5, 0.05, 0.5], [0.9, 0, 0.1, 0]])


def test_corrupt_words_matches_a_hand_computed_case():
    # The second word is dropped, the third masked, and the sort keys are 2.7, 1, 2.3 and 3.
    assert [word.tolist() for word in Noise(0.1, 0.1, 3).corrupt_words(WORDS, 9, FixedGenerator())] == [
        [9],
        [1, 1],
        [4, 4],
    ]


@given(st.integers(1, 30), st.floats(0, 0.99), st.integers(0, 5), st.integers(0, 99))
def test_corrupt_words_keeps_a_word_and_bounds_the_displacement(word_count, drop, shuffle, seed):
    words = list(np.arange(word_count).reshape(-1, 1))
    assert Noise(drop, 0, 0).corrupt_words(words, -1, np.random.default_rng(seed))
    shuffled = np.concatenate(Noise(0, 0, shuffle).corrupt_words(words, -1, np.random.default_rng(seed)))
    assert sorted(shuffled) == list(range(word_count))
    assert np.abs(shuffled - np.arange(word_count)).max() <= shuffle


@pytest.mark.parametrize("family", ["marian-tags", "mbart25", "mbart50", "t5"])
def test_source_transform_shuffles_words_and_preserves_tags(toy, family):
    tokenizer = TranslationTokenizer(LoadedModel.load(toy(family)).spec, Direction("en", "de")).with_synthetic_tag()
    text = "why quiz jumps over red"
    (ids,) = tokenizer.encode_sources([text])
    noisy_ids = Noise(0, 0, 50).create_source_transform(tokenizer)(np.array(ids), np.random.default_rng(0)).tolist()
    words = tokenizer.decode([noisy_ids[tokenizer.source_prefix_length :]])[0].split()
    assert words != text.split()
    assert sorted(words) == sorted(text.split())
    assert tokenizer.encode_sources([" ".join(words)]) == [noisy_ids]


def test_source_transform_treats_subwords_as_words_without_spaces(toy):
    spec = LoadedModel.load(toy("marian")).spec

    def compute_kept_fraction(src):
        tokenizer = TranslationTokenizer(spec, Direction(src, "de"))
        ids = np.array(tokenizer.encode_sources(["QZXJQZXJKW"])[0])
        return len(Noise(0.5, 0, 0).create_source_transform(tokenizer)(ids, np.random.default_rng(0))) / len(ids)

    assert compute_kept_fraction("zh") < 0.9
    assert compute_kept_fraction("en") == 1


def test_trainer_learns_with_deterministic_source_noise(toy):
    trainer = toys.create_trainer(toy("marian"), word_mask=0.1, word_shuffle=2, max_steps=250, data=toys.TRAIN)
    trainer.train()
    batch, repeated_batch = (trainer.batch_sampler.create_batches(0, 0, 1)[0] for _ in range(2))
    unk_id = trainer.translation_tokenizer.spec.vocabulary.unk_id
    assert (batch.source.ids == unk_id).any()
    assert batch.source.ids.equal(repeated_batch.source.ids)
    assert unk_id not in batch.labels
    assert trainer.evaluate(toys.create_rows(toys.UNSEEN))["eval_chrf"] > 70


def test_compute_sampling_ratios_defaults_to_square_root_sampling():
    assert compute_sampling_ratios([100, 600, 300], None) == pytest.approx([0.25, 0.5, 0.25])
    assert compute_sampling_ratios([100, 900], 0.6) == pytest.approx([0.6, 0.4])
    assert compute_sampling_ratios([100], None) == [1]
