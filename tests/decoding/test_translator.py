import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import Translator, UserError
from hf_lowres.decoding.checks.degeneration import has_repetition
from hf_lowres.decoding.search import batch_by_length, get_base_search
from hf_lowres.hub.card import create_usage_snippet
from hf_lowres.metrics.scores import compute_score
from hf_lowres.models.pretrained_model import LoadedModel

from fixtures import toys

SOURCES, REFERENCES = map(list, zip(*toys.UNSEEN, strict=True))


@pytest.fixture(scope="module")
def translator(toy):
    return Translator(toy(trained=True))


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_translator_agrees_with_plain_transformers_for_every_architecture(toy, family):
    model_directory = toy(family, trained=True)
    expected = Translator(model_directory, backend="transformers", guards=False)(SOURCES)
    assert compute_score("chrf", expected, REFERENCES, "de") > 90

    namespace = {}
    exec(create_usage_snippet(LoadedModel.load(model_directory).spec, str(model_directory)), namespace)
    assert [namespace["translate"](source) for source in SOURCES] == expected
    assert Translator(model_directory, precision="float32", guards=False)(SOURCES) == expected
    assert compute_score("chrf", Translator(model_directory)(SOURCES), expected, "de") > 94


def test_translator_preserves_lines_without_letters_and_surrounding_whitespace(translator):
    lines = ["", "   ", "12.5 %", "...", "  red dog sees here.\t", ""]
    assert translator(lines) == [*lines[:4], "  rot Hund sieht hier.\t", ""]
    assert translator([]) == []


def test_translator_translates_every_sentence_of_a_line(translator):
    first, second = "red dog sees here.", "(small cat loves today."
    assert translator(f"{first} {second}\u2028{first}") == "{} {}\u2028{}".format(*translator([first, second, first]))


@pytest.mark.parametrize("guards", [True, False])
def test_translator_splits_an_overlong_sentence_without_truncation(toy, guards):
    translator = Translator(toy(trained=True), guards=guards)
    line = "red dog sees, " * 100 + "green water here."
    encoded_sources = []
    backend = get_base_search(translator._search).backend
    generate = backend.generate

    def record_sources(requests, tokenizer):
        encoded_sources.extend(ids for request in requests for ids in request.sources)
        return generate(requests, tokenizer)

    backend.generate = record_sources
    assert translator(line).endswith("hier.")
    assert max(map(len, encoded_sources)) <= 64
    parts = get_base_search(translator._search).tokenizer.decode(encoded_sources)
    assert set(" ".join(parts).split()) == set(line.split())
    assert translator.events["split"] >= 8


def test_stream_consumes_its_input_lazily(translator):
    translations = translator.stream(itertools.cycle(SOURCES))
    assert list(itertools.islice(translations, len(SOURCES))) == translator(SOURCES)


@pytest.mark.parametrize("backend", ["ctranslate2", "transformers"])
def test_translator_retries_repetitions_and_logs_unfinished_output(toy, backend, messages):
    model = LoadedModel.load(toy())
    model.model.final_logits_bias[0, model.spec.vocabulary.ids["▁Hund"]] = 50
    model.save(Path("repeating"))
    assert Translator("repeating", backend=backend, guards=False)("red dog.").count("Hund") > 50
    assert "did not finish 1 of 1" in messages.text
    checked_translator = Translator("repeating", backend=backend)
    assert "Hund Hund Hund Hund" not in checked_translator("red dog.")
    assert checked_translator.events["looped"] == 1


def test_has_repetition_ignores_repetitions_that_the_source_has():
    assert has_repetition([1, *[2, 3] * 6], [1, 2, 3])
    assert not has_repetition([1, *[2, 3] * 6], [7] * 6)
    assert not has_repetition([4, 4, 4, 1, 2, 3, 1, 2, 3], [1])


@given(st.lists(st.integers(1, 50)), st.integers(1, 200), st.integers(1, 4))
def test_batch_by_length_covers_each_sentence_once_within_max_tokens(lengths, max_tokens, worker_count):
    batches = batch_by_length([[0] * length for length in lengths], max_tokens, worker_count)
    assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * max(lengths[i] for i in batch) <= max_tokens for batch in batches)


def test_translator_rejects_an_unsupported_direction(toy):
    with pytest.raises(UserError, match="translates en-de, not de-en"):
        Translator(toy(trained=True), "de", "en")


def test_conversion_is_cached_in_the_fine_tuned_model_and_follows_its_weights(toy):
    model_directory = shutil.copytree(toy(trained=True), Path("mine"))
    cache = Path(os.environ["HF_HOME"], "hf-lowres")
    cached = set(cache.rglob("*"))
    before = Translator(model_directory)(SOURCES)
    shutil.copyfile(toy() / "model.safetensors", model_directory / "model.safetensors")
    assert Translator(model_directory)(SOURCES) != before
    assert len(list(model_directory.glob(".ctranslate2/int8-*"))) == 1
    assert set(cache.rglob("*")) == cached


def test_translator_preserves_the_torch_thread_count(toy):
    torch.set_num_threads(2)
    try:
        Translator(toy(trained=True))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.gpu
def test_translator_runs_on_a_gpu(toy):
    assert compute_score("chrf", Translator(toy(trained=True))(SOURCES), REFERENCES, "de") > 90
