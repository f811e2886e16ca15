"""Executing a prepared recipe. A step is skipped if its output file exists, which is how a run resumes."""

import json
from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from hf_lowres import __version__, processes
from hf_lowres.corpus.table import Corpus
from hf_lowres.decoding.backend_loading import load_inference_spec
from hf_lowres.decoding.config import DecodingConfig
from hf_lowres.errors import MachineError, UserError
from hf_lowres.files import delete_directory, read_json, whole, write_json, write_text
from hf_lowres.hub.card import render_model_card
from hf_lowres.metrics.scores import compute_score
from hf_lowres.metrics.verdict import NO_TEST_VERDICT, format_verdict
from hf_lowres.models.manifest import DICTIONARY_FILE, GLOSSARY_FILE, LANGUAGE_MODEL_FILE
from hf_lowres.models.model_directory import MODEL_CARD_FILE, ModelDirectory
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.pipeline.clock import Clock, EvaluationTimeBudget
from hf_lowres.pipeline.data_loading import count_data
from hf_lowres.pipeline.held_out_evaluator import HeldOutEvaluator, Translations
from hf_lowres.pipeline.held_out_samples import sample_pairs
from hf_lowres.pipeline.jsonl_files import DROPPED_FILE, iterate_dropped_rows, write_jsonl
from hf_lowres.pipeline.preparation import PreparedRun
from hf_lowres.pipeline.recipe import Recipe
from hf_lowres.pipeline.result import (
    EXPORT_DIRECTORY,
    METRICS_FILE,
    METRICS_FORMAT,
    REVERSE_MODEL_DIRECTORY,
    SENTENCES_FILE,
    START_WON_NOTE,
    Result,
)
from hf_lowres.pipeline.run_directory import RunDirectory
from hf_lowres.pipeline.scoring import translate_sets
from hf_lowres.pipeline.scoring_budget import SampleLimits, fit_sample_limits
from hf_lowres.pipeline.stage import DirectionName, Outcome, Stage, State, orient_direction
from hf_lowres.pipeline.stage_record import run_or_load_stage
from hf_lowres.pipeline.starting_weights import collect_added_characters, has_start_won, restore_characters
from hf_lowres.pipeline.training_record import parse_training_records
from hf_lowres.text.lines import read_lines

# The decoding time of the Transformers backend relative to CTranslate2.
_TRANSFORMERS_SLOWDOWN = 5
# A sentence that is generated up to the length limit takes about as long as this many others.
_RETRY_COST = 40
# The directory under stages/ for the initial models and their translations. It is not a valid stage name.
_BASELINE_DIRECTORY = "_start"
_SAMPLE_LIMITS_FILE = "samples.json"
_NO_TEST_DATA_NOTE = "No gain is proven: there are no pairs of these two languages to test on. Set `test`."


class RunExecutor:
    """Runs a recipe's stages, selects the output model, evaluates it and writes the results.

    Args:
        prepared (`PreparedRun`):
            The validated recipe with its data and initial models.
        run_directory (`RunDirectory`):
            The output directory, which the caller has locked.
        clock (`Clock`):
            The run's elapsed time.
    """

    def __init__(self, prepared: PreparedRun, run_directory: RunDirectory, clock: Clock) -> None:
        self.prepared = prepared
        self.recipe = prepared.recipe
        self.run_directory = run_directory
        self.clock = clock
        self.is_multilingual = self.recipe.last_stage.capabilities.is_multilingual
        self.evaluator = HeldOutEvaluator(prepared)
        self.evaluator.max_pairs = self.recipe.max_test_pairs
        self.limits = SampleLimits(self.recipe.max_dev_pairs, self.recipe.max_test_pairs)
        self.start_won = False

    def run(self) -> Result:
        """Run or resume the recipe. A finished run is loaded and not modified."""
        if stored_result := processes.on_main(lambda: Result.open(self.run_directory.path)):
            return stored_result
        processes.on_main(self._save_inputs)
        model_directories = [
            initial_model.directory or ModelDirectory(self._get_scratch_model_path(key))
            for key, initial_model in self.prepared.initial_models.items()
        ]
        initial_state = State(*model_directories)  # type: ignore[arg-type]
        for initial_model in self.prepared.initial_models.values():
            initial_model.loaded = None

        final_state, outcomes = self._run_stages(initial_state)
        records = [outcome.record for outcome in outcomes.values()]
        resolved_stages = self._resolve_stages(outcomes)
        is_comparable = not (
            self.recipe.last_stage.capabilities.is_inference_only or _has_language_model(final_state.model)
        )
        self.start_won = is_comparable and (
            has_start_won(records) or self._is_baseline_better(initial_state, final_state, resolved_stages.values())
        )
        output_state = self._save_output_models(initial_state, final_state, records)
        baseline_translations = self._translate_with_baseline(initial_state)
        last_stage_directory = self.run_directory.get_stage_directory(next(reversed(outcomes)))
        translations = self.evaluator.translate(output_state, last_stage_directory, is_baseline=False)
        return processes.on_main(
            lambda: self._write_results(output_state, records, resolved_stages, baseline_translations, translations)
        )

    def _run_stages(self, initial_state: State) -> tuple[State, dict[str, Outcome]]:
        state = initial_state
        outcomes: dict[str, Outcome] = {}
        evaluation_budget = None
        for name, stage in self.recipe.stages.items():
            # A stage that provides training pairs may still add a dev or a test set.
            remaining_stages = [other for key, other in self.recipe.stages.items() if key not in outcomes]
            may_add_splits = any(other.capabilities.provides_training_pairs for other in remaining_stages)
            if evaluation_budget is None and (stage.time_weight or not may_add_splits):
                evaluation_budget = self._estimate_evaluation_budget(initial_state, name)
            outcomes[name] = self._run_stage(name, stage, state, evaluation_budget or EvaluationTimeBudget())
            state = outcomes[name].apply_to(state, name)
            if stage.capabilities.provides_training_pairs and not self.prepared.splits.training["train"]:
                self.prepared.splits = self.prepared.splits.fill_missing_splits(Corpus.load(state.data[name].file))
        return state, outcomes

    def _save_output_models(self, initial_state: State, final_state: State, records: list[dict[str, Any]]) -> State:
        """Write model/, and reverse-model/ if the run trained or evaluates a reverse model."""
        spec = self.prepared.initial_models["model"].tokenization_spec
        directions = self.prepared.directions
        # If the initial model lacks a direction, the last stage's model has the same weights and the missing tags.
        if spec and self.is_multilingual:
            supports_directions = all(map(spec.can_translate, directions))
        else:
            supports_directions = self.evaluator.has_baseline(directions[0])
        added_characters = collect_added_characters(records)
        # A model with adapters is only copied. The last stage's model has the same weights and the added characters.
        uses_initial_model = (
            self.start_won
            and supports_directions
            and not (added_characters and initial_state.model.read_manifest().adapters)
        )
        selected_model = initial_state.model if uses_initial_model else final_state.model
        output_model = ModelDirectory(self.run_directory.path / "model")
        processes.on_main(lambda: self._save_output_model(selected_model, output_model, "forward", added_characters))
        processes.on_main(lambda: self._add_word_lists(output_model, final_state.model))

        reverse_model = final_state.reverse
        if not (reverse_model and (reverse_model != initial_state.reverse or len(directions) > 1)):
            return State(output_model)
        reverse_output = ModelDirectory(self.run_directory.path / REVERSE_MODEL_DIRECTORY)
        reverse_characters = collect_added_characters(records, "reverse")
        processes.on_main(lambda: self._save_output_model(reverse_model, reverse_output, "reverse", reverse_characters))
        return State(output_model, reverse_output)

    def _get_scratch_model_path(self, key: str) -> Path:
        return self.run_directory.get_stage_directory(_BASELINE_DIRECTORY) / key.replace("_", "-")

    def _resolve_stages(self, outcomes: dict[str, Outcome]) -> dict[str, Stage]:
        return {
            resolved_name: resolved_stage
            for name, stage in self.recipe.stages.items()
            for resolved_name, resolved_stage in stage.resolve_stages(name, outcomes[name].resolved_options).items()
        }

    def _is_baseline_better(self, initial_state: State, final_state: State, stages: Collection[Stage]) -> bool:
        """Compare the two models on dev, if checkpoint selection has never compared with the initial model."""
        dev_pairs = sample_pairs(self.prepared.splits.dev, self.limits.max_dev_pairs)
        spec = self.prepared.initial_models["model"].tokenization_spec
        may_be_degraded = any(
            stage.capabilities.may_degrade_model or stage.capabilities.is_multilingual for stage in stages
        )
        needs_comparison = may_be_degraded and not self.is_multilingual
        # Training discards the initial model's language model, so its dev score did not include that.
        needs_comparison |= _has_language_model(initial_state.model)
        if not (needs_comparison and dev_pairs and spec and spec.can_translate(dev_pairs.direction)):
            return False

        def compute_dev_score(model: ModelDirectory) -> float:
            (hypotheses,) = translate_sets(model, [dev_pairs], "Comparing on dev", DecodingConfig(beam=1))
            return compute_score("chrf", hypotheses, dev_pairs.targets, dev_pairs.direction.tgt)

        return compute_dev_score(initial_state.model) >= compute_dev_score(final_state.model)

    def _translate_with_baseline(self, initial_state: State) -> Translations:
        return self.evaluator.translate(
            initial_state, self.run_directory.get_stage_directory(_BASELINE_DIRECTORY), is_baseline=True
        )

    def _set_sample_limits(self, initial_state: State, next_stage: str) -> None:
        """Fit the sample sizes to `minutes`, once: scores on other pairs would not be comparable with stored ones."""
        limits_file = self.run_directory.path / _SAMPLE_LIMITS_FILE

        def has_scores() -> bool:
            baseline_files = self.run_directory.get_stage_directory(_BASELINE_DIRECTORY).glob("test-output-*")
            return self.run_directory.get_stage_directory(next_stage).exists() or any(baseline_files)

        if processes.on_main(limits_file.exists):
            self.limits = SampleLimits.from_dict(read_json(limits_file))
        elif self.recipe.minutes and not processes.on_main(has_scores):
            self.limits = fit_sample_limits(self.prepared, self.evaluator, initial_state, 60 * self.recipe.minutes)
            processes.on_main(lambda: write_json(limits_file, self.limits.to_dict()))
        self.evaluator.max_pairs = self.limits.max_test_pairs

    def _estimate_evaluation_budget(self, initial_state: State, next_stage: str) -> EvaluationTimeBudget:
        """Translate the test sets with the baseline, and derive the output model's evaluation time from that."""
        start_time = self.clock.mark("scoring began")
        self._set_sample_limits(initial_state, next_stage)
        test_sets = self.evaluator.get_sampled_sets().values()
        pair_count = sum(map(len, test_sets))
        translated_count = sum(map(len, self._translate_with_baseline(initial_state).values()))
        decoding_seconds = 0.0
        if translated_count:
            decoding_seconds = (self.clock.mark("scoring ended") - start_time) * pair_count / translated_count
        # The output model also computes confidences, and any sentence may reach the length limit and be retried.
        decoding_seconds *= 1.2 + _RETRY_COST / max(pair_count, _RETRY_COST)
        uses_transformers = any(stage.requires_transformers_backend for stage in self.recipe.stages.values())
        slowdown = _TRANSFORMERS_SLOWDOWN if uses_transformers else 1
        loading_seconds = 4 + sum(file.stat().st_size for file in initial_state.model.list_files()) / 50e6
        loading_seconds *= max(1, len({corpus.direction for corpus in test_sets}))
        return EvaluationTimeBudget(
            measured_seconds=slowdown * decoding_seconds + loading_seconds,
            unmeasured_sentence_count=0 if translated_count else slowdown * pair_count,
            max_estimated_seconds=60 * (self.recipe.minutes or 0) / 3,
        )

    def _save_output_model(
        self, model: ModelDirectory, destination: ModelDirectory, direction_name: DirectionName, characters: str = ""
    ) -> None:
        """Save `model` to `destination`. An initial model receives the added `characters`, but no new subwords."""
        from hf_lowres.models.pretrained_model import LoadedModel

        with whole(destination.path) as temporary_path:
            if model.path.is_relative_to(self.run_directory.path) or model.read_manifest().adapters:
                model.copy_to(temporary_path)
                return
            loaded_model = LoadedModel.load(model)
            directions = self.prepared.directions
            if len(self.prepared.initial_models) > 1 or direction_name == "reverse":
                directions = [orient_direction(self.prepared.direction, direction_name)]
            supported_directions = [directions[0], *filter(loaded_model.spec.can_translate, directions[1:])]
            if characters:
                restore_characters(loaded_model, supported_directions, self.prepared.splits, characters)
            loaded_model.set_default_direction(
                *(TranslationTokenizer(loaded_model.spec, direction) for direction in supported_directions)
            )
            loaded_model.save(temporary_path)

    def _publish_model(self, model: ModelDirectory) -> None:
        output_model = ModelDirectory(self.run_directory.path / "model")
        self._save_output_model(model, output_model, "forward")
        self._add_word_lists(output_model, model)

    def _add_word_lists(self, output_model: ModelDirectory, final_model: ModelDirectory) -> None:
        """Add the glossary and the dictionary, which apply to whichever weights were selected."""
        glossary = self.prepared.glossary
        word_lists = {
            GLOSSARY_FILE: glossary.to_bytes() if glossary else None,
            DICTIONARY_FILE: final_model.read_manifest().parts.get(DICTIONARY_FILE),
        }
        for name in filter(word_lists.get, word_lists):
            output_model.read_manifest().with_component(name, word_lists[name]).write(output_model.path)

    def _save_inputs(self) -> None:
        if not (self.run_directory.path / "recipe.yaml").exists():
            self._write_recipe(self.recipe)
        write_jsonl(self.run_directory.path / DROPPED_FILE, iterate_dropped_rows(self.prepared.splits.dropped))
        for key, initial_model in self.prepared.initial_models.items():
            if (
                initial_model.directory is None
                and initial_model.loaded
                and not self._get_scratch_model_path(key).exists()
            ):
                with whole(self._get_scratch_model_path(key)) as temporary_path:
                    initial_model.loaded.save(temporary_path)

    def _write_recipe(self, recipe: Recipe, comment: str = "") -> None:
        text = yaml.safe_dump(recipe.to_dict(), sort_keys=False, allow_unicode=True)
        write_text(self.run_directory.path / "recipe.yaml", comment + text)

    def _run_stage(self, name: str, stage: Stage, state: State, evaluation_budget: EvaluationTimeBudget) -> Outcome:
        """Run one stage. With `minutes`, the remaining stages divide the remaining time by `time_weight`."""
        context = replace(
            self.prepared.create_context(name, self.run_directory.get_stage_directory(name)),
            clock=self.clock,
            publish_model=lambda model: processes.on_main(lambda: self._publish_model(model)),
            max_dev_pairs=self.limits.max_dev_pairs,
        )
        start_time = self.clock.mark(f"stage {name}")
        if self.recipe.minutes is not None and stage.time_weight:
            remaining_stages = [other for key, other in self.recipe.stages.items() if key not in context.earlier_stages]
            time_fraction = stage.time_weight / sum(other.time_weight for other in remaining_stages)
            available_seconds = 60 * self.recipe.minutes - start_time

            def get_remaining_seconds() -> float:
                return start_time + (available_seconds - evaluation_budget.seconds) * time_fraction - self.clock.seconds

            context = replace(context, get_remaining_seconds=get_remaining_seconds, evaluation_budget=evaluation_budget)
        title = f"Stage {name}" if len(self.recipe.stages) > 1 else None
        return run_or_load_stage(stage, name, state, context, title)

    def _write_dropped_pairs(self) -> None:
        """Merge the pairs that cleaning dropped with those that the stages dropped."""
        stage_files = (
            file
            for name in self.recipe.stages
            for file in sorted(self.run_directory.get_stage_directory(name).rglob(DROPPED_FILE))
        )
        # Every training stage drops the same overlong pairs.
        stage_rows = map(json.loads, dict.fromkeys(line for file in stage_files for line in read_lines(file)))
        cleaning_rows = iterate_dropped_rows(self.prepared.splits.dropped)
        write_jsonl(self.run_directory.path / DROPPED_FILE, chain(cleaning_rows, stage_rows))

    def _write_model_card(self, model: ModelDirectory, tests: dict[str, Any]) -> None:
        """Store the test scores of the model's own directions in its manifest and its model card."""
        spec = load_inference_spec(model)
        directions = spec.get_directions() if self.is_multilingual else spec.get_directions()[:1]
        spec.manifest.scores = [test for test in tests.values() if (test["src"], test["tgt"]) in directions]
        spec.manifest.write(model.path)
        write_text(model.path / MODEL_CARD_FILE, render_model_card(spec, "."))

    def _write_resolved_recipe(self, resolved_stages: dict[str, Stage]) -> None:
        recipe = self.recipe.replace_stages(resolved_stages)
        recipe = recipe.model_copy(update={"minutes": None, **self.limits.to_dict()})
        self.run_directory.add_identity(self.prepared.compute_identity(recipe))
        minutes = self.recipe.minutes
        comment = f"# The step counts below were derived from minutes={minutes:g}.\n" if minutes else ""
        self._write_recipe(recipe, comment)

    def _write_results(
        self,
        output_state: State,
        records: list[dict[str, Any]],
        resolved_stages: dict[str, Stage],
        baseline_translations: Translations,
        translations: Translations,
    ) -> Result:
        tests, sentences = self.evaluator.compare(output_state, baseline_translations, translations)
        write_jsonl(self.run_directory.path / SENTENCES_FILE, sentences)
        self._write_dropped_pairs()
        for model in filter(None, (output_state.model, output_state.reverse)):
            self._write_model_card(model, tests)
        self._write_resolved_recipe(resolved_stages)

        for name, sample in self.evaluator.save_sampled_sets(self.run_directory.path).items():
            tests[name] = tests[name] | {"sample": sample}
        notes = self._describe_samples(tests) + self._collect_notes(records)
        if self.recipe.last_stage.capabilities.exports_model:
            notes += self._export_model(output_state.model)
        metrics = {
            "format": METRICS_FORMAT,
            "version": __version__,
            "model": self.recipe.model,
            **self.prepared.direction._asdict(),
            "directions": [direction._asdict() for direction in self.prepared.directions],
            "seconds": round(self.clock.mark("concluded"), 1),
            "data": count_data(self.prepared.splits),
            "test": [{"name": name, **test, "verdict": format_verdict(test)} for name, test in tests.items()],
            "stages": records,
            "start_won": self.start_won,
            "notes": notes,
        }
        write_json(self.run_directory.path / METRICS_FILE, metrics)
        return Result(self.run_directory.path, metrics, sentences)

    def _export_model(self, model: ModelDirectory) -> list[str]:
        """Export `model` to CTranslate2. A failed verification returns a note, because `model` itself is valid."""
        from hf_lowres.decoding.export import export

        delete_directory(self.run_directory.path / EXPORT_DIRECTORY)
        try:
            export(model.path, self.run_directory.path / EXPORT_DIRECTORY, "ctranslate2")
        except MachineError:
            raise
        except UserError as error:
            return [f"There is no {EXPORT_DIRECTORY}/; use `hf-lowres export` on model/. {error}"]
        return []

    def _describe_samples(self, tests: dict[str, Any]) -> list[str]:
        """Return a note on the dev and test pairs that were not scored, if there are any."""
        counts = []
        dev_sets = [splits.dev for splits in self.prepared.splits.all_directions]
        scored_dev_count = sum(len(sample_pairs(corpus, self.limits.max_dev_pairs)) for corpus in dev_sets)
        if scored_dev_count < (dev_count := sum(map(len, dev_sets))):
            counts.append(f"{scored_dev_count:,} of {dev_count:,} dev pairs")
        sampled = [test for test in tests.values() if "sample" in test]
        if sampled:
            scored_test_count = sum(test["pairs"] for test in tests.values())
            test_count = sum(map(len, self.evaluator.get_full_sets().values()))
            counts.append(f"{scored_test_count:,} of {test_count:,} test pairs")
        if not counts:
            return []
        note = f"To save time, {' and '.join(counts)} were scored: the same pairs for every model, chosen by a hash."
        if sampled:
            note += f" `hf-lowres evaluate` scores a whole test set with --test RUN/{sampled[0]['sample']['file']}."
        return [note]

    def _collect_notes(self, records: list[dict[str, Any]]) -> list[str]:
        splits = self.prepared.splits
        has_test = bool(self.evaluator.get_sampled_sets())
        notes = []
        if not has_test:
            notes.append(NO_TEST_VERDICT if splits.training["train"] else _NO_TEST_DATA_NOTE)
        if has_test and not (self.recipe.train or self.recipe.general or self.recipe.test):
            notes.append("The test pairs were held out of the mined ones, so some may not be translations.")
        notes += filter(None, (record.get("warning") for record in records))
        scores = [record.selected_score for record in parse_training_records(records)]
        if (
            scores
            and scores[-1] is None
            and not any(direction_splits.dev for direction_splits in splits.all_directions)
        ):
            notes.append("There were too few pairs for a dev set, so the model was not compared with the baseline.")
        if self.start_won:
            note = f"{START_WON_NOTE}: training did not improve it, so model/ has its weights."
            if characters := collect_added_characters(records):
                note += f" Its tokenizer keeps the {len(characters):,} added characters, with untrained embeddings."
            notes.append(note)
        minutes = self.recipe.minutes
        if minutes and self.clock.mark("concluded") > 66 * minutes:
            notes.append(
                f"The run took longer than minutes={minutes:g}, which is too short to load, train and evaluate."
            )
        return notes


def _has_language_model(model: ModelDirectory) -> bool:
    return LANGUAGE_MODEL_FILE in model.read_manifest().parts
