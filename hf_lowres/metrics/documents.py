"""Document-level metrics: BLEU, BLEU by document length, and lexical translation consistency."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from hf_lowres.corpus.table import Corpus, find_document_segments
from hf_lowres.lexicon.alignment import align
from hf_lowres.lexicon.terminology.inflection import stem_word
from hf_lowres.lexicon.terminology.inline_terms import find_frequent_words
from hf_lowres.metrics.lengths import compute_bucketed_bleu
from hf_lowres.metrics.scores import compute_score

# The minimum sentence count of each bucket.
DOCUMENT_LENGTH_BUCKETS = {"1-4 sentences": 1, "5-14 sentences": 5, "15-49 sentences": 15, "50 sentences or more": 50}
_MAX_ALIGNED_PAIRS = 10_000


def join_documents(test: Corpus, sentences: Sequence[str]) -> list[str]:
    """Concatenate `sentences`, one for each row of `test`, into one string per document segment."""
    segments = find_document_segments(test.compute_continuation_mask())
    return [" ".join(sentences[segment.start : segment.stop]) for segment in segments]


def compute_lexical_consistency(test: Corpus, hypotheses: Sequence[str]) -> dict[str, Any]:
    """Compute the lexical translation consistency ratio (Lyu et al., 2021).

    It is the fraction of the pairs of occurrences of a source word in one document that have the same translation.
    The most frequent words are excluded, and a word's translation is the stem of the word that it aligns with.

    Args:
        test (`Corpus`):
            Test pairs with document ids.
        hypotheses (`Sequence[str]`):
            Translation of each source sentence.

    Returns:
        `dict[str, Any]`: The ratio under the key `consistency`, or an empty dictionary if no word is repeated.
    """
    sources = test.sources[:_MAX_ALIGNED_PAIRS]
    hypotheses = list(hypotheses[:_MAX_ALIGNED_PAIRS])
    # The references are only additional training data for the aligner.
    alignment = align(sources * 2, hypotheses + test.targets[:_MAX_ALIGNED_PAIRS], test.direction)
    frequent_words = find_frequent_words(alignment.source)
    stem_counts: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    for row, (source, document_index) in enumerate(zip(sources, test.get_document_indices().tolist(), strict=False)):
        if document_index < 0:
            continue
        for link in {link.source.start: link for link in alignment[row]}.values():
            word = source[link.source].casefold()
            if word not in frequent_words and len(word) > 1 and word[0].isalpha():
                stem_counts[document_index, word][stem_word(hypotheses[row][link.target], test.direction.tgt)] += 1
    consistent_pair_count = sum(count * (count - 1) for counts in stem_counts.values() for count in counts.values())
    pair_count = sum(counts.total() * (counts.total() - 1) for counts in stem_counts.values())
    return {"consistency": consistent_pair_count / pair_count} if pair_count else {}


def compute_document_scores(test: Corpus, hypotheses: Sequence[str]) -> dict[str, Any]:
    """Return `document_bleu`, `by_length` and `consistency` for the sentence-level `hypotheses` of `test`."""
    documents = join_documents(test, hypotheses)
    references = join_documents(test, test.targets)
    tgt = test.direction.tgt
    lengths = map(len, find_document_segments(test.compute_continuation_mask()))
    by_length = compute_bucketed_bleu(DOCUMENT_LENGTH_BUCKETS, lengths, documents, references, tgt, "documents")
    scores = {"document_bleu": compute_score("bleu", documents, references, tgt), "by_length": by_length}
    return scores | compute_lexical_consistency(test, hypotheses)


def format_document_scores(scores: dict[str, Any]) -> str:
    """Format the document-level metrics among a system's `scores` as one line."""
    templates = {"document_bleu": "BLEU {:.1f}", "consistency": "{:.1%} of repeated words translated consistently"}
    templates |= {name: name.upper() + " {:.1f}" for name in ("tc", "cp", "pt", "tcp")}
    return ", ".join(template.format(scores[name]) for name, template in templates.items() if name in scores)
