import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from hf_lowres import UserError
from hf_lowres.models.fetch import FALLBACK_MODEL, fetch_default_model, fetch_model
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.text.languages import Direction

from fixtures import toys


def test_fetch_model_downloads_only_model_files_and_caches_them(hub, toy):
    extra_files = {
        "pytorch_model.bin": b"duplicate",
        "tf_model.h5": b"duplicate",
        "script.py": b"",
        "README.md": b"---\nlicense: mit\n---",
    }
    hub.add("lab/fetched", toy(), **extra_files)
    directory = fetch_model("lab/fetched")
    assert {file.name for file in directory.path.iterdir()} & set(extra_files) == {"README.md"}
    assert (directory.read_manifest().base_model, directory.read_manifest().licence) == ("lab/fetched", "mit")
    hub.reset()
    assert fetch_model("lab/fetched") == directory
    assert not hub.requests


def test_fetch_model_adds_card_and_manifest_to_a_transformers_cache(hub, toy):
    hub.add("lab/seen", toy(trained=True), **{"README.md": b"---\nlicense: mit\n---"})
    AutoTokenizer.from_pretrained("lab/seen")
    AutoModelForSeq2SeqLM.from_pretrained("lab/seen")
    assert fetch_model("lab/seen").read_manifest().directions
    assert (fetch_model("lab/seen").path / "README.md").exists()
    hub.rejects_all_requests = True
    assert fetch_model("lab/seen").read_manifest().directions


def test_load_reads_pickled_weights_without_safetensors(hub, toy, tmp_path):
    torch.save(toys.load_weights(toy()), "weights.bin")
    hub.add("lab/old", toy(), **{"pytorch_model.bin": (tmp_path / "weights.bin").read_bytes()})
    del hub.repos["lab/old"].files["model.safetensors"]
    assert LoadedModel.load("lab/old").spec.name == "Marian"


def test_fetch_default_model_falls_back_only_if_opus_mt_does_not_exist(hub, toy):
    hub.add("Helsinki-NLP/opus-mt-en-de", toy())
    hub.add(FALLBACK_MODEL, toy("mbart50"))
    assert fetch_default_model(Direction("en", "de-CH")).hub_name == "Helsinki-NLP/opus-mt-en-de"
    assert fetch_default_model(Direction("en", "fr")).hub_name == FALLBACK_MODEL
    hub.rejects_all_requests = True
    assert fetch_default_model(Direction("en", "fr")).hub_name == FALLBACK_MODEL
    with pytest.raises(UserError, match="Cannot fetch model Helsinki-NLP/opus-mt-en-cs"):
        fetch_default_model(Direction("en", "cs"))


@pytest.mark.parametrize("name", ["lab/missing", "runs/finetune/model", "./model"])
def test_fetch_model_names_a_missing_model(hub, name):
    with pytest.raises(UserError, match=f"Model {name} not found"):
        fetch_model(name)
