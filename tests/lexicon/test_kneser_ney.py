import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres.lexicon.kneser_ney import KneserNey


def test_kneser_ney_matches_hand_computed_bigram_probabilities():
    # Bigrams: (start, 0) twice, (0, 1), (0, 2), (1, 2). Token 2 has two distinct predecessors, 0 and 1 have one each.
    model = KneserNey([[0, 1, 2], [0, 2]], size=4, order=2, discount=0.5)
    unigram = {0: (0.5 + 1.5 / 4) / 4, 2: (1.5 + 1.5 / 4) / 4, 3: 1.5 / 4 / 4}
    first_probability = (1.5 + 0.5 * unigram[0]) / 2
    second_probability = (0.5 + 0.5 * 2 * unigram[2]) / 2
    unseen_probability = 0.5 * unigram[3] / 2
    expected = np.log([first_probability * second_probability, unseen_probability * unigram[2]])
    assert model.score_sentences([[0, 2], [3, 2]]) == pytest.approx(expected)


SENTENCE = st.lists(st.integers(0, 4), min_size=1, max_size=6)


@given(st.lists(SENTENCE, min_size=1, max_size=8), SENTENCE, st.integers(1, 4))
def test_kneser_ney_next_token_probabilities_sum_to_one(sentences, history, order):
    model = KneserNey(sentences, size=6, order=order)
    log_probabilities = model.score_sentences([[*history, token] for token in range(6)])
    assert np.exp(log_probabilities - model.score_sentences([history])).sum() == pytest.approx(1)
