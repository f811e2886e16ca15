"""Run the GPU tests, the four signature recipes and the GPU benchmarks, offline, and write the results as Markdown.

It runs from the source tree, on any Python that has torch, Transformers, accelerate, peft and pytest. The exit status
is 1 if anything failed or could not run.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import gpu_training
from benchmarks.generated_corpus import write_corpus
from benchmarks.running import CONTENDERS, format_table
from benchmarks.translation import FIXED_LENGTH, format_decoder_results

ROOT = Path(__file__).resolve().parents[1]
PARTS = ["tests", *gpu_training.TITLES, "translation"]
RECIPE_TEST = "test_signature_recipe_runs_on_a_gpu"
# The fraction of the time limit that the tests may take.
TEST_TIME_FRACTION = 0.45
DESCRIBE_MACHINE = """
import importlib.metadata, json, torch
from importlib.util import find_spec
print(json.dumps({
    "card": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    "has_bf16": torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
    "versions": [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers")],
    "missing": [name for name in ("langcodes", "language_data", "pytest", "xdist") if not find_spec(name)],
}))
"""


class Job:
    """A subprocess whose output goes to a log file."""

    def __init__(self, command: list[str], log_file: Path) -> None:
        self.log_file = log_file
        with log_file.open("wb") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, start_new_session=True)

    def wait_until(self, deadline: float) -> bool:
        """Return whether the job succeeded. At `deadline`, on the monotonic clock, it is stopped."""
        try:
            return self._process.wait(max(0, deadline - time.monotonic())) == 0
        except subprocess.TimeoutExpired:
            print(f"Timed out: see {self.log_file}", file=sys.stderr)
            self.stop()
            return False

    def read_log(self) -> str:
        return self.log_file.read_text(encoding="utf-8", errors="replace")

    def stop(self) -> None:
        """Interrupt first, so that pytest still writes its results."""
        for signal_number in (signal.SIGINT, signal.SIGKILL):
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal_number)
                try:
                    self._process.wait(5)
                except subprocess.TimeoutExpired:
                    continue


def prepare_environment(wheel_directory: Path | None, work_directory: Path) -> None:
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    if wheel_directory:
        site_directory = str(work_directory / "site-packages")
        wheels = sorted(map(str, wheel_directory.glob("*.whl")))
        if not wheels:
            sys.exit(f"--wheels {wheel_directory} contains no .whl file.")
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site_directory]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels], check=True)
        paths.insert(1, site_directory)
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1", OMP_NUM_THREADS="1")


def describe_machine() -> dict:
    machine = json.loads(
        subprocess.run([sys.executable, "-c", DESCRIBE_MACHINE], stdout=subprocess.PIPE, check=True).stdout
    )
    if machine["missing"]:
        sys.exit(f"Missing packages: {', '.join(machine['missing'])}. Install them, or give --wheels (docs/gpus.md).")
    return machine


def build_test_command(device: str, result_file: Path) -> list[str]:
    """Only files with marked tests are collected, as the others may import packages that are not installed."""
    files = [
        str(file)
        for file in sorted(ROOT.glob("tests/**/test_*.py"))
        if any(mark in file.read_text(encoding="utf-8") for mark in ("mark.gpu", "mark.device"))
    ]
    worker_count = min(8, max(1, (os.cpu_count() or 1) // 2))
    options = ["-m", "gpu or device", "--device", device, "-n", str(worker_count), f"--junitxml={result_file}"]
    options += ["--continue-on-collection-errors", "--tb=short", "--durations=8", "-p", "no:cacheprovider"]
    return [sys.executable, "-m", "pytest", "-q", *options, *files]


def summarize_tests(result_file: Path) -> tuple[str, bool]:
    """Return a table with a row for each test file, recipe and test that did not pass, and whether all passed."""
    counts: Counter[str] = Counter()
    rows = []
    all_passed = result_file.exists()
    for case in ElementTree.parse(result_file).iter("testcase") if result_file.exists() else ():
        name = case.get("name", "")
        problem = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        if problem is not None:
            message = problem.get("message", "").partition("\n")[0][:100].replace("|", "/")
            rows.append([f"`{name}`", f"**{problem.tag}**: {message}"])
            all_passed = False
        elif name.startswith(RECIPE_TEST):
            rows.append([f"recipe `{name.removeprefix(RECIPE_TEST).strip('[]')}`", "passed"])
        else:
            counts[case.get("classname", "").replace(".", "/")] += 1
    rows = [[f"`{file}.py`", f"{count} passed"] for file, count in sorted(counts.items())] + sorted(rows)
    return format_table("Tests and recipes", ["", "result"], rows), all_passed


def build_translation_command(options: argparse.Namespace, random_model: Path, data: Path) -> list[str]:
    arguments = [options.model or random_model, data, "--device", options.device]
    if not options.model:
        arguments += ["--length", FIXED_LENGTH]
    return [sys.executable, str(CONTENDERS / "decoding.py"), *map(str, arguments)]


def summarize_translation(output: str, model: str | None) -> str:
    """`output` has a line of JSON with each contender's speed, chrF and agreement. The first is the stock default."""
    results = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith('{"')))
    subject = Path(model).name if model else f"Marian-base shape with random weights, {FIXED_LENGTH} output tokens"
    return format_decoder_results(f"Translation, beam 4, {subject}", results)


def run_parts(options: argparse.Namespace, precision: str, work_directory: Path, jobs: list[Job]) -> tuple[str, bool]:
    """Return the tables, and whether every part succeeded. Each job that is started is appended to `jobs`."""
    from filelock import FileLock

    def start_job(name: str, command: list[str]) -> Job:
        jobs.append(Job(command, options.output / f"{name}.log"))
        return jobs[-1]

    start_time = time.monotonic()
    data = options.data.resolve() if options.data else write_corpus(work_directory / "corpus")
    deadline = start_time + options.timeout
    random_model = work_directory / "random-model"
    tables = []
    outcomes = {}
    # The benchmarks start up during the tests, and time nothing until this lock is released.
    with FileLock(work_directory / "device.lock"):
        training_jobs = {
            shape: start_job(shape, gpu_training.build_command(shape, data, work_directory, options.device, precision))
            for shape in gpu_training.TITLES
            if shape in options.parts
        }
        shape_job = None
        if "translation" in options.parts and not options.model:
            shape_command = [sys.executable, str(CONTENDERS / "shapes.py"), "marian", str(data), str(random_model)]
            shape_job = start_job("shape", shape_command)
        if "tests" in options.parts:
            result_file = work_directory / "tests.xml"
            test_job = start_job("tests", build_test_command(options.device, result_file))
            has_finished = test_job.wait_until(start_time + TEST_TIME_FRACTION * options.timeout)
            table, all_passed = summarize_tests(result_file)
            tables.append(table)
            outcomes["tests"] = has_finished and all_passed
        if shape_job:
            outcomes["shape"] = shape_job.wait_until(deadline)
    for shape, job in training_jobs.items():
        has_finished = job.wait_until(deadline)
        results = gpu_training.parse_results(job.read_log())
        tables.append(gpu_training.format_results(shape, precision, results))
        outcomes[shape] = has_finished and not any(result.get("is_failure") for result in results)
    if "translation" in options.parts:
        job = start_job("translation", build_translation_command(options, random_model, data))
        outcomes["translation"] = job.wait_until(deadline)
        if outcomes["translation"]:
            tables.append(summarize_translation(job.read_log(), options.model))
    if failed_parts := [f"{name}.log" for name, succeeded in outcomes.items() if not succeeded]:
        tables.append(f"\n**Failed or incomplete:** see {', '.join(failed_parts)}.")
    return "\n".join(tables), not failed_parts


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="with train.en, train.de, test.en, test.de; default: generated text")
    parser.add_argument("--model", help="an English-German model on disk, to time translation with and to get chrF")
    parser.add_argument("--wheels", type=Path, help="a directory of wheels to install, offline, for this run only")
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu-check", help="for results.md and the logs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--timeout", type=float, default=420, help="in seconds; what has finished by then is reported")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for trying this script")
    options = parser.parse_args()
    if options.data and not (options.data / "train.en").is_file():
        parser.error(f"--data {options.data} has no train.en")
    if options.model and Path(options.model).exists():
        options.model = str(Path(options.model).resolve())
    return options


def main() -> None:
    start_time = time.monotonic()
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    jobs: list[Job] = []
    with tempfile.TemporaryDirectory() as work_directory:
        prepare_environment(options.wheels, Path(work_directory))
        machine = describe_machine()
        if options.device == "cuda" and not machine["card"]:
            sys.exit("torch finds no CUDA device.")
        precision = "bf16" if machine["has_bf16"] or options.device == "cpu" else "fp16"
        try:
            tables, succeeded = run_parts(options, precision, Path(work_directory), jobs)
        finally:
            for job in jobs:
                job.stop()
    setup_details = [machine["card"] if options.device == "cuda" else "CPU", *machine["versions"]]
    setup_details.append(f"text from `{options.data.resolve().name}`" if options.data else "generated text")
    report = f"{', '.join(setup_details)}; {time.monotonic() - start_time:.0f} seconds in all.\n{tables}\n"
    (options.output / "results.md").write_text(report, encoding="utf-8")
    print(report)
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
