"""Filtering of synthetic pairs, calibrated on the real parallel data."""

import numpy as np
import pyarrow.compute as pc

from hf_lowres.corpus.cleaning import LENGTH_MISMATCH, UNTRANSLATED_COPY, WRONG_LANGUAGE, train_language_identifier
from hf_lowres.corpus.table import EMPTY, Corpus
from hf_lowres.decoding.checks.degeneration import has_repetition
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.copy_detection import CopyDetector
from hf_lowres.text.normalise import has_letters

REPETITION = "repeats itself"
# Maximum ratio between the actual and the expected length of a translation, in either direction.
_MAX_LENGTH_RATIO = 2
# Characters added to both lengths, so that the ratio tolerates short sentences.
_LENGTH_SMOOTHING = 12


class SyntheticPairFilter:
    """Detects machine translations that are unsuitable as training data.

    Args:
        real_pairs: Parallel data that calibrates the length ratio, the copy detector and the language identifier.
        tokenizer: Tokenizer of the model that generates the translations, in its direction.
    """

    def __init__(self, real_pairs: Corpus, tokenizer: TranslationTokenizer) -> None:
        real_pairs = real_pairs.orient_pairs(tokenizer.direction)
        self._tokenizer = tokenizer
        self._copy_detector = CopyDetector(*real_pairs.sides)
        self._identifier = train_language_identifier(real_pairs)
        source_length = pc.sum(pc.utf8_length(real_pairs.table["source"])).as_py()
        target_length = pc.sum(pc.utf8_length(real_pairs.table["target"])).as_py()
        self._length_ratio = target_length / source_length

    def find_drop_reasons(self, sentences: list[str], translations: list[str]) -> np.ndarray:
        """Return an object array with the first reason to drop each translation, or `None` if it passes all checks."""
        tokenizer = self._tokenizer
        language = tokenizer.direction.tgt
        is_off_target = np.zeros(len(sentences), bool)
        if self._identifier and self._identifier.is_distinct:
            is_off_target = np.array(self._identifier.identify(translations, language)) != language
        lengths = np.fromiter(map(len, translations), np.int64)
        expected_lengths = self._length_ratio * np.fromiter(map(len, sentences), np.int64)
        log_length_ratios = np.log((lengths + _LENGTH_SMOOTHING) / (expected_lengths + _LENGTH_SMOOTHING))
        masks = {
            EMPTY: [not has_letters(text) for text in translations],
            UNTRANSLATED_COPY: self._copy_detector.find_copies(sentences, translations),
            REPETITION: list(
                map(has_repetition, tokenizer.encode_targets(translations), tokenizer.encode_sources(sentences))
            ),
            WRONG_LANGUAGE: is_off_target,
            LENGTH_MISMATCH: np.abs(log_length_ratios) > np.log(_MAX_LENGTH_RATIO),
        }
        reasons = np.full(len(sentences), None, object)
        for reason, mask in reversed(masks.items()):
            reasons[np.array(mask, bool)] = reason
        return reasons
