"""Mix gold pairs into monolingual data, and print the precision and recall of `mining`.

    python scripts/measure_mining.py PAIRS SRC TGT OTHER_SRC OTHER_TGT [key=value ...]

OTHER_SRC and OTHER_TGT are monolingual DATA with no translations in common. The keys are passed to the recipe.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from hf_lowres import load_corpus, run
from hf_lowres.recipes.recipe_loader import parse_overrides, parse_value
from hf_lowres.text.languages import Direction
from hf_lowres.text.layout import create_layout
from hf_lowres.text.lines import read_lines


def main(pairs: str, src: str, tgt: str, other_src: str, other_tgt: str, *overrides: str) -> None:
    direction = Direction.from_names(src, tgt)
    all_pairs = [tuple(row.values()) for row in load_corpus(parse_value(pairs, "PAIRS"), src, tgt)["translation"]]
    # A line of two sentences would be mined as two.
    gold_pairs = {
        pair
        for pair in all_pairs
        if all(
            len(create_layout(text, text_direction).sentences) == 1
            for text, text_direction in zip(pair, (direction, direction.reversed), strict=True)
        )
    }
    with TemporaryDirectory() as work_directory:
        keys = {"src": src, "tgt": tgt, "out": f"{work_directory}/out", "stages.finetune": None}
        for side, (key, monolingual_data) in enumerate((("mono_src", other_src), ("mono_tgt", other_tgt))):
            Path(work_directory, f"{key}.txt").write_text(
                "\n".join(sorted(pair[side] for pair in gold_pairs)), encoding="utf-8"
            )
            keys[key] = [f"{work_directory}/{key}.txt", parse_value(monolingual_data, key)]
        result = run("mining", keys | parse_overrides(overrides))
        rows = map(json.loads, read_lines(result.folder / "stages/mine/pairs.jsonl"))
        mined_pairs = {tuple(row["translation"].values()) for row in rows}
    correct_count = len(mined_pairs & gold_pairs)
    precision = correct_count / len(mined_pairs)
    recall = correct_count / len(gold_pairs)
    f1 = 2 * correct_count / (len(mined_pairs) + len(gold_pairs))
    seconds = result.metrics["stages"][0]["seconds"]
    print(f"{len(gold_pairs)} gold pairs: precision {precision:.3f}, recall {recall:.3f}, F1 {f1:.3f}, {seconds:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
