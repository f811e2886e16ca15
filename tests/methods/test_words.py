import random
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_lowres import Translator, compare, export, push, run
from hf_lowres.lexicon.terminology.glossary import Glossary
from hf_lowres.lexicon.terminology.inline_terms import add_inline_terms, annotate_terms
from hf_lowres.lexicon.terminology.rare_words import (
    ReplacementCandidate,
    choose_candidate,
    find_replacements,
    replace_rare_words,
)
from hf_lowres.lexicon.terminology.untranslated_words import replace_untranslated_words, select_usable_entries
from hf_lowres.models.manifest import RARE_WORDS_FILE
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.text.languages import Direction

from fixtures import toys

EN_DE = Direction("en", "de")
JA_ZH = Direction("ja", "zh")
FAST_OPTIONS = {"src": "en", "tgt": "de", "clean": False, "training.learning_rate": 5e-3, "training.batch_tokens": 400}
_TERM = re.compile(r"\[([^|]+) \| ([^]]+)\]")


def test_annotate_terms_inserts_translation_after_source_term():
    assert annotate_terms("a red dog", [(2, 5, "rot"), (6, 9, "Hund")]) == "a [red | rot] [dog | Hund]"


@settings(max_examples=5)
@given(st.integers(0, 1000), st.sampled_from([0.2, 0.8]))
def test_add_inline_terms_uses_base_forms_at_requested_ratio(seed, ratio):
    pairs = [(source, target.replace("klein Hund", "kleiner Hund")) for source, target in toys.TRAIN]
    annotated_sources = add_inline_terms(*zip(*pairs, strict=True), EN_DE, ratio, seed)
    assert [_TERM.sub(r"\1", sentence) for sentence in annotated_sources] == [source for source, _ in pairs]
    assert sum("|" in sentence for sentence in annotated_sources) / len(annotated_sources) == pytest.approx(
        ratio, abs=0.07
    )
    single_word_terms = {
        term for sentence in annotated_sources for term in _TERM.findall(sentence) if " " not in term[0]
    }
    assert len(single_word_terms) >= 10
    assert single_word_terms <= set(toys.LEXICON.items())


def test_terminology_model_follows_glossary_given_at_inference(toy, hub):
    generator = random.Random(0)
    short_pairs = [(source, target) for source, target in toys.TRAIN if source.count(" ") < 2 and "tree" not in source]
    short_pairs += [pair for pair in short_pairs if "house" in pair[0]] * 3
    pairs = [
        (source, target.replace("Haus", generator.choice(["Haus", "Baum"]))) for source, target in short_pairs * 10
    ]
    recipe_keys = {
        "train": toys.write_tsv("train.tsv", pairs),
        "glossary": toys.write_tsv("terms.tsv", [("house", "Baum")]),
    }
    recipe_keys |= {"dev": toys.write_tsv("dev.tsv", toys.UNSEEN), "test": toys.write_tsv("t.tsv", [("dog.", "Hund.")])}
    result = run(
        "terminology",
        FAST_OPTIONS | recipe_keys | {"training.max_steps": 500, "training.eval_strategy": "no"},
        model=toy("marian"),
        push="me/terms",
    )
    sources = sorted({source for source, _ in short_pairs if "house" in source})
    for glossary, expected_word, other_word in ((None, "Baum", "Haus"), ({"house": "Haus"}, "Haus", "Baum")):
        translator = Translator(result.model, glossary=glossary)
        # The pairs use either word half the time, so only the inline term determines the output.
        assert all(expected_word in hypothesis and other_word not in hypothesis for hypothesis in translator(sources))
        assert translator.events["terms_annotated"] == len(sources) > 3 * translator.events["terms_pieced"]

    assert "glossary.json" not in hub.repos["me/terms"].files
    assert b"not in this repo" in hub.repos["me/terms"].files["README.md"]
    push(result.folder, "me/terms", word_lists=True)
    assert "glossary.json" in hub.repos["me/terms"].files


def test_glossary_is_saved_when_initial_model_is_selected(toy):
    recipe_keys = {
        "train": toys.write_tsv("train.tsv", toys.TRAIN),
        "training.max_steps": 2,
        "training.learning_rate": 0.5,
    }
    result = run(
        "finetune",
        FAST_OPTIONS | recipe_keys,
        model=toy(trained=True),
        glossary=toys.write_tsv("t.tsv", [("dog", "Köter")]),
    )
    assert "starting model won" in result.metrics["notes"][0]
    assert "terms" in result.metrics["test"][0]["after"]
    for model in (result.model, export(result.model, "exported", "ctranslate2")):
        assert "Köter" in Translator(model)("red dog sees.")
    assert Translator(result.model, word_lists=False)("red dog sees.") == "rot Hund sieht."
    test = toys.write_tsv("test.tsv", [("red dog sees.", "rot Köter sieht.")])
    assert [
        system["term_accuracy"] for system in compare([toy(trained=True), result.model], test)["test"][0]["systems"]
    ] == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [((40, 0.6), (30, 0.9), "first"), ((39, 0.6), (30, 0.9), "second"), ((39, 0.8), (30, 0.9), "first")],
)
def test_choose_candidate_compares_count_then_similarity_then_count(first, second, expected):
    assert (
        choose_candidate(ReplacementCandidate("first", *first), ReplacementCandidate("second", *second)).word
        == expected
    )


def _create_topic_sentences(count):
    """Return `count` sentences, each drawn from one of ten disjoint topics of four words."""
    generator = random.Random(0)
    topics = [[f"{letter}{other}x" for other in "abcd"] for letter in "abcdefghij"]
    return [" ".join(generator.sample(generator.choice(topics), 4)) for _ in range(count)]


def test_replace_rare_words_skips_names_numbers_and_glossary_terms():
    monolingual_sentences = [
        line.replace("aax", word) for word in ("puppy", "Rex", "42") for line in _create_topic_sentences(300)
    ]
    replacements, count = find_replacements(
        [*_create_topic_sentences(300), "puppy Rex 42"], monolingual_sentences, EN_DE, 3, 0.5, 0
    )
    assert count == 1
    assert re.fullmatch(
        "a a.x, Rex, 42 and Puppy", replace_rare_words("a puppy, Rex, 42 and Puppy", replacements, None)
    )
    assert (
        replace_rare_words("a puppy farm", replacements, Glossary(EN_DE, [("puppy farm", "Zucht")])) == "a puppy farm"
    )


@pytest.mark.parametrize(
    ("source", "hypothesis", "expected"),
    [
        ("The printer is slow.", "Der Printer ist langsam.", "Der Drucker ist langsam."),
        ("The printer is slow.", "Der Drucker (printer) ist langsam.", None),
        ("Ask Mr Printer.", "Frag Herrn Printer.", None),
        ("Printer called.", "Printer rief an.", None),
        ("The gift was poison.", "Das Präsent war Gift.", None),
        ("Open %(printer)s.", "Öffne %(printer)s.", None),
        ("The server will die.", "Der Server will die Ruhe.", None),
        ("Use the printer queue.", "Nimm die printer queue.", None),
    ],
)
def test_replace_untranslated_words_changes_only_copied_words(source, hypothesis, expected):
    entries = [("printer", "Drucker"), ("server", "Kellner"), ("server", "Server"), ("die", "sterben")]
    entries += [("gift", "Geschenk"), ("poison", "Gift")]
    dictionary = select_usable_entries(entries, ["Ich sehe die Katze."], EN_DE)
    glossary = Glossary(EN_DE, [("printer queue",) * 2])
    assert replace_untranslated_words(source, hypothesis, dictionary, glossary) == (expected or hypothesis)


def test_word_replacement_supports_scripts_without_spaces():
    assert (
        replace_untranslated_words(
            "プリンタが遅い", "プリンタ很慢", select_usable_entries([("プリンタ", "打印机")], [], JA_ZH), None
        )
        == "打印机很慢"
    )
    assert (
        replace_rare_words("会社員の会社", Glossary(JA_ZH, [("会社", "企業"), ("会社員", "会社員")]), None)
        == "会社員の企業"
    )


def test_vocabulary_recipe_saves_rare_word_list_and_dictionary(toy):
    def leave_tree_untranslated(pairs):
        return [(source, target.replace("Baum", "tree")) for source, target in pairs]

    trainer = toys.create_trainer(
        toy(trained=True), data=leave_tree_untranslated(toys.TRAIN), max_steps=100, learning_rate=3e-3
    )
    trainer.train()
    trainer.save_model("start")
    pairs_without_tree = [pair for pair in toys.TRAIN if "tree" not in pair[0]]
    Path("text.en").write_text(
        "\n".join(sentence.replace("dog", "puppy") for sentence, _ in toys.TRAIN[:560]), encoding="utf-8"
    )
    recipe_keys = {
        "train": toys.write_tsv("in.tsv", pairs_without_tree[:100]),
        "general": toys.write_tsv("out.tsv", pairs_without_tree[100:]),
    }
    recipe_keys |= {
        "dev": toys.write_tsv("dev.tsv", toys.UNSEEN),
        "dictionary": toys.write_tsv("d.tsv", [("tree", "Baum")]),
    }
    recipe_keys |= {
        "mono_src": "text.en",
        "stages.rare.similarity": 0,
        "stages.rare.fewest": 1,
        "training.max_steps": 2,
    }
    result = run("vocabulary", FAST_OPTIONS | recipe_keys | {"training.learning_rate": 1e-5}, model="start")
    translator = Translator(result.model)
    assert translator("red house tree.") == "rot Haus Baum."
    assert translator.events["dictionary"] == 1
    assert result.metrics["stages"][1]["words"] >= 1


def test_training_discards_rare_word_list_unless_requested(toy):
    model = LoadedModel.load(toy(trained=True))
    model.spec.manifest = model.spec.manifest.with_component(
        RARE_WORDS_FILE, Glossary(EN_DE, [("water", "tree")]).to_bytes()
    )
    for keep_rare_words, source in ((True, "red tree."), (False, "red water.")):
        trainer = toys.create_trainer(model, data=[("red water.", "rot Wasser.")], rare_words=keep_rare_words)
        assert trainer.translation_tokenizer.decode([trainer.tasks[0].sources[0]]) == [source]
    assert not model.spec.manifest.parts
