"""Rare word substitution on both sides of a sentence pair (Fadaee et al., 2017)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from hf_lowres.lexicon.alignment import align_words
from hf_lowres.lexicon.smt.detokenization import Detokenizer
from hf_lowres.lexicon.substitution_model import SubstitutionModel
from hf_lowres.lexicon.terminology.glossary import replace_spans
from hf_lowres.lexicon.words import TokenizedText


def _take_first_sentences(words: TokenizedText, sentence_count: int) -> TokenizedText:
    word_count = words.bounds[sentence_count]
    return replace(
        words,
        texts=words.texts[:sentence_count],
        ids=words.ids[:word_count],
        spans=words.spans[:word_count],
        bounds=words.bounds[: sentence_count + 1],
    )


class _WordSubstituter:
    """Substitutes words on one side of the pairs. `words` holds that side, followed by any monolingual data."""

    def __init__(self, words: TokenizedText, pair_count: int) -> None:
        self.words = _take_first_sentences(words, pair_count)
        self.is_alphabetic = np.array([word.isalpha() for word in words.vocabulary])
        self._surface_forms = Detokenizer.from_words(words).written
        self._model = SubstitutionModel(np.split(words.ids, words.bounds[1:-1]), len(words.vocabulary))

    def find_candidates(self, pair_index: int, word_index: int) -> np.ndarray:
        start, end = self.words.bounds[pair_index : pair_index + 2]
        return self._model.find_substitutes(self.words.ids[start:end], word_index - start)[0]

    def replace_word(self, pair_index: int, word_index: int, word_id: int) -> str:
        start, end = self.words.spans[word_index]
        text = self.words.texts[pair_index]
        replacement = self._surface_forms[word_id]
        if start == 0 and text[0].isupper():
            replacement = replacement[0].title() + replacement[1:]
        return replace_spans(text, [(start, end, replacement)])


def substitute_rare_words(
    source: TokenizedText, target: TokenizedText, pair_count: int, max_frequency: int, seed: int
) -> Iterator[tuple[int, str, str]]:
    """Generate at most one new pair from each pair by substituting a rare word and its translation.

    Only words with a one-to-one alignment link are replaced, and the substitution models of both languages must accept
    the new words in their context.

    Args:
        source: Source side of the pairs, followed by any monolingual data.
        target: Target side of the pairs, followed by any monolingual data.
        pair_count: Number of leading sentences in `source` and `target` that are parallel.
        max_frequency: A word is substituted until it occurs this often in the original and generated sources.
        seed: Seed of the order in which pairs and links are visited.

    Yields:
        The original pair's index, the new source and the new target.
    """
    source_side = _WordSubstituter(source, pair_count)
    target_side = _WordSubstituter(target, pair_count)
    links = align_words(source_side.words, target_side.words).links
    for side in (0, 1):
        links = links[np.bincount(links[:, side], minlength=1)[links[:, side]] == 1]
    links = links[
        source_side.is_alphabetic[source.ids[links[:, 0]]] & target_side.is_alphabetic[target.ids[links[:, 1]]]
    ]
    link_counts = Counter(zip(source.ids[links[:, 0]].tolist(), target.ids[links[:, 1]].tolist(), strict=True))
    translations = {
        source_id: target_id for (source_id, target_id), count in reversed(link_counts.most_common()) if count > 1
    }
    word_counts = np.bincount(source_side.words.ids, minlength=len(source.vocabulary))
    link_ranges: Sequence[tuple[int, int]] = list(pairwise(np.searchsorted(links[:, 0], source_side.words.bounds)))

    generator = np.random.default_rng(seed)
    for pair_index in generator.permutation(pair_count).tolist():
        for source_index, target_index in generator.permutation(links[slice(*link_ranges[pair_index])]).tolist():
            candidates = source_side.find_candidates(pair_index, source_index)
            is_eligible = (word_counts[candidates] < max_frequency) & (candidates != source.ids[source_index])
            source_ids = candidates[is_eligible].tolist()
            if not source_ids:
                continue
            target_ids = {*target_side.find_candidates(pair_index, target_index).tolist()} - {target.ids[target_index]}
            word_id = next((source_id for source_id in source_ids if translations.get(source_id) in target_ids), None)
            if word_id is not None:
                word_counts[word_id] += 1
                new_source = source_side.replace_word(pair_index, source_index, word_id)
                new_target = target_side.replace_word(pair_index, target_index, translations[word_id])
                yield pair_index, new_source, new_target
                break
