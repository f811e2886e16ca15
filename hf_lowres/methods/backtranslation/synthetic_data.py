"""Synthetic parallel data from any kind of model, without real pairs to calibrate a filter."""

from functools import cache
from typing import Any

from hf_lowres.corpus.monolingual import compute_held_out_mask
from hf_lowres.corpus.table import Corpus
from hf_lowres.decoding.backend_loading import load_backend, load_inference_spec
from hf_lowres.decoding.config import DecodingConfig
from hf_lowres.decoding.factory import create_decoder
from hf_lowres.decoding.translator import Translator
from hf_lowres.methods.backtranslation.offline import BacktranslationStage
from hf_lowres.methods.backtranslation.shards import ShardTranslator
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.pipeline.stage import Context, Outcome, Stage, State
from hf_lowres.pipeline.stage_record import run_substage
from hf_lowres.text.languages import Direction


class MonolingualTranslationStage(BacktranslationStage):
    """A substage that translates monolingual data without filtering the translations.

    If `rewriter` is a model directory, that model denoises each translation (Kim et al., 2018).
    """

    use: str = "backtranslate"
    rewriter: Any = None

    def _create_shard_translator(self, state: State, context: Context) -> ShardTranslator:
        direction = context.get_direction(self._generation_direction)

        @cache
        def load_translators() -> tuple[Translator, Translator | None]:
            model = state.get_model(self._generation_direction)
            translator = Translator.from_decoder(create_decoder(DecodingConfig(self.beam), model, direction))
            if not self.rewriter:
                return translator, None
            tokenizer = TranslationTokenizer(
                load_inference_spec(self.rewriter), Direction(direction.tgt, direction.tgt)
            )
            return translator, Translator.from_backend(load_backend(self.rewriter, "auto", None), tokenizer, 1)

        def translate_shard(shard: Corpus, shard_index: int, progress: Any) -> Corpus:
            translator, denoiser = load_translators()
            translations = translator.translate(shard.sources, progress=progress)
            if denoiser is not None:
                translations = list(denoiser.stream(translations))
            return shard.replace_text(direction, shard.sources, translations)

        return translate_shard


def generate_synthetic_pairs(
    stage: Stage, state: State, context: Context, time_fraction: float, **options: str
) -> Outcome:
    """Run a `MonolingualTranslationStage` as the substage `pairs` of `stage`.

    Args:
        stage: Parent stage, which supplies the options `beam` and `shards`.
        state: Pipeline state with the model that translates.
        context: Context of the parent stage.
        time_fraction: Fraction of the remaining time that the substage may use.
        **options: Other options of the substage.
    """
    substage = MonolingualTranslationStage.model_validate(options | stage.model_dump(include={"beam", "shards"}))
    return run_substage(substage, "pairs", state, context, time_fraction)


def split_held_out_pairs(outcome: Outcome, real_side: int) -> tuple[Corpus, Corpus]:
    """Split a stage's synthetic pairs into training pairs and pairs whose real sentence is held out.

    Args:
        outcome: Result of the stage that generated the pairs.
        real_side: Index of the side with the monolingual data: 0 for the source, 1 for the target.
    """
    assert outcome.pairs
    pairs = Corpus.load(outcome.pairs.file)
    is_held_out = compute_held_out_mask(pairs.sides[real_side])
    return pairs.take((~is_held_out).nonzero()[0]), pairs.take(is_held_out.nonzero()[0])
