"""Selection of dictionary entries as training pairs."""

import numpy as np

from hf_lowres.corpus.splits import Splits
from hf_lowres.corpus.table import Corpus
from hf_lowres.lexicon.dictionaries.anchors import normalize_phrases
from hf_lowres.lexicon.words import split_words
from hf_lowres.text.alphabet import sample_by_stride

_MAX_TEXT_SENTENCES = 100_000


def select_dictionary_pairs(pairs: Corpus, splits: Splits) -> Corpus:
    """Select at most `len(pairs)` dictionary entries that do not overlap dev or test.

    Entries whose words occur in the data of both languages have priority. Ties are broken in favor of entries whose
    two sides differ, and then by ascending source word frequency.

    Args:
        pairs: Training pairs that the entries are added to.
        splits: The run's data. `splits.dictionary` must be set.
    """
    assert splits.dictionary
    entries, _ = splits.without_leaks(splits.dictionary)
    if len(entries) <= len(pairs):
        return entries

    min_word_counts = []
    for language, sentences, entry_texts in zip(pairs.direction, pairs.sides, entries.sides, strict=True):
        parallel_sample = sample_by_stride(sentences, _MAX_TEXT_SENTENCES)
        monolingual_sample = sample_by_stride(splits.get_monolingual_text(language), _MAX_TEXT_SENTENCES)
        text = split_words([*parallel_sample, *monolingual_sample], language)
        word_counts = text.count_words()
        phrases = normalize_phrases(entry_texts, language, text.segmentation)
        min_word_counts.append(
            np.array([min(word_counts.get(word, 0) for word in phrase.split(" ")) for phrase in phrases])
        )

    source_counts, target_counts = min_word_counts
    unseen_side_counts = (source_counts == 0).astype(int) + (target_counts == 0)
    is_copy = np.array([source.casefold() == target.casefold() for source, target in zip(*entries.sides, strict=True)])
    order = np.lexsort((source_counts, is_copy, unseen_side_counts))
    return entries.take(np.sort(order[: len(pairs)]))
