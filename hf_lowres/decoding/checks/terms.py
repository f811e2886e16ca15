"""Output that lacks a glossary's term."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.checks.base import Attempt, Check
from hf_lowres.decoding.checks.masking import MaskedSentence, Span
from hf_lowres.lexicon.terminology.glossary import Glossary, Term, replace_spans
from hf_lowres.lexicon.terminology.inline_terms import annotate_terms, has_stray_marks
from hf_lowres.text.casing import capitalize_first_word, convert_to_capitals, is_in_capitals
from hf_lowres.text.languages import Direction, uses_spaces
from hf_lowres.text.normalise import has_letters


class TermCheck(Check):
    """Translates a sentence again until it has its terms, in this order:

    1. with the missing terms already translated in the source, which a model tends to copy and inflect;
    2. with numbers as their placeholders, which are then replaced;
    3. fragment by fragment, between the terms.

    Args:
        glossary: The terms.
        direction: Of the translation.
        annotates: Whether the model was trained on sources that have their terms written into them.
    """

    flag = "term"

    def __init__(self, glossary: Glossary, direction: Direction, annotates: bool = False) -> None:
        super().__init__()
        self._glossary, self._annotates, self._direction = glossary, annotates, direction
        self._find_terms = lru_cache(maxsize=8192)(glossary.find_terms)

    def create_first_attempt(self, source: str) -> Attempt | None:
        if not self._annotates or not (terms := self._find_terms(source)):
            return None
        return Attempt([annotate_terms(source, self._create_spans(source, terms))], event="terms_annotated")

    def count_errors(self, source: str, candidate: Candidate) -> float:
        terms = self._find_terms(source)
        if not terms or "unreadable" in candidate.flags:
            return 0
        if self._annotates and has_stray_marks(source, candidate.text):
            return len(terms) + 1
        return len(self._glossary.find_missing_terms(terms, candidate.text))

    def generate_repairs(self, source: str, candidate: Candidate) -> Iterator[Attempt]:
        terms = self._find_terms(source)
        missing_terms = set(self._glossary.find_missing_terms(terms, candidate.text))
        if self._annotates and has_stray_marks(source, candidate.text):
            self.events["terms_annotated"] -= 1
            missing_terms = set(terms)
            yield Attempt([source])

        def match_case(translation: str | None) -> str | None:
            """A term that has moved to the front needs the capital of the sentence."""
            if translation is None or not source.lstrip("¿¡\"'“„«([")[:1].isupper():
                return translation
            return capitalize_first_word(translation)

        def keep_new_losses(translations: list[str]) -> str | None:
            missing_terms.update(self._glossary.find_missing_terms(terms, translations[0]))
            return match_case(translations[0])

        space = " " if uses_spaces(self._direction.tgt) and not uses_spaces(self._direction.src) else ""
        spans = self._create_spans(source, sorted(missing_terms))
        inlined = replace_spans(source, ((start, end, space + text + space) for start, end, text in spans))
        yield Attempt([inlined.strip()], keep_new_losses, event="terms_inlined")

        masked = MaskedSentence(source, self._create_spans(source, sorted(missing_terms)), self._direction.tgt)
        yield Attempt([masked.text], lambda texts: match_case(masked.restore(texts[0])), event="terms_masked")
        masked = MaskedSentence(source, self._create_spans(source, terms), self._direction.tgt)
        yield masked.create_piecewise_attempt("terms_pieced", self.flag)

    def _create_spans(self, sentence: str, terms: Sequence[Term]) -> list[Span]:
        """Return each term's preferred target, in the case that its position in `sentence` calls for."""
        spans = []
        for term in terms:
            target = term.targets[0]
            if is_in_capitals(sentence):
                target = convert_to_capitals(target, "", self._direction.tgt)
            elif sentence[term.start].isupper() and not has_letters(sentence[: term.start]):
                target = capitalize_first_word(target)
            spans.append(Span(term.start, term.end, target))
        return spans
