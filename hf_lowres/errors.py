"""Exceptions that the command line reports as one message instead of a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """An error that the user can fix. The message names the cause and the remedy."""


class MachineError(UserError):
    """An environment error, such as a full disk. The same command may succeed once it is fixed."""


class DeviceMemoryError(MachineError):
    """The GPU ran out of memory. Unlike a full disk, it recurs when the same run resumes on that GPU."""


class Interrupted(BaseException):
    """Training stopped on a signal, after writing a checkpoint. `except Exception` does not catch it."""

    def __init__(self, signal: int) -> None:
        super().__init__("Training was stopped by a signal, and can resume from its latest checkpoint.")
        self.signal = signal


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest of `choices` to the misspelled `word`, or an empty string."""
    matches = get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def summarize_error(error: BaseException) -> str:
    """Return the first non-empty line of the message of `error`, or its class name, for quoting in a `UserError`."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0].rstrip(".") if lines else type(error).__name__
