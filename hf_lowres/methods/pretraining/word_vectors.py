"""`use: word-vectors`: initialize a new model's embeddings from cross-lingual word vectors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.table import TextColumn
from hf_lowres.errors import UserError
from hf_lowres.lexicon.embeddings.induction import MAPPING_FAILURE_MESSAGE
from hf_lowres.lexicon.embeddings.vectors import WordVectors, normalize_rows
from hf_lowres.lexicon.smt.detokenization import Detokenizer
from hf_lowres.lexicon.words import TokenizedText
from hf_lowres.methods.model_saving import save_model
from hf_lowres.methods.pretraining.monolingual_stage import InductionStage, split_training_words
from hf_lowres.models.vocabulary import Vocabulary
from hf_lowres.pipeline.recipe import MONOLINGUAL
from hf_lowres.pipeline.stage import Context, Outcome, State

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel


def sum_word_vectors(vocabulary: Vocabulary, row_count: int, words: TokenizedText, vectors: WordVectors) -> np.ndarray:
    """Sum, for each subword, the vectors of all word occurrences that contain it.

    Sentence-initial occurrences are tokenized in title case, and other occurrences in their usual surface form.

    Args:
        vocabulary: Subword vocabulary of the model.
        row_count: Number of rows in the model's embedding matrix.
        words: Text of one language.
        vectors: Word vectors of that language.

    Returns:
        Array of shape `(row_count, vector_size)`.
    """
    sums = np.zeros((row_count, vectors.matrix.shape[1]), np.float32)
    surface_forms = Detokenizer.from_words(words).written
    title_forms = [form.title() for form in surface_forms]
    initial_counts = np.bincount(words.ids[words.bounds[:-1][words.lengths > 0]], minlength=len(surface_forms))
    other_counts = np.bincount(words.ids) - initial_counts
    for forms, counts in ((surface_forms, other_counts), (title_forms, initial_counts)):
        for word, token_ids, count in zip(words.vocabulary, vocabulary.encode(forms), counts, strict=True):
            if word in vectors.rows:
                sums[token_ids] += count * vectors.matrix[vectors.rows[word]]
    return sums


def project_embeddings(vector_sums: np.ndarray, hidden_size: int, generator: np.random.Generator) -> np.ndarray:
    """Project the rows onto their top `hidden_size` singular vectors, add noise, and normalize them to unit length.

    The noise distinguishes the subwords of one word, and initializes the rows that have no word vector.

    Args:
        vector_sums: Result of `sum_word_vectors`. It is zero-padded if it has fewer than `hidden_size` columns.
        hidden_size: Embedding size of the model.
        generator: Random number generator for the noise.
    """
    embeddings = np.pad(normalize_rows(vector_sums), [(0, 0), (0, max(0, hidden_size - vector_sums.shape[1]))])
    embeddings = embeddings @ np.linalg.eigh(embeddings.T @ embeddings)[1][:, -hidden_size:]
    noise = normalize_rows(generator.normal(size=embeddings.shape))
    return normalize_rows(normalize_rows(embeddings) + 0.3 * noise)


class WordVectorsStage(InductionStage):
    """Initializes the embeddings of an untrained model from the aligned word vectors of both languages."""

    frozen: bool = Field(False, description="Freeze the embeddings in all later stages.")

    @property
    def downstream_training_options(self) -> dict[str, Any]:
        return {"freeze": "embeddings"} if self.frozen else {}

    def needs(self) -> list[str]:
        return []

    def get_optional_inputs(self) -> list[str]:
        return [*MONOLINGUAL, "dictionary"]

    def _collect_texts(self, context: Context) -> list[Sequence[str]]:
        return [
            TextColumn.concatenate([side, context.splits.get_monolingual_text(language)])
            for side, language in zip(context.splits.training["train"].sides, context.direction, strict=True)
        ]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        has_earlier_training = any(stage.trained_directions for stage in context.earlier_stages.values())
        if has_earlier_training or not model.spec.manifest.untrained:
            raise UserError(
                f"stages.{name} would overwrite trained embeddings. Make it the first stage, and set model=scratch."
            )
        if not all(self._collect_texts(context)):
            raise UserError(f"stages.{name} needs text in both languages. Provide mono_src and mono_tgt.")
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"initialize the embeddings from word vectors, and {'freeze' if self.frozen else 'fine-tune'} them"

    def run(self, state: State, context: Context) -> Outcome:
        import torch

        from hf_lowres.models.pretrained_model import LoadedModel
        from hf_lowres.training.vocabulary_extension import extend_vocabulary_bidirectionally

        model = LoadedModel.load(state.model)
        texts = self._collect_texts(context)
        has_pairs = bool(context.splits.training["train"])
        if not has_pairs:
            # Language tags added by a later stage would be initialized alike, and stay so if embeddings are frozen.
            extend_vocabulary_bidirectionally(model, context.direction, texts, add_characters=True)
        embedding_matrix = model.architecture.model.lm_head.weight.data
        row_count, hidden_size = embedding_matrix.shape

        def compute_embeddings() -> tuple[np.ndarray, dict[str, Any]]:
            source_words, target_words = map(split_training_words, texts, context.direction)
            vectors, record = self.induce_lexicon([source_words, target_words], context)
            # With parallel data, monolingual vectors are useful even if the cross-lingual mapping has failed.
            if vectors.has_failed and not has_pairs:
                raise UserError(MAPPING_FAILURE_MESSAGE)
            sums = sum_word_vectors(model.spec.vocabulary, row_count, source_words, vectors.source)
            sums += sum_word_vectors(model.spec.vocabulary, row_count, target_words, vectors.target)
            initialized_count = sums.any(axis=1).sum()
            record["summary"] = f"{initialized_count:,} of {row_count:,} embeddings are initialized from word vectors."
            return project_embeddings(sums, hidden_size, np.random.default_rng(context.seed)), record

        embeddings, record = processes.on_main(compute_embeddings)
        embeddings[model.architecture.get_suppressed_ids()] = 0
        embedding_matrix.copy_(torch.from_numpy(embeddings))
        return Outcome(record, model=save_model(model, context.folder / "model"))
