"""Inspecting parallel data before training."""

import os
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hf_lowres.corpus.cleaning import analyze_corpus, describe_misalignment
from hf_lowres.corpus.load import check_output_is_not_input, parse_data, read_item, resolve_data_direction
from hf_lowres.corpus.spec import DataItem
from hf_lowres.corpus.table import BLANK, Corpus
from hf_lowres.decoding.backend_loading import load_inference_spec
from hf_lowres.decoding.file_translation import open_output
from hf_lowres.errors import UserError
from hf_lowres.files import catch_write_errors
from hf_lowres.lexicon.terminology.glossary import Glossary
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.tokenization.tokenizer_coverage import measure_coverage
from hf_lowres.pipeline.jsonl_files import format_json_lines, iterate_translation_rows
from hf_lowres.text.alphabet import find_extra_letters, sample_by_stride
from hf_lowres.text.languages import Direction

_EXAMPLE_COUNT = 3
_ALPHABET_SAMPLE_SIZE = 5000


def inspect(
    data: Any,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    glossary: Any = None,
    output: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Report which pairs are read from `data`, and which of them cleaning would drop for which reason.

    Args:
        data (`str`, `dict` or `list`):
            Parallel data, specified as in a recipe's `train`.
        src_lang (`str`, *optional*):
            The source language. Required unless the first data item has `src`.
        tgt_lang (`str`, *optional*):
            The target language. Required unless the first data item has `tgt`.
        model (`str` or `os.PathLike`, *optional*):
            A model whose tokenizer coverage of the data is reported.
        glossary (`str`, `dict` or `list`, *optional*):
            A glossary, of which the terms that the pairs contradict are reported.
        output (`str` or `os.PathLike`, *optional*):
            A file, or `-` for standard output, that receives the uncleaned pairs as JSON Lines.
        encoding (`str`, *optional*):
            The text encoding of the files, if not UTF-8.

    Returns:
        `dict[str, Any]`: The report that `hf-lowres inspect --json` prints.
    """
    items = parse_data(data)
    if not (src_lang or items[0].src) or not (tgt_lang or items[0].tgt):
        raise UserError("The languages of the data are unknown. Pass --src-lang and --tgt-lang.")
    direction = resolve_data_direction(items, src_lang, tgt_lang)
    model_directory = None if model is None else fetch_model(model)
    terms = None if glossary is None else Glossary.read(glossary, direction, encoding)
    corpus = Corpus.concatenate([read_item(item, direction, "train", encoding) for item in items])
    is_readable = np.asarray(corpus.table["flaw"].is_null()) & (corpus.get_drop_reasons() != BLANK)
    pairs = corpus.take(np.flatnonzero(is_readable))
    if output is not None:
        input_items = list(items)
        if glossary and not isinstance(glossary, dict):
            input_items += parse_data(glossary)
        _write_pairs(pairs, None if os.fspath(output) == "-" else Path(output), input_items)
    cleaning = analyze_corpus(corpus)
    unread_counts = Counter(filter(None, corpus.table["flaw"].to_pylist()))
    drop_counts = Counter(reason for reason in cleaning.reasons.tolist() if reason not in (None, BLANK, *unread_counts))
    kept_pairs = corpus.take(np.flatnonzero(cleaning.keep_mask))
    analyzed_pairs = kept_pairs or pairs
    sample = analyzed_pairs.take(sample_by_stride(range(len(analyzed_pairs)), _ALPHABET_SAMPLE_SIZE))
    extra_letters = map(find_extra_letters, (sample.sources, sample.targets))

    def select_examples(mask: np.ndarray) -> list[dict[str, Any]]:
        indices: Any = np.flatnonzero(mask)
        examples = corpus.take(sample_by_stride(indices, _EXAMPLE_COUNT))
        return examples.table.select(["origin", "line", "source", "target"]).to_pylist()

    report = {
        "format": 1,
        **corpus.direction._asdict(),
        "pairs": len(pairs),
        "files": dict(Counter(pairs.table["origin"].to_pylist())),
        "not_read": dict(unread_counts),
        "kept": len(kept_pairs),
        "dropped": dict(drop_counts.most_common()),
        "samples": select_examples(cleaning.keep_mask),
        "dropped_samples": {reason: select_examples(cleaning.reasons == reason) for reason in drop_counts},
        "extra_letters": dict(zip(corpus.direction, extra_letters, strict=True)),
        "slips": cleaning.misalignments,
        "warnings": [*map(describe_misalignment, cleaning.misalignments[:10]), *cleaning.warnings],
        "faults": cleaning.errors,
    }
    if terms:
        report["contradicted_terms"] = terms.find_contradicted_terms(analyzed_pairs)
    if model_directory:
        report["tokenizer"] = _measure_tokenizer_coverage(model_directory, analyzed_pairs)
    return report


def _measure_tokenizer_coverage(model: ModelDirectory, pairs: Corpus) -> dict[str, Any]:
    manifest = model.read_manifest()
    if manifest.phrase_based:
        raise UserError(f"{model} is a phrase-based model, which has no tokenizer. Remove --model.")
    # A pivot system encodes sources with its first model, and generates targets with its second.
    src, tgt = pairs.direction
    directions = Direction(src, manifest.pivot or tgt), Direction(manifest.pivot or src, tgt)
    models = model.get_pivot_models() if manifest.pivot else [model, model]
    source_spec, target_spec = map(cache(load_inference_spec), map(ModelDirectory.select_direction, models, directions))
    untagged = source_spec.find_untagged_languages(directions[0]) + target_spec.find_untagged_languages(directions[1])
    return {
        "model": str(model),
        "untagged": list(dict.fromkeys(untagged)),
        "source": measure_coverage(source_spec, src, pairs.sources, is_target=False),
        "target": measure_coverage(target_spec, tgt, pairs.targets, is_target=True),
    }


def _write_pairs(pairs: Corpus, output_path: Path | None, input_items: list[DataItem]) -> None:
    check_output_is_not_input(output_path, input_items, pairs.direction)
    with open_output(output_path) as stream, catch_write_errors(output_path or Path("standard output")):
        stream.writelines(line.encode() for line in format_json_lines(iterate_translation_rows(pairs)))
        stream.flush()
