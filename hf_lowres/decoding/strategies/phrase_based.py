"""Translating with a phrase-based model."""

import math
from collections import Counter
from collections.abc import Sequence

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.checks.masking import MaskedSentence, Span
from hf_lowres.decoding.search import DEFAULT_OPTIONS, ProgressCallback, SearchOptions, ignore_progress
from hf_lowres.lexicon.smt.phrase_model import PhraseModel
from hf_lowres.text.placeholders import find_protected_spans


class PhraseSearch:
    """The `Decoder` of a phrase-based model. It copies protected spans, and translates each fragment between them.

    The model copies out-of-vocabulary words and has no probabilities. Its confidence is the fraction of source words
    that it did not copy.

    Args:
        model: The phrase table and language model.
        beam: The beam size.
        guards: Whether `Translator` splits lines into sentences.
    """

    def __init__(self, model: PhraseModel, beam: int, guards: bool) -> None:
        self._model = model
        self._beam = beam
        self.direction = model.direction
        self.guards = guards
        self.events = Counter[str]()

    def translate(
        self,
        sentences: Sequence[str],
        options: SearchOptions = DEFAULT_OPTIONS,
        advance: ProgressCallback = ignore_progress,
    ) -> list[list[Candidate]]:
        attempts = []
        for sentence in sentences:
            spans = [Span(*span.span(), span[0]) for span in find_protected_spans(sentence)]
            attempts.append(MaskedSentence(sentence, spans).create_piecewise_attempt())
        texts = list(dict.fromkeys(text for attempt in attempts for text in attempt.texts))
        translated = dict(zip(texts, self._model.translate(texts, self._beam), strict=True))
        results = []
        for sentence, attempt in zip(sentences, attempts, strict=True):
            assert attempt.assemble
            translation = attempt.assemble([translated[text] for text in attempt.texts]) or ""
            source_words = set(sentence.split())
            confidence = len(source_words - set(translation.split())) / len(source_words)
            results.append([Candidate(translation, math.log(confidence) if confidence else -math.inf)])
        advance(len(sentences))
        return results
