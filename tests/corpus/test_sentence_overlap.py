import pytest

from hf_lowres.corpus import segmentation_v1
from hf_lowres.corpus.splits import SplitInputs, create_splits
from hf_lowres.corpus.table import Corpus
from hf_lowres.corpus.versions import split_monolingual
from hf_lowres.text.languages import Direction

FERRY, BRIDGE, HARBOR = (
    "The ferry leaves at noon.",
    "Nobody crosses the old bridge in winter.",
    "A storm closed the harbor for a week.",
)


def create_corpus(sources, label, language="en"):
    return Corpus.from_pairs(Direction(language, "qaa"), sources, [f"{label} {index}" for index in range(len(sources))])


def create_test_splits(train, test, language="en", **options):
    corpora = {"train": create_corpus([*train, "filler"], "train", language)}
    inputs = SplitInputs(
        corpora, create_corpus(["dev"], "dev", language), {"test": create_corpus(test, "test", language)}
    )
    return create_splits(inputs, **options)


def find_dropped(train, test, language="en", **options):
    kept_sources = create_test_splits(train, test, language, **options).training["train"].sources
    return [source for source in train if source not in kept_sources]


@pytest.mark.parametrize(
    ("language", "sentence", "segment"),
    [
        ("en", FERRY, f"{BRIDGE} {FERRY} {HARBOR}"),
        ("en", FERRY.upper(), f"{BRIDGE} {FERRY}".lower()),
        ("en", FERRY, f"{FERRY[:-1]} {BRIDGE}"),
        ("en", FERRY, f'She wrote: "{FERRY}"'),
        ("en", FERRY, f"<p>{BRIDGE}</p><p>{FERRY}</p>"),
        ("en", "Dr. Lee met Mr. J. Fox today.", f"Dr. Lee met Mr. J. Fox today. {BRIDGE}"),
        (
            "en",
            "we row to the island and walk back along the beach",
            "then we row to the island and walk back along the beach too",
        ),
        ("zh", "渡轮中午十二点出发。", "冬天没有人过桥。渡轮中午十二点出发。港口关闭了一周。"),
        ("hi", "नाव दोपहर में घाट से निकलती है।", "पुल बहुत पुराना है। नाव दोपहर में घाट से निकलती है।"),
        ("th", "เรือข้ามฟากออกจากท่าตอนเที่ยงวัน", "ไม่มีใครข้ามสะพาน เรือข้ามฟากออกจากท่าตอนเที่ยงวัน"),
    ],
)
def test_create_splits_drops_a_sentence_inside_a_segment_and_vice_versa(language, sentence, segment):
    assert find_dropped([segment], [sentence], language) == [segment]
    assert find_dropped([sentence], [segment], language) == [sentence]


def test_create_splits_drops_a_paragraph_that_shares_one_sentence():
    assert find_dropped([f"{BRIDGE} {FERRY}"], [f"{FERRY} {HARBOR}"]) == [f"{BRIDGE} {FERRY}"]


def test_create_splits_finds_a_sentence_on_the_target_side():
    train = Corpus.from_pairs(Direction("qaa", "en"), ["a", "b"], [f"{BRIDGE} {FERRY}", HARBOR])
    dev = Corpus.from_pairs(Direction("qaa", "en"), ["c"], [FERRY])
    test = Corpus.from_pairs(Direction("qaa", "en"), ["d"], ["e"])
    assert create_splits(SplitInputs({"train": train}, dev, {"test": test})).dropped["overlaps dev"].sources == ["a"]


@pytest.mark.parametrize(
    ("language", "phrase", "segment"),
    [
        ("en", "Thank you.", f"Thank you. {BRIDGE}"),
        ("en", FERRY, "The ferry leaves at noon on weekdays."),
        ("en", "Save the file as", 'Choose "Save the file as" from the menu.'),
        ("en", "The ferry leaves at gate 1", "The ferry leaves at gate 12. Hurry."),
        ("de", "Kinder spielen auf dem Hof.", "Zwei müde Kinder spielen auf dem Hof."),
    ],
)
def test_create_splits_keeps_phrases_and_parts_of_sentences(language, phrase, segment):
    assert find_dropped([segment], [phrase], language) == []
    assert find_dropped([phrase], [segment], language) == []


@pytest.mark.parametrize(("sentence", "limit"), [(BRIDGE, 10), ("Please try again later.", 2)])
def test_create_splits_keeps_a_stock_phrase_of_many_segments(sentence, limit):
    train = [f"Notice {index}! {sentence}" for index in range(limit + 1)]
    assert find_dropped(train, [sentence]) == []
    assert find_dropped(train[:limit], [sentence]) == train[:limit]


def test_create_splits_counts_copies_of_a_segment_once():
    train = [f"{FERRY} {BRIDGE}"] * 30
    assert find_dropped(train, [BRIDGE]) == train


def test_create_splits_finds_a_very_long_sentence():
    sentence = " ".join(f"word{index}" for index in range(300))
    assert find_dropped([f"{FERRY} {sentence}"], [sentence]) == [f"{FERRY} {sentence}"]


def test_without_leaks_drops_synthetic_pairs_in_the_reverse_direction():
    synthetic = Corpus.from_pairs(Direction("qaa", "en"), ["a", "b"], [f"{BRIDGE} {FERRY}", HARBOR])
    assert create_test_splits([], [FERRY]).without_leaks(synthetic)[0].targets == [HARBOR]
    assert len(create_test_splits([], [FERRY], data_version=1).without_leaks(synthetic)[0]) == 2


def test_create_splits_compares_whole_segments_in_data_version_1():
    assert find_dropped([f"{BRIDGE} {FERRY}", FERRY], [FERRY], data_version=1) == [FERRY]


def test_split_monolingual_is_frozen_in_data_version_1():
    text = 'Lift max. Two boxes.\nSee <a title="One. Two">this\n%s\t1. Open www.example.org/A.B now. then rest.'
    expected = [
        "Lift max.",
        "Two boxes.",
        'See <a title="One. Two">this',
        "1. Open www.example.org/A.B now. then rest.",
    ]
    assert split_monolingual(text, "en", data_version=1) == expected
    assert segmentation_v1.remove_placeholders(r"%s {name} `code` C:\Data").split() == ["`code`", r"C:\Data"]


@pytest.mark.parametrize("sentence", ["The council passed the budget in 2019.", "Dr. Lee gave the last ticket to Tom."])
def test_create_splits_drops_sentence_that_ends_at_ambiguous_period(sentence):
    segment = f"{FERRY} {sentence} {HARBOR}"
    assert find_dropped([segment], [f"{sentence} {BRIDGE}"]) == [segment]
