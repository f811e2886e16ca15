"""Evaluating a run's baseline and output models on its test sets, in every direction that the run trains."""

from pathlib import Path
from typing import Any

from hf_lowres.corpus.table import Corpus
from hf_lowres.decoding.strategies.word_lists import load_word_list
from hf_lowres.metrics.diagnostics import Diagnostics
from hf_lowres.metrics.domains import classify_in_domain
from hf_lowres.metrics.verdict import compare_with_baseline
from hf_lowres.models.manifest import GLOSSARY_FILE
from hf_lowres.pipeline.held_out_samples import digest_test_set, sample_indices, sample_pairs
from hf_lowres.pipeline.jsonl_files import create_sentence_rows, iterate_translation_rows, write_jsonl
from hf_lowres.pipeline.preparation import PreparedRun
from hf_lowres.pipeline.scoring import (
    CorpusTranslator,
    compute_confidences,
    compute_domain_accuracies,
    load_or_translate,
)
from hf_lowres.pipeline.stage import DirectionName, State
from hf_lowres.text.languages import Direction

Translations = dict[str, list[str]]
_FULL_SETS_DIRECTORY = "test-sets"


class HeldOutEvaluator:
    """Translates a run's test sets and compares the output model with the baseline, which is the initial model.

    Args:
        prepared (`PreparedRun`):
            The run, whose `splits` are read on every call.

    Attributes:
        max_pairs (`int` or `None`): The sample size for each test set; `None` means all pairs.
    """

    def __init__(self, prepared: PreparedRun) -> None:
        self._prepared = prepared
        self._is_multilingual = prepared.recipe.last_stage.capabilities.is_multilingual
        self.max_pairs: int | None = None
        self._baseline_translators: dict[Direction, CorpusTranslator] = {}

    def _get_direction_name(self, direction: Direction) -> DirectionName:
        return "reverse" if direction == self._prepared.direction.reversed else "forward"

    def has_baseline(self, direction: Direction) -> bool:
        """Return whether an initial model is pretrained and can be set to translate `direction`."""
        initial_models = self._prepared.initial_models
        uses_reverse_model = self._get_direction_name(direction) == "reverse" and "reverse_model" in initial_models
        spec = initial_models["reverse_model" if uses_reverse_model else "model"].tokenization_spec
        return bool(spec and not spec.manifest.untrained and spec.can_select_direction(direction))

    def get_sampled_sets(self) -> dict[str, Corpus]:
        """Return the pairs that are scored, by test set name: at most `max_pairs` of each of `get_full_sets`."""
        return {name: sample_pairs(corpus, self.max_pairs) for name, corpus in self.get_full_sets().items()}

    def get_full_sets(self) -> dict[str, Corpus]:
        """Return the test sets by name, with a reversed copy of each whose reverse direction is evaluated too."""
        prepared = self._prepared
        test_sets = [entry for splits in prepared.splits.all_directions for entry in splits.tests.items()]
        for splits in prepared.splits.all_directions:
            for name, corpus in splits.tests.items():
                reversed_set = corpus.orient_pairs(corpus.direction.reversed)
                is_duplicate = any(
                    reversed_set.direction == other.direction and reversed_set.sources == other.sources
                    for _, other in test_sets
                )
                if splits.is_bidirectional and reversed_set.direction in prepared.directions and not is_duplicate:
                    test_sets.append((name, reversed_set))
        named_sets: dict[str, Corpus] = {}
        for set_number, (name, corpus) in enumerate(test_sets, 1):
            if self._is_multilingual or corpus.direction != prepared.direction:
                name += f", {corpus.direction}"
            named_sets[f"{name} ({set_number})" if name in named_sets else name] = corpus
        return named_sets

    def get_baseline_translator(self, initial_state: State, direction: Direction) -> CorpusTranslator:
        """Return the translator of the starting model for `direction`. `translate` reuses its output, then frees it."""
        translator = CorpusTranslator(
            initial_state.get_model(self._get_direction_name(direction)), "Scoring the starting model"
        )
        return self._baseline_translators.setdefault(direction, translator)

    def translate(self, state: State, cache_directory: Path, is_baseline: bool) -> Translations:
        """Return the translations of each sampled test set, by name.

        Args:
            state (`State`):
                The models to translate with.
            cache_directory (`Path`):
                Stores the translations, so that a resumed run does not repeat them.
            is_baseline (`bool`):
                Whether `state` has the initial models. Directions without a baseline are then skipped.
        """
        test_sets = self.get_sampled_sets()
        translations = Translations()
        for direction in dict.fromkeys(corpus.direction for corpus in test_sets.values()):
            if is_baseline and not self.has_baseline(direction):
                continue
            direction_name = self._get_direction_name(direction)
            if is_baseline:
                translator = self.get_baseline_translator(state, direction)
                del self._baseline_translators[direction]
            else:
                translator = CorpusTranslator(state.get_model(direction_name), "Scoring the result")
            direction_sets = {name: corpus for name, corpus in test_sets.items() if corpus.direction == direction}
            file = cache_directory / f"test-output-{direction if self._is_multilingual else direction_name}.json"
            translations |= zip(
                direction_sets, load_or_translate(file, translator, [*direction_sets.values()]), strict=True
            )
        return translations

    def save_sampled_sets(self, run_directory: Path) -> dict[str, dict[str, Any]]:
        """Write each set that is scored only in part to `run_directory`, in full, and return its `sample` entry."""
        samples = {}
        for set_number, (name, corpus) in enumerate(self.get_full_sets().items(), 1):
            if len(indices := sample_indices(corpus, self.max_pairs)) < len(corpus):
                file = f"{_FULL_SETS_DIRECTORY}/{set_number}.jsonl"
                write_jsonl(run_directory / file, iterate_translation_rows(corpus))
                samples[name] = {
                    "total_pairs": len(corpus),
                    "file": file,
                    "digest": digest_test_set(corpus.sources, corpus.targets),
                    "indices": list(indices),
                }
        return samples

    def compare(
        self, output_state: State, baseline_translations: Translations, translations: Translations
    ) -> tuple[dict[str, Any], list[dict]]:
        """Score the output models against the baseline.

        Args:
            output_state (`State`):
                The run's output models.
            baseline_translations (`Translations`):
                The baseline's translations. A test set without any is compared with a copy of its sources.
            translations (`Translations`):
                The output models' translations.

        Returns:
            `tuple[dict[str, Any], list[dict]]`: The `test` entries of metrics.json by name, and the rows of test.jsonl.
        """
        results: dict[str, Any] = {}
        sentence_rows: list[dict] = []
        test_sets = self.get_sampled_sets()
        if not test_sets:
            return results, sentence_rows
        splits = self._prepared.splits
        direction = self._prepared.direction
        training_sets = [
            corpus for direction_splits in splits.all_directions for corpus in direction_splits.training.values()
        ]
        manifest = output_state.model.read_manifest()
        glossary = load_word_list(manifest, GLOSSARY_FILE, direction)
        diagnostics = Diagnostics(test_sets.values(), [manifest.identifier], training_sets, glossary)
        for name, corpus in test_sets.items():
            baseline = baseline_translations.get(name)
            hypotheses = translations[name]
            results[name] = compare_with_baseline(
                corpus.direction, corpus.sources, corpus.targets, baseline, hypotheses
            )
            results[name]["before"] |= diagnostics.compute_metrics(corpus, baseline or corpus.sources)
            results[name]["after"] |= diagnostics.compute_metrics(corpus, hypotheses)
            model = output_state.get_model(self._get_direction_name(corpus.direction))
            confidences = compute_confidences(model, corpus, hypotheses)
            sentence_rows += create_sentence_rows(name, corpus, baseline, hypotheses, confidences)

        forward_sets = {name: corpus for name, corpus in test_sets.items() if corpus.direction == direction}
        domain_accuracies = compute_domain_accuracies(output_state.model, [*forward_sets.values()])
        for name, metrics in zip(forward_sets, domain_accuracies, strict=True):
            results[name]["after"] |= metrics
        in_domain_corpus = splits.training["train"] or next(iter(splits.monolingual.values()), None)
        if in_domain_corpus and len(forward_sets) > 1:
            for name, is_in_domain in classify_in_domain(forward_sets, in_domain_corpus).items():
                results[name]["in_domain"] = is_in_domain
        return results, sentence_rows
