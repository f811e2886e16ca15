import math
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import UserError
from hf_lowres.lexicon.alignment import Alignment
from hf_lowres.lexicon.dictionaries.anchors import Anchors, expand_entries
from hf_lowres.lexicon.dictionaries.entries import Entry
from hf_lowres.lexicon.embeddings.vectors import WordVectors, read_vectors
from hf_lowres.lexicon.smt.detokenization import Detokenizer
from hf_lowres.lexicon.smt.phrase_extraction import extract_phrase_pairs
from hf_lowres.lexicon.smt.phrase_induction import add_phrase_vectors, score_dictionary_entries, tune_weights
from hf_lowres.lexicon.smt.phrase_model import PhraseModel, TargetLanguage, build_phrase_table
from hf_lowres.lexicon.smt.stack_search import FeatureWeights, Lattice, StackSearch
from hf_lowres.lexicon.words import WordSegmentation, split_words
from hf_lowres.text.languages import Direction

EN_FR = Direction("en", "fr")
LETTERS = r"\p{L}+"
TEXT = ["Un chat noir boit l'eau de Marie.", "Le chien noir dort, et le chat boit.", "Un chat noir dort à Paris."] * 3
FRENCH = TargetLanguage.from_words(split_words(TEXT, "fr"))
ENTRIES = [("a", "un", 1), ("black", "noir", 1), ("cat", "chat", 1), ("sleeps", "boit", 0.6), ("sleeps", "dort", 0.5)]
MODEL = PhraseModel(
    EN_FR,
    build_phrase_table(Entry(*entry) for entry in [*ENTRIES, ("water", "l' eau", 1)]),
    FRENCH,
    FeatureWeights(),
    LETTERS,
)


@given(st.integers(0, 200))
def test_stack_search_finds_the_optimum_with_a_wide_beam(seed):
    generator = np.random.default_rng(seed)
    model = FRENCH.model
    weights = FeatureWeights(*generator.random(4))
    tokens = generator.integers(len(FRENCH.vocabulary), size=(6, 1))
    scores = np.log(generator.uniform(0.1, 1, 6))
    lattice = Lattice(np.array([0, 3]), np.repeat([0, 1, 2], 2), np.ones(6, int), tokens, scores)

    def score_path(path):
        starts = lattice.starts[list(path)]
        jumps = np.abs(np.append(starts, 3) - np.append(0, starts + 1)).sum()
        language_model_score = model.score_sentences([[*tokens[list(path), 0], model.size - 1]])[0]
        return language_model_score + weights.chance * scores[list(path)].sum() - weights.distance * jumps

    all_paths = [path for edges in product([0, 1], [2, 3], [4, 5]) for path in permutations(edges)]
    (best_path,) = StackSearch(lattice, model, weights, 50).run()
    assert score_path(best_path) == pytest.approx(max(map(score_path, all_paths)))


def test_decode_reorders_unless_distortion_penalty_is_high():
    sentences = ["A black cat sleeps à Paris.", "cat", "", "Zoe 12 water"]
    assert MODEL.translate(sentences, 4) == ["Un chat noir dort à Paris.", "chat", "", "Zoe 12 l'eau"]
    assert MODEL.collect_options(sentences[:1]).decode(FeatureWeights(distance=9), 4) == ["Un noir chat dort à Paris."]
    assert MODEL.collect_options(sentences[:1]).decode(None, 4) == ["Un noir chat boit à Paris."]


@given(st.lists(st.sampled_from(["a", "black", "cat", "Zoe", "7"]), max_size=200))
def test_translate_covers_each_word_once_at_any_length(words):
    (translation,) = MODEL.translate([" ".join(words)], 2)
    expected = [{"a": "un", "black": "noir", "cat": "chat"}.get(word, word).lower() for word in words]
    assert sorted(translation.lower().split()) == sorted(expected)


def test_tune_weights_lowers_an_excessive_distortion_penalty():
    def compute_exact_match(hypotheses, references):
        return float(hypotheses == references)

    untuned_model = PhraseModel(EN_FR, MODEL.table, FRENCH, FeatureWeights(distance=0), LETTERS)
    distance = next(
        penalty
        for penalty in np.arange(0, 9, 0.1)
        if untuned_model.collect_options(["A black cat"]).decode(FeatureWeights(distance=penalty), 4)
        != ["Un chat noir"]
    )
    model = tune_weights(
        PhraseModel(EN_FR, MODEL.table, FRENCH, FeatureWeights(distance=distance), LETTERS),
        ["A black cat"],
        ["Un chat noir"],
        4,
        compute_exact_match,
    )
    assert model.weights.distance < distance
    assert model.translate(["A black cat"], 4) == ["Un chat noir"]


def test_phrase_model_load_restores_model_and_rejects_truncated_file():
    path = Path("phrases.npz")
    MODEL.save(path)
    assert PhraseModel.load(path).translate(["A black cat sleeps."], 4) == MODEL.translate(["A black cat sleeps."], 4)
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(UserError, match=r"phrases\.npz is missing or damaged"):
        PhraseModel.load(path)


def test_build_phrase_table_drops_numbers():
    assert build_phrase_table([Entry("25", "30", 1), Entry("two", "2", 1), Entry("two", "deux", 0.5)]) == {
        "two": [("deux", 0.5)]
    }


def test_extract_phrase_pairs_for_decoding_includes_punctuation_and_unaligned_words():
    alignment = Alignment(
        split_words(["runs ."], "en"), split_words(["se dépêche ."], "fr"), np.array([[0, 1], [1, 2]])
    )
    phrase_pairs = {entry[:2] for entry in extract_phrase_pairs(alignment, 3, 1, 0, for_decoding=True)}
    assert phrase_pairs == {
        ("runs", "dépêche"),
        (".", "."),
        ("runs .", "dépêche ."),
        ("runs", "se dépêche"),
        ("runs .", "se dépêche ."),
    }


def test_add_phrase_vectors_averages_collocations():
    words = split_words(["ice cream"] * 10 + [f"w{chr(0x100 + i)}" for i in range(200)], "en")
    vectors = add_phrase_vectors(WordVectors(["ice", "cream"], np.eye(2)), words)
    assert vectors.words == ["ice", "cream", "ice cream"]
    assert vectors.matrix[2] == pytest.approx([math.sqrt(0.5)] * 2)


@pytest.mark.parametrize(
    ("code", "lines"), [("fr", TEXT), ("zh", ["我喜欢猫。", "猫喜欢我。"]), ("de", ["Die Straße (alt) ist groß, ja."])]
)
def test_detokenize_restores_casing_and_spacing(code, lines):
    words = split_words(lines, code)
    assert Detokenizer.from_words(words).detokenize(words.ids[: words.bounds[1]].tolist(), True) == lines[0]


def test_split_words_uses_longest_match_in_scripts_without_spaces():
    assert split_words(["我喜欢猫"], "zh", WordSegmentation(LETTERS, {"喜欢"})).vocabulary == ["我", "喜欢", "猫"]


def test_anchors_use_most_frequent_translation_and_its_surface_form():
    dictionary = [("cat", "félin"), ("cat", "chien"), ("Cat", "chat"), ("mary", "marie"), ("a", "un"), ("is", "est")]
    anchors = Anchors.from_dictionary(dictionary, EN_FR, split_words(TEXT, "fr"), raw=True)
    assert anchors.apply("A cat is Mary, {cat}.") == "Un chat is Marie, {cat}."
    assert anchors.compute_coverage(split_words(["A cat is here."], "en")) == 0.5
    chinese = Anchors.from_dictionary(
        [("猫", "chat"), ("黑", "noir")], Direction("zh", "fr"), split_words(TEXT, "fr"), raw=True
    )
    assert chinese.apply("我的黑猫。") == "我的 noir chat。"


@pytest.mark.parametrize("text", ["2 2\nHaus 1 0\nhaus 9 9\nb 0 1\n", "\ufeffHaus\t1\t0 \r\n\r\nb 0.0 1e0\r\n"])
def test_read_vectors_accepts_format_variants(text):
    Path("a.vec").write_bytes(text.encode())
    vectors = read_vectors(Path("a.vec"))
    assert vectors.words == ["haus", "b"]
    assert vectors.matrix.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(("text", "message"), [("a 1 0\nb 1\n", "line 2"), ("a 1 nan\n", "line 1"), ("3 2\n", "empty")])
def test_read_vectors_rejects_invalid_files(text, message):
    Path("a.vec").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        read_vectors(Path("a.vec"))


def test_decode_copies_numbers_punctuation_and_file_names():
    line = 'cat "$3.50" 1,000 10:30 (notes.txt) x/y m+k+'
    assert MODEL.collect_options([line]).decode(None, 1) == [line.replace("cat", "chat")]


def test_dictionary_entries_expand_alternatives_and_keep_unseen_spellings():
    entries = expand_entries([("cat (n.)", "chat; matou"), ("street | road", "Große Straße")])
    assert entries == [("cat", "chat"), ("cat", "matou"), ("street", "Große Straße"), ("road", "Große Straße")]
    table = build_phrase_table(
        score_dictionary_entries(entries, EN_FR, split_words(["cat"], "en"), split_words(TEXT, "fr"))
    )
    assert PhraseModel(EN_FR, table, FRENCH, None, LETTERS).translate(["cat road"], 1) == ["chat Große Straße"]
