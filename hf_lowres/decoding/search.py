"""The `Decoder` interface, the `Search` that runs a backend, and the `Wrapper` base class of decoding strategies."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from hf_lowres.decoding.backends.base import (
    Backend,
    ContrastConfig,
    GenerationRequest,
    Hypothesis,
    SamplingConfig,
    batch_by_length,
)
from hf_lowres.decoding.candidates import Candidate, combine_candidates, iterate_ranks
from hf_lowres.decoding.checks.degeneration import compute_length_limit, has_repetition
from hf_lowres.decoding.fragments import adapt_fragment
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction
from hf_lowres.text.normalise import has_letters
from hf_lowres.text.resolutions import SENTENCE_BREAK
from hf_lowres.text.sentences import get_sentence_separator, split_in_half

_NO_REPEAT_NGRAM_SIZE = 3
_RETRY_CONTRAST_WEIGHT = 0.5
# A shorter source does not explain why its translation reached the model's limit.
_MIN_HALVED_LENGTH = 32

# Called with the number of sentences that have just been finished.
ProgressCallback = Callable[[int], object]


def ignore_progress(sentence_count: int) -> None:
    """A `ProgressCallback` that does nothing."""


def scale_progress(advance: ProgressCallback, total: int, inner_total: int) -> ProgressCallback:
    """Return a callback that advances `advance` by `total` while it is itself advanced by `inner_total`."""
    if not inner_total:
        advance(total)
        return ignore_progress
    finished_count = 0

    def advance_inner(count: int) -> None:
        nonlocal finished_count
        advance(total * (finished_count + count) // inner_total - total * finished_count // inner_total)
        finished_count += count

    return advance_inner


@dataclass(frozen=True)
class SearchOptions:
    """Options of a single `Decoder.translate` call.

    Attributes:
        n_best: The maximum number of candidates for each sentence.
        ban_repeats: Never generate a trigram twice.
        suppress_unknown: Never generate the unknown token.
        is_fragment: The texts are sentence fragments, so their translations get no added capitalization or period.
        contrast_language: Use language-contrastive decoding against this language, if the decoder supports it.
        domain_tag: A value of the manifest's `domains`, which is prepended to each source.
    """

    n_best: int = 1
    ban_repeats: bool = False
    suppress_unknown: bool = False
    is_fragment: bool = False
    contrast_language: str | None = None
    domain_tag: str | None = None


DEFAULT_OPTIONS = SearchOptions()


class Decoder(Protocol):
    """Translates sentences in one direction. `guards` and `events` are as in `Translator`."""

    @property
    def direction(self) -> Direction: ...

    @property
    def guards(self) -> bool: ...

    @property
    def events(self) -> Counter[str]: ...

    def translate(
        self, sentences: Sequence[str], options: SearchOptions = ..., advance: ProgressCallback = ...
    ) -> list[list[Candidate]]:
        """Return from 1 to `options.n_best` candidates for each sentence, best first."""


@dataclass
class Search:
    """The `Decoder` that runs a backend. It splits overlong input, and flags repetitions and unknown tokens.

    Attributes:
        backend: Generates token ids.
        tokenizer: Encodes the sources, and defines the direction.
        beam: The beam size.
        guards: Leave room for a translation twice as long as its source, and keep unknown tokens as U+FFFD.
        sampling: If set, tokens are sampled instead of searched.
        contrast: If set, decoding is contrastive.
        open_contrast_backend: Returns a backend that supports `SearchOptions.contrast_language`.
        events: Counts of sentences by the repair that they needed; see `Translator.events`.
    """

    backend: Backend
    tokenizer: TranslationTokenizer
    beam: int
    guards: bool
    sampling: SamplingConfig | None = None
    contrast: ContrastConfig | None = None
    open_contrast_backend: Callable[[], Backend] | None = None
    events: Counter[str] = field(default_factory=Counter)

    @property
    def direction(self) -> Direction:
        return self.tokenizer.direction

    def translate(
        self,
        sentences: Sequence[str],
        options: SearchOptions = DEFAULT_OPTIONS,
        advance: ProgressCallback = ignore_progress,
    ) -> list[list[Candidate]]:
        if not sentences:
            return []
        search = self
        if options.domain_tag:
            search = replace(search, tokenizer=self.tokenizer.with_domain_tag(options.domain_tag))
        if options.contrast_language and self.open_contrast_backend:
            contrast = ContrastConfig((options.contrast_language,), _RETRY_CONTRAST_WEIGHT)
            search = replace(search, backend=self.open_contrast_backend(), contrast=contrast)
        return search._translate(sentences, options, advance, may_halve=self.guards)

    def compute_log_probabilities(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Return log P(target | source) for each of `pairs`, or -∞ for a pair that exceeds the model's length limit."""
        tokenizer = self.tokenizer
        sources = tokenizer.encode_sources([source for source, _ in pairs])
        targets = tokenizer.encode_targets([target for _, target in pairs])
        indices = [i for i in range(len(pairs)) if max(len(sources[i]), len(targets[i])) < tokenizer.spec.max_tokens]
        token_scores = self.backend.compute_log_probabilities(
            [sources[i] for i in indices], [targets[i] for i in indices], tokenizer
        )
        log_probabilities = [-math.inf] * len(pairs)
        for index, scores in zip(indices, token_scores, strict=True):
            log_probabilities[index] = sum(scores[len(tokenizer.special_ids.forced_ids) :])
        return log_probabilities

    def _translate(
        self, sentences: Sequence[str], options: SearchOptions, advance: ProgressCallback, may_halve: bool
    ) -> list[list[Candidate]]:
        sources = self.tokenizer.encode_sources(sentences)
        # Half the limit leaves the translation room to be longer than its source.
        max_source_length = self.tokenizer.spec.max_tokens // (2 if self.guards else 1)
        fitting = [i for i, ids in enumerate(sources) if len(ids) <= max_source_length or len(sentences[i]) < 2]
        hypotheses = dict(
            zip(fitting, self._generate_with_retry([sources[i] for i in fitting], options, advance), strict=True)
        )
        results = {i: self._create_candidates(sentences[i], sources[i], hypotheses[i], options) for i in fitting}

        max_target_length = self.tokenizer.spec.max_tokens - len(self.tokenizer.special_ids.forced_ids) - 1
        overlong = [i for i in range(len(sentences)) if i not in hypotheses]
        unfinished = [i for i in fitting if not hypotheses[i][0].finished]
        truncated = [i for i in unfinished if len(hypotheses[i][0].ids) >= max_target_length]
        truncated = [i for i in truncated if may_halve and len(sources[i]) > _MIN_HALVED_LENGTH]
        for indices, may_halve_again in ((overlong, may_halve), (truncated, False)):
            if indices:
                halved = self._translate_halves([sentences[i] for i in indices], options, may_halve_again)
                results.update(zip(indices, halved, strict=True))
        advance(len(overlong))
        return [results[i] for i in range(len(sentences))]

    def _create_candidates(
        self, sentence: str, source: list[int], hypotheses: list[Hypothesis], options: SearchOptions
    ) -> list[Candidate]:
        vocabulary = self.tokenizer.spec.vocabulary
        candidates = []
        decode = vocabulary.decode_with_unknown if self.guards else vocabulary.decode
        for hypothesis, text in zip(hypotheses, decode([hypothesis.ids for hypothesis in hypotheses]), strict=True):
            if self.tokenizer.spec.manifest.window and SENTENCE_BREAK in text and SENTENCE_BREAK not in sentence:
                text = " ".join(text.replace(SENTENCE_BREAK, " ").split())
            if options.is_fragment:
                text = adapt_fragment(sentence, text, vocabulary)
            flags = set()
            if not hypothesis.finished or has_repetition(hypothesis.ids, source):
                flags.add("repetition")
            if vocabulary.unk_id in hypothesis.ids or (vocabulary.unk_id in source and not self.guards):
                flags.add("unknown_character")
            candidates.append(Candidate(text, hypothesis.log_probability, frozenset(flags), hypothesis.finished))
        return candidates

    def _translate_halves(self, sentences: list[str], options: SearchOptions, may_halve: bool) -> list[list[Candidate]]:
        self.events["split"] += len(sentences)
        parts = [[part for part in split_in_half(sentence) if part] for sentence in sentences]
        texts = list(dict.fromkeys(part for pair in parts for part in pair if has_letters(part)))
        part_options = replace(options, is_fragment=self.guards)
        translated = dict(zip(texts, self._translate(texts, part_options, ignore_progress, may_halve), strict=True))
        join = get_sentence_separator(self.direction.tgt).join
        return [
            [
                combine_candidates(join(candidate.text for candidate in ranked), ranked)
                for ranked in iterate_ranks([translated.get(part) or [Candidate(part)] for part in pair])
            ]
            for pair in parts
        ]

    def _generate_with_retry(
        self, sources: list[list[int]], options: SearchOptions, advance: ProgressCallback
    ) -> list[list[Hypothesis]]:
        """Generate with a reduced length limit first, so that a repetition does not run to the model's limit."""
        results = self._generate(sources, options, advance, is_length_limited=self.guards)
        truncated = [
            i for i, (best, *_) in enumerate(results) if not best.finished and not has_repetition(best.ids, sources[i])
        ]
        if self.guards and truncated:
            full_length_results = self._generate(
                [sources[i] for i in truncated], options, ignore_progress, is_length_limited=False
            )
            for index, hypotheses in zip(truncated, full_length_results, strict=True):
                results[index] = hypotheses
        return results

    def _generate(
        self, sources: list[list[int]], options: SearchOptions, advance: ProgressCallback, is_length_limited: bool
    ) -> list[list[Hypothesis]]:
        n_best = 1 if self.sampling else options.n_best
        beam_size = max(self.beam, n_best)
        variant_count = self.contrast.variant_count if self.contrast else 1
        batches = batch_by_length(
            sources, self.backend.batch_tokens // (beam_size * variant_count), self.backend.worker_count
        )
        max_length = self.tokenizer.spec.max_tokens - 1
        requests = [
            GenerationRequest(
                [sources[i] for i in batch],
                beam_size,
                min(max_length, compute_length_limit(len(sources[batch[0]]))) if is_length_limited else max_length,
                _NO_REPEAT_NGRAM_SIZE if options.ban_repeats else 0,
                self.sampling,
                n_best,
                self.contrast,
                options.suppress_unknown,
            )
            for batch in batches
        ]
        results: list[list[Hypothesis]] = [[] for _ in sources]
        for batch, hypotheses in zip(batches, self.backend.generate(requests, self.tokenizer), strict=True):
            for row, index in enumerate(batch):
                results[index] = hypotheses[row * n_best : (row + 1) * n_best]
            advance(len(batch))
        return results


class Wrapper:
    """Base class of decoders that delegate to another one. A subclass implements `Decoder.translate`.

    Args:
        search: The wrapped decoder, which is available as `inner`. Its `events` are added to the wrapper's.
    """

    def __init__(self, search: Decoder) -> None:
        self.inner = search
        self.direction = search.direction
        self.guards = search.guards
        self._events = Counter[str]()

    @property
    def events(self) -> Counter[str]:
        return self.inner.events + self._events


def get_base_search(decoder: Decoder) -> Search:
    """Return the `Search` under any number of wrappers."""
    while isinstance(decoder, Wrapper):
        decoder = decoder.inner
    assert isinstance(decoder, Search)
    return decoder
