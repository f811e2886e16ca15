"""Timed subprocesses, line files and Markdown tables."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

CONTENDERS = Path(__file__).parents[1] / "contenders"


class ProcessResult(NamedTuple):
    output: str
    seconds: float
    peak_gb: float

    @property
    def result(self) -> Any:
        """The JSON value on the last line of stdout."""
        return json.loads(self.output.splitlines()[-1])


def run_process(
    *arguments: object, environment: dict[str, str] | None = None, program: str = sys.executable
) -> ProcessResult:
    """Run `program` with `arguments`, and measure its wall time and peak resident memory."""
    print(*arguments, file=sys.stderr)
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as error_output:
        start_time = time.perf_counter()
        process = subprocess.Popen([program, *map(str, arguments)], stdout=output, stderr=error_output, env=environment)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        output.seek(0)
        error_output.seek(0)
        if process.returncode:
            raise RuntimeError(error_output.read().decode()[-2000:])
        return ProcessResult(
            output.read().decode(), seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        )


def read_lines(file: Path) -> list[str]:
    return file.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def write_lines(file: Path, content: list[str]) -> Path:
    file.write_text("".join(f"{line}\n" for line in content), encoding="utf-8")
    return file


def format_table(title: str, header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return f"\n{title}\n\n" + "\n".join("| " + " | ".join(line) + " |" for line in lines)


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(format_table(title, header, rows), flush=True)
