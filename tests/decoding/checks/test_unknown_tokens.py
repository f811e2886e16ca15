import pytest

from hf_lowres import Translator
from hf_lowres.decoding.backends.base import Hypothesis
from hf_lowres.decoding.search import SearchOptions, get_base_search
from hf_lowres.models.pretrained_model import LoadedModel

from fixtures.scripted_search import translate_line


@pytest.fixture(params=["marian", "t5"])
def translator(toy, request):
    return Translator(toy(request.param, trained=True))


def script_backend(translator, text, text_without_unknown):
    """Make the backend generate `text`, whose missing characters become the unknown token."""
    search = get_base_search(translator._search)

    def generate(jobs, codec):
        for job in jobs:
            (ids,) = codec.spec.vocabulary.encode([text_without_unknown if job.suppress_unknown else text], target=True)
            yield [Hypothesis(ids, True, -0.1)] * (len(job.sources) * job.n_best)

    search.backend.generate = generate


def test_capital_that_the_vocabulary_lacks_is_restored(translator):
    script_backend(translator, "Über Wasser.", "ber Wasser.")
    assert translate_line(translator, "over water.") == ("Über Wasser.", ())


def test_unknown_symbol_is_avoided(translator):
    script_backend(translator, "rot ☂ Hund.", "rot Hund.")
    assert translate_line(translator, "red dog.") == ("rot Hund.", ())


def test_word_is_never_delivered_without_its_unknown_letter(translator):
    script_backend(translator, "rot Kœter.", "rot Kter.")
    assert translate_line(translator, "red dog.") == ("rot K\ufffdter.", ("unknown_character",))


@pytest.mark.parametrize("backend", ["ctranslate2", "transformers"])
def test_backend_suppresses_the_unknown_token(toy, backend, tmp_path):
    model = LoadedModel.load(toy(trained=True))
    model.model.final_logits_bias[0, model.spec.vocabulary.unk_id] = 30
    model.save(tmp_path / "unknown")
    search = get_base_search(Translator(tmp_path / "unknown", backend=backend, beam=1)._search)
    (candidates,) = search.translate(["red dog sees here."], SearchOptions(suppress_unknown=True))
    assert candidates[0].text == "rot Hund sieht hier."
