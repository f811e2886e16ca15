import os
import shutil
import stat
from pathlib import Path

import pytest

from hf_lowres import run
from hf_lowres.decoding.export import export
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.pretrained_model import LoadedModel

from fixtures import toys

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def set_group_umask(toy):
    toy(trained=True)
    toy("mbart50")
    previous_umask = os.umask(0o027)
    yield
    os.umask(previous_umask)


def get_modes(directory):
    files = (file for file in Path(directory).rglob("[!.]*") if file.is_file())
    return {stat.S_IMODE(file.stat().st_mode) for file in files}


def test_run_and_export_give_weights_the_mode_of_other_files(toy):
    options = {"model": toy(trained=True), "src": "en", "tgt": "de", "train": toys.write_tsv("t.tsv", toys.TRAIN[:30])}
    result = run("finetune", options, training={"max_steps": 2, "use_cpu": toys.USE_CPU})
    assert list(result.folder.glob("stages/*/checkpoint-*/model.safetensors"))
    assert get_modes(result.folder) == {0o640}
    for format_name in ("transformers", "ctranslate2"):
        assert get_modes(export(result.model, format_name, format_name)) == {0o640}


def test_save_gives_adapter_weights_the_mode_of_other_files(toy):
    model = LoadedModel.load(toy("mbart50"))
    model.adapters.add_adapters(["encoder-en", "decoder-de"], 2)
    model.save(Path("adapted"))
    assert list(Path("adapted/adapters").rglob("*.safetensors"))
    assert get_modes("adapted") == {0o640}


def test_copy_to_resets_the_mode_of_weights_but_not_of_the_original(toy, tmp_path):
    original = shutil.copytree(toy(trained=True), tmp_path / "original")
    (original / "model.safetensors").chmod(0o600)
    ModelDirectory(original).copy_to(Path("copy"))
    assert get_modes("copy") == {0o640}
    assert stat.S_IMODE((original / "model.safetensors").stat().st_mode) == 0o600
