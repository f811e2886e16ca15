"""Logging and progress bars. Both write to stderr, so that stdout holds only results."""

import logging
import sys
from typing import Any

from tqdm.auto import tqdm

from hf_lowres.processes import is_main_process

log = logging.getLogger("hf_lowres")


class _TqdmHandler(logging.Handler):
    """Writes log records above any active progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


log.addHandler(_TqdmHandler())
log.addFilter(lambda record: is_main_process())
log.setLevel(logging.INFO)
log.propagate = False


class _LogFileStream:
    """Writes each refresh of a progress bar as a separate line, for a stderr that is not a terminal."""

    def write(self, text: str) -> None:
        if text := text.replace("\x1b[A", "").strip():
            print(text, file=sys.stderr)

    def flush(self) -> None:
        sys.stderr.flush()


def create_progress_bar(description: str, total: int | None, unit: str, *, show: bool = True, **options: Any) -> tqdm:
    """Create a progress bar that appears after two seconds. In a log file it refreshes at most every ten seconds.

    Args:
        description: The label in front of the bar.
        total: The expected number of units, if known.
        unit: The name of one unit.
        show: `False` disables the bar. It is always disabled outside the main process and above the INFO log level.
        **options: Passed to `tqdm`.
    """
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        disable=not (show and is_main_process() and log.isEnabledFor(logging.INFO)),
        file=sys.stderr if is_interactive else _LogFileStream(),
        delay=2,
        mininterval=0.2 if is_interactive else 10,
        maxinterval=60,
        smoothing=0.05,
        leave=False,
        dynamic_ncols=is_interactive,
        **options,
    )
