"""Sentence segmentation, deduplication and language checks of monolingual data."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np
import pyarrow as pa

from hf_lowres.corpus.cleaning import DUPLICATE, WRONG_LANGUAGE
from hf_lowres.corpus.splits import hash_text
from hf_lowres.corpus.table import Corpus
from hf_lowres.corpus.versions import DATA_VERSION, split_monolingual
from hf_lowres.errors import UserError
from hf_lowres.progress import create_progress_bar
from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.identification import LanguageIdentifier, compute_cld2_shares, is_known_to_cld2
from hf_lowres.text.languages import get_base_language, get_english_name
from hf_lowres.text.normalise import normalize_nfc

# In nats per n-gram. Medical or legal text is at most 1.6 from captions in the same language.
_MAX_LIKELIHOOD_GAP = 2.0
# A shorter sample is too small to conclude that its language is unknown.
_MIN_SAMPLE_CHARACTERS = 500


def segment_sentences(corpus: Corpus, key: str, data_version: int = DATA_VERSION) -> Corpus:
    """Split monolingual lines into sentences.

    Args:
        corpus (`Corpus`):
            Monolingual lines or paragraphs.
        key (`str`):
            Recipe key of the data, for the error message.
        data_version (`int`, *optional*):
            Version of the segmentation rules.

    Returns:
        `Corpus`: One row for each sentence that contains words, with an empty target.
    """
    sentence_chunks = []
    with create_progress_bar("Finding sentences", len(corpus), " lines") as progress:
        for _, chunk in corpus.iterate_chunks():
            sentences_by_line = [split_monolingual(line, corpus.direction.src, data_version) for line in chunk.sources]
            sentences = [sentence for line_sentences in sentences_by_line for sentence in line_sentences]
            rows = chunk.take(np.repeat(np.arange(len(chunk)), list(map(len, sentences_by_line))))
            empty_targets = pa.repeat(pa.scalar("", "large_string"), len(rows))
            sentence_chunks.append(rows.replace_text(corpus.direction, sentences, empty_targets))
            progress.update(len(chunk))
    if not any(sentence_chunks):
        raise UserError(f"`{key}` is empty: {corpus.table['origin'][0]} has no words.")
    return Corpus.concatenate(sentence_chunks)


def compute_held_out_mask(sentences: Sequence[str]) -> np.ndarray:
    """Return the mask of the 5% of `sentences`, at most 200, with the lowest hashes. They serve as a dev set."""
    hashes = np.fromiter(map(hash_text, sentences), np.uint64)
    return np.isin(hashes, np.unique(hashes)[: min(len(hashes) // 20, 200)])


def split_held_out(sentences: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split `sentences` into training and held-out sentences by `compute_held_out_mask`."""
    is_held_out = compute_held_out_mask(sentences)
    return list(compress(sentences, ~is_held_out)), list(compress(sentences, is_held_out))


def find_drop_reasons(corpus: Corpus, identifier: LanguageIdentifier | None) -> np.ndarray:
    """Return the drop reason of each sentence of `corpus`, or `None`. The language check needs an `identifier`."""
    expected = corpus.direction.src
    reasons = np.full(len(corpus), None, object)
    hashes = np.zeros(len(corpus), np.int64)
    with create_progress_bar("Cleaning", len(corpus), " sentences") as progress:
        for chunk_slice, chunk in corpus.iterate_chunks():
            sentences = chunk.sources
            hashes[chunk_slice] = [hash(normalize_nfc(sentence)) for sentence in sentences]
            if identifier and identifier.is_distinct:
                detected_codes = identifier.identify(sentences, expected)
                reasons[chunk_slice] = [None if code == expected else WRONG_LANGUAGE for code in detected_codes]
            progress.update(len(chunk))
    reasons[~np.isin(np.arange(len(corpus)), np.unique(hashes, return_index=True)[1])] = DUPLICATE
    return reasons


def check_language(
    corpus: Corpus, key: str, other_code: str, identifier: LanguageIdentifier | None, advice: str
) -> None:
    """Raise `UserError` if monolingual data is mostly not in its declared language.

    Args:
        corpus (`Corpus`):
            Monolingual sentences.
        key (`str`):
            Recipe key of the data, for the error message.
        other_code (`str`):
            The other language of the run.
        identifier (`LanguageIdentifier` or `None`):
            Language identifier trained on the parallel data.
        advice (`str`):
            Appended to the error message.
    """
    expected = corpus.direction.src
    if detected := _detect_other_language(sample_by_stride(corpus.sides[0], 1000), expected, other_code, identifier):
        origin = corpus.table["origin"][len(corpus) // 2]
        raise UserError(
            f"`{key}` should be {get_english_name(expected)} text, but {origin} looks like {detected}. {advice}"
        )


def _detect_other_language(
    sample: Sequence[str], expected: str, other_code: str, identifier: LanguageIdentifier | None
) -> str | None:
    """Return the English name of the language of `sample`, or `None` if it may be `expected`."""
    if identifier and identifier.is_distinct:
        language_counts = Counter(identifier.identify(sample, expected))
        if 2 * language_counts.pop(expected, 0) < len(sample):
            return get_english_name(language_counts.most_common(1)[0][0])
    cld2_code, cld2_fraction = next(iter(compute_cld2_shares(sample).items()))
    if cld2_code == get_base_language(expected) or (not cld2_code and sum(map(len, sample)) < _MIN_SAMPLE_CHARACTERS):
        return None
    if identifier and identifier.compute_likelihood_gap(sample, expected) <= _MAX_LIKELIHOOD_GAP:
        return None
    if (
        cld2_code
        and cld2_fraction > 0.6
        and (identifier or cld2_code == get_base_language(other_code) or is_known_to_cld2(expected))
    ):
        return get_english_name(cld2_code)
    return "another language than that of your pairs" if identifier else None
