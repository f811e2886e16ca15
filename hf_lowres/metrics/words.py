"""Word-level metrics: the rate of untranslated source words, and accuracy by training frequency."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import regex

from hf_lowres.text.alphabet import UNSPACED
from hf_lowres.text.normalise import normalize_nfc

# In a script without spaces, each letter counts as a word.
_WORD = regex.compile(rf"[\p{{L}}&&[{UNSPACED}]]\p{{M}}*|[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+", regex.VERSION1)
# The minimum training frequency of each bucket.
FREQUENCY_BUCKETS = {"never": 0, "1-9 times": 1, "10-99 times": 10, "100 times or more": 100}
_CHUNK_LINES = 10_000


def _count_text_words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(normalize_nfc(text).casefold()))


def count_words(texts: Iterable[Sequence[str]]) -> Counter[str]:
    """Count the case-folded words in `texts`, each of which is a sequence of lines."""
    counts: Counter[str] = Counter()
    for lines in texts:
        for start in range(0, len(lines), _CHUNK_LINES):
            # Segmenting each distinct whitespace-delimited token once is several times faster.
            for token, token_count in Counter(" ".join(lines[start : start + _CHUNK_LINES]).split()).items():
                counts.update({word: token_count * count for word, count in _count_text_words(token).items()})
    return counts


def compute_untranslated_word_rate(
    sources: Sequence[str], references: Sequence[str], hypotheses: Sequence[str]
) -> float:
    """Of the words of `sources` that are absent from `references`, return the fraction present in `hypotheses`."""
    untranslated_count = 0
    total_count = 0
    for source, reference, hypothesis in zip(sources, references, hypotheses, strict=True):
        translatable_words = _count_text_words(source).keys() - _count_text_words(reference).keys()
        untranslated_count += len(translatable_words & _count_text_words(hypothesis).keys())
        total_count += len(translatable_words)
    return untranslated_count / max(1, total_count)


def compute_accuracy_by_frequency(
    references: Sequence[str], hypotheses: Sequence[str], training_counts: Mapping[str, int]
) -> dict[str, dict[str, float]]:
    """Compute the recall of reference words, bucketed by their frequency in the training data.

    Args:
        references (`Sequence[str]`):
            Reference translations.
        hypotheses (`Sequence[str]`):
            Translations of one system.
        training_counts (`Mapping[str, int]`):
            The result of `count_words` for the training targets.

    Returns:
        `dict[str, dict[str, float]]`: For each non-empty bucket, the count of reference `words` and their `accuracy`.
    """
    lower_bounds = list(FREQUENCY_BUCKETS.values())
    total_counts: Counter[int] = Counter()
    match_counts: Counter[int] = Counter()
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        hypothesis_counts = _count_text_words(hypothesis)
        for word, count in _count_text_words(reference).items():
            bucket_index = bisect_right(lower_bounds, training_counts.get(word, 0)) - 1
            total_counts[bucket_index] += count
            match_counts[bucket_index] += min(count, hypothesis_counts[word])
    return {
        name: {"words": total_counts[index], "accuracy": match_counts[index] / total_counts[index]}
        for index, name in enumerate(FREQUENCY_BUCKETS)
        if total_counts[index]
    }
