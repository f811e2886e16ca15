"""Diagnostic metrics of a system's output, in addition to chrF and BLEU."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from hf_lowres.corpus.table import Corpus
from hf_lowres.lexicon.terminology.glossary import Glossary
from hf_lowres.metrics.documents import compute_document_scores
from hf_lowres.metrics.domains import compute_domain_scores
from hf_lowres.metrics.lengths import compute_bleu_by_sentence_length
from hf_lowres.metrics.off_target import compute_off_target_rates, sample_texts_by_language
from hf_lowres.metrics.words import compute_accuracy_by_frequency, compute_untranslated_word_rate, count_words
from hf_lowres.text.copy_detection import CopyDetector
from hf_lowres.text.identification import LanguageIdentifier, train_identifier

# The rates that are computed for every system, with their column titles.
RATE_TITLES = {"off_target": "off target", "copy_rate": "copied", "untranslated_words": "words left"}


class Diagnostics:
    """Computes off-target, copy and untranslated-word rates, and score breakdowns.

    Args:
        tests (`Iterable[Corpus]`):
            Test sets. The language identifier is trained on these and on `training`.
        known_identifiers (`Iterable[LanguageIdentifier | None]`):
            Existing identifiers, of which the first supplies any other languages.
        training (`Sequence[Corpus]`, *optional*):
            Training corpora, which also provide the word frequencies.
        glossary (`Glossary`, *optional*):
            Glossary for the term accuracy.
    """

    def __init__(
        self,
        tests: Iterable[Corpus],
        known_identifiers: Iterable[LanguageIdentifier | None],
        training: Sequence[Corpus] = (),
        glossary: Glossary | None = None,
    ) -> None:
        self._identifier = train_identifier(sample_texts_by_language([*training, *tests]), known_identifiers)
        self._glossary = glossary
        sides = [side for corpus in training for side in zip(corpus.direction, corpus.sides, strict=True)]
        self._get_word_counts = cache(lambda tgt: count_words(texts for code, texts in sides if code == tgt))

    def compute_metrics(self, test: Corpus, hypotheses: Sequence[str]) -> dict[str, Any]:
        """Return the metrics that apply to `test`, for the `hypotheses` of one system."""
        sources, references = test.sources, test.targets
        metrics = compute_off_target_rates(hypotheses, test.direction, self._identifier)
        metrics["copy_rate"] = float(CopyDetector(sources, references).find_copies(sources, hypotheses).mean())
        metrics["untranslated_words"] = compute_untranslated_word_rate(sources, references, hypotheses)
        metrics["by_sentence_length"] = compute_bleu_by_sentence_length(test, hypotheses)
        if len(test.list_domains()) > 1:
            metrics["by_domain"] = compute_domain_scores(test, hypotheses)
        if word_counts := self._get_word_counts(test.direction.tgt):
            metrics["by_frequency"] = compute_accuracy_by_frequency(references, hypotheses, word_counts)
        if test.has_documents:
            metrics |= compute_document_scores(test, hypotheses)
        if self._glossary and self._glossary.direction == test.direction:
            metrics |= self._glossary.compute_term_accuracy(test, hypotheses)
        return metrics
