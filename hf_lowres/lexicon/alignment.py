"""Word alignment: IBM model 2 in both directions, trained by agreement (Liang et al., 2006)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hf_lowres.errors import UserError
from hf_lowres.lexicon.words import TokenizedText, index_words, split_words
from hf_lowres.progress import create_progress_bar, log
from hf_lowres.text.languages import Direction

# A cell is one (source word, target word) entry of a sentence pair's alignment matrix.
MAX_CELLS = 100_000_000
MAX_SENTENCE_WORDS = 250
_CHUNK_CELLS = 250_000
_EM_ITERATIONS = 6
_STEM_LENGTH = 4
_OFFSET_BUCKETS = 21
# The prior probability that a word is aligned to the null word.
_NULL_PROBABILITY = 0.1
_POSTERIOR_THRESHOLD = 0.5


class Link(NamedTuple):
    """The character spans of a source word and of the target word that it is aligned to."""

    source: slice
    target: slice


@dataclass(frozen=True)
class Alignment:
    """The word alignment of a parallel corpus. `alignment[n]` returns the links of sentence pair `n`.

    Args:
        source: The tokenized source sentences.
        target: The tokenized target sentences.
        links: Sorted array of shape `(link_count, 2)` with indices into `source.ids` and `target.ids`.
    """

    source: TokenizedText
    target: TokenizedText
    links: np.ndarray

    def __len__(self) -> int:
        return len(self.source.texts)

    def __getitem__(self, pair_index: int) -> list[Link]:
        pair_index = range(len(self))[pair_index]
        start, stop = np.searchsorted(self.links[:, 0], self.source.bounds[pair_index : pair_index + 2])
        return [
            Link(slice(*self.source.spans[source_index].tolist()), slice(*self.target.spans[target_index].tolist()))
            for source_index, target_index in self.links[start:stop]
        ]


def align(sources: Sequence[str], targets: Sequence[str], direction: Direction) -> Alignment:
    """Train an alignment model on the sentence pairs and return their word alignment.

    Two words are linked if the mean of the two directions' posteriors exceeds 0.5.

    Args:
        sources: The source sentences.
        targets: One target sentence for each source.
        direction: The languages of `sources` and `targets`.
    """
    if len(sources) != len(targets):
        raise UserError(
            "`sources` and `targets` must have the same length, "
            f"got {len(sources):,} sources and {len(targets):,} targets."
        )
    return align_words(split_words(sources, direction.src), split_words(targets, direction.tgt))


def align_words(source: TokenizedText, target: TokenizedText) -> Alignment:
    """Align sentence pairs that are already tokenized; see `align`."""
    chunks = _split_into_chunks(source, target)
    links = [np.zeros((0, 2), np.int64)]
    if chunks:
        model = _AlignmentModel(source, target, chunks)
        with create_progress_bar("Aligning", _EM_ITERATIONS, " iterations") as progress:
            for _ in range(_EM_ITERATIONS):
                model.run_em_iteration()
                progress.update()
        for cells, forward, backward in model.iterate_posteriors():
            links.append(np.stack(cells.word_indices, 1)[(forward + backward) / 2 > _POSTERIOR_THRESHOLD])
    return Alignment(source, target, np.concatenate(links))


def _split_into_chunks(source: TokenizedText, target: TokenizedText) -> list[np.ndarray]:
    """Return the indices of the pairs to align, in chunks of about `_CHUNK_CELLS` cells."""
    is_overlong = np.maximum(source.lengths, target.lengths) > MAX_SENTENCE_WORDS
    if is_overlong.any():
        log.warning(
            "Left %d pairs of over %d words unaligned. Split them into sentences.",
            is_overlong.sum(),
            MAX_SENTENCE_WORDS,
        )
    cell_counts = np.where(is_overlong, 0, source.lengths * target.lengths)
    total_cells = cell_counts.sum()
    if total_cells > MAX_CELLS:
        raise UserError(
            f"The corpus is too large to align: the sum of source length times target length is {total_cells:,}, and "
            f"the limit is {MAX_CELLS:,}. Select about {len(cell_counts) * MAX_CELLS // total_cells:,} pairs with "
            "`lines`."
        )
    pair_indices = np.flatnonzero(cell_counts)
    if not len(pair_indices):
        return []
    chunk_indices = cell_counts[pair_indices].cumsum() // _CHUNK_CELLS
    return np.split(pair_indices, np.flatnonzero(np.diff(chunk_indices)) + 1)


class _Cells(NamedTuple):
    """For each cell: its two word indices, its translation table index, and its bucketed offset from the diagonal."""

    word_indices: tuple[np.ndarray, np.ndarray]
    table_indices: np.ndarray
    offsets: np.ndarray


class _AlignmentModel:
    """P(word j is aligned to word i) ∝ a(i / m - j / n) t(stem j | stem i). Both directions share expected counts."""

    def __init__(self, source: TokenizedText, target: TokenizedText, chunks: list[np.ndarray]) -> None:
        self._sides = (source, target)
        self._chunks = chunks
        self._stem_ids = [
            index_words([word[:_STEM_LENGTH] for word in side.vocabulary])[1][side.ids] for side in self._sides
        ]
        target_stem_count = self._stem_ids[1].max() + 1
        keys_by_chunk = []
        self._cached_cells = []
        for pair_indices in chunks:
            (source_indices, target_indices), offsets = self._enumerate_cells(pair_indices)
            cell_keys = self._stem_ids[0][source_indices] * target_stem_count + self._stem_ids[1][target_indices]
            chunk_keys, table_indices = np.unique(cell_keys, return_inverse=True)
            keys_by_chunk.append(chunk_keys)
            self._cached_cells.append((table_indices.astype(np.int32), offsets))
        keys = np.sort(np.concatenate(keys_by_chunk))
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
        for chunk_keys, (cached_indices, _) in zip(keys_by_chunk, self._cached_cells, strict=True):
            cached_indices[:] = np.searchsorted(keys, chunk_keys)[cached_indices]
        self._table_stem_ids = [stem_ids.astype(np.int32) for stem_ids in divmod(keys, target_stem_count)]
        self._unigram_probabilities = [np.bincount(stem_ids) / len(stem_ids) for stem_ids in self._stem_ids]
        # Initially, t is the unigram distribution and the distortion a is uniform.
        self._translation_tables = [
            self._unigram_probabilities[1 - side][self._table_stem_ids[1 - side]] for side in (0, 1)
        ]
        self._distortion = np.ones(_OFFSET_BUCKETS)

    def _enumerate_cells(self, pair_indices: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        starts = [side.bounds[pair_indices] for side in self._sides]
        m, n = (side.bounds[pair_indices + 1] - start for side, start in zip(self._sides, starts, strict=True))
        cell_pairs = np.repeat(np.arange(len(pair_indices)), m * n)
        i, j = divmod(np.arange(len(cell_pairs)) - (np.cumsum(m * n) - m * n)[cell_pairs], n[cell_pairs])
        offsets = ((i + 0.5) / m[cell_pairs] - (j + 0.5) / n[cell_pairs] + 1) / 2 * _OFFSET_BUCKETS
        return (starts[0][cell_pairs] + i, starts[1][cell_pairs] + j), offsets.astype(np.int8)

    def iterate_posteriors(self) -> Iterator[tuple[_Cells, np.ndarray, np.ndarray]]:
        """Yield each chunk's cells with their source-to-target and target-to-source posteriors."""
        for pair_indices, cached in zip(self._chunks, self._cached_cells, strict=True):
            cells = _Cells(self._enumerate_cells(pair_indices)[0], *cached)
            yield cells, self._compute_posteriors(cells, 0), self._compute_posteriors(cells, 1)

    def _compute_posteriors(self, cells: _Cells, conditioning_side: int) -> np.ndarray:
        generated_side = 1 - conditioning_side
        word_indices = cells.word_indices[generated_side]
        groups = word_indices - word_indices[0]
        distortion = self._distortion[cells.offsets]
        priors = (1 - _NULL_PROBABILITY) * distortion / np.bincount(groups, distortion)[groups]
        link_scores = priors * self._translation_tables[conditioning_side][cells.table_indices]
        stem_ids = self._stem_ids[generated_side][word_indices]
        null_scores = _NULL_PROBABILITY * self._unigram_probabilities[generated_side][stem_ids]
        return link_scores / (np.bincount(groups, link_scores)[groups] + null_scores)

    def run_em_iteration(self) -> None:
        """Update the parameters, with the product of a link's two posteriors as its expected count."""
        counts = np.zeros(len(self._translation_tables[0]))
        links_by_offset = np.zeros(_OFFSET_BUCKETS)
        cells_by_offset = np.zeros(_OFFSET_BUCKETS)
        for cells, forward, backward in self.iterate_posteriors():
            expected_counts = forward * backward
            np.add.at(counts, cells.table_indices, expected_counts)
            links_by_offset += np.bincount(cells.offsets, expected_counts, _OFFSET_BUCKETS)
            cells_by_offset += np.bincount(cells.offsets, minlength=_OFFSET_BUCKETS)
        # Adding 1 to the denominator prevents a rare word from aligning to all words that it co-occurs with.
        self._translation_tables = [
            counts / (np.bincount(stem_ids, counts) + 1)[stem_ids] for stem_ids in self._table_stem_ids
        ]
        self._distortion = (links_by_offset + links_by_offset.sum() / cells_by_offset.sum()) / (cells_by_offset + 1)
