from pathlib import Path

import ctranslate2
import pytest
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from hf_lowres import Translator, UserError, export
from hf_lowres.decoding.export import check_conversion
from hf_lowres.models.conversion import convert_to_ctranslate2
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction

from fixtures import toys

SOURCES = [source for source, _ in toys.UNSEEN]


@pytest.mark.parametrize("family", toys.FAMILIES)
@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_export_translates_like_the_original_model(toy, family, precision):
    export_directory = export(toy(family, trained=True), "fast", "ctranslate2", precision=precision)
    assert Translator(export_directory)(SOURCES) == Translator(toy(family, trained=True), precision=precision)(SOURCES)


def test_export_works_in_plain_ctranslate2(toy):
    export(toy("mbart50", trained=True), "fast", "ctranslate2")
    tokenizer = AutoTokenizer.from_pretrained("fast")
    tokens = tokenizer.convert_ids_to_tokens(tokenizer.encode(SOURCES[0]))
    (result,) = ctranslate2.Translator("fast").translate_batch([tokens], target_prefix=[["de_DE"]])
    ids = tokenizer.convert_tokens_to_ids(result.hypotheses[0])
    assert tokenizer.decode(ids, skip_special_tokens=True) == Translator("fast", beam=2)(SOURCES[0])


def test_check_conversion_detects_a_different_model(toy):
    tuned = LoadedModel.load(toy(trained=True))
    convert_to_ctranslate2(LoadedModel.load(toy()), Path("other"), "int8")
    with pytest.raises(UserError, match="differs from its source"):
        check_conversion(tuned, Path("other"), TranslationTokenizer(tuned.spec, Direction("en", "de")), "int8")


def test_conversion_does_not_modify_the_loaded_weights(toy):
    model = LoadedModel.load(toy())
    convert_to_ctranslate2(model, Path("fast"), "int8")
    model.save(Path("after"))
    assert toys.has_same_weights("after", toy())


def test_transformers_export_defaults_to_the_requested_direction(toy):
    export(toy("mbart50"), "plain", src_lang="fr", tgt_lang="cs")
    tokenizer = AutoTokenizer.from_pretrained("plain")
    model = AutoModelForSeq2SeqLM.from_pretrained("plain")
    generated_ids = model.generate(**tokenizer("red", return_tensors="pt"), max_length=4)[0]
    assert tokenizer.convert_ids_to_tokens([tokenizer.encode("red")[0], generated_ids[1]]) == ["fr_XX", "cs_CZ"]


def test_export_rejects_a_nonempty_output_directory(toy):
    with pytest.raises(UserError, match="already exists"):
        export(toy(trained=True), toy(trained=True))
