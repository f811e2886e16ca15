"""Add each language to each model, and print the fraction of lines that do not survive a tokenization round trip.

    python scripts/check_round_trips.py --known news.en --texts news.am news.zh ... --models MODEL ...

A file's extension is its language. Each is added as the target and as the source, with learned subwords. `after` is
the worst of hf-lowres before saving, and of hf-lowres and plain Transformers after it. `known` counts the lines of
the known language whose tokenization changes.
"""

import argparse
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from hf_lowres.models.editing.vocabulary_extension import add_languages
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.pretrained_model import LoadedModel, load_tokenization_spec, suppress_transformers_output
from hf_lowres.models.tokenization.tokenizer_coverage import measure_coverage
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction, normalize_language
from hf_lowres.text.lines import read_lines
from hf_lowres.text.normalise import normalize_nfc


def read_text_file(file: Path) -> tuple[str, list[str]]:
    return normalize_language(file.suffix[1:]), [normalize_nfc(line) for line in read_lines(file) if line.strip()]


def check_round_trip(name: str, known: tuple[str, list[str]], new: tuple[str, list[str]], is_target: bool) -> str:
    model = LoadedModel.load(name)
    code, texts = new
    stock_spec = model.spec
    codes, sides = zip(*((known, new) if is_target else (new, known)), strict=True)
    addition = add_languages(model, Direction(*codes), sides, max_subwords=None)
    model.set_default_direction(TranslationTokenizer(model.spec, Direction(*codes)))
    with tempfile.TemporaryDirectory() as model_directory, suppress_transformers_output():
        model.save(Path(model_directory))
        saved_spec = load_tokenization_spec(ModelDirectory(Path(model_directory)))
        transformers_tokenizer = AutoTokenizer.from_pretrained(model_directory)
    ids = transformers_tokenizer(**{"text_target" if is_target else "text": texts}).input_ids
    decoded_texts = transformers_tokenizer.batch_decode(ids, skip_special_tokens=True)
    mismatch_fraction = sum(
        text.split() != decoded.split() for text, decoded in zip(texts, decoded_texts, strict=True)
    ) / len(texts)
    before, *after = (measure_coverage(spec, code, texts, is_target) for spec in (stock_spec, model.spec, saved_spec))
    unaffected_texts = [text for text in known[1] if set(addition.characters).isdisjoint(text)]
    tokenizations = (
        spec.vocabulary.encode(unaffected_texts, target=not is_target) for spec in (stock_spec, saved_spec)
    )
    worst_fraction = max(mismatch_fraction, *(coverage["damaged_share"] for coverage in after))
    return (
        f"before {before['damaged_share']:.1%}, after {worst_fraction:.2%}, "
        f"subwords per word {before['pieces_per_word']} to {after[1]['pieces_per_word']}, "
        f"known {sum(old != new for old, new in zip(*tokenizations, strict=True))}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--known", type=Path, required=True)
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    parser.add_argument("--models", nargs="+", required=True)
    options = parser.parse_args()
    for name in options.models:
        for file in options.texts:
            for role in ("target", "source"):
                result = check_round_trip(name, read_text_file(options.known), read_text_file(file), role == "target")
                print(f"{name} {file.name} as {role}: {result}", flush=True)
