import json
import sys

import polib
import pytest

from hf_lowres import UserError

from fixtures.tables import read_pairs, write_file

PAIRS = [('He said "no', "Er sagte „nein"), ("NA", "null"), ("007", "1.50"), ("a\u2028b", "c\x85d"), ("=1+1", "grün")]
BODY = "".join(f"{source}\t{target}\n" for source, target in PAIRS)


def write_aligned(prefix, pairs=PAIRS, suffixes=("en", "de")):
    for side, suffix in enumerate(suffixes):
        write_file(f"{prefix}.{suffix}", "".join(f"{pair[side]}\n" for pair in pairs))
    return prefix


@pytest.mark.parametrize(
    "text",
    [
        BODY,
        "\ufeffen\tde\n" + BODY,
        ("Source\tTARGET\n\n" + BODY + "\t\n").replace("\n", "\r\n"),
        "My memory\t\n\nEnglish\tde-DE\n" + BODY,
        "id\tGerman\ten\n" + "".join(f"{index}\t{target}\t{source}\n" for index, (source, target) in enumerate(PAIRS)),
        BODY.replace('He said "no', '"He said ""no"'),
    ],
    ids=["no header", "BOM and header", "roles and CRLF", "title", "more columns", "spreadsheet quotes"],
)
def test_load_corpus_reads_tsv_variants(text):
    assert read_pairs(write_file("pairs.TSV", text)) == PAIRS


def test_load_corpus_uses_explicit_columns():
    path = write_file(
        "wide.tsv", "".join(f"{index}\t{target}\t{source}\n" for index, (source, target) in enumerate(PAIRS))
    )
    with pytest.raises(UserError, match=r"wide\.tsv: cannot tell.*columns"):
        read_pairs(path)
    assert read_pairs({"path": path, "columns": [3, 2]}) == PAIRS
    assert read_pairs({"path": write_file("named.tsv", "a\tb\n" + BODY), "columns": ["A", "b"]}) == PAIRS


@pytest.mark.parametrize("create_record", [lambda row: row, lambda row: {"id": 1, "translation": row}])
def test_load_corpus_reads_flat_and_nested_json_lines(create_record):
    lines = [json.dumps(create_record({"deu": target, "eng": source}), ensure_ascii=False) for source, target in PAIRS]
    assert read_pairs(write_file("pairs.jsonl", "\n\n".join(lines))) == PAIRS


@pytest.mark.parametrize("name", ["corpus/train", "corpus/train.de", "corpus"])
@pytest.mark.parametrize("suffixes", [("en", "de"), ("eng_Latn.txt", "de_DE.txt")])
def test_load_corpus_finds_aligned_files_by_prefix_file_or_directory(name, suffixes):
    write_aligned("corpus/train", suffixes=suffixes)
    assert read_pairs(name.replace(".de", f".{suffixes[1]}")) == PAIRS


def test_load_corpus_selects_split_in_directory():
    write_aligned("corpus/train", PAIRS[:3])
    write_aligned("corpus/test", PAIRS[3:])
    assert read_pairs("corpus") == PAIRS[:3]
    assert read_pairs("corpus", split="test") == PAIRS[3:]


def test_load_corpus_applies_inclusive_line_ranges_and_concatenates_items():
    write_aligned("a")
    assert read_pairs([{"path": "a", "lines": "2-3"}, {"path": "a", "lines": "5-5"}]) == [*PAIRS[1:3], PAIRS[4]]


@pytest.mark.parametrize("suffix", ["po", "mo"])
def test_read_gettext_keeps_plurals_and_skips_unreviewed_entries(suffix):
    catalog = polib.POFile()
    catalog.metadata = {"Language": "de_DE", "Content-Type": "text/plain; charset=UTF-8"}
    catalog += [
        polib.POEntry(msgid="file", msgid_plural="files", msgstr_plural={0: "Datei", 1: "Dateien"}),
        polib.POEntry(msgid="green", msgstr="grün", msgctxt="colour"),
        polib.POEntry(msgid="guess", msgstr="geraten", flags=["fuzzy"]),
        polib.POEntry(msgid="gone", msgstr="weg", obsolete=True),
        polib.POEntry(msgid="open"),
    ]
    (catalog.save if suffix == "po" else catalog.save_as_mofile)(f"de.{suffix}")
    expected = {("file", "Datei"), ("files", "Dateien"), ("green", "grün")}
    assert set(read_pairs(f"de.{suffix}")) == expected
    assert set(read_pairs(f"de.{suffix}", "de", "en")) == {pair[::-1] for pair in expected}
    with pytest.raises(UserError, match="translates into de"):
        read_pairs(f"de.{suffix}", "en", "fr")


def test_read_hub_selects_split(hub):
    def encode_pairs(pairs):
        return "".join(json.dumps({"translation": {"de": de, "en": en}}) + "\n" for en, de in pairs).encode()

    hub.add("lab/pairs", **{"train.jsonl": encode_pairs(PAIRS[:3]), "test.jsonl": encode_pairs(PAIRS[3:])})
    assert read_pairs("hf://datasets/lab/pairs") == PAIRS[:3]
    assert (
        read_pairs("hf://datasets/lab/pairs", split="test") == read_pairs("hf://datasets/lab/pairs::test") == PAIRS[3:]
    )
    with pytest.raises(UserError, match="has no split 'validation', only train, test"):
        read_pairs("hf://datasets/lab/pairs", split="dev")
    with pytest.raises(UserError, match="Cannot fetch hf://datasets/lab/other"):
        read_pairs("hf://datasets/lab/other")


def test_read_hub_selects_configuration_by_direction(hub):
    configs = [{"config_name": "en-fr", "data_files": "fr.jsonl"}, {"config_name": "de-en", "data_files": "de.jsonl"}]
    card = f"---\nconfigs: {json.dumps(configs)}\n---\n"
    files = {"de.jsonl": b'{"en": "dog", "de": "Hund"}\n', "fr.jsonl": b'{"en": "dog", "fr": "chien"}\n'}
    hub.add("lab/many", **files, **{"README.md": card.encode()})
    assert read_pairs("hf://datasets/lab/many") == [("dog", "Hund")]
    with pytest.raises(UserError, match="no configuration named for en-cs"):
        read_pairs("hf://datasets/lab/many", tgt="cs")


def test_load_corpus_reads_demo_data_or_names_missing_package(monkeypatch):
    assert len(read_pairs("demo://jupyterlab-fr", tgt="fr")) > 2000
    monkeypatch.setitem(sys.modules, "jupyterlab_language_pack_fr_FR", None)
    with pytest.raises(UserError, match="pip install"):
        read_pairs("demo://jupyterlab-fr", tgt="fr")


@pytest.mark.parametrize(
    ("files", "data", "message"),
    [
        ({"pairs.tsv": BODY}, "pair.tsv", r"pair\.tsv not found.*'pairs\.tsv'"),
        ({"a.en": "x\n"}, "a", r"a\.de.*only a\.en"),
        ({"a.en": "x\ny\nz\n", "a.de": "x\ny\n"}, "a", r"a\.en has 3 lines but a\.de has 2"),
        ({"d/a.en": "x\n", "d/b.tsv": BODY}, "d", "holds one language"),
        ({"a.tsv": ""}, "a.tsv", "is empty"),
        ({"a.tsv": "en\tde\nx\t\n"}, "a.tsv", "is empty"),
        ({"a.tsv": "en\tfr\n" + BODY}, "a.tsv", "cannot tell which"),
        ({"a.tsv": BODY + "x\ty\tz\n"}, "a.tsv", "line 6: 3 columns"),
        ({"a.tsv": "x y z\n"}, "a.tsv", "no tabs"),
        ({"a.jsonl": '{"en": "x", "de": "y"}\n{"en"\n'}, "a.jsonl", "line 2: not JSON"),
        ({"a.jsonl": '{"en": "x", "fr": "y"}\n'}, "a.jsonl", "'en', 'fr' hold en and de"),
        ({"a.jsonl": '{"en": "x", "de": "\\ud800"}\n'}, "a.jsonl", "surrogate"),
        ({"a.po": "nonsense"}, "a.po", "not a valid gettext"),
        ({"a.mo": "nonsense"}, "a.mo", "not a valid gettext"),
        ({"a.doc": "x"}, "a.doc", "the formats are"),
        ({"a.tsv": BODY}, {"path": "a.tsv", "lines": "9-12"}, "has 5 lines"),
        ({"a.tsv": BODY}, {"path": "a.tsv", "lines": "0-2"}, "FIRST-LAST"),
    ],
)
def test_load_corpus_reports_cause_of_invalid_data(files, data, message):
    for name, text in files.items():
        write_file(name, text)
    with pytest.raises(UserError, match=message):
        read_pairs(data)
