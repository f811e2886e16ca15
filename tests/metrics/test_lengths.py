import pytest

from hf_lowres.corpus.table import Corpus
from hf_lowres.metrics.lengths import compute_bleu_by_sentence_length
from hf_lowres.text.languages import Direction


@pytest.mark.parametrize(("src", "word"), [("en", "word "), ("zh", "词语")])
def test_compute_bleu_by_sentence_length_scores_each_bucket(src, word):
    test = Corpus.from_pairs(Direction(src, "de"), [word * 9, word * 10, word * 14, word * 40], ["a b c d e"] * 4)
    buckets = compute_bleu_by_sentence_length(test, ["a b c d e", "x", "x", "a b c d e"])
    assert {name: (scores["pairs"], round(scores["bleu"])) for name, scores in buckets.items()} == {
        "1-9 words": (1, 100),
        "10-14 words": (2, 0),
        "30 words or more": (1, 100),
    }
