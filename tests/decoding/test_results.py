import math

import pytest

from hf_lowres import Translator, UserError
from hf_lowres.decoding.checks.numbers import NumberCheck
from hf_lowres.decoding.search import get_base_search

from fixtures.scripted_search import ScriptedSearch, create_translator


@pytest.mark.parametrize("backend", ["ctranslate2", "transformers"])
@pytest.mark.parametrize("beam", [1, 4])
def test_confidence_is_the_geometric_mean_token_probability(toy, backend, beam):
    translator = Translator(toy(trained=True), backend=backend, precision="float32", beam=beam)
    (result,) = translator.translate_segments(["red dog sees here."])
    search = get_base_search(translator._search)
    (total,) = search.compute_log_probabilities([(result.source, result.text)])
    assert result.confidence == pytest.approx(
        math.exp(total / len(search.tokenizer.encode_targets([result.text])[0])), abs=0.002
    )


def test_line_without_letters_has_origin_source(toy):
    (result,) = Translator(toy(trained=True)).translate_segments([" 12 "])
    expected = {"source": " 12 ", "text": " 12 ", "confidence": 1, "flags": [], "origin": "source", "alternatives": []}
    assert result.to_dict() == expected


def test_alternatives_are_distinct_and_keep_the_layout(toy):
    (result,) = Translator(toy(trained=True)).translate_segments(["- red dog sees here."], n_best=3)
    assert len({result.text, *result.alternatives}) == 3
    assert all(text.startswith("- ") for text in result.alternatives)


def test_alternatives_pass_the_checks():
    search = ScriptedSearch({"Wait 40 days.": ["Warte 40 Tage.", "Warte 14 Tage.", "40 Tage warten."]})
    (result,) = create_translator(search, NumberCheck(search.direction)).translate_segments(["Wait 40 days."], 3)
    assert result.alternatives == ("40 Tage warten.",)


def test_n_best_out_of_range_raises(toy):
    with pytest.raises(UserError, match="`n_best` must be from 1 to 64, got 0"):
        Translator(toy(trained=True)).translate_segments(["red dog."], n_best=0)


def test_translate_logs_flagged_line_numbers(toy, messages):
    Translator(toy(trained=True))(["red dog.", "Снег идёт.", "", "Дождь идёт."])
    assert "Review lines 2, 4: the model cannot read the text" in messages.text
