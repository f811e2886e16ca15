"""Detection of noisy sentence pairs. All thresholds are estimated from the corpus itself."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import regex

from hf_lowres.corpus import segmentation_v1
from hf_lowres.corpus.documents import find_repeats_in_original_documents
from hf_lowres.corpus.lengths import LengthModel, Misalignment
from hf_lowres.corpus.locate import KEYED_READERS, READERS, RECORD_READERS, Reader
from hf_lowres.corpus.message_keys import find_message_keys
from hf_lowres.corpus.spec import HUB_PREFIX
from hf_lowres.corpus.table import Corpus
from hf_lowres.corpus.versions import DATA_VERSION
from hf_lowres.progress import create_progress_bar
from hf_lowres.text.alphabet import build_letter_class, sample_by_stride
from hf_lowres.text.identification import MIN_TRAINING_LINES, LanguageIdentifier, compute_cld2_shares, train_identifier
from hf_lowres.text.languages import get_base_language, get_english_name, uses_spaces
from hf_lowres.text.normalise import normalize_nfc
from hf_lowres.text.placeholders import remove_placeholders
from hf_lowres.text.streams import get_format_suffix

# Drop reasons. The values are stored in `metrics.json` and `dropped.jsonl`.
DUPLICATE = "duplicate"
UNTRANSLATED_COPY = "untranslated copy"
MISALIGNED = "sides out of line"
SWAPPED = "swapped sides"
WRONG_LANGUAGE = "wrong language"
LENGTH_MISMATCH = "length mismatch"
MESSAGE_KEY = "message key in place of text"
# A rule that flags more than this fraction of the pairs is more likely to be wrong than the corpus is.
MAX_DROP_RATIO = 1 / 3
# In characters. Translators abbreviate or expand the labels in catalogs and records on purpose.
_MAX_LABEL_LENGTH = 80
_WORD = regex.compile(r"\w+")


@dataclass
class CleaningResult:
    """The result of `analyze_corpus`.

    Args:
        reasons (`np.ndarray` of shape `(row_count,)`):
            Drop reason of each row, or `None` for a row that is kept.
        misalignments (`list[dict]`):
            Misaligned line ranges, with the keys `origin`, `first_line`, `last_line` and `shift`.
        warnings (`list[str]`):
            Problems that do not stop a run.
        errors (`list[str]`):
            Problems that stop a run.
    """

    reasons: np.ndarray
    misalignments: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def keep_mask(self) -> np.ndarray:
        return np.equal(self.reasons, None)  # type: ignore[call-overload]

    def drop_rows(self, mask: np.ndarray, reason: str) -> None:
        """Assign `reason` to the rows in `mask` that have no drop reason yet."""
        self.reasons[mask & self.keep_mask] = reason

    def drop_rows_unless_frequent(self, mask: np.ndarray, reason: str) -> None:
        """Drop the rows in `mask` for `reason`, or only warn if they exceed `MAX_DROP_RATIO` of the kept rows."""
        drop_ratio = mask[self.keep_mask].mean() if self.keep_mask.any() else 0
        if drop_ratio > MAX_DROP_RATIO:
            self.warnings.append(
                f"{drop_ratio:.0%} of the pairs are flagged as '{reason}', too many for the check to be reliable. "
                "They are kept."
            )
        else:
            self.drop_rows(mask, reason)


def analyze_corpus(corpus: Corpus, data_version: int = DATA_VERSION) -> CleaningResult:
    """Find the rows of `corpus` that the cleaning rules of `data_version` drop, and the file-level errors."""
    result = CleaningResult(corpus.get_drop_reasons())
    is_complete = result.keep_mask
    hashes = np.zeros((2, len(corpus)), np.int64)
    for chunk_slice, sides in _iterate_chunk_texts(corpus, "Cleaning"):
        hashes[:, chunk_slice] = [[hash(" ".join(normalize_nfc(text).split())) for text in side] for side in sides]
    is_copy = hashes[0] == hashes[1]

    file_indices = np.array(pc.dictionary_encode(corpus.table["origin"].fill_null("")).combine_chunks().indices)
    source_lengths, target_lengths = (np.asarray(pc.utf8_length(corpus.table[side])) for side in ("source", "target"))
    is_outlier = np.zeros(len(corpus), bool)
    # The length ratio and the alignment are estimated per file.
    for rows in np.split(np.arange(len(corpus)), np.flatnonzero(np.diff(file_indices)) + 1):
        is_usable = is_complete[rows] & ~is_copy[rows]
        if data_version > 1 and len(rows):
            file_corpus = Corpus(corpus.direction, corpus.table.slice(rows[0], len(rows)))
            is_keyed_format = _get_reader(corpus.table["origin"][rows[0]].as_py() or "") in KEYED_READERS
            has_key = find_message_keys(file_corpus, is_usable, is_keyed_format)
            result.reasons[rows[has_key]] = MESSAGE_KEY
            # Untranslated rows are no evidence for or against an alignment.
            rows = rows[is_usable & ~has_key]
            is_usable = np.ones(len(rows), bool)
        if is_usable.sum() >= MIN_TRAINING_LINES:
            length_model = LengthModel(source_lengths[rows], target_lengths[rows], is_usable)
            origin = corpus.table["origin"][rows[0]].as_py() or ""
            is_outlier[rows] = length_model.find_outliers()
            if data_version > 1 and _get_reader(origin) in (*KEYED_READERS, *RECORD_READERS):
                is_outlier[rows] &= np.maximum(source_lengths[rows], target_lengths[rows]) > _MAX_LABEL_LENGTH
            _check_file_languages(corpus.take(sample_by_stride(rows[is_usable].tolist(), 500)), result)
            if data_version > 1:
                misalignments = _find_misalignments(length_model, origin)
            else:
                misalignments = length_model.find_misalignments()
            _record_misalignments(corpus, rows, misalignments, result)

    kept_rows = np.flatnonzero(result.keep_mask)
    pair_hashes = hashes[0, kept_rows] * 1_000_003 + hashes[1, kept_rows]
    first_occurrences = kept_rows[np.unique(pair_hashes, return_index=True)[1]]
    is_duplicate = ~np.isin(np.arange(len(corpus)), first_occurrences)
    if corpus.has_documents:
        is_duplicate &= ~find_repeats_in_original_documents(corpus, is_duplicate & result.keep_mask)
    result.drop_rows(is_duplicate, DUPLICATE)

    sample = corpus.take(sample_by_stride(np.flatnonzero(result.keep_mask & ~is_copy).tolist(), 20_000))
    identifier = train_language_identifier(sample)
    has_distinct_languages = (
        identifier.is_distinct if identifier else len(set(map(get_base_language, corpus.direction))) == 2
    )
    if has_distinct_languages:
        copy_rows = np.flatnonzero(is_copy & result.keep_mask)
        is_sentence = _create_sentence_predicate(sample, data_version)
        is_copy[copy_rows] = list(map(is_sentence, corpus.take(copy_rows).sources))
        result.drop_rows(is_copy, UNTRANSLATED_COPY)
    if identifier and has_distinct_languages:
        _drop_other_languages(corpus, identifier, hashes[0] == hashes[1], result)
    result.drop_rows_unless_frequent(is_outlier, LENGTH_MISMATCH)
    return result


def train_language_identifier(corpus: Corpus) -> LanguageIdentifier | None:
    """Train an identifier for the two languages of `corpus`, or return `None` if it has too few pairs."""
    return train_identifier(dict(zip(corpus.direction, corpus.sides, strict=True)))


def _iterate_chunk_texts(corpus: Corpus, description: str) -> Iterator[tuple[slice, tuple[list[str], list[str]]]]:
    with create_progress_bar(description, len(corpus), " pairs") as progress:
        for chunk_slice, chunk in corpus.iterate_chunks():
            yield chunk_slice, (chunk.sources, chunk.targets)
            progress.update(len(chunk))


def _create_sentence_predicate(sample: Corpus, data_version: int) -> Callable[[str], bool]:
    """Return a test for text that needs translation. Names, terms, formulas and URLs are often correctly copied."""
    word_pattern = regex.compile(f"[{build_letter_class(sample.sources)}]{{2,}}")
    strip_placeholders = remove_placeholders if data_version > 1 else segmentation_v1.remove_placeholders

    def is_sentence(text: str) -> bool:
        words = word_pattern.findall(strip_placeholders(text))
        if not uses_spaces(sample.direction.src):
            return sum(len(word) for word in words if not word.isascii()) >= 6 or len(words) >= 3
        return len(words) >= 3 and (len(words) >= 6 or not all(word[0].isupper() for word in words))

    return is_sentence


def _get_reader(origin: str) -> Reader | None:
    return READERS.get(get_format_suffix(Path(origin)))


def _find_misalignments(length_model: LengthModel, origin: str) -> list[Misalignment]:
    """Return the misaligned row ranges that the format of the file `origin` permits."""
    reader = _get_reader(origin)
    if reader in KEYED_READERS:
        return []
    misalignments = length_model.find_misalignments()
    if reader in RECORD_READERS or origin.startswith(HUB_PREFIX):
        # A range of terse entries has uncorrelated lengths too.
        return [entry for entry in misalignments if entry.shift or length_model.has_sentences(entry)]
    return misalignments


def _record_misalignments(
    corpus: Corpus, file_rows: np.ndarray, misalignments: list[Misalignment], result: CleaningResult
) -> None:
    if not misalignments:
        return
    is_misaligned = np.zeros(len(corpus), bool)
    origin = corpus.table["origin"][file_rows[0]].as_py()
    line_numbers = corpus.table["line"]
    for misalignment in misalignments:
        is_misaligned[file_rows[misalignment.first : misalignment.last + 1]] = True
        result.misalignments.append(
            {
                "origin": origin,
                "first_line": line_numbers[file_rows[misalignment.first]].as_py(),
                "last_line": line_numbers[file_rows[misalignment.last]].as_py(),
                "shift": misalignment.shift,
            }
        )
    if is_misaligned[file_rows].mean() > MAX_DROP_RATIO:
        longest = max(result.misalignments[-len(misalignments) :], key=_get_line_span)
        result.errors.append(f"{describe_misalignment(longest)} Find the missing or extra line in that range.")
    result.drop_rows(is_misaligned, MISALIGNED)


def _get_line_span(misalignment: dict[str, Any]) -> int:
    return misalignment["last_line"] - misalignment["first_line"]


def describe_misalignment(misalignment: dict[str, Any]) -> str:
    """Return the message for an entry of `CleaningResult.misalignments`."""
    location = f"{misalignment['origin']}, about lines {misalignment['first_line']}-{misalignment['last_line']}"
    distance = abs(misalignment["shift"])
    if not distance:
        return f"{location}: source and target are misaligned, and their lengths do not match."
    unit = "lines" if distance > 1 else "line"
    position = "below" if misalignment["shift"] > 0 else "above"
    return f"{location}: source and target are misaligned. Each translation is {distance} {unit} {position} its source."


def _check_file_languages(sample: Corpus, result: CleaningResult) -> None:
    """Check that the sides of one file are text in the declared languages, as far as CLD2 supports them."""
    languages = [get_base_language(code) for code in sample.direction]
    language_fractions = [compute_cld2_shares(side) for side in (sample.sources, sample.targets)]
    origin = sample.table["origin"][0].as_py()
    smaller_value_set, larger_value_set = sorted((set(sample.sources), set(sample.targets)), key=len)
    if 20 * len(smaller_value_set) < len(larger_value_set):
        result.errors.append(
            f"{origin}: one side only repeats a few values, such as {min(smaller_value_set)[:40]!r}. "
            "Set `columns` to the source and target columns."
        )
    for side, other_side in ((0, 1), (1, 0)):
        expected = languages[side]
        detected = next(iter(language_fractions[side]))
        fraction_on_side = language_fractions[side].get(expected, 0)
        fraction_on_other_side = language_fractions[other_side].get(expected, 0)
        if fraction_on_other_side > max(0.3, 10 * fraction_on_side):
            result.errors.append(
                f"{origin}: the sides seem swapped, as {get_english_name(expected)} is on the wrong side. "
                "Check `src` and `tgt`, or set the column order: {path: FILE, columns: [2, 1]}."
            )
            return
        if detected and detected != expected and language_fractions[side][detected] > 0.8:
            result.warnings.append(
                f"{origin}: the {get_english_name(expected)} side looks like {get_english_name(detected)}. "
                "Unless the languages are closely related, check `src` and `tgt`."
            )


def _drop_other_languages(
    corpus: Corpus, identifier: LanguageIdentifier, is_copy: np.ndarray, result: CleaningResult
) -> None:
    src, tgt = corpus.direction

    def identify_languages(sources: Sequence[str], targets: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        return np.array(identifier.identify(sources, src), object), np.array(identifier.identify(targets, tgt), object)

    is_swapped = np.zeros(len(corpus), bool)
    has_wrong_language = np.zeros(len(corpus), bool)
    for chunk_slice, (sources, targets) in _iterate_chunk_texts(corpus, "Checking languages"):
        source_languages, target_languages = identify_languages(sources, targets)
        flagged_rows = np.flatnonzero(((source_languages != src) | (target_languages != tgt)) & ~is_copy[chunk_slice])
        reduced_pairs = [_remove_shared_words(sources[row], targets[row]) for row in flagged_rows]
        source_languages[flagged_rows], target_languages[flagged_rows] = identify_languages(
            [source for source, _ in reduced_pairs], [target for _, target in reduced_pairs]
        )
        is_swapped[chunk_slice] = (source_languages == tgt) & (target_languages == src)
        has_wrong_language[chunk_slice] = (source_languages != src) | (target_languages != tgt)
    result.drop_rows_unless_frequent(is_swapped, SWAPPED)
    result.drop_rows_unless_frequent(has_wrong_language & ~is_copy, WRONG_LANGUAGE)


def _remove_shared_words(source: str, target: str) -> tuple[str, str]:
    """Names, titles and loanwords occur on both sides of a valid pair, and are no evidence of either language."""
    shared_words = set(_WORD.findall(source.lower())) & set(_WORD.findall(target.lower()))
    source, target = (
        _WORD.sub(lambda match: "" if match[0].lower() in shared_words else match[0], text) for text in (source, target)
    )
    return " ".join(source.split()), " ".join(target.split())
