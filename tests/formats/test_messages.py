import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres.decoding.messages import is_failure, translate_messages
from hf_lowres.formats.access_keys import AccessKeyDetector, remove_access_key
from hf_lowres.formats.columns import separate_columns
from hf_lowres.formats.document import Message
from hf_lowres.formats.icu_variants import MAX_EXPANSION_CHARACTERS, IcuTemplate
from hf_lowres.formats.locales import Locales
from hf_lowres.formats.wrapping import unwrap_lines
from hf_lowres.text.icu import IcuError
from hf_lowres.text.languages import Direction


def translate_message(translator, text, n_best=1):
    locales = Locales(Direction(translator.src_lang, translator.tgt_lang), translator.tgt_lang)
    return translate_messages(translator, [Message(1, text)], locales, n_best)[0]


CATS = "{n, plural, one {# cat} other {# cats}}"


@pytest.mark.parametrize(
    ("language", "source", "expected"),
    [
        ("de", f"I see {CATS}.", "{n, plural, one {I SEE # CAT.} other {I SEE # CATS.}}"),
        ("ru", CATS, "{n, plural, one {# CAT} few {# CATS} many {# CATS} other {# CATS}}"),
        ("ja", CATS, "{n, plural, other {# CATS}}"),
        ("qaa", CATS, "{n, plural, one {# CAT} other {# CATS}}"),
        (
            "pl",
            "{n, plural, =0 {none} one {a cat} other {# cats}}",
            "{n, plural, =0 {NONE} one {A CAT} few {# CATS} many {# CATS} other {# CATS}}",
        ),
        (
            "ru",
            "{n, plural, one {a cat} other {# cats}}",
            "{n, plural, =1 {A CAT} one {# CATS} few {# CATS} many {# CATS} other {# CATS}}",
        ),
        (
            "fr",
            "{n, selectordinal, one {#st} two {#nd} few {#rd} other {#th}}",
            "{n, selectordinal, one {#ST} other {#TH}}",
        ),
        (
            "de",
            "{who, select, female {she} other {they}} left on {day, date, short}",
            "{who, select, female {SHE LEFT ON {day, date, short}} other {THEY LEFT ON {day, date, short}}}",
        ),
        (
            "ja",
            "{n, plural, other {# for}} {who, select, other {all}}",
            "{n, plural, other {{who, select, other {{n, number} FOR ALL}}}}",
        ),
        ("ja", "#7: {n, plural, offset:1 other {# '{a}'}}", "{n, plural, offset:1 other {'#'7: # '{a}'}}"),
    ],
)
def test_icu_message_gets_branches_of_target_language(make_translator, language, source, expected):
    assert translate_message(make_translator(target=language), source).text == expected


def test_icu_branches_are_whole_sentences_with_sample_counts(make_translator):
    translator = make_translator(target="cs")
    translate_message(translator, f"I see {CATS}.")
    assert translator.segments == ["I see 1 cat.", "I see 2 cats.", "I see {0} cats.", "I see 21 cats."]


def test_icu_translation_escapes_apostrophe_before_argument(make_translator):
    translator = make_translator(lambda text: "c'est l'{0}", "fr")
    result = translate_message(translator, "{g, select, other {it is {name}}}")
    assert result.text == "{g, select, other {c'est l''{name}}}"


def test_icu_alternatives_are_whole_messages(make_translator):
    result = translate_message(make_translator(), CATS, n_best=2)
    assert result.alternatives == ("{n, plural, one {# CAT!} other {# CATS!}}",)


def test_icu_result_has_flags_of_any_branch(make_translator):
    assert translate_message(make_translator(), "{g, select, a {doubtful} other {fine}}").flags == ("number",)


def test_invalid_icu_message_is_unchanged_and_flagged(make_translator, messages):
    result = translate_message(make_translator(), CATS[:-1])
    assert (result.text, result.flags) == (CATS[:-1], ("placeholder",))
    assert "line 1 is not translated: expected a key" in messages.text


def test_icu_message_fails_if_argument_is_lost(make_translator):
    assert is_failure(translate_message(make_translator(lambda text: "nothing"), CATS))


@pytest.mark.parametrize("text", [CATS * 12, "{g, select, other {a}}" * 21, "x" * MAX_EXPANSION_CHARACTERS + CATS * 2])
def test_icu_expansion_is_limited(text):
    with pytest.raises(IcuError):
        IcuTemplate(text, Locales(Direction("en", "ar"), "ar"))


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("_Print", "Print"),
        ("Pre_view page", "Preview page"),
        ("Save _as...", "Save as..."),
        ("E&xit", "Exit"),
        ("Drag && &drop", "Drag & drop"),
        ("Don't _save %(file_name)s", "Don't save %(file_name)s"),
        ("印刷(&P)...", "印刷..."),
    ],
)
def test_access_key_is_removed(label, expected):
    assert remove_access_key(label, AccessKeyDetector(["_Open", label])).text == expected


@pytest.mark.parametrize(
    "text",
    [
        "Invalid user_name",
        "max_size",
        "Set LC_ALL first",
        "Page_Down",
        "Call _exit() now",
        "Missing field '_id'",
        "This is _very_ important",
        "R&D budget",
        "Salt & pepper",
        "Johnson&Johnson",
        "Fish &amp; chips",
        "See https://example.org/?a=1&b=2",
        "Drag&drop",
    ],
)
def test_access_key_is_not_found_in_other_text(text):
    assert AccessKeyDetector(["_Open", "&Close", "Drag it and drop it", text]).find_marker(text) is None


@pytest.mark.parametrize(
    ("label", "translation", "expected"),
    [
        ("_Print", "Nur Papier", "Nur _Papier"),
        ("_Open", "Dokument", "D_okument"),
        ("_Quit", "%s beenden", "%s _beenden"),
        ("&Open", "Открыть", "&Открыть"),
        ("&Open...", "開く...", "開く(&O)..."),
        ("&Cut and paste", "Cut & Paste", "&Cut && Paste"),
    ],
)
def test_access_key_is_inserted_once(label, translation, expected):
    assert remove_access_key(label, AccessKeyDetector([label])).restore(translation) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The key is not\nin the lock.", "The key is not in the lock."),
        ("Please ask\nthe owner.\n\nThank you.", "Please ask the owner.\n\nThank you."),
        ("A well-\nknown fact.", "A well-known fact."),
        (
            "The backup of this computer was sent to\nBerlin last week, with all documents.",
            "The backup of this computer was sent to Berlin last week, with all documents.",
        ),
        (
            "  -a   show all the\n       hidden files\n  -b   be brief",
            "  -a   show all the hidden files\n  -b   be brief",
        ),
        ("ファイルが見つからないため、\n保存できません。", "ファイルが見つからないため、保存できません。"),
    ],
)
def test_unwrap_joins_lines_of_sentence(text, expected):
    assert unwrap_lines(text).text == expected


@pytest.mark.parametrize(
    "text",
    [
        "It failed.\ntry again.",
        "Choose one\n- apples\n- pears",
        "File name: %s\nfile size: %d",
        "red\ngreen\nblue",
        "Could not connect to the remote server\nCheck your network settings",
        "The upload has failed\nTry again.",
        "Disk full\nFree some space and try again.",
        "-q, --quiet\n        print nothing at all",
    ],
)
def test_unwrap_keeps_deliberate_line_breaks(text):
    assert unwrap_lines(text).text == text


@pytest.mark.parametrize(
    ("translation", "expected"),
    [
        ("Der Schlüssel steckt nicht im Schloss.", "Der Schlüssel steckt\n  nicht im Schloss."),
        ('Siehe <a href="x" title="a b c d e f">', 'Siehe\n  <a href="x" title="a b c d e f">'),
        ("鍵が錠に入っていません。", "鍵が錠に入って\n  いません。"),
    ],
)
def test_translation_is_wrapped_like_source(translation, expected):
    assert unwrap_lines("The key is not\n  in the lock.").restore(translation) == expected


@given(st.lists(st.sampled_from(["word", "Name", " ", "   ", "\n", ".", ",", "- ", "%s", "日本"]), max_size=40))
def test_wrapping_changes_only_whitespace(words):
    text = "".join(words).strip()
    rewrite = unwrap_lines(text).then(separate_columns)
    assert "".join(rewrite.restore(rewrite.text).split()) == "".join(text.split())


def test_columns_keep_gaps_and_option_names(make_translator):
    translator = make_translator()
    result = translate_message(translator, "  -a, --all  list files    now\n")
    assert translator.segments == ["<x1/>  \tlist files    \tnow"]
    assert result.text == "  -a, --all  LIST FILES    NOW\n"
