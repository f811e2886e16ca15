"""Converting the models and datasets that a trainer accepts into internal types."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import combinations, pairwise, repeat
from pathlib import Path
from typing import Any, NamedTuple

from hf_lowres.corpus.table import Corpus
from hf_lowres.errors import UserError
from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.manifest import Manifest
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.pretrained_model import LoadedModel, load_tokenizer
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction, find_closest_languages, normalize_language, parse_language

UNNAMED_EVAL_SET = ""


class SentencePairs(NamedTuple):
    """The columns of parallel data in one direction."""

    sources: Sequence[str]
    targets: Sequence[str]
    weights: Iterable[float]
    # Empty if the data has no domains.
    domains: Sequence[str | None] = ()
    # Whether each pair directly follows the previous one in the same document.
    follows: Any = ()

    @property
    def reversed(self) -> "SentencePairs":
        return self._replace(sources=self.targets, targets=self.sources)


@dataclass(frozen=True)
class SyntheticData:
    """Synthetic parallel data for the direction of `pairs`. Its sources may be `tagged` as synthetic, and `noised`."""

    pairs: Corpus
    tagged: bool = False
    noised: bool = False


class _Row(NamedTuple):
    translation: dict[str, str | None]
    weight: float
    domain: str | None
    document: Any
    position: int


def load_model(model: Any, tokenizer: Any = None) -> LoadedModel:
    """Load a Hub name or a directory, or wrap a Transformers or PEFT model. `tokenizer` replaces the model's own."""
    if isinstance(model, LoadedModel):
        return model
    if isinstance(model, str | os.PathLike | ModelDirectory):
        loaded = LoadedModel.load(model)
        return loaded if tokenizer is None else LoadedModel(loaded.model, tokenizer, loaded.spec.manifest)
    if hasattr(model, "peft_config") and not hasattr(model, "merge_and_unload"):
        raise UserError("`model` already holds adapters. Pass the PeftModel that wraps it, or load it again.")
    origin = model.config.name_or_path
    if tokenizer is None and not origin:
        raise UserError("`model` was not loaded from a directory or the Hub. Pass its tokenizer as `processing_class`.")
    try:
        directory = fetch_model(origin) if origin else None
    except UserError:
        if tokenizer is None:
            raise
        directory = None
    if directory and tokenizer is None:
        tokenizer = load_tokenizer(directory)
    is_hub_name = origin and origin.count("/") <= 1 and origin[0].isalnum() and not Path(origin).exists()
    manifest = directory.read_manifest() if directory else Manifest(base_model=origin if is_hub_name else None)
    return LoadedModel(model.float(), tokenizer, manifest)


def name_eval_sets(eval_dataset: Any) -> dict[str, Any]:
    """Return the datasets of an `eval_dataset` argument by name: none, one as `UNNAMED_EVAL_SET`, or a dictionary's."""
    if eval_dataset is None:
        return {}
    return dict(eval_dataset) if isinstance(eval_dataset, Mapping) else {UNNAMED_EVAL_SET: eval_dataset}


def _require_sized_dataset(dataset: Any) -> None:
    if isinstance(dataset, Mapping):
        raise UserError(
            f"Expected one dataset, got a dictionary of {', '.join(map(str, dataset))}. Pass one of its entries."
        )
    if not isinstance(dataset, Sized):
        raise UserError(
            f"A streaming dataset ({type(dataset).__name__}) is not supported, because all examples are tokenized "
            "before training. Pass `Dataset.from_list(list(dataset))`, or load it without `streaming=True`."
        )


def _read_translations(dataset: Any) -> Sequence[dict[str, str | None]]:
    _require_sized_dataset(dataset)
    try:
        if hasattr(dataset, "column_names"):
            translations = dataset["translation"][:]
        else:
            translations = [row["translation"] for row in dataset]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError('The dataset needs a `translation` column that holds {"en": "...", "de": "..."}.') from error
    if not translations:
        raise UserError("The dataset is empty.")
    return translations


def _read_optional_column(dataset: Any, name: str) -> Iterable[Any]:
    if hasattr(dataset, "column_names"):
        return dataset[name][:] if name in dataset.column_names else repeat(None)
    return (row.get(name) for row in dataset)


def _read_rows(dataset: Any) -> Iterator[_Row]:
    translations = _read_translations(dataset)
    columns = [_read_optional_column(dataset, name) for name in ("weight", "domain", "document", "position")]
    for index, (translation, weight, domain, document, position) in enumerate(
        zip(translations, *columns, strict=False)
    ):
        yield _Row(
            translation=translation,
            weight=1.0 if weight is None else weight,
            domain=None if domain is None else str(domain),
            document=document,
            position=position if isinstance(position, int) else index,
        )


def infer_direction(dataset: Any, spec: TokenizationSpec, src: str | None, tgt: str | None) -> Direction:
    """Return the direction to train.

    In order of precedence it comes from `src` and `tgt`, from the arguments of `load_corpus`, from the directions that
    the model supports, or from the key order of the `translation` column.

    Args:
        dataset (`Dataset`, `list[dict]` or `Corpus`):
            The training data.
        spec (`TokenizationSpec`):
            The model's.
        src (`str` or `None`):
            The source language, if the user gave it.
        tgt (`str` or `None`):
            The target language, if the user gave it.
    """
    if isinstance(dataset, Corpus):
        return dataset.direction
    if src and tgt:
        return Direction.from_names(src, tgt)
    _require_sized_dataset(dataset)
    keys = list(_read_translations(dataset.select([0]) if hasattr(dataset, "select") and len(dataset) else dataset)[0])
    codes = [code for key in keys if (code := parse_language(key))]
    candidates = [Direction(first, second) for first in codes for second in codes if first != second]
    for side, requested in enumerate((src, tgt)):
        if requested:
            candidates = [
                direction
                for direction in candidates
                if find_closest_languages(normalize_language(requested), [direction[side]])
            ]
    if candidates and (len(candidates) == 1 or "origin" in getattr(dataset, "column_names", ())):
        return candidates[0]
    supported = [direction for direction in candidates if spec.may_support_direction(direction)]
    if spec.get_directions() and len(supported) == 1:
        return supported[0]
    if len(codes) != 2 or not candidates:
        raise UserError(f"The dataset has the languages {', '.join(keys)}. Select two with src= and tgt=.")
    log.warning("Training %s, the order of the `translation` column. To reverse it, pass src= and tgt=.", candidates[0])
    return candidates[0]


def extract_pairs(dataset: Any, direction: Direction) -> SentencePairs:
    """Return the rows of `dataset` that have text in both languages of `direction`."""
    if isinstance(dataset, Corpus):
        return SentencePairs(
            *dataset.sides, dataset.table["weight"].to_numpy(), dataset.domains, dataset.compute_continuation_mask()
        )
    rows = list(_read_rows(dataset))
    source_keys, target_keys = (find_closest_languages(code, rows[0].translation) for code in direction)
    if len(source_keys) != 1 or len(target_keys) != 1:
        raise UserError(f"The dataset has the languages {', '.join(rows[0].translation)}, but {direction} is needed.")
    examples = []
    for row in rows:
        source = (row.translation.get(source_keys[0]) or "").strip()
        target = (row.translation.get(target_keys[0]) or "").strip()
        if source and target:
            examples.append((source, target, row))
    if not examples:
        raise UserError(f"The dataset has no pairs with both a {direction.src} and a {direction.tgt} side.")
    return _collect_columns(examples)


def _collect_columns(examples: Sequence[tuple[str, str, _Row]]) -> SentencePairs:
    sources, targets, rows = map(list[Any], zip(*examples, strict=True))
    follows = [False] + [
        row.document is not None and row.document == previous.document and row.position == previous.position + 1
        for previous, row in pairwise(rows)
    ]
    return SentencePairs(sources, targets, [row.weight for row in rows], [row.domain for row in rows], follows)


def extract_corpora(data: Any, reverse: bool) -> dict[Direction, Corpus]:
    """Return a corpus for each direction. A row yields a pair for any two of its languages.

    Args:
        data (`Dataset`, `list[dict]`, `Corpus`, or a list of these):
            The parallel data.
        reverse (`bool`):
            Whether each pair also counts for the reverse direction.
    """
    is_dataset_list = isinstance(data, list | tuple) and data and not isinstance(data[0], dict)
    datasets = data if is_dataset_list else [data]
    corpora: dict[Direction, list[Corpus]] = defaultdict(list)
    for dataset in datasets:
        dataset_corpora = [dataset] if isinstance(dataset, Corpus) else _split_by_direction(dataset)
        for corpus in dataset_corpora:
            corpora[corpus.direction].append(corpus)
            if reverse:
                corpora[corpus.direction.reversed].append(corpus.orient_pairs(corpus.direction.reversed))
    return {direction: Corpus.concatenate(members) for direction, members in corpora.items()}


def _split_by_direction(dataset: Any) -> list[Corpus]:
    examples: dict[Direction, list[tuple[str, str, _Row]]] = defaultdict(list)
    for row in _read_rows(dataset):
        texts = {
            normalize_language(key): text.strip() for key, text in row.translation.items() if text and text.strip()
        }
        for src, tgt in combinations(texts, 2):
            examples[Direction(src, tgt)].append((texts[src], texts[tgt], row))
    if not examples:
        raise UserError("The dataset has no row with two languages.")
    return [Corpus.from_pairs(direction, *_collect_columns(members)) for direction, members in examples.items()]


def extract_sentences(data: Any, argument_name: str) -> Sequence[str]:
    """Return the non-empty sentences of a list, or of a dataset's `text` column. `None` has none."""
    if data is None:
        return []
    if isinstance(data, Corpus):
        return data.sides[0]
    lines = data
    if hasattr(data, "column_names"):
        _require_sized_dataset(data)
        lines = data["text"][:] if "text" in data.column_names else data
    lines = None if isinstance(lines, str | os.PathLike) else list(lines)
    if lines is None or not all(isinstance(line, str | None) for line in lines):
        raise UserError(f"{argument_name} must be a list of sentences, or a dataset with a `text` column.")
    sentences = [line.strip() for line in lines if line and line.strip()]
    if not sentences:
        raise UserError(f"{argument_name} is empty.")
    return sentences
