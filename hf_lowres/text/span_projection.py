"""Finding the words of a translation that correspond to a span of its source."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import regex

from hf_lowres.text.alphabet import UNSPACED
from hf_lowres.text.placeholders import blank_protected_spans
from hf_lowres.text.sentences import PROTECTED

_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]"
_WORD = regex.compile(rf"(?V1){PROTECTED}+|{_LETTER}+(?:(?<=\d)[.,:]\d+)*|[[{UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*")
_NGRAM_ORDERS = (2, 3, 4)
# Among equally similar candidates, the one at the span's own relative position wins.
_POSITION_WEIGHT = 0.1
# The similarity of a result that was chosen by its position alone.
GUESS_SIMILARITY = 0.001


@dataclass
class SpanQuery:
    """A span of a source sentence.

    Attributes:
        hints: Texts that its translation probably resembles: translations of it, and last itself.
        position: Its middle, as a fraction of the source's length.
        children: The spans inside it.
        target_span: The result, as offsets in the translation.
        similarity: Character n-gram F-score between the result and the best hint, from 0 to 1.
    """

    hints: list[str]
    position: float
    children: list["SpanQuery"] = field(default_factory=list)
    target_span: tuple[int, int] = (0, 0)
    similarity: float = 0.0


class _Window(NamedTuple):
    score: float
    similarity: float
    query_index: int
    words: range


def project_spans(translation: str, queries: Sequence[SpanQuery]) -> None:
    """Set the `target_span` and `similarity` of `queries` and of their descendants.

    Results consist of whole words. Siblings do not overlap, and children lie inside their parent. A query for which
    no words are left gets a similarity of 0.
    """
    word_spans = _find_words(translation)
    ngrams = [_count_ngrams(translation[start:end]) for start, end in word_spans]

    def assign_words(siblings: Sequence[SpanQuery], word_range: range) -> None:
        windows = []
        for query_index, query in enumerate(siblings):
            scored_windows = list(_score_windows(query.hints, ngrams, word_range))
            scored_windows += [(words, GUESS_SIMILARITY) for words in _list_guesses(query.hints[-1], word_range)]
            for words, similarity in scored_windows:
                position = (word_spans[words[0]][0] + word_spans[words[-1]][1]) / 2 / len(translation)
                score = similarity - _POSITION_WEIGHT * abs(position - query.position)
                windows.append(_Window(score, similarity, query_index, words))
        windows.sort(key=lambda window: -window.score)
        assignment = _assign_greedily(windows)
        # A span may have taken the words of its sibling along with its own: let each displaced one choose first.
        for best_window in {window.query_index: window for window in reversed(windows)}.values():
            if best_window not in assignment:
                alternative = _assign_greedily([best_window, *windows])
                assignment = max(assignment, alternative, key=lambda chosen: sum(window.score for window in chosen))
        for _, similarity, query_index, words in assignment:
            query = siblings[query_index]
            query.similarity = similarity
            query.target_span = word_spans[words[0]][0], word_spans[words[-1]][1]
            assign_words(query.children, words)

    assign_words(queries, range(len(word_spans)))


def _assign_greedily(windows: Sequence[_Window]) -> list[_Window]:
    """Give each query the first of its `windows` whose words are still free."""
    assignment: dict[int, _Window] = {}
    used_words: set[int] = set()
    for window in windows:
        if window.query_index not in assignment and used_words.isdisjoint(window.words):
            used_words.update(window.words)
            assignment[window.query_index] = window
    return list(assignment.values())


def _list_guesses(span_text: str, word_range: range) -> list[range]:
    """List the runs of as many words as `span_text` has, and then the single words."""
    sizes = dict.fromkeys([max(1, len(_find_words(span_text))), 1])
    return [range(first, first + size) for size in sizes for first in word_range if first + size <= word_range.stop]


def _find_words(text: str) -> list[tuple[int, int]]:
    return [word.span() for word in _WORD.finditer(blank_protected_spans(text, PROTECTED))]


def _count_ngrams(word: str) -> Counter[str]:
    padded = f" {word.casefold()} "
    return Counter(padded[i : i + order] for order in _NGRAM_ORDERS for i in range(len(padded) - order + 1))


def _score_windows(
    hints: Sequence[str], ngrams: Sequence[Counter[str]], word_range: range
) -> Iterator[tuple[range, float]]:
    """Yield each run of words that begins and ends with a word that resembles a hint, with its F-score."""
    sizes = [0, *accumulate(counts.total() for counts in ngrams)]
    for hint in dict.fromkeys(hints):
        hint_words = [_count_ngrams(hint[start:end]) for start, end in _find_words(hint)]
        hint_ngrams = sum(hint_words, Counter[str]())
        hint_size = hint_ngrams.total()
        shared = {index: list((ngrams[index] & hint_ngrams).elements()) for index in word_range}
        for first in filter(shared.get, word_range):
            remaining, match_count = dict(hint_ngrams), 0
            for last in range(first, min(word_range.stop, first + 2 * len(hint_words) + 2)):
                for ngram in shared[last]:
                    match_count += remaining[ngram] > 0
                    remaining[ngram] -= 1
                if shared[last]:
                    yield range(first, last + 1), 2 * match_count / (hint_size + sizes[last + 1] - sizes[first])
