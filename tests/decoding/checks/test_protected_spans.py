import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import Translator
from hf_lowres.decoding.checks.protected_spans import ProtectedSpanCheck
from hf_lowres.decoding.search import get_base_search
from hf_lowres.models.tokenization.round_trip import RoundTrip
from hf_lowres.text.placeholders import find_protected_spans

from fixtures.sample_placeholders import CODE_SPANS, PLACEHOLDERS
from fixtures.scripted_search import ScriptedSearch, create_translator, translate_line

LOSSY_SPANS = ["≥ 7", "−12", "¾", "10⁻³", "H₂O", "20 µl", "Kraków", "Ελλάδα", "京都", "🚲", "👩‍🔬", "🇧🇷", "™", "§ 4"]


@pytest.fixture(scope="module", params=["marian", "t5"])
def translator(toy, request):
    return Translator(toy(request.param, trained=True), beam=1)


@pytest.fixture
def create_checked(translator):
    round_trip = RoundTrip(get_base_search(translator._search).tokenizer.spec.vocabulary)
    return lambda search: create_translator(search, ProtectedSpanCheck(round_trip, "en"))


def list_protected_spans(text):
    return [span[0] for span in find_protected_spans(text)]


def test_lost_placeholder_is_masked(create_checked):
    checked = create_checked(ScriptedSearch(lambda text: "lost" if "<" in text else text.upper()))
    assert translate_line(checked, "Say <br/> 21 times") == ("SAY <br/> 21 TIMES", ())
    assert checked.events == {"masked": 1}


def test_lost_mask_falls_back_to_fragments_and_is_flagged(create_checked):
    checked = create_checked(ScriptedSearch(lambda text: re.sub(r"\d", "", text).upper()))
    assert translate_line(checked, "Open {name} now") == ("OPEN {name} NOW", ("placeholder",))
    assert checked.events == {"pieced": 1}


def test_symbol_inside_a_token_is_reattached(create_checked):
    assert translate_line(create_checked(ScriptedSearch(lambda text: text)), "Plot y^3 now") == ("Plot y^3 now", ())


def test_invented_placeholder_is_removed(create_checked):
    assert translate_line(create_checked(ScriptedSearch({"plain": "PLAIN %s"})), "plain") == ("PLAIN", ())


def test_model_sees_readable_surrogates_and_they_are_restored(create_checked):
    search = ScriptedSearch({"Give 20 ul near Krakow.": "Bei Krakow 20 ul geben."})
    assert translate_line(create_checked(search), "Give 20 µl near Kraków.") == ("Bei Kraków 20 µl geben.", ())


def test_ambiguous_surrogate_is_masked_instead(create_checked):
    search = ScriptedSearch({"Use 104 or 21 cells.": "21 oder 104 Zellen."})
    assert translate_line(create_checked(search), "Use 104 or 10⁴ cells.") == ("10⁴ oder 104 Zellen.", ())


def test_pictographs_at_the_edges_never_reach_the_model(create_checked):
    search = ScriptedSearch({"Ride home": "Fahr heim"})
    assert translate_line(create_checked(search), "🚲 Ride home 🏠!") == ("🚲 Fahr heim 🏠!", ())


def test_approximately_spelled_word_is_translated_and_flagged(create_checked):
    search = ScriptedSearch({"a naive idea": "eine kindliche Idee"})
    assert translate_line(create_checked(search), "a naïve idea") == ("eine kindliche Idee", ("unknown_character",))


@pytest.mark.parametrize("line", ["Завтра будет снег.", " ありがとうございます。", "مرحبا بكم"])
def test_unreadable_line_is_returned_unchanged_and_flagged(translator, line):
    (result,) = translator.translate_segments([line])
    assert (result.text, result.flags, result.origin, result.confidence) == (line, ("unreadable",), "source", 0)


def test_lossy_spans_survive_a_real_model(translator):
    lines = [f"red dog {span} sees here." for span in LOSSY_SPANS]
    missing_spans = [span for span, text in zip(LOSSY_SPANS, translator(lines), strict=True) if span not in text]
    assert missing_spans == []


def test_placeholders_and_surrounding_space_survive_a_real_model(translator):
    @given(st.lists(st.sampled_from([*PLACEHOLDERS, *CODE_SPANS, "red dog", "small house.", "tree"]), max_size=6))
    def check_line(words):
        line = f"\t {' '.join(words)}  "
        translation = translator(line)
        assert list_protected_spans(translation) == list_protected_spans(line)
        assert translation.startswith("\t ")
        assert translation.endswith("  ")

    check_line()
    assert translator("<b>red dog.</b>") == "<b>rot Hund.</b>"
