"""`use: select`: data selection, which ranks general pairs by their similarity to the domain."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.table import TextColumn
from hf_lowres.errors import UserError
from hf_lowres.files import delete_directory
from hf_lowres.lexicon.domain_language_model import compute_cross_entropy_differences
from hf_lowres.methods.mining.stages import (
    CHUNKS_DIRECTORY,
    DEFAULT_ENCODER,
    MAX_SENTENCES,
    find_unsupported_languages,
    require_mining_extra,
    resolve_encoder,
)
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.jsonl_files import save_stage_pairs, write_scores
from hf_lowres.pipeline.recipe import MONOLINGUAL
from hf_lowres.pipeline.stage import Context, Made, Outcome, Stage, State
from hf_lowres.progress import log
from hf_lowres.text.alphabet import sample_by_stride

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_MAX_IN_DOMAIN_EMBEDDINGS = 5000
_MAX_GENERAL_PAIRS = 5 * MAX_SENTENCES


def compute_domain_similarity(general_embeddings: np.ndarray, in_domain_embeddings: np.ndarray) -> np.ndarray:
    """Compute cos(v, in-domain centroid) - cos(v, general centroid) for each general embedding v (Wang et al., 2017).

    Args:
        general_embeddings: Unit vectors of shape `(general_count, embedding_size)`.
        in_domain_embeddings: Unit vectors of shape `(in_domain_count, embedding_size)`.
    """
    centroid_difference = _compute_unit_centroid(in_domain_embeddings) - _compute_unit_centroid(general_embeddings)
    return np.einsum("ij,j->i", general_embeddings, centroid_difference, dtype=np.float32)


def _compute_unit_centroid(embeddings: np.ndarray) -> np.ndarray:
    centroid = embeddings.mean(axis=0, dtype=np.float32)
    return centroid / np.linalg.norm(centroid)


class SelectionStage(Stage):
    """Keeps the pairs of `general` that are most similar to `train`, `mono_src` and `mono_tgt`.

    A pair's score is the sum over the languages that have in-domain text.
    """

    makes_pairs: ClassVar[bool] = True
    capabilities: ClassVar[StageCapabilities] = StageCapabilities(provides_training_pairs=True)

    keep: float = Field(0.25, gt=0, le=1, description="Fraction of `general` to keep.")
    scorer: Literal["cross-entropy", "embeddings"] = Field("cross-entropy", description="Method that scores the pairs.")
    encoder: str = Field(DEFAULT_ENCODER, description="sentence-transformers model for scorer=embeddings.")

    def needs(self) -> list[str]:
        return ["general"]

    def get_optional_inputs(self) -> list[str]:
        return list(MONOLINGUAL)

    def _collect_texts(self, context: Context) -> dict[str, tuple[Sequence[str], Sequence[str]]]:
        """Return the general text and the in-domain text of each language that can be scored."""
        splits = context.splits
        texts: dict[str, tuple[Sequence[str], Sequence[str]]] = {}
        for side, language in enumerate(context.direction):
            if self.scorer == "embeddings" and find_unsupported_languages(self.encoder, [language]):
                continue
            in_domain_text = TextColumn.concatenate(
                [splits.training["train"].sides[side], splits.get_monolingual_text(language)]
            )
            if in_domain_text:
                texts[language] = splits.training["general"].sides[side], in_domain_text
        return texts

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if not (context.splits.training["train"] or context.splits.monolingual):
            raise UserError(f"stages.{name} needs text of the domain. Provide train, mono_src or mono_tgt.")
        pair_count = len(context.splits.training["general"])
        if pair_count > _MAX_GENERAL_PAIRS:
            raise UserError(
                f"stages.{name} ranks at most {_MAX_GENERAL_PAIRS:,} pairs, got {pair_count:,}. "
                "Limit `general` with `lines`."
            )
        if self.scorer != "embeddings":
            if self.encoder != DEFAULT_ENCODER:
                raise UserError(f"stages.{name}.encoder would have no effect with scorer={self.scorer}. Remove it.")
            return self
        require_mining_extra()
        if not self._collect_texts(context):
            raise UserError(
                f"stages.{name}.encoder does not support the language of the in-domain text. Use scorer=cross-entropy."
            )
        return self.model_copy(update={"encoder": resolve_encoder(self.encoder)})

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"keep the best {self.keep:.0%} of {len(context.splits.training['general']):,} pairs, by {self.scorer}"

    def compute_scores(self, context: Context) -> np.ndarray:
        """Score each pair of `general`. A higher score means a higher similarity to the domain."""
        texts = self._collect_texts(context)
        if self.scorer == "cross-entropy":
            return processes.on_main(
                lambda: np.sum([compute_cross_entropy_differences(*text_pair) for text_pair in texts.values()], axis=0)
            )
        from hf_lowres.methods.mining.embeddings import load_encoder, map_cached_chunks

        encode = load_encoder(self.encoder)
        similarities = []
        for language, (general_text, in_domain_text) in texts.items():
            cache_directory = context.folder / CHUNKS_DIRECTORY / language
            general_embeddings = map_cached_chunks(general_text, encode, cache_directory, "Encoding")
            in_domain_embeddings = encode(sample_by_stride(in_domain_text, _MAX_IN_DOMAIN_EMBEDDINGS))
            similarities.append(compute_domain_similarity(general_embeddings, in_domain_embeddings))
        return np.sum(similarities, axis=0)

    def run(self, state: State, context: Context) -> Outcome:
        scores = self.compute_scores(context)

        def save_selection() -> tuple[Path, dict[str, Any]]:
            order = np.argsort(-scores, kind="stable")
            ranked_pairs = context.splits.training["general"].take(order)
            write_scores(context.folder, ranked_pairs, scores[order])
            selected_pairs = ranked_pairs.take(range(math.ceil(self.keep * len(ranked_pairs))))
            return save_stage_pairs(context.folder, selected_pairs, {}, "Selected")

        pairs_file, record = processes.on_main(save_selection)
        log.info(record["summary"])
        return Outcome(record | {"scorer": self.scorer}, pairs=Made(pairs_file))

    def delete_training_state(self, context: Context) -> None:
        delete_directory(context.folder / CHUNKS_DIRECTORY)
