import bz2
import gzip
import io
import lzma
import tarfile
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import UserError, inspect
from hf_lowres.corpus.load import parse_data, read_monolingual
from hf_lowres.corpus.readers import spreadsheets
from hf_lowres.text import streams

from fixtures import tables
from fixtures.tables import read_pairs, write_file

PAIRS = [
    ("Yes, please; thanks.", "Ja, bitte; danke."),
    ('"Stop', 'Er sagte "nein'),
    ("NA", "null"),
    ("007", "1.50"),
    ("a\u2028b <&>", "zwei\nZeilen"),
    ('"Quoted."', "grün"),
]
FILES = tables.create_all_formats(PAIRS)


@pytest.mark.parametrize("name", FILES)
def test_load_corpus_reads_every_format_encoding_and_compression(name):
    content = FILES[name]
    variants = (
        [content]
        if isinstance(content, bytes)
        else [content.encode(codec) for codec in ("utf-8", "utf-8-sig", "utf-16")]
    )
    if isinstance(content, str):
        variants.append(content.replace("\r\n", "\n").replace("\n", "\r\n").encode())
    for encoded in variants:
        assert read_pairs(write_file(name.upper(), encoded)) == PAIRS
    compressors = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    for suffix, compress in (compressors | {"zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True)}).items():
        assert read_pairs(write_file(f"{name}.{suffix}", compress(variants[0]))) == PAIRS
    assert (
        read_pairs(write_file("all.zip", tables.create_zip({f"inner/{name}": variants[0], "README.txt": "Hello"})))
        == PAIRS
    )


CELLS = st.text('ab ,;"\n\u2028|', min_size=1, max_size=8).map(
    lambda text: f"x{text}y".replace("\n", "\n ")[len(text) % 2 :].strip()
)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;"))
def test_load_corpus_inverts_csv_writer(tmp_path_factory, pairs, separator):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    assert read_pairs(write_file(path, tables.format_delimited([("en", "de"), *pairs], delimiter=separator))) == pairs


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ","), ("b.csv", ";")])
def test_load_corpus_treats_unbalanced_quotes_as_text(name, separator):
    pairs = [("en", "de"), ('"Open', "offen"), ("a", "b"), ('shut"', "zu"), ('"Hi" he said', '"Hallo'), ("c", 'd"')]
    assert (
        read_pairs(write_file(name, "".join(f"{source}{separator}{target}\n" for source, target in pairs))) == pairs[1:]
    )


def test_load_corpus_keeps_dialogue_quotes_in_tsv():
    pairs = [('"Come in."', '"Herein."'), ("She sat, and waited.", "Sie saß.")]
    assert read_pairs(write_file("a.tsv", "".join(f"{source}\t{target}\n" for source, target in pairs))) == pairs


@pytest.mark.parametrize("separator", [" ", "\t", " ||| ", ";", " = "])
def test_load_corpus_reads_word_list(separator):
    pairs = [("the", "die"), ("dog", "Hund"), ("and", "und")]
    assert (
        read_pairs(write_file("en-de.txt", "".join(f"{source}{separator}{target}\n" for source, target in pairs)))
        == pairs
    )


def test_load_corpus_names_option_for_ambiguous_separator_or_encoding():
    path = write_file("a.csv", "one,two;drei\nfour,five;sechs\n")
    with pytest.raises(UserError, match="separator: semicolon"):
        read_pairs(path)
    assert read_pairs({"path": path, "separator": "semicolon"})[0] == ("one,two", "drei")
    path = write_file("old.csv", "en;de\ngreen;grün\n", "cp1252")
    with pytest.raises(UserError, match=r"line 2: not UTF-8.*encoding="):
        read_pairs(path)
    assert (
        read_pairs(path, encoding="windows-1252")
        == read_pairs({"path": path, "encoding": "cp1252"})
        == [("green", "grün")]
    )


def test_load_corpus_orients_rows_by_language_columns():
    path = write_file(
        "a.csv",
        "id,sourceLang,targetLang,sourceString,targetString\n1,en,de_DE,dog,Hund\n2,de,en,rot,red\n3,en,fr,a,un\n",
    )
    assert read_pairs(path) == [("dog", "Hund"), ("red", "rot")]
    assert read_pairs(write_file("b.csv", "id,source,target\n1,anjing,dog\n"), "id", "en") == [("anjing", "dog")]


def test_read_xlsx_formats_numbers_and_concatenates_sheets():
    workbook = tables.create_xlsx(
        A=[["en", "de"], [7, 1.5], [None, None], ["x", True]], B=[["German", "English"], ["Hund", "dog"]]
    )
    assert read_pairs(write_file("a.xlsx", workbook)) == [("7", "1.5"), ("x", "TRUE"), ("dog", "Hund")]
    assert read_pairs(write_file("b.xlsx", tables.create_xlsx(A=[[None, "dog", "Hund"]]))) == [("dog", "Hund")]


def test_load_corpus_strips_inline_markup():
    source = (
        'A <bpt i="1">&lt;b&gt;</bpt><hi>red</hi><ept i="1">&lt;/b&gt;</ept> <ph>{1}<sub>alt</sub></ph> dog<!-- c -->.'
    )
    assert read_pairs(write_file("a.tmx", tables.format_tmx([{"en": source, "de": "ein<ph>&lt;br&gt;</ph>Hund"}]))) == [
        ("A red dog.", "ein Hund")
    ]
    unit = '<trans-unit><source>A <g id="1">dog</g><x id="2"/>.</source><target><mrk>Hund</mrk></target>'
    unit += "<alt-trans><source>no</source><target>nein</target></alt-trans></trans-unit>"
    assert read_pairs(write_file("a.xlf", tables.format_xliff1(unit)), "de", "en") == [("Hund", "A dog.")]
    segment = '<segment><source><pc id="1">dog</pc><ph id="2"/></source><target><sc id="1"/>Hund</target></segment>'
    assert read_pairs(write_file("b.xlf", tables.format_xliff2(segment))) == [("dog", "Hund")]


def test_inspect_counts_entries_marked_unusable():
    states = ["final", "new", "needs-review-translation"]
    units = "".join(
        f'<trans-unit><source>a</source><target state="{state}">b</target></trans-unit>' for state in states
    )
    write_file("d/a.xlf", tables.format_xliff1(units + "<trans-unit><source>c</source></trans-unit>"))
    deprecated_term = '<term>Köter</term><termNote type="administrativeStatus">deprecatedTerm-admn-sts</termNote>'
    write_file(
        "d/a.tbx", tables.format_tbx([{"en": ["<term>dog</term>"], "de": ["<term>Hund</term>", deprecated_term]}])
    )
    write_file("d/a.tmx", tables.format_tmx([{"en": "x", "de": "y"}, {"en": "x", "fr": "z"}]))
    result = inspect("d", "en", "de")
    assert (result["pairs"], result["not_read"]) == (3, {"obsolete": 1, "untranslated": 3, "fuzzy": 1})


def test_read_gettext_pairs_plural_forms_with_sources():
    rule = {"Language": "ar", "Plural-Forms": "nplurals=3; plural=n==0 ? 0 : n==1 ? 1 : 2;"}
    entry = {"msgid": "file", "msgid_plural": "files", "msgstr_plural": {0: "none", 1: "one", 2: "many"}}
    path = write_file("a.po", str(tables.create_catalog([entry], **rule)))
    assert read_pairs(path, tgt="ar") == [("files", "none"), ("file", "one"), ("files", "many")]


@pytest.mark.parametrize(
    "name", ["plain.txt", "news.de", "one.csv", "titled.csv", "a.tmx", "a.po", "one.xlf", "list.json"]
)
def test_read_monolingual_accepts_parallel_formats(name):
    pairs = [PAIRS[0], PAIRS[2], PAIRS[5]]
    lines = "".join(f"{target}\n\n" for _, target in pairs)
    header = "text\n" if name == "one.csv" else ""
    content = tables.create_all_formats(pairs).get(name, header + lines)
    content = (
        str(tables.create_catalog({"msgid": source, "msgstr": target} for source, target in pairs))
        if name == "a.po"
        else content
    )
    assert read_monolingual(parse_data(write_file(name, content)), "de").sources == [target for _, target in pairs]


@pytest.mark.parametrize(
    "names", [("d/a.en.gz", "d/a.de.gz"), ("d/a_en.txt", "d/a_de.txt"), ("d/English.txt", "d/de.txt")]
)
def test_load_corpus_accepts_alternative_aligned_file_names(names):
    for name, text in zip(names, (b"dog\n", b"Hund\n"), strict=True):
        write_file(name, gzip.compress(text) if name.endswith(".gz") else text)
    assert read_pairs("d") == read_pairs(names[0]) == [("dog", "Hund")]


def test_read_tmx_never_expands_entities(tmp_path):
    write_file("secret", "hidden")
    nested_entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(9))
    for declarations in (
        f'<!ENTITY e9 SYSTEM "{(tmp_path / "secret").as_uri()}">',
        f'<!ENTITY e0 "ha">{nested_entities}',
    ):
        with pytest.raises(UserError, match=r"entity") as exception_info:
            read_pairs(
                write_file("a.tmx", tables.format_tmx([{"en": "&e9;", "de": "x"}], f"<!DOCTYPE tmx [{declarations}]>"))
            )
        assert "hidden" not in str(exception_info.value)
    assert read_pairs(
        write_file("b.tmx", tables.format_tmx([{"en": "a", "de": "b"}], '<!DOCTYPE tmx SYSTEM "secret">'))
    ) == [("a", "b")]


def test_extract_archive_ignores_links_and_path_traversal(tmp_path):
    write_file("secret.tsv", "hidden\tversteckt\n")
    with tarfile.open("a.tar.gz", "w:gz") as archive:
        link = tarfile.TarInfo("link.tsv")
        escape = tarfile.TarInfo(f"../../{tmp_path}/escaped.tsv")
        link.type = tarfile.SYMTYPE
        link.linkname = str(tmp_path / "secret.tsv")
        escape.size = 4
        archive.addfile(link)
        archive.addfile(escape, io.BytesIO(b"a\tb\n"))
    assert read_pairs("a.tar.gz") == [("a", "b")]
    assert not Path("escaped.tsv").exists()
    with pytest.raises(UserError, match=r"^b\.zip.a\.tsv, line 2: 3 columns"):
        read_pairs(write_file("b.zip", tables.create_zip({"a.tsv": "a\tb\nc\td\te\n"})))


def test_load_corpus_enforces_size_limits(monkeypatch):
    sparse_sheet = tables.create_xlsx(A=[["en", "de"], *[[]] * 2000, {"XFD": "far"}])
    repeated = tables.create_ods(tables.format_ods_row(["a" * 1000, "b"], 'table:number-rows-repeated="100000000"'))
    bomb = tables.create_zip({"a.tsv": b"a" * 101_000_000})
    for name, content, message in (
        ("a.xlsx", sparse_sheet, f"over {spreadsheets.MAX_CELLS:,} cells"),
        ("a.ods", repeated, "over 500 MB"),
        ("a.zip", bomb, "200 times"),
        ("a.json", f'[["a", "{"b" * 1_000_001}"]]', "line 1: over 1,000,000 characters"),
    ):
        with pytest.raises(UserError, match=message):
            read_pairs(write_file(name, content))
    monkeypatch.setattr(streams, "MAX_WHOLE_BYTES", 1000)
    with pytest.raises(UserError, match="the limit for its format"):
        read_pairs(write_file("a.json.gz", gzip.compress(b" " * 2000)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tmx", "<tmx><tu>", "not valid XML.*line 1"),
        ("a.tmx", tables.format_tmx([{"en": "a", "fr": "b"}]), "has en, fr, and no entry with en and de"),
        ("a.xlf", tables.format_xliff2("<segment/>", 'srcLang="en" trgLang="fr"'), "translates en into fr"),
        ("a.xlsx", "text", "not a readable workbook"),
        ("a.ods", tables.create_zip({"a": "b"}), "not a readable workbook"),
        ("a.xlsx", tables.create_xlsx(A=[["a", "b", "c"]]), "cannot tell which"),
        ("a.parquet", "text", "not a readable Parquet"),
        ("a.tsv.gz", gzip.compress(b"a\tb\n" * 100, mtime=0)[:-9], "Cannot unpack"),
        ("a.zip", "text", "Cannot unpack"),
        ("a.csv", "en,de\nYes, please,Ja\n", "line 2: 3 columns"),
        ("a.csv", "en,English,de\na,b,c\n", "cannot tell which"),
        ("a.json", '{"en": ["a", "b"], "de": ["c"]}', "1 and 2 entries"),
    ],
)
def test_load_corpus_reports_cause_of_invalid_file(name, content, message):
    with pytest.raises(UserError, match=message):
        read_pairs(write_file(name, content))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "German\tTranslation\nHund\tdog\n"),
        ("a.tsv", "Source\tEnglish\nHund\tdog\n"),
        ("a.csv", "id,Mylang,English,Notes\n1,Hund,dog,x\n"),
        ("a.tsv", "Source (German)\tTarget\nHund\tdog\n"),
        ("a.csv", "English,German,Source\rdog,Hund,Bible\r\r\r \r"),
        ("de-en.txt", "Hund dog\n"),
        ("a.json", '{"en": {"0": "dog"}, "de": {"0": "Hund"}}'),
        ("a.json", '{"columns": ["de", "en"], "index": [0], "data": [["Hund", "dog"]]}'),
        ("a.json", '{"src_lang": "de", "tgt_lang": "en", "data": [{"source": "Hund", "target": "dog"}]}'),
        ("a.jsonl", '[\n{"en": "dog", "de": "Hund"}\n]'),
    ],
)
def test_load_corpus_infers_column_order_from_language_names(name, text):
    assert read_pairs(write_file(name, text)) == [("dog", "Hund")]


@pytest.mark.parametrize(
    ("text", "tgt"),
    [
        ("English,Translation,Source\nhouse,Haus,Bible", "de"),
        ("Wixarika,English,Source\nki,house,notes", "hch"),
        ("ID,English,Mylang,More\n1,house,rumah,x", "id"),
        ("French,Spanish\nmaison,casa", "de"),
        ("eng,fra\nhouse,maison", "de"),
        ("Source (English),Target (French)\nhouse,maison", "de"),
        ("English,German,\nid,source,target\n1,house,Haus", "de"),
        ("en,de,note\na,b,\nYes, please,Ja bitte,", "de"),
    ],
)
def test_load_corpus_rejects_ambiguous_columns(text, tgt):
    with pytest.raises(UserError, match="columns"):
        read_pairs(write_file("a.csv", text), tgt=tgt)


def test_load_corpus_filters_directory_by_language_and_split():
    for name, text in {
        "train.en-de.tsv": "dog\tHund\n",
        "train.en-fr.tsv": "dog\tchien\n",
        "fr.po": 'msgid "cat"\nmsgstr "chat"\n',
        "en/a.txt": "the house\n",
        "de/a.txt": "das Haus\n",
        "blood test results.tsv": "red\trot\n",
        "test.tsv": "no\tnein\n",
    }.items():
        write_file(f"d/{name}", text)
    assert sorted(read_pairs("d")) == [("dog", "Hund"), ("red", "rot"), ("the house", "das Haus")]


def test_load_corpus_skips_other_scripts_and_tool_markup():
    assert read_pairs(
        write_file("a.tmx", tables.format_tmx([{"en": "a", "zh-TW": "們"}, {"en": "b", "zh-CN": "我<ph/>们"}])),
        tgt="zh",
    ) == [("b", "我们")]
    changed = '<mrk mtype="x-sdl-deleted">alte</mrk><mrk mtype="x-sdl-added">neue</mrk>'
    unit = f"<trans-unit><source>{{1&gt;new&lt;1}}</source><target>{changed}</target></trans-unit>"
    assert read_pairs(write_file("a.mxliff", tables.format_xliff1(unit))) == [("new", "neue")]
    assert read_pairs(write_file("a.po", r'msgid "\x41"' + "\n" + r'msgstr "gr\303\274n\\a"')) == [("A", "grün\\a")]
