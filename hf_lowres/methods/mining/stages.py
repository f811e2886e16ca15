"""`use: mine` extracts pairs from two monolingual corpora, and `use: filter` removes noisy pairs from `train`."""

from collections.abc import Iterable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.cleaning import UNTRANSLATED_COPY
from hf_lowres.corpus.table import Corpus, TextColumn
from hf_lowres.decoding.backend_loading import load_backend, load_inference_spec
from hf_lowres.decoding.translator import Translator
from hf_lowres.errors import UserError
from hf_lowres.files import delete_directory
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.jsonl_files import save_stage_pairs, write_scores
from hf_lowres.pipeline.recipe import MONOLINGUAL
from hf_lowres.pipeline.stage import Context, Made, Outcome, Stage, State
from hf_lowres.progress import log
from hf_lowres.text.languages import get_base_language, get_english_name
from hf_lowres.text.normalise import identity

if TYPE_CHECKING:
    from hf_lowres.methods.mining.scoring import ScoredPairs
    from hf_lowres.models.pretrained_model import LoadedModel

DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# From the model card.
_DEFAULT_ENCODER_LANGUAGES = (
    "ar bg ca cs da de el en es et fa fi fr gl gu he hi hr hu hy id it ja ka ko ku lt lv mk mn mr ms my nb no nl pl pt "
    "ro ru sk sl sq sr sv th tr uk ur vi zh"
)
MAX_SENTENCES = 1_000_000
CHUNKS_DIRECTORY = "chunks"


def is_mining_extra_installed() -> bool:
    return all(map(find_spec, ("faiss", "sentence_transformers")))


def require_mining_extra() -> None:
    if not is_mining_extra_installed():
        raise UserError("This needs the `mining` extra. Run: pip install faiss-cpu sentence-transformers")


def find_unsupported_languages(encoder: str, languages: Iterable[str]) -> list[str]:
    """Return the `languages` that `encoder` does not support. Only the default encoder is checked."""
    if encoder != DEFAULT_ENCODER:
        return []
    supported_languages = _DEFAULT_ENCODER_LANGUAGES.split()
    return [language for language in languages if get_base_language(language) not in supported_languages]


def resolve_encoder(model_name: str) -> str:
    """Check that the sentence encoder loads, and return its Hub name or absolute path."""
    from hf_lowres.methods.mining.embeddings import load_encoder

    load_encoder(model_name)
    return str(Path(model_name).resolve()) if Path(model_name).exists() else model_name


class _PairScoringStage(Stage):
    makes_pairs: ClassVar[bool] = True

    scorer: Literal["auto", "encoder", "model", "dictionary"] = Field(
        "auto", description="Method that embeds the sentences."
    )
    encoder: str = Field(DEFAULT_ENCODER, description="A sentence-transformers model that supports both languages.")
    neighbours: int = Field(4, ge=2, le=64, description="k: number of nearest neighbors in the ratio margin.")
    threshold: float

    def get_optional_inputs(self) -> list[str]:
        return ["dictionary"]

    def _get_texts(self, context: Context) -> Sequence[Sequence[str]]:
        raise NotImplementedError

    def _find_unavailable_scorers(self, context: Context, model: "LoadedModel") -> dict[str, str]:
        """Return the reason why each unavailable scorer cannot be used."""
        reasons = {}
        if languages := find_unsupported_languages(self.encoder, context.direction):
            reasons["encoder"] = f"the encoder does not know {get_english_name(languages[0])}"
        is_trained = any("forward" in stage.trained_directions for stage in context.earlier_stages.values())
        if not (is_trained or model.spec.can_translate(context.direction)):
            reasons["model"] = f"the model does not translate {context.direction}"
        if not (context.splits.dictionary or context.splits.training["train"]):
            reasons["dictionary"] = "there is no `dictionary` or `train` to learn word translations from"
        return reasons

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        require_mining_extra()
        sentence_count = max(map(len, self._get_texts(context)))
        if sentence_count > MAX_SENTENCES:
            raise UserError(
                f"stages.{name} compares at most {MAX_SENTENCES:,} sentences per language, got {sentence_count:,}. "
                "Limit the data with `lines`."
            )
        unavailable_scorers = self._find_unavailable_scorers(context, model)
        candidates = ["encoder", "model", "dictionary"] if self.scorer == "auto" else [self.scorer]
        scorer = next((candidate for candidate in candidates if candidate not in unavailable_scorers), None)
        if scorer is None:
            reasons = ", and ".join(unavailable_scorers[candidate] for candidate in candidates)
            raise UserError(f"stages.{name} cannot compare sentences: {reasons}.")
        if scorer != "encoder" and self.encoder != DEFAULT_ENCODER:
            raise UserError(f"stages.{name}.encoder would have no effect with scorer={scorer}. Remove it.")
        encoder = resolve_encoder(self.encoder) if scorer == "encoder" else self.encoder
        return self.model_copy(update={"scorer": scorer, "encoder": encoder})

    def _score_pairs(self, state: State, context: Context, are_aligned: bool) -> "ScoredPairs":
        from hf_lowres.methods.mining.embeddings import EmbeddingSpace, load_encoder, map_cached_chunks
        from hf_lowres.methods.mining.scoring import score_pairs

        texts = self._get_texts(context)
        cache_directory = context.folder / CHUNKS_DIRECTORY
        # Dictionary entries are included twice, because the word translation model discounts single occurrences.
        dictionary = context.splits.dictionary or Corpus.create_empty(context.direction)
        seed_corpora = [dictionary, dictionary]
        if not are_aligned:
            seed_corpora.append(context.splits.training["train"])
        seed_pairs = Corpus.concatenate(seed_corpora).sides

        @cache
        def load_translator() -> Translator:
            model = state.model.select_direction(context.direction)
            tokenizer = TranslationTokenizer(load_inference_spec(model), context.direction)
            return Translator.from_backend(load_backend(model, "auto", None), tokenizer, beam=1)

        # Model inference is distributed over all processes. The scoring runs on the main process.
        if self.scorer == "encoder":
            encode = load_encoder(self.encoder)
            embeddings = [
                map_cached_chunks(text, encode, cache_directory / str(side), "Encoding")
                for side, text in enumerate(texts)
            ]
        elif self.scorer == "model":
            translations = map_cached_chunks(
                texts[0], lambda chunk: list(load_translator().stream(chunk)), cache_directory, "Translating"
            )

        def create_space() -> EmbeddingSpace:
            if self.scorer == "encoder":
                return EmbeddingSpace(*embeddings)
            if self.scorer == "model":
                return EmbeddingSpace.from_words(translations.tolist(), texts[1], ())
            if are_aligned:
                training_pairs = [TextColumn.concatenate(side) for side in zip(seed_pairs, texts, strict=True)]
                return EmbeddingSpace.from_words(texts[0], texts[1], training_pairs)
            return EmbeddingSpace.from_words(texts[0], texts[1], seed_pairs)

        return processes.on_main(lambda: score_pairs(texts, create_space(), seed_pairs, self.neighbours, are_aligned))

    def _save_results(
        self,
        context: Context,
        ranked_pairs: Corpus,
        scores: np.ndarray,
        kept_pairs: Corpus,
        dropped_pairs: Any,
        summary_verb: str,
    ) -> Outcome:
        """Save all scores and the kept pairs, and then raise `UserError` if `kept_pairs` is empty."""

        def write_files() -> tuple[Path, dict[str, Any]]:
            write_scores(context.folder, ranked_pairs, scores)
            return save_stage_pairs(context.folder, kept_pairs, dropped_pairs, summary_verb)

        pairs_file, record = processes.on_main(write_files)
        log.info(record["summary"])
        if not kept_pairs:
            raise UserError(
                f"No pair scored {self.threshold:g}. If the first pairs in {context.folder / 'scores.jsonl'} are "
                f"translations, lower stages.{context.folder.name}.threshold; otherwise, try another scorer or more "
                "comparable corpora."
            )
        return Outcome(record | {"scorer": self.scorer}, pairs=Made(pairs_file))

    def delete_training_state(self, context: Context) -> None:
        delete_directory(context.folder / CHUNKS_DIRECTORY)


class MiningStage(_PairScoringStage):
    """Extracts the mutual best matches between `mono_src` and `mono_tgt` that reach `threshold`."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(provides_training_pairs=True)

    threshold: float = Field(1.33, description="Minimum score of a kept pair.")

    def needs(self) -> list[str]:
        return list(MONOLINGUAL)

    def _get_texts(self, context: Context) -> Sequence[Sequence[str]]:
        return [context.splits.monolingual[language].sides[0] for language in context.direction]

    def describe(self, context: Context, model: "LoadedModel") -> str:
        source_count, target_count = map(len, self._get_texts(context))
        return f"mine pairs from {source_count:,} and {target_count:,} sentences, with the {self.scorer}"

    def run(self, state: State, context: Context) -> Outcome:
        matches = self._score_pairs(state, context, are_aligned=False)
        order = np.argsort(-matches.scores, kind="stable")
        scores = matches.scores[order]
        source_corpus = context.splits.monolingual[context.direction.src].take(matches.sources[order])
        target_corpus = context.splits.monolingual[context.direction.tgt].take(matches.targets[order])
        ranked_pairs = source_corpus.replace_text(context.direction, source_corpus.sources, target_corpus.sources)

        accepted_pairs = ranked_pairs.take(np.flatnonzero(scores >= self.threshold))
        is_copy = np.array(
            [identity(source) == identity(target) for source, target in zip(*accepted_pairs.sides, strict=True)], bool
        )
        drop_reasons = np.where(is_copy, np.array(UNTRANSLATED_COPY, object), np.array(None))
        kept_pairs, dropped_pairs = context.splits.without_leaks(accepted_pairs, drop_reasons)
        return self._save_results(context, ranked_pairs, scores, kept_pairs, dropped_pairs, "Found")


class FilteringStage(_PairScoringStage):
    """Keeps the pairs of `train` that reach `threshold`."""

    threshold: float = Field(0.6, description="Minimum score of a kept pair.")

    def _get_texts(self, context: Context) -> Sequence[Sequence[str]]:
        return context.splits.training["train"].sides

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if not context.splits.training["train"]:
            raise UserError(f"stages.{name} filters the pairs of `train`, which is empty. Provide `train`.")
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"score {len(context.splits.training['train']):,} pairs, with the {self.scorer}"

    def run(self, state: State, context: Context) -> Outcome:
        pairs = context.splits.training["train"]
        scores = self._score_pairs(state, context, are_aligned=True).scores
        kept_pairs = pairs.take(np.flatnonzero(scores >= self.threshold))
        rejected_pairs = pairs.take(np.flatnonzero(scores < self.threshold))
        dropped_pairs = {"low score": rejected_pairs} if rejected_pairs else {}
        order = np.argsort(-scores, kind="stable")
        return self._save_results(context, pairs.take(order), scores[order], kept_pairs, dropped_pairs, "Kept")
