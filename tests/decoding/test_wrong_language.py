"""Off-target output: measuring it, contrastive decoding, and the retry."""

import json

import pytest
import torch

from hf_lowres import Translator, UserError, compare
from hf_lowres.decoding.backend_loading import load_backend, load_inference_spec
from hf_lowres.decoding.backends.base import Hypothesis
from hf_lowres.decoding.backends.contrastive import compute_contrastive_scores
from hf_lowres.decoding.search import get_base_search
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.identification import LanguageIdentifier, identify_output_languages
from hf_lowres.text.languages import Direction

from fixtures import toys

ENGLISH, GERMAN, FRENCH, UNKNOWN_LANGUAGE = map(
    list, zip(*toys.convert_to_languages(toys.TRAIN[:200], "en", "de", "fr", "cs"), strict=True)
)
LONG_INDICES = [i for i, line in enumerate(FRENCH) if line.count(" ") > 3][:20]


def test_compare_computes_off_target_rates_for_an_unknown_language(tmp_path):
    hypotheses = list(UNKNOWN_LANGUAGE)
    for index in LONG_INDICES[:10]:
        hypotheses[index] = GERMAN[index]
    hypotheses[LONG_INDICES[10]] = "The weather in the mountains was much better than we had expected it to be."
    (tmp_path / "hypotheses.txt").write_text("\n".join(hypotheses), encoding="utf-8")
    test = toys.write_tsv("test.tsv", zip(GERMAN, UNKNOWN_LANGUAGE, strict=True))
    (system,) = compare([], test, hypotheses="hypotheses.txt", src_lang="de", tgt_lang="qaa")["test"][0]["systems"]
    assert (system["off_target"], system["copy_rate"], system["produced"]) == (0.055, 0.05, {"de": 0.05, "en": 0.005})


def test_identify_output_languages_ignores_the_builtin_identifier_for_an_unknown_target():
    line = "The weather in the mountains was much better than we had expected it to be."
    assert [identify_output_languages([line, "OK"], Direction("de", tgt), None) for tgt in ("fr", "pcm")] == [
        ["en", "fr"],
        ["pcm"] * 2,
    ]


def test_language_identifier_can_be_saved_and_extended(tmp_path):
    LanguageIdentifier({"de": GERMAN, "fr": FRENCH}).save(tmp_path / "saved")
    extended = LanguageIdentifier({"qaa": UNKNOWN_LANGUAGE}, LanguageIdentifier.load(tmp_path / "saved"))
    assert extended.identify([side[LONG_INDICES[0]] for side in (GERMAN, FRENCH, UNKNOWN_LANGUAGE)], "fr") == [
        "de",
        "fr",
        "qaa",
    ]


def test_contrastive_scores_match_hand_computed_values():
    scores = torch.tensor([[0.5, 0.4, 0.1, 0.0], [0.9, 0.05, 0.05, 0.0], [0.0, 0.1, 0.9, 0.0]]).log()
    actual = compute_contrastive_scores(scores, [1, -0.1, -0.7]).exp()
    torch.testing.assert_close(actual, torch.tensor([0.41, 0.325, 1e-7, 0]), atol=1e-8, rtol=1e-5)


@pytest.mark.parametrize("family", ["marian-tags", "mbart25", "mbart50", "t5"])
def test_contrast_changes_the_output_only_with_a_large_weight(toy, family):
    def translate(**options):
        return Translator(toy(family, trained=True), backend="transformers", guards=False, **options)(ENGLISH[:8])

    language = {} if family == "marian-tags" else {"language_contrast": 1e-9}
    expected = translate()
    assert translate(source_contrast=1e-9, **language) == expected
    assert translate(language_contrast=2 if language else 0, source_contrast=2) != expected


@pytest.mark.parametrize("family", ["marian", "mbart25", "mbart50", "t5"])
def test_backends_give_the_same_log_probabilities(toy, family):
    model_directory = fetch_model(toy(family, trained=True))
    tokenizer = TranslationTokenizer(load_inference_spec(model_directory), Direction("en", "de"))
    inputs = tokenizer.encode_sources(ENGLISH[:6]), tokenizer.encode_targets(GERMAN[3:9]), tokenizer
    ctranslate2_scores, transformers_scores = (
        load_backend(model_directory, name, "float32").compute_log_probabilities(*inputs)
        for name in ("ctranslate2", "transformers")
    )
    torch.testing.assert_close(ctranslate2_scores, transformers_scores, atol=2e-3, rtol=1e-3)


def test_translator_retries_only_the_off_target_sentence(trilingual, monkeypatch):
    translator = Translator(trilingual, "en", "fr")
    sources = [ENGLISH[i] for i in LONG_INDICES[:3]]
    expected = translator(sources)
    search = get_base_search(translator._search)
    generate = search.backend.generate
    (source_ids,) = search.tokenizer.encode_sources(sources[:1])
    (copied_ids,) = search.tokenizer.encode_targets(sources[:1])

    def generate_with_copy(requests, tokenizer):
        """Insert a copy of one source as its best hypothesis."""
        for request, hypotheses in zip(requests, generate(requests, tokenizer), strict=True):
            if source_ids in request.sources:
                start = request.sources.index(source_ids) * request.n_best
                hypotheses[start : start + request.n_best] = [
                    Hypothesis.from_generated_ids(copied_ids, tokenizer),
                    *hypotheses[start : start + request.n_best - 1],
                ]
            yield hypotheses

    monkeypatch.setattr(search.backend, "generate", generate_with_copy)
    assert translator(sources) == expected
    assert translator.events["retried"] == 1
    assert translator.events["off_target"] == 0


def test_translator_counts_and_logs_remaining_off_target_output(trilingual, messages):
    translator = Translator(trilingual, "de", "fr")
    hypotheses = translator([GERMAN[i] for i in LONG_INDICES])
    assert 10 < translator.events["off_target"] <= sum(line not in FRENCH for line in hypotheses)
    assert "do not seem to be in French" in messages.text
    assert "pivot" in messages.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language_contrast": 0.1}, "not such a model"),
        ({"source_contrast": 0.7, "backend": "ctranslate2"}, "needs the transformers backend"),
        ({"source_contrast": -1}, "from 0 to 2"),
    ],
)
def test_translator_rejects_an_unsupported_contrast(toy, options, message):
    with pytest.raises(UserError, match=message):
        Translator(toy("marian", trained=True), **options)


def test_translator_loads_a_manifest_of_format_1(toy, tmp_path):
    fetch_model(toy("marian", trained=True)).copy_to(tmp_path / "old")
    file = tmp_path / "old/hf_lowres.json"
    format_1_keys = "directions base_model licence untrained unfamiliar trimmed added_tags added_from pieces scores"
    content = json.loads(file.read_text(encoding="utf-8"))
    file.write_text(json.dumps({"format": 1} | {key: content[key] for key in format_1_keys.split()}), encoding="utf-8")
    assert Translator(tmp_path / "old")(ENGLISH[:5]) == Translator(toy("marian", trained=True))(ENGLISH[:5])
