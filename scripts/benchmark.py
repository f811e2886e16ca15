"""Benchmark hf-lowres against the standard tools, each in a separate process.

    python scripts/benchmark.py DATA [--parts marian translate ...] [--device cpu|cuda]

DATA is a directory with line-aligned English-German text in train.en, train.de, test.en and test.de. `scale` also
needs train.fr, and 29,000 lines. The tables go to stdout as Markdown. Run it on an otherwise idle machine.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import reading, scale, training, translation

PARTS = {
    "marian": partial(training.benchmark_training, "marian"),
    "mbart": partial(training.benchmark_training, "mbart"),
    "run": training.benchmark_full_run,
    "methods": training.benchmark_methods,
    "generating": training.benchmark_online_generation,
    "translate": translation.benchmark_translation,
    "decoder": translation.compare_decoders,
    "decoder-shape": translation.compare_decoders_on_shape,
    "student": translation.benchmark_student,
    "start-up": translation.benchmark_startup,
    "read": reading.benchmark_reading,
    "scale": scale.benchmark_scaling,
}
# The command-line option that each of these parts requires.
REQUIRED_OPTIONS = {"student": "student", "scale": "small"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all whose required options are given")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="batch sizes to try for the stock trainer")
    parser.add_argument("--beams", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--pairs", nargs="+", type=int, default=[100_000, 1_000_000], help="corpus sizes for `read`")
    parser.add_argument("--t5", default="google-t5/t5-small", help="the T5 model; also the Marian shape's tokenizer")
    parser.add_argument("--translator", help="for `decoder`: an English-German model in place of --t5")
    parser.add_argument("--xlmr", default="FacebookAI/xlm-roberta-base", help="a model with mBART's SentencePiece file")
    parser.add_argument("--shapes", type=Path, help="a cache directory for the randomly initialized models")
    parser.add_argument("--run-pairs", type=int, default=1000, help="for `run`: the number of training pairs")
    parser.add_argument("--student", type=Path, help="a run directory of the recipe `student`, English to German")
    parser.add_argument("--small", help="for `scale`: a small mBART that supports English, German and French")
    parser.add_argument("--size", type=int, default=900, help="for `scale`: the base number of lines")
    parser.add_argument("--only", nargs="+", help="for `scale`: run only these jobs")
    options = parser.parse_args()
    if not (options.data / "train.en").is_file():
        parser.error(f"{options.data} has no train.en")
    available_parts = [
        part for part in PARTS if part not in REQUIRED_OPTIONS or getattr(options, REQUIRED_OPTIONS[part])
    ]
    for part in set(options.parts or ()).difference(available_parts):
        parser.error(f"{part} needs --{REQUIRED_OPTIONS[part]}")
    for part in options.parts or available_parts:
        with tempfile.TemporaryDirectory() as work_directory:
            PARTS[part](options, Path(work_directory))


if __name__ == "__main__":
    main()
