"""Training throughput compared with the stock trainer, the overhead of each method, and the time of a full run."""

import argparse
import sys
from pathlib import Path

from benchmarks.running import CONTENDERS, ProcessResult, print_table, read_lines, run_process, write_lines

# Non-padding tokens that each contender is timed on, and the batch sizes that are tried for the stock trainer.
TOKEN_COUNTS = {
    ("marian", "cpu"): 12_000,
    ("mbart", "cpu"): 2_500,
    ("marian", "cuda"): 400_000,
    ("mbart", "cuda"): 150_000,
}
BATCH_SIZES = {"cpu": [16, 32, 64], "cuda": [32, 64, 128, 256]}


def benchmark_training(shape: str, options: argparse.Namespace, work_directory: Path) -> None:
    model = (options.shapes or work_directory) / shape
    if not model.exists():
        run_process(CONTENDERS / "shapes.py", shape, options.t5 if shape == "marian" else options.xlmr, model)

    def measure_contender(contender: str, precision: str, batch_size: int = 0) -> dict[str, float]:
        arguments = [
            contender,
            precision,
            batch_size,
            model,
            options.data,
            options.device,
            TOKEN_COUNTS[shape, options.device],
        ]
        return run_process(CONTENDERS / "training.py", *arguments).result

    default_result = measure_contender("default", "fp32")
    rows = []

    def add_row(name: str, result: dict[str, float], tuned_speed: float | None = None) -> None:
        speed = result["speed"]
        ratios = [
            f"{speed / baseline_speed:.1f}x" if baseline_speed else ""
            for baseline_speed in (default_result["speed"], tuned_speed)
        ]
        rows.append([name, f"{speed:,.0f}", *ratios, f"{result['memory']:.1f}"])
        rows[-1].append(f"{result['of_matrix_rate']:.0%}" if "of_matrix_rate" in result else "")

    add_row("stock default", default_result)
    # Queried in a subprocess: importing torch here would count towards the peak memory of every child process.
    bf16_query = f"from hf_lowres.training.runtime.precision import *; print(int(has_native_bf16({options.device!r})))"
    for precision in ["fp32", "bf16"] if run_process("-c", bf16_query).result else ["fp32"]:
        best_speed = default_result["speed"]
        for batch_size in options.batch_sizes or BATCH_SIZES[options.device]:
            try:
                result = measure_contender("tuned", precision, batch_size)
            except RuntimeError as error:  # Out of memory.
                print(f"Batches of {batch_size} failed: {error}", file=sys.stderr)
                break
            add_row(f"stock, grouped, batches of {batch_size}, {precision}", result)
            best_speed = max(best_speed, result["speed"])
        add_row(f"**hf-lowres, {precision}**", measure_contender("hf-lowres", precision), best_speed)
    header = ["", "tokens/s", "to default", "to best stock in that precision", "peak GB", "of the fp32 matrix rate"]
    print_table(f"Training, {shape} shape", header, rows)


def benchmark_methods(options: argparse.Namespace, work_directory: Path) -> None:
    speeds = run_process(CONTENDERS / "methods.py", options.t5, options.data, work_directory, options.device).result
    rows = [[name, f"{speed:,.0f}", f"{speed / speeds['plain']:.0%}"] for name, speed in speeds.items()]
    print_table("Methods", ["", "tokens/s", "of plain fine-tuning"], rows)


def benchmark_online_generation(options: argparse.Namespace, work_directory: Path) -> None:
    rows = []
    for method in ("dual", "online"):
        speeds = run_process(
            CONTENDERS / "generating.py", method, options.t5, options.data, work_directory, options.device
        ).result
        rows += [
            [f"{method}, {name}", f"{speed:.1f}", f"{speed / speeds['plain']:.1f}x"] for name, speed in speeds.items()
        ]
    print_table("Generating while training", ["", "monolingual sentences/s", "ratio"], rows)


def benchmark_full_run(options: argparse.Namespace, work_directory: Path) -> None:
    """Compare `finetune` with the stock script on the same training pairs.

    `finetune` gets a fifth of the script's time, and selects its checkpoint on pairs outside the script's dev set.
    """
    for code in ("en", "de"):
        train_lines = read_lines(options.data / f"train.{code}")
        test_lines = read_lines(options.data / f"test.{code}")
        parts = {
            "train": train_lines[: options.run_pairs],
            "dev": test_lines[:200],
            "selection": train_lines[-50:],
            "test": train_lines[-80:-50],
        }
        for name, part in parts.items():
            write_lines(work_directory / f"{name}.{code}", part)

    def run_stock_script(model: object, *extra_arguments: str) -> ProcessResult:
        return run_process(CONTENDERS / "stock_script.py", model, work_directory, options.device, *extra_arguments)

    stock_run = run_stock_script(options.t5)
    keys = [f"{name}={work_directory / name}" for name in ("train", "test", "out")] + [
        f"dev={work_directory / 'selection'}",
        "src=en",
        "tgt=de",
    ]
    keys += [
        f"model={options.t5}",
        f"minutes={stock_run.seconds / 300:.2f}",
        f"training.use_cpu={options.device == 'cpu'}",
    ]
    finetune_run = run_process("-m", "hf_lowres", "run", "finetune", *keys)
    baseline_chrf, finetuned_chrf = (
        f"{run_stock_script(model, 'score only').result:.1f}" for model in (options.t5, work_directory / "out/model")
    )
    rows = [
        ["baseline model", "", "", baseline_chrf],
        ["stock script", f"{stock_run.seconds:.0f}", "", f"{stock_run.result:.1f}"],
    ]
    rows += [
        [
            "`finetune`",
            f"{finetune_run.seconds:.0f}",
            f"{stock_run.seconds / finetune_run.seconds:.1f}x",
            finetuned_chrf,
        ]
    ]
    print_table("Full run", ["", "seconds", "speedup", "dev chrF"], rows)
