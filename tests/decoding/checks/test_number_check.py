import re

import pytest

from hf_lowres import Translator
from hf_lowres.decoding.checks.numbers import NumberCheck

from fixtures.scripted_search import ScriptedSearch, create_translator, translate_line


def translate(script, line, target_language="de"):
    search = ScriptedSearch(script, ("en", target_language))
    return translate_line(create_translator(search, NumberCheck(search.direction)), line)


def test_number_word_is_not_retried():
    search = ScriptedSearch({"Buy 3 eggs.": "Kauf drei Eier."})
    create_translator(search, NumberCheck(search.direction))("Buy 3 eggs.")
    assert search.inputs == ["Buy 3 eggs."]


def test_correct_candidate_is_preferred():
    assert translate({"Buy 36 eggs.": ["Kauf 63 Eier.", "Kauf 36 Eier."]}, "Buy 36 eggs.") == ("Kauf 36 Eier.", ())


def test_copied_notation_with_another_value_is_localized():
    assert translate({"Take 2,375 mg.": "Nimm 2,375 mg."}, "Take 2,375 mg.") == ("Nimm 2.375 mg.", ())


def test_garbled_number_is_masked_and_localized():
    script = {"Pay 7,654,380 now.": "Zahl 7.6544.380 jetzt.", "Pay 21 now.": "Zahl jetzt 21."}
    assert translate(script, "Pay 7,654,380 now.") == ("Zahl jetzt 7.654.380.", ())


def test_number_that_the_model_never_copies_is_inserted_and_flagged():
    assert translate(lambda text: re.sub(r"\d", "", text).upper(), "Buy 36 eggs.") == ("BUY 36 EGGS.", ("number",))


def test_invented_number_is_flagged():
    assert translate({"In spring.": "Im Frühjahr 2007."}, "In spring.") == ("Im Frühjahr 2007.", ("number",))


def test_possible_number_word_of_a_language_without_rules_is_flagged_but_kept():
    assert translate({"Buy 3 eggs.": "Fan saba san."}, "Buy 3 eggs.", "bm") == ("Fan saba san.", ("number",))


@pytest.mark.parametrize("family", ["marian", "mbart50"])
def test_numbers_survive_a_model_that_has_never_seen_one(toy, family):
    translation = Translator(toy(family, trained=True))("red dog 482 house 17.5 here.")
    assert re.findall(r"\d[\d.]*", translation) == ["482", "17.5"]
