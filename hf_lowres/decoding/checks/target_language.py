"""Output in the wrong language."""

from collections.abc import Iterator, Sequence

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.checks.base import RETRY_N_BEST, Attempt, Check
from hf_lowres.decoding.search import Search
from hf_lowres.text.identification import confirm_language, identify_output_languages

# Contrastive decoding is slow. After the first batch it is used only while it repairs this share of the sentences.
_MIN_CONTRAST_SUCCESS_RATE = 1 / 8
# Its backend takes seconds to load, so it starts only once this share or this number of the sentences need it.
_MIN_UNREPAIRED_SHARE, _MIN_UNREPAIRED_COUNT = 0.01, 8


class TargetLanguageCheck(Check):
    """Tries the other candidates and then, if `search` can, decodes against the language that came out.

    A repair is accepted only if it is certainly in the target language.
    """

    flag = "wrong_language"
    repair_batch_size = 32

    def __init__(self, search: Search) -> None:
        super().__init__()
        self._search, self._spec, self._direction = search, search.tokenizer.spec, search.direction
        self._contrast_count = self._contrast_success_count = 0
        self._sentence_count = self._unrepaired_count = 0

    def create_first_attempt(self, source: str) -> None:
        self._sentence_count += 1

    def count_batch_errors(self, sources: Sequence[str], candidates: Sequence[Candidate]) -> list[float]:
        languages = self._identify([candidate.text for candidate in candidates])
        return [
            language != self._direction.tgt and "unreadable" not in candidate.flags
            for language, candidate in zip(languages, candidates, strict=True)
        ]

    def generate_repairs(self, source: str, candidate: Candidate) -> Iterator[Attempt]:
        self.events["retried"] += 1
        yield Attempt([source], self._require_target_language, {"n_best": RETRY_N_BEST})
        (language,) = self._identify([candidate.text])
        self._unrepaired_count += 1
        if self._is_contrast_worthwhile() and self._spec.can_distinguish_target(self._direction, language):
            options = {"n_best": RETRY_N_BEST, "contrast_language": language}
            yield Attempt([source], self._require_target_language, options)

    def record_repair(self, attempt: Attempt, is_accepted: bool) -> None:
        if "contrast_language" in attempt.options:
            self._contrast_count += 1
            self._contrast_success_count += is_accepted

    def _is_contrast_worthwhile(self) -> bool:
        if not self._search.open_contrast_backend:
            return False
        if self._unrepaired_count < min(_MIN_UNREPAIRED_COUNT, _MIN_UNREPAIRED_SHARE * self._sentence_count):
            return False
        is_first_batch = self._contrast_count < self.repair_batch_size
        return is_first_batch or self._contrast_success_count >= _MIN_CONTRAST_SUCCESS_RATE * self._contrast_count

    def _identify(self, texts: Sequence[str]) -> list[str]:
        return identify_output_languages(texts, self._direction, self._spec.manifest.identifier) if texts else []

    def _require_target_language(self, translations: list[str]) -> str | None:
        (is_certain,) = confirm_language(translations, self._direction.tgt, self._spec.manifest.identifier)
        return translations[0] if is_certain else None
