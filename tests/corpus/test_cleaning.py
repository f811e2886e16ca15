import json
import random
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from hf_lowres import UserError, inspect, run
from hf_lowres.corpus.cleaning import MESSAGE_KEY, analyze_corpus
from hf_lowres.corpus.lengths import LengthModel
from hf_lowres.corpus.load import parse_data, read_item
from hf_lowres.corpus.splits import SplitInputs, create_splits
from hf_lowres.text.alphabet import find_extra_letters
from hf_lowres.text.identification import LanguageIdentifier
from hf_lowres.text.languages import Direction

from fixtures import tables, toys

SYLLABLES = {
    "qaa": ["ka", "m+", "tsi", "xe", "wa", "n+", "ri", "pu", "yu", "'a"],
    "qab": ["gol", "der", "bo", "len", "sɔr", "fɛn", "dum", "jo", "éb"],
    "qac": ["क्ष", "मि", "रा", "त्\u200d", "नी", "से", "लो"],
    "qad": list("山水日月人口木火土金"),
}


def generate_pairs(count, tgt="qab", seed=0):
    """Return word-for-word translations between two synthetic languages."""
    words = {
        code: ["".join(random.Random(index).choices(SYLLABLES[code], k=1 + index % 3)) for index in range(400)]
        for code in SYLLABLES
    }
    generator = random.Random(seed)
    sentences = [generator.choices(range(400), k=generator.randint(4, 25)) for _ in range(count)]

    def render_sentence(word_indices, code):
        separator = "" if code == "qad" else " "
        return separator.join(words[code][index] for index in word_indices)

    return [(render_sentence(indices, "qaa"), render_sentence(indices, tgt)) for indices in sentences]


def create_corpus(pairs, direction=("qaa", "qab")):
    return read_item(parse_data(toys.write_tsv("pairs.tsv", pairs))[0], Direction(*direction), "train")


@pytest.mark.parametrize("tgt", ["qab", "qac", "qad"])
def test_analyze_corpus_finds_each_noise_type_in_any_script(tgt):
    clean_pairs = generate_pairs(300, tgt)
    long_pairs = [pair for pair in generate_pairs(60, tgt, seed=1) if len(pair[0]) > 70]
    english = "The committee will meet again on Thursday to discuss the budget for the coming year."
    noisy_pairs = {
        "a side is empty": (long_pairs[0][0], " "),
        "duplicate": tuple(unicodedata.normalize("NFD", side) for side in clean_pairs[7]),
        "untranslated copy": (long_pairs[1][0], long_pairs[1][0]),
        "swapped sides": long_pairs[2][::-1],
        "wrong language": (english, long_pairs[3][1]),
        "length mismatch": (long_pairs[4][0] * 4, long_pairs[4][1][:12]),
    }
    result = analyze_corpus(create_corpus([*clean_pairs, ("Paris", "Paris"), *noisy_pairs.values()], ("qaa", tgt)))
    assert result.reasons.tolist() == [None] * 301 + list(noisy_pairs)
    assert not result.misalignments
    assert not result.errors


def test_language_identifier_learns_unknown_languages():
    (sources, targets), (new_sources, new_targets) = (
        zip(*generate_pairs(40, seed=seed), strict=True) for seed in (0, 1)
    )
    identifier = LanguageIdentifier({"qaa": sources, "qab": targets})
    assert (
        identifier.identify([*new_sources, *new_targets, "12", ""], "qaa") == ["qaa"] * 40 + ["qab"] * 40 + ["qaa"] * 2
    )


def test_find_extra_letters_infers_letters_from_corpus():
    assert find_extra_letters([f"{source}, {source}." for source, _ in generate_pairs(50)]) == "'+"


def test_analyze_corpus_keeps_copies_between_close_varieties():
    pairs = [(source, source.replace("xeka", "xoka")) for source, _ in generate_pairs(600)]
    assert 300 < sum(source == target for source, target in pairs) < 580
    assert analyze_corpus(create_corpus(pairs)).keep_mask.all()


def test_find_outliers_matches_hand_computed_limits():
    # Targets are half as long, so a source of 88 expects 44. With the smoothing of 12, the limits are 19 and 94.
    sources, targets = np.array([88] * 24), np.array([44] * 20 + [18, 20, 93, 95])
    assert LengthModel(sources, targets, np.ones(24, bool)).find_outliers().nonzero()[0].tolist() == [20, 23]


@pytest.mark.parametrize("shift", [1, -2])
def test_analyze_corpus_drops_shifted_range(shift):
    sources, targets = map(list, zip(*generate_pairs(400), strict=True))
    targets[100:140] = np.roll(targets[100:140], shift)
    result = analyze_corpus(create_corpus(zip(sources, targets, strict=True)))
    (misalignment,) = result.misalignments
    assert misalignment["shift"] == shift
    assert abs(misalignment["first_line"] - 101) <= 2
    assert abs(misalignment["last_line"] - 140) <= 2
    assert 36 <= (~result.keep_mask).sum() <= 44
    assert not result.errors


def test_analyze_corpus_finds_shuffled_range():
    sources, targets = map(list, zip(*generate_pairs(400), strict=True))
    targets[100:180] = random.Random(0).sample(targets[100:180], 80)
    (misalignment,) = analyze_corpus(create_corpus(zip(sources, targets, strict=True))).misalignments
    assert misalignment["shift"] == 0
    assert abs(misalignment["first_line"] - 101) <= 5
    assert abs(misalignment["last_line"] - 180) <= 5


def test_run_rejects_misaligned_or_swapped_data():
    sources, targets = map(list, zip(*generate_pairs(400), strict=True))
    toys.write_tsv("misaligned.tsv", zip(sources[:-1], targets[:50] + targets[51:], strict=True))
    with pytest.raises(UserError, match=r"misaligned\.tsv, about lines (49|50|51)-.*clean=false"):
        run("finetune", src="qaa", tgt="qab", train="misaligned.tsv", model="scratch")
    english = "The committee will meet again on day {} to discuss the budget for the coming year."
    toys.write_tsv("swapped.tsv", [(source, english.format(index)) for index, source in enumerate(sources)])
    with pytest.raises(UserError, match="sides seem swapped"):
        run("finetune", src="en", tgt="qaa", train="swapped.tsv", model="scratch")


def test_create_splits_drops_near_duplicates_of_test_sentences():
    test = [pair for pair in generate_pairs(40, seed=1) if len(pair[0]) > 70][:3]
    near_duplicates = [(f"{test[0][0]} ka", "gol der bo"), ("ka tsi", test[1][1][:30] + "x" + test[1][1][30:])]
    train = create_corpus([*generate_pairs(100), *near_duplicates, (test[2][0][:35], "bo")])
    splits = create_splits(
        SplitInputs(
            {"train": train},
            create_corpus(generate_pairs(5, seed=2)),
            {"t": create_corpus(test)},
            {"train": train.get_drop_reasons()},
        )
    )
    assert {reason: pairs.table["line"].to_pylist() for reason, pairs in splits.dropped.items()} == {
        "near twin of dev or test": [101, 102]
    }


def test_create_splits_keeps_most_templated_text(messages):
    train = create_corpus(
        [(f"this is sentence number {index} of the set", f"gol der bo len {index} dum jo") for index in range(500)]
    )
    splits = create_splits(SplitInputs({"train": train}, None, {}, {"train": analyze_corpus(train).reasons}))
    assert len(splits.training["train"]) > 330
    assert "near-duplicates" in messages.text


def test_inspect_reports_counts_and_writes_raw_pairs(toy):
    pairs = [*toys.convert_to_new_language(toys.TRAIN[:50]), ("red\u2028dog", "")]
    toys.write_tsv("pairs.tsv", [*pairs, pairs[0]])
    result = inspect("pairs.tsv", "en", "hch", model=toy("mbart50"), output="read.jsonl")
    assert (result["pairs"], result["kept"], result["dropped"]) == (52, 50, {"a side is empty": 1, "duplicate": 1})
    source, target = result["tokenizer"]["source"], result["tokenizer"]["target"]
    assert source["damaged_share"] == 0
    assert target["damaged_share"] > 0
    assert {"+", "ɛ"} <= set(target["missing_characters"])
    assert source["pieces_per_word"] < 2
    assert target["pieces_per_word"] > 2
    assert result["tokenizer"]["untagged"] == ["hch"]
    written = [json.loads(line) for line in Path("read.jsonl").read_text(encoding="utf-8").splitlines()]
    assert written == [{"translation": {"en": source, "hch": target}} for source, target in [*pairs, pairs[0]]]
    with pytest.raises(UserError, match="is the input too"):
        inspect("pairs.tsv", "en", "hch", output="pairs.tsv")

    arguments = ["inspect", "pairs.tsv", "--src-lang", "en", "--tgt-lang", "hch", "--model", toy("mbart50"), "-o", "-"]
    process = toys.run_cli(*arguments)
    assert process.stdout == Path("read.jsonl").read_text(encoding="utf-8")
    assert "Would drop 1: duplicate" in process.stderr
    assert "no tag for Huichol" in process.stderr


def test_inspect_reports_errors_per_file():
    sources, targets = map(list, zip(*generate_pairs(600), strict=True))
    for invalid_targets, cause in (
        (targets[:40] + targets[60:], "misaligned"),
        (["Bible", "notes"] * 300, "a few values"),
    ):
        files = [
            toys.write_tsv("a.tsv", generate_pairs(900, seed=1)),
            toys.write_tsv("b.tsv", zip(sources, invalid_targets, strict=False)),
        ]
        assert any(error.startswith("b.tsv") and cause in error for error in inspect(files, "qaa", "qab")["faults"])


def analyze_file(name, pairs, **options):
    contents = tables.create_all_formats(pairs)
    return analyze_corpus(
        read_item(parse_data(tables.write_file(name, contents[name]))[0], Direction("en", "de"), "train"), **options
    )


@pytest.mark.parametrize("is_copied", [False, True])
def test_analyze_corpus_judges_a_partly_translated_file_by_its_translated_rows(is_copied):
    translated = generate_pairs(60)
    untranslated = [(source, source if is_copied else "") for source, _ in generate_pairs(180, seed=1)]
    pairs = [pair for index in range(60) for pair in (translated[index], *untranslated[3 * index : 3 * index + 3])]
    result = analyze_corpus(create_corpus(pairs))
    assert result.keep_mask[::4].all()
    assert result.errors == []
    assert result.misalignments == []


def test_analyze_corpus_finds_misalignment_between_untranslated_rows():
    sources, targets = map(list, zip(*generate_pairs(200), strict=True))
    targets[100:140] = np.roll(targets[100:140], 1)
    pairs = [row for pair in zip(sources, targets, strict=True) for row in (pair, (pair[0], ""))]
    (misalignment,) = analyze_corpus(create_corpus(pairs)).misalignments
    assert misalignment["first_line"] == pytest.approx(201, abs=4)
    assert misalignment["last_line"] == pytest.approx(279, abs=4)


@pytest.mark.parametrize("name", ["a.po", "one.xlf", "a.tmx", "list.json"])
def test_analyze_corpus_keeps_terse_entries_of_records(name):
    pairs = generate_pairs(90)
    pairs[30:55] = [(source[:60], f"gol{index}") for index, (source, _) in enumerate(pairs[30:55])]
    assert analyze_file(name, pairs).keep_mask.all()
    assert analyze_file(name, pairs, data_version=1).misalignments


@pytest.mark.parametrize(("name", "expected_count"), [("a.po", 0), ("one.xlf", 0), ("a.tmx", 1), ("list.json", 1)])
def test_analyze_corpus_finds_shuffled_sentences_only_in_formats_that_aligners_write(name, expected_count):
    sources, targets = map(list, zip(*generate_pairs(300), strict=True))
    targets[100:180] = random.Random(0).sample(targets[100:180], 80)
    assert len(analyze_file(name, list(zip(sources, targets, strict=True))).misalignments) == expected_count


def test_analyze_corpus_drops_message_keys_on_either_side():
    keys = [("menu.file.open", "Öffnen"), ("retry_later", "Später"), ("ERR_NO_DISK", "Kein Platz"), ("Zu", "app:close")]
    texts = [("e.g.", "zum Beispiel"), ("notes.txt", "Notizen.txt"), ("Fol_der", "Ordner"), ("isiZulu", "Zulu")]
    texts += [("Done.", "Fertig"), ("e-mail", "Post"), ("user_id", "user_id")]
    assert (
        analyze_corpus(create_corpus([*keys, *texts], ("en", "de"))).reasons.tolist() == [MESSAGE_KEY] * 4 + [None] * 7
    )


@pytest.mark.parametrize(("name", "expected_count"), [("a.tmx", 0), ("a.po", 2)])
def test_analyze_corpus_drops_rare_message_keys_only_in_keyed_formats(name, expected_count):
    pairs = [*generate_pairs(20), ("St.Gallen", "Sankt Gallen"), ("Hello", "xin_chao")]
    assert analyze_file(name, pairs).reasons.tolist().count(MESSAGE_KEY) == expected_count


def test_analyze_corpus_drops_camel_case_keys_in_a_file_of_keys():
    pairs = [("saveButton", "Speichern"), ("emptyList", "Keine Einträge"), ("Help", "Hilfe")]
    assert analyze_corpus(create_corpus(pairs, ("en", "de"))).reasons.tolist() == [MESSAGE_KEY, MESSAGE_KEY, None]
    assert analyze_corpus(create_corpus(pairs, ("en", "de")), data_version=1).keep_mask.all()
