"""Word dropout, masking and local shuffling of sources (Lample et al., 2018; Edunov et al., 2018)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hf_lowres.models.tokenization.subwords import WORD_START
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import uses_spaces


def create_word_splitter(
    tokenizer: TranslationTokenizer, split_subwords: bool
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Return a function that splits a text's token ids into those of each word.

    Args:
        tokenizer: Supplies the vocabulary.
        split_subwords: Whether each subword counts as a word.
    """
    ids = tokenizer.spec.vocabulary.ids
    is_word_start = np.full(max(ids.values()) + 1, split_subwords)
    is_word_start[[token_id for subword, token_id in ids.items() if subword.startswith(WORD_START)]] = True
    return lambda text_ids: np.split(text_ids, np.flatnonzero(is_word_start[text_ids[1:]]) + 1)


class Noise(NamedTuple):
    """A word-level noise model.

    Args:
        drop: The probability of deleting a word.
        mask: The probability of replacing a word with the mask token.
        shuffle: Words are sorted by their position plus U(0, `shuffle`).
    """

    drop: float
    mask: float
    shuffle: float

    def corrupt_words(self, words: list[np.ndarray], mask_id: int, generator: np.random.Generator) -> list[np.ndarray]:
        """Apply the noise. At least one word is kept.

        Args:
            words: The token ids of each word.
            mask_id: The token that replaces a masked word.
            generator: The source of randomness.
        """
        drop_draws, mask_draws, shuffle_draws = generator.random((3, len(words)))
        is_kept = (drop_draws >= self.drop) | (drop_draws == drop_draws.max())
        order = np.argsort(np.arange(len(words)) + self.shuffle * shuffle_draws, kind="stable")
        return [
            np.array([mask_id]) if mask_draws[index] < self.mask else words[index] for index in order if is_kept[index]
        ]

    def create_source_transform(
        self, tokenizer: TranslationTokenizer
    ) -> Callable[[np.ndarray, np.random.Generator], np.ndarray] | None:
        """Return a function that corrupts an encoded source but not its tags, or `None` if all rates are zero.

        In a language without spaces, each subword counts as a word.
        """
        if not any(self):
            return None
        mask_id = tokenizer.spec.vocabulary.unk_id
        split_words = create_word_splitter(tokenizer, not uses_spaces(tokenizer.direction.src))

        def corrupt_source(ids: np.ndarray, generator: np.random.Generator) -> np.ndarray:
            prefix, text_ids, suffix = tokenizer.split_source(ids)
            return np.concatenate([prefix, *self.corrupt_words(split_words(text_ids), mask_id, generator), suffix])

        return corrupt_source


DEFAULT_NOISE = Noise(0.1, 0.1, 3.0)
