"""Print the precision of `induce-dictionary` for each initialization, on two non-parallel halves of Multi30k.

python scripts/measure_induction.py MULTI30K DICTIONARY de
"""

import sys
from pathlib import Path

from hf_lowres.lexicon.embeddings.induction import (
    AlignedVectors,
    InductionOptions,
    align_vectors,
    compute_precision,
    initialize_rotation,
)
from hf_lowres.lexicon.embeddings.mapping import EmbeddingSpaces
from hf_lowres.lexicon.embeddings.vectors import WordVectors
from hf_lowres.lexicon.words import normalize_word, split_words
from hf_lowres.text.lines import read_lines


def main(data_directory: str, dictionary: str, tgt: str) -> None:
    halves = {"en": slice(14_500), tgt: slice(14_500, None)}
    texts = [
        split_words(list(read_lines(Path(data_directory, f"train.{code}")))[half], code)
        for code, half in halves.items()
    ]
    source, target = InductionOptions().load_vectors(texts, seed=1)
    pairs = [
        (normalize_word(source_word), normalize_word(target_word))
        for source_word, target_word in map(str.split, read_lines(Path(dictionary)))
    ]
    dictionary_words = {source_word for source_word, target_word in pairs if target_word in target.rows}
    # Every second one of the dictionary's 1,000 most frequent words is a seed; the others are held out.
    words = [word for word in source.words if word in dictionary_words][:1000]
    seeds, frequent, held_out = (
        [pair for pair in pairs if pair[0] in subset] for subset in map(set, (words[::2], words[1:500:2], words[1::2]))
    )
    print("| initialization | initial P@1 | P@1 | P@5 | P@10 | P@1 of all 500 | fit | failure detected |")
    for mapping in ("seed", "identical", "adversarial", "gromov-wasserstein"):
        seed_pairs = seeds if mapping == "seed" else []
        spaces = EmbeddingSpaces(source, target, 1)
        rotated = WordVectors(
            spaces.source.words, spaces.source.matrix @ initialize_rotation(spaces, mapping, seed_pairs, 1)
        )
        initial = AlignedVectors(rotated, spaces.target, mapping, 0, False)
        induced = align_vectors(source, target, mapping, seed_pairs, 1)
        precisions = [
            compute_precision(initial, frequent)["precision_at_1"],
            *list(compute_precision(induced, frequent).values())[1:],
        ]
        cells = [
            f"{precision:.1%}" for precision in (*precisions, compute_precision(induced, held_out)["precision_at_1"])
        ]
        print("|", " | ".join([mapping, *cells, f"{induced.fit:.3f}", str(induced.has_failed)]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
