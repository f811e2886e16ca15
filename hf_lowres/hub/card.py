"""The model card. It is generated from the manifest only, so it contains no user text, paths or file names."""

import json
from collections.abc import Iterable
from typing import Any

import yaml

from hf_lowres.metrics.scores import METRICS
from hf_lowres.metrics.verdict import format_verdict
from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec
from hf_lowres.models.manifest import ANCHORS_FILE, LANGUAGE_MODEL_FILE, WORD_LIST_FILES
from hf_lowres.text.languages import Direction, get_base_language, get_english_name

_TRANSFORMERS_SNIPPET = """\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

name = {name}  # the model directory, or the repository id on the Hub
tokenizer = AutoTokenizer.from_pretrained(name)
{setup}\
model = AutoModelForSeq2SeqLM.from_pretrained(name)


def translate(sentence):
    inputs = tokenizer({prefix}sentence, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True).strip()


print(translate({example}))
"""
_TRANSLATOR_SNIPPET = """\
from hf_lowres import Translator

translator = Translator({name}, {src}, {tgt})
print(translator({example}))
"""


def _get_example_sentence(direction: Direction) -> str:
    return (
        "The house is small."
        if get_base_language(direction.src) == "en"
        else f"A sentence in {get_english_name(direction.src)}."
    )


def create_usage_snippet(spec: TokenizationSpec, name: str) -> str:
    """Return Python code that loads the model `name` with Transformers and translates in `spec`'s first direction."""
    direction = spec.get_directions()[0]
    tags = spec.get_tags(direction)
    prefix = spec.get_transformers_prefix(tags)
    return _TRANSFORMERS_SNIPPET.format(
        name=json.dumps(name),
        setup="".join(f"{line}\n" for line in spec.get_transformers_setup(tags)),
        prefix=f"{json.dumps(prefix)} + " if prefix else "",
        example=json.dumps(_get_example_sentence(direction)),
    )


def _create_usage_section(spec: TokenizationSpec, name: str) -> list[str]:
    manifest = spec.manifest
    if not (manifest.has_extra_weights or manifest.kind or {ANCHORS_FILE, LANGUAGE_MODEL_FILE} & manifest.parts.keys()):
        paragraphs = [
            f"```python\n{create_usage_snippet(spec, name)}```",
            f"Pass one sentence at a time, of at most {spec.max_tokens} tokens.",
        ]
        if len(manifest.directions) > 1:
            paragraphs.append(
                "This is the default direction. `hf-lowres export` writes a model and a card for any other direction."
            )
        return paragraphs
    direction = spec.get_directions()[0]
    code = _TRANSLATOR_SNIPPET.format(
        name=json.dumps(name),
        src=json.dumps(direction.src),
        tgt=json.dumps(direction.tgt),
        example=json.dumps(_get_example_sentence(direction)),
    )
    reasons = []
    if manifest.pivot:
        reasons.append(
            f"It translates through {get_english_name(manifest.pivot)}, with the model in `first/` and then the "
            "model in `second/`, or with the first twice. Each `hf_lowres.json` names the base model and its licence."
        )
    if manifest.adapters:
        reasons.append(
            "`adapters/` has a peft adapter for each language's encoder and decoder, and `hf-lowres export` merges one "
            "direction into a standard Transformers model."
        )
    if manifest.phrase_based:
        reasons.append("It is a phrase table with phrases of up to three words, and an n-gram language model.")
    if manifest.has_two_encoders:
        reasons.append("It has a second encoder; the recipe `single-encoder` distills it into a single-encoder model.")
    if LANGUAGE_MODEL_FILE in manifest.parts:
        reasons.append("It decodes with a language model, which `hf-lowres export` omits.")
    if ANCHORS_FILE in manifest.parts:
        reasons.append(f"Source words are first replaced by their translations in `{ANCHORS_FILE}`.")
    return [f"It needs hf-lowres. {' '.join(reasons)}", f"```python\n{code}```"]


def _format_languages(codes: Iterable[str], with_codes: bool = False) -> str:
    return ", ".join(
        f"{get_english_name(code)} (`{code}`)" if with_codes else get_english_name(code)
        for code in dict.fromkeys(codes)
    )


def _create_feature_notes(spec: TokenizationSpec, has_word_lists: bool) -> list[str]:
    manifest = spec.manifest
    notes = []
    if manifest.domains:
        notes.append(f"It has optional tags for {len(manifest.domains)} domains, which `hf-lowres translate` applies.")
    if manifest.window:
        notes.append("It is trained to use document context, which `hf-lowres translate --documents` provides.")
    if manifest.inline_terms:
        notes.append("It is trained to use the terms of `hf-lowres translate --glossary`.")
    if file_names := ", ".join(f"`{name}`" for name in WORD_LIST_FILES if name in manifest.parts):
        availability = "`hf-lowres translate` applies" if has_word_lists else "are not in this repository"
        notes.append(f"Any scores below were measured with its word lists ({file_names}), which {availability}.")
    return notes


def render_model_card(spec: TokenizationSpec, name: str, has_word_lists: bool = True) -> str:
    """Return the model card as Markdown with YAML front matter.

    Args:
        spec (`TokenizationSpec`):
            The model's tokenization spec, which holds its manifest.
        name (`str`):
            The repository id or directory that the usage snippet loads.
        has_word_lists (`bool`, *optional*, defaults to `True`):
            Whether the glossary and other word lists are distributed with the model.
    """
    manifest = spec.manifest
    source_codes, target_codes = zip(*(manifest.directions or spec.get_directions()[:1]), strict=True)
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "translation",
        "language": list(dict.fromkeys(map(get_base_language, source_codes + target_codes))),
        "base_model": manifest.base_model,
        "license": manifest.licence,
        "tags": ["translation", "hf-lowres"],
        "metrics": ["chrf", "bleu"] if manifest.scores else None,
    }
    front_matter = yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)
    provenance = "The training data, and any base model, may have their own licence terms."
    if manifest.base_model or manifest.licence:
        link = f"[{manifest.base_model}](https://huggingface.co/{manifest.base_model})"
        licence = f"is under the licence `{manifest.licence}`" if manifest.licence else "has no licence on record"
        provenance = f"It is based on {link if manifest.base_model else 'a model'}, which {licence}. "
        provenance += "The training data may have its own licence terms."
    paragraphs = [
        f"---\n{front_matter}---",
        f"# {_format_languages(source_codes)} to {_format_languages(target_codes)} translation",
        f"This {spec.name} model translates {_format_languages(source_codes, with_codes=True)} "
        f"into {_format_languages(target_codes, with_codes=True)}, "
        f"and was {'built' if manifest.kind else 'trained'} with hf-lowres. {provenance}",
        "## Use",
        *_create_usage_section(spec, name),
        *_create_feature_notes(spec, has_word_lists),
    ]
    if manifest.scores:
        paragraphs += ["## Scores", *map(_format_test_scores, manifest.scores)]
        signatures = manifest.scores[0]["signatures"]
        paragraphs.append("\n".join(f"- {METRICS[name]}: `{signature}`" for name, signature in signatures.items()))
    return "\n\n".join(paragraphs) + "\n"


def _format_test_scores(test: dict[str, Any]) -> str:
    systems = {"This model": test["after"], "Starting model": test["before"], "Copying the source": test["copy"]}
    if test["before_is_copy"]:
        del systems["Starting model"]
    rows = [["", *METRICS.values()], ["---", *["---:"] * len(METRICS)]]
    rows += [[title, *(f"{scores[name]:.1f}" for name in METRICS)] for title, scores in systems.items()]
    table = "\n".join("| " + " | ".join(row) + " |" for row in rows)
    off_target_rate = test["after"].get("off_target")
    off_target_note = (
        "" if off_target_rate is None else f" {off_target_rate:.1%} of its output was in the wrong language."
    )
    languages = f"{get_english_name(test['src'])}-{get_english_name(test['tgt'])}"
    return f"On {test['pairs']:,} {languages} test pairs:\n\n{table}\n\n{format_verdict(test)}{off_target_note}"
