"""Stages that attach a word list to a model: `use: rare-words` before training, and `use: untranslated` after it."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.table import Corpus, TextColumn
from hf_lowres.decoding.config import DecodingConfig
from hf_lowres.decoding.strategies.word_lists import load_word_list
from hf_lowres.errors import UserError
from hf_lowres.lexicon.alignment import align
from hf_lowres.lexicon.dictionaries.entries import rank_entries
from hf_lowres.lexicon.embeddings.vectors import require_extra
from hf_lowres.lexicon.smt.phrase_extraction import extract_phrase_pairs
from hf_lowres.lexicon.terminology.glossary import Glossary
from hf_lowres.lexicon.terminology.rare_words import find_replacements
from hf_lowres.lexicon.terminology.untranslated_words import replace_untranslated_words, select_usable_entries
from hf_lowres.methods.model_saving import save_modified_copy
from hf_lowres.metrics.scores import compute_score
from hf_lowres.models.manifest import DICTIONARY_FILE, GLOSSARY_FILE, RARE_WORDS_FILE
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.scoring import translate_sets
from hf_lowres.pipeline.stage import Context, Outcome, Stage, State
from hf_lowres.progress import log
from hf_lowres.text.alphabet import sample_by_stride

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_MAX_ALIGNED_PAIRS = 30_000
_MAX_TEXT_SENTENCES = 200_000


def _attach_word_list(
    state: State, context: Context, file_name: str, word_list: Glossary | None, record: dict[str, Any]
) -> Outcome:
    """Save a copy of the model whose component `file_name` is `word_list`, or is removed if that is empty."""
    log.info(record["summary"])
    if not word_list and file_name not in state.model.read_manifest().parts:
        return Outcome(record)

    def update_manifest(model: "LoadedModel") -> None:
        manifest = model.spec.manifest.with_component(file_name, word_list.to_bytes() if word_list else None)
        # Word lists must skip glossary terms, so the model needs the run's glossary too.
        if context.glossary:
            manifest = manifest.with_component(GLOSSARY_FILE, context.glossary.to_bytes())
        model.spec.manifest = manifest

    model_directory, _ = save_modified_copy(state.model, context.folder / "model", update_manifest)
    return Outcome(record, model=model_directory)


def _collect_training_pairs(context: Context) -> Corpus:
    return Corpus.concatenate(list(context.splits.training.values()))


class RareWordsStage(Stage):
    """Maps rare source words to frequent words with similar word vectors."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(may_degrade_model=True)

    fewest: int = Field(3, ge=1, description="A word with fewer occurrences in the training sources is rare.")
    similarity: float = Field(0.7, ge=0, lt=1, description="Minimum cosine similarity of a word and its replacement.")

    @property
    def downstream_training_options(self) -> dict[str, Any]:
        return {"rare_words": True}

    def get_optional_inputs(self) -> list[str]:
        return ["mono_src"]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        require_extra(f"stages.{name}")
        model.require_no_language_adapters()
        return self

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return f"find frequent replacements for the source words with fewer than {self.fewest} occurrences"

    def run(self, state: State, context: Context) -> Outcome:
        direction = context.direction
        sources = _collect_training_pairs(context).sides[0]
        monolingual_text = sample_by_stride(context.splits.get_monolingual_text(direction.src), _MAX_TEXT_SENTENCES)
        replacements, word_count = processes.on_main(
            lambda: find_replacements(sources, monolingual_text, direction, self.fewest, self.similarity, context.seed)
        )
        summary = f"{word_count:,} rare words are replaced."
        if not word_count:
            summary += " Their word vectors need more text: provide mono_src."
        record = {"words": word_count, "summary": summary}
        return _attach_word_list(state, context, RARE_WORDS_FILE, replacements, record)


class UntranslatedWordsStage(Stage):
    """Attaches a dictionary that replaces the source words which the model copies into its output.

    Entries of the recipe's `dictionary` take precedence over entries extracted from the training pairs. The
    dictionary is discarded if it lowers dev chrF.
    """

    from_pairs: bool = Field(True, description="Add entries from the word alignment of the training pairs.")

    def get_optional_inputs(self) -> list[str]:
        return ["dictionary"]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if not (self.from_pairs or context.splits.dictionary):
            raise UserError(f"stages.{name} has no words. Provide a `dictionary`, or set from_pairs=true.")
        model.require_no_language_adapters()
        return self

    def describe(self, context: Context, model: "LoadedModel") -> str:
        return "attach a dictionary for the words that the model leaves untranslated, unless it lowers the dev score"

    def _build_dictionary(self, context: Context) -> Glossary:
        direction = context.direction
        user_dictionary = context.splits.dictionary
        pairs = _collect_training_pairs(context)
        entries = list(zip(*user_dictionary.sides, strict=True)) if user_dictionary else []
        if self.from_pairs:
            sources, targets = (sample_by_stride(side, _MAX_ALIGNED_PAIRS) for side in pairs.sides)
            word_pairs = extract_phrase_pairs(align(sources, targets, direction), 1, 2, 0.3)
            entries += [entry[:2] for entry in rank_entries(word_pairs)]
        target_text = TextColumn.concatenate([pairs.sides[1], context.splits.get_monolingual_text(direction.tgt)])
        return select_usable_entries(entries, sample_by_stride(target_text, _MAX_TEXT_SENTENCES), direction)

    def run(self, state: State, context: Context) -> Outcome:
        dictionary = processes.on_main(lambda: self._build_dictionary(context))
        dev = context.dev
        entry_count = len(dictionary)
        record: dict[str, Any] = {"words": entry_count, "summary": f"The dictionary has {entry_count:,} entries."}
        if not (dictionary and dev):
            return _attach_word_list(state, context, DICTIONARY_FILE, dictionary, record)

        glossary = context.glossary or load_word_list(state.model.read_manifest(), GLOSSARY_FILE, context.direction)
        (hypotheses,) = translate_sets(state.model, [dev], "Evaluating the dictionary", DecodingConfig(beam=1))
        edited_hypotheses = [
            replace_untranslated_words(source, hypothesis, dictionary, glossary)
            for source, hypothesis in zip(dev.sources, hypotheses, strict=True)
        ]
        baseline_score = compute_score("chrf", hypotheses, dev.targets, dev.direction.tgt)
        edited_score = compute_score("chrf", edited_hypotheses, dev.targets, dev.direction.tgt)
        is_kept = edited_score >= baseline_score
        ending = "." if is_kept else ", and is dropped."
        record["summary"] += f" It changes dev chrF from {baseline_score:.2f} to {edited_score:.2f}{ending}"
        return _attach_word_list(state, context, DICTIONARY_FILE, dictionary if is_kept else None, record)
