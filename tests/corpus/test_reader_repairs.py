"""Control characters in XML, term statuses, provenance columns, and what data version 1 reads."""

import json

import pytest

from hf_lowres import UserError
from hf_lowres.corpus.load import parse_data, read_item
from hf_lowres.corpus.readers import control_characters
from hf_lowres.lexicon.terminology.glossary import Glossary
from hf_lowres.text.languages import Direction

from fixtures import tables
from fixtures.tables import read_pairs, write_file

EN_DE = Direction("en", "de")
PAIRS = [("The boat " + "drifts " * count, "Das Boot " + "treibt " * count) for count in (1, 9, 3, 7, 2, 12) * 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "windows-1252"])
def test_read_tmx_replaces_control_characters(encoding, messages):
    unit = {"en": "X&#x1e;ray\x0broom&#12;one", "de": "Rönt&#31;gen\x1fraum &amp;#x1E;"}
    content = tables.format_tmx([unit], f'<?xml version="1.0" encoding="{encoding.replace("-be", "be")}"?>')
    assert read_pairs(write_file("a.tmx", content, encoding)) == [("X-ray room one", "Röntgenraum &#x1E;")]
    assert "a.tmx: replaced 5 control characters" in messages.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_read_tmx_replaces_references_across_block_boundaries(encoding, monkeypatch):
    monkeypatch.setattr(control_characters, "_BLOCK_BYTES", 6)
    units = [{"en": "x" * length + "&#x001E;y", "de": "𐐷&#10;ü"} for length in range(1, 8)]
    expected = [("x" * length + "-y", "𐐷\nü") for length in range(1, 8)]
    assert read_pairs(write_file("a.tmx", tables.format_tmx(units), encoding)) == expected


def test_read_tmx_rejects_a_truncated_file_with_control_characters():
    with pytest.raises(UserError, match="not valid XML"):
        read_pairs(write_file("a.tmx", tables.format_tmx([{"en": "a&#x1E;b", "de": "c"}] * 2)[:-30]))


def write_term_base(note, statuses):
    terms = [f"<term>{term}</term>{note.format(status) if status else ''}" for term, status in statuses.items()]
    return write_file("terms.tbx", tables.format_tbx([{"en": ["<term>screen</term>"], "de": terms}]))


def find_targets(path, **options):
    (term,) = Glossary.read(path, EN_DE, **options).find_terms("Clean the screen.")
    return term.targets


@pytest.mark.parametrize(
    ("note", "rejected"),
    [
        ('<termNote type="administrativeStatus">{}Term-admn-sts</termNote>', "superseded"),
        ('<termNote type="normativeAuthorization">{}Term</termNote>', "deprecated"),
        ("<termStatus>{}</termStatus>", "notRecommended"),
        ("<termStatus>{}</termStatus>", "obsolete"),
        ('<descrip type="Status">{}</descrip>', "Forbidden"),
    ],
)
def test_glossary_orders_terms_by_status_and_omits_rejected_ones(note, rejected):
    path = write_term_base(note, {"Röhre": rejected, "Display": "admitted", "Anzeige": "", "Bildschirm": "preferred"})
    assert find_targets(path) == ("Bildschirm", "Anzeige", "Display")


def test_glossary_takes_no_status_from_a_usage_note():
    path = write_term_base('<termNote type="usageNote">{}</termNote>', {"Bildschirm": "obsolete in adverts"})
    assert find_targets(path) == ("Bildschirm",)


def test_glossary_keeps_the_term_order_of_data_version_1():
    path = write_term_base("<termStatus>{}</termStatus>", {"Röhre": "obsolete", "Bildschirm": "preferred"})
    assert find_targets(path, data_version=1) == ("Röhre", "Bildschirm")


@pytest.mark.parametrize(("title", "row_count"), [("Text", 2), ("Verse", 12)])
@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.json"])
def test_read_rejects_a_source_column_of_provenance(name, title, row_count):
    header = [title, "Source", "Translation"]
    rows = [[source, f"Notebook {index}", target] for index, (source, target) in enumerate(PAIRS[:row_count])]
    contents = {
        "a.csv": tables.format_delimited([header, *rows]),
        "a.xlsx": tables.create_xlsx(Sheet=[header, *rows]),
        "a.json": json.dumps([dict(zip(header, row, strict=True)) for row in rows]),
    }
    with pytest.raises(
        UserError, match=rf"seems to translate '{title}', not 'Source'.*columns: \[{title}, Translation\]"
    ):
        read_pairs(write_file(name, contents[name]))
    assert read_pairs({"path": name, "columns": [title, "Translation"]})[0] == ("The boat drifts", "Das Boot treibt")


@pytest.mark.parametrize("row_count", [2, 12])
def test_read_accepts_a_source_column_beside_text_titles(row_count):
    rows = [["Text", "Source", "Translation"], *(["Story 1", *pair] for pair in PAIRS[:row_count])]
    assert read_pairs(write_file("a.csv", tables.format_delimited(rows)))[0] == ("The boat drifts", "Das Boot treibt")


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [("a.xlf", "7de72373ca46aa43"), ("a.po", "8ad92ed4e08db6b7")],
)
def test_read_item_keeps_the_catalog_fingerprints_of_data_version_1(name, fingerprint):
    pairs = [("menu.file.open", "Öffnen"), ('Greet <x id="1"/> now', 'Jetzt <x id="1"/> grüßen')]
    units = "".join(
        f"<trans-unit><source>{source}</source><target>{target}</target></trans-unit>" for source, target in pairs
    )
    write_file("a.xlf", tables.format_xliff1(units))
    write_file("a.po", str(tables.create_catalog({"msgid": source, "msgstr": target} for source, target in pairs)))
    assert read_item(parse_data(name)[0], EN_DE, "train", data_version=1).compute_fingerprint()[:16] == fingerprint


@pytest.mark.parametrize("columns", [None, [2, 1]])
def test_read_takes_text_and_translation_for_a_header(columns):
    path = write_file("a.csv", "Translation,Text\nDas Boot,The boat\n")
    assert read_pairs({"path": path, "columns": columns}) == [("The boat", "Das Boot")]


def read_catalog(content, data_version):
    (item,) = parse_data(str(write_file("catalog.po", content)))
    corpus = read_item(item, Direction("en", "de"), "train", None, data_version)
    return list(zip(*corpus.sides, strict=True))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('msgid "cat"\nmsgid_plural "cats"\nmsgstr "Katze"\n', [("cat", "Katze")]),
        ('msgid "cat"\nmsgstr[0] "K\\303\\244tzchen"\n', [("cat", "Kätzchen"), ("", "Kätzchen")]),
        (
            'msgid ""\nmsgstr "A: b"\n\nmsgid "cat"\nmsgstr "Katze"\n\n' * 2,
            [("cat", "Katze"), ("", "A: b"), ("cat", "Katze")],
        ),
    ],
)
def test_read_item_accepts_malformed_catalogs_in_data_version_1(content, expected):
    assert sorted(read_catalog(content, 1)) == sorted(expected)


@pytest.mark.parametrize("data_version", [1, 2])
def test_read_item_finds_singular_without_nplurals(data_version):
    header = 'msgid ""\nmsgstr "Plural-Forms: plural=n==1?1:0;"\n\n'
    entry = 'msgid "cat"\nmsgid_plural "cats"\nmsgstr[0] "Katzen"\nmsgstr[1] "Katze"\n'
    assert read_catalog(header + entry, data_version) == [("cats", "Katzen"), ("cat", "Katze")]
