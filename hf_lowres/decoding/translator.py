"""`Translator`, the public interface for translating text."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from typing import Any, overload

from hf_lowres.decoding.backend_loading import BackendName, Precision, load_inference_spec
from hf_lowres.decoding.backends.base import Backend, SamplingConfig
from hf_lowres.decoding.candidates import Candidate, combine_candidates, iterate_ranks
from hf_lowres.decoding.checks.factory import add_checks
from hf_lowres.decoding.config import MAX_BEAM, DecodingConfig
from hf_lowres.decoding.factory import create_decoder
from hf_lowres.decoding.results import FLAG_DESCRIPTIONS, FlagSummary, TranslationResult
from hf_lowres.decoding.search import Decoder, Search, SearchOptions, ignore_progress, scale_progress
from hf_lowres.decoding.strategies.documents import translate_in_context
from hf_lowres.errors import UserError
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.tokenization.translation_tokenizer import (
    DEFAULT_NUM_BEAMS,
    TranslationTokenizer,
    resolve_direction,
)
from hf_lowres.progress import create_progress_bar, log
from hf_lowres.text.languages import get_english_name
from hf_lowres.text.layout import Layout, create_layout
from hf_lowres.text.normalise import has_letters

# The number of lines that are held in memory and batched together.
_BLOCK_SIZE = 4000


class Translator:
    """Translates lines of text with a local or Hub model.

    Lines without letters are returned unchanged. Input that exceeds the model's length limit is split, not truncated.

    Args:
        model (`str` or `os.PathLike`):
            A model directory, a run directory or a Hub name.
        src_lang (`str`, *optional*):
            The source language. Defaults to the one that the model was trained for.
        tgt_lang (`str`, *optional*):
            The target language. Defaults to the one that the model was trained for.
        beam (`int`, *optional*, defaults to 4):
            The beam size; 1 is greedy search.
        backend (`str`, *optional*, defaults to `"auto"`):
            `"ctranslate2"`, `"transformers"`, or `"auto"` for the former on a CPU and the latter on a GPU.
        precision (`str`, *optional*):
            `"int8"` (CTranslate2 only, and its default) or `"float32"`.
        guards (`bool`, *optional*, defaults to `True`):
            Whether to split lines into sentences and run the output checks, which repair errors or flag them. If
            `False`, each line is passed to the model as `generate()` would receive it.
        language_contrast (`float`, *optional*, defaults to 0.0):
            The weight λ of contrastive decoding against English and the source language.
        source_contrast (`float`, *optional*, defaults to 0.0):
            The weight λ of contrastive decoding against another source sentence.
        glossary (`str`, `dict` or `list`, *optional*):
            Required term translations, as data or as a mapping. It replaces the model's own glossary.
        word_lists (`bool`, *optional*, defaults to `True`):
            Whether to apply the glossary and the other word lists that are saved with the model.
        domain (`str`, *optional*):
            One of the model's domain tags. By default the model's discriminator predicts it, if there is one.
        ensemble (`str`, `os.PathLike` or a sequence of them, *optional*):
            Further models, whose probabilities are averaged with those of `model`.
        weights (`Sequence`, *optional*):
            For `model` and each model of `ensemble`, a number or source-language data of that model's domain.
        documents (`bool`, *optional*, defaults to `False`):
            Whether to translate consecutive lines in context. A blank line ends a document.
        lm_weight (`float`, *optional*):
            Overrides the fusion weight β of a model that has a language model; 0 disables fusion.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        src_lang: str | None = None,
        tgt_lang: str | None = None,
        *,
        beam: int = DEFAULT_NUM_BEAMS,
        backend: BackendName = "auto",
        precision: Precision | None = None,
        guards: bool = True,
        language_contrast: float = 0.0,
        source_contrast: float = 0.0,
        glossary: Any = None,
        word_lists: bool = True,
        domain: str | None = None,
        ensemble: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
        weights: Sequence[Any] = (),
        documents: bool = False,
        lm_weight: float | None = None,
    ) -> None:
        member_names = [ensemble] if isinstance(ensemble, str | os.PathLike) else ensemble
        config = DecodingConfig(
            beam=beam,
            backend=backend,
            precision=precision,
            guards=guards,
            language_contrast=language_contrast,
            source_contrast=source_contrast,
            word_lists=word_lists,
            domain=domain,
            ensemble=[fetch_model(name) for name in member_names],
            weights=list(weights),
            lm_weight=lm_weight,
        )
        model_directory = fetch_model(model)
        spec = load_inference_spec(model_directory)
        direction = resolve_direction(spec, src_lang, tgt_lang, str(model_directory))
        spec.require_direction(direction, str(model_directory))
        window = 0
        if documents:
            window = min(member.read_manifest().window for member in (model_directory, *config.ensemble))
        if documents and not window:
            raise UserError(
                f"{model_directory} was not trained on documents. Remove --documents, or run `doc2doc`. "
                "If this is the output of `doc2doc`, the run kept its initial model, which was better on dev."
            )
        if glossary is not None:
            # Imported lazily: the corpus readers take longer to import than a sentence takes to translate.
            from hf_lowres.lexicon.terminology.glossary import Glossary

            config = replace(config, glossary=Glossary.read(glossary, direction))
        self._set_decoder(create_decoder(config, model_directory, direction), window, logs_warnings=True)

    def _set_decoder(self, decoder: Decoder, window: int, logs_warnings: bool) -> None:
        self._search = decoder
        self.window = window
        self._logs_warnings = logs_warnings
        self._events = Counter[str]()

    @classmethod
    def from_decoder(cls, decoder: Decoder, window: int = 0) -> "Translator":
        """Return a translator for evaluation, which logs no warnings and does not validate the model's direction.

        Args:
            decoder (`Decoder`):
                The result of `create_decoder`.
            window (`int`, *optional*, defaults to 0):
                The maximum length of a document segment in characters; 0 translates without context.
        """
        translator = cls.__new__(cls)
        translator._set_decoder(decoder, window, logs_warnings=False)
        return translator

    @classmethod
    def from_backend(
        cls,
        backend: Backend,
        tokenizer: TranslationTokenizer,
        beam: int = DEFAULT_NUM_BEAMS,
        sampling: SamplingConfig | None = None,
        window: int = 0,
    ) -> "Translator":
        """Return a translator for use during training, which does not repair omissions, numbers or off-target output.

        Args:
            backend (`Backend`):
                A loaded backend.
            tokenizer (`TranslationTokenizer`):
                The tokenizer, which defines the direction.
            beam (`int`, *optional*, defaults to 4):
                The beam size.
            sampling (`SamplingConfig`, *optional*):
                If set, tokens are sampled instead of searched.
            window (`int`, *optional*, defaults to 0):
                As in `from_decoder`.
        """
        search = Search(backend, tokenizer, beam, guards=True, sampling=sampling)
        return cls.from_decoder(add_checks(search, is_training=True), window)

    @property
    def src_lang(self) -> str:
        return self._search.direction.src

    @property
    def tgt_lang(self) -> str:
        return self._search.direction.tgt

    @property
    def events(self) -> Counter[str]:
        """Cumulative counts of decoding events, by name.

        - `split`: texts that were split for their length.
        - `looped`, `unfinished`: outputs that were retried for a repetition, and those without an end token.
        - `masked`, `pieced`: texts that lost a placeholder and were retried with masks, or then fragment by fragment.
        - `retried`, `off_target`: outputs that were retried for their language, and those that remained off-target.
        - `terms_*`, `rare_words`, `dictionary`: uses of the glossary and of the model's other word lists.
        - `numbers_*`, `omissions_*`, `unknown_*`, `tags_*`: repairs by those output checks.
        - `domain NAME`: sentences that the discriminator assigned to that domain.
        - `stretches`, `stretches_retried`: multi-sentence document segments, and those that had to be halved.
        """
        return self._search.events + self._events

    @overload
    def translate(self, lines: str, *, progress: Any = None) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def translate(self, lines: Iterable[str], *, progress: Any = None) -> list[str]: ...

    def translate(self, lines: str | Iterable[str], *, progress: Any = None) -> str | list[str]:
        """Translate a string, or each of several.

        Args:
            lines (`str` or `Iterable[str]`):
                The text to translate.
            progress (`tqdm`, *optional*):
                A progress bar to advance by one per line, in place of the default one.

        Returns:
            `str` or `list[str]`: A string for a string, else one translation per line.
        """
        if isinstance(lines, str):
            return self.translate([lines], progress=progress)[0]
        lines = list(lines)
        with create_progress_bar("Translating", len(lines), " lines", show=progress is None) as default_bar:
            return list(self.stream(lines, progress=default_bar if progress is None else progress))

    __call__ = translate

    def stream(self, lines: Iterable[str], *, progress: Any = None) -> Iterator[str]:
        """Translate any number of lines in order, holding a few thousand at a time. Flagged lines are logged."""
        summary = FlagSummary()
        for line_number, result in enumerate(self.stream_segments(lines, progress=progress), 1):
            summary.add(line_number, result.flags)
            yield result.text
        if self._logs_warnings:
            summary.log()

    def translate_segments(
        self, lines: Iterable[str], n_best: int = 1, *, progress: Any = None
    ) -> list[TranslationResult]:
        """Translate `lines`, and return each one's translation with its confidence, flags and alternatives.

        Args:
            lines: The segments, which may have several sentences, placeholders and inline tags.
            n_best: The maximum number of translations of each, the best included. A value above `beam`
                increases the beam size.
            progress: A tqdm bar to advance, in lines.
        """
        return list(self.stream_segments([lines] if isinstance(lines, str) else lines, n_best, progress=progress))

    def stream_segments(
        self, lines: Iterable[str], n_best: int = 1, *, progress: Any = None
    ) -> Iterator[TranslationResult]:
        """Yield the results of `translate_segments` for any number of lines, holding a few thousand at a time."""
        if not 1 <= n_best <= MAX_BEAM:
            raise UserError(f"`n_best` must be from 1 to {MAX_BEAM}, got {n_best}.")
        remaining = iter(lines)
        while block := list(islice(remaining, _BLOCK_SIZE)):
            # Extend the block to the end of its last document, up to twice the block size.
            while self.window and block[-1].strip() and len(block) < 2 * _BLOCK_SIZE:
                next_line = next(remaining, None)
                if next_line is None:
                    break
                block.append(next_line)
            yield from self._translate_block(block, SearchOptions(n_best), progress)

    def translate_documents(self, documents: Sequence[Sequence[str]], *, progress: Any = None) -> list[list[str]]:
        """Translate `documents`, each a sequence of lines, and advance the bar `progress` by one per line."""
        separator = [""] if self.window else []
        all_lines = (line for lines in documents for line in (*lines, *separator))
        translations = iter(list(self.stream(all_lines, progress=progress)))
        return [list(islice(translations, len(lines) + len(separator)))[: len(lines)] for lines in documents]

    def _translate_block(self, lines: Sequence[str], options: SearchOptions, progress: Any) -> list[TranslationResult]:
        layouts = [self._create_layout(line) for line in lines]
        sentences = [sentence for layout in layouts for sentence in layout.sentences]
        decoder_inputs = sentences if self.window else list(dict.fromkeys(sentences))
        advance = scale_progress(
            ignore_progress if progress is None else progress.update, len(lines), len(decoder_inputs)
        )

        earlier_events = self.events
        if self.window:
            ends = list(accumulate(len(layout.sentences) for layout in layouts))
            document_ends = (end for end, line in zip(ends, lines, strict=True) if not line.strip())
            documents = [range(*bounds) for bounds in pairwise(sorted({0, len(sentences), *document_ends}))]
            n_best_lists = translate_in_context(
                self._search, sentences, documents, self.window, self._events, advance, options
            )
        else:
            translated = dict(
                zip(decoder_inputs, self._search.translate(decoder_inputs, options, advance), strict=True)
            )
            n_best_lists = [translated[sentence] for sentence in sentences]
        for best, *_ in n_best_lists:
            self._events.update(unfinished=int(not best.is_finished), off_target=int("wrong_language" in best.flags))
        if self._logs_warnings:
            self._log_events(self.events - earlier_events, len(sentences))
        remaining = iter(n_best_lists)
        return [
            _create_result(line, layout, list(islice(remaining, len(layout.sentences))))
            for line, layout in zip(lines, layouts, strict=True)
        ]

    def _log_events(self, events: Counter[str], sentence_count: int) -> None:
        if segment_count := events["stretches"]:
            percentage = 100 * events["stretches_retried"] / segment_count
            log.info("%.1f%% of %d document segments failed validation and were halved.", percentage, segment_count)
        if unfinished_count := events["unfinished"]:
            log.warning(
                "The model did not finish %d of %d sentences; their translations are truncated.",
                unfinished_count,
                sentence_count,
            )
        if 5 * events["off_target"] > sentence_count:
            log.warning(
                "%d of %d sentences do not seem to be in %s, even on a retry. The recipes `pivot` and "
                "`language-adapters` add a direction that a model has not learned.",
                events["off_target"],
                sentence_count,
                get_english_name(self.tgt_lang),
            )

    def _create_layout(self, line: str) -> Layout:
        if self._search.guards:
            return create_layout(line, self._search.direction)
        return Layout([line], ["", ""]) if has_letters(line) else Layout([], [line])


def _create_result(line: str, layout: Layout, n_best_lists: list[list[Candidate]]) -> TranslationResult:
    """Join the candidates of a line's sentences."""
    if not n_best_lists:
        return TranslationResult(line, line, 1.0, origin="source")
    best, *alternatives = (
        combine_candidates(layout.join([part.text for part in parts]), parts) for parts in iterate_ranks(n_best_lists)
    )
    flags = tuple(flag for flag in FLAG_DESCRIPTIONS if flag in best.flags)
    if all(candidates[0].log_probability == -math.inf and candidates[0].flags for candidates in n_best_lists):
        return TranslationResult(line, line, 0.0, flags, "source")
    confidence = round(math.exp(min(0.0, best.log_probability)), 4)
    texts = dict.fromkeys(candidate.text for candidate in alternatives if candidate.text != best.text)
    return TranslationResult(line, best.text, confidence, flags, "model", tuple(texts))
