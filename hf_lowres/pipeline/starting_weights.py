"""Detecting a run in which training did not improve the initial model, and restoring its added characters."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hf_lowres.corpus.splits import Splits
from hf_lowres.corpus.table import TextColumn
from hf_lowres.pipeline.stage import DirectionName
from hf_lowres.pipeline.training_record import parse_training_records
from hf_lowres.text.languages import Direction

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

Record = dict[str, Any]


def has_start_won(records: Sequence[Record]) -> bool:
    """Return whether every training of the forward model in the stages' `records` selected its initial weights."""
    trainings = parse_training_records(part for record in records for part in (record.get("first", {}), record))
    forward_trainings = [training for training in trainings if training.direction_name not in (None, "reverse")]
    return bool(forward_trainings) and all(training.selected_initial_weights for training in forward_trainings)


def collect_added_characters(records: Sequence[Record], direction_name: DirectionName = "forward") -> str:
    """Return the characters that the stages' `records` report as added to the model for `direction_name`."""
    key = "added" if direction_name == "forward" else "reverse_added"
    additions = filter(None, (record.get(key) for record in _walk_forward_records(records)))
    return "".join(sorted({character for addition in additions for character in addition["characters"]}))


def _walk_forward_records(records: Sequence[Record]) -> Iterator[Record]:
    for record in records:
        if record.get("kept", True) and record.get("direction") != "reverse":
            yield record
            yield from _walk_forward_records([*filter(None, [record.get("first")]), *record.get("parts", ())])


def restore_characters(model: "LoadedModel", directions: Sequence[Direction], splits: Splits, characters: str) -> None:
    """Extend a starting model's vocabulary as training did, so that its tokenizer loses none of the run's text.

    Args:
        model (`LoadedModel`):
            The starting model, which changes in place. Its existing weights stay as they are.
        directions (`Sequence[Direction]`):
            The directions that the output model translates.
        splits (`Splits`):
            The training text, which tells which of its tokenizer's two sides needs a character.
        characters (`str`):
            The added characters. Those from other text, such as synthetic pairs, are added to the target side.
    """
    from hf_lowres.models.editing.vocabulary_extension import add_languages

    corpora = [corpus for direction_splits in splits.all_directions for corpus in direction_splits.training.values()]
    sides = [entry for corpus in corpora for entry in zip(corpus.direction, corpus.sides, strict=True)]

    def get_texts(language: str) -> list[Sequence[str]]:
        return [splits.get_monolingual_text(language), *(side for code, side in sides if code == language)]

    for direction in directions:
        sources = TextColumn.concatenate(get_texts(direction.src))
        targets = TextColumn.concatenate([*get_texts(direction.tgt), [characters]])
        add_languages(model, direction, [sources, targets])
