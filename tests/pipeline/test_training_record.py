import pytest

from hf_lowres.pipeline.starting_weights import has_start_won
from hf_lowres.pipeline.training_record import TrainingRecord, parse_training_records


def create_record(kind, direction="forward"):
    return {"chosen": {"kind": kind, "update": 0, "score": 12.5}, "direction": direction}


def test_parse_training_records_skips_stages_that_did_not_train():
    records = [{"pairs": 3}, create_record("start", "reverse")]
    assert parse_training_records(records) == [TrainingRecord(True, 12.5, "reverse")]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([{"pairs": 3}], False),
        ([create_record("start"), create_record("checkpoint", "reverse")], True),
        ([create_record("start"), create_record("checkpoint", "both")], False),
        ([create_record("start") | {"first": create_record("checkpoint")}], False),
    ],
)
def test_has_start_won_requires_every_forward_training_to_keep_its_initial_weights(records, expected):
    assert has_start_won(records) is expected
