import pytest

from hf_lowres import Translator
from hf_lowres.decoding.checks.omission import OmissionCheck

from fixtures import toys
from fixtures.scripted_search import ScriptedSearch, create_translator, translate_line

CLAUSES = ["close the gate behind you", "feed the hens before dark", "bring the eggs to the kitchen", "wash the pail"]


def translate(script, line, direction=("en", "sv")):
    search = ScriptedSearch(script, direction)
    return translate_line(create_translator(search, OmissionCheck(search.direction)), line)


@pytest.mark.parametrize("mark", [";", ","])
def test_dropped_clauses_are_translated_separately(mark):
    line = f"{mark} ".join(CLAUSES)
    assert translate(lambda text: text.partition(f"{mark} ")[0].upper(), line) == (line.upper(), ())


def test_short_translation_is_kept_if_its_clauses_are_as_short():
    line = ", ".join(CLAUSES)
    assert translate(lambda text: text[: len(text) * 3 // 4], line) == (line[: len(line) * 3 // 4], ())


def test_omission_without_a_repair_is_flagged():
    assert translate(lambda text: "Stäng.", " and ".join(CLAUSES)) == ("Stäng.", ("omission",))


def test_expected_length_follows_the_language():
    assert translate(lambda text: "字" * 30, " and ".join(CLAUSES), ("en", "zh")) == ("字" * 30, ())


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_real_model_translates_every_clause(toy, family):
    pairs = [pair for pair in toys.UNSEEN if len(pair[0].split()) == 5][:3]
    translation = Translator(toy(family, trained=True))(", ".join(source[:-1] for source, _ in pairs) + ".")
    assert translation.count(",") == 2
