"""`use: backtranslate`: synthetic parallel data from monolingual data (Sennrich et al., 2016; Edunov et al., 2018)."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.table import SCHEMA, Corpus
from hf_lowres.decoding.backend_loading import load_backend, load_inference_spec
from hf_lowres.decoding.backends.base import Backend, SamplingConfig
from hf_lowres.decoding.config import MAX_BEAM
from hf_lowres.decoding.strategies.word_lists import preprocess_sources
from hf_lowres.decoding.translator import Translator
from hf_lowres.errors import UserError
from hf_lowres.files import delete_directory
from hf_lowres.methods.backtranslation.filtering import SyntheticPairFilter
from hf_lowres.methods.backtranslation.shards import SHARDS_DIRECTORY, ShardLimit, ShardTranslator, translate_in_shards
from hf_lowres.models.tokenization.translation_tokenizer import DEFAULT_NUM_BEAMS, TranslationTokenizer
from hf_lowres.pipeline.jsonl_files import save_stage_pairs
from hf_lowres.pipeline.stage import Context, DirectionName, Made, Outcome, Stage, State
from hf_lowres.progress import log

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_OPTIONS_BY_DECODING = {
    "beam": ["beam"],
    "noised-beam": ["beam"],
    "top-k": ["top_k", "temperature"],
    "sampling": ["temperature"],
}


class BacktranslationStage(Stage):
    """Generates synthetic pairs by back-translation, forward translation or copying, and filters them."""

    makes_pairs: ClassVar[bool] = True

    direction: DirectionName = Field("forward", description="Direction that the synthetic pairs will train.")
    kind: Literal["back", "forward", "copy"] = Field("back", description="How the synthetic side is generated.")
    decoding: Literal["beam", "noised-beam", "top-k", "sampling"] = Field("beam", description="Decoding strategy.")
    beam: int = Field(
        DEFAULT_NUM_BEAMS, ge=1, le=MAX_BEAM, description="Beam size for beam and noised-beam; 1 is greedy."
    )
    top_k: int = Field(10, ge=1, description="Number of candidate tokens for top-k.")
    temperature: float = Field(1.0, gt=0, description="Softmax temperature for top-k and sampling.")
    tag: bool = Field(False, description="Tag the sources as synthetic during training.")
    shards: ShardLimit = None

    @property
    def time_weight(self) -> float:
        return 0.0 if self.kind == "copy" else 1.0

    @property
    def synthetic_direction(self) -> DirectionName:
        return self.direction

    @property
    def _generation_direction(self) -> DirectionName:
        """The direction in which the monolingual data is translated."""
        return "forward" if (self.kind == "forward") == (self.direction == "forward") else "reverse"

    @property
    def uses_reverse_model(self) -> bool:
        return self.kind != "copy" and self._generation_direction == "reverse"

    def needs(self) -> list[str]:
        return ["mono_tgt" if self._generation_direction == "reverse" else "mono_src"]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        used_options = [] if self.kind == "copy" else ["decoding", *_OPTIONS_BY_DECODING[self.decoding]]
        for option in ("decoding", "beam", "top_k", "temperature"):
            is_default = getattr(self, option) == BacktranslationStage.model_fields[option].default
            if option not in used_options and not is_default:
                cause = "kind=copy" if self.kind == "copy" else f"decoding={self.decoding}"
                raise UserError(f"stages.{name}.{option} would have no effect with {cause}. Remove it.")
        if not context.splits.training["train"]:
            raise UserError(f"stages.{name} needs real pairs to calibrate its filters. Provide `train`.")

        direction_name = self._generation_direction
        direction = context.get_direction(direction_name)
        generator_model = (direction_name == "reverse" and context.reverse) or model
        is_trained = any(direction_name in stage.trained_directions for stage in context.earlier_stages.values())
        if self.kind != "copy" and not is_trained and not generator_model.spec.can_translate(direction):
            model_key = "reverse_model" if direction_name == "reverse" else "model"
            raise UserError(
                f"stages.{name} needs a model that translates {direction}, and no earlier stage trains one. "
                f"Provide one as {model_key}, or add such a stage."
            )
        return self

    def _get_monolingual_corpus(self, context: Context) -> Corpus:
        return context.splits.monolingual[context.get_direction(self._generation_direction).src]

    def describe(self, context: Context, model: "LoadedModel") -> str:
        data = f"{len(self._get_monolingual_corpus(context)):,} sentences of {self.needs()[0]}"
        if self.kind == "copy":
            return f"copy {data}"
        return f"translate {data}, {context.get_direction(self._generation_direction)}, by {self.decoding}"

    def _create_shard_translator(self, state: State, context: Context) -> ShardTranslator:
        """Create the function that converts a shard into pairs, with any drop reason in the `flaw` column."""
        direction = context.get_direction(self._generation_direction)
        model = state.get_model(self._generation_direction).select_direction(direction)
        if self.kind == "copy":
            return lambda shard, *_: shard.replace_text(direction, shard.table["source"], shard.table["source"])
        tokenizer = TranslationTokenizer(load_inference_spec(model), direction)
        pair_filter = SyntheticPairFilter(context.splits.training["train"], tokenizer)

        @cache
        def load_beam_search_backend() -> Backend:
            return load_backend(model, "auto", None)

        def create_translator(shard_index: int) -> Translator:
            if self.decoding in ("beam", "noised-beam"):
                return Translator.from_backend(load_beam_search_backend(), tokenizer, self.beam)
            sampling = SamplingConfig(self.top_k if self.decoding == "top-k" else 0, self.temperature)
            seed = int(np.random.SeedSequence([context.seed, shard_index]).generate_state(1)[0] >> 1)
            return Translator.from_backend(load_backend(model, "auto", None, seed), tokenizer, 1, sampling)

        def translate_shard(shard: Corpus, shard_index: int, progress: Any) -> Corpus:
            translator = create_translator(shard_index)
            translations = translator.translate(preprocess_sources(shard.sources, tokenizer), progress=progress)
            pairs = shard.replace_text(direction, shard.sources, translations)
            drop_reasons = pa.array(pair_filter.find_drop_reasons(shard.sources, translations), pa.string())
            return Corpus(direction, pairs.table.set_column(SCHEMA.get_field_index("flaw"), "flaw", drop_reasons))

        return translate_shard

    def run(self, state: State, context: Context) -> Outcome:
        shard_files = translate_in_shards(
            self._get_monolingual_corpus(context),
            self._create_shard_translator(state, context),
            context.folder / SHARDS_DIRECTORY,
            self.shards,
            context.get_remaining_seconds,
        )
        pairs_file, record = processes.on_main(lambda: self._merge_shards(shard_files, context))
        artifact = Made(pairs_file, synthetic=True, tagged=self.tag, noised=self.decoding == "noised-beam")
        return Outcome(record, {"shards": len(shard_files)}, pairs=artifact)

    def _merge_shards(self, shard_files: list[Path], context: Context) -> tuple[Path, dict[str, Any]]:
        pairs = Corpus.concatenate([Corpus.load(file) for file in shard_files])
        pairs = pairs.orient_pairs(context.get_direction(self.direction))
        kept_pairs, dropped_pairs = context.splits.without_leaks(pairs, pairs.get_drop_reasons())
        pairs_file, record = save_stage_pairs(context.folder, kept_pairs, dropped_pairs, "Generated")
        if not kept_pairs:
            direction = context.get_direction(self._generation_direction)
            raise UserError(
                f"{record['summary']} The model cannot translate {direction} well enough: "
                "provide more real pairs, or use another model."
            )
        if 2 * len(kept_pairs) < len(pairs):
            log.warning(record["summary"])
        else:
            log.info(record["summary"])
        return pairs_file, record

    def delete_training_state(self, context: Context) -> None:
        delete_directory(context.folder / SHARDS_DIRECTORY)
