import json
import os
from pathlib import Path

import pytest

from hf_lowres import UserError
from hf_lowres.decoding.file_translation import FileOptions, translate_file

from fixtures import tables

CATALOG = 'msgid "cat"\nmsgstr ""\n'
REVIEWED = 'msgid "dog"\nmsgstr "Hund"\n'


def fail_to_load():
    pytest.fail("The model must not load.")


@pytest.mark.parametrize(
    ("name", "format_name"),
    [("a.json", "JSON"), ("README.MD", "Markdown"), ("a.vtt", "WebVTT"), ("a.docx", "Word"), ("a.yml", "YAML")],
)
def test_unsupported_format_is_refused_before_model_loads(name, format_name):
    with pytest.raises(UserError, match=f"the {format_name} format .* --format text"):
        translate_file(fail_to_load, Path(tables.write_file(name, "text")), Path("out"))


def test_format_option_overrides_extension(translate):
    assert translate("a.md", "text\n", format_name="text") == "TEXT\n"
    assert 'msgstr "CAT"' in translate("a.txt", CATALOG, format_name="po")


def test_invalid_output_is_refused_before_model_loads():
    with pytest.raises(UserError, match="Cannot merge into the existing output"):
        translate_file(
            fail_to_load, Path(tables.write_file("a.po", CATALOG)), Path(tables.write_file("notes.txt", "Notes"))
        )


def test_text_never_overwrites_catalog():
    with pytest.raises(UserError, match="is a catalog"):
        translate_file(
            fail_to_load, Path(tables.write_file("a.txt", "cat")), Path(tables.write_file("de.po", REVIEWED))
        )


def test_failed_update_leaves_catalog_unchanged(translate, make_translator):
    def interrupt(text):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        translate("de.po", CATALOG + REVIEWED, make_translator(interrupt), "de.po")
    assert Path("de.po").read_text(encoding="utf-8") == CATALOG + REVIEWED
    assert os.listdir() == ["de.po"]


def test_output_edited_during_translation_is_not_replaced(translate, make_translator):
    with pytest.raises(UserError, match="was modified during the translation"):
        translate("a.pot", CATALOG, make_translator(lambda text: tables.write_file("de.po", REVIEWED)), "de.po")
    assert Path("de.po").read_text(encoding="utf-8") == REVIEWED


def test_json_has_one_record_for_each_line(translate):
    output = translate("a.txt", "a\u2028b\n\n{g, select, other {c}}\n", as_json=True, n_best=2)
    records = [json.loads(line) for line in output.splitlines()]
    assert [(record["line"], record["text"]) for record in records] == [
        (1, "A\u2028B"),
        (2, ""),
        (3, "{g, select, other {C}}"),
    ]
    assert records[0]["alternatives"] == ["A\u2028B!"]


def test_json_for_catalog_names_units(translate):
    content = tables.format_xliff1('<trans-unit id="pet"><source>cat</source></trans-unit>')
    record = json.loads(translate("a.xlf", content, output="out.jsonl", as_json=True))
    assert (record["id"], record["source"], record["text"]) == ("pet", "cat", "CAT")


def test_json_goes_to_stdout_if_output_is_catalog(translate, capsys):
    tables.write_file("de.po", REVIEWED)
    assert REVIEWED in translate("a.pot", CATALOG, output="de.po", as_json=True)
    assert json.loads(capsys.readouterr().out)["text"] == "CAT"


@pytest.mark.parametrize(("options", "cause"), [({"n_best": 2}, "requires --json"), ({"n_best": 0}, "at least 1")])
def test_n_best_is_validated(options, cause):
    with pytest.raises(UserError, match=cause):
        FileOptions(**options)


def test_flagged_lines_are_numbered_across_blocks(translate, messages):
    translate("a.txt", "doubtful\n" + ("x" * 999 + "\n") * 300 + "doubtful\n")
    assert "Review lines 1, 302:" in messages.text


def test_icu_line_is_whole_without_guards(translate, make_translator):
    translator = make_translator()
    translate("a.txt", "{g, select, other {c}}\n", translator, parses_icu=False)
    assert translator.segments == ["{g, select, other {c}}"]
