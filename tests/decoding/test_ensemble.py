from pathlib import Path

import pytest
import torch
from filelock import FileLock

from hf_lowres import Translator, UserError, compare
from hf_lowres.decoding.backends.ensemble import mix_probabilities

from fixtures import toys
from fixtures.two_domains import DRY, WET, convert_to_estate_domain

SOURCES = [source for source, _ in toys.UNSEEN]


@pytest.fixture
def models(toy, shared_directory):
    """Return two models, which translate "house" as Haus and as Baum. The second has one more character."""

    def get_model_directories(family):
        path = shared_directory / f"{family}-estates"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                data = [*convert_to_estate_domain(toys.TRAIN), ("dog.", "ɲ.")]
                trainer = toys.create_trainer(toy(family, trained=True), data=data, max_steps=120, learning_rate=3e-3)
                trainer.train()
                trainer.save_model(path)
        return toy(family, trained=True), path

    return get_model_directories


def test_mix_probabilities_applies_each_sentences_weights():
    probabilities = torch.tensor([[[0.9, 0.1], [0.5, 0.5]], [[0.2, 0.8], [0.0, 1.0]]])
    actual = (
        mix_probabilities(probabilities.log().unsqueeze(2), torch.tensor([[0.5, 0.5], [0.2, 0.8]])).exp().squeeze(1)
    )
    torch.testing.assert_close(actual, torch.tensor([[0.55, 0.45], [0.1, 0.9]]))


@pytest.mark.parametrize(("family", "beam"), [("marian", 4), ("mbart50", 4), ("t5", 1)])
def test_ensemble_with_one_nonzero_weight_equals_that_model(models, family, beam):
    first, second = models(family)
    single_outputs = [Translator(model, beam=beam, backend="transformers")(SOURCES) for model in (first, second)]
    ensemble_outputs = [
        Translator(first, beam=beam, ensemble=second, weights=weights)(SOURCES) for weights in ([1, 0], [0, 2])
    ]
    assert ensemble_outputs == single_outputs
    assert single_outputs[0] != single_outputs[1]


def test_ensemble_weights_each_sentence_by_its_domain(models):
    first, second = models("marian")
    for name, pairs in (("dry.en", DRY), ("wet.en", WET)):
        Path(name).write_text("\n".join(source for source, _ in pairs), encoding="utf-8")
    arguments = ["--ensemble", second, "--weight", "dry.en", "--weight", "wet.en"]
    output = toys.run_cli("translate", first, *arguments, stdin="red house sees.\nred house water.\n").stdout
    assert output == "rot Haus sieht.\nrot Baum Wasser.\n"
    test = toys.write_tsv(
        "test.tsv", [("red house sees.", "rot Haus sieht."), ("red house water.", "rot Baum Wasser.")]
    )
    systems = compare([first, second], test, ensemble=True, weights=["dry.en", "wet.en"])["test"][0]["systems"]
    assert [system["chrf"] == 100 for system in systems] == [False, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1]}, "a weight each"),
        ({"weights": [1, "text.en"]}, "all numbers, or all files"),
        ({"weights": [1, -1]}, "must not be negative"),
        ({"backend": "ctranslate2"}, "needs the transformers backend"),
        ({"ensemble": (), "weights": [1, 1]}, "`weights` requires `ensemble`"),
        ({"ensemble": "t5"}, "must share a vocabulary"),
    ],
)
def test_ensemble_rejects_invalid_options(toy, options, message):
    options = {"ensemble": "marian"} | options
    options["ensemble"] = options["ensemble"] and toy(options["ensemble"], trained=True)
    with pytest.raises(UserError, match=message):
        Translator(toy(trained=True), **options)
