import json
import shutil
import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, BertConfig

from hf_lowres import UserError
from hf_lowres.models.from_scratch import create_untrained_model
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer, resolve_direction
from hf_lowres.text.languages import Direction

from fixtures import toys

EN_DE = Direction("en", "de")
# The tokenizer options and the source prefix that each architecture's documentation prescribes.
DOCUMENTED_USAGE = {
    "marian": ({}, ""),
    "marian-tags": ({}, ">>deu<< "),
    "mbart25": ({"src_lang": "en_XX", "tgt_lang": "de_DE"}, ""),
    "mbart50": ({"src_lang": "en_XX", "tgt_lang": "de_DE"}, ""),
    "m2m100": ({"src_lang": "en", "tgt_lang": "de"}, ""),
    "nllb": ({"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"}, ""),
    "t5": ({}, "translate English to German: "),
    "mt5": ({}, "translate English to German: "),
}


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_translation_tokenizer_matches_transformers_ids(toy, family):
    options, prefix = DOCUMENTED_USAGE[family]
    reference_tokenizer = AutoTokenizer.from_pretrained(toy(family), **options)
    tokenizer = TranslationTokenizer(LoadedModel.load(toy(family)).spec, EN_DE)
    for source, target in [*toys.UNSEEN[:5], ("why  (quiz) ☃?", "grün ☃ 007")]:
        expected = reference_tokenizer(prefix + source, text_target=target)
        labels = expected["labels"][:-1] if family == "mbart25" else expected["labels"]
        assert tokenizer.encode_sources([source]) == [expected["input_ids"]]
        assert tokenizer.encode_targets([target]) == [labels]
        assert tokenizer.decode([labels]) == [reference_tokenizer.decode(labels, skip_special_tokens=True).strip()]


@pytest.mark.parametrize("family", ["marian-tags", "mbart25", "mbart50", "m2m100", "nllb"])
def test_translation_tokenizer_lists_languages_when_a_tag_is_missing(toy, family):
    with pytest.raises(UserError, match=r"no tag for Huichol \(hch\)\. It has .*de"):
        TranslationTokenizer(LoadedModel.load(toy(family)).spec, Direction("en", "hch"))


@pytest.mark.parametrize("family", ["marian", "mbart50", "nllb", "t5"])
def test_encode_targets_escapes_special_tokens_and_normalizes_to_nfc(toy, family):
    tokenizer = TranslationTokenizer(LoadedModel.load(toy(family)).spec, EN_DE)
    (ids,) = tokenizer.encode_targets(["Hund </s> Katze <pad> de_DE"])
    assert ids.count(tokenizer.special_ids.eos_id) == 1
    assert "Katze" in tokenizer.decode([ids])[0]
    assert tokenizer.encode_targets([unicodedata.normalize("NFD", "grün")]) == tokenizer.encode_targets(["grün"])


def test_resolve_direction_infers_only_unambiguous_directions(toy):
    def resolve(family, src=None, tgt=None, trained=False):
        return resolve_direction(LoadedModel.load(toy(family, trained)).spec, src, tgt, "model")

    assert resolve("marian") == EN_DE
    assert resolve("mbart50", trained=True) == EN_DE
    assert resolve("marian-tags", tgt="German") == EN_DE
    assert resolve("mbart50", tgt="fr", trained=True) == Direction("en", "fr")
    for family in ("mbart50", "marian-tags"):
        with pytest.raises(UserError, match="--tgt-lang"):
            resolve(family)


def test_load_converts_fp16_weights_to_fp32(toy, tmp_path):
    shutil.copytree(toy(), "half")
    AutoModelForSeq2SeqLM.from_pretrained("half").half().save_pretrained("half")
    assert {parameter.dtype for parameter in LoadedModel.load("half").model.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda directory: (directory / "model.safetensors").write_bytes(b"truncated"), "Cannot load model"),
        (lambda directory: (directory / "tokenizer.json").unlink(), "no tokenizer files"),
        (lambda directory: (directory / "config.json").write_text("{"), "damaged"),
        (lambda directory: BertConfig().save_pretrained(directory), "type 'bert' cannot be used"),
        (lambda directory: (directory / "hf_lowres.json").write_text(json.dumps({"format": 99})), "newer hf-lowres"),
    ],
)
def test_load_reports_corrupted_files(toy, tmp_path, corrupt, expected_message):
    corrupt(shutil.copytree(toy("t5"), tmp_path / "model"))
    with pytest.raises(UserError, match=expected_message):
        LoadedModel.load(tmp_path / "model")


def test_create_untrained_model_covers_every_character():
    texts = ["ɔkɛ ɲɛ ŋa", "k+x+ 'ɨ́ “x”", "می‌خواهم ½ ﬁ", "今天很好。"]
    tokenizer = TranslationTokenizer(create_untrained_model(texts[:2], texts[2:], EN_DE, seed=1).spec, EN_DE)
    assert tokenizer.decode(tokenizer.encode_targets(texts)) == texts


@pytest.mark.parametrize("family", ["mbart25", "mbart50", "nllb", "t5"])
def test_vocabulary_encodes_identically_with_the_word_cache(toy, monkeypatch, family):
    vocabulary = LoadedModel.load(toy(family)).spec.vocabulary
    monkeypatch.setattr("hf_lowres.models.vocabulary._MIN_LINES_FOR_WORD_CACHE", 2)

    @given(st.lists(st.sampled_from(["red", "Hund", ".", " ", " ", "\t", "\xa0", "☃", "</s>", "▁"])).map("".join))
    def check_encoding(text):
        assert vocabulary.encode([text, "dog"])[0] == vocabulary.encode([text])[0]

    check_encoding()
