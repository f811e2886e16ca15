"""Language identification with a classifier that is trained on a run's data, and with CLD2 for other languages."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import regex

from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.languages import Direction, get_base_language, is_compatible_language, is_widespread, parse_language
from hf_lowres.text.ngrams import ConcatenatedLines

_HASH_BITS = 18
_NGRAM_SIZES = (2, 4)
MAX_TRAINING_LINES = 20_000
# Fewer lines give unreliable score statistics.
MIN_TRAINING_LINES = 20
# CLD2 is unreliable on shorter text.
_MIN_CLD2_BYTES = 30
_CHUNK_SIZE = 10_000
# CLD2 raises an error on these code points.
_NOT_INTERCHANGEABLE = regex.compile(r"[\p{Cc}\p{Cs}\p{Noncharacter_Code_Point}]")
# A line that scores this many nats per n-gram below its language's median is an outlier, and is checked with CLD2.
_OUTLIER_MARGIN = 0.6
# The median margin over the other languages, in nats per n-gram, above which a language counts as distinct.
_DISTINCT_MARGIN = 0.25
# Maps the attributes of `LanguageIdentifier` to their JSON keys in saved files.
_STORED_KEYS = {
    "languages": "languages",
    "_median_scores": "_typical",
    "_median_margins": "_lead",
    "_cld2_shares": "_taken_for",
}


def detect_with_cld2(text: str, best_effort: bool = False) -> str | None:
    """Return CLD2's top language if it is reliable and covers 90% of `text`, or in any case with `best_effort`."""
    import pycld2

    try:
        is_reliable, _, details = pycld2.detect(text, isPlainText=True, bestEffort=best_effort)
    except (pycld2.error, UnicodeError):
        text = _NOT_INTERCHANGEABLE.sub(" ", text)
        is_reliable, _, details = pycld2.detect(text, isPlainText=True, bestEffort=best_effort)
    _, cld2_code, percent, _ = details[0]
    if cld2_code == "un" or not (best_effort or (is_reliable and percent >= 90)):
        return None
    code = parse_language(cld2_code)
    return code and get_base_language(code)


def compute_cld2_shares(texts: Sequence[str]) -> dict[str | None, float]:
    """Return the fraction of a sample of `texts` that CLD2 assigns to each language; `None` is for unreliable lines."""
    sample = sample_by_stride(texts, 500)
    return {code: count / len(sample) for code, count in Counter(map(detect_with_cld2, sample)).most_common()}


@cache
def is_known_to_cld2(code: str) -> bool:
    import pycld2

    detectable_names = set(pycld2.DETECTED_LANGUAGES)
    return get_base_language(code) in {
        get_base_language(parse_language(cld2_code) or "")
        for name, cld2_code in pycld2.LANGUAGES
        if name in detectable_names
    }


class LanguageIdentifier:
    """A naive Bayes classifier over hashed character n-grams, which needs only a few dozen lines of each language.

    Args:
        texts: The training lines, by language code.
        previous: An identifier whose languages are retained if `texts` does not have them.
    """

    def __init__(self, texts: Mapping[str, Sequence[str]], previous: "LanguageIdentifier | None" = None) -> None:
        self.languages = list(texts)
        samples = [sample_by_stride(lines, MAX_TRAINING_LINES) for lines in texts.values()]
        counts = np.zeros((len(samples), 1 << _HASH_BITS))
        for row, sample in zip(counts, samples, strict=True):
            lines = _preprocess_lines(sample)
            for size in _NGRAM_SIZES:
                row += np.bincount(lines.hash_ngrams(size, _HASH_BITS)[0], minlength=1 << _HASH_BITS)
        # Subtracting 1 approximates leave-one-out estimation, so that a training line does not raise its own score.
        probabilities = (counts - 1).clip(min=0) / counts.sum(axis=1, keepdims=True).clip(min=1)
        self._log_probabilities = np.log(probabilities + 0.5 / max(1, counts.sum(axis=1).mean())).astype(np.float32)
        if previous:
            retained_indices = [index for index, code in enumerate(previous.languages) if code not in texts]
            self.languages += [previous.languages[index] for index in retained_indices]
            retained_rows = previous._log_probabilities[retained_indices]
            self._log_probabilities = np.concatenate([self._log_probabilities, retained_rows])

        # For each language: its lines' median score, their median margin over the best other language, and the
        # languages that CLD2 assigns to its lines that score at least the median.
        self._median_scores: list[float] = []
        self._median_margins: list[float] = []
        self._cld2_shares: list[dict[str, float]] = []
        for index, sample in enumerate(samples):
            self._append_statistics(index, sample_by_stride(sample, 2000))
        if previous:
            for index in retained_indices:
                self._median_scores.append(previous._median_scores[index])
                self._median_margins.append(previous._median_margins[index])
                self._cld2_shares.append(previous._cld2_shares[index])

    def _append_statistics(self, language_index: int, sample: Sequence[str]) -> None:
        scores = self.score_lines(sample)
        language_scores = scores[:, language_index]
        best_other_scores = np.delete(scores, language_index, axis=1).max(axis=1, initial=-30)
        median_score = float(np.median(language_scores))
        typical_lines = [text for text, score in zip(sample, language_scores, strict=True) if score >= median_score]
        self._median_scores.append(median_score)
        self._median_margins.append(float(np.median(language_scores - best_other_scores)))
        self._cld2_shares.append(
            {code: fraction for code, fraction in compute_cld2_shares(typical_lines).items() if code}
        )

    def save(self, path: Path) -> None:
        """Write an .npz file with hashed n-gram statistics. It contains no training text."""
        statistics = json.dumps({key: getattr(self, attribute) for attribute, key in _STORED_KEYS.items()})
        with path.open("wb") as stream:
            np.savez_compressed(stream, log_shares=self._log_probabilities, figures=statistics)

    @classmethod
    def load(cls, path: Path) -> "LanguageIdentifier":
        identifier = cls.__new__(cls)
        with np.load(path, allow_pickle=False) as arrays:
            statistics = json.loads(str(arrays["figures"]))
            for attribute, key in _STORED_KEYS.items():
                setattr(identifier, attribute, statistics[key])
            identifier._log_probabilities = arrays["log_shares"]
        return identifier

    @property
    def is_distinct(self) -> bool:
        """`False` if two of the languages are so similar that a copy may be a correct translation."""
        return min(self._median_margins) > _DISTINCT_MARGIN

    def score_lines(self, texts: Sequence[str]) -> np.ndarray:
        """Return the mean n-gram log-probabilities, of shape `(line_count, language_count)`."""
        scores = np.zeros((len(texts), len(self.languages)), np.float32)
        for start in range(0, len(texts), _CHUNK_SIZE):
            lines = _preprocess_lines(texts[start : start + _CHUNK_SIZE])
            chunk_scores = scores[start : start + _CHUNK_SIZE]
            for size in _NGRAM_SIZES:
                hashes, line_indices = lines.hash_ngrams(size, _HASH_BITS)
                for language_index, log_probabilities in enumerate(self._log_probabilities):
                    chunk_scores[:, language_index] += np.bincount(line_indices, log_probabilities[hashes], lines.count)
            ngram_counts = np.sum([(lines.lengths - size + 1).clip(min=0) for size in _NGRAM_SIZES], axis=0)
            chunk_scores /= ngram_counts[:, None]
        return scores

    def compute_likelihood_gap(self, texts: Sequence[str], expected: str) -> float:
        """Return the median score of the `expected` language's training lines minus that of `texts`, in nats."""
        index = self.languages.index(expected)
        return self._median_scores[index] - float(np.median(self.score_lines(texts)[:, index]))

    def identify(self, texts: Sequence[str], expected: str, is_output: bool = False) -> list[str]:
        """Return the language code of each line.

        Args:
            texts: The lines.
            expected: The default result. Another language must win by a margin, which is larger for shorter lines.
            is_output: Whether the lines are model outputs. Their margins are lower than those for dropping a user's
                data, and they are also checked for English.
        """
        expected_index = self.languages.index(expected)
        scores = self.score_lines(texts)
        byte_counts = np.fromiter((len(text.encode(errors="surrogatepass")) for text in texts), np.int64, len(texts))
        best_indices = scores.argmax(axis=1)
        expected_scores = scores[:, expected_index]
        margins = scores.max(axis=1) - expected_scores
        use_low_margins = is_output and self._median_margins[expected_index] > _DISTINCT_MARGIN
        margin_fraction = 0.1 if use_low_margins else 0.4
        min_total_margin = 6 if use_low_margins else 25
        is_other_language = margins > np.maximum(
            margin_fraction * np.array(self._median_margins)[best_indices], min_total_margin / byte_counts.clip(min=1)
        )
        if not is_output:
            # A line of names or numbers scores low in every language, so its best language is not meaningful.
            is_other_language &= scores.max(axis=1) > np.array(self._median_scores)[best_indices] - 2 * _OUTLIER_MARGIN
        codes = [self.languages[index] for index in np.where(is_other_language, best_indices, expected_index).tolist()]

        min_share = 0.1 if is_output else 0.01
        confusable_codes = (
            code for code, fraction in self._cld2_shares[expected_index].items() if fraction >= min_share
        )
        ignored_codes = {*confusable_codes, get_base_language(expected), None}
        is_outlier = (expected_scores < self._median_scores[expected_index] - _OUTLIER_MARGIN) | (margins > 0)
        is_uncertain = is_outlier & ~is_other_language
        check_all_lines = is_output and "en" not in self.languages
        for index in np.flatnonzero((check_all_lines | is_uncertain) & (byte_counts >= _MIN_CLD2_BYTES)).tolist():
            # Contamination comes from widespread languages. CLD2's other results are mostly misclassifications.
            code = detect_with_cld2(texts[index])
            is_reliable = is_uncertain[index] and (not is_output or is_known_to_cld2(expected))
            if code not in ignored_codes and (code == "en" or (is_reliable and is_widespread(str(code)))):
                variants = (language for language in self.languages if get_base_language(language) == code)
                codes[index] = next(variants, str(code))
        return codes


def identify_output_languages(
    translations: Sequence[str], direction: Direction, identifier: LanguageIdentifier | None
) -> list[str]:
    """Return the language of each translation, which defaults to the target language.

    Args:
        translations: Model outputs.
        direction: The source and target languages.
        identifier: Used if it is trained on the target language. Otherwise CLD2 is used, provided that it supports the
            target language, and only to detect the source language and English, the usual off-target outputs.
    """
    if identifier and direction.tgt in identifier.languages:
        return identifier.identify(translations, direction.tgt, is_output=True)
    off_target_codes = {
        get_base_language(code): code
        for code in ("en", direction.src)
        if is_known_to_cld2(direction.tgt) and not is_compatible_language(code, direction.tgt)
    }
    codes = []
    for text in translations:
        is_checked = off_target_codes and len(text.encode(errors="replace")) >= _MIN_CLD2_BYTES
        detected = detect_with_cld2(text) if is_checked else None
        codes.append(off_target_codes.get(detected or "", direction.tgt))
    return codes


def confirm_language(texts: Sequence[str], code: str, identifier: LanguageIdentifier | None) -> list[bool]:
    """Test whether each line is positively identified as the language `code`, by `identifier` or else by CLD2."""
    if not (identifier and code in identifier.languages):
        return [detect_with_cld2(text) == get_base_language(code) for text in texts]
    best_indices = identifier.score_lines(texts).argmax(axis=1)
    identified_codes = identifier.identify(texts, code, is_output=True)
    return [
        identifier.languages[index] == code == identified_code
        for index, identified_code in zip(best_indices, identified_codes, strict=True)
    ]


def train_identifier(
    texts: Mapping[str, Sequence[str]], previous_identifiers: Iterable[LanguageIdentifier | None] = ()
) -> LanguageIdentifier | None:
    """Train an identifier on the languages that have at least `MIN_TRAINING_LINES` lines.

    Args:
        texts: The training lines, by language code.
        previous_identifiers: The first that is not `None` contributes its other languages.

    Returns:
        The new identifier. That needs two languages with enough lines, or one and a previous identifier; otherwise
        the result is the previous identifier or `None`.
    """
    usable_texts = {code: lines for code, lines in texts.items() if len(lines) >= MIN_TRAINING_LINES}
    previous = next(filter(None, previous_identifiers), None)
    min_language_count = 1 if previous else 2
    return LanguageIdentifier(usable_texts, previous) if len(usable_texts) >= min_language_count else previous


def _preprocess_lines(texts: Sequence[str]) -> ConcatenatedLines:
    return ConcatenatedLines([f" {text.lower()} " for text in texts])
