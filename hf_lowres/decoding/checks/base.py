"""The interface of an output check, and the retry mechanism that all checks share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from hf_lowres.decoding.candidates import Candidate, combine_candidates, iterate_ranks
from hf_lowres.decoding.search import (
    DEFAULT_OPTIONS,
    Decoder,
    ProgressCallback,
    SearchOptions,
    Wrapper,
    ignore_progress,
    scale_progress,
)

# The number of candidates among which a repair looks for a correct one.
RETRY_N_BEST = 8


class Attempt(NamedTuple):
    """One way of translating a sentence.

    Attributes:
        texts: What is translated.
        assemble: Builds the sentence's translation from those of `texts`, or returns `None` to reject them.
            Without it, there is one text, whose translation is the result.
        options: Fields of `SearchOptions` to override.
        event: Counted in `Translator.events` if the result is accepted.
        flag: Added to the result, which is doubtful even if it passes the check.
        hint_count: The last so many `texts` only guide `assemble`; their flags and probabilities do not count.
        is_recursive: Apply this same check to each of `texts`, which must be shorter than the sentence.
        result: A finished translation, for a repair that needs no search and has no `texts`.
    """

    texts: Sequence[str]
    assemble: Callable[[list[str]], str | None] | None = None
    options: Mapping[str, Any] = {}
    event: str | None = None
    flag: str | None = None
    hint_count: int = 0
    is_recursive: bool = False
    result: Candidate | None = None


class Check:
    """Detects one kind of error. A subclass implements `count_errors` and `generate_repairs`."""

    # Added to a translation that still has errors after every repair.
    flag: ClassVar[str]
    # How many failed sentences are repaired at a time. `record_repair` hears of each batch before the next begins.
    repair_batch_size: ClassVar[int] = 4096

    def __init__(self) -> None:
        self.events = Counter[str]()

    def create_first_attempt(self, source: str) -> Attempt | None:
        """Return how to translate `source`, or `None` to translate it as it is."""
        return None

    def count_errors(self, source: str, candidate: Candidate) -> float:
        """Return 0 if `candidate` passes. A repair is accepted only if it lowers this number."""
        raise NotImplementedError

    def count_batch_errors(self, sources: Sequence[str], candidates: Sequence[Candidate]) -> list[float]:
        """Call `count_errors` for many sentences. Override it where a batch is cheaper."""
        return list(map(self.count_errors, sources, candidates))

    def generate_repairs(self, source: str, candidate: Candidate) -> Iterator[Attempt]:
        """Yield other ways of translating `source`, least intrusive first. Each runs only if errors remain."""
        raise NotImplementedError

    def record_repair(self, attempt: Attempt, is_accepted: bool) -> None:
        """Take note of the outcome of a repair."""

    def is_doubtful(self, source: str, candidate: Candidate) -> bool:
        """Test whether a `candidate` with errors that no repair removed gets `flag`."""
        return True


class CheckedSearch(Wrapper):
    """Applies `check` to the output of `search`, and retries through `search`, so that its checks hold for repairs."""

    def __init__(self, search: Decoder, check: Check) -> None:
        super().__init__(search)
        self._check, self._events = check, check.events

    def translate(
        self,
        sentences: Sequence[str],
        options: SearchOptions = DEFAULT_OPTIONS,
        advance: ProgressCallback = ignore_progress,
    ) -> list[list[Candidate]]:
        check = self._check
        attempts = [check.create_first_attempt(sentence) or Attempt([sentence]) for sentence in sentences]
        results = self._run_attempts(attempts, options, advance)
        self._events.update(attempt.event for attempt in attempts if attempt.event)
        assert all(results), "A first attempt must not reject its translations."
        errors = check.count_batch_errors(sentences, [candidates[0] for candidates in results])

        failed = [index for index, error_count in enumerate(errors) if error_count]
        for start in range(0, len(failed), check.repair_batch_size):
            self._repair(failed[start : start + check.repair_batch_size], sentences, results, errors, options)
        for index in failed:
            if errors[index] and check.is_doubtful(sentences[index], results[index][0]):
                results[index][0] = results[index][0].add_flag(check.flag)
        if options.n_best == 1:
            return [candidates[:1] for candidates in results]
        return [self._filter_alternatives(*pair)[: options.n_best] for pair in zip(sentences, results, strict=True)]

    def _repair(
        self,
        indices: list[int],
        sentences: Sequence[str],
        results: list[list[Candidate]],
        errors: list[float],
        options: SearchOptions,
    ) -> None:
        """Update `results` and `errors` at `indices`, in rounds of one attempt for each sentence."""
        repairs = {index: self._check.generate_repairs(sentences[index], results[index][0]) for index in indices}
        while attempts := {i: attempt for i in indices if errors[i] and (attempt := next(repairs[i], None))}:
            outcomes = self._run_attempts(list(attempts.values()), options, ignore_progress)
            for (index, attempt), candidates in zip(attempts.items(), outcomes, strict=True):
                counts = self._check.count_batch_errors([sentences[index]] * len(candidates), candidates)
                ranking = sorted(range(len(candidates)), key=lambda rank: (counts[rank], len(candidates[rank].flags)))
                is_accepted = bool(ranking) and counts[ranking[0]] < errors[index]
                self._check.record_repair(attempt, is_accepted)
                if is_accepted:
                    results[index] = [candidates[rank] for rank in ranking]
                    errors[index] = counts[ranking[0]]
                    if attempt.event:
                        self._events[attempt.event] += 1

    def _run_attempts(
        self, attempts: Sequence[Attempt], options: SearchOptions, advance: ProgressCallback
    ) -> list[list[Candidate]]:
        """Translate the texts of all `attempts`, each distinct one once, in one call for each set of options."""
        keys = [(_override_options(options, attempt.options), attempt.is_recursive) for attempt in attempts]
        groups: dict[tuple[SearchOptions, bool], dict[str, list[Candidate]]] = defaultdict(dict)
        for attempt, key in zip(attempts, keys, strict=True):
            groups[key].update((text, []) for text in attempt.texts)
        advance = scale_progress(advance, len(attempts), sum(map(len, groups.values())))
        for (group_options, is_recursive), translations in groups.items():
            search = self if is_recursive else self.inner
            if texts := list(translations):
                translations.update(zip(texts, search.translate(texts, group_options, advance), strict=True))
        return [
            _assemble_candidates(attempt, [groups[key][text] for text in attempt.texts])
            for attempt, key in zip(attempts, keys, strict=True)
        ]

    def _filter_alternatives(self, sentence: str, candidates: list[Candidate]) -> list[Candidate]:
        best, *alternatives = candidates
        errors = self._check.count_batch_errors([sentence] * len(alternatives), alternatives)
        distinct = {best.text: best}
        for alternative, error_count in zip(alternatives, errors, strict=True):
            if not error_count:
                distinct.setdefault(alternative.text, alternative)
        return list(distinct.values())


def _override_options(options: SearchOptions, overrides: Mapping[str, Any]) -> SearchOptions:
    if not overrides:
        return options
    overridden = replace(options, **overrides)
    return replace(overridden, n_best=max(options.n_best, overridden.n_best))


def _assemble_candidates(attempt: Attempt, n_best_lists: list[list[Candidate]]) -> list[Candidate]:
    if attempt.result is not None:
        candidates = [attempt.result]
    elif attempt.assemble is None:
        candidates = list(n_best_lists[0])
    else:
        candidates = []
        for parts in iterate_ranks(n_best_lists):
            text = attempt.assemble([part.text for part in parts])
            if text is not None:
                candidates.append(combine_candidates(text, parts[: len(parts) - attempt.hint_count]))
    return [candidate.add_flag(attempt.flag) for candidate in candidates] if attempt.flag else candidates
