"""Abbreviations whose period does not end a sentence, beyond those that sentencex knows."""

import regex

from hf_lowres.text.languages import get_base_language

# These qualify what follows them, so they almost never stand last in a sentence.
_COMMON = "max min approx ca cf vs incl resp fig tab ref tel art vol chap"
_BY_LANGUAGE = {
    "en": "avg excl est esp appt dept govt misc orig temp std qty num pref prev req spec alt abs env ext int rel",
    "de": "bzw inkl exkl zzgl abzgl ggf evtl vgl bzgl gem sog mind nr abs abb kap allg tägl monatl durchschn",
    "fr": "env av apr ex chap réf tél moy éd",
    "es": "aprox máx mín núm pág ej",
    "it": "pag es sig",
    "nl": "bijv evt excl blz nr",
    "pt": "aprox máx mín pág ex",
}
# Also units or common words: a period after them ends a sentence unless a number follows.
_ONLY_BEFORE_NUMBERS = {"art", "fig", "tab", "ref", "tel", "vol", "chap", "no", "nos", "p", "pp", "para", "sec"}
_LAST_WORD = regex.compile(r"(?r)(?<![\p{L}\p{N}])(?<number>\d ?)?(?<word>\p{L}{1,10})\.\s*$")
_CONTEXT_LENGTH = 24


def ends_with_abbreviation(text: str, following_text: str, language: str) -> bool:
    """Test whether the period at the end of `text` belongs to an abbreviation inside a sentence.

    Args:
        text: The text up to a candidate sentence boundary.
        following_text: The text after that boundary.
        language: The language code of both.
    """
    context = text[-_CONTEXT_LENGTH:]
    match = _LAST_WORD.search(context)
    if not match:
        return False
    word = match["word"].lower()
    if word not in {
        *_COMMON.split(),
        *_BY_LANGUAGE.get(get_base_language(language), "").split(),
        *_ONLY_BEFORE_NUMBERS,
    }:
        return False
    # After a number it is a unit, as in "Wait 5 min."
    if match["number"]:
        return False
    if following_text.lstrip()[:1].isdecimal():
        return True
    # A capitalized word after other words is a name, as in "Ask Max."
    is_name = match["word"].istitle() and regex.search(r"\p{L}\s+$", context[: match.start("word")])
    return word not in _ONLY_BEFORE_NUMBERS and not is_name
