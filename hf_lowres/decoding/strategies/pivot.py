"""Pivot translation: P(y | x) = Σ P(p | x) P(y | p), summed over the n best pivot-language translations p."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice, product

import numpy as np

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.search import (
    DEFAULT_OPTIONS,
    Decoder,
    ProgressCallback,
    SearchOptions,
    get_base_search,
    ignore_progress,
    scale_progress,
)
from hf_lowres.text.languages import Direction
from hf_lowres.text.normalise import has_letters


def select_best_target(pivot_scores: np.ndarray, target_scores: np.ndarray, lengths: np.ndarray) -> int:
    """Return the index of the target y with the highest log P(y | x) per token, as in length-normalized beam search.

    Args:
        pivot_scores: log P(p | x), of shape `(pivots,)`. It is renormalized over these pivots.
        target_scores: log P(y | p), of shape `(pivots, targets)`.
        lengths: The token count of each target, of shape `(targets,)`.
    """
    if not np.isfinite(pivot_scores).any():
        return 0
    log_weights = pivot_scores - np.logaddexp.reduce(pivot_scores)
    return int((np.logaddexp.reduce(log_weights[:, None] + target_scores, axis=0) / lengths).argmax())


class PivotSearch:
    """Translates into a pivot language and from there into the target language.

    Args:
        first: The decoder from the source to the pivot language.
        second: The decoder from the pivot to the target language.
        pivot_count: The number of pivot translations. Their targets are reranked by `select_best_target`.
    """

    def __init__(self, first: Decoder, second: Decoder, pivot_count: int) -> None:
        self.first = first
        self.second = second
        self.pivot_count = pivot_count
        self.direction = Direction(first.direction.src, second.direction.tgt)
        self.guards = first.guards

    @property
    def events(self) -> Counter[str]:
        return self.first.events + self.second.events

    def translate(
        self,
        sentences: Sequence[str],
        options: SearchOptions = DEFAULT_OPTIONS,
        advance: ProgressCallback = ignore_progress,
    ) -> list[list[Candidate]]:
        pivot_lists = self.first.translate(sentences, replace(options, n_best=self.pivot_count))
        texts = list(dict.fromkeys(pivot.text for pivot in chain.from_iterable(pivot_lists) if has_letters(pivot.text)))
        advance = scale_progress(advance, len(sentences), len(texts))
        translated = dict(zip(texts, self.second.translate(texts, options, advance), strict=True))

        results = []
        for pivots in pivot_lists:
            candidates: dict[str, Candidate] = {}
            for pivot in pivots:
                is_translated = pivot.text in translated and "unreadable" not in pivot.flags
                targets = translated[pivot.text] if is_translated else [Candidate(pivot.text)]
                for target in targets:
                    log_probability = pivot.log_probability + target.log_probability
                    flags = pivot.flags | target.flags
                    candidates.setdefault(target.text, target._replace(log_probability=log_probability, flags=flags))
            results.append(list(candidates.values()))
        self._rerank_targets(sentences, [[pivot.text for pivot in pivots] for pivots in pivot_lists], results)
        return [candidates[: options.n_best] for candidates in results]

    def _rerank_targets(
        self, sentences: Sequence[str], pivots: list[list[str]], results: list[list[Candidate]]
    ) -> None:
        first, second = get_base_search(self.first), get_base_search(self.second)
        targets = {i: [candidate.text for candidate in results[i]] for i in range(len(results)) if len(pivots[i]) > 1}
        targets = {i: texts for i, texts in targets.items() if len(texts) > 1}
        pivot_scores = iter(
            first.compute_log_probabilities([(sentences[i], pivot) for i in targets for pivot in pivots[i]])
        )
        pairs = [pair for i, texts in targets.items() for pair in product(pivots[i], texts)]
        target_scores = iter(second.compute_log_probabilities(pairs))
        for i, texts in targets.items():
            shape = len(pivots[i]), len(texts)
            lengths = np.array([len(ids) for ids in second.tokenizer.encode_targets(texts)])
            pivot_vector = np.fromiter(islice(pivot_scores, shape[0]), float)
            target_matrix = np.fromiter(islice(target_scores, shape[0] * shape[1]), float).reshape(shape)
            results[i].insert(0, results[i].pop(select_best_target(pivot_vector, target_matrix, lengths)))
