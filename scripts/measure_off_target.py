"""Print the accuracy of the off-target metric on lines whose language is known.

    python scripts/measure_off_target.py PREFIX LANGUAGE LANGUAGE ... [--learn PREFIX]

PREFIX.LANGUAGE are line-aligned files. For each direction, the language identifier is trained on the first half of
the two files, or on those of --learn. Of the remaining lines, the target's must count as on target. The source's
must count as off target, and so must the English ones, on which it was not trained.
"""

import sys
from itertools import permutations
from pathlib import Path

import numpy as np

from hf_lowres.text.identification import identify_output_languages, train_identifier
from hf_lowres.text.languages import Direction
from hf_lowres.text.lines import read_lines


def main(prefix: str, *arguments: str) -> None:
    codes, training_prefix = (arguments[:-2], arguments[-1]) if "--learn" in arguments else (arguments, None)
    texts = {code: list(read_lines(Path(f"{prefix}.{code}"))) for code in codes}
    test_start = 0 if training_prefix else len(texts[codes[0]]) // 2
    training_texts = {
        code: list(read_lines(Path(f"{training_prefix}.{code}"))) if training_prefix else texts[code][:test_start]
        for code in codes
    }
    accuracies_by_kind: dict[str, dict[Direction, float]] = {"target": {}, "source": {}, "English": {}}
    for src, tgt in permutations(codes, 2):
        direction = Direction(src, tgt)
        identifier = train_identifier({code: training_texts[code] for code in direction})
        sides = {"target": tgt, "source": src} | ({"English": "en"} if "en" in {*codes} - {src, tgt} else {})
        for kind, code in sides.items():
            predictions = np.array(identify_output_languages(texts[code][test_start:], direction, identifier))
            accuracies_by_kind[kind][direction] = float(((predictions == tgt) == (code == tgt)).mean())
    for kind, accuracies in accuracies_by_kind.items():
        if accuracies:
            worst = min(accuracies, key=accuracies.__getitem__)
            mean_accuracy = np.mean(list(accuracies.values()))
            print(f"{kind} lines: {mean_accuracy:.2%} correct; {accuracies[worst]:.2%} for {worst}, the worst")


if __name__ == "__main__":
    main(*sys.argv[1:])
