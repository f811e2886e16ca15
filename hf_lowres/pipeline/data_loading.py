"""Reading, cleaning and splitting a recipe's data."""

import hashlib
import json
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from hf_lowres.corpus import monolingual
from hf_lowres.corpus.cleaning import CleaningResult, analyze_corpus, describe_misalignment, train_language_identifier
from hf_lowres.corpus.load import find_complete_pairs, read_item, read_monolingual, resolve_data_direction
from hf_lowres.corpus.spec import DataItem, create_unique_names
from hf_lowres.corpus.splits import SplitInputs, Splits, create_splits
from hf_lowres.corpus.table import GENERAL, IN_DOMAIN, Corpus
from hf_lowres.corpus.versions import DATA_VERSION
from hf_lowres.errors import UserError
from hf_lowres.pipeline.recipe import MONOLINGUAL, TRAINING_DATA, Recipe
from hf_lowres.pipeline.run_directory import Identity
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction

_CorporaByKey = dict[str, list[tuple[DataItem, Corpus]]]
_DEFAULT_DOMAINS = {"train": IN_DOMAIN, "general": GENERAL}


def hash_json(value: Any) -> str:
    """Return the SHA-256 of `value` serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _resolve_directions(recipe: Recipe) -> tuple[Direction, dict[str, list[Direction]]]:
    """Return the run's direction, and the direction of each item by data key."""
    data = recipe.get_data_items()
    data.pop("glossary", None)
    multilingual_keys = recipe.get_multilingual_keys()
    for key, items in data.items():
        if any(item.reverse is not None for item in items) and (key not in multilingual_keys or key == "dev"):
            raise UserError(f"`reverse` would have no effect in `{key}`: it is for multilingual training. Remove it.")
    bilingual_items = [item for key, items in data.items() if key not in multilingual_keys for item in items]
    run_direction = None
    if bilingual_items or (recipe.src and recipe.tgt) or not data:
        run_direction = resolve_data_direction(bilingual_items, recipe.src, recipe.tgt)
    src, tgt = run_direction or (recipe.src, recipe.tgt)

    def resolve_item_direction(key: str, item: DataItem) -> Direction:
        if not ((item.src or src) and (item.tgt or tgt)):
            example = f"{{path: {item.path}, src: en, tgt: de}}"
            raise UserError(f"`{key}` does not say which languages {item.path} is in. Write it as {example}.")
        return resolve_data_direction([item], item.src or src, item.tgt or tgt)

    item_directions = {key: [resolve_item_direction(key, item) for item in items] for key, items in data.items()}
    return run_direction or next(iter(item_directions.values()))[0], item_directions


def load_splits(recipe: Recipe, data_version: int = DATA_VERSION) -> tuple[Splits, Identity]:
    """Read, clean and split the data of `recipe` by the rules of `data_version`, and hash its content."""
    data = recipe.get_data_items()
    multilingual_keys = recipe.get_multilingual_keys()
    run_direction, item_directions = _resolve_directions(recipe)
    # Keyed by (direction, is_bidirectional). The run's own direction comes first.
    groups: dict[tuple[Direction, bool], _CorporaByKey] = defaultdict(lambda: defaultdict(list))
    groups[run_direction, True] = defaultdict(list)
    content_hashes = {}
    for key, items in data.items():
        if key in (*MONOLINGUAL, "glossary"):
            continue
        fingerprints: list[Any] = []
        for item, direction in zip(items, item_directions[key], strict=True):
            corpus = read_item(item, direction, "train" if key in TRAINING_DATA else key, recipe.encoding, data_version)
            if key in _DEFAULT_DOMAINS:
                corpus = corpus.fill_missing_domains(_DEFAULT_DOMAINS[key])
            group_key = (direction, item.reverse is not False)
            groups[group_key][key].append((item, corpus))
            fingerprint = corpus.compute_fingerprint()
            fingerprints.append([fingerprint, group_key] if key in multilingual_keys else fingerprint)
        content_hashes[key] = hash_json(fingerprints)

    split_inputs = [_create_split_inputs(*key, corpora, recipe.clean, data_version) for key, corpora in groups.items()]
    for inputs in split_inputs:
        # Auxiliary data, such as a parent or pivot language pair, gets no test set.
        inputs.holds_out_test = "test" in multilingual_keys or inputs is split_inputs[0]
        has_only_general = "general" in multilingual_keys & inputs.training.keys() and not inputs.training["train"]
        inputs.held_out_key = "general" if has_only_general else "train"
    splits = create_splits(*split_inputs, data_version=data_version)
    stages = recipe.stages.values()
    needs_general_test = any(stage.capabilities.holds_out_general_test for stage in stages)
    selects_pairs = any(stage.capabilities.provides_training_pairs for stage in stages)
    if recipe.general and needs_general_test and not selects_pairs and len(splits.tests) < 2:
        splits.add_held_out_test("general")
    if dictionaries := groups[run_direction, True].get("dictionary"):
        entries = Corpus.concatenate([corpus for _, corpus in dictionaries])
        splits.dictionary = entries.take(find_complete_pairs(entries))
    for key, language in zip(MONOLINGUAL, run_direction, strict=True):
        if key in data:
            corpus = read_monolingual(data[key], language, recipe.encoding, data_version)
            content_hashes[key] = hash_json([corpus.compute_fingerprint()])
            _add_monolingual_data(splits, key, corpus, recipe.clean)
    return splits, content_hashes


def _create_split_inputs(
    direction: Direction, is_bidirectional: bool, corpora: _CorporaByKey, clean: bool, data_version: int
) -> SplitInputs:
    merged = {key: Corpus.concatenate([corpus for _, corpus in entries]) for key, entries in corpora.items()}
    training = {"train": Corpus.create_empty(direction)} | {key: merged[key] for key in TRAINING_DATA if key in merged}
    test_entries = corpora.get("test", [])
    drop_reasons = None
    if clean:
        drop_reasons = {key: _validate_corpus(corpus, data_version) for key, corpus in training.items()}
        # Explicit dev and test sets are not filtered, but their problems are logged.
        for _, corpus in (*corpora.get("dev", ()), *test_entries):
            _validate_corpus(corpus, data_version, raise_on_error=False)
    test_names = create_unique_names([item for item, _ in test_entries])
    test_sets = {name: corpus for name, (_, corpus) in zip(test_names, test_entries, strict=True)}
    return SplitInputs(training, merged.get("dev"), test_sets, drop_reasons, is_bidirectional)


def _add_monolingual_data(splits: Splits, key: str, corpus: Corpus, clean: bool) -> None:
    sentences = monolingual.segment_sentences(corpus, key, splits.data_version)
    language = sentences.direction.src
    drop_reasons = None
    if clean:
        training_pairs = splits.training["train"]
        identifier = train_language_identifier(training_pairs)
        other_language = next(code for code in training_pairs.direction if code != language)
        advice = "Check mono_src, mono_tgt, src and tgt. If the data is correct, set clean=false."
        monolingual.check_language(sentences, key, other_language, identifier, advice)
        drop_reasons = monolingual.find_drop_reasons(sentences, identifier)
    splits.monolingual[language], dropped = splits.without_leaks(sentences, drop_reasons)
    splits.dropped |= {f"{reason}, in {key}": rows for reason, rows in dropped.items()}
    if not splits.monolingual[language]:
        raise UserError(f"`{key}` is empty after cleaning ({', '.join(dropped)}). Use text that is not in dev or test.")


def _validate_corpus(corpus: Corpus, data_version: int, raise_on_error: bool = True) -> np.ndarray:
    """Log the corpus's problems, and return each pair's drop reason."""
    cleaning = analyze_corpus(corpus, data_version) if corpus else CleaningResult(corpus.get_drop_reasons())
    if cleaning.errors and raise_on_error:
        raise UserError(f"{cleaning.errors[0]} If the data is correct, set clean=false.")
    problems = cleaning.errors or map(describe_misalignment, cleaning.misalignments[:3])
    for message in [*problems, *cleaning.warnings[:5]]:
        log.warning(message)
    return cleaning.reasons


def count_data(splits: Splits) -> dict[str, Any]:
    """Return the size of each split and the number of dropped pairs by reason, the `data` entry of metrics.json."""
    totals: Counter[str] = Counter()
    for direction_splits in splits.all_directions:
        totals.update({key: len(corpus) for key, corpus in direction_splits.training.items()})
    for direction_splits in splits.all_directions:
        totals.update(dev=len(direction_splits.dev), test=sum(map(len, direction_splits.tests.values())))
    counts: dict[str, Any] = dict(totals)
    for key, language in zip(MONOLINGUAL, splits.dev.direction, strict=True):
        if sentences := splits.monolingual.get(language):
            counts[key] = len(sentences)
    if splits.stock_phrase_count:
        counts["stock phrases in common"] = splits.stock_phrase_count
    return counts | {"dropped": {reason: len(corpus) for reason, corpus in splits.dropped.items()}}


def describe_data(splits: Splits) -> str:
    """Format the result of `count_data` as one line."""
    counts = count_data(splits)
    dropped = ", ".join(f"{count:,} ({reason})" for reason, count in counts.pop("dropped").items())
    description = ", ".join(f"{count:,} {key}" for key, count in counts.items())
    return f"{description}; left out {dropped}" if dropped else description
