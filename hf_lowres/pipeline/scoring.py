"""Translating test sets through `Translator`, so that scores reflect the output that users get."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hf_lowres import processes
from hf_lowres.corpus.table import Corpus, find_document_segments
from hf_lowres.decoding.backend_loading import load_backend, load_inference_model, load_inference_spec
from hf_lowres.decoding.config import DecodingConfig
from hf_lowres.decoding.factory import create_decoder
from hf_lowres.decoding.search import Search
from hf_lowres.decoding.strategies.domains import (
    compute_domain_accuracy,
    find_domain_name,
    load_domain_head,
    select_known_domain_sources,
    translate_by_group,
)
from hf_lowres.decoding.strategies.word_lists import preprocess_sources
from hf_lowres.decoding.translator import Translator
from hf_lowres.files import read_json, write_json
from hf_lowres.models.manifest import DOMAIN_HEAD_FILE
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.progress import create_progress_bar, log
from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.languages import Direction
from hf_lowres.text.normalise import has_letters

_MAX_CONFIDENCE_SAMPLES = 200

_Document = tuple[str, ...]


class _DecoderKey(NamedTuple):
    direction: Direction
    domain: str | None
    window: int


class CorpusTranslator:
    """Translates corpora, each in its own direction, with its domain tags and as documents if the model has those.

    A document is translated once, and the latest decoder stays open, so a growing sample costs only its new rows.

    Args:
        model (`ModelDirectory`):
            The model, which is opened on first use.
        title (`str`):
            Title of the progress bar.
        config (`DecodingConfig`, *optional*):
            Decoding options; by default those of `translate`.

    Attributes:
        decoding_seconds (`float`): Time that this process has spent translating, without opening the model.
    """

    def __init__(self, model: ModelDirectory, title: str, config: DecodingConfig | None = None) -> None:
        self.decoding_seconds = 0.0
        self._model = model
        self._title = title
        self._config = config or DecodingConfig()
        self._translators: dict[_DecoderKey, Translator] = {}
        self._translations: dict[_DecoderKey, dict[_Document, list[str]]] = defaultdict(dict)

    def translate_sets(self, sets: Sequence[Corpus]) -> list[list[str]]:
        """Return a translation for each row of each of `sets`."""
        manifest = self._model.read_manifest()
        window = 0
        if any(corpus.has_documents for corpus in sets):
            window = min(model.read_manifest().window for model in (self._model, *self._config.ensemble))
        get_tag = cache(lambda domain: None if self._config.ensemble else find_domain_name(domain, manifest))
        keys: list[_DecoderKey] = []
        documents: list[Any] = []
        for corpus in sets:
            sources, domains = corpus.sources, list(corpus.domains)
            for rows in find_document_segments(corpus.compute_continuation_mask()):
                keys.append(_DecoderKey(corpus.direction, get_tag(domains[rows.start]), window))
                documents.append(tuple(sources[rows.start : rows.stop]))
        hypotheses = chain.from_iterable(translate_by_group(keys, documents, self._translate_group))
        return [list(islice(hypotheses, len(corpus))) for corpus in sets]

    def _translate_group(self, key: _DecoderKey, documents: list[_Document]) -> list[Any]:
        translations = self._translations[key]
        if pending := [document for document in documents if document not in translations]:
            translations.update(
                zip(pending, processes.map_distributed(partial(self._decode, key), pending), strict=True)
            )
        return [translations[document] for document in documents]

    def _decode(self, key: _DecoderKey, documents: Sequence[_Document]) -> list[list[str]]:
        if key not in self._translators:
            # Cleared first, so that two models are never in memory together.
            self._translators.clear()
            decoder = create_decoder(replace(self._config, domain=key.domain), self._model, key.direction)
            self._translators[key] = Translator.from_decoder(decoder, key.window)
        translator = self._translators[key]
        start_time = time.monotonic()
        with create_progress_bar(self._title, sum(map(len, documents)), " lines") as progress:
            hypotheses = translator.translate_documents(documents, progress=progress)
        self.decoding_seconds += time.monotonic() - start_time
        if key.window:
            counts = translator.events["stretches_retried"], translator.events["stretches"]
            log.info("%s: %d of %d document segments were halved.", self._title, *counts)
        return hypotheses


def translate_sets(
    model: ModelDirectory, sets: Sequence[Corpus], title: str, config: DecodingConfig | None = None
) -> list[list[str]]:
    """Translate `sets` with a new `CorpusTranslator` of the other arguments."""
    return CorpusTranslator(model, title, config).translate_sets(sets)


def compute_domain_accuracies(model: ModelDirectory, sets: Sequence[Corpus]) -> list[dict[str, float]]:
    """Return the `domain_accuracy` of the discriminator of `model` on each of `sets`, or `{}` where it is undefined."""
    manifest = model.read_manifest()
    if DOMAIN_HEAD_FILE not in manifest.parts or model.is_converted:
        return [{} for _ in sets]
    head = load_domain_head(manifest)
    load_model = cache(lambda direction: load_inference_model(model.select_direction(direction)))

    def compute_metrics(corpus: Corpus) -> dict[str, float]:
        labeled_sources = select_known_domain_sources(head, corpus.sources, corpus.domains)
        if not labeled_sources:
            return {}
        loaded_model = load_model(corpus.direction)
        tokenizer = TranslationTokenizer(loaded_model.spec, corpus.direction)
        return {"domain_accuracy": compute_domain_accuracy(loaded_model, head, tokenizer, labeled_sources)}

    return list(map(compute_metrics, sets))


def compute_confidences(model: ModelDirectory, corpus: Corpus, hypotheses: Sequence[str]) -> list[float | None]:
    """Return the geometric mean of each hypothesis's token probabilities, or `None` outside a fixed-size sample.

    Args:
        model (`ModelDirectory`):
            The model that generated `hypotheses`. Pivot and phrase-based models have no confidences.
        corpus (`Corpus`):
            The test set.
        hypotheses (`Sequence[str]`):
            A translation of each source in `corpus`.
    """
    confidences: list[float | None] = [None] * len(hypotheses)
    if model.read_manifest().kind or not hypotheses:
        return confidences
    model = model.select_direction(corpus.direction)
    tokenizer = TranslationTokenizer(load_inference_spec(model), corpus.direction)
    sources = corpus.sources
    indices = sample_by_stride(range(len(hypotheses)), _MAX_CONFIDENCE_SAMPLES)
    sampled_sources = preprocess_sources([sources[index] for index in indices], tokenizer)
    sampled_hypotheses = [hypotheses[index] for index in indices]
    search = Search(load_backend(model, "auto", None), tokenizer, beam=1, guards=False)
    log_probabilities = search.compute_log_probabilities(list(zip(sampled_sources, sampled_hypotheses, strict=True)))
    target_ids = tokenizer.encode_targets(sampled_hypotheses)
    for index, log_probability, token_ids in zip(indices, log_probabilities, target_ids, strict=True):
        if math.isfinite(log_probability) and has_letters(sources[index]):
            token_count = len(token_ids) - len(tokenizer.special_ids.forced_ids)
            confidences[index] = round(math.exp(log_probability / token_count), 3)
    return confidences


def load_or_translate(file: Path, translator: CorpusTranslator, sets: Sequence[Corpus]) -> list[list[str]]:
    """Load the translations of `sets` from `file` if it exists. Otherwise run `translator` and write `file`."""
    if processes.on_main(file.exists):
        return read_json(file)
    hypotheses = translator.translate_sets(sets)
    processes.on_main(lambda: write_json(file, hypotheses))
    return hypotheses
