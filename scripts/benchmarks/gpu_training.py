"""GPU training throughput compared with the stock trainer, with one process for each model shape."""

import json
import sys
from pathlib import Path

from benchmarks.running import CONTENDERS, format_table

TITLES = {"marian": "Marian-base", "mbart": "mBART-50", "nllb": "NLLB-600M"}
# Non-padding tokens that each trainer is timed on.
TOKEN_COUNTS = {"marian": 400_000, "mbart": 120_000, "nllb": 120_000}
# Batch sizes in pairs for the stock trainer, and in tokens for hf-lowres in addition to its default.
STOCK_BATCH_SIZES = {"marian": [256, 512, 1024, 2048], "mbart": [128, 256, 512], "nllb": [128, 256, 512]}
BATCH_TOKENS = {"marian": [16_384, 65_536], "mbart": [16_384, 32_768], "nllb": [16_384, 32_768]}
# The free memory of a T4, in bytes.
MEMORY_LIMIT = 12e9


def list_variants(shape: str, precision: str) -> list[dict]:
    variants = [{"name": "stock default: float32, 8 pairs", "trainer": "default", "options": {}}]

    def add_variant(name: str, trainer: str, **options: object) -> None:
        variants.append({"name": name, "trainer": trainer, "options": options | {precision: True}})

    add_variant("**hf-lowres, default**, limited to 12 GB", "hf-lowres")
    variants[-1]["memory_limit"] = MEMORY_LIMIT
    add_variant("hf-lowres, `cuda_graphs=false`", "hf-lowres", cuda_graphs=False)
    for size in BATCH_TOKENS[shape]:
        add_variant(f"hf-lowres, `batch_tokens={size}`", "hf-lowres", batch_tokens=size)
    for size in STOCK_BATCH_SIZES[shape]:
        add_variant(f"stock, tuned, {size} pairs", "tuned", per_device_train_batch_size=size)
    return variants


def build_command(shape: str, data: Path, work_directory: Path, device: str, precision: str) -> list[str]:
    variants = json.dumps(list_variants(shape, precision))
    arguments = [shape, data, work_directory, device, TOKEN_COUNTS[shape], variants]
    return [sys.executable, str(CONTENDERS / "gpu_training.py"), *map(str, arguments)]


def parse_results(output: str) -> list[dict]:
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"name"')]


def format_results(shape: str, precision: str, results: list[dict]) -> str:
    baselines = [
        max((result.get("speed", 0) for result in results if result["trainer"] == trainer), default=0)
        for trainer in ("default", "tuned")
    ]
    rows = []
    for result in sorted(results, key=lambda result: result["trainer"] == "hf-lowres"):
        if "error" in result:
            rows.append([result["name"], "", result["error"], *[""] * 5])
            continue
        batch = f"{result['batch_tokens']:,}"
        if result.get("micro_batch_count", 1) > 1:
            batch += f" in {result['micro_batch_count']} micro-batches"
        ratios = [f"{result['speed'] / baseline:.2f}x" if baseline else "" for baseline in baselines]
        row = [result["name"], batch, f"{result['speed']:,.0f}", *ratios, f"{result['memory']:.1f}"]
        row += [str(result["graph_count"]), f"{result['start_seconds']:.1f}"] if "graph_count" in result else ["", ""]
        rows.append(row)
    header = ["", "tokens a step", "tokens/s", "to default", "to best stock", "reserved GB", "graphs", "start-up s"]
    return format_table(f"Training, {TITLES[shape]} shape, {precision}", header, rows)
