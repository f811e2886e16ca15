"""The Makefile and the wheel."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(os.name == "nt" or not shutil.which("make"), reason="needs make")
def test_make_passes_keys_exactly_as_typed(tmp_path):
    program = tmp_path / "venv/bin/hf-lowres"
    program.parent.mkdir(parents=True)
    program.write_text(f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv[1:]))", encoding="utf-8")
    program.chmod(0o755)
    (tmp_path / "venv/.installed").touch()
    keys = [f"out=$(shell touch {tmp_path}/ran)", 'train=[it\'s $HOME.tsv, `b`; "c" #d]', "training.max_steps=5"]
    command = ["make", "-s", "-C", ROOT, f"VENV={tmp_path}/venv", "recipe=finetune", "dry_run=true", *keys]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert json.loads(process.stdout) == ["run", "finetune", *keys, "--dry-run"]
    assert not (tmp_path / "ran").exists()


def test_wheel_contains_every_module_recipe_and_template(tmp_path):
    source = tmp_path / "source"
    for directory in ("hf_lowres", "recipes"):
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {file.relative_to(source).as_posix() for file in source.rglob("*") if file.is_file()}
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "-w", "-n", "-o", "dist", source], check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("dist").iterdir())) as wheel:
        wheel.extractall("installed")
        actual = {
            name.replace("hf_lowres/recipes/builtin", "recipes") for name in wheel.namelist() if "dist-info" not in name
        }
    assert actual == expected
    listing = subprocess.run(
        [sys.executable, "-m", "hf_lowres", "recipes"], cwd="installed", capture_output=True, text=True
    )
    assert "quickstart" in listing.stdout
