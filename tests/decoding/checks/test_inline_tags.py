import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

from hf_lowres import Translator
from hf_lowres.decoding.checks.inline_tags import InlineTagCheck

from fixtures import toys
from fixtures.scripted_search import ScriptedSearch, create_translator, translate_line


def translate(script, line, direction=("en", "de")):
    return translate_line(create_translator(ScriptedSearch(script, direction), InlineTagCheck()), line)


def translate_in_reverse(text):
    return " ".join(toys.LEXICON.get(word, word) for word in reversed(text.rstrip(".").split())) + "."


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("<b>red</b> <i>dog</i> sees.", "sieht <i>Hund</i> <b>rot</b>."),
        ("<a>red <b>dog</b></a> sees.", "sieht <a><b>Hund</b> rot</a>."),
        ("<g1>red dog sees.</g1>", "<g1>sieht Hund rot.</g1>"),
        ("[red dog](a/b.md) **sees** here.", "hier **sieht** [Hund rot](a/b.md)."),
        ("<u>s</u>mall cat.", "Katze <u>klein</u>."),
        ("red <b>{name}</b> sees.", "sieht <b>{name}</b> rot."),
    ],
)
def test_tags_follow_their_words(line, expected):
    assert translate(translate_in_reverse, line) == (expected, ())


def test_span_that_translates_differently_alone_is_found_in_context():
    script = {"Open the file.": "Ouvrez le fichier.", "file": "lime", 'Open the "file".': "Ouvrez le « fichier »."}
    assert translate(script, "Open the <b>file</b>.") == ("Ouvrez le <b>fichier</b>.", ())


def test_span_is_found_in_a_script_without_spaces():
    script = {"Open the window.": "请打开窗户。", "window": "窗户"}
    assert translate(script, "Open the <b>window</b>.", ("en", "zh")) == ("请打开<b>窗户</b>。", ())


def test_span_that_is_not_found_leaves_the_translation_intact_and_is_flagged():
    script = {"Never go there.": "Geh dort keinesfalls hin.", "there": "da", 'Never go "there".': "Geh nie hin."}
    assert translate(script, "Never go <b>there</b>.") == ("Geh <b>dort</b> keinesfalls hin.", ("placeholder",))


def test_translation_with_too_few_words_for_its_tags_is_made_from_fragments():
    fragments = {"Turn": "Dreh", "off": "weg"}
    translation = translate(lambda text: fragments.get(text, "Ausschalten."), "<i>Turn</i> <b>off</b>.")
    assert translation == ("<i>Dreh</i> <b>weg</b>.", ("placeholder",))


@st.composite
def tagged_lines(draw, depth=0):
    parts = []
    for _ in range(draw(st.integers(1, 3))):
        if depth < 2 and draw(st.booleans()):
            name = draw(st.sampled_from("abi"))
            parts.append(f"<{name}>{draw(tagged_lines(depth + 1))}</{name}>")
        else:
            parts.append(draw(st.sampled_from([*toys.ENGLISH[:4], "Today.", "<br/>", ",", ""])))
    return " ".join(parts)


@given(tagged_lines())
def test_tags_stay_well_formed(line):
    translation, _ = translate(lambda text: text if "<" in text else translate_in_reverse(text), line)
    assert sorted(re.findall("<.*?>", translation)) == sorted(re.findall("<.*?>", line))
    assert etree.fromstring(f"<root>{translation}</root>") is not None


@pytest.mark.parametrize("family", ["marian", "mbart50"])
def test_tags_do_not_change_a_real_translation(toy, family):
    translator = Translator(toy(family, trained=True))
    assert translator("red <b>dog house</b> sees here.") == "rot <b>Hund Haus</b> sieht hier."
