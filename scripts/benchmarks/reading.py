"""Time and peak memory of reading a large corpus."""

import argparse
import random
from pathlib import Path

from benchmarks.running import print_table, run_process


def benchmark_reading(options: argparse.Namespace, work_directory: Path) -> None:
    """Time a dry run, which reads, cleans, splits and tokenizes.

    Each pair concatenates two of DATA's, so that nearly all are distinct.
    """
    sides = [(options.data / f"train.{code}").read_text(encoding="utf-8").split("\n") for code in ("en", "de")]
    pairs = [pair for pair in zip(*sides, strict=True) if all(pair)]
    rows = []
    for pair_count in sorted(options.pairs):
        generator = random.Random(0)
        with (work_directory / "pairs.tsv").open("w", encoding="utf-8") as file:
            for _ in range(pair_count):
                sources, targets = zip(*generator.sample(pairs, 2), strict=True)
                print(*(" ".join(" ".join(side).split()) for side in (sources, targets)), sep="\t", file=file)
        keys = [
            f"model={options.t5}",
            "src=en",
            "tgt=de",
            f"train={work_directory / 'pairs.tsv'}",
            f"out={work_directory / 'out'}",
        ]
        process = run_process("-m", "hf_lowres", "run", "finetune", *keys, "--dry-run")
        file_size = (work_directory / "pairs.tsv").stat().st_size
        rows.append([f"{pair_count:,}", f"{file_size / 1e6:.0f}", f"{process.seconds:.0f}", f"{process.peak_gb:.2f}"])
    print_table("Reading, cleaning and tokenizing, start-up included", ["pairs", "MB", "seconds", "peak GB"], rows)
