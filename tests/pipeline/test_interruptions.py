"""Runs in subprocesses that are killed, or that run out of disk space."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hf_lowres import run
from hf_lowres.recipes.recipe_loader import parse_overrides

from fixtures import toys

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and limits")

# Runs the CLI and injects faults. Each `NAME:FAULT` triggers just before a file or directory is renamed to NAME.
FAULT_INJECTION_SCRIPT = """
import os, resource, signal, sys
from hf_lowres.cli import main

faults = dict(entry.split(":") for entry in sys.argv.pop(1).split(","))

def inject_fault(event, args):
    fault = event == "os.rename" and faults.get(os.path.basename(args[1]))
    if fault == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
    elif fault:
        os.kill(os.getpid(), getattr(signal, fault))

sys.addaudithook(inject_fault)
main()
"""


def run_with_fault(fault, overrides):
    return subprocess.run(
        [sys.executable, "-c", FAULT_INJECTION_SCRIPT, fault, "run", "finetune", *overrides],
        capture_output=True,
        text=True,
    )


@pytest.fixture
def overrides(tmp_path):
    model = toys.save_stock_model("marian", tmp_path / "noisy", dropout=0.1)
    training = ["max_steps=40", "eval_steps=10", "learning_rate=0.01", f"use_cpu={toys.USE_CPU}"]
    data = toys.write_tsv("pairs.tsv", toys.TRAIN)
    return [f"model={model}", "src=en", "tgt=de", f"train={data}", *(f"training.{option}" for option in training)]


def assert_resumed_run_equals_uninterrupted_run(overrides):
    resumed = run("finetune", parse_overrides(overrides))
    uninterrupted = run("finetune", parse_overrides(overrides), out="uninterrupted")
    assert toys.has_same_weights(resumed.model, uninterrupted.model)
    assert resumed.metrics["test"] == uninterrupted.metrics["test"]
    assert resumed.metrics["stages"][0]["dev"] == uninterrupted.metrics["stages"][0]["dev"]
    assert os.listdir("runs") == ["finetune"]
    assert not list(resumed.folder.rglob("*.partial"))


def test_run_resumes_after_repeated_kills_to_identical_weights(overrides):
    for name in ["run.json", "checkpoint-0", "checkpoint-30", "stage.json", "metrics.json"]:
        assert run_with_fault(f"{name}:SIGKILL", overrides).returncode == -signal.SIGKILL
    assert_resumed_run_equals_uninterrupted_run(overrides)


def test_run_reports_sigterm_and_a_full_disk_and_stays_resumable(overrides):
    stopped = run_with_fault("checkpoint-10:SIGTERM", overrides)
    assert stopped.returncode == 143
    assert "same command again" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    disk_full = run_with_fault("checkpoint-20:full", overrides)
    assert disk_full.returncode == 2
    assert "Resuming from step 11" in disk_full.stderr
    assert "Traceback" not in disk_full.stderr
    assert disk_full.stderr.splitlines()[-1].startswith("Error: The disk is full")
    assert Path("runs/finetune/stages/finetune/checkpoint-20/optimizer.pt").exists()
    assert_resumed_run_equals_uninterrupted_run(overrides)


def test_accelerate_launch_runs_a_recipe_in_two_processes(overrides):
    process = toys.launch_processes("-m", "hf_lowres", "run", "finetune", *overrides, "minutes=20")
    assert process.returncode == 0, process.stderr
    metrics = json.loads(Path("runs/finetune/metrics.json").read_text(encoding="utf-8"))
    assert process.stdout.count("Report:") == 1
    assert metrics["stages"][0]["updates"] == 40
    assert metrics["test"][0]["after"]["chrf"] > metrics["test"][0]["before"]["chrf"]
