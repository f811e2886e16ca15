import pytest

from hf_lowres import Translator
from hf_lowres.decoding.checks.capitals import CapitalsCheck
from hf_lowres.decoding.checks.inline_tags import InlineTagCheck
from hf_lowres.decoding.checks.terms import TermCheck
from hf_lowres.lexicon.terminology.glossary import Glossary

from fixtures.scripted_search import ScriptedSearch, create_translator


def count_subwords(word):
    return 1 if word == "UNESCO" else 2


@pytest.mark.parametrize(
    ("line", "script", "expected", "target_language"),
    [
        ("CLOSE THE DOOR", {"Close the door": "Tür schließen"}, "TÜR SCHLIESSEN", "de"),
        (
            "INJECT 5 mg INTO {site}",
            {"Inject 5 mg into {site}": "5 mg in {site} spritzen"},
            "5 mg IN {site} SPRITZEN",
            "de",
        ),
        ("ENTRANCE", {"Entrance": "Giriş"}, "GİRİŞ", "tr"),
        ("VISIT UNESCO", {"Visit UNESCO": "UNESCO besuchen"}, "UNESCO BESUCHEN", "de"),
        ("Ask UNHCR, WHO, ILO", {"Ask UNHCR, WHO, ILO": "Frag UNHCR, WHO, IAO"}, "Frag UNHCR, WHO, IAO", "de"),
        ("WHO", {"WHO": "OMS"}, "OMS", "fr"),
        ("Use ISO IEC PDF files", {"Use ISO IEC PDF files": "ISO IEC PDF nutzen"}, "ISO IEC PDF nutzen", "de"),
        (
            "Please NEVER OPEN THIS today",
            {"Please never open this today": "Heute bitte dies nie öffnen", "never open this": "dies nie öffnen"},
            "Heute bitte DIES NIE ÖFFNEN",
            "de",
        ),
    ],
)
def test_capitals_are_translated_in_normal_case(line, script, expected, target_language):
    search = ScriptedSearch(script, ("en", target_language))
    assert (
        create_translator(search, InlineTagCheck(), CapitalsCheck(search.direction, count_subwords))(line) == expected
    )


@pytest.mark.parametrize(
    ("line", "script", "expected"),
    [
        ("PLEASE SIGN IN", {"PLEASE SIGN IN": "BITTE REIN", "PLEASE ANMELDEN": "BITTE ANMELDEN"}, "BITTE ANMELDEN"),
        (
            "Now sign in.",
            {"Now sign in.": "Rein.", "Now anmelden.": "Rein.", "Now 21.": "21 jetzt."},
            "Anmelden jetzt.",
        ),
    ],
)
def test_term_repair_keeps_the_case_of_the_sentence(line, script, expected):
    search = ScriptedSearch(script)
    check = TermCheck(Glossary(search.direction, [("sign in", "anmelden")]), search.direction)
    assert create_translator(search, check)(line) == expected


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_real_model_gets_normal_case(toy, family):
    translator = Translator(toy(family, trained=True))
    assert translator("SMALL DOG SEES HERE.") == translator("Small dog sees here.").upper()
