import json
from itertools import pairwise
from pathlib import Path
from unittest.mock import ANY

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import Translator, UserError, compare, inspect
from hf_lowres.decoding.checks.masking import MaskedSentence, Span
from hf_lowres.lexicon.terminology.glossary import Glossary
from hf_lowres.lexicon.terminology.inflection import contains_term
from hf_lowres.text.languages import Direction

from fixtures import toys

EN_DE = Direction("en", "de")


def find_term_matches(entries, sentence, direction=EN_DE):
    return [
        (sentence[term.start : term.end], *term.targets) for term in Glossary(direction, entries).find_terms(sentence)
    ]


def test_find_terms_prefers_longest_match_of_whole_words():
    entries = [("heart", "Herz"), ("heart attack", "Herzinfarkt"), ("attack risk factor", "Risiko"), ("art", "Kunst")]
    assert find_term_matches(entries, "A heart-attack, at heart.") == [
        ("heart-attack", "Herzinfarkt"),
        ("heart", "Herz"),
    ]
    assert find_term_matches(entries, "heart attack risk factor") == [
        ("heart", "Herz"),
        ("attack risk factor", "Risiko"),
    ]


def test_find_terms_is_case_sensitive_only_for_acronyms_and_names():
    entries = [("WHO", "WHO"), ("Turkey", "Türkei"), ("it", "es"), ("Active Cases", "Fälle")]
    entries += [("mask", "Maske"), ("ward", "Station")]
    assert find_term_matches(entries, "Who fed the turkey in IT?") == []
    assert [match[0] for match in find_term_matches(entries, "It is the WHO on active cases in Turkey.")] == [
        "It", "WHO", "active cases", "Turkey",
    ]  # fmt: skip
    assert len(find_term_matches(entries, "TURKEY SAID IT")) == 2
    assert find_term_matches([("Invoice", "Rechnung"), ("Windows", "Windows")], "an invoice for windows") == [
        ("invoice", "Rechnung")
    ]


def test_find_terms_handles_duplicates_alternatives_symbols_and_empty_entries():
    entries = [("mask", "Maske"), ("mask", "Mundschutz; Maske"), ("C++", "C++"), ("a.*", "b"), ("", "x"), ("use", "")]
    assert find_term_matches(entries, "use a mask in C++, not C, at https://x.org/mask {mask}") == [
        ("mask", "Maske", "Mundschutz"),
        ("C++", "C++"),
    ]


@pytest.mark.parametrize(
    ("code", "term", "sentence", "count"),
    [
        ("ko", "환자", "환자가 환자복을", 1),
        ("ar", "مستشفى", "في المستشفى", 1),
        ("tr", "ilaç", "İlaç", 1),
        ("ja", "ガス", "カ\u3099ス", 1),
        ("ja", "USB", "ＵＳＢを", 1),
        ("ja", "ログ", "プログラムとログとログイン", 1),
        ("en", "file", "file_name, file.txt and the file's name", 1),
        ("en", "can", "can't", 0),
        ("en", "face mask", "face - mask", 0),
        ("en", "mask; visor", "a mask or visor", 2),
    ],
)
def test_find_terms_respects_word_boundaries_and_clitics(code, term, sentence, count):
    assert find_term_matches([(term, "F&amp;E")], sentence, Direction(code, "de"))[:1] == [(ANY, "F&amp;E")][:count]
    assert len(find_term_matches([(term, "x")], sentence, Direction(code, "de"))) == count


def test_masked_sentence_uses_target_language_spacing():
    def mask_terms(direction, entries, sentence):
        terms = Glossary(direction, entries).find_terms(sentence)
        return MaskedSentence(sentence, [Span(term.start, term.end, term.targets[0]) for term in terms], direction.tgt)

    english = mask_terms(Direction("ja", "en"), [("東京", "Tokyo"), ("病院", "hospital")], "東京病院に行く")
    assert english.restore("Go to 21.") == "Go to Tokyo hospital."
    assert english.create_piecewise_attempt().assemble(["go"]) == "Tokyo hospital go"
    japanese = mask_terms(Direction("en", "ja"), [("server", "サーバー")], "a server b")
    assert japanese.restore("あ 21 あ") == "あサーバーあ"


def test_find_terms_supports_scripts_without_spaces():
    entries = [("東京", "东京"), ("東京大学", "东京大学"), ("USB", "USB")]
    assert find_term_matches(entries, "東京大学はUSBを東京で", Direction("ja", "zh")) == [
        entries[1],
        entries[2],
        entries[0],
    ]


@pytest.mark.parametrize(
    ("term", "sentence", "code", "expected"),
    [
        ("aktueller Fall", "die aktuellen Fälle", "de", True),
        ("Maske", "zwei Schutzmasken", "de", True),
        ("Tür", "an den Haustüren", "de", True),
        ("Konto", "zwei Konten", "de", True),
        ("Konto", "der Kontakt", "de", False),
        ("Datei", "die Daten in {datei}", "de", False),
        ("Rate", "die Strategie", "de", False),
        ("city", "two cities", "en", True),
        ("mode", "a model", "en", False),
        ("база данных", "в базе данных", "ru", True),
        ("ışık", "Işıklar", "tr", True),
        ("ملف", "افتح الملف", "ar", True),
        ("약", "약을 먹다", "ko", True),
        ("약", "약속", "ko", False),
        ("bán", "bạn", "vi", False),
        ("kitabu", "kitabuni", "sw", True),
        ("\u0301", "x", "de", False),
        ("action", "a transaction", "en", False),
        ("kočka", "vidím kočky", "cs", True),
        ("cas actif", "des cas actifs", "fr", True),
        ("WHO", "who knows", "en", False),
        ("COVID-19", "COVID-190", "fr", False),
        ("C++", "in C", "de", False),
        ("东京", "在东京的", "zh", True),
    ],
)
def test_contains_term_matches_inflected_forms(term, sentence, code, expected):
    assert contains_term(term, sentence, code) == expected


@given(st.lists(st.text("ab A.(*東", max_size=5), max_size=8), st.text("ab A.(*東", max_size=30))
def test_find_terms_returns_disjoint_terms_that_match_themselves(sources, sentence):
    terms = Glossary(EN_DE, [(source, source) for source in sources]).find_terms(sentence)
    assert all(term.end <= next_term.start for term, next_term in pairwise(terms))
    assert all(contains_term(term.targets[0], term.targets[0], "de") for term in terms)


def test_translator_enforces_terms_and_keeps_other_translations(toy):
    model = toy(trained=True)
    lines = [source for source, _ in toys.UNSEEN] + ["dog", "red dog %s here."]
    translator = Translator(model, glossary={"dog": "Baum", "water": "Ŋ-42", "cat": ["Tier", "Katze"]})
    for line, unconstrained, constrained in zip(lines, Translator(model)(lines), translator(lines), strict=True):
        assert ("Ŋ-42" in constrained) == ("water" in line)
        if "dog" in line:
            assert "Baum" in constrained
        elif "water" not in line and "Katze" in unconstrained:
            assert constrained == unconstrained
    assert "%s" in constrained
    assert translator.events["terms_pieced"] + translator.events["terms_masked"] > 0


def test_term_accuracy_counts_only_terms_in_the_reference():
    test = toys.write_tsv("test.tsv", [("red dog.", "rot Hund."), ("dog here.", "Hunde hier."), ("a dog.", "Tier.")])
    Path("hypotheses.txt").write_text("rot Hund.\nKöter hier.\nKöter.\n", encoding="utf-8")
    scores = compare([], test, hypotheses="hypotheses.txt", src_lang="en", tgt_lang="de", glossary={"dog": "Hund"})
    assert [scores["test"][0]["systems"][0][key] for key in ("terms", "term_accuracy")] == [2, 0.5]


def test_inspect_reports_contradicted_terms():
    data = toys.write_tsv("pairs.tsv", toys.TRAIN)
    terms = toys.write_tsv("terms.tsv", [("dog", "Köter"), ("cat", "Katze")])
    (term,) = inspect(data, "en", "de", glossary=terms)["contradicted_terms"]
    assert term["term"] == "dog"
    assert term["without"] == term["pairs"]
    assert term["pairs"] > 100
    assert "Hund" in term["example"]["target"]


def test_glossary_read_rejects_other_languages():
    english = "the weather, a washing machine, the driving licence, our railway station, the health insurance card"
    french = "le bulletin météo, une machine à laver, le permis de conduire, notre gare, la carte d'assurance maladie"
    rows = list(zip(english.split(", "), french.split(", "), strict=True)) * 2
    with pytest.raises(UserError, match=r"target terms of .* look like French"):
        Glossary.read(toys.write_tsv("terms.tsv", rows), EN_DE)
    with pytest.raises(UserError, match="must be for en-de"):
        Glossary.read(toys.write_tsv("named.tsv", [("en", "fr"), ("dog", "chien")]), EN_DE)


def test_translate_and_evaluate_commands_accept_a_glossary(toy):
    terms = toys.write_tsv("terms.tsv", [("dog", "Köter"), ("cat", "")])
    model = toy(trained=True)
    process = toys.run_cli("translate", model, "--glossary", terms, stdin="red dog.\n")
    assert "Köter" in process.stdout
    assert "Dropped 1 glossary entries" in process.stderr
    process = toys.run_cli("translate", model, "--glossary", terms, "-o", terms, stdin="red dog.\n")
    assert process.returncode == 2
    assert Path(terms).read_text(encoding="utf-8").startswith("dog")
    test = toys.write_tsv("test.tsv", [("red dog.", "rot Köter.")])
    scores = json.loads(toys.run_cli("evaluate", model, "--test", test, "--glossary", terms, "--json").stdout)
    assert scores["test"][0]["systems"][0]["term_accuracy"] == 1
