"""Document-level decoding: translating consecutive sentences as one segment, and splitting the output by sentence."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.search import DEFAULT_OPTIONS, Decoder, ProgressCallback, SearchOptions
from hf_lowres.text.normalise import has_letters
from hf_lowres.text.placeholders import keeps_placeholders
from hf_lowres.text.resolutions import SENTENCE_BREAK, split_evenly, split_into_windows

SEPARATOR = f" {SENTENCE_BREAK} "


def join_sentences(sentences: Sequence[str]) -> str:
    """Join `sentences` into one model input, with the sentence break marker between them."""
    return SEPARATOR.join(sentences)


def translate_in_context(
    decoder: Decoder,
    sentences: Sequence[str],
    documents: Sequence[range],
    window: int,
    events: Counter[str],
    advance: ProgressCallback,
    options: SearchOptions = DEFAULT_OPTIONS,
) -> list[list[Candidate]]:
    """Translate documents in segments, and return the candidates of each sentence.

    A segment whose translation is flagged, or lacks a sentence or a placeholder, is halved and translated again.

    Args:
        decoder: Translates the segments.
        sentences: The sentences of all documents.
        documents: The indices into `sentences` of each document.
        window: The maximum length of a segment, in characters.
        events: Receives the counts `stretches` and `stretches_retried` of the first round.
        advance: Called with the number of sentences that each round finishes.
        options: Passed to `decoder`.
    """
    # A sentence that contains the break marker counts as a full window, so it is translated by itself.
    lengths = (len(text) + len(SEPARATOR) + (window if SENTENCE_BREAK in text else 0) for text in sentences)
    offsets = [0, *accumulate(lengths)]

    def fits_window(segment: range) -> bool:
        return offsets[segment.stop] - offsets[segment.start] <= window + len(SEPARATOR)

    pending = [segment for document in documents for segment in split_into_windows(document, fits_window)]
    results: dict[int, list[Candidate]] = {}
    is_first_round = True
    while pending:
        texts = [join_sentences(sentences[segment.start : segment.stop]) for segment in pending]
        unique_texts = list(dict.fromkeys(texts))
        candidates_by_text = dict(zip(unique_texts, decoder.translate(unique_texts, options), strict=True))
        failed = []
        for segment, text in zip(pending, texts, strict=True):
            candidates = candidates_by_text[text]
            splits = (_split_candidate(sentences[segment.start : segment.stop], candidate) for candidate in candidates)
            if len(segment) == 1:
                results[segment.start] = candidates
            elif best_split := next(splits):
                n_best_lists = map(list, zip(best_split, *filter(None, splits), strict=True))
                results.update(zip(segment, n_best_lists, strict=True))
            else:
                failed.append(segment)
        if is_first_round:
            events.update(stretches=sum(len(segment) > 1 for segment in pending), stretches_retried=len(failed))
        advance(sum(map(len, pending)) - sum(map(len, failed)))
        pending = [half for segment in failed for half in split_evenly(segment, 2)]
        is_first_round = False
    return [results[index] for index in range(len(sentences))]


def _split_candidate(sentences: Sequence[str], candidate: Candidate) -> list[Candidate] | None:
    """Return a candidate for each of `sentences`, or `None` if `candidate` does not split into valid ones."""
    texts = [text.strip() for text in candidate.text.split(SENTENCE_BREAK)]
    if candidate.flags or len(texts) != len(sentences) or not all(map(_is_plausible_translation, sentences, texts)):
        return None
    return [candidate._replace(text=text) for text in texts]


def _is_plausible_translation(sentence: str, translation: str) -> bool:
    return has_letters(translation) and keeps_placeholders(sentence, translation)
