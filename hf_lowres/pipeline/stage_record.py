"""Running a stage at most once. A stage whose directory has a stage.json is finished, and its outcome is loaded."""

import time
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from hf_lowres import processes
from hf_lowres.files import delete_directory, read_versioned_json, write_json
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.pipeline.stage import Context, Made, Outcome, Stage, State
from hf_lowres.progress import log

_RECORD_FILE = "stage.json"
_RECORD_FORMAT = 1


def run_or_load_stage(stage: Stage, name: str, state: State, context: Context, title: str | None) -> Outcome:
    """Run `stage` unless it has finished before, and return its stored outcome.

    Args:
        stage (`Stage`):
            The stage to run.
        name (`str`):
            The stage's name in its record.
        state (`State`):
            The models and corpora from the earlier stages.
        context (`Context`):
            The stage's context, with its output directory.
        title (`str` or `None`):
            Logged if the stage has to run.
    """
    stage_directory = context.folder
    record_file = stage_directory / _RECORD_FILE
    if not processes.on_main(record_file.exists):
        if title:
            log.info(title)
        # Substages of different stages may have the same name, so the clock's key is the path below stages/.
        relative_path = "/".join(reversed([*takewhile("stages".__ne__, reversed(stage_directory.parts))]))
        start_time = context.clock.mark(f"stage {relative_path}") if context.clock else time.monotonic()
        outcome = stage.run(state, context)
        end_time = context.clock.seconds if context.clock else time.monotonic()
        seconds = round(end_time - start_time, 1)
        record = {"name": name, "use": stage.use, "seconds": seconds, "updates": 0, "tokens_per_second": 0.0}
        outputs = _serialize_outputs(outcome, stage_directory)
        content = {"format": _RECORD_FORMAT, "record": record | outcome.record, **outputs}
        processes.on_main(lambda: write_json(record_file, content))
    processes.on_main(lambda: stage.delete_training_state(context))
    return _deserialize_outcome(read_versioned_json(record_file, _RECORD_FORMAT), stage_directory)


def run_substage(stage: Stage, name: str, state: State, context: Context, time_fraction: float) -> Outcome:
    """Run `stage` inside another stage, in a subdirectory of that stage's directory.

    Args:
        stage (`Stage`):
            The substage.
        name (`str`):
            The name of the substage and of its directory.
        state (`State`):
            The substage's input models and corpora.
        context (`Context`):
            The enclosing stage's context.
        time_fraction (`float`):
            The substage's fraction of the remaining time; 0 means no limit.
    """
    substage_context = replace(context, folder=context.folder / name).limit_time(time_fraction)
    return run_or_load_stage(stage, name, state, substage_context, f"Part {name}")


def delete_stage_outputs(stage_directory: Path) -> None:
    """Delete everything but stage.json from the `stage_directory` of a finished stage whose outputs are unused."""
    for path in list(stage_directory.iterdir()):
        if path.name != _RECORD_FILE:
            delete_directory(path)


def get_dev_scores(record: dict[str, Any]) -> tuple[float | None, float | None]:
    """Return the initial and the selected dev score in a stage's `record`; either is `None` if it is absent."""
    initial_score = next((point["score"] for point in record.get("dev", ()) if not point["update"]), None)
    return initial_score, record.get("chosen", {}).get("score")


def _serialize_outputs(outcome: Outcome, stage_directory: Path) -> dict[str, Any]:
    def make_relative(path: Path) -> str:
        return path.relative_to(stage_directory).as_posix()

    pairs = outcome.pairs and {
        "file": make_relative(outcome.pairs.file),
        "synthetic": outcome.pairs.synthetic,
        "tagged": outcome.pairs.tagged,
        "noised": outcome.pairs.noised,
    }
    return {
        "settled": outcome.resolved_options,
        "model": outcome.model and make_relative(outcome.model.path),
        "reverse": outcome.reverse and make_relative(outcome.reverse.path),
        "pairs": pairs,
    }


def _deserialize_outcome(content: dict[str, Any], stage_directory: Path) -> Outcome:
    model, reverse = (content[key] and ModelDirectory(stage_directory / content[key]) for key in ("model", "reverse"))
    pairs = content["pairs"] and Made(**content["pairs"] | {"file": stage_directory / content["pairs"]["file"]})
    return Outcome(content["record"], content["settled"], model, reverse, pairs)
