"""Post-editing: replacing source words that a model copied with their dictionary translations."""

from collections.abc import Iterable, Sequence

from hf_lowres.lexicon.terminology.glossary import Glossary, replace_spans
from hf_lowres.lexicon.terminology.rare_words import exclude_glossary_terms
from hf_lowres.text.languages import Direction


def select_usable_entries(entries: Iterable[tuple[str, str]], targets: Sequence[str], direction: Direction) -> Glossary:
    """Drop the entries whose source is also a valid target-language word.

    Args:
        entries: `(source, target)` entries. A source that translates to itself is dropped.
        targets: Target-language sentences. A source that occurs in them is dropped.
        direction: The languages of `entries`.
    """
    entries = list(entries)
    dictionary = Glossary(direction, entries)
    shared_words = {source.casefold() for source, target in entries if source.casefold() == target.casefold()}
    shared_words |= {term.source.casefold() for target in targets for term in dictionary.find_terms(target)}
    usable_entries = (entry for entry in entries if " ".join(entry[0].split()).casefold() not in shared_words)
    return Glossary(direction, usable_entries)


def replace_untranslated_words(sentence: str, translation: str, dictionary: Glossary, glossary: Glossary | None) -> str:
    """Replace each source word that occurs in `translation` while none of its targets does.

    A word is not replaced if it may be a name, or if it is a target of another word of the sentence.

    Args:
        sentence: The source sentence.
        translation: The model's output.
        dictionary: The entries from `select_usable_entries`.
        glossary: Terms inside which nothing is replaced.
    """
    source_terms = exclude_glossary_terms(dictionary.find_terms(sentence), glossary, sentence)
    source_words = {
        term.source for term in source_terms if not term.source.islower() or sentence[term.start : term.end].islower()
    }
    if not source_words:
        return translation
    expected_targets = {target.casefold() for term in source_terms for target in term.targets}
    copied_terms = exclude_glossary_terms(dictionary.find_terms(translation), glossary, translation)
    untranslated_words = source_words & {
        term.source
        for term in dictionary.find_missing_terms(copied_terms, translation)
        if term.source.casefold() not in expected_targets
    }
    replacements = []
    for term in copied_terms:
        if term.source in untranslated_words:
            target = term.targets[0]
            if translation[term.start].isupper():
                target = target[0].upper() + target[1:]
            replacements.append((term.start, term.end, target))
    return replace_spans(translation, replacements)
