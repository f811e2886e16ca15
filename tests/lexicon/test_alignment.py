from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import UserError
from hf_lowres.lexicon import alignment, words
from hf_lowres.lexicon.alignment import Alignment, align
from hf_lowres.lexicon.smt.phrase_extraction import extract_phrase_pairs
from hf_lowres.lexicon.words import split_words
from hf_lowres.text.languages import Direction

from fixtures import toys

EN_DE = Direction("en", "de")


def tokenize_first_sentence(texts, language):
    tokenized = split_words(texts, language)
    return [texts[0][start:end] for start, end in tokenized.spans[: tokenized.bounds[1]]]


def create_alignment(sources, targets, links):
    return Alignment(split_words(sources, "en"), split_words(targets, "de"), np.array(sorted(links)).reshape(-1, 2))


def test_split_words_depends_on_language_and_corpus():
    assert tokenize_first_sentence(["L'eau, 25 cafe\u0301s."], "fr") == ["L'", "eau", ",", "25", "cafe\u0301s", "."]
    assert tokenize_first_sentence(["+k+ta m+k+."] * 5, "hch") == ["+k+ta", "m+k+", "."]
    assert tokenize_first_sentence(["PCのデータ、猫"], "ja") == ["PC", "の", "データ", "、", "猫"]
    assert tokenize_first_sentence(
        ["电脑病毒", *(prefix + word for prefix in "我你他她的是" for word in ("电脑", "病毒"))], "zh"
    ) == [
        "电脑",
        "病毒",
    ]
    assert not any(word.startswith("\u0e49") for word in tokenize_first_sentence(["น้ำบ้านต้นไม้"], "th"))


def test_em_iteration_matches_hand_computed_posteriors():
    model = alignment._AlignmentModel(split_words(["a", "a"], "en"), split_words(["x", "y"], "de"), [np.arange(2)])
    # Each posterior starts at 0.9, so each link counts 0.81: t(x|a) = 0.81 / (1.62 + 1), t(a|x) = 0.81 / (0.81 + 1).
    model.run_em_iteration()
    ((_, forward, backward),) = model.iterate_posteriors()
    assert forward == pytest.approx([0.27824 / (0.27824 + 0.1 * 0.5)] * 2, abs=1e-4)
    assert backward == pytest.approx([0.40276 / (0.40276 + 0.1 * 1.0)] * 2, abs=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_align_links_words_in_monotone_and_reversed_order(order):
    sources = [source[:-1] for source, _ in toys.TRAIN]
    targets = [" ".join(target[:-1].split()[::order]) for _, target in toys.TRAIN]
    for source, target, links in zip(sources, targets, align(sources, targets, EN_DE), strict=True):
        linked_words = [(source[link.source], target[link.target]) for link in links]
        assert linked_words == [(word, toys.LEXICON[word]) for word in source.split()]


def test_align_is_independent_of_chunk_size(monkeypatch):
    sides = list(zip(*toys.TRAIN[:80], ("", "leer"), ("red red dog", "rot"), strict=True))
    expected = align(*sides, EN_DE).links
    monkeypatch.setattr(alignment, "_CHUNK_CELLS", 40)
    assert np.array_equal(align(*sides, EN_DE).links, expected)


def test_extract_phrase_pairs_matches_hand_computed_scores():
    links = [(0, 0), (1, 0), (2, 1), (3, 2), (4, 4)]
    manual_alignment = create_alignment(["ice cream", "cream", "Red cream"], ["Eis", "Sahne", "rote , Sahne"], links)
    assert {entry[:2]: entry.score for entry in extract_phrase_pairs(manual_alignment, 3, 1, 0)} == pytest.approx(
        {
            # lex(Eis | ice cream) = (1 + 1/3) / 2, and lex(ice cream | Eis) = 1/2 * 1/2.
            ("ice cream", "Eis"): (1 * 1 * 2 / 3 * 1 / 4) ** 0.25,
            ("cream", "Sahne"): (2 / 3 * 1 * 2 / 3 * 1) ** 0.25,
            ("Red", "rote"): 1,
        }
    )
    assert [entry.source for entry in extract_phrase_pairs(manual_alignment, 3, 2, 0)] == ["cream"]
    assert [entry.source for entry in extract_phrase_pairs(manual_alignment, 1, 1, 0.9)] == ["Red"]


@given(st.sets(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=7), st.integers(1, 4))
def test_extract_phrase_pairs_returns_exactly_the_consistent_pairs(links, max_words):
    spans = [range(first, end) for first in range(5) for end in range(first + 1, min(5, first + max_words) + 1)]
    expected = {
        (" ".join("abcde"[i] for i in source_span), " ".join("vwxyz"[j] for j in target_span))
        for source_span, target_span in product(spans, spans)
        if all((i in source_span) == (j in target_span) for i, j in links)
        and {source_span[0], source_span[-1]} <= {i for i, _ in links}
        and {target_span[0], target_span[-1]} <= {j for _, j in links}
    }
    assert {
        entry[:2]
        for entry in extract_phrase_pairs(create_alignment(["a b c d e"], ["v w x y z"], links), max_words, 1, 0)
    } == expected


@given(st.lists(st.tuples(*[st.text("aB 1'.\u0301\u200b猫犬𠀋のデーน้ำ།ཀ😀", max_size=12)] * 2), max_size=5))
def test_align_covers_arbitrary_text_and_scores_are_probabilities(pairs):
    result = align([source for source, _ in pairs], [target for _, target in pairs], Direction("fr", "ja"))
    for side in (result.source, result.target):
        for index, text in enumerate(side.texts):
            spans = side.spans[side.bounds[index] : side.bounds[index + 1]]
            assert "".join(text[start:end] for start, end in spans) == text.replace(" ", "")
    assert all(0 < entry.score <= 1 + 1e-9 for entry in extract_phrase_pairs(result, 3, 1, 0))


def test_align_enforces_size_limits(monkeypatch, messages):
    result = align(["red " * 251, "red"], ["rot", "rot"], EN_DE)
    assert [len(links) for links in result] == [0, 1]
    assert "Left 1 pairs of over 250 words unaligned" in messages.text
    with pytest.raises(UserError, match="2 sources and 1 targets"):
        align(["a", "b"], ["x"], EN_DE)
    monkeypatch.setattr(alignment, "MAX_CELLS", 20)
    with pytest.raises(UserError, match=r"is 40, and the limit is 20. Select about 5 pairs"):
        align(["a b"] * 10, ["x y"] * 10, EN_DE)
    monkeypatch.setattr(words, "MAX_WORDS", 19)
    with pytest.raises(UserError, match="en text has over 19 words"):
        align(["a b"] * 10, ["x y"] * 10, EN_DE)
