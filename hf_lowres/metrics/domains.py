"""Per-domain scores, and the in-domain and out-of-domain score changes of a run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from hf_lowres.corpus.table import GENERAL, IN_DOMAIN, Corpus
from hf_lowres.lexicon.domain_language_model import compute_text_similarities
from hf_lowres.metrics.scores import compute_score

# Relative to the similarity of the test set that is most similar to the training text.
_MIN_RELATIVE_SIMILARITY = 0.9
_MAX_DOMAINS = 30


def classify_in_domain(tests: Mapping[str, Corpus], domain_corpus: Corpus) -> dict[str, bool]:
    """Classify test sets as in-domain, by their `domain` labels if both sides have one, or else by lexical similarity.

    Args:
        tests (`Mapping[str, Corpus]`):
            Test sets by name.
        domain_corpus (`Corpus`):
            The in-domain training pairs or monolingual data.

    Returns:
        `dict[str, bool]`: By name, whether each test set is in-domain.
    """
    training_domains = {name.casefold() for name in domain_corpus.list_domains()}

    def classify_by_label(test: Corpus) -> bool | None:
        test_domains = {name.casefold() for name in test.list_domains()}
        if test_domains and (training_domains - {IN_DOMAIN} or test_domains <= {IN_DOMAIN, GENERAL}):
            return test_domains <= training_domains
        return None

    label_results = {name: classify_by_label(test) for name, test in tests.items()}
    candidate_texts = {
        name: test.sides[0 if domain_corpus.direction.src == test.direction.src else 1]
        for name, test in tests.items()
        if label_results[name] is not False
    }
    similarities = {}
    if candidate_texts:
        values = compute_text_similarities(domain_corpus.sides[0], list(candidate_texts.values()))
        similarities = dict(zip(candidate_texts, values, strict=True))
    return {
        name: similarities[name] >= _MIN_RELATIVE_SIMILARITY * max(similarities.values()) if result is None else result
        for name, result in label_results.items()
    }


def compute_domain_scores(test: Corpus, hypotheses: Sequence[str]) -> dict[str, dict[str, float]]:
    """Return the pair count and the chrF of `hypotheses` for the largest domains of `test`."""
    pairs_by_domain = defaultdict(list)
    for domain, hypothesis, reference in zip(test.domains, hypotheses, test.targets, strict=True):
        pairs_by_domain[domain or "no domain"].append((hypothesis, reference))
    scores = {}
    for domain, pairs in sorted(pairs_by_domain.items(), key=lambda entry: -len(entry[1]))[:_MAX_DOMAINS]:
        domain_hypotheses = [hypothesis for hypothesis, _ in pairs]
        domain_references = [reference for _, reference in pairs]
        chrf = compute_score("chrf", domain_hypotheses, domain_references, test.direction.tgt)
        scores[domain] = {"pairs": len(pairs), "chrf": chrf}
    return scores


def describe_domain_tradeoff(tests: Sequence[dict[str, Any]]) -> str | None:
    """Describe the in-domain and out-of-domain chrF changes, if the `test` entries of `metrics.json` have both."""
    in_domain_tests = [test for test in tests if test.get("in_domain") is True]
    out_of_domain_tests = [test for test in tests if test.get("in_domain") is False]
    if not in_domain_tests or not out_of_domain_tests or any(test["before_is_copy"] for test in in_domain_tests):
        return None
    return f"In the domain: {_format_changes(in_domain_tests)}. Outside it: {_format_changes(out_of_domain_tests)}."


def _format_changes(tests: list[dict[str, Any]]) -> str:
    changes = {test["name"]: test["after"]["chrf"] - test["before"]["chrf"] for test in tests}
    details = ", ".join(f"{name} {change:+.1f}" if len(tests) > 1 else name for name, change in changes.items())
    return f"{sum(changes.values()) / len(changes):+.1f} chrF ({details})"
