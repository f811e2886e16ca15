"""Seeded property tests of the reader of delimited text."""

import csv
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hf_lowres import UserError
from hf_lowres.corpus.readers import Request
from hf_lowres.corpus.readers.delimited import read_delimited
from hf_lowres.text.languages import Direction

from fixtures.tables import format_delimited, write_file

INLINE_TOKENS = ["dog", "Haus", " ", '"', '""', ",", ", ", ";", "|", "|||", "=", "'", "\\", "#"]
LINE_TOKENS = [*INLINE_TOKENS, "\t", "\r"]


def create_tables(tokens):
    affixes = st.lists(st.sampled_from(tokens), max_size=3).map("".join)
    cells = st.builds("{}word{}".format, affixes, affixes)
    return st.lists(st.tuples(cells, cells), min_size=1, max_size=4)


def parse_pairs(name, text, data_version=2):
    rows = read_delimited(Path(write_file(name, text)), Request(Direction("en", "de"), data_version=data_version))
    return [(row.source.strip(), row.target.strip()) for row in rows]


def strip_cells(rows, characters=None):
    return [tuple(cell.strip(characters) for cell in row) for row in rows]


@given(
    st.sampled_from(["a.csv", "a.tsv"]),
    st.lists(st.sampled_from([*LINE_TOKENS, "\n", "\r\n", "\ufeff", "\0", "en", "de", "Source", "sep="]), max_size=25),
)
def test_read_delimited_returns_rows_or_raises_user_error(name, tokens):
    text = "".join(tokens)
    with suppress(UserError):
        assert len(parse_pairs(name, text)) <= text.count("\n") + text.count("\r") + 1


@given(create_tables([*LINE_TOKENS, "\n"]), st.sampled_from(",;\t"))
@example([("a\tword", "word"), ("word\t\nword", "word")], "\t")
def test_read_delimited_inverts_a_writer_that_quotes_every_cell(rows, separator):
    text = format_delimited([("en", "de"), *rows], delimiter=separator, quoting=csv.QUOTE_ALL)
    expected = [tuple(cell.replace("\r\n", "\n") for cell in row) for row in strip_cells(rows)]
    assert parse_pairs("a.txt", text) == expected


@given(create_tables(LINE_TOKENS), st.sampled_from(",;"))
def test_read_delimited_inverts_a_csv_writer_that_quotes_minimally(rows, separator):
    assert parse_pairs("a.csv", format_delimited([("en", "de"), *rows], delimiter=separator)) == strip_cells(rows)


@settings(max_examples=30)
@given(create_tables(LINE_TOKENS))
@example([("|||word", "word")])
@example([("word", "word"), ("a\tword", "word")])
def test_read_delimited_takes_no_separator_from_inside_quotes(rows):
    assert parse_pairs("a.csv", format_delimited(rows, quoting=csv.QUOTE_ALL)) == strip_cells(rows)


@given(create_tables(INLINE_TOKENS))
@example([('"word', "word"), ("word", "word"), ('word"', "word")])
def test_read_delimited_loses_no_row_to_stray_quotes(rows):
    pairs = parse_pairs("a.tsv", "en\tde\n" + "".join(f"{source}\t{target}\n" for source, target in rows))
    unquoted = [strip_cells([cell.replace('"', "") for cell in row] for row in table) for table in (pairs, rows)]
    assert unquoted[0] == unquoted[1]


@pytest.mark.parametrize("cell", ["Name\tValue", "first\rsecond"])
def test_read_delimited_unquotes_a_spreadsheet_cell_with_a_tab_or_cr(cell):
    rows = [("one, two", "eins, zwei"), (cell, "Text")]
    assert parse_pairs("a.tsv", format_delimited([("en", "de"), *rows], delimiter="\t")) == rows


def test_read_delimited_keeps_the_separator_choice_of_data_version_1():
    assert parse_pairs("a.csv", "one,eins\ntwo\t2,zwei\n") == [("one", "eins"), ("two\t2", "zwei")]
    assert parse_pairs("a.csv", "two\t2,zwei\none,eins\n", data_version=1) == [("two", "2,zwei"), ("one,eins", "")]
