"""Cross-lingual sentence embeddings, in which translations have a high cosine similarity."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from hf_lowres import processes
from hf_lowres.errors import UserError, summarize_error
from hf_lowres.files import whole
from hf_lowres.lexicon.word_translation import WordTranslationModel, create_stem_bags
from hf_lowres.progress import create_progress_bar

_CHUNK_SIZE = 2000
_PROJECTION_SIZE = 512


def map_cached_chunks(
    sentences: Sequence[str], transform: Callable[[Sequence[str]], Any], cache_directory: Path, description: str
) -> np.ndarray:
    """Apply `transform` to `sentences` in chunks across all processes, and concatenate the results.

    Args:
        sentences: Input sentences.
        transform: Returns one embedding or string per sentence of a chunk.
        cache_directory: Stores each chunk's result, so that a resumed run does not recompute it.
        description: Label of the progress bar.
    """
    chunk_starts = range(0, len(sentences), _CHUNK_SIZE)
    world_size = processes.get_world_size()

    def write_chunk(chunk_index: int) -> None:
        start = chunk_index * _CHUNK_SIZE
        chunk_file = cache_directory / f"{start}.npy"
        if start < len(sentences) and not chunk_file.exists():
            result = np.asarray(transform(sentences[start : start + _CHUNK_SIZE]))
            with whole(chunk_file) as temporary_path, temporary_path.open("wb") as stream:
                np.save(stream, result)

    with create_progress_bar(description, len(sentences), " sentences") as progress:
        for first_index in range(0, len(chunk_starts), world_size):
            processes.gather_results(functools.partial(write_chunk, first_index + processes.get_rank()))
            progress.update(min(world_size * _CHUNK_SIZE, len(sentences) - chunk_starts[first_index]))
    chunks = (np.load(cache_directory / f"{start}.npy") for start in chunk_starts)
    return np.concatenate([chunk.astype(object) if chunk.dtype.kind == "U" else chunk for chunk in chunks])


def load_encoder(model_name: str) -> Callable[[Sequence[str]], np.ndarray]:
    """Load a sentence-transformers model, and return a function from sentences to float16 unit vectors."""
    import torch
    from sentence_transformers import SentenceTransformer

    from hf_lowres.models.pretrained_model import suppress_transformers_output
    from hf_lowres.training.runtime.precision import has_native_bf16

    try:
        with suppress_transformers_output():
            model = SentenceTransformer(model_name, trust_remote_code=False)
    except Exception as error:  # The exception type depends on which file is corrupt or missing.
        raise UserError(
            f"Cannot load the sentence encoder {model_name}: {summarize_error(error)}. Check its name."
        ) from error
    if has_native_bf16(model.device.type):
        model.to(torch.bfloat16)

    def encode_sentences(sentences: Sequence[str]) -> np.ndarray:
        vectors = model.encode(list(sentences), batch_size=64, show_progress_bar=False, convert_to_tensor=True)
        return torch.nn.functional.normalize(vectors.float()).half().cpu().numpy()

    return encode_sentences


def _normalize_sparse_rows(matrix: Any) -> Any:
    return sparse.diags_array(1 / np.sqrt((matrix * matrix).sum(axis=1)).clip(min=1e-9)) @ matrix


class EmbeddingSpace:
    """Source and target sentence embeddings in a shared space.

    Args:
        sources: Dense or sparse unit vectors of shape `(source_count, embedding_size)`.
        targets: Unit vectors of the same type, of shape `(target_count, embedding_size)`.
    """

    def __init__(self, sources: Any, targets: Any) -> None:
        self._sources = sources
        self._targets = targets
        # Lower bound of the margin's denominator. Encoder embeddings have higher cosines than bags of words.
        self.min_neighbor_similarity = 0.45 if sparse.issparse(sources) else 0.6

    @classmethod
    def from_words(
        cls, sources: Sequence[str], targets: Sequence[str], seed_pairs: Sequence[Sequence[str]]
    ) -> "EmbeddingSpace":
        """Embed sentences as IDF-weighted bags of target-language stems.

        Args:
            sources: Source sentences.
            targets: Target sentences.
            seed_pairs: The two sides of the parallel data that trains the translation of source stems. If it is empty,
                `sources` must already be in the target language.
        """
        source_bags, target_bags, *seed_bags = create_stem_bags(sources, targets, *seed_pairs)
        if seed_bags:
            source_bags = source_bags @ WordTranslationModel(*seed_bags).table.sqrt()
        counts = target_bags.sum(axis=0)
        idf = sparse.diags_array(np.where(counts, 1 + np.log((1 + target_bags.shape[0]) / (1 + counts)), 0))
        return cls(_normalize_sparse_rows(source_bags @ idf), _normalize_sparse_rows(target_bags @ idf))

    def to_dense(self) -> tuple[np.ndarray, np.ndarray]:
        """Return dense source and target vectors for search. Sparse vectors get a signed sparse random projection."""
        if not sparse.issparse(self._sources):
            return self._sources, self._targets
        input_size = self._sources.shape[1]
        generator = np.random.default_rng(0)
        coordinates = np.arange(input_size).repeat(4), generator.integers(_PROJECTION_SIZE, size=4 * input_size)
        values = generator.choice([-0.5, 0.5], 4 * input_size)
        projection = sparse.csr_array((values, coordinates), (input_size, _PROJECTION_SIZE), np.float32)

        def project_vectors(vectors: Any) -> np.ndarray:
            chunks = (vectors[start : start + _CHUNK_SIZE] for start in range(0, vectors.shape[0], _CHUNK_SIZE))
            return np.concatenate([(chunk @ projection).toarray().astype(np.float16) for chunk in chunks])

        return project_vectors(self._sources), project_vectors(self._targets)

    def compute_cosines(self, source_indices: np.ndarray, target_indices: np.ndarray) -> np.ndarray:
        """Compute the cosine similarity of source `source_indices[i]` and target `target_indices[i]` for each i."""
        pair_count = len(source_indices)
        cosines = []
        for chunk in np.array_split(np.arange(pair_count), pair_count // _CHUNK_SIZE + 1):
            source_vectors = self._sources[source_indices[chunk]].astype(np.float32)
            cosines.append((source_vectors * self._targets[target_indices[chunk]]).sum(axis=1))
        return np.concatenate(cosines)
