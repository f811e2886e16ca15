"""Evaluating models and files of translations on the same test data."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_lowres.corpus.load import find_complete_pairs, parse_data, read_item, resolve_data_direction
from hf_lowres.corpus.spec import DataItem, create_unique_names
from hf_lowres.corpus.table import find_document_segments
from hf_lowres.decoding.backend_loading import BackendName, load_inference_spec
from hf_lowres.decoding.config import DecodingConfig
from hf_lowres.decoding.strategies.word_lists import load_word_list
from hf_lowres.errors import UserError
from hf_lowres.lexicon.terminology.glossary import Glossary
from hf_lowres.metrics.annotations import Annotations
from hf_lowres.metrics.diagnostics import Diagnostics
from hf_lowres.metrics.documents import join_documents
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.manifest import GLOSSARY_FILE
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.tokenization.translation_tokenizer import DEFAULT_NUM_BEAMS, resolve_direction
from hf_lowres.pipeline.context_evaluation import (
    ContrastiveExample,
    compute_contrastive_accuracy,
    read_contrastive_examples,
    translate_with_shuffled_context,
)
from hf_lowres.pipeline.result import Result
from hf_lowres.pipeline.run_comparison import compare_runs
from hf_lowres.pipeline.scoring import compute_confidences, compute_domain_accuracies, translate_sets
from hf_lowres.pipeline.system_comparison import tabulate_systems
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction
from hf_lowres.text.lines import read_lines

PathLike = str | os.PathLike[str]


def _wrap_in_list(paths: PathLike | Sequence[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def compare(
    models: PathLike | Sequence[PathLike],
    test: Any = (),
    *,
    hypotheses: PathLike | Sequence[PathLike] = (),
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    beam: int = DEFAULT_NUM_BEAMS,
    backend: BackendName = "auto",
    encoding: str | None = None,
    language_contrast: float = 0.0,
    source_contrast: float = 0.0,
    glossary: Any = None,
    word_lists: bool = True,
    ensemble: bool = False,
    weights: Sequence[Any] = (),
    wrong_context: bool = False,
    contrastive: Sequence[PathLike] = (),
    annotations: PathLike | None = None,
    annotated: Sequence[int] = (),
    sentences: bool = False,
) -> dict[str, Any]:
    """Evaluate models and files of translations on test sets. The first system is the baseline for p-values.

    Args:
        models (`str`, `os.PathLike` or a sequence of them):
            Model directories, run directories or Hub names.
        test (`str`, `dict` or `list`, *optional*):
            Parallel data, specified as in a recipe; each item is a separate test set. Without it, finished runs are
            compared on their stored translations.
        hypotheses (`str`, `os.PathLike` or a sequence of them, *optional*):
            Files with one translation per line of the test set, each evaluated as another system.
        src_lang (`str`, *optional*):
            The source language. Defaults to that of the data item, or else of the model.
        tgt_lang (`str`, *optional*):
            The target language, with the same default.
        beam (`int`, *optional*, defaults to 4):
            The beam size.
        backend (`str`, *optional*, defaults to `"auto"`):
            `"ctranslate2"`, `"transformers"` or `"auto"`.
        encoding (`str`, *optional*):
            The text encoding of the files, if not UTF-8.
        language_contrast (`float`, *optional*, defaults to 0.0):
            The weight of language-contrastive decoding.
        source_contrast (`float`, *optional*, defaults to 0.0):
            The weight of source-contrastive decoding.
        glossary (`str`, `dict` or `list`, *optional*):
            Terms to enforce and to score, which replace the models' own glossaries.
        word_lists (`bool`, *optional*, defaults to `True`):
            Whether to apply the glossary and the other word lists that are saved with a model.
        ensemble (`bool`, *optional*, defaults to `False`):
            Whether to also evaluate the ensemble of all `models`.
        weights (`Sequence`, *optional*):
            For each ensemble member, a number or source-language data of its domain.
        wrong_context (`bool`, *optional*, defaults to `False`):
            Whether to also evaluate each document-level model with sentences shuffled across documents.
        contrastive (`Sequence[str | os.PathLike]`, *optional*):
            Contrastive test sets, as JSON files.
        annotations (`str` or `os.PathLike`, *optional*):
            Annotations of the test documents for tense consistency (TC), conjunction presence (CP) and pronoun
            translation (PT).
        annotated (`Sequence[int]`, *optional*):
            The number of consecutive documents that are annotated for TC, CP and PT.
        sentences (`bool`, *optional*, defaults to `False`):
            Whether the result includes every pair, with the first system's translation as `before` and the best
            other system's as `after`.

    Returns:
        `dict[str, Any]`: The scores that `hf-lowres evaluate --json` prints.
    """
    models = _wrap_in_list(models)
    hypothesis_files = _wrap_in_list(hypotheses)
    contrastive_sets = {os.fspath(file): read_contrastive_examples(Path(file)) for file in contrastive}
    runs = [Result.open(Path(model).expanduser()) for model in models]
    if not (test or (models and (contrastive_sets or all(runs)))) or (contrastive_sets and not models):
        raise UserError("Pass parallel data as --test, finished run directories, or a model and --contrastive.")
    if not test and (wrong_context or annotations or annotated or hypothesis_files or ensemble or glossary):
        raise UserError(
            "--wrong-context, --annotations, --annotated, --hypotheses, --ensemble and --glossary require --test."
        )
    if not (test or contrastive_sets):
        changes_decoding = beam != DEFAULT_NUM_BEAMS or backend != "auto" or language_contrast or source_contrast
        if changes_decoding or src_lang or tgt_lang or weights or encoding or not word_lists:
            raise UserError("Without --test, the runs' stored translations are compared. Remove the other options.")
        return compare_runs([os.fspath(model) for model in models], [*filter(None, runs)], sentences)
    contrastive_results = {}
    if contrastive_sets:
        fetched_models = [fetch_model(model) for model in models]
        contrastive_results = _evaluate_contrastive_sets(fetched_models, contrastive_sets, src_lang, tgt_lang, backend)
    if not test:
        return {"format": 1, "test": []} | contrastive_results

    items = parse_data(test)
    config = DecodingConfig(beam, backend, language_contrast=language_contrast, source_contrast=source_contrast)
    if not models and not hypothesis_files:
        raise UserError("There is nothing to score. Pass a model, or a file of translations with --hypotheses.")
    if hypothesis_files and len(items) > 1:
        raise UserError(f"--hypotheses requires exactly one --test, got {len(items)}.")
    directories = [fetch_model(model) for model in models]
    directions = _resolve_test_directions(items, src_lang, tgt_lang, directories)
    if glossary is not None and len(set(directions)) > 1:
        raise UserError(f"--glossary requires test sets of one direction, got {len(set(directions))} directions.")
    terms = None if glossary is None else Glossary.read(glossary, directions[0], encoding)
    config = replace(config, glossary=terms, word_lists=word_lists)
    if (ensemble or weights) and not (ensemble and len(directories) > 1):
        raise UserError(f"An ensemble requires --ensemble and two or more models, got {len(directories)}.")
    ensemble_config = replace(config, ensemble=directories[1:], weights=weights) if ensemble else None

    corpora = [read_item(item, direction, "test", encoding) for item, direction in zip(items, directions, strict=True)]
    complete_indices = [find_complete_pairs(corpus).tolist() for corpus in corpora]
    test_sets = [corpus.take(indices) for corpus, indices in zip(corpora, complete_indices, strict=True)]
    file_outputs = [
        [_read_hypotheses(Path(file), len(corpora[0]), complete_indices[0], encoding)] for file in hypothesis_files
    ]
    document_models = [model for model in directories if wrong_context and model.read_manifest().window]
    if wrong_context and not (document_models and all(corpus.has_documents for corpus in test_sets)):
        raise UserError("--wrong-context requires a model that was trained on documents, and test data with documents.")
    if (annotations or annotated) and not (annotations and len(test_sets) == 1):
        raise UserError("--annotations and --annotated must be passed together, with exactly one --test.")
    document_annotations = None
    if annotations:
        document_count = len(find_document_segments(test_sets[0].compute_continuation_mask()))
        document_annotations = Annotations(Path(annotations), annotated, document_count, encoding)
    _validate_model_directions(directories, directions)

    ensemble_outputs = []
    if ensemble_config:
        # The ensemble runs first, because incompatible members are detected only when it is loaded.
        ensemble_outputs.append(translate_sets(directories[0], test_sets, "Scoring the ensemble", ensemble_config))
    outputs = [translate_sets(model, test_sets, f"Scoring {model}", config) for model in directories]
    outputs += ensemble_outputs + file_outputs
    for model in document_models:
        outputs.append([translate_with_shuffled_context(model, corpus, config) for corpus in test_sets])
    names = [os.fspath(model) for model in models]
    if ensemble:
        names.append("ensemble")
    names += [os.fspath(file) for file in hypothesis_files]
    names += [f"{model}, wrong context" for model in document_models]

    domain_accuracies = [compute_domain_accuracies(model, test_sets) for model in directories]
    saved_glossaries = (load_word_list(model.read_manifest(), GLOSSARY_FILE, directions[0]) for model in directories)
    terms = terms or next(filter(None, saved_glossaries), None)
    diagnostics = Diagnostics(test_sets, [model.read_manifest().identifier for model in directories], glossary=terms)

    def compute_extra_metrics(system_index: int, test_index: int) -> dict[str, Any]:
        corpus = test_sets[test_index]
        translations = outputs[system_index][test_index]
        metrics = dict(diagnostics.compute_metrics(corpus, translations))
        if system_index < len(directories):
            metrics |= domain_accuracies[system_index][test_index]
        if document_annotations:
            documents = join_documents(corpus, translations)
            metrics |= document_annotations.compute_scores(documents, join_documents(corpus, corpus.targets))
        return metrics

    def get_confidences(system_index: int, test_index: int) -> list[float | None]:
        if system_index >= len(directories):
            return []
        return compute_confidences(directories[system_index], test_sets[test_index], outputs[system_index][test_index])

    named_sets = dict(zip(create_unique_names(items, directions), test_sets, strict=True))
    results = tabulate_systems(
        names, named_sets, outputs, runs, compute_extra_metrics, get_confidences if sentences else None
    )
    return results | contrastive_results


def _validate_model_directions(models: list[ModelDirectory], directions: list[Direction]) -> None:
    for model in models:
        spec = load_inference_spec(model)
        for direction in dict.fromkeys(directions):
            spec.require_selectable_direction(direction, str(model))
            if not spec.may_support_direction(direction):
                log.warning("%s was not trained for %s.", model, direction)


def _evaluate_contrastive_sets(
    models: list[ModelDirectory],
    contrastive_sets: dict[str, list[ContrastiveExample]],
    src: str | None,
    tgt: str | None,
    backend: BackendName,
) -> dict[str, Any]:
    (direction,) = _resolve_test_directions(parse_data("contrastive"), src, tgt, models)
    results = []
    for name, examples in contrastive_sets.items():
        systems = [
            {"name": str(model), "accuracy": compute_contrastive_accuracy(model, direction, examples, backend)}
            for model in models
        ]
        results.append({"name": name, "pairs": len(examples), "systems": systems})
    return {"contrastive": results}


def _resolve_test_directions(
    items: list[DataItem], src: str | None, tgt: str | None, models: list[ModelDirectory]
) -> list[Direction]:
    """Return each item's direction: its own, else `src` and `tgt`, else the first item's, else a model's."""
    directions: list[Direction] = []
    for item in items:
        languages = item.src or src or items[0].src, item.tgt or tgt or items[0].tgt
        if not all(languages):
            if not models:
                raise UserError("The languages of the test data are unknown. Pass --src-lang and --tgt-lang.")
            # A fine-tuned model stores its direction; the pretrained baseline may not.
            reference_model = next((model for model in models if model.read_manifest().directions), models[0])
            languages = resolve_direction(load_inference_spec(reference_model), *languages, str(reference_model))
        if item.reverse is not None:
            raise UserError("`reverse` is for multilingual recipes. Pass each direction as a separate --test.")
        directions.append(resolve_data_direction([item], *languages))
    return directions


def _read_hypotheses(file: Path, row_count: int, complete_indices: list[int], encoding: str | None) -> list[str]:
    """Read one line for each row of the test data, or for each row that has both a source and a reference."""
    lines = list(read_lines(file, encoding))
    while len(lines) > row_count and not lines[-1].strip():
        lines.pop()
    if len(lines) not in (row_count, len(complete_indices)):
        raise UserError(f"{file} has {len(lines)} lines but the test data has {row_count}. The counts must match.")
    return [lines[index] for index in complete_indices] if len(lines) == row_count else lines
