"""Applying a model's word lists: rare words and anchors are replaced before decoding, untranslated words after."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.search import (
    DEFAULT_OPTIONS,
    Decoder,
    ProgressCallback,
    SearchOptions,
    Wrapper,
    ignore_progress,
)
from hf_lowres.models.manifest import ANCHORS_FILE, DICTIONARY_FILE, GLOSSARY_FILE, RARE_WORDS_FILE, Manifest
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction

if TYPE_CHECKING:
    from hf_lowres.lexicon.dictionaries.anchors import Anchors
    from hf_lowres.lexicon.terminology.glossary import Glossary


def load_word_list(manifest: Manifest, name: str, direction: Direction) -> "Glossary | None":
    """Load the word list `name` from `manifest`, oriented for `direction`, or return `None` if it has none."""
    if name not in manifest.parts:
        return None
    # Imported lazily: the corpus readers take longer to import than a sentence takes to translate.
    from hf_lowres.lexicon.terminology.glossary import Glossary

    return Glossary.from_parts(manifest.parts, name, direction)


def load_anchors(manifest: Manifest, direction: Direction) -> "Anchors | None":
    """Load the anchor dictionary from `manifest`, oriented for `direction`, or return `None` if it has none."""
    if ANCHORS_FILE not in manifest.parts:
        return None
    from hf_lowres.lexicon.dictionaries.anchors import Anchors

    return Anchors.from_bytes(manifest.parts[ANCHORS_FILE], ANCHORS_FILE, direction)


def preprocess_sources(sentences: Sequence[str], tokenizer: TranslationTokenizer) -> Sequence[str]:
    """Apply to `sentences` the replacements that `WordListSearch` makes for the model of `tokenizer`."""
    manifest = tokenizer.spec.manifest
    rare_words = load_word_list(manifest, RARE_WORDS_FILE, tokenizer.direction)
    anchors = load_anchors(manifest, tokenizer.direction)
    if not (rare_words or anchors):
        return sentences
    return _replace_source_words(
        sentences, rare_words, anchors, load_word_list(manifest, GLOSSARY_FILE, tokenizer.direction)
    )


def _replace_source_words(
    sentences: Sequence[str], rare_words: "Glossary | None", anchors: "Anchors | None", glossary: "Glossary | None"
) -> Sequence[str]:
    if rare_words:
        from hf_lowres.lexicon.terminology.rare_words import replace_rare_words

        sentences = [replace_rare_words(sentence, rare_words, glossary) for sentence in sentences]
    return [anchors.apply(sentence, glossary) for sentence in sentences] if anchors else sentences


class WordListSearch(Wrapper):
    """Applies the word lists in `manifest` around the decoder `search`, without changing the terms of `glossary`."""

    def __init__(self, search: Decoder, manifest: Manifest, glossary: "Glossary | None") -> None:
        super().__init__(search)
        self._rare_words = load_word_list(manifest, RARE_WORDS_FILE, self.direction)
        self._dictionary = load_word_list(manifest, DICTIONARY_FILE, self.direction)
        self._anchors = load_anchors(manifest, self.direction)
        self._glossary = glossary

    def translate(
        self,
        sentences: Sequence[str],
        options: SearchOptions = DEFAULT_OPTIONS,
        advance: ProgressCallback = ignore_progress,
    ) -> list[list[Candidate]]:
        from hf_lowres.lexicon.terminology.untranslated_words import replace_untranslated_words

        sources = _replace_source_words(sentences, self._rare_words, None, self._glossary)
        self._events["rare_words"] += sum(map(str.__ne__, sentences, sources))
        results = self.inner.translate(
            _replace_source_words(sources, None, self._anchors, self._glossary), options, advance
        )
        if not self._dictionary:
            return results
        for source, candidates in zip(sources, results, strict=True):
            best_text = candidates[0].text
            candidates[:] = [
                candidate._replace(
                    text=replace_untranslated_words(source, candidate.text, self._dictionary, self._glossary)
                )
                for candidate in candidates
            ]
            self._events["dictionary"] += candidates[0].text != best_text
        return results
