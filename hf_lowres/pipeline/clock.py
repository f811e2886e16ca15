"""A run's elapsed time across restarts, and the time reserved for its final evaluation."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hf_lowres.errors import UserError
from hf_lowres.files import read_json, write_json

_SAVE_INTERVAL_SECONDS = 5
# The decoding time of a test sentence (beam search) relative to a dev sentence (greedy search).
BEAM_SEARCH_COST = 2


@dataclass
class EvaluationTimeBudget:
    """The time reserved for evaluating the run's output model on the test sets.

    Args:
        measured_seconds (`float`):
            The part that was measured by evaluating the baseline model.
        unmeasured_sentence_count (`int`):
            The number of test sentences if there is no baseline. Their time is estimated from the last dev evaluation.
        max_estimated_seconds (`float`):
            Upper bound of that estimate, because an undertrained model generates up to the length limit.
        get_seconds_per_dev_sentence (`Callable[[], float]`):
            Returns the decoding time per sentence of the last dev evaluation.
    """

    measured_seconds: float = 0.0
    unmeasured_sentence_count: int = 0
    max_estimated_seconds: float = 0.0
    get_seconds_per_dev_sentence: Callable[[], float] = lambda: 0.0

    @property
    def seconds(self) -> float:
        """The total reserved time."""
        seconds_per_sentence = max(BEAM_SEARCH_COST * self.get_seconds_per_dev_sentence(), 1 / 200)
        estimated_seconds = self.unmeasured_sentence_count * seconds_per_sentence
        return self.measured_seconds + min(estimated_seconds, self.max_estimated_seconds)

    @contextmanager
    def track_dev_speed(self, get_seconds_per_dev_sentence: Callable[[], float]) -> Iterator[None]:
        """Use `get_seconds_per_dev_sentence` inside the block, then keep its last value and release the callable."""
        self.get_seconds_per_dev_sentence = get_seconds_per_dev_sentence
        try:
            yield
        finally:
            last_value = get_seconds_per_dev_sentence()
            self.get_seconds_per_dev_sentence = lambda: last_value


class Clock:
    """Measures a run's elapsed time, summed over restarts.

    Args:
        file (`Path`):
            The JSON file that stores the elapsed time and the marks.
        start_time (`float`):
            The `time.monotonic()` at which this process started the run.
    """

    def __init__(self, file: Path, start_time: float) -> None:
        saved: dict = read_json(file) if file.exists() else {"seconds": 0.0, "marks": {}}
        self._file = file
        self._offset = saved["seconds"] - start_time
        self._marks: dict[str, float] = saved["marks"]

    @property
    def seconds(self) -> float:
        return time.monotonic() + self._offset

    def mark(self, name: str) -> float:
        """Return the elapsed time at which `name` was first marked, in this process or an earlier one."""
        return self._marks.setdefault(name, self.seconds)

    def _save(self) -> None:
        # If the disk is full, the run's next write reports it.
        with suppress(UserError, OSError):
            write_json(self._file, {"seconds": self.seconds, "marks": dict(self._marks)})

    @contextmanager
    def save_periodically(self) -> Iterator[None]:
        """Save the clock from a background thread, so that the time of a killed process is counted."""
        stop_event = threading.Event()

        def save_until_stopped() -> None:
            while not stop_event.wait(_SAVE_INTERVAL_SECONDS):
                self._save()

        thread = threading.Thread(target=save_until_stopped, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
            self._save()
