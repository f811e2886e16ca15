"""`use: substitute`, `use: extract-phrases` and `use: paraphrase`: stages that derive new pairs from `train`."""

from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.table import Corpus, TextColumn
from hf_lowres.decoding.backend_loading import load_inference_spec
from hf_lowres.decoding.config import MAX_BEAM, DecodingConfig
from hf_lowres.errors import UserError
from hf_lowres.lexicon.alignment import align
from hf_lowres.lexicon.dictionaries.entries import rank_entries
from hf_lowres.lexicon.smt.phrase_extraction import extract_phrase_pairs
from hf_lowres.lexicon.words import split_words
from hf_lowres.methods.augmentation.substitution import substitute_rare_words
from hf_lowres.methods.backtranslation.filtering import SyntheticPairFilter
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.pipeline.jsonl_files import save_stage_pairs
from hf_lowres.pipeline.recipe import MONOLINGUAL
from hf_lowres.pipeline.scoring import translate_sets
from hf_lowres.pipeline.stage import Context, Made, Outcome, Stage, State
from hf_lowres.progress import log
from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.normalise import identity

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_MAX_PAIRS = 30_000
_MAX_MONOLINGUAL_SENTENCES = 200_000


class AugmentationStage(Stage):
    """Base class of the augmentation stages. A `train` stage that lists one in `data` treats its pairs as real."""

    makes_pairs: ClassVar[bool] = True

    def needs(self) -> list[str]:
        return ["train"]

    def sample_pairs(self, context: Context) -> Corpus:
        """Sample `train` without document ids, because a modified sentence no longer belongs to its document."""
        train = context.splits.training["train"]
        train = train.take(sample_by_stride(range(len(train)), _MAX_PAIRS))
        return Corpus.from_pairs(train.direction, *train.sides, train.table["weight"].to_pylist(), list(train.domains))

    def save_pairs(self, pairs: Corpus, context: Context, drop_reasons: np.ndarray | None = None) -> Outcome:
        """Save the `pairs` that overlap neither dev nor test, and whose entry in `drop_reasons` is `None`."""
        kept_pairs, dropped_pairs = context.splits.without_leaks(pairs, drop_reasons)
        pairs_file, record = save_stage_pairs(context.folder, kept_pairs, dropped_pairs, "Generated")
        log.info(record["summary"])
        return Outcome(record, pairs=Made(pairs_file))


class _AlignmentAugmentationStage(AugmentationStage):
    """Augmentation from word alignments. It uses no model, so it runs on the main process only."""

    def generate_pairs(self, context: Context) -> Outcome:
        raise NotImplementedError

    def run(self, state: State, context: Context) -> Outcome:
        return processes.on_main(lambda: self.generate_pairs(context))


class SubstitutionStage(_AlignmentAugmentationStage):
    """Substitutes rare words and their translations into existing pairs (Fadaee et al., 2017)."""

    rare: int = Field(20, ge=2, description="A word is substituted into pairs until it has this source frequency.")

    def get_optional_inputs(self) -> list[str]:
        return list(MONOLINGUAL)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"substitute the words with fewer than {self.rare} occurrences into other pairs"

    def generate_pairs(self, context: Context) -> Outcome:
        pairs = self.sample_pairs(context)
        texts = []
        for side, language in zip(pairs.sides, pairs.direction, strict=True):
            monolingual = sample_by_stride(context.splits.get_monolingual_text(language), _MAX_MONOLINGUAL_SENTENCES)
            texts.append(split_words(TextColumn.concatenate([side, monolingual]), language))
        substitutions = sorted(substitute_rare_words(texts[0], texts[1], len(pairs), self.rare, context.seed))
        indices = [index for index, _, _ in substitutions]
        sources = [source for _, source, _ in substitutions]
        targets = [target for _, _, target in substitutions]
        return self.save_pairs(pairs.take(indices).replace_text(pairs.direction, sources, targets), context)


class PhraseExtractionStage(_AlignmentAugmentationStage):
    """Extracts aligned phrase pairs from `train`, at most as many as the sampled sentence pairs."""

    max_words: int = Field(4, ge=1, le=10, description="Maximum number of words on either side of a phrase pair.")
    min_score: float = Field(0.4, ge=0, le=1, description="Minimum phrase pair score, as in `hf-lowres dictionary`.")

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"extract aligned phrase pairs of up to {self.max_words} words"

    def generate_pairs(self, context: Context) -> Outcome:
        pairs = self.sample_pairs(context)
        alignment = align(*pairs.sides, pairs.direction)
        entries = rank_entries(extract_phrase_pairs(alignment, self.max_words, 2, self.min_score))[: len(pairs)]
        sources = [entry.source for entry in entries]
        targets = [entry.target for entry in entries]
        return self.save_pairs(Corpus.from_pairs(pairs.direction, sources, targets), context)


class ParaphraseStage(AugmentationStage):
    """Paraphrases each source by round-trip translation, and pairs the paraphrase with the original target."""

    beam: int = Field(1, ge=1, le=MAX_BEAM, description="Beam size of both translations.")

    @property
    def uses_reverse_model(self) -> bool:
        return True

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        models = {context.direction: model, context.direction.reversed: context.reverse or model}
        for direction, direction_model in models.items():
            if not context.will_translate(direction, direction_model):
                raise UserError(
                    f"stages.{name} needs a model for {direction}. Provide one, or train one in an earlier stage."
                )
        return self

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"paraphrase {len(self.sample_pairs(context)):,} sources by round-trip translation"

    def run(self, state: State, context: Context) -> Outcome:
        pairs = self.sample_pairs(context)
        config = DecodingConfig(self.beam)
        reverse_direction = context.direction.reversed
        reverse_model = state.get_model("reverse")

        (translations,) = translate_sets(state.model, [pairs], "Translating", config)
        reverse_inputs = pairs.replace_text(reverse_direction, translations, translations)
        (paraphrases,) = translate_sets(reverse_model, [reverse_inputs], "Translating back", config)

        reverse_spec = load_inference_spec(reverse_model.select_direction(reverse_direction))
        pair_filter = SyntheticPairFilter(pairs, TranslationTokenizer(reverse_spec, reverse_direction))
        drop_reasons = pair_filter.find_drop_reasons(pairs.targets, paraphrases)
        is_unchanged = [
            identity(source) == identity(paraphrase)
            for source, paraphrase in zip(pairs.sources, paraphrases, strict=True)
        ]
        drop_reasons[np.array(is_unchanged)] = "unchanged"
        paraphrased_pairs = pairs.replace_text(pairs.direction, paraphrases, pairs.table["target"])
        return processes.on_main(lambda: self.save_pairs(paraphrased_pairs, context, drop_reasons))
