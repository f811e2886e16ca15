"""Parallel text of random words, for timing when no corpus is available."""

import random
from itertools import accumulate
from pathlib import Path

from benchmarks.running import write_lines

PAIR_COUNTS = {"train": 5000, "test": 500}
WORD_COUNT = 12_000


def write_corpus(directory: Path) -> Path:
    """Write train and test files in `en` and `de`, with Zipfian words and log-normal lengths around 19 words."""
    generator = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvwz" for vowel in "aeiou"]
    lexicons = {
        code: ["".join(generator.choices(syllables, k=generator.randint(1, 4))) for _ in range(WORD_COUNT)]
        for code in ("en", "de")
    }
    cumulative_weights = list(accumulate(1 / rank for rank in range(1, WORD_COUNT + 1)))
    directory.mkdir(parents=True)
    for name, pair_count in PAIR_COUNTS.items():
        lengths = [min(1 + int(generator.lognormvariate(2.75, 0.6)), 120) for _ in range(pair_count)]
        sentences = [generator.choices(range(WORD_COUNT), cum_weights=cumulative_weights, k=n) for n in lengths]
        for code, lexicon in lexicons.items():
            lines = [" ".join(lexicon[index] for index in sentence) + "." for sentence in sentences]
            write_lines(directory / f"{name}.{code}", lines)
    return directory
