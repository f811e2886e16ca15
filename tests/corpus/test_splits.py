import random

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_lowres import UserError
from hf_lowres.corpus import splits
from hf_lowres.corpus.splits import SplitInputs, create_splits
from hf_lowres.corpus.table import SCHEMA, Corpus
from hf_lowres.text.languages import Direction
from hf_lowres.text.normalise import identity


def create_corpus(pairs):
    rows = [{"source": source, "target": target, "weight": 1} for source, target in pairs]
    return Corpus(Direction("en", "de"), pa.Table.from_pylist(rows, SCHEMA))


def create_numbered_pairs(indices):
    return [(f"source {index}", f"Ziel {index}") for index in indices]


def split_pairs(pairs):
    result = create_splits(SplitInputs({"train": create_corpus(pairs)}, None, {}))
    corpora = (result.training["train"], result.dev, result.tests.get("held-out", create_corpus([])))
    return [list(zip(split.sources, split.targets, strict=True)) for split in corpora]


def test_create_splits_holds_out_ten_percent_up_to_limit():
    assert [round(len(split) / 3000, 1) for split in split_pairs(create_numbered_pairs(range(3000)))] == [0.8, 0.1, 0.1]
    assert list(map(len, split_pairs(create_numbered_pairs(range(15_000))))) == [13_000, 1000, 1000]


def test_hash_text_is_stable_across_releases():
    assert splits.hash_text("Hello, world!") == splits.hash_text("hello  world") == 7660214112957654110


@settings(max_examples=25)
@given(
    st.sets(st.integers(0, 999), min_size=30, max_size=150), st.sets(st.integers(0, 999), max_size=150), st.randoms()
)
def test_create_splits_is_stable_under_reordering_and_growth(initial_indices, added_indices, generator):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splits, "MAX_HELD_OUT_PAIRS", 4)
        train, dev, test = split_pairs(create_numbered_pairs(initial_indices))
        shuffled_pairs = generator.sample(create_numbered_pairs(initial_indices), len(initial_indices))
        assert split_pairs(shuffled_pairs)[1:] == [dev, test]
        _, later_dev, later_test = split_pairs(create_numbered_pairs(initial_indices | added_indices))
    assert not set(train) & set(later_dev + later_test)


def test_create_splits_shares_no_source_or_target():
    generator = random.Random(0)
    pairs = [
        (f"{generator.choice('sS')} {generator.randrange(2000)}", f"t {generator.randrange(2000)}.")
        for _ in range(2000)
    ]
    for side in (0, 1):
        train, dev, test = ({identity(pair[side]) for pair in split} for split in split_pairs(pairs))
        assert dev
        assert test
        assert not train & dev
        assert not train & test
        assert not dev & test


def test_create_splits_drops_and_counts_leaks():
    train = [("THE DOG!", "x"), ("y", "Die  Katze"), ("caf\u00e9", "z"), ("", "leer"), ("kept", "bleibt")]
    test = [("The dog.", "Der Hund."), ("The cat.", "Die Katze.")]
    result = create_splits(
        SplitInputs(
            {"train": create_corpus(train)},
            create_corpus([("cafe\u0301", "Café"), test[0]]),
            {"test": create_corpus(test)},
        )
    )
    assert result.training["train"].sources == ["kept"]
    assert len(result.dev) == 1
    assert len(result.tests["test"]) == 2
    assert {reason: len(pairs) for reason, pairs in result.dropped.items()} == {
        "a side is empty": 1,
        "overlaps test": 3,
        "overlaps dev": 1,
    }


def test_create_splits_never_uses_test_data_as_dev():
    test = create_corpus(create_numbered_pairs(range(1000, 1020)))
    result = create_splits(
        SplitInputs({"train": create_corpus(create_numbered_pairs(range(200)))}, test, {"test": test})
    )
    assert result.dev
    assert not set(result.dev.sources) & set(test.sources)


def test_create_splits_rejects_training_data_equal_to_test():
    with pytest.raises(UserError, match="No pairs are left in `train`"):
        create_splits(
            SplitInputs(
                {"train": create_corpus(create_numbered_pairs(range(50)))},
                None,
                {"test": create_corpus(create_numbered_pairs(range(50)))},
            )
        )
