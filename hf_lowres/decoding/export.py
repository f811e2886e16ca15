"""Exporting a model for use with plain Transformers or CTranslate2."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hf_lowres.corpus.load import parse_data, read_parallel_or_monolingual
from hf_lowres.decoding.backend_loading import Precision, load_backend, load_inference_spec, validate_precision
from hf_lowres.decoding.backends.base import Backend, GenerationRequest, Hypothesis
from hf_lowres.decoding.backends.transformers_backend import TransformersBackend
from hf_lowres.decoding.translator import Translator
from hf_lowres.errors import UserError
from hf_lowres.files import whole
from hf_lowres.models.conversion import convert_to_ctranslate2
from hf_lowres.models.editing import vocabulary_trimming
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.manifest import remove_language_model
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import (
    DEFAULT_NUM_BEAMS,
    TranslationTokenizer,
    resolve_direction,
)
from hf_lowres.progress import log
from hf_lowres.text.alphabet import sample_by_stride

Format = Literal["transformers", "ctranslate2"]
_PROBE_SENTENCES = ["A woman reads a book in the garden.", "Take 2 tablets with water, twice a day.", "Hello"]
_MAX_TRIM_TRANSLATIONS = 3000
# The allowed mean absolute log-probability error: far above quantization error, far below a faulty conversion's.
_TOLERANCE = {"float32": 0.01, "int8": 0.3}


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: Format = "transformers",
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    precision: Precision | None = None,
    trim: Any = None,
) -> Path:
    """Export a model for one direction. A CTranslate2 export is verified against the original model.

    Args:
        model (`str` or `os.PathLike`):
            A model directory, a run directory or a Hub name.
        output (`str` or `os.PathLike`):
            The output directory, which must be empty or not exist.
        format (`str`, *optional*, defaults to `"transformers"`):
            `"transformers"` or `"ctranslate2"`.
        src_lang (`str`, *optional*):
            The source language. Defaults to the one that the model was trained for.
        tgt_lang (`str`, *optional*):
            The target language. Defaults to the one that the model was trained for.
        precision (`str`, *optional*):
            `"int8"` (CTranslate2 only, and its default) or `"float32"`.
        trim (`str`, `dict` or `list`, *optional*):
            Parallel or monolingual data. The vocabulary is reduced to the tokens of this text and its translation.

    Returns:
        `Path`: The absolute path of `output`.
    """
    output = Path(output).resolve()
    if format not in ("transformers", "ctranslate2"):
        raise UserError(f"`format` must be transformers or ctranslate2, got {format!r}.")
    validate_precision(precision)
    if format == "transformers" and precision == "int8":
        raise UserError("A transformers export is float32. Remove `precision`, or export to ctranslate2.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists and is not empty. Set `output` to a new directory.")
    model_directory = fetch_model(model)
    spec = load_inference_spec(model_directory)
    direction = resolve_direction(spec, src_lang, tgt_lang, str(model_directory))
    spec.require_direction(direction, str(model_directory))
    model_directory = model_directory.select_direction(direction)
    loaded_model = LoadedModel.load(model_directory)
    loaded_model.require_single_encoder("An export")
    tokenizer = TranslationTokenizer(loaded_model.spec, direction)
    direction_scores = [test for test in spec.manifest.scores if (test["src"], test["tgt"]) == direction]
    loaded_model.spec.manifest = replace(loaded_model.spec.manifest, scores=direction_scores)
    loaded_model.spec.manifest = remove_language_model(loaded_model.spec.manifest, "an export")
    if trim:
        _trim_to_data(loaded_model, model_directory, tokenizer, trim)
        tokenizer = TranslationTokenizer(loaded_model.spec, tokenizer.direction)
    loaded_model.set_default_direction(tokenizer)
    with whole(output) as temporary_path:
        if format == "transformers":
            loaded_model.save(temporary_path)
        else:
            convert_to_ctranslate2(loaded_model, temporary_path, precision or "int8")
            check_conversion(loaded_model, temporary_path, tokenizer, precision or "int8")
    return output


def _trim_to_data(
    model: LoadedModel, model_directory: ModelDirectory, tokenizer: TranslationTokenizer, data: Any
) -> None:
    sources, targets = read_parallel_or_monolingual(parse_data(data), tokenizer.direction)
    backend = _RecordingBackend(load_backend(model_directory, "auto", None))
    for beam in (1, DEFAULT_NUM_BEAMS):
        Translator.from_backend(backend, tokenizer, beam).translate(sample_by_stride(sources, _MAX_TRIM_TRANSLATIONS))
    original_size = len(model.spec.vocabulary.ids)
    vocabulary_trimming.trim_vocabulary(model, tokenizer, sources, targets, backend.generated_ids)
    log.info("Kept %s of %s vocabulary tokens.", f"{len(model.spec.vocabulary.ids):,}", f"{original_size:,}")


class _RecordingBackend:
    """Records the ids that another backend generates, which can differ from the tokenization of the same text."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.batch_tokens = backend.batch_tokens
        self.worker_count = backend.worker_count
        self.can_contrast = backend.can_contrast
        self.compute_log_probabilities = backend.compute_log_probabilities
        self.generated_ids: set[int] = set()

    def generate(
        self, requests: Sequence[GenerationRequest], tokenizer: TranslationTokenizer
    ) -> Iterator[list[Hypothesis]]:
        for hypotheses in self._backend.generate(requests, tokenizer):
            self.generated_ids.update(*(hypothesis.ids for hypothesis in hypotheses))
            yield hypotheses


def check_conversion(
    model: LoadedModel, conversion_path: Path, tokenizer: TranslationTokenizer, precision: str
) -> None:
    """Raise `UserError` unless a model and its conversion assign the same probabilities to a few translations.

    Args:
        model (`LoadedModel`):
            The original model, which generates the translations.
        conversion_path (`Path`):
            The CTranslate2 model.
        tokenizer (`TranslationTokenizer`):
            The tokenizer, which defines the direction.
        precision (`str`):
            The conversion's precision, which selects the tolerance.
    """
    from hf_lowres.decoding.backends.ctranslate2_backend import CTranslate2Backend

    sources = tokenizer.encode_sources(_PROBE_SENTENCES)
    (hypotheses,) = TransformersBackend(model).generate([GenerationRequest(sources, 1, 24, 0)], tokenizer)
    special_ids = tokenizer.special_ids
    targets = [[*special_ids.forced_ids, *hypothesis.ids, special_ids.eos_id] for hypothesis in hypotheses]
    expected, actual = (
        np.concatenate(backend.compute_log_probabilities(sources, targets, tokenizer))
        for backend in (TransformersBackend(model), CTranslate2Backend(conversion_path))
    )
    error = np.abs(expected - actual).mean()
    # Negated, so that NaN fails too.
    if not error <= _TOLERANCE[precision]:
        advice = "--precision float32" if precision == "int8" else "--format transformers"
        raise UserError(f"The CTranslate2 model differs from its source by {error:.2f} nats per token. Try {advice}.")
