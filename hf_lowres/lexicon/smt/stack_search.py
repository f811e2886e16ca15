"""Batched stack decoding with phrase reordering (Koehn et al., 2003)."""

from typing import NamedTuple

import numpy as np

from hf_lowres.lexicon.kneser_ney import KneserNey

# A hypothesis's coverage vector is a bit mask in one 64-bit integer.
MAX_SENTENCE_WORDS = 60
# A phrase must start fewer than this many words after the first uncovered word.
_DISTORTION_LIMIT = 4
# Hypotheses that score more than this many nats below their sentence's best are pruned.
_BEAM_THRESHOLD = 7.0
LANGUAGE_MODEL_ORDER = 3


class FeatureWeights(NamedTuple):
    """The weights of the log-linear model, relative to the language model's. The names are keys in run records.

    Args:
        chance: The weight of the translation model, the sum of the log phrase scores.
        word: The bonus per target word.
        phrase: The bonus per phrase.
        distance: The distortion penalty per source position that is skipped between consecutive phrases.
    """

    chance: float = 0.7
    word: float = 1.0
    phrase: float = 0.0
    distance: float = 0.8


class Lattice(NamedTuple):
    """The translation options of a batch as edges over its concatenated source words, sorted by `starts`.

    Args:
        bounds: Shape `(sentence_count + 1,)`: sentence n has the words from `bounds[n]` to `bounds[n + 1]`.
        starts: Shape `(edge_count,)`: the index of each edge's first source word.
        lengths: Shape `(edge_count,)`: each edge's source word count.
        tokens: Shape `(edge_count, max_phrase_length)`: target word ids, padded with -1.
        scores: Shape `(edge_count,)`: log phrase scores.
    """

    bounds: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    tokens: np.ndarray
    scores: np.ndarray


class _Hypotheses(NamedTuple):
    """Partial translations, as parallel arrays."""

    sentence: np.ndarray
    coverage: np.ndarray
    # The source position after the last translated phrase.
    end: np.ndarray
    # The last two target tokens, encoded in one integer.
    history: np.ndarray
    score: np.ndarray
    # The backpointer: an index into all hypotheses that survived pruning.
    parent: np.ndarray
    edge: np.ndarray

    def take(self, indices: np.ndarray) -> "_Hypotheses":
        return _Hypotheses(*(column[indices] for column in self))

    @property
    def first_uncovered(self) -> np.ndarray:
        return np.bitwise_count(self.coverage ^ (self.coverage + 1)).astype(np.int64) - 1


def _expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range index and the value of every element of the concatenated ranges."""
    range_indices = np.repeat(np.arange(len(lengths)), lengths)
    return range_indices, np.arange(len(range_indices)) + (starts - np.cumsum(lengths) + lengths)[range_indices]


class StackSearch:
    """Beam search in which stack n holds the hypotheses that cover n source words.

    Args:
        lattice: The translation options.
        language_model: A trigram model whose last token id is the end of sentence.
        weights: The feature weights.
        beam_size: The maximum number of hypotheses per sentence in each stack.
    """

    def __init__(self, lattice: Lattice, language_model: KneserNey, weights: FeatureWeights, beam_size: int) -> None:
        self._lattice = lattice
        self._language_model = language_model
        self._weights = weights
        self._beam_size = beam_size
        self._radix = language_model.size + 1
        self._sentence_lengths = np.diff(lattice.bounds)
        self._first_edges = np.searchsorted(lattice.starts, np.arange(lattice.bounds[-1] + 1))
        sentence_starts = lattice.bounds[np.searchsorted(lattice.bounds, lattice.starts, "right") - 1]
        self._edge_positions = lattice.starts - sentence_starts
        self._edge_masks = ((1 << lattice.lengths) - 1) << self._edge_positions
        token_mask = lattice.tokens >= 0
        edge_scores = weights.chance * lattice.scores + weights.word * token_mask.sum(axis=1) + weights.phrase
        unigram_scores = np.log(language_model.compute_probabilities(np.arange(language_model.size)[None]))
        # Future cost estimation: subtracting each source word's best score makes different coverages comparable.
        scores_per_word = (edge_scores + (unigram_scores[lattice.tokens] * token_mask).sum(axis=1)) / lattice.lengths
        edge_indices, word_indices = _expand_ranges(lattice.starts, lattice.lengths)
        best_word_scores = np.full(lattice.bounds[-1], -np.inf)
        np.maximum.at(best_word_scores, word_indices, scores_per_word[edge_indices])
        self._edge_scores = edge_scores - np.bincount(edge_indices, best_word_scores[word_indices], len(edge_scores))

    def run(self) -> list[list[int]]:
        """Return the edge indices of each sentence's best translation, in target order."""
        sentence_count = len(self._sentence_lengths)
        max_length = int(self._sentence_lengths.max(initial=0))
        zeros = np.zeros(sentence_count, np.int64)
        empty_hypotheses = _Hypotheses(
            sentence=np.arange(sentence_count),
            coverage=zeros,
            end=zeros,
            history=np.full(sentence_count, self._radix**2 - 1),
            score=np.zeros(sentence_count),
            parent=zeros - 1,
            edge=zeros - 1,
        )
        stacks: list[list[_Hypotheses]] = [[] for _ in range(max_length + 1)]
        stacks[0].append(empty_hypotheses)
        parents: list[int] = []
        edges: list[int] = []
        best_indices = zeros.copy()
        for covered_count, stack in enumerate(stacks):
            if not stack:
                continue
            candidates = _Hypotheses(*map(np.concatenate, zip(*stack, strict=True)))
            hypotheses = self._prune_hypotheses(candidates, covered_count)
            stack.clear()
            indices = len(parents) + np.arange(len(hypotheses.score))
            is_complete = self._sentence_lengths[hypotheses.sentence] == covered_count
            parents += hypotheses.parent.tolist()
            edges += hypotheses.edge.tolist()
            best_indices[hypotheses.sentence[is_complete]] = indices[is_complete]
            successors = self._expand_hypotheses(hypotheses._replace(parent=indices).take(~is_complete))
            lengths = self._lattice.lengths[successors.edge]
            for length in np.flatnonzero(np.bincount(lengths)):
                stacks[covered_count + length].append(successors.take(lengths == length))
        paths: list[list[int]] = [[] for _ in best_indices]
        for path, index in zip(paths, best_indices.tolist(), strict=True):
            while parents[index] >= 0:
                path.insert(0, edges[index])
                index = parents[index]
        return paths

    def _append_tokens(self, hypotheses: _Hypotheses, indices: np.ndarray, tokens: np.ndarray) -> None:
        """Update the language model score and history of the hypotheses at `indices`, in place."""
        radix = self._radix
        keys = hypotheses.history[indices] * radix + tokens
        unique_keys, inverse_indices = np.unique(keys, return_inverse=True)
        ngrams = np.stack([unique_keys % radix, unique_keys // radix % radix, unique_keys // radix**2])
        hypotheses.score[indices] += np.log(self._language_model.compute_probabilities(ngrams))[inverse_indices]
        hypotheses.history[indices] = keys % radix**2

    def _expand_hypotheses(self, hypotheses: _Hypotheses) -> _Hypotheses:
        lattice = self._lattice
        window_starts = lattice.bounds[hypotheses.sentence] + hypotheses.first_uncovered
        window_stops = np.minimum(window_starts + _DISTORTION_LIMIT, lattice.bounds[hypotheses.sentence + 1])
        edge_starts, edge_stops = self._first_edges[[window_starts, window_stops]]
        indices, edges = _expand_ranges(edge_starts, edge_stops - edge_starts)
        is_uncovered = hypotheses.coverage[indices] & self._edge_masks[edges] == 0
        previous = hypotheses.take(indices[is_uncovered])
        edges = edges[is_uncovered]
        positions = self._edge_positions[edges]
        successors = previous._replace(
            coverage=previous.coverage | self._edge_masks[edges],
            end=positions + lattice.lengths[edges],
            score=previous.score + self._edge_scores[edges] - self._weights.distance * np.abs(positions - previous.end),
            edge=edges,
        )
        for tokens in lattice.tokens[edges].T:
            token_indices = np.flatnonzero(tokens >= 0)
            self._append_tokens(successors, token_indices, tokens[token_indices])
        return successors

    def _prune_hypotheses(self, hypotheses: _Hypotheses, covered_count: int) -> _Hypotheses:
        """Apply threshold pruning, recombination and histogram pruning. A complete sentence keeps one hypothesis."""
        complete_indices = np.flatnonzero(self._sentence_lengths[hypotheses.sentence] == covered_count)
        self._append_tokens(hypotheses, complete_indices, np.full(len(complete_indices), self._language_model.size - 1))
        estimates = hypotheses.score - self._weights.distance * np.abs(hypotheses.end - hypotheses.first_uncovered)
        best_estimates = np.full(len(self._sentence_lengths), -np.inf)
        np.maximum.at(best_estimates, hypotheses.sentence, estimates)
        indices = np.flatnonzero(estimates >= best_estimates[hypotheses.sentence] - _BEAM_THRESHOLD)
        indices = indices[np.lexsort((-estimates[indices], hypotheses.sentence[indices]))]
        state_hashes = np.zeros(len(indices), np.int64)
        for column in (hypotheses.sentence, hypotheses.coverage, hypotheses.end, hypotheses.history):
            state_hashes = state_hashes * 0x2545F4914F6CDD1D + column[indices]
        indices = indices[np.sort(np.unique(state_hashes, return_index=True)[1])]
        sentences = hypotheses.sentence[indices]
        ranks = np.arange(len(indices)) - np.searchsorted(sentences, sentences)
        beam_sizes = np.where(self._sentence_lengths[sentences] == covered_count, 1, self._beam_size)
        return hypotheses.take(indices[ranks < beam_sizes])
