"""Scoring sentences for domain relevance with word n-gram language models."""

from collections import Counter
from collections.abc import Sequence
from zlib import crc32

import numpy as np
import regex

from hf_lowres.lexicon.kneser_ney import KneserNey
from hf_lowres.text.alphabet import UNSPACED, sample_by_stride, sample_evenly
from hf_lowres.text.normalise import normalize_nfc

# A word, a number, a punctuation mark, or one character of a script without spaces.
_TOKEN = regex.compile(rf"[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+|\p{{N}}+|\S", regex.VERSION1)
_EOS_ID = 0
_HASHED_VOCABULARY_SIZE = 1 << 18
_NGRAM_ORDER = 2
_CHUNK_SIZE = 20_000
MAX_TRAINING_SENTENCES = 100_000
# The cross-entropy difference, in nats per token, above which a sentence counts as in-domain.
_CONFIDENCE_THRESHOLD = 0.5
# Self-training runs only if at least this fraction of the pool is above the threshold.
_MIN_CONFIDENT_FRACTION = 0.1
_SELF_TRAINING_ITERATIONS = 2


def _hash_tokens(text: str) -> list[int]:
    words = ("0" if word[0].isnumeric() else word for word in _TOKEN.findall(normalize_nfc(text).casefold()))
    return [*(1 + crc32(word.encode()) % (_HASHED_VOCABULARY_SIZE - 1) for word in words), _EOS_ID]


class DomainLanguageModel:
    """A Kneser-Ney bigram model over hashed words, trained on up to `MAX_TRAINING_SENTENCES` of `sentences`."""

    def __init__(self, sentences: Sequence[str]) -> None:
        token_ids = list(map(_hash_tokens, sample_by_stride(sentences, MAX_TRAINING_SENTENCES)))
        self._model = KneserNey(token_ids, _HASHED_VOCABULARY_SIZE, _NGRAM_ORDER)

    def compute_cross_entropies(self, sentences: Sequence[str]) -> np.ndarray:
        """Return each sentence's cross-entropy in nats per token."""
        cross_entropies = []
        for start in range(0, len(sentences), _CHUNK_SIZE):
            token_ids = list(map(_hash_tokens, sentences[start : start + _CHUNK_SIZE]))
            cross_entropies.append(-self._model.score_sentences(token_ids) / list(map(len, token_ids)))
        return np.concatenate(cross_entropies)


def compute_cross_entropy_differences(pool: Sequence[str], in_domain: Sequence[str]) -> np.ndarray:
    """Return H_general(x) - H_in(x) for each sentence; higher is more in-domain (Moore and Lewis, 2010).

    If at least 10% of `pool` is confidently in-domain, those sentences are added to the in-domain training data and
    the pool is rescored. With a smaller fraction, too many of them would be false positives.

    Args:
        pool: The sentences to score, which also train the general model.
        in_domain: Sentences of the target domain.
    """
    scores = _compute_held_out_differences(pool, in_domain, np.zeros(len(pool), bool))
    if (scores > _CONFIDENCE_THRESHOLD).mean() >= _MIN_CONFIDENT_FRACTION:
        for _ in range(_SELF_TRAINING_ITERATIONS):
            scores = _compute_held_out_differences(pool, in_domain, scores > _CONFIDENCE_THRESHOLD)
    return scores


def _compute_held_out_differences(
    pool: Sequence[str], in_domain: Sequence[str], is_confident: np.ndarray
) -> np.ndarray:
    """Use two folds, the even and the odd lines, so that no model scores its own training data."""
    scores = np.zeros(len(pool))
    indices = np.arange(len(pool))
    for fold in range(min(2, len(pool))):
        is_training = indices % 2 != fold
        confident_indices = indices[is_training & is_confident].tolist()
        general_indices = indices[is_training & ~is_confident].tolist()
        domain_sentences = [
            *sample_by_stride(in_domain, MAX_TRAINING_SENTENCES),
            *(pool[index] for index in sample_by_stride(confident_indices, MAX_TRAINING_SENTENCES)),
        ]
        # Both models get the same sample size, because more training data lowers every cross-entropy.
        sample_size = max(1, min(len(domain_sentences), len(general_indices), MAX_TRAINING_SENTENCES))
        general_sentences = [pool[index] for index in sample_evenly(general_indices, sample_size)]
        general_model = DomainLanguageModel(general_sentences or [""])
        domain_model = DomainLanguageModel(sample_evenly(domain_sentences, sample_size))
        held_out = pool[fold::2]
        scores[fold::2] = general_model.compute_cross_entropies(held_out) - domain_model.compute_cross_entropies(
            held_out
        )
    return scores


def _sample_tokens(sentences: Sequence[str]) -> list[int]:
    return [token for sentence in sample_by_stride(sentences, 5000) for token in _hash_tokens(sentence)]


def compute_text_similarities(reference: Sequence[str], candidates: Sequence[Sequence[str]]) -> list[float]:
    """Return the Bhattacharyya coefficient Σ √(p q) between the unigram distributions of two texts.

    Args:
        reference: The sentences to compare with.
        candidates: Texts, which are subsampled to an equal token count. Each gets one coefficient.
    """
    reference_tokens = _sample_tokens(reference)
    reference_counts = Counter(reference_tokens)
    tokens_by_candidate = [_sample_tokens(candidate) for candidate in candidates]
    sample_size = min(map(len, tokens_by_candidate))
    similarities = []
    for tokens in tokens_by_candidate:
        counts = Counter(sample_evenly(tokens, sample_size))
        similarities.append(
            sum(
                (reference_counts[token] * count / len(reference_tokens) / sample_size) ** 0.5
                for token, count in counts.items()
            )
        )
    return similarities
