import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from hf_lowres import Translator, UserError
from hf_lowres.cli.commands import app

from fixtures import toys

LINES = ["red dog sees here.", "", "42", "small cat\u2028green water here."]


@pytest.fixture
def model(toy):
    Translator(toy(trained=True))
    return toy(trained=True)


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_translate_keeps_line_for_line_through_pipes_and_files(model):
    expected = "".join(f"{line}\n" for line in Translator(model)(LINES))
    piped = toys.run_cli("translate", model, stdin="\n".join(LINES), env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (piped.stdout, piped.stderr) == (expected, "")
    Path("in.txt").write_bytes("".join(f"{line}\r\n" for line in LINES).encode("utf-16"))
    assert invoke_cli("translate", model, "-i", "in.txt", "-o", "new/out.txt") == ""
    assert Path("new/out.txt").read_bytes() == expected.encode()


def test_translate_answers_a_line_before_the_next_is_written(model):
    with subprocess.Popen(
        toys.build_command("translate", model), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdin.write(b"red dog sees here.\n")
        process.stdin.flush()
        assert b"Hund" in process.stdout.readline()


def test_translate_leaves_files_unchanged_on_error(model):
    Path("in.txt").write_bytes(b"red dog.\n\xff\n")
    Path("out.txt").write_bytes(b"earlier")
    os.link("in.txt", "alias.txt")
    for output, message in [("alias.txt", "is the input too"), ("out.txt", "in.txt, line 2")]:
        with pytest.raises(UserError, match=message):
            invoke_cli("translate", model, "-i", "in.txt", "-o", output)
    assert [Path(name).read_bytes() for name in sorted(os.listdir())] == [b"red dog.\n\xff\n"] * 2 + [b"earlier"]


def test_evaluate_compares_models_and_files(model, toy):
    test = toys.write_tsv("test.tsv", toys.UNSEEN)
    Path("perfect.txt").write_text("".join(f"{target}\n" for _, target in toys.UNSEEN), encoding="utf-8")
    arguments = ["evaluate", toy(), model, "--test", test, "--hypotheses", "perfect.txt"]
    (scores,) = json.loads(invoke_cli(*arguments, "--json"))["test"]
    pretrained, tuned, perfect = scores["systems"]
    assert pretrained["chrf"] < 20
    assert 90 < tuned["chrf"] <= perfect["chrf"] == 100
    assert tuned["p_value"]["chrf"] < 0.01
    assert f"{scores['copy']['chrf']:.1f}" in invoke_cli(*arguments)
    with pytest.raises(UserError, match=r"perfect\.txt has 40 lines but the test data has 9"):
        invoke_cli("evaluate", model, "--test", "{path: test.tsv, lines: 1-9}", "--hypotheses", "perfect.txt")


def test_run_output_can_be_exported_and_pushed(toy, hub):
    keys = [
        f"model={toy()}",
        "src=en",
        "tgt=de",
        f"train={toys.write_tsv('p.tsv', toys.TRAIN)}",
        "training.max_steps=3",
    ]
    assert "stage finetune: train on" in invoke_cli("run", "finetune", "--dry-run", *keys)
    assert not Path("runs").exists()
    stdout = invoke_cli("run", "finetune", *keys)
    assert all(text in stdout for text in ("reference", "before", "after", "chrF", "report.html"))
    invoke_cli("export", "runs/finetune", "-o", "fast", "--format", "ctranslate2")
    invoke_cli("push", "runs/finetune", "me/mine")
    assert Path("fast/model.bin").exists()
    assert hub.repos["me/mine"].private


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run finetune src=en tgt=de train=nowhere.tsv", "nowhere.tsv not found"),
        ("run finetune src=en tgt=de train=p.tsv model=lab/nowhere", "lab/nowhere not found"),
        ("run finetune src=en tgt=de train=p.tsv model={model} training.learning_rate=1e30", "NaN"),
        ("translate {model} --tgt-lang Germn", "Unknown language"),
        ("translate {model} -i nowhere.txt", "nowhere.txt"),
    ],
)
def test_user_error_exits_with_code_2_and_one_message(model, arguments, message):
    toys.write_tsv("p.tsv", toys.TRAIN)
    process = toys.run_cli(*(argument.format(model=model) for argument in arguments.split()))
    assert (process.returncode, process.stdout) == (2, "")
    assert "Traceback" not in process.stderr
    assert process.stderr.count("Error: ") == 1
    assert message in process.stderr.splitlines()[-1]


@pytest.mark.parametrize("arguments", ["--help", "recipes", "translate {model} --backend ctranslate2"])
def test_quick_commands_import_no_torch(model, arguments):
    arguments = [argument.format(model=model) for argument in arguments.split()]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *toys.build_command(*arguments)[1:]],
        input=b"red dog.",
        capture_output=True,
    )
    imported = {line.split(b"|")[-1].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert process.stdout
    assert b"typer" in imported
    assert b"transformers" not in imported
    assert b"torch" not in imported or sys.modules["torch"].cuda.is_available()
