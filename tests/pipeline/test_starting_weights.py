import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from hf_lowres import Translator, compare, run
from hf_lowres.pipeline.starting_weights import collect_added_characters
from hf_lowres.report.page import write_comparison
from hf_lowres.report.terminal import format_comparison

from fixtures import toys

BURMESE_WORDS = ["အနီ", "အစိမ်း", "သေး", "ခွေး", "ကြောင်", "အိမ်", "ရေ", "ပင်", "မြင်", "ချစ်", "ယနေ့", "ဒီမှာ"]
LEXICON = dict(zip(toys.ENGLISH, BURMESE_WORDS, strict=True))
PAIRS = [(source, " ".join(map(LEXICON.get, source[:-1].split())) + "။") for source, _ in toys.TRAIN[:60]]


@pytest.fixture(scope="module", params=[("marian", "new-language"), ("t5", "finetune")], ids="-".join)
def unimproved_run(request, tmp_path_factory, toy):
    """Its dev set is German, which training on Burmese can only harm."""
    family, recipe = request.param
    directory = tmp_path_factory.mktemp(family)
    initial_model = toy(family, trained=True)
    splits = {"train": PAIRS, "dev": toys.UNSEEN[:20], "test": toys.UNSEEN[20:]}
    files = {key: toys.write_tsv(directory / f"{key}.tsv", pairs) for key, pairs in splits.items()}
    training = {"max_steps": 4, "learning_rate": 0.1, "use_cpu": toys.USE_CPU}
    keys = {
        "model": initial_model,
        "src": "en",
        "tgt": "de",
        "clean": False,
        "training": training,
        "out": directory / "run",
    }
    return initial_model, run(recipe, keys | files)


def test_unimproved_run_keeps_the_added_characters(unimproved_run):
    _, result = unimproved_run
    tokenizer = AutoTokenizer.from_pretrained(result.model)
    targets = [target for _, target in PAIRS]
    assert result.metrics["start_won"]
    assert tokenizer.batch_decode(tokenizer(text_target=targets).input_ids, skip_special_tokens=True) == targets
    assert "added characters, with untrained embeddings" in result.metrics["notes"][0]


def test_unimproved_run_keeps_the_initial_weights_without_new_subwords(unimproved_run):
    initial_model, result = unimproved_run
    old, new = (AutoModelForSeq2SeqLM.from_pretrained(path).state_dict() for path in (initial_model, result.model))
    layer_names = [name for name in old if ".layer" in name]
    torch.testing.assert_close([new[name] for name in layer_names], [old[name] for name in layer_names], atol=0, rtol=0)
    old_tokens, new_tokens = (
        set(AutoTokenizer.from_pretrained(path).get_vocab()) for path in (initial_model, result.model)
    )
    assert new_tokens - old_tokens == set(result.metrics["stages"][0]["added"]["characters"])
    sources = [source for source, _ in toys.UNSEEN]
    assert Translator(result.model)(sources) == Translator(initial_model, "en", "de")(sources)


def test_evaluate_marks_an_unimproved_run(unimproved_run):
    initial_model, result = unimproved_run
    scores = compare([initial_model, result.folder, result.model], toys.write_tsv("test.tsv", toys.UNSEEN[:3]))
    assert [system.get("start_won") for system in scores["test"][0]["systems"]] == [None, True, True]
    assert f"{result.folder} has its starting model's weights" in format_comparison(scores)
    write_comparison(Path("page.html"), scores, [])
    assert "training did not improve them" in Path("page.html").read_text(encoding="utf-8")


def test_evaluate_marks_a_stored_run_by_its_note(unimproved_run):
    _, result = unimproved_run
    metrics = {key: value for key, value in result.metrics.items() if key != "start_won"}
    (result.folder / "metrics.json").write_text(json.dumps(metrics), encoding="utf-8")
    assert compare(result.folder)["test"][0]["systems"][0]["start_won"]


def test_collect_added_characters_follows_kept_parts_of_each_model():
    parts = [
        {"added": {"characters": "ŋ"}, "reverse_added": {"characters": "ß"}, "direction": "both"},
        {"added": {"characters": "ɛ"}, "kept": False},
        {"added": {"characters": "č"}, "direction": "reverse"},
    ]
    records = [{"added": None, "parts": parts}, {"first": {"added": {"characters": "µ"}}}]
    assert collect_added_characters(records) == "µŋ"
    assert collect_added_characters(records, "reverse") == "ß"
