import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from hf_lowres import TranslationArguments, TranslationTrainer, Translator, UserError, export
from hf_lowres.hub.card import create_usage_snippet
from hf_lowres.metrics.scores import compute_score
from hf_lowres.models.editing.vocabulary_extension import add_languages
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.tokenizer_coverage import measure_coverage
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction

from fixtures import toys

EN_HCH = Direction("en", "hch")
HCH_EN = Direction("hch", "en")
ENGLISH_LINES = [source for source, _ in toys.TRAIN]
NEW_LANGUAGE_LINES = [target for _, target in toys.convert_to_new_language(toys.TRAIN)]
OTHER_SCRIPT_LINES = ["می‌خواهم ½ ﬁ µ", "今天很好，对吧？", "ሰላም። क्षत्रिय ɛ̀ ọ́…", "“x” ’y’ {z} \\ 👩‍⚕️"]


def load_extended_model(directory, direction=EN_HCH, lines=NEW_LANGUAGE_LINES + OTHER_SCRIPT_LINES, **options):
    model = LoadedModel.load(directory)
    texts = [ENGLISH_LINES, lines] if direction == EN_HCH else [lines, ENGLISH_LINES]
    extension = add_languages(model, direction, texts, **options)
    tokenizer = TranslationTokenizer(model.spec, direction)
    model.set_default_direction(tokenizer)
    return model, tokenizer, extension


@pytest.mark.parametrize("max_subwords", [0, None])
@pytest.mark.parametrize("direction", [EN_HCH, HCH_EN], ids=["target", "source"])
@pytest.mark.parametrize("family", toys.FAMILIES)
def test_add_languages_covers_new_text_and_preserves_known_ids(toy, tmp_path, family, direction, max_subwords):
    model, tokenizer, extension = load_extended_model(toy(family), direction, max_subwords=max_subwords)
    assert "ɛ" in extension.characters
    assert bool(extension.pieces) == (max_subwords is None)
    model.save(tmp_path / "model")
    texts = NEW_LANGUAGE_LINES[:50] + OTHER_SCRIPT_LINES
    is_target = direction == EN_HCH
    reloaded = TranslationTokenizer(LoadedModel.load("model").spec, direction)
    for spec in (tokenizer.spec, reloaded.spec):
        assert measure_coverage(spec, "hch", texts, is_target)["damaged_share"] == 0
    assert reloaded.encode_sources(texts) == tokenizer.encode_sources(texts)
    assert reloaded.encode_targets(texts) == tokenizer.encode_targets(texts)

    old_tokenizer = AutoTokenizer.from_pretrained(toy(family))
    new_tokenizer = AutoTokenizer.from_pretrained("model")
    argument_name = "text_target" if is_target else "text"
    ids = new_tokenizer(**{argument_name: texts}, add_special_tokens=False).input_ids
    assert new_tokenizer.batch_decode(ids, skip_special_tokens=True) == texts
    known_texts = [*toys.GERMAN, *ENGLISH_LINES[:50], "why (quiz)?"]
    expected_ids = old_tokenizer(known_texts, add_special_tokens=False).input_ids
    assert new_tokenizer(known_texts, add_special_tokens=False).input_ids == expected_ids

    old_matrix = AutoModelForSeq2SeqLM.from_pretrained(toy(family)).lm_head.weight
    new_matrix = AutoModelForSeq2SeqLM.from_pretrained("model").lm_head.weight
    tokens = list(old_tokenizer.get_vocab())
    expected_rows = old_matrix[old_tokenizer.convert_tokens_to_ids(tokens)]
    assert new_matrix[new_tokenizer.convert_tokens_to_ids(tokens)].equal(expected_rows)


@pytest.mark.parametrize("family", ["marian", "m2m100", "nllb", "t5"])
def test_add_languages_preserves_the_tokenization_of_known_characters(toy, family):
    old_vocabulary = LoadedModel.load(toy(family)).spec.vocabulary
    new_vocabulary = load_extended_model(toy(family), max_subwords=None)[0].spec.vocabulary

    @given(st.lists(st.sampled_from([*toys.NEW_WORDS, *toys.GERMAN, " ", "a", "t"]), max_size=8))
    def check_encoding(words):
        text = "".join(character for character in "".join(words) if character in old_vocabulary.ids or character == " ")
        for target in (False, True):
            assert new_vocabulary.encode([text], target=target) == old_vocabulary.encode([text], target=target)

    check_encoding()


def test_add_languages_learns_subwords_that_contain_symbols(toy):
    character_spec = load_extended_model(toy("t5"), lines=NEW_LANGUAGE_LINES, max_subwords=0)[0].spec
    subword_spec = load_extended_model(toy("t5"), lines=NEW_LANGUAGE_LINES, max_subwords=None)[0].spec
    assert measure_coverage(character_spec, "hch", NEW_LANGUAGE_LINES, True)["pieces_per_word"] > 4
    assert measure_coverage(subword_spec, "hch", NEW_LANGUAGE_LINES, True)["pieces_per_word"] < 2
    assert any("k+" in subword for subword in subword_spec.vocabulary.ids)


def test_add_languages_initializes_embeddings_from_similar_tokens(toy, monkeypatch):
    monkeypatch.setattr("hf_lowres.models.embedding_resizing._NOISE_SCALE", 0)
    old_model = LoadedModel.load(toy("mbart50"))
    old_matrix = old_model.model.lm_head.weight
    old_ids = old_model.spec.vocabulary.ids
    model, _, extension = load_extended_model(toy("mbart50"), lines=["č ɛ ☃"], related_language="fi")
    matrix = model.model.lm_head.weight
    ids = model.spec.vocabulary.ids
    mean_row = old_matrix.mean(dim=0)
    for character, origin in (("č", old_matrix[old_ids["c"]]), ("ɛ", old_matrix[old_ids["e"]]), ("☃", mean_row)):
        torch.testing.assert_close(matrix[ids[character]], 0.85 * origin + 0.15 * mean_row)
    assert extension.tags == {"hch_XX": "fi_FI"}
    assert matrix[ids["hch_XX"]].equal(old_matrix[old_ids["fi_FI"]])


def test_add_languages_changes_nothing_for_covered_text(toy):
    model = LoadedModel.load(toy("mbart50"))
    assert not add_languages(model, Direction("en", "de"), list(zip(*toys.TRAIN, strict=True)), max_subwords=None)
    assert model.spec.manifest.added_from is None


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_extended_model_learns_and_translates_identically_on_all_backends(toy, family):
    """The new language has a private-use code, and is the source or the target. Half of the families use LoRA."""
    lora = toys.FAMILIES.index(family) % 2 == 1
    is_new_target = family not in ("mbart50", "m2m100")
    train_pairs, test_pairs = (
        [pair if is_new_target else pair[::-1] for pair in toys.convert_to_new_language(pairs)]
        for pairs in (toys.TRAIN, toys.UNSEEN)
    )
    direction = Direction("en", "qaa") if is_new_target else Direction("qaa", "en")
    model = LoadedModel.load(toy(family, trained=True))
    add_languages(model, direction, list(zip(*train_pairs, strict=True)), max_subwords=None)
    initial_matrix = model.model.lm_head.weight.clone()
    first_added_id = model.spec.manifest.added_from
    options = {"max_steps": 350, "batch_tokens": 400, "learning_rate": 6e-3, "label_smoothing_factor": 0.1}
    examples = [{"translation": dict(zip(direction, pair, strict=True))} for pair in train_pairs]
    trainer = TranslationTrainer(
        model,
        TranslationArguments("out", use_cpu=toys.USE_CPU, lora=lora, **options),
        examples,
        src=direction.src,
        tgt=direction.tgt,
    )
    trainer.train()
    trainer.save_model("model")
    saved_model = LoadedModel.load("model")
    trained_matrix = saved_model.model.lm_head.weight
    assert trained_matrix[:first_added_id].equal(initial_matrix[:first_added_id]) == lora
    assert not trained_matrix[first_added_id:].equal(initial_matrix[first_added_id:])

    sources, references = map(list, zip(*test_pairs, strict=True))
    hypotheses = Translator("model", backend="transformers", guards=False)(sources)
    assert compute_score("chrf", hypotheses, references, "qaa") > 50
    assert Translator("model", precision="float32", guards=False)(sources) == hypotheses
    namespace = {}
    exec(re.sub(r"print\(.*", "", create_usage_snippet(saved_model.spec, "model")), namespace)
    assert list(map(namespace["translate"], sources[:5])) == hypotheses[:5]
    tokenizer = TranslationTokenizer(saved_model.spec, direction)
    prefix = saved_model.spec.get_transformers_prefix(tokenizer.tags)
    assert namespace["tokenizer"](prefix + sources[0]).input_ids == tokenizer.encode_sources(sources[:1])[0]


def test_trainer_extends_the_callers_model_and_tokenizer_in_place(toy):
    model = AutoModelForSeq2SeqLM.from_pretrained(toy("t5"))
    tokenizer = AutoTokenizer.from_pretrained(toy("t5"))
    data = [("red dog.", "červený pes.")]
    toys.create_trainer(model, data=data, extras={"processing_class": tokenizer}, add_characters=False)
    assert tokenizer.unk_token_id in tokenizer("červený").input_ids
    toys.create_trainer(model, data=data, extras={"processing_class": tokenizer})
    ids = tokenizer("červený", return_tensors="pt").input_ids
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == "červený"
    assert model(input_ids=ids, labels=ids).loss.isfinite()


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_export_with_trim_shrinks_the_model_and_preserves_translations(toy, family):
    full_model = toy(family, trained=True)
    sources = [source for source, _ in toys.UNSEEN if "dog" not in source]
    corpus_file = toys.write_tsv("text.tsv", [pair for pair in toys.UNSEEN if pair[0] in sources])
    trimmed_model = export(full_model, "trimmed", trim=corpus_file)
    converted_model = export(full_model, "converted", "ctranslate2", trim=corpus_file)
    assert "▁dog" in AutoTokenizer.from_pretrained(full_model).get_vocab()
    assert "▁dog" not in AutoTokenizer.from_pretrained(trimmed_model).get_vocab()
    assert (trimmed_model / "model.safetensors").stat().st_size < (full_model / "model.safetensors").stat().st_size
    expected = Translator(full_model, backend="transformers", beam=1)(sources)
    assert Translator(trimmed_model, backend="transformers", beam=1)(sources) == expected
    assert compute_score("chrf", Translator(converted_model, beam=1)(sources), expected, "de") > 95
    assert measure_coverage(LoadedModel.load(trimmed_model).spec, "en", ["dog quiz"], False)["damaged_share"] == 0
    with pytest.raises(UserError, match=r"was trimmed for en-de|no tag for French"):
        Translator(trimmed_model, "en", "fr")


def test_trainer_scales_updates_of_added_rows_to_large_embeddings(toy):
    model = LoadedModel.load(toy("t5"))
    model.model.shared.weight.data.normal_(std=16)
    trainer = toys.create_trainer(model, data=[("red dog.", "č rot.")], max_steps=1, learning_rate=1e-3, warmup_steps=0)
    initial_matrix = model.model.shared.weight.clone()
    ids = model.spec.vocabulary.ids
    trainer.train()
    # Adam's first step changes each value by the learning rate.
    changes = (model.model.shared.weight - initial_matrix).abs().amax(dim=1)
    assert [changes[ids[token]].item() for token in (".", "č")] == pytest.approx([1e-3, 32e-3], rel=0.02)
