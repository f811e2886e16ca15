import runpy
import sys
from pathlib import Path

import pytest

from fixtures import toys

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPT_OPTIONS = {
    "dual_learning": ["--tgt", "de", "--mono_src", "corpus.en", "--mono_tgt", "corpus.de"],
    "domain_discriminator": ["--tgt", "de", "--general", "corpus"],
    "doc2doc": ["--tgt", "de"],
    "language_adapters": ["--targets", "de", "fr", "--adapter_rank", "2"],
}


def write_corpus(prefix, pairs):
    """Write line-aligned files with documents of two sentences."""
    languages = ("en", "de", "fr")
    rows = toys.create_rows_in_languages(pairs, *languages)
    for language in languages:
        lines = [row["translation"][language] + "\n" * (1 + index % 2) for index, row in enumerate(rows)]
        Path(f"{prefix}.{language}").write_text("".join(lines), encoding="utf-8")


def test_every_example_has_options():
    assert {script.stem for script in EXAMPLES.glob("*.py")} == SCRIPT_OPTIONS.keys()


@pytest.mark.parametrize("name", SCRIPT_OPTIONS)
def test_example_trains_evaluates_and_saves(trilingual, monkeypatch, capsys, name):
    write_corpus("corpus", toys.TRAIN[:20])
    write_corpus("dev", toys.UNSEEN[:2])
    options = ["--model", str(trilingual), "--src", "en", "--train", "corpus", "--dev", "dev", "--output_dir", "out"]
    options += ["--max_steps", "1", "--batch_tokens", "100", "--no_save_full_model", "--use_cpu", str(toys.USE_CPU)]
    monkeypatch.setattr(sys, "argv", [name, *options, *SCRIPT_OPTIONS[name]])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "eval_loss" in capsys.readouterr().out
    assert Path("out/model/hf_lowres.json").exists()
