"""Word vectors, trained with word2vec or read from a .vec file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np

from hf_lowres.errors import UserError
from hf_lowres.lexicon.words import TokenizedText, normalize_word
from hf_lowres.text.lines import read_lines

MAX_VECTORS = 30_000
# The vector of a word with fewer occurrences is mostly noise.
MIN_WORD_COUNT = 5
# The epoch count is chosen so that word2vec processes about this many tokens.
_TRAINING_TOKEN_BUDGET = 5_000_000


def require_extra(feature: str, module: str = "gensim") -> None:
    """Raise a `UserError` that names `feature` if the optional dependency `module` is not installed."""
    if not find_spec(module):
        raise UserError(f"{feature} needs the `words` extra. Run: pip install gensim POT")


def normalize_rows(matrix: np.ndarray) -> np.ndarray:
    """Scale each row to unit L2 norm."""
    return matrix / np.linalg.norm(matrix, axis=-1, keepdims=True).clip(min=1e-9)


@dataclass(frozen=True)
class WordVectors:
    """The word embeddings of one language.

    Args:
        words: The normalized words, by descending frequency.
        matrix: Shape `(len(words), dimension)`.
        written: Each word's surface form in the vector file, if the vectors were read from one.
    """

    words: list[str]
    matrix: np.ndarray
    written: dict[str, str] = field(default_factory=dict)

    @cached_property
    def rows(self) -> dict[str, int]:
        """Each word's row index in `matrix`."""
        return {word: row for row, word in enumerate(self.words)}

    def normalize(self, dimension: int) -> "WordVectors":
        """Length-normalize, center, reduce to at most `dimension` by PCA, and length-normalize again.

        Only the first `MAX_VECTORS` words are retained.
        """
        matrix = normalize_rows(self.matrix[:MAX_VECTORS])
        matrix = matrix - matrix.mean(axis=0)
        if dimension < matrix.shape[1]:
            matrix = matrix @ np.linalg.eigh(matrix.T @ matrix)[1][:, -dimension:]
        return WordVectors(self.words[:MAX_VECTORS], normalize_rows(matrix).astype(np.float32))


class _SentenceIterable:
    """A restartable iterable for gensim, with word ids as tokens."""

    def __init__(self, text: TokenizedText) -> None:
        self._text = text

    def __iter__(self) -> Iterator[list[str]]:
        return (list(map(str, self._text.ids[start:stop].tolist())) for start, stop in pairwise(self._text.bounds))


def train_word2vec(text: TokenizedText, seed: int, min_count: int = MIN_WORD_COUNT, **options: float) -> WordVectors:
    """Train skip-gram vectors for 2 to 20 epochs, more on a smaller corpus.

    Args:
        text: The training corpus.
        seed: The random seed.
        min_count: The minimum number of occurrences of a word that gets a vector.
        **options: Passed to gensim's `Word2Vec`.
    """
    from gensim.models import Word2Vec

    if not len(text.ids) or np.bincount(text.ids).max() < min_count:
        raise UserError(f"No word occurs {min_count} times in the text, so no vector can be trained. Add more data.")
    epochs = min(max(_TRAINING_TOKEN_BUDGET // len(text.ids), 2), 20)
    # A single worker makes the result deterministic.
    model = Word2Vec(_SentenceIterable(text), sg=1, min_count=min_count, epochs=epochs, workers=1, seed=seed, **options)
    return WordVectors([text.vocabulary[int(word_id)] for word_id in model.wv.index_to_key], model.wv.vectors)


def read_vectors(path: Path, encoding: str | None = None) -> WordVectors:
    """Read the word2vec text format, with or without a header. Of words that normalize equally, the first is used."""
    lines = ((line_number, line) for line_number, line in enumerate(read_lines(path, encoding), 1) if line.strip())
    first_line = [(line_number, line) for line_number, line in islice(lines, 1) if not _is_header(line)]
    vectors: dict[str, np.ndarray] = {}
    surface_forms: dict[str, str] = {}
    for line_number, line in islice(chain(first_line, lines), MAX_VECTORS):
        # `split()` would also split at no-break spaces, which are words in fastText files.
        word, *values = filter(None, line.replace("\t", " ").split(" "))
        vector = _parse_vector(values)
        if vector is None or len(vector) != len(next(iter(vectors.values()), vector)):
            raise UserError(
                f"{path}, line {line_number}: expected a word and a vector of the first vector's dimension."
            )
        vectors.setdefault(normalize_word(word), vector)
        surface_forms.setdefault(normalize_word(word), word)
    if not vectors:
        raise UserError(f"{path} is empty: it has no word vectors.")
    return WordVectors(list(vectors), np.stack(list(vectors.values())), surface_forms)


def _is_header(line: str) -> bool:
    fields = line.split()
    return len(fields) == 2 and all(map(str.isdecimal, fields))


def _parse_vector(values: Sequence[str]) -> np.ndarray | None:
    try:
        vector = np.array(values, np.float32)
    except ValueError:
        return None
    return vector if len(vector) > 1 and np.isfinite(vector).all() else None
