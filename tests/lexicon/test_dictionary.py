import csv
import gzip
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import UserError
from hf_lowres.corpus.load import parse_data, read_item
from hf_lowres.lexicon.dictionaries import dictionary_building, entries
from hf_lowres.lexicon.dictionaries.dictionary_building import build_dictionary
from hf_lowres.lexicon.dictionaries.entries import Entry, format_entries, rank_entries
from hf_lowres.text.languages import Direction

from fixtures import toys

PHRASE_TABLE = """\
house ||| maison ||| 0.8 0.5 0.9 1 ||| 0-0 ||| 10 9 8 ||| |||
house ||| foyer ||| 0.6 0.6 0.6 0.6 ||| 0-0 ||| 1 9 1 ||| |||
the water ||| l&apos; eau ||| 1 1 1 1 2.718 ||| 0-0 1-1 ||| 1 1 1
man &apos;s ||| d&apos; homme ||| 0.7 0.7 0.7 0.7 ||| 0-1 1-0 ||| 3 3 2
t @-@ shirt ||| maillot ||| 0.9 0.9 0.9 0.9 ||| 0-0 ||| 1 1 1
house , ||| maison , ||| 1 1 1 1 ||| 0-0 1-1 ||| 5 5 5
a very small house ||| cabane ||| 1 1 1 1 ||| 3-0 ||| 5 5 5
12 ||| 12 ||| 1 1 1 1 ||| 0-0 ||| 5 5 5
\x1b[32mcat ||| chat ||| 1 1 1 1 ||| 0-0 ||| 5 5 5
tree ||| de ||| 0 1e-05 0.1 0.1 ||| 0-0 ||| 5 5 5
"""


def read_pairs(path, src, tgt):
    corpus = read_item(parse_data(path)[0], Direction(src, tgt), "train")
    return list(zip(corpus.sources, corpus.targets, strict=True))


def build_from_phrase_table(text, src="en", tgt="fr", **options):
    Path("phrase-table.gz").write_bytes(gzip.compress(text.encode()))
    return build_dictionary(None, src, tgt, phrase_table="phrase-table.gz", **options)


def test_dictionary_command_extracts_the_lexicon_to_file_and_stdout():
    toys.write_tsv("pairs.tsv", toys.TRAIN)
    dictionary = build_dictionary("pairs.tsv", "English", "deu", output="new/words.tsv", max_words=1)
    assert dictionary == [(*pair, 1.0) for pair in sorted(toys.LEXICON.items())]
    assert read_pairs("new/words.tsv", "de", "en") == [(target, source) for source, target, _ in dictionary]
    process = toys.run_cli("dictionary", "pairs.tsv", "--src-lang", "en", "--tgt-lang", "de", "--max-words", 1)
    assert process.stdout == Path("new/words.tsv").read_text(encoding="utf-8")
    assert process.stdout.startswith("en\tde\tscore\ncat\tKatze\t1.000\n")


def test_build_dictionary_supports_scripts_without_spaces():
    japanese = ["赤", "緑", "ミニ", "犬", "猫", "住宅", "飲料", "樹木", "みる", "愛情", "今日", "ここ"]
    chinese = ["红色", "绿色", "小", "狗", "猫", "房子", "饮料", "树", "看见", "爱", "今天", "这里"]
    rows = [[toys.ENGLISH.index(word) for word in source[:-1].split()] for source, _ in toys.TRAIN]
    toys.write_tsv(
        "pairs.tsv", [["".join(words[index] for index in row) + "。" for words in (japanese, chinese)] for row in rows]
    )
    dictionary = {entry[:2] for entry in build_dictionary("pairs.tsv", "ja", "zh")}
    assert {("住宅", "房子"), ("みる", "看见"), ("今日", "今天"), ("ここ", "这里"), ("愛情", "爱")} <= dictionary
    assert build_from_phrase_table("自然 言語 ||| 自然 语言 ||| 1 1 1 1", "ja", "zh") == [("自然言語", "自然语言", 1)]


def test_build_dictionary_truecases_and_ignores_duplicate_pairs():
    pairs = [("Dog", "Hund"), ("Dog.", "Hund."), ("a dog", "ein Hund"), *[("cat", "Katze")] * 3]
    assert [entry[:2] for entry in build_dictionary(toys.write_tsv("pairs.tsv", pairs), "en", "de")] == [
        ("dog", "Hund")
    ]


def test_read_phrase_table_scores_filters_and_detokenizes():
    assert build_from_phrase_table(PHRASE_TABLE) == [
        ("the water", "l'eau", 1.0),
        ("t-shirt", "maillot", 0.9),
        ("house", "maison", 0.775),  # The fourth root of 0.36.
        ("man's", "d'homme", 0.7),
    ]
    assert [entry.target for entry in build_from_phrase_table(PHRASE_TABLE, min_count=2, max_words=4)] == [
        "cabane",
        "maison",
        "d'homme",
    ]
    assert build_from_phrase_table(PHRASE_TABLE, min_score=0.5)[-1] == ("house", "foyer", 0.6)


def test_read_phrase_table_streams_its_input():
    build_from_phrase_table(PHRASE_TABLE)
    with gzip.open("large.gz", "wt", encoding="utf-8", compresslevel=1) as file:
        file.writelines(
            [PHRASE_TABLE, *(f"{'word' * 500}{index} ||| mot ||| 0.1 0.1 0.1 0.1\n" for index in range(10_000))]
        )
    tracemalloc.start()
    dictionary = build_dictionary(None, "en", "fr", phrase_table="large.gz")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(dictionary) == 4
    assert peak_bytes < 5_000_000


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dog\tchien", "text form of a Moses phrase table"),
        ("dog ||| chien ||| 0.2 0.2 0.6 0.2 0.2 0.6", "6 scores .* reordering table"),
        ("dog ||| chien ||| -0.1 -0.1 -0.2 -0.3", "not probabilities"),
        ("dog ||| chien ||| 0,5 1 1 1", "'0,5 1 1 1' are not probabilities"),
        ("dog ||| chien ||| 1 nan 1 1", "not probabilities"),
        ("dog [X] ||| chien [X] ||| 1 1 1 1", "hierarchical"),
        ("dog ||| chien ||| 1 1 1 1", "Remove --min-count"),
    ],
)
def test_read_phrase_table_reports_invalid_line_and_keeps_existing_output(line, message):
    Path("words.tsv").write_bytes(b"existing")
    with pytest.raises(UserError, match=f"phrase-table.gz, line 11: .*{message}"):
        build_from_phrase_table(PHRASE_TABLE + line, min_count=2, output="words.tsv")
    assert Path("words.tsv").read_bytes() == b"existing"


CELLS = st.lists(st.sampled_from([*"aé猫\"'=+-@,;| \t\n\r", "NA", "score"]), max_size=5).map(
    lambda parts: "".join(parts) + "x"
)


@pytest.mark.parametrize("name", ["words.tsv", "words.csv"])
@given(
    pairs=st.lists(st.tuples(CELLS, CELLS.map(lambda cell: cell[::-1])), max_size=6),
    codes=st.sampled_from([("en", "de"), ("id", "no"), ("zh", "zh-Hant"), ("pt-PT", "pt"), ("qaa", "hch")]),
)
def test_format_entries_round_trips_and_escapes_formulas(name, pairs, codes):
    ranked_entries = rank_entries(Entry(*pair, 0.5) for pair in [*pairs, ("=SUM(A1)", '"+kita"')])
    Path(name).write_bytes(format_entries(ranked_entries, Direction(*codes), is_csv=name.endswith("csv")).encode())
    assert read_pairs(name, *codes) == [entry[:2] for entry in ranked_entries]
    for separator in "\t,;":
        rows = csv.reader(Path(name).read_text(encoding="utf-8").splitlines(), delimiter=separator)
        assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data": None}, "Give one of parallel DATA, --phrase-table FILE and --wikipedia CATEGORY."),
        ({"phrase_table": "table.tsv"}, "not DATA and --phrase-table"),
        ({"tgt_lang": None}, "--src-lang and --tgt-lang"),
        ({"depth": 1}, "--depth is for --wikipedia, not for DATA"),
        ({"min_scor": 1}, "Did you mean 'min_score'"),
        ({"min_score": -0.5}, "min_score: .* greater than or equal to 0"),
        ({"min_count": 1000}, "no entries in the data. Add data, or lower"),
        ({"output": "pairs.tsv"}, "is the input too"),
        ({"data": ".", "output": "pairs.tsv"}, "is the input too"),
        ({"data": None, "phrase_table": "pairs.tsv", "output": "./pairs.tsv"}, "is the input too"),
        ({"data": None, "phrase_table": "absent.gz"}, "Cannot read absent.gz"),
        ({"output": "words.xlsx"}, "ends in .tsv or .csv"),
    ],
)
def test_build_dictionary_rejects_invalid_arguments(overrides, message):
    original_content = Path(toys.write_tsv("pairs.tsv", toys.TRAIN[:20])).read_bytes()
    with pytest.raises(UserError, match=message):
        build_dictionary(**{"data": "pairs.tsv", "src_lang": "en", "tgt_lang": "de"} | overrides)
    assert [file.read_bytes() for file in Path().iterdir()] == [original_content]


def test_build_dictionary_enforces_size_limits(monkeypatch):
    monkeypatch.setattr(entries, "MAX_ENTRIES", 3)
    with pytest.raises(UserError, match="over 3 entries"):
        build_from_phrase_table(PHRASE_TABLE)
    monkeypatch.setattr(dictionary_building, "MAX_PAIRS", 19)
    with pytest.raises(UserError, match="over 19 pairs"):
        build_dictionary(toys.write_tsv("pairs.tsv", toys.TRAIN[:20]), "en", "de")
