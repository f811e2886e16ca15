"""Evaluate a dictionary extracted from parallel text against a gold dictionary, with a co-occurrence baseline.

    python scripts/measure_dictionary.py PAIRS SRC TGT GOLD

PAIRS and GOLD are DATA. Precision is over the entries whose source is in GOLD. Coverage is the fraction of its
sources, among those in two pairs or more, that get a correct entry. The baseline ranks word pairs that co-occur at
least twice by Dice's coefficient, and takes as many entries as the extracted dictionary has: once without
restriction, and once with one entry for each source.
"""

import sys
from collections import Counter, defaultdict
from itertools import pairwise, product

from hf_lowres import load_corpus
from hf_lowres.lexicon.dictionaries.dictionary_building import build_dictionary
from hf_lowres.lexicon.words import split_words
from hf_lowres.recipes.recipe_loader import parse_value


def read_unique_pairs(data: str, src: str, tgt: str) -> list[tuple[str, ...]]:
    rows = load_corpus(parse_value(data, "DATA"), src, tgt).data["translation"].to_pylist()
    return list(dict.fromkeys(tuple(row.values()) for row in rows))


def create_word_sets(texts: tuple[str, ...], code: str) -> list[set[str]]:
    words = split_words(texts, code)
    return [{words.vocabulary[i] for i in words.ids[start:end]} for start, end in pairwise(words.bounds)]


def main(data: str, src: str, tgt: str, gold: str) -> None:
    gold_entries = {(source.casefold(), target.casefold()) for source, target in read_unique_pairs(gold, src, tgt)}
    sides = list(map(create_word_sets, zip(*read_unique_pairs(data, src, tgt), strict=True), (src, tgt)))
    source_counts, target_counts = (Counter(word for word_set in side for word in word_set) for side in sides)
    evaluated_sources = {source for source, _ in gold_entries if source_counts[source] >= 2}
    cooccurrence_counts = Counter(
        pair
        for source_words, target_words in zip(*sides, strict=True)
        for pair in product(source_words & evaluated_sources, target_words)
    )
    dice_ranking = sorted(
        (entry for entry, count in cooccurrence_counts.items() if count >= 2),
        key=lambda entry: (-cooccurrence_counts[entry] / (source_counts[entry[0]] + target_counts[entry[1]]), entry),
    )
    by_source = defaultdict(list)
    for pair in dice_ranking:
        by_source[pair[0]].append(pair)
    best_per_source = [candidates[0] for candidates in by_source.values()]

    def format_scores(entries: list[tuple[str, str]]) -> str:
        correct_entries = [entry for entry in entries if entry in gold_entries]
        precision = len(correct_entries) / max(1, len(entries))
        coverage = len({source for source, _ in correct_entries}) / len(evaluated_sources)
        return f"{precision:.3f} {coverage:.3f} {2 * precision * coverage / (precision + coverage or 1):.3f}"

    extracted_entries = build_dictionary(parse_value(data, "PAIRS"), src, tgt, min_score=0)
    print(f"{len(sides[0]):,} pairs, {len(evaluated_sources):,} sources to cover. Each method: precision, coverage, F1")
    print("score  entries  scored  alignment          Dice               Dice, best only")
    for min_score in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7):
        selected_entries = [
            (source.casefold(), target.casefold()) for source, target, score in extracted_entries if score >= min_score
        ]
        candidates = [entry for entry in selected_entries if entry[0] in evaluated_sources]
        score_columns = "  ".join(
            format_scores(entries[: len(candidates)]) for entries in (candidates, dice_ranking, best_per_source)
        )
        print(f"{min_score:5} {len(selected_entries):8,} {len(candidates):7,}  {score_columns}")


if __name__ == "__main__":
    main(*sys.argv[1:])
