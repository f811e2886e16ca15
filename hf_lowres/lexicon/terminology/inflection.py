"""Matching a term in a sentence regardless of case, inflection, clitics and compounding."""

import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache

import regex
import snowballstemmer

from hf_lowres.text.languages import get_base_language, get_english_name, uses_spaces
from hf_lowres.text.placeholders import remove_placeholders

_COMPOUNDING_LANGUAGES = {"af", "da", "de", "et", "fi", "hu", "is", "nb", "nl", "nn", "no", "sv"}
# Languages without inflectional suffixes, in which only an exact match counts.
_ISOLATING_LANGUAGES = {"vi", "yo"}
# For each language, patterns of the proclitics and enclitics that are written as part of a word.
CLITICS = {
    "ar": ("[وف]?(?:[بك]?ال|لل|[بلك])?", "(?:ات|ين|ون|ها|هم|ه|نا|ي)?"),
    "he": ("ו?ש?[בכלמ]?ה?", "(?:ים|ות)?"),
    "ko": (
        "",
        "들?(?:에게|에서|으?로서?|부터|까지|처럼|보다|[이가은는을를의에와과도만])?[은는도의]?(?:입니다|이?다|이?며)?",
    ),
}
_WORD = regex.compile(r"[\p{L}\p{M}]+|\p{N}+")
_FINAL_VOWEL = regex.compile(r"(?<=...)[aeiouyаеиоыья]$")
_MIN_STEM_LENGTH = 3
_MAX_SUFFIX_LENGTH = 3


def is_case_sensitive(term: str) -> bool:
    """Test whether a word of `term` has an uppercase letter after its first character, as in WHO, pH or iPhone."""
    return any(word[1:] != word[1:].lower() for word in _WORD.findall(term))


def fold_text(text: str, language: str) -> str:
    """Apply NFKC, apostrophe normalization and casefolding, with the Turkic dotted and dotless i."""
    text = unicodedata.normalize("NFKC", text).replace("’", "'")
    if get_base_language(language) in ("tr", "az"):
        text = text.replace("I", "ı").replace("İ", "i")
    return text.casefold()


@cache
def _load_stemmer(language: str) -> Callable[[str], str] | None:
    name = "serbian" if get_base_language(language) in ("bs", "hr") else get_english_name(language).split()[0].lower()
    return lru_cache(1 << 16)(snowballstemmer.stemmer(name).stemWord) if name in snowballstemmer.algorithms() else None


def stem_word(word: str, language: str) -> str:
    """Fold `word`, and stem it if Snowball supports `language`."""
    stemmer = _load_stemmer(get_base_language(language))
    folded_word = fold_text(word, language)
    return stemmer(folded_word) if stemmer else folded_word


def _is_inflected_form(lemma: str, candidate: str, language: str) -> bool:
    if lemma == candidate or not lemma[0].isalpha() or language in _ISOLATING_LANGUAGES:
        return lemma == candidate
    if language in CLITICS and regex.fullmatch(regex.escape(lemma).join(CLITICS[language]), candidate):
        return True
    root = _FINAL_VOWEL.sub("", lemma)
    stemmer = _load_stemmer(language)
    if not stemmer:
        suffix = candidate.removeprefix(root)
        has_short_suffix = suffix != candidate and len(suffix) <= _MAX_SUFFIX_LENGTH
        return language not in CLITICS and len(lemma) >= _MIN_STEM_LENGTH and has_short_suffix
    # A stemmer can return different stems for two forms of one word.
    stems = {stemmer(lemma), lemma, root}
    candidate_stem = stemmer(candidate)
    if candidate_stem in stems:
        return True
    if language not in _COMPOUNDING_LANGUAGES or len(lemma) < _MIN_STEM_LENGTH:
        return False
    if any(candidate_stem.endswith(stem) for stem in stems if len(stem) >= len(root)):
        return True
    is_compound_modifier = candidate.startswith(lemma) and len(candidate) > len(lemma) + _MIN_STEM_LENGTH
    return len(lemma) > _MIN_STEM_LENGTH and (is_compound_modifier or candidate.endswith(lemma))


def contains_term(term: str, sentence: str, language: str) -> bool:
    """Test whether `sentence` contains `term` or an inflected form of it, outside placeholders and URLs."""
    if remove_placeholders(term) == term:
        sentence = remove_placeholders(sentence)
    folded_term = fold_text(term, language)
    folded_sentence = fold_text(sentence, language)
    if not uses_spaces(language):
        return "".join(folded_term.split()) in "".join(folded_sentence.split())
    term_words = _WORD.findall(folded_term)
    if not term_words or term[-1] in "+#":
        return term in sentence
    is_heading = term.isupper() and " " in term
    if not (is_heading or all(word in sentence for word in _WORD.findall(term) if is_case_sensitive(word))):
        return False
    sentence_words = _WORD.findall(folded_sentence)
    plural_suffix = "s" if is_case_sensitive(term) else ""
    base_language = get_base_language(language)
    for start in range(len(sentence_words) - len(term_words) + 1):
        window = sentence_words[start : start + len(term_words)]
        if all(
            candidate == lemma + plural_suffix or _is_inflected_form(lemma, candidate, base_language)
            for lemma, candidate in zip(term_words, window, strict=True)
        ):
            return True
    return False
