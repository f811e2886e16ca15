import errno
import os
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file

from hf_lowres import UserError, cli
from hf_lowres.cli import commands, dictionary, program  # noqa: F401  (they register with the real program)
from hf_lowres.files import catch_write_errors, create_temporary_directory, whole, write_text
from hf_lowres.models.pretrained_model import LoadedModel


def test_whole_leaves_only_the_old_file_after_a_failure():
    write_text(Path("file"), "old")
    with pytest.raises(KeyboardInterrupt), whole(Path("file")) as partial_path:
        partial_path.write_text("new")
        raise KeyboardInterrupt
    assert os.listdir() == ["file"]
    assert Path("file").read_text(encoding="utf-8") == "old"


def save_with_torch(path):
    with path.open("wb") as stream:
        torch.save(torch.zeros(100_000), stream)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(bytes(400_000)),
        save_with_torch,
        lambda path: save_file({"a": torch.zeros(100_000)}, path),
    ],
)
def test_catch_write_errors_reports_a_full_disk_from_any_library(write):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match="The disk is full"), catch_write_errors(Path("file")):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            write(Path("file"))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_load_model_names_a_full_temporary_directory(toy, family):
    resource = pytest.importorskip("resource")
    model = toy(family)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match=r"The temporary directory .* is full .* set TMPDIR"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            LoadedModel.load(model)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_create_temporary_directory_reports_that_none_is_usable(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: ["absent"])
    with pytest.raises(UserError, match=r"No usable temporary directory .* set TMPDIR"), create_temporary_directory():
        pass


def test_main_reports_a_full_disk_from_a_library(monkeypatch, capsys):
    monkeypatch.setattr(program, "app", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device", "kernels")))
    monkeypatch.setattr(cli, "signal", Mock())
    monkeypatch.setattr(cli, "atexit", Mock())
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert "The disk is full: could not write kernels" in capsys.readouterr().err
