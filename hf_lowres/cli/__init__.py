"""The command-line entry point: signal handling, error messages and exit codes."""

import atexit
import gc
import io
import signal
import sys
import time
from typing import Any, NoReturn

from hf_lowres import processes
from hf_lowres.errors import Interrupted, UserError
from hf_lowres.files import catch_space_errors


def _handle_sigterm(signal_number: int, _: Any) -> NoReturn:
    # Raising unwinds the stack, which deletes partially written files. The default handler would leave them behind.
    raise SystemExit(128 + signal_number)


def _exit_with_message(message: str, exit_code: int) -> NoReturn:
    if not processes.is_main_process():
        # The main process usually has the same error. Once it exits, the launcher terminates the other processes.
        time.sleep(5)
    print(message, file=sys.stderr)
    sys.exit(exit_code)


def main() -> None:
    """Run the `hf-lowres` command."""
    from hf_lowres.cli import commands, dictionary  # noqa: F401  (they register their commands)
    from hf_lowres.cli.program import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", newline="\n")
    signal.signal(signal.SIGTERM, _handle_sigterm)
    if not processes.is_distributed_launch():
        # With torch and Transformers loaded, the garbage collection at exit takes two seconds.
        atexit.register(gc.freeze)
    try:
        with catch_space_errors():
            app(prog_name="hf-lowres")
    except UserError as error:
        _exit_with_message(f"Error: {error}", 2)
    except Interrupted as interruption:
        _exit_with_message("Stopped. Run the same command again to resume.", 128 + interruption.signal)
