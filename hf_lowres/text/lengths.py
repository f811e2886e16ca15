"""How long the same text is in different languages."""

from hf_lowres.text.languages import Direction, get_base_language

# Approximate characters for each character of English. Other languages count as 1.
_RELATIVE_LENGTHS = {
    0.35: "zh yue",
    0.45: "ja",
    0.5: "ko",
    0.7: "am ti",
    0.8: "he",
    0.9: "ar",
    1.1: "pt nl ru pl fi ro id ms hu bg ca",
    1.15: "de fr es it el ta km my fil",
}
_BY_LANGUAGE = {language: length for length, languages in _RELATIVE_LENGTHS.items() for language in languages.split()}


def estimate_length_ratio(direction: Direction) -> float:
    """Return the usual length of a translation in characters, relative to its source."""
    return _BY_LANGUAGE.get(get_base_language(direction.tgt), 1.0) / _BY_LANGUAGE.get(
        get_base_language(direction.src), 1.0
    )
