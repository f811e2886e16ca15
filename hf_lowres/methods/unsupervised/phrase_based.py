"""`use: word-by-word` and `use: phrase-based`: statistical models for both directions, without parallel data."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field

from hf_lowres import processes
from hf_lowres.errors import UserError
from hf_lowres.files import delete_directory, read_json, whole, write_json
from hf_lowres.lexicon.embeddings.induction import MAPPING_FAILURE_MESSAGE
from hf_lowres.lexicon.smt.phrase_induction import (
    induce_phrase_entries,
    refine_phrase_table,
    score_dictionary_entries,
    tune_weights,
)
from hf_lowres.lexicon.smt.phrase_model import PhraseModel, TargetLanguage, build_phrase_table
from hf_lowres.lexicon.smt.stack_search import FeatureWeights
from hf_lowres.lexicon.words import TokenizedText, split_words
from hf_lowres.methods.pretraining.monolingual_stage import InductionStage, get_dictionary_entries, split_training_words
from hf_lowres.metrics.scores import compute_score
from hf_lowres.models.manifest import Manifest, Tags
from hf_lowres.models.model_directory import PHRASE_TABLE_FILE, ModelDirectory
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.stage import Context, DirectionName, Outcome, State
from hf_lowres.progress import log
from hf_lowres.text.alphabet import sample_by_stride

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_BEAM_SIZE = 3
_MAX_BACKTRANSLATED_SENTENCES = 30_000
_MAX_TUNING_SENTENCES = 300
_ROUNDS_DIRECTORY = "rounds"
_RECORD_FILE = "record.json"
# The forward and reverse models, and the stage record.
_ModelsWithRecord = tuple[list[PhraseModel], dict[str, Any]]
# Returns the tokenized source and target texts. It is lazy, because a resumed run may not need them.
_WordLoader = Callable[[], list[TokenizedText]]


class WordByWordStage(InductionStage):
    """Builds word-by-word translation models from a dictionary, an induced lexicon, or both."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(
        requires_parallel_data=False, is_inference_only=True, uses_monolingual_vocabulary=True
    )

    induce: bool = Field(True, description="Induce translations for the words that the dictionary lacks.")

    @property
    def trained_directions(self) -> tuple[DirectionName, ...]:
        return "forward", "reverse"

    def get_optional_inputs(self) -> list[str]:
        return ["dictionary"]

    def uses_induction(self, context: Context, model: "LoadedModel") -> bool:
        return self.induce

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if not (self.induce or context.splits.dictionary):
            raise UserError(f"stages.{name} has no words. Provide a `dictionary`, or set induce=true.")
        if context.training and not context.earlier_stages:
            raise UserError(f"training.{next(iter(context.training))} would have no effect: no network is trained.")
        return super().checked(name, context, model)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        lexicons = []
        if context.splits.dictionary:
            lexicons.append("the dictionary")
        if self.induce:
            lexicons.append("induced translations")
        return f"translate word by word, with {' and '.join(lexicons)}"

    def _build_initial_models(
        self, words: Sequence[TokenizedText], context: Context, weights: FeatureWeights | None
    ) -> _ModelsWithRecord:
        """Build phrase-based models with `weights`, or word-by-word models if `weights` is `None`."""
        dictionary = get_dictionary_entries(context)
        vectors, record = self.induce_lexicon(words, context) if self.induce else (None, {})
        if vectors and vectors.has_failed:
            if not dictionary:
                raise UserError(MAPPING_FAILURE_MESSAGE)
            vectors = None
            record["warning"] = "The word vectors could not be mapped, so only the dictionary is used."
            log.warning(record["warning"])
        induced_tables = induce_phrase_entries(vectors, words, has_phrases=bool(weights)) if vectors else [[], []]

        models = []
        for direction_name, (source, target), induced_entries in zip(
            self.trained_directions, (words, words[::-1]), induced_tables, strict=True
        ):
            direction = context.get_direction(direction_name)
            dictionary_entries = list(score_dictionary_entries(dictionary, direction, source, target))
            if weights:
                table = build_phrase_table([*dictionary_entries, *induced_entries])
            else:
                # Without a decoder to compare alternatives, dictionary entries override induced entries.
                table = build_phrase_table(induced_entries, 1) | build_phrase_table(dictionary_entries, 1)
            models.append(PhraseModel(direction, table, TargetLanguage.from_words(target), weights, source.letters))
            dictionary = [(target_word, source_word) for source_word, target_word in dictionary]
        return models, record

    def _build_models(self, load_words: _WordLoader, context: Context) -> _ModelsWithRecord:
        return self._build_initial_models(load_words(), context, None)

    def run(self, state: State, context: Context) -> Outcome:
        directories = [context.folder / name for name in ("model", "reverse-model")]

        def build_and_save() -> dict[str, Any]:
            @cache
            def load_words() -> list[TokenizedText]:
                return [
                    split_training_words(context.splits.get_monolingual_text(language), language)
                    for language in context.direction
                ]

            models, record = self._build_models(load_words, context)
            for model, directory in zip(models, directories, strict=True):
                with whole(directory) as temporary_path:
                    temporary_path.mkdir()
                    model.save(temporary_path / PHRASE_TABLE_FILE)
                    Manifest({model.direction: Tags()}, phrase_based=True).write(temporary_path)
            sizes = " and ".join(f"{len(model.table):,} for {model.direction}" for model in models)
            return record | {"summary": f"Source words and phrases in the phrase tables: {sizes}."}

        record = processes.on_main(build_and_save)
        resolved_options = {"rounds": record["rounds"]} if "rounds" in record else {}
        return Outcome(record, resolved_options, ModelDirectory(directories[0]), ModelDirectory(directories[1]))


class PhraseBasedStage(WordByWordStage):
    """Builds phrase-based models, and refines them by iterative back-translation."""

    rounds: int = Field(3, ge=0, description="Number of rounds of back-translation, phrase extraction and tuning.")

    @property
    def time_weight(self) -> float:
        return 1

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"build a phrase table and a language model for each direction, and refine them {self.rounds} times"

    def _build_models(self, load_words: _WordLoader, context: Context) -> _ModelsWithRecord:
        """Save every round, so that a resumed run loads the completed ones regardless of the remaining time."""

        def get_round_directory(round_number: int) -> Path:
            return context.folder / _ROUNDS_DIRECTORY / str(round_number)

        get_remaining_seconds = context.get_remaining_seconds or (lambda: 1.0)
        models, record = _load_or_build_models(
            get_round_directory(0), lambda: self._build_initial_models(load_words(), context, FeatureWeights())
        )
        round_count = 0
        while round_count < self.rounds:
            seconds_before_round = get_remaining_seconds()
            if seconds_before_round <= 0 and not get_round_directory(round_count + 1).exists():
                break
            round_count += 1
            refine = partial(_refine_models, models, record, load_words, round_count)
            models, record = _load_or_build_models(get_round_directory(round_count), refine)
            # The next round is assumed to take as long as this one.
            if 2 * get_remaining_seconds() < seconds_before_round and not get_round_directory(round_count + 1).exists():
                break
        weights = [model.weights and model.weights._asdict() for model in models]
        return models, record | {"rounds": round_count, "weights": weights}

    def delete_training_state(self, context: Context) -> None:
        delete_directory(context.folder / _ROUNDS_DIRECTORY)


def _refine_models(
    models: list[PhraseModel], record: dict[str, Any], load_words: _WordLoader, round_number: int
) -> _ModelsWithRecord:
    """Re-estimate the reverse and then the forward model, each from the other's back-translations."""
    log.info("Refining the phrase tables, round %d.", round_number)
    models = list(models)
    words = load_words()
    for index, other_index in ((1, 0), (0, 1)):
        source_words = words[index]
        target_words = words[other_index]
        tgt = models[index].direction.tgt
        targets = sample_by_stride(target_words.texts, _MAX_BACKTRANSLATED_SENTENCES)
        synthetic_sources = models[other_index].translate(targets, _BEAM_SIZE)
        # The tuning pairs are excluded from phrase extraction, because the table would overfit them.
        tuning_count = min(_MAX_TUNING_SENTENCES, len(targets) // 5)
        training_targets = split_words(targets[tuning_count:], tgt, target_words.segmentation)
        model = refine_phrase_table(models[index], synthetic_sources[tuning_count:], source_words, training_targets)
        if tuning_count:
            compute_bleu = partial(compute_score, "bleu", tgt=tgt)
            tuning_sources = synthetic_sources[:tuning_count]
            model = tune_weights(model, tuning_sources, targets[:tuning_count], _BEAM_SIZE, compute_bleu)
        models[index] = model
    return models, record


def _load_or_build_models(directory: Path, build_models: Callable[[], _ModelsWithRecord]) -> _ModelsWithRecord:
    if not directory.exists():
        models, record = build_models()
        with whole(directory) as temporary_path:
            temporary_path.mkdir()
            write_json(temporary_path / _RECORD_FILE, record)
            for index, model in enumerate(models):
                model.save(temporary_path / f"{index}.npz")
    return [PhraseModel.load(directory / f"{index}.npz") for index in (0, 1)], read_json(directory / _RECORD_FILE)
