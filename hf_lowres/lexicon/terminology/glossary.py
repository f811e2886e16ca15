"""Glossaries: matching terms in source sentences, and checking that translations use their targets."""

import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
from pydantic import TypeAdapter, ValidationError

from hf_lowres.corpus.load import find_complete_pairs, parse_data, read_item, resolve_data_direction
from hf_lowres.corpus.table import EMPTY, Corpus
from hf_lowres.corpus.versions import DATA_VERSION
from hf_lowres.errors import UserError
from hf_lowres.lexicon.terminology.inflection import CLITICS, contains_term, fold_text, is_case_sensitive
from hf_lowres.progress import log
from hf_lowres.text.alphabet import UNSPACED, sample_by_stride
from hf_lowres.text.identification import detect_with_cld2, is_known_to_cld2
from hf_lowres.text.languages import (
    Direction,
    get_base_language,
    get_english_name,
    is_compatible_language,
    is_widespread,
)
from hf_lowres.text.normalise import has_letters, normalize_nfc
from hf_lowres.text.placeholders import find_placeholders

MAX_ENTRIES = 1_000_000
# Scripts that are tokenized by character, because they do not separate words from adjacent words or clitics.
_CHARACTER_SCRIPTS = rf"{UNSPACED}\p{{Hangul}}\p{{Arabic}}\p{{Hebrew}}"
# A token is a word, a punctuation mark, or a character of those scripts. A hyphen between words is treated as a space.
_TOKEN = regex.compile(
    rf"\p{{Hangul}}(?:[\u1160-\u11ff]*)|[{_CHARACTER_SCRIPTS}--[！-～]][\p{{M}}ﾞﾟ]*"
    rf"|[[\p{{L}}\p{{M}}\p{{N}}_\u200c\u200d]--[{_CHARACTER_SCRIPTS}--[！-～]]]+"
    r"|[^\s\-\u2010\u2011]|(?<=\s)-",
    regex.VERSION1,
)
_MAX_TERM_TOKENS = 80
# The semicolon that ends an HTML entity is not a separator.
_ALTERNATIVE_SEPARATOR = regex.compile(r"\s*(?:(?<!&#?\w+);|[|；])\s*")
# A position inside a file name, a contraction or a katakana word, where no term may start or end.
_WORD_INTERNAL_POSITION = regex.compile(
    r"(?<=\w)(?=\.\p{Ll}{2,4}\b|['’]t\b)|(?<=\w\.)(?=\p{Ll})|(?<=[\p{Katakana}ー]\p{M}*)(?=[\p{Katakana}ー])"
)
_ATTACHED_LETTERS = regex.compile(r"[\p{L}&&[\p{Hangul}\p{Arabic}\p{Hebrew}]]*", regex.VERSION1)
_HEADER = regex.compile(r"(?i)(?:source )?terms?\t(?:target(?: term)?|translation)s?")


class Term(NamedTuple):
    """An occurrence of a glossary term.

    Args:
        start: The character offset at which it starts in the sentence.
        end: The offset at which it ends.
        source: The term as spelled in the glossary.
        targets: The allowed translations, with the preferred one first.
    """

    start: int
    end: int
    source: str
    targets: tuple[str, ...]


class _GlossaryEntry(NamedTuple):
    source: str
    # An ordered set.
    targets: dict[str, None]


# The case variants of one term, by their tokens.
_CaseVariants = dict[tuple[str, ...], _GlossaryEntry]


def replace_spans(sentence: str, replacements: Iterable[tuple[int, int, str]]) -> str:
    """Apply non-overlapping `(start, end, text)` replacements to `sentence`."""
    for start, end, text in sorted(replacements, reverse=True):
        sentence = sentence[:start] + text + sentence[end:]
    return sentence


def _split_tokens(text: str) -> list[str]:
    return [unicodedata.normalize("NFKC", token).replace("’", "'") for token in _TOKEN.findall(text)]


def split_alternatives(text: str) -> list[str]:
    """Split one side of an entry at semicolons and vertical bars."""
    return list(filter(None, _ALTERNATIVE_SEPARATOR.split(text)))


class Glossary:
    """An index of source terms and their required translations.

    Args:
        direction: The source and target languages.
        entries: `(source, target)` pairs. Each side may list alternatives, separated by `;` or `|`.
    """

    def __init__(self, direction: Direction, entries: Iterable[tuple[str, str]]) -> None:
        self.direction = direction
        self._raw_entries = list(entries)
        self._variants_by_folded_tokens: dict[tuple[str, ...], _CaseVariants] = defaultdict(dict)
        self._lengths_by_first_token: dict[str, set[int]] = defaultdict(set)
        term_count = 0
        capitalized_count = 0
        for raw_entry in self._raw_entries:
            source, target = (" ".join(side.split()) for side in raw_entry)
            targets = split_alternatives(target)
            if not targets:
                continue
            for term in filter(has_letters, split_alternatives(source)):
                tokens = tuple(_split_tokens(term))
                if len(tokens) > _MAX_TERM_TOKENS:
                    continue
                folded_tokens = tuple(fold_text(token, direction.src) for token in tokens)
                entry = self._variants_by_folded_tokens[folded_tokens].setdefault(tokens, _GlossaryEntry(term, {}))
                entry.targets.update(dict.fromkeys([term] if source == target else targets))
                self._lengths_by_first_token[folded_tokens[0]].add(len(folded_tokens))
                term_count += 1
                if term[0].isupper():
                    capitalized_count += 1
        # If most terms are capitalized, capitalization is the glossary's convention and does not indicate a name.
        self._capitalization_marks_names = 2 * capitalized_count <= term_count

    @classmethod
    def read(
        cls, data: Any, direction: Direction, encoding: str | None = None, data_version: int = DATA_VERSION
    ) -> "Glossary":
        """Load a glossary, and check that its languages match `direction`.

        Args:
            data: Parallel data in any supported format, or a dict from each term to a target or a list of targets.
            direction: The source and target languages.
            encoding: The encoding of the files. Defaults to UTF-8.
            data_version: The version of the corpus readers' behavior; a resumed run passes its own.
        """
        if isinstance(data, dict):
            return cls(direction, _parse_mapping(data))
        items = parse_data(data)
        try:
            corpus = Corpus.concatenate(
                [
                    read_item(item, resolve_data_direction([item], *direction), "train", encoding, data_version)
                    for item in items
                ]
            )
        except UserError as error:
            raise UserError(f"The glossary must be for {direction}. {error}") from error
        if len(corpus) > MAX_ENTRIES:
            raise UserError(
                f"A glossary can have at most {MAX_ENTRIES:,} entries, got {len(corpus):,}. "
                f"Select a subset of {items[0].path} with `lines`."
            )
        if empty_count := int(np.equal(corpus.get_drop_reasons(), EMPTY).sum()):
            log.warning(
                "Dropped %d glossary entries with an empty side. To keep a term untranslated, put it on both sides.",
                empty_count,
            )
        entries = list(zip(*corpus.take(find_complete_pairs(corpus)).sides, strict=True))
        if _HEADER.fullmatch("\t".join(entries[0])):
            entries = entries[1:]
        _check_languages(entries, direction, items[0].path)
        return cls(direction, entries)

    def __len__(self) -> int:
        return len(self._raw_entries)

    def to_bytes(self) -> bytes:
        content = {"src": self.direction.src, "tgt": self.direction.tgt, "entries": self._raw_entries}
        return json.dumps(content, ensure_ascii=False).encode()

    @classmethod
    def from_parts(cls, parts: Mapping[str, bytes], name: str, direction: Direction) -> "Glossary | None":
        """Load a word list that is stored with a model.

        Args:
            parts: The contents of the model's auxiliary files, by file name.
            name: The file name, such as `glossary.json`.
            direction: The required direction.

        Returns:
            The glossary, or `None` if the file is absent or is for another direction.
        """
        try:
            content = json.loads(parts[name]) if name in parts else None
            if content and all(map(is_compatible_language, direction, (content["src"], content["tgt"]))):
                return cls(direction, content["entries"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"The model's {name} is damaged ({error}). Restore it, or delete it.") from error
        return None

    def find_terms(self, sentence: str) -> list[Term]:
        """Return the terms of `sentence` in order, outside placeholders and URLs. Overlaps resolve to the longest."""
        candidates = [term for term in self._match_entries(sentence) if self._has_word_boundaries(sentence, term)]
        if not candidates:
            return []
        is_covered = np.zeros(len(sentence), bool)
        for placeholder in find_placeholders(sentence):
            is_covered[slice(*placeholder.span())] = True
        terms = []
        for term in sorted(candidates, key=lambda term: term.start - term.end):
            if not is_covered[term.start : term.end].any():
                is_covered[term.start : term.end] = True
                terms.append(term)
        return sorted(terms)

    def _match_entries(self, sentence: str) -> list[Term]:
        spans = [match.span() for match in _TOKEN.finditer(sentence)]
        tokens = _split_tokens(sentence)
        folded_tokens = [fold_text(token, self.direction.src) for token in tokens]
        matches = []
        for start, first_token in enumerate(folded_tokens):
            for length in self._lengths_by_first_token.get(first_token, ()):
                stop = start + length
                variants = self._variants_by_folded_tokens.get(tuple(folded_tokens[start:stop]))
                if stop > len(tokens) or not variants:
                    continue
                if entry := self._select_case_variant(variants, tuple(tokens[start:stop]), sentence.isupper()):
                    matches.append(Term(spans[start][0], spans[stop - 1][1], entry.source, tuple(entry.targets)))
        return matches

    def _has_word_boundaries(self, sentence: str, term: Term) -> bool:
        """Test that `term` is a whole word, apart from the clitics of the source language."""
        if any(_WORD_INTERNAL_POSITION.match(sentence, offset) for offset in (term.start, term.end)):
            return False
        reversed_prefix = _ATTACHED_LETTERS.match(sentence[: term.start][:-20:-1])
        suffix = _ATTACHED_LETTERS.match(sentence[term.end : term.end + 20])
        assert reversed_prefix and suffix
        clitic_patterns = CLITICS.get(get_base_language(self.direction.src), ("", ""))
        affixes = zip(clitic_patterns, (reversed_prefix[0][::-1], suffix[0]), strict=True)
        return all(regex.fullmatch(pattern, normalize_nfc(affix)) for pattern, affix in affixes)

    def _select_case_variant(
        self, variants: _CaseVariants, tokens: tuple[str, ...], is_uppercase_sentence: bool
    ) -> _GlossaryEntry | None:
        """Prefer an exact match. Acronyms and names are case-sensitive: WHO does not match who, nor Turkey turkey."""
        if tokens in variants:
            return variants[tokens]
        is_single_token = len(tokens) == 1
        for entry_tokens, entry in variants.items():
            is_acronym = any(
                is_case_sensitive(entry_token) or (is_single_token and is_case_sensitive(token))
                for entry_token, token in zip(entry_tokens, tokens, strict=True)
                if entry_token != token
            )
            may_be_name = self._capitalization_marks_names or entry.source in entry.targets
            is_name = is_single_token and tokens[0].islower() and may_be_name
            if is_uppercase_sentence or not (is_acronym or is_name):
                return entry
        return None

    def find_missing_terms(self, terms: Iterable[Term], translation: str) -> list[Term]:
        """Return the `terms` of which `translation` contains no target, in any inflected form."""
        return [
            term
            for term in terms
            if not any(contains_term(target, translation, self.direction.tgt) for target in term.targets)
        ]

    def compute_term_accuracy(self, test: Corpus, hypotheses: Sequence[str]) -> dict[str, Any]:
        """Evaluate `hypotheses` on the term occurrences whose target the reference in `test` uses.

        Returns:
            Their count under `terms` and, if it is positive, the fraction that the hypotheses use as `term_accuracy`.
        """
        term_count = 0
        missing_count = 0
        for source, reference, hypothesis in zip(*test.sides, hypotheses, strict=True):
            terms = [term for term in self.find_terms(source) if not self.find_missing_terms([term], reference)]
            term_count += len(terms)
            missing_count += len(self.find_missing_terms(terms, hypothesis))
        if not term_count:
            return {"terms": 0}
        return {"terms": term_count, "term_accuracy": 1 - missing_count / term_count}

    def find_contradicted_terms(self, pairs: Corpus) -> list[dict[str, Any]]:
        """Report the terms whose targets are missing from most of their `pairs`, by descending missing count."""
        pair_counts = Counter[str]()
        missing_counts = Counter[str]()
        first_examples: dict[str, tuple[tuple[str, ...], int]] = {}
        for pair_index, (source, target) in enumerate(zip(*pairs.sides, strict=True)):
            terms = self.find_terms(source)
            pair_counts.update({term.source for term in terms})
            for term in {term.source: term for term in self.find_missing_terms(terms, target)}.values():
                missing_counts[term.source] += 1
                first_examples.setdefault(term.source, (term.targets, pair_index))
        records = []
        for source_term, missing_count in missing_counts.most_common():
            if 2 * missing_count > pair_counts[source_term]:
                targets, pair_index = first_examples[source_term]
                example = pairs.take([pair_index]).table.select(["origin", "line", "source", "target"]).to_pylist()[0]
                records.append(
                    {
                        "term": source_term,
                        "targets": list(targets),
                        "pairs": pair_counts[source_term],
                        "without": missing_count,
                        "example": example,
                    }
                )
        return records


def _parse_mapping(mapping: dict[Any, Any]) -> list[tuple[str, str]]:
    try:
        targets_by_term = TypeAdapter(dict[str, str | list[str]]).validate_python(mapping)
    except ValidationError as error:
        term = error.errors()[0]["loc"][0]
        raise UserError(f"The glossary's target for {term!r} must be a string or a list of strings.") from error
    entries: list[tuple[str, str]] = []
    for source, value in targets_by_term.items():
        targets = [value] if isinstance(value, str) else value
        entries.extend((source, target) for target in targets)
    return entries


def _check_languages(entries: list[tuple[str, str]], direction: Direction, path: str) -> None:
    """Detect each column's language with CLD2, because a file without a header does not declare its languages."""
    sample = sample_by_stride([entry for entry in entries if entry[0].casefold() != entry[1].casefold()], 2000)
    for column, (side_name, expected) in enumerate(zip(("source", "target"), direction, strict=True)):
        text = " ".join(entry[column] for entry in sample)
        detected = detect_with_cld2(text) if len(text) >= 100 else None
        if not detected:
            continue
        is_reliable = detected in direction or (is_known_to_cld2(expected) and is_widespread(detected))
        if is_reliable and not is_compatible_language(detected, expected):
            raise UserError(
                f"The glossary must be for {direction}, but the {side_name} terms of {path} look like "
                f"{get_english_name(detected)}. Use another file, or specify its columns: "
                "{path: FILE, columns: [2, 1]}."
            )
