"""Anchoring: replacing source words with dictionary translations to align two languages (Duan et al., 2020)."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, product

import numpy as np

from hf_lowres.lexicon.smt.detokenization import Detokenizer
from hf_lowres.lexicon.terminology.glossary import Glossary, replace_spans, split_alternatives
from hf_lowres.lexicon.terminology.rare_words import exclude_glossary_terms
from hf_lowres.lexicon.words import TokenizedText, WordSegmentation, normalize_word, split_words
from hf_lowres.text.languages import Direction

_BRACKETED_NOTE = re.compile(r"\s*[(\[{][^()\[\]{}]*[)\]}]")


def expand_entries(dictionary: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Remove bracketed notes, and return one entry for each combination of source and target alternatives."""
    entries: list[tuple[str, str]] = []
    for entry in dictionary:
        sources, targets = (split_alternatives(_BRACKETED_NOTE.sub("", side).strip()) for side in entry)
        entries.extend(product(sources, targets))
    return entries


def normalize_phrases(texts: Sequence[str], language: str, segmentation: WordSegmentation) -> list[str]:
    """Tokenize each text with `segmentation`, and return it in the format of `TokenizedText.get_phrase`."""
    words = split_words(texts, language, segmentation)
    return [words.get_phrase(start, stop - 1) for start, stop in pairwise(words.bounds.tolist())]


def count_translations(
    dictionary: Sequence[tuple[str, str]], target_language: str, target_text: TokenizedText
) -> dict[str, dict[str, int]]:
    """Estimate the frequency of each translation as the count of its rarest word.

    Args:
        dictionary: `(source, target)` entries.
        target_language: The language code of the targets.
        target_text: The monolingual data in which words are counted.

    Returns:
        For each normalized source, the count of each normalized translation. A translation with count 0 keeps its
        original spelling, joined with no-break spaces.
    """
    word_counts = target_text.count_words()
    phrases = normalize_phrases([target for _, target in dictionary], target_language, target_text.segmentation)
    counts_by_source: dict[str, dict[str, int]] = {}
    for (source, target), phrase in zip(dictionary, phrases, strict=True):
        count = min(word_counts.get(word, 0) for word in phrase.split(" "))
        translation = phrase if count else "\xa0".join(target.split())
        counts_by_source.setdefault(normalize_word(source), {})[translation] = count
    return counts_by_source


@dataclass(frozen=True)
class Anchors:
    """The word replacements of an anchored model.

    Args:
        words: Each source word's replacement.
        raw: Whether the model is also trained on monolingual data without replacements.
    """

    words: Glossary
    raw: bool

    @classmethod
    def from_dictionary(
        cls, dictionary: Sequence[tuple[str, str]], direction: Direction, target_text: TokenizedText, raw: bool
    ) -> "Anchors":
        """Select each source word's most frequent translation, and skip words whose translations never occur.

        Args:
            dictionary: `(source, target)` entries.
            direction: The languages of `dictionary`.
            target_text: Monolingual target data, which provides the frequencies and surface forms.
            raw: See `Anchors`.
        """
        detokenizer = Detokenizer.from_words(target_text)
        word_ids = {word: index for index, word in enumerate(target_text.vocabulary)}
        entries = []
        for source, counts in count_translations(dictionary, direction.tgt, target_text).items():
            translation = max(counts, key=counts.__getitem__)
            if counts[translation]:
                translation_ids = [word_ids[word] for word in translation.split(" ")]
                entries.append((source, detokenizer.detokenize(translation_ids, capitalize=False)))
        return cls(Glossary(direction, entries), raw)

    def to_bytes(self) -> bytes:
        return json.dumps(json.loads(self.words.to_bytes()) | {"raw": self.raw}, ensure_ascii=False).encode()

    @staticmethod
    @lru_cache(4)
    def from_bytes(content: bytes, name: str, direction: Direction) -> "Anchors | None":
        """Parse the `content` of the file `name`. Return `None` if it has no entries for `direction`."""
        words = Glossary.from_parts({name: content}, name, direction)
        return Anchors(words, bool(json.loads(content).get("raw"))) if words else None

    def apply(self, sentence: str, glossary: Glossary | None = None) -> str:
        """Replace the anchor words of `sentence`, except those inside a term of `glossary`."""
        replacements = []
        for term in exclude_glossary_terms(self.words.find_terms(sentence), glossary, sentence):
            text = term.targets[0]
            if term.start == 0 and not sentence[0].islower():
                text = text[0].title() + text[1:]
            # In a source script without spaces, adjacent replacements need a separator.
            if sentence[: term.start][-1:].isalnum():
                text = " " + text
            if sentence[term.end :][:1].isalnum():
                text += " "
            replacements.append((term.start, term.end, text))
        return replace_spans(sentence, replacements).replace("  ", " ")

    def compute_coverage(self, text: TokenizedText) -> float:
        """Return the fraction of the words of `text`, excluding punctuation, that `apply` replaces."""
        is_covered = np.zeros(len(text.ids), bool)
        for sentence, (start, stop) in zip(text.texts, pairwise(text.bounds.tolist()), strict=True):
            offsets = text.spans[start:stop, 0]
            for term in self.words.find_terms(sentence):
                is_covered[start:stop] |= (offsets >= term.start) & (offsets < term.end)
        return float(is_covered[~text.get_punctuation_mask()[text.ids]].mean())
