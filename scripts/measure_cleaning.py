"""Inject noise into a clean corpus, and print the recall of cleaning for each kind and its false positive rate.

    python scripts/measure_cleaning.py DATA SRC TGT THIRD

THIRD is a text file in a third language.
"""

import random
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_lowres.corpus.cleaning import analyze_corpus
from hf_lowres.corpus.load import find_complete_pairs, parse_data, read_item
from hf_lowres.corpus.table import Corpus
from hf_lowres.text.languages import Direction
from hf_lowres.text.lines import read_lines

NOISE_FRACTION = 0.02


def main(data: str, src: str, tgt: str, third_language_file: str) -> None:
    corpus = read_item(parse_data(data)[0], Direction.from_names(src, tgt), "train")
    corpus = corpus.take(find_complete_pairs(corpus))
    pairs = list(zip(corpus.sources, corpus.targets, strict=True))
    generator = random.Random(0)
    third_language_lines = sorted(read_lines(Path(third_language_file)), key=len)
    noise_functions = {
        "swapped": lambda source, target: (target, source),
        "copied": lambda source, target: (source, source),
        # The same length as the target, so that the length filter cannot detect it.
        "third language": lambda source, target: (
            source,
            min(generator.sample(third_language_lines, 50), key=lambda line: abs(len(line) - len(target))),
        ),
        "truncated to a quarter": lambda source, target: (source, target[: len(target) // 4 + 1]),
    }
    kinds = np.array(
        generator.choices(
            [*noise_functions, "clean"],
            [NOISE_FRACTION] * len(noise_functions) + [1 - NOISE_FRACTION * len(noise_functions)],
            k=len(pairs),
        )
    )
    sides = zip(
        *(
            noise_functions[kind](*pair) if kind in noise_functions else pair
            for kind, pair in zip(kinds, pairs, strict=True)
        ),
        strict=True,
    )
    table = corpus.table
    for index, side in enumerate(sides):
        table = table.set_column(index, table.field(index), pa.array(side, pa.large_string()))
    reasons = analyze_corpus(Corpus(corpus.direction, table)).reasons
    dropped = reasons.astype(bool) & (reasons != "duplicate")
    print(", ".join(f"{kind} {dropped[kinds == kind].mean():.1%}" for kind in [*noise_functions, "clean"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
