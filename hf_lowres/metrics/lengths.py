"""BLEU by source length."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from hf_lowres.corpus.table import Corpus
from hf_lowres.metrics.scores import compute_score
from hf_lowres.text.languages import uses_spaces

# The minimum word count of each bucket.
_SENTENCE_LENGTH_BUCKETS = {"1-9 words": 0, "10-14 words": 10, "15-29 words": 15, "30 words or more": 30}


def compute_bucketed_bleu(
    buckets: Mapping[str, int],
    lengths: Iterable[int],
    hypotheses: Sequence[str],
    references: Sequence[str],
    tgt: str,
    count_key: str,
) -> dict[str, dict[str, float]]:
    """Compute corpus-level BLEU for each non-empty length bucket.

    Args:
        buckets (`Mapping[str, int]`):
            Minimum length of each bucket, by name.
        lengths (`Iterable[int]`):
            Length of each segment.
        hypotheses (`Sequence[str]`):
            Translation of each segment.
        references (`Sequence[str]`):
            Reference of each segment.
        tgt (`str`):
            Target language, which selects the BLEU tokenizer.
        count_key (`str`):
            Key of the segment count in the result.

    Returns:
        `dict[str, dict[str, float]]`: By bucket name, the segment count and `bleu`.
    """
    indices_by_bucket = defaultdict(list)
    for index, length in enumerate(lengths):
        bucket = max((name for name in buckets if buckets[name] <= length), key=buckets.__getitem__)
        indices_by_bucket[bucket].append(index)
    scores = {}
    for bucket in buckets:
        if indices := indices_by_bucket[bucket]:
            bucket_hypotheses = [hypotheses[index] for index in indices]
            bucket_references = [references[index] for index in indices]
            bleu = compute_score("bleu", bucket_hypotheses, bucket_references, tgt)
            scores[bucket] = {count_key: len(indices), "bleu": bleu}
    return scores


def compute_bleu_by_sentence_length(test: Corpus, hypotheses: Sequence[str]) -> dict[str, dict[str, float]]:
    """Score `hypotheses` by the source word count in `test`. Without spaces, two characters count as a word."""
    has_spaces = uses_spaces(test.direction.src)
    lengths = (len(source.split()) if has_spaces else len(source) // 2 for source in test.sources)
    return compute_bucketed_bleu(
        _SENTENCE_LENGTH_BUCKETS, lengths, hypotheses, test.targets, test.direction.tgt, "pairs"
    )
