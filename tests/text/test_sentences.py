import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres.text.languages import Direction
from hf_lowres.text.layout import create_layout
from hf_lowres.text.normalise import has_letters
from hf_lowres.text.sentences import MAX_SENTENCE_LENGTH, split_clauses, split_in_half

EN_DE = Direction("en", "de")
TEXT = st.lists(st.sampled_from([*"abAB1 .!?\t\n,é。好", "\u2028", ". A", "Dr. "]), max_size=30).map("".join)


@pytest.mark.parametrize(
    ("line", "sentences"),
    [
        ("It rains. Dr. Smith waits!", ["It rains.", "Dr. Smith waits!"]),
        ("1. Open the box.", ["Open the box."]),
        ("  - (b) Open the box.", ["Open the box."]),
        ("Set the min. Length here. Ask Max. He knows.", ["Set the min. Length here.", "Ask Max.", "He knows."]),
        ("Boil for 5 min. Then add approx. 2 cups.", ["Boil for 5 min.", "Then add approx. 2 cups."]),
        ("A win\xaddow opens.", ["A window opens."]),
        ("<b>It rains. We wait.</b> <i>Go</i> home.", ["It rains.", "We wait.", "<i>Go</i> home."]),
        ("<li>Tea</li><li>Milk</li>", ["Tea", "Milk"]),
        ("Run `echo Hi. There` now.", ["Run `echo Hi. There` now."]),
        ("See example.com/a?B=1 now.", ["See example.com/a?B=1 now."]),
        ("Take 2 tbsp. of sugar.", ["Take 2 tbsp. of sugar."]),
        ("Name\tValue\u2028Next", ["Name", "Value", "Next"]),
        (" 12.5 % -- ", []),
    ],
)
def test_create_layout_splits_sentences(line, sentences):
    assert create_layout(line, EN_DE).sentences == sentences


def test_layout_join_uses_target_language_separator():
    assert create_layout("你好。再见。", Direction("zh", "en")).join(["Hello.", "Bye."]) == "Hello. Bye."
    assert (
        create_layout("  Hello there. Bye now. ", Direction("en", "zh")).join(["你好。", "再见。"]) == "  你好。再见。 "
    )


@given(TEXT)
def test_layout_join_preserves_all_text(line):
    layout = create_layout(line, EN_DE)
    assert "".join(layout.join(layout.sentences).split()) == "".join(line.split())
    # The only letters outside sentences are those of list markers.
    assert not any(has_letters(re.sub(r"\b[ab]\.\s", "", gap)) for gap in layout.gaps)


@given(TEXT.filter(lambda text: len(text) > 1))
def test_split_in_half_returns_shorter_parts_with_all_text(text):
    parts = split_in_half(text)
    assert "".join("".join(parts).split()) == "".join(text.split())
    assert all(len(part) < len(text) for part in parts)


def test_split_in_half_prefers_punctuation_outside_numbers():
    assert split_in_half("one two three, four 1,500 five six seven") == ["one two three,", "four 1,500 five six seven"]


@pytest.mark.parametrize(
    "unit", ["a", "a ", ". ", " ", ".", "A. b", "<b>a", "好。", "e\u0301", "{a} b", "`a`%s", "<http://" + "a" * 40]
)
def test_create_layout_bounds_the_length_of_sentences(unit):
    line = f"Start {unit * 3000} end"
    layout = create_layout(line, EN_DE)
    assert max(map(len, layout.sentences)) <= MAX_SENTENCE_LENGTH
    assert "".join(layout.join(layout.sentences).split()) == "".join(line.split())


def test_create_layout_keeps_the_day_of_a_date():
    assert create_layout("3. März ist gut.", EN_DE.reversed).sentences == ["3. März ist gut."]


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("eat, drink; sleep: rest", ["eat, drink;", "sleep:", "rest"]),
        ("one, two and 1,500 more, three or four", ["one, two and 1,500 more,", "three or four"]),
        ("no boundary at 10:30, e.g. here", ["no boundary at 10:30,", "e.g. here"]),
        ("see {a, b} here", ["see {a, b} here"]),
    ],
)
def test_split_clauses_prefers_strong_boundaries(sentence, expected):
    assert split_clauses(sentence) == expected
