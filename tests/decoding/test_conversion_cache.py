import shutil

import pytest

from hf_lowres import Translator
from hf_lowres.decoding.backends import conversion_cache
from hf_lowres.models.model_directory import ModelDirectory


def overwrite_middle(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 64] = b"\x55" * 64
    file.write_bytes(content)


def truncate(file):
    file.write_bytes(file.read_bytes()[:20])


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("model.bin", truncate),
        ("model.bin", overwrite_middle),
        ("shared_vocabulary.json", lambda file: file.unlink()),
        ("transformers_config.json", truncate),
        ("checksums.json", truncate),
    ],
)
def test_translator_rebuilds_a_corrupted_conversion(toy, tmp_path, name, corrupt):
    model = shutil.copytree(toy(trained=True), tmp_path / "model", ignore=shutil.ignore_patterns(".*"))
    expected = Translator(model)("red dog sees here.")
    file = conversion_cache.get_conversion_path(ModelDirectory(model), "int8") / name
    expected_size = file.stat().st_size
    corrupt(file)
    assert not conversion_cache.get_conversion_path(ModelDirectory(model), "int8").exists()
    assert Translator(model)("red dog sees here.") == expected
    assert file.stat().st_size == expected_size


def test_get_conversion_path_checks_the_shared_cache_and_keeps_an_intact_conversion(toy, tmp_path):
    model = ModelDirectory(shutil.copytree(toy("t5"), tmp_path / "stock"))
    conversion_cache.store_conversion(model, path := conversion_cache.get_conversion_path(model, "int8"), "int8")
    (path / ".DS_Store").touch()
    assert conversion_cache.get_conversion_path(model, "int8").exists()
    truncate(path / "model.bin")
    assert not conversion_cache.get_conversion_path(model, "int8").exists()


def test_get_conversion_path_does_not_modify_a_read_only_model(toy, tmp_path, monkeypatch):
    model = ModelDirectory(shutil.copytree(toy(trained=True), tmp_path / "model", ignore=shutil.ignore_patterns(".*")))
    conversion_cache.store_conversion(model, path := conversion_cache.get_conversion_path(model, "int8"), "int8")
    monkeypatch.setattr(conversion_cache.os, "access", lambda *_: False)
    assert conversion_cache.get_conversion_path(model, "int8") == path
    truncate(path / "model.bin")
    assert conversion_cache.get_conversion_path(model, "int8") is None
    assert path.exists()
