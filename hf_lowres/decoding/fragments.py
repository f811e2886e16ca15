"""Fitting the translation of a part of a sentence into the whole."""

import unicodedata

import regex

from hf_lowres.models.vocabulary import Vocabulary

_FIRST_WORD = regex.compile(r"^\W*(\p{Lu}[\p{Ll}\p{M}]+)(?!\w)")
_FIRST_CHARACTER = regex.compile(r"[\p{L}\p{N}]")
_FINAL_PUNCTUATION = regex.compile(r"\p{Terminal_Punctuation}\W{0,3}$")
_CLAUSE_MARKS = tuple(",;:，；：、،؛")
_PERIODS = ".。"


def adapt_fragment(source: str, translation: str, vocabulary: Vocabulary) -> str:
    """Undo the capital and the period that a model adds because it takes `source` for a sentence.

    A word keeps its capital if the source has it too, or if it has fewer subwords so, as a German noun does.
    """
    source_start, word = _FIRST_CHARACTER.search(source), _FIRST_WORD.match(translation)
    if word and source_start and source_start[0].islower() and word[1] not in source:
        capitalized_ids, lowercase_ids = vocabulary.encode([word[1], word[1].lower()], target=True)
        if len(lowercase_ids) <= len(capitalized_ids):
            translation = translation.replace(word[1], word[1].lower(), 1)
    if source.endswith(_CLAUSE_MARKS):
        if not translation.endswith(_CLAUSE_MARKS):
            translation = translation.rstrip(_PERIODS) + unicodedata.normalize("NFKC", source[-1]).replace("、", ",")
    elif not _FINAL_PUNCTUATION.search(source[-4:]):
        translation = translation.rstrip(_PERIODS) or translation
    return translation
