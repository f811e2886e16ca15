"""Truecasing and detokenization of casefolded words, learned from monolingual data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hf_lowres.lexicon.words import TokenizedText

# The weight of a sentence-initial occurrence, whose casing is uninformative.
_SENTENCE_INITIAL_WEIGHT = 0.01
# Maps the attributes of `Detokenizer` to their keys in saved models.
_STORED_KEYS = {
    "written": "written",
    "joins_left": "joins_left",
    "joins_right": "joins_right",
    "capitalizes_sentences": "opens_with_capital",
}


class SurfaceForm(NamedTuple):
    """A token's text, and whether it attaches to the previous or the next token without a space."""

    text: str
    joins_left: bool = False
    joins_right: bool = False


@dataclass(frozen=True)
class Detokenizer:
    """The casing and spacing conventions of a corpus. The lists are indexed by word id.

    Args:
        written: Each word's most frequent surface form.
        joins_left: Whether each word usually has no space before it.
        joins_right: Whether each word usually has no space after it.
        capitalizes_sentences: Whether most sentences begin with an uppercase letter.
    """

    written: list[str]
    joins_left: list[bool]
    joins_right: list[bool]
    capitalizes_sentences: bool

    @classmethod
    def from_words(cls, text: TokenizedText) -> "Detokenizer":
        """Estimate the conventions of `text` by majority vote."""
        form_weights: dict[tuple[int, str], float] = defaultdict(int)
        is_initial = np.diff(text.sentence_indices, prepend=-1) > 0
        capitalized_count = 0
        tokens = zip(
            text.ids.tolist(), text.sentence_indices.tolist(), text.spans.tolist(), is_initial.tolist(), strict=True
        )
        for word_id, sentence_index, (start, end), is_first_token in tokens:
            surface_form = text.texts[sentence_index][start:end]
            form_weights[word_id, surface_form] += _SENTENCE_INITIAL_WEIGHT if is_first_token else 1
            if is_first_token and surface_form[0].isupper():
                capitalized_count += 1
        # In ascending order of weight, so each word's best form overwrites the others.
        best_forms = dict(sorted(form_weights, key=form_weights.__getitem__))
        is_joined = text.spans[1:, 0] == text.spans[:-1, 1]
        is_punctuation = text.get_punctuation_mask()

        def is_usually_joined(word_ids: np.ndarray, neighbor_ids: np.ndarray) -> list[bool]:
            # A missing space next to a punctuation mark is attributed to the mark, not to the word.
            is_counted = ~is_initial[1:] & ~is_punctuation[neighbor_ids]
            return (np.bincount(word_ids[is_counted], 2 * is_joined[is_counted] - 1, len(best_forms)) > 0).tolist()

        joins_left = is_usually_joined(text.ids[1:], text.ids[:-1])
        joins_right = is_usually_joined(text.ids[:-1], text.ids[1:])
        # In a script with spaces, only punctuation attaches to the left: in l'eau, the join is attributed to l'.
        if 2 * is_joined.sum() < len(text.ids):
            joins_left = (np.array(joins_left) & is_punctuation).tolist()
        surface_forms = [best_forms[word_id] for word_id in range(len(best_forms))]
        return cls(surface_forms, joins_left, joins_right, 2 * capitalized_count > int(is_initial.sum()))

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, attribute) for attribute, key in _STORED_KEYS.items()}

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> "Detokenizer":
        return cls(**{attribute: state[key] for attribute, key in _STORED_KEYS.items()})

    def detokenize(self, words: Sequence[int | SurfaceForm], capitalize: bool) -> str:
        """Join tokens into text.

        Args:
            words: Word ids, or surface forms for tokens outside the vocabulary.
            capitalize: Whether to capitalize the first letter, provided that the corpus capitalizes sentences.
        """
        parts = []
        previous_joins_right = True
        for word in words:
            if isinstance(word, int):
                word = SurfaceForm(self.written[word], self.joins_left[word], self.joins_right[word])
            if not (previous_joins_right or word.joins_left):
                parts.append(" ")
            parts.append(word.text)
            previous_joins_right = word.joins_right
        text = "".join(parts)
        return text[:1].title() + text[1:] if capitalize and self.capitalizes_sentences else text
