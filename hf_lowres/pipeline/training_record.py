"""Typed access to the training results in a stage's record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

_SELECTION_KEY = "chosen"


@dataclass(frozen=True)
class TrainingRecord:
    """The checkpoint selection of a stage that trained a model.

    Args:
        selected_initial_weights (`bool`):
            Whether no checkpoint was better on dev than the weights that the stage started from.
        selected_score (`float` or `None`):
            The dev score of the selected weights; `None` without a dev set.
        direction_name (`str` or `None`):
            `"forward"`, `"reverse"` or `"both"`; `None` if the record names no direction.
    """

    selected_initial_weights: bool
    selected_score: float | None
    direction_name: str | None

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Parse the `record` of a training stage, as stored in stage.json and metrics.json."""
        selection = record[_SELECTION_KEY]
        return cls(selection["kind"] == "start", selection["score"], record.get("direction"))


def parse_training_records(records: Iterable[Mapping[str, Any]]) -> list[TrainingRecord]:
    """Parse the `records` of stages that trained a model, and skip the others."""
    return [TrainingRecord.from_dict(record) for record in records if _SELECTION_KEY in record]
