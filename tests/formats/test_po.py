from pathlib import Path

import polib
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import UserError
from hf_lowres.text.po import format_field, parse_po

from fixtures import tables


def make_header(*fields):
    lines = "".join(f'"{field}\\n"\n' for field in ("Content-Type: text/plain; charset=UTF-8", *fields))
    return f'msgid ""\nmsgstr ""\n{lines}'


def make_entry(source, translation="", comments=""):
    return f'\n{comments}msgid "{polib.escape(source)}"\nmsgstr "{translation}"\n'


def make_plural(singular, plural, forms=("", ""), flag="c-format"):
    lines = "".join(f'msgstr[{index}] "{form}"\n' for index, form in enumerate(forms))
    return f'\n#, {flag}\nmsgid "{singular}"\nmsgid_plural "{plural}"\n{lines}'


def list_translations(text):
    return [entry.msgstr or list(entry.msgstr_plural.values()) for entry in polib.pofile(text)]


TEMPLATE = make_header()
GERMAN = make_header("Language: de", "Plural-Forms: nplurals=2; plural=(n != 1);")
REVIEWED = (
    "# Copyright\n#\n"
    + GERMAN
    + '\n#  odd   spacing\n#. hint\n#: a.c:1 b.c:2\n#, no-wrap\nmsgid ""\n"Sa"\n"ve"\nmsgstr   "Sichern"\n'
    + '\n#. why\n#: c.c:3\n#~| msgid "Quit it"\n#~ msgid "Quit"\n#~ msgstr "Beenden"\n\n# the end\n'
)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_po_without_gaps_is_written_unchanged(translate, newline):
    content = REVIEWED.replace("\n", newline)
    assert translate("a.po", content) == content


@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=200))
def test_format_field_round_trips(value):
    content = "\n".join(['msgid "a"', *format_field("msgstr", value)]).encode()
    assert parse_po(content, "a.po").entries[0].values["msgstr"] == value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('msgid "a"\nmsgstr "b\n', "syntax error on line 2"),
        ('msgid "a"\nmsgid "b"\nmsgstr ""\n', "syntax error on line 2"),
        ('msgid "a"\nmsgstr[0] ""\n', "syntax error on line 2"),
        ('msgid "a"\n', "line 1 has no msgstr"),
        ("", "it has no msgid"),
        ('msgid "a"\nmsgstr ""\n\nmsgid "a"\nmsgstr ""\n', "line 4: the message is already defined on line 1"),
    ],
)
def test_po_rejects_invalid_syntax(translate, content, cause):
    with pytest.raises(UserError, match=cause):
        translate("a.po", content)


def test_po_in_legacy_charset_becomes_utf8(translate):
    content = GERMAN.replace("UTF-8", "ISO-8859-1") + make_entry("Green", "Grün")
    assert translate("a.po", content.encode("latin-1")) == GERMAN + make_entry("Green", "Grün")


def test_merge_keeps_existing_entries_and_adds_new_ones_in_order(translate):
    tables.write_file(
        "de.po", GERMAN + make_entry("Open", "Öffnen", "# checked\n#: old.c:1\n") + make_entry("Gone", "Weg")
    )
    template = (
        TEMPLATE + make_entry("First") + make_entry("Open", comments="#. verb\n#: new.c:2\n") + make_entry("Next")
    )
    assert translate("a.pot", template, output="de.po") == (
        GERMAN
        + make_entry("First", "FIRST", "#, fuzzy\n")
        + make_entry("Open", "Öffnen", "# checked\n#. verb\n#: new.c:2\n")
        + make_entry("Next", "NEXT", "#, fuzzy\n")
        + make_entry("Gone", "Weg")
    )


def test_merge_is_idempotent(translate, make_translator):
    template = TEMPLATE + make_entry("A doubtful text", comments="#: a.c:1\n") + make_plural("%d cat", "%d cats")
    first_output = translate("a.pot", template, output="de.po")
    translator = make_translator()
    assert translate("a.pot", template, translator, "de.po") == first_output
    assert translator.segments == []


def test_merge_distinguishes_contexts(translate):
    tables.write_file("de.po", GERMAN + make_entry("Open", "Offen", 'msgctxt "state"\n'))
    assert list_translations(translate("a.pot", make_entry("Open"), output="de.po")) == ["OPEN", "Offen"]


def test_merge_reactivates_obsolete_entry(translate):
    tables.write_file("de.po", REVIEWED)
    output = translate("a.pot", TEMPLATE + make_entry("Quit"), output="de.po")
    assert output == REVIEWED.replace("#~|", "#|").replace("#~ ", "")


def test_merge_prefers_output_and_fills_it_from_input(translate):
    tables.write_file("de.po", GERMAN + make_entry("Yes", "Ja") + make_entry("No"))
    output = translate("a.po", GERMAN + make_entry("Yes", "Jawohl") + make_entry("No", "Nein"), output="de.po")
    assert output == GERMAN + make_entry("Yes", "Ja", '# previous msgstr "Jawohl"\n') + make_entry("No", "Nein")


def test_merge_marks_reworded_plural_as_fuzzy(translate):
    forms = ("%d Kuh", "%d Kühe")
    tables.write_file("de.po", GERMAN + make_plural("%d cow", "%d cowz", forms))
    output = translate("a.pot", make_plural("%d cow", "%d cows"), output="de.po")
    assert output == GERMAN + make_plural("%d cow", "%d cows", forms, "fuzzy, c-format")


def test_merge_keeps_incompatible_translation_as_comment(translate):
    tables.write_file("de.po", GERMAN + make_entry("%d cow", "%d Kuh"))
    output = translate("a.pot", make_plural("%d cow", "%d cows"), output="de.po")
    assert '# previous msgstr "%d Kuh"' in output
    assert list_translations(output) == [["%d COW", "%d COWS"]]


def test_po_is_updated_in_place(translate):
    output = translate("de.po", GERMAN + make_entry("Yes", "Ja") + make_entry("No"), output="de.po")
    assert list_translations(output) == ["Ja", "NO"]


@pytest.mark.parametrize(
    ("existing", "cause"),
    [
        ("Dear diary\n", "not a valid gettext catalog"),
        ("# A heading\n", "not a valid gettext catalog"),
        (make_header("Language: fr"), "into fr, but the model is set to en-de"),
        (make_header("Language-Team: Italian <it@example.org>"), "into Italian"),
        (make_header("X-Poedit-Language: Polish"), "into Polish"),
        (make_entry("a", "Le fichier ne peut pas être enregistré parce que le disque est plein."), "into fr"),
    ],
)
def test_merge_refuses_other_format_or_language(translate, existing, cause):
    tables.write_file("out.po", existing)
    with pytest.raises(UserError, match=cause):
        translate("a.pot", make_entry("Open"), output="out.po")
    assert Path("out.po").read_text(encoding="utf-8") == existing


def test_po_refuses_input_of_other_language(translate):
    with pytest.raises(UserError, match="into fr, but the model is set to en-de"):
        translate("a.po", make_header("Language: fr") + make_entry("Open"), output="out.po")
    assert not Path("out.po").exists()


@pytest.mark.parametrize("team", ["LANGUAGE <LL@li.org>", "none", "Dev", "English", "German <de@example.org>"])
def test_po_accepts_team_that_names_no_other_language(translate, team):
    assert list_translations(translate("a.pot", make_header(f"Language-Team: {team}") + make_entry("a"))) == ["A"]


@pytest.mark.parametrize(
    ("model_language", "option", "output", "expected"),
    [
        ("pt", "pt-BR", "out.po", "pt_BR"),
        ("pt", None, "pt_BR.po", "pt_BR"),
        ("pt", None, "pt_PT/LC_MESSAGES/app.po", "pt_PT"),
        ("pt", "Portuguese", "out.po", "pt"),
        ("zh-Hant", None, "out.po", "zh_TW"),
        ("sr-Latn", None, "out.po", "sr@latin"),
        ("es", "es_XX", "out.po", "es"),
    ],
)
def test_po_header_keeps_region(translate, make_translator, model_language, option, output, expected):
    text = translate("a.pot", make_entry("a"), make_translator(target=model_language), output, target_language=option)
    assert polib.pofile(text).metadata["Language"] == expected


def test_po_refuses_other_region(translate, make_translator):
    with pytest.raises(UserError, match="into pt_PT, but the model is set to en-pt-BR"):
        translate("a.po", make_header("Language: pt_PT"), make_translator(target="pt"), target_language="pt_BR")


def test_po_leaves_translator_credits_empty(translate):
    content = make_entry("translator-credits") + make_entry("Your names", comments='msgctxt "NAME OF TRANSLATORS"\n')
    assert list_translations(translate("a.pot", content)) == [[], []]


def test_po_notes_flagged_entry(translate, messages):
    output = translate("a.po", GERMAN + make_entry("Fine") + make_entry("A doubtful text", comments="#: a.c:1\n"))
    assert [entry.tcomment for entry in polib.pofile(output)] == ["", "hf-lowres: Check this translation: number"]
    assert "Review line 10:" in messages.text


@pytest.mark.parametrize(
    ("language", "singular", "expected_segments"),
    [
        ("de", "One cat", ["One cat", "21 cats"]),
        ("ru", "%d cat", ["1 cat", "22 cats", "25 cats"]),
        ("ru", "One cat", ["21 cats", "22 cats", "25 cats"]),
        ("ja", "%d cat", ["21 cats"]),
    ],
)
def test_plural_forms_are_translated_with_sample_counts(
    translate, make_translator, language, singular, expected_segments
):
    translator = make_translator(target=language)
    output = translate("a.pot", make_plural(singular, "%d cats"), translator)
    assert translator.segments == expected_segments
    assert list_translations(output)[0][-1] == "%d CATS"


@pytest.mark.parametrize("count", ["%1", "%(total)d", "{count}"])
def test_plural_count_is_recognized_in_other_syntaxes(translate, make_translator, count):
    translator = make_translator(target="ja")
    translate("a.pot", make_plural("A cat", f"{count} cats", flag="no-wrap"), translator)
    assert translator.segments == ["21 cats"]


def test_plural_form_falls_back_to_placeholder_if_count_is_spelled_out(translate, make_translator):
    translator = make_translator(lambda text: text.replace("1 cat", "eine Katze").replace("%d cat", "%d Katze"))
    assert list_translations(translate("a.pot", make_plural("%d cat", "%d cats"), translator))[0][0] == "%d Katze"


def test_plural_rule_of_template_is_replaced(translate, make_translator):
    template = make_header("Plural-Forms: nplurals=2; plural=(n != 1);") + make_plural("%d cat", "%d cats")
    assert len(list_translations(translate("a.pot", template, make_translator(target="pl")))[0]) == 3


def test_missing_plural_rule_matches_existing_forms(translate, make_translator):
    entry = make_plural("%d cat", "%d cats", ("%d chat", "%d chats"))
    assert translate("a.po", make_header("Language: fr") + entry, make_translator(target="fr")).endswith(entry)


FORMAT_STRINGS = [
    ("c-format", "Read %'d of %lukB from %-*s at 5%d%%"),
    ("c-format", "Size %<PRIu64> in % d steps: %m"),
    ("python-format", "Move %s to %r now"),
    ("python-brace-format", "Copy {{all}} of {item.name!r:>10} to {other[0]}"),
    ("sh-format", "Link $a to ${b} now"),
    ("qt-format", "Show %1 of %L2 rows"),
]


def reverse_words(text):
    return "\t".join(" ".join(reversed(part.split(" "))) for part in text.split("\t"))


@pytest.mark.parametrize("language", ["ar", "de", "fr", "ja", "ru"])
@pytest.mark.parametrize("function", [reverse_words, lambda text: f"{text} 5% {{ $", lambda text: ""])
def test_msgfmt_accepts_output_of_any_model(translate, make_translator, run_msgfmt, language, function):
    content = "".join(make_entry(text, comments=f"#, {flag}\n") for flag, text in FORMAT_STRINGS)
    content += make_entry("\nTwo\nlines\n") + make_plural("One cat", "%d cats")
    content += make_plural("One file in %s", "%d files in %s")
    content += make_plural("One row", "%d rows", flag="python-format")
    content += make_plural("One hat", "%(count)d hats", flag="python-format")
    assert run_msgfmt(translate("a.pot", content, make_translator(function, language))) == []


def test_reordered_directives_are_translated_in_parts_and_flagged(translate, make_translator):
    content = make_entry("Give %s to number %d", comments="#, c-format\n")
    (entry,) = polib.pofile(translate("a.pot", content, make_translator(reverse_words)))
    assert [word for word in entry.msgstr.replace("%", " %").split() if "%" in word] == ["%s", "%d"]
    assert entry.tcomment.endswith("placeholder")


def test_java_format_doubles_apostrophes(translate, make_translator):
    translator = make_translator(lambda text: text.replace("It's ", "C'est l'"))
    output = translate("a.pot", make_entry("It''s {0}", comments="#, java-format\n"), translator)
    assert list_translations(output) == ["C''est l''{0}"]


def test_po_accepts_adjacent_strings_and_inline_comments(translate):
    output = translate("a.po", GERMAN + '\nmsgid "big " "cat"\nmsgstr "" # ask "Ann"\n')
    assert output.endswith('# ask "Ann"\n#, fuzzy\nmsgid "big " "cat"\nmsgstr "BIG CAT"\n')


def test_merge_prefers_reviewed_input_to_fuzzy_output(translate):
    tables.write_file("de.po", GERMAN + make_entry("cat", "Kater", "#, fuzzy\n"))
    output = translate("a.po", GERMAN + make_entry("cat", "Katze"), output="de.po")
    assert output == GERMAN + make_entry("cat", "Katze", '# previous msgstr "Kater"\n')


def test_merge_keeps_superseded_input_as_comment(translate):
    tables.write_file("de.po", GERMAN + make_entry("cat", "Kater"))
    output = translate("a.po", GERMAN + make_entry("cat", "Katze"), output="de.po")
    assert output == GERMAN + make_entry("cat", "Kater", '# previous msgstr "Katze"\n')


@pytest.mark.parametrize("prefix", ["", "#~ "])
@pytest.mark.parametrize(("translation", "expected"), [("%d Tage", ["c-format"]), ("%s Tage", ["fuzzy", "c-format"])])
def test_merge_copies_format_flag_and_checks_directives(translate, prefix, translation, expected):
    tables.write_file("de.po", GERMAN + f'\n{prefix}msgid "%d days"\n{prefix}msgstr "{translation}"\n')
    output = translate("a.pot", TEMPLATE + make_entry("%d days", "", "#, c-format\n"), output="de.po")
    assert polib.pofile(output)[0].flags == expected


@pytest.mark.parametrize(
    ("singular", "plural", "flag"),
    [("Drop %(name)s?", "Drop %(count)d rows?", "python-format"), ("%2$s: one row", "%2$s: %1$d rows", "c-format")],
)
def test_singular_with_incompatible_arguments_is_translated_from_plural(translate, singular, plural, flag):
    ((first, second),) = list_translations(translate("a.pot", TEMPLATE + make_plural(singular, plural, flag=flag)))
    assert first == second


def test_new_output_for_another_region_is_refused(translate, make_translator):
    with pytest.raises(UserError, match="into pt_BR"):
        translate("a.po", make_header("Language: pt_BR") + make_entry("cat"), make_translator(target="pt"), "pt_PT.po")


@pytest.mark.parametrize(
    ("source", "model_output", "expected"),
    [("&Open file\tCtrl+O", "Datei laden", "&Datei laden\tCtrl+O"), ("Cut && Paste", "Aus & Ein", "Aus && Ein")],
)
def test_label_keeps_shortcut_and_escaped_ampersand(translate, make_translator, source, model_output, expected):
    output = translate("a.po", GERMAN + make_entry(source), make_translator(lambda text: model_output))
    assert list_translations(output) == [expected]


def test_java_choice_format_is_flagged(translate):
    entry = make_entry("Found {0,choice,0#no rows|1#one row}", "", "#, java-format\n")
    assert "Check this translation: placeholder" in translate("a.po", GERMAN + entry)
