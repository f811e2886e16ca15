import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_lowres import UserError
from hf_lowres.corpus.cleaning import analyze_corpus
from hf_lowres.corpus.load import find_complete_pairs, parse_data, read_item
from hf_lowres.corpus.splits import SplitInputs, create_splits
from hf_lowres.corpus.table import Corpus, find_document_segments
from hf_lowres.text.languages import Direction

from fixtures import stories, toys

EN_DE = Direction("en", "de")
DOCUMENTS = [toys.TRAIN[:3], toys.TRAIN[3:4], toys.TRAIN[4:6]]
PAIRS = toys.TRAIN[:6]
IDS = ["a", "a", "a", "b", "c", "c"]


def list_documents(corpus):
    return [
        list(zip(*corpus.take(segment).sides, strict=True))
        for segment in find_document_segments(corpus.compute_continuation_mask())
    ]


def read_complete_pairs(item):
    corpus = read_item(parse_data(item)[0], EN_DE, "train")
    return corpus.take(find_complete_pairs(corpus))


def write_lines(name, lines):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name


def write_aligned_files(blank_line_count):
    for side, code in enumerate(EN_DE):
        write_lines(
            f"text.{code}",
            [line for pairs in DOCUMENTS for line in [*(pair[side] for pair in pairs), *[""] * blank_line_count]],
        )
    return "text"


def write_records():
    records = [{"Doc": name, "translation": {"en": en, "de": de}} for name, (en, de) in zip(IDS, PAIRS, strict=True)]
    return write_lines("text.jsonl", map(json.dumps, records))


def write_document_files():
    for index, pairs in enumerate(DOCUMENTS):
        write_lines(f"all/{index}.tsv", map("\t".join, pairs))
    return "all"


ITEM_FACTORIES = {
    "blank lines": lambda: {"path": write_aligned_files(1), "documents": "true"},
    "more blank lines than required": lambda: {"path": write_aligned_files(3), "documents": 2},
    "empty rows": lambda: stories.write_data_item("text.tsv", DOCUMENTS),
    "a file of ids": lambda: {"path": write_aligned_files(0), "documents": write_lines("ids.txt", IDS)},
    "a column": lambda: {
        "path": write_lines(
            "text.csv",
            [
                "Notes",
                "Doc ID;en;de",
                *(";".join([document_id, *pair]) for document_id, pair in zip(IDS, PAIRS, strict=True)),
            ],
        ),
        "documents": "doc_id",
    },
    "a field": lambda: {"path": write_records(), "documents": "doc"},
    "files": lambda: {"path": write_document_files(), "documents": "files"},
}


@pytest.mark.parametrize("name", ITEM_FACTORIES)
def test_read_item_accepts_each_document_boundary_format(name):
    assert list_documents(read_complete_pairs(ITEM_FACTORIES[name]())) == DOCUMENTS


def test_read_item_ignores_too_few_blank_lines():
    assert list_documents(read_complete_pairs({"path": write_aligned_files(1), "documents": 2})) == [PAIRS]


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        (IDS[:5], "no id for line 6"),
        (IDS * 2, "more ids than"),
        ("uvwxyz", "has two sentences"),
        (None, "nor a column"),
    ],
)
def test_read_item_rejects_mismatched_document_ids(documents, message):
    with pytest.raises(UserError, match=message):
        read_complete_pairs(
            {"path": write_aligned_files(0), "documents": write_lines("ids.txt", documents) if documents else "story"}
        )


def test_document_segments_split_at_dropped_sentence():
    pairs = [*PAIRS[:2], ("dog.", ""), *PAIRS[2:4]]
    assert list_documents(read_complete_pairs(stories.write_data_item("text.tsv", [pairs]))) == [PAIRS[:2], PAIRS[2:4]]


@settings(max_examples=8)
@given(st.integers(3, 6), st.randoms(use_true_random=False))
def test_create_splits_keeps_documents_intact_and_keeps_stock_phrases(size, generator):
    long_pairs = [
        (f"{source} {index} is a sentence of some length.", f"{target} {index} ist ein Satz von Länge.")
        for index, (source, target) in enumerate(toys.TRAIN)
    ]
    documents = [[("Hello.", "Hallo."), *long_pairs[start : start + size]] for start in range(0, 60 * size, size)]

    def split_documents(input_documents):
        corpus = read_complete_pairs(stories.write_data_item("text.tsv", input_documents))
        result = create_splits(SplitInputs({"train": corpus}, None, {}, {"train": analyze_corpus(corpus).reasons}))
        assert result.stock_phrase_count
        held_out_sets = (result.tests["held-out"], result.dev)
        return [sorted(list_documents(held_out)) for held_out in held_out_sets], result.training["train"]

    (test, dev), train = split_documents(documents)
    assert test
    assert dev
    assert all(document in documents for document in test + dev)
    assert {*train.sources} & {source for document in test + dev for source, _ in document} == {"Hello."}
    (new_test, new_dev), new_train = split_documents(generator.sample(documents * 2, 2 * len(documents)))
    assert (new_test, new_dev) == (test, dev)
    assert len(new_train) <= len(train) + 2


def test_corpus_load_accepts_file_without_document_columns():
    import pyarrow as pa

    table = Corpus.from_pairs(EN_DE, ["a"], ["b"]).table.drop_columns(["document", "position"])
    table = table.replace_schema_metadata({"direction": json.dumps(EN_DE)})
    with pa.ipc.new_file("old.arrow", table.schema) as writer:
        writer.write_table(table)
    assert Corpus.load(Path("old.arrow")).table == Corpus.from_pairs(EN_DE, ["a"], ["b"]).table


def test_read_item_finds_blank_line_after_multiline_record():
    pairs = [("One\nmore.", "Eins\nmehr."), *PAIRS[:3]]
    lines = [json.dumps({"en": en, "de": de}) for en, de in pairs]
    path = write_lines("text.jsonl", [*reversed(lines[:2]), "", *lines[2:]])
    assert list(map(len, list_documents(read_complete_pairs({"path": path, "documents": True})))) == [2, 2]


def test_read_item_rejects_long_text_without_document_boundary():
    with pytest.raises(UserError, match="no document boundary of 1 blank lines"):
        read_complete_pairs({"path": toys.write_tsv("text.tsv", toys.TRAIN), "documents": True})


def test_create_splits_drops_short_chinese_sentence():
    sources, targets = (
        ["你好。", "飓风预计将在墨西哥登陆。", "再说。"],
        ["Hello.", "The storm will land in Mexico.", "Later."],
    )
    train = Corpus.from_pairs(Direction("zh", "en"), sources, targets, continuation_mask=[False, True, True])
    test = Corpus.from_pairs(train.direction, sources[:2], targets[:2])
    assert create_splits(SplitInputs({"train": train}, None, {"test": test})).training["train"].targets == [
        "Hello.",
        "Later.",
    ]


def test_create_splits_holds_out_same_documents_in_all_languages():
    def create_inputs(src, tgt):
        continuation_mask = [bool(index % 4) for index in range(600)]
        sides = [
            [
                f"{text} {index} {code} and some more words"
                for index, (text,) in enumerate(toys.convert_to_languages(toys.TRAIN, code))
            ]
            for code in (src, tgt)
        ]
        return SplitInputs(
            {"train": Corpus.from_pairs(Direction(src, tgt), *sides, continuation_mask=continuation_mask)}, None, {}
        )

    result = create_splits(create_inputs("en", "de"), create_inputs("fr", "en"))
    assert len({len(splits.training["train"]) for splits in result.all_directions}) == 1
    assert len(result.training["train"]) > 440
