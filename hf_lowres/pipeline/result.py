"""The outputs of a finished run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_lowres.files import read_versioned_json
from hf_lowres.text.lines import read_lines

METRICS_FILE = "metrics.json"
SENTENCES_FILE = "test.jsonl"
REVERSE_MODEL_DIRECTORY = "reverse-model"
EXPORT_DIRECTORY = "ctranslate2"
METRICS_FORMAT = 1
START_WON_NOTE = "The starting model won on dev"


@dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
        folder (`Path`):
            The run directory.
        metrics (`dict[str, Any]`):
            The content of metrics.json.
        sentences (`list[dict[str, Any]]`):
            The test pairs, each with the baseline's translation as `before` and the output model's as `after`.
    """

    folder: Path
    metrics: dict[str, Any]
    sentences: list[dict[str, Any]]

    @property
    def model(self) -> Path:
        """The directory of the output model."""
        return self.folder / "model"

    @property
    def reverse_model(self) -> Path | None:
        """The directory of the reverse model, if the run has one."""
        path = self.folder / REVERSE_MODEL_DIRECTORY
        return path if path.exists() else None

    @property
    def start_won(self) -> bool:
        """Whether model/ has the initial weights. A metrics.json without the key `start_won` records it in a note."""
        return self.metrics.get("start_won", any(note.startswith(START_WON_NOTE) for note in self.metrics["notes"]))

    @classmethod
    def open(cls, run_directory: Path) -> "Result | None":
        """Load the run in `run_directory`, or return `None` if it is unfinished. It does not need `stages/`."""
        if not all((run_directory / name).exists() for name in (METRICS_FILE, "model")):
            return None
        metrics = {"format": METRICS_FORMAT, **read_versioned_json(run_directory / METRICS_FILE, METRICS_FORMAT)}
        sentences = []
        if (run_directory / SENTENCES_FILE).exists():
            sentences = [json.loads(line) for line in read_lines(run_directory / SENTENCES_FILE)]
        return cls(run_directory, metrics, sentences)
