"""Measuring whether a model uses document context: contrastive test sets, and translation with shuffled context."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hf_lowres.corpus.table import Corpus
from hf_lowres.decoding.backend_loading import BackendName, load_backend, load_inference_spec
from hf_lowres.decoding.config import DecodingConfig
from hf_lowres.decoding.search import Search
from hf_lowres.decoding.strategies.documents import join_sentences
from hf_lowres.errors import UserError
from hf_lowres.files import read_json
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.pipeline.scoring import translate_sets
from hf_lowres.text.languages import Direction


class ContrastiveExample(NamedTuple):
    """A source and two translations, as lists of sentences. The translations differ in their last sentence."""

    source: list[str]
    correct: list[str]
    incorrect: list[str]


def read_contrastive_examples(file: Path) -> list[ContrastiveExample]:
    """Read a JSON `file` where each `src` has sibling or nested `correct` (or `semi-correct`) and `incorrect`."""

    def find_examples(value: Any, source: Any) -> Iterator[ContrastiveExample]:
        if isinstance(value, dict) and "incorrect" in value:
            correct: Any = value.get("correct", value.get("semi-correct"))
            yield ContrastiveExample(value.get("src", source), correct, value["incorrect"])
        elif isinstance(value, dict | list):
            source = value.get("src", source) if isinstance(value, dict) else source
            for child in value.values() if isinstance(value, dict) else value:
                yield from find_examples(child, source)

    examples = list(find_examples(read_json(file), None))
    fields = (field for example in examples for field in example)
    is_text = all(isinstance(field, list) and field and {*map(type, field)} == {str} for field in fields)
    if not (examples and is_text):
        raise UserError(
            f"{file} is not a contrastive test set: `src`, `correct` and `incorrect` must be lists of sentences."
        )
    return examples


def compute_contrastive_accuracy(
    model: ModelDirectory, direction: Direction, examples: Sequence[ContrastiveExample], backend: BackendName
) -> float:
    """Return the fraction of examples whose correct translation is the more probable one. A tie counts half.

    Args:
        model (`ModelDirectory`):
            The model. A sentence-level model is scored on the last sentence of each example only.
        direction (`Direction`):
            The languages of the examples.
        examples (`Sequence[ContrastiveExample]`):
            The contrastive test set.
        backend (`str`):
            The name of the backend that computes the probabilities.
    """
    manifest = model.read_manifest()
    if manifest.kind:
        raise UserError(f"{model} is {manifest.kind}, which gives no probabilities for a contrastive test set.")
    first_index = 0 if manifest.window else -1
    model = model.select_direction(direction)
    loaded_backend = load_backend(model, backend, None)
    search = Search(loaded_backend, TranslationTokenizer(load_inference_spec(model), direction), beam=1, guards=False)
    pairs = [
        (join_sentences(example.source[first_index:]), join_sentences(target[first_index:]))
        for example in examples
        for target in (example.correct, example.incorrect)
    ]
    correct_scores, incorrect_scores = np.reshape(search.compute_log_probabilities(pairs), (-1, 2)).T
    return float(np.mean((correct_scores > incorrect_scores) + (correct_scores == incorrect_scores) / 2))


def translate_with_shuffled_context(model: ModelDirectory, test_set: Corpus, config: DecodingConfig) -> list[str]:
    """Translate `test_set` with its sentences shuffled across documents, and return them in the original order."""
    order = np.random.default_rng(0).permutation(len(test_set))
    shuffled = test_set.take(order)
    (hypotheses,) = translate_sets(
        model,
        [test_set.replace_text(test_set.direction, shuffled.sources, shuffled.targets)],
        f"Scoring {model} in the wrong context",
        config,
    )
    return [hypotheses[index] for index in np.argsort(order)]
