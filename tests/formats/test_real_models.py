"""Catalogs through the whole segment pipeline."""

import json
from pathlib import Path

import polib
import pytest
from lxml import etree
from typer.testing import CliRunner

from hf_lowres import Translator
from hf_lowres.cli.commands import app

from fixtures import tables


@pytest.fixture(scope="module", params=["marian", "t5"])
def translator(request, toy):
    return Translator(toy(request.param, trained=True), "en", "de", beam=1)


def test_po_fills_only_missing_translations(translator, translate):
    entries = [
        {"msgid": "red dog.\n", "comment": "A note", "msgctxt": "menu"},
        {"msgid": "green tree.", "msgstr": "von Hand"},
        {"msgid": "%d small cat.", "msgid_plural": "%d small house.", "msgstr_plural": {0: ""}, "flags": ["c-format"]},
        {"msgid": "gone", "obsolete": True},
    ]
    catalog = polib.pofile(translate("a.pot", str(tables.create_catalog(entries, Language="")), translator))
    new, existing, plural, obsolete = catalog
    assert (new.msgstr, new.fuzzy, new.comment, new.msgctxt) == ("rot Hund.\n", True, "A note", "menu")
    assert (existing.msgstr, existing.fuzzy, obsolete.msgstr) == ("von Hand", False, "")
    assert plural.msgstr_plural == {0: "%d klein Katze.", 1: "%d klein Haus."}
    assert plural.flags == ["fuzzy", "c-format"]
    assert catalog.metadata["Language"] == "de"
    assert "nplurals=2" in catalog.metadata["Plural-Forms"]


def test_po_keeps_escapes(translator, translate):
    reviewed = 'msgid "\\033[1mStop\\a"\nmsgstr "\\033[1mHalt\\a"\n'
    output = translate("a.po", reviewed + '\nmsgid "\\033[1mred dog."\nmsgstr ""\n', translator)
    assert reviewed in output
    assert 'msgstr "\\033[1mrot Hund."' in output


@pytest.mark.parametrize("version", [1, 2])
def test_xliff_target_has_inline_elements_of_source(translator, translate, version):
    unit, pair = ("trans-unit", "g") if version == 1 else ("segment", "pc")
    units = f'<{unit}><source><{pair} id="1">red dog.</{pair}><ph id="2"/> green tree.</source></{unit}>'
    units += f"<{unit}><source>small cat.</source><target>von Hand</target></{unit}>"
    units += f'<{unit} translate="no"><source>house</source></{unit}>'
    content = (
        tables.format_xliff1(units, 'source-language="en"')
        if version == 1
        else tables.format_xliff2(units, 'srcLang="en"')
    )
    output = translate("a.xlf", content, translator, "de.xlf")
    new, existing = etree.parse("de.xlf").iter("{*}target")
    children = [(child.get("id"), child.text, child.tail) for child in new]
    assert children == [("1", "rot Hund.", None), ("2", None, " grün Baum.")]
    assert existing.text == "von Hand"
    assert ('target-language="de"' if version == 1 else 'trgLang="de"') in output
    # Machine output is never read back as training data.
    assert tables.read_pairs("de.xlf") == [("small cat.", "von Hand")]


def test_icu_line_is_translated_by_branch(translator, translate):
    output = translate("a.txt", "{n, plural, one {red dog.} other {green tree.}}\n", translator)
    assert output == "{n, plural, one {rot Hund.} other {grün Baum.}}\n"


def test_translate_command_passes_format_json_and_n_best(toy):
    Path("a.csv").write_text("red dog.\n", encoding="utf-8")
    arguments = ["translate", str(toy(trained=True)), "-i", "a.csv", "--format", "text", "--json", "--n-best", "2"]
    record = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert (record["line"], record["source"], record["text"]) == (1, "red dog.", "rot Hund.")
