"""Inline terminology annotations in source sentences, and their training data (Dinu et al., 2019)."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import regex

from hf_lowres.lexicon.alignment import Link, align
from hf_lowres.lexicon.terminology.glossary import replace_spans
from hf_lowres.lexicon.terminology.inflection import stem_word
from hf_lowres.lexicon.words import TokenizedText
from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.languages import Direction
from hf_lowres.text.placeholders import TERM_MARKS, find_placeholders

_MAX_PAIRS = 50_000
_MAX_SENTENCE_CHARACTERS = 600
# The most frequent words, up to this fraction of all tokens, are never annotated.
_FREQUENT_TOKEN_FRACTION = 0.4
_MAX_TERMS_PER_SENTENCE = 3
_MAX_WORDS_PER_TERM = 3
_ALPHABETIC_WORD = regex.compile(r"[\p{L}\p{M}]{2,}")


def annotate_terms(sentence: str, terms: Iterable[tuple[int, int, str]]) -> str:
    """Rewrite each `(start, end, target)` of `terms` in `sentence` as `[source | target]`."""
    return replace_spans(sentence, ((start, end, f"[{sentence[start:end]} | {text}]") for start, end, text in terms))


def has_stray_marks(sentence: str, translation: str) -> bool:
    """Test whether `translation` has more annotation delimiters than the unannotated `sentence`."""
    return any(translation.count(mark) > sentence.count(mark) for mark in TERM_MARKS)


def add_inline_terms(
    sources: Sequence[str], targets: Sequence[str], direction: Direction, sampling_ratio: float, seed: int
) -> list[str]:
    """Return `sources`, with some annotated with one to three terms that are aligned to words of their targets.

    Glossaries list lemmas. A single-word term is therefore annotated with the shortest target form that has the same
    stem and translates the same source word, so that the model learns to inflect it.

    Args:
        sources: The source sentences.
        targets: Their translations.
        direction: The source and target languages.
        sampling_ratio: The probability that an eligible source is annotated.
        seed: The random seed.
    """
    generator = np.random.default_rng(seed)
    annotated_sources = list(sources)
    short_indices = [
        index
        for index, pair in enumerate(zip(annotated_sources, targets, strict=True))
        if max(map(len, pair)) <= _MAX_SENTENCE_CHARACTERS
    ]
    pair_indices = sample_by_stride(short_indices, _MAX_PAIRS)
    pairs = [(annotated_sources[index], targets[index]) for index in pair_indices]
    alignment = align([source for source, _ in pairs], [target for _, target in pairs], direction)
    frequent_words = find_frequent_words(alignment.source)
    links_by_pair = [_select_term_links(alignment[index], *pair, frequent_words) for index, pair in enumerate(pairs)]

    def get_lemma_key(link: Link, source: str, target: str) -> tuple[str, str, bool]:
        target_word = target[link.target]
        return source[link.source].casefold(), stem_word(target_word, direction.tgt), target_word.islower()

    shortest_forms: dict[tuple[str, str, bool], str] = {}
    for links, (source, target) in zip(links_by_pair, pairs, strict=True):
        for link in links:
            key = get_lemma_key(link, source, target)
            form = target[link.target]
            shortest_forms[key] = min(shortest_forms.get(key, form), form, key=len)
    for pair_index, links, (source, target) in zip(pair_indices, links_by_pair, pairs, strict=True):
        if links and generator.random() < sampling_ratio:
            terms = []
            for term_links in _sample_terms(links, source, target, generator):
                first = term_links[0]
                last = term_links[-1]
                if len(term_links) > 1:
                    text = target[first.target.start : last.target.stop]
                else:
                    text = shortest_forms[get_lemma_key(first, source, target)]
                terms.append((first.source.start, last.source.stop, text))
            annotated_sources[pair_index] = annotate_terms(source, terms)
    return annotated_sources


def find_frequent_words(text: TokenizedText) -> set[str]:
    """Return the most frequent words, which cover at most 40% of the tokens and 10% of the vocabulary."""
    counts = Counter(text.vocabulary[word_id] for word_id in text.ids)
    top_words = counts.most_common(len(counts) // 10)
    coverages = np.cumsum([count for _, count in top_words]) / max(1, counts.total())
    return {
        word for (word, _), coverage in zip(top_words, coverages, strict=True) if coverage <= _FREQUENT_TOKEN_FRACTION
    }


def _select_term_links(links: list[Link], source: str, target: str, frequent_words: set[str]) -> list[Link]:
    """Keep the one-to-one links between content words outside placeholders."""
    source_link_counts = Counter(link.source.start for link in links)
    target_link_counts = Counter(link.target.start for link in links)
    placeholder_spans = [range(*match.span()) for match in find_placeholders(source)]
    return [
        link
        for link in links
        if source_link_counts[link.source.start] == target_link_counts[link.target.start] == 1
        and _ALPHABETIC_WORD.fullmatch(source[link.source])
        and _ALPHABETIC_WORD.fullmatch(target[link.target])
        and source[link.source].casefold() not in frequent_words
        and not any(link.source.start in span for span in placeholder_spans)
    ]


def _sample_terms(links: list[Link], source: str, target: str, generator: np.random.Generator) -> list[list[Link]]:
    """Links that are adjacent on both sides merge into one term with probability 0.5."""
    terms = [[links[0]]]
    for link in links[1:]:
        previous = terms[-1][-1]
        gaps = source[previous.source.stop : link.source.start] + target[previous.target.stop : link.target.start]
        is_adjacent = link.target.start >= previous.target.stop and not gaps.strip(" -")
        if is_adjacent and len(terms[-1]) < _MAX_WORDS_PER_TERM and generator.random() < 0.5:
            terms[-1].append(link)
        else:
            terms.append([link])
    order = generator.permutation(len(terms))
    term_count = generator.integers(1, _MAX_TERMS_PER_SENTENCE + 1)
    return [terms[index] for index in order[:term_count]]
