"""Time and peak memory of every command and stage kind, at a base size and at ten times that size.

Training is limited to two optimizer steps, because its time depends on the step count and not on the data size.
Commands are timed including start-up. Recipes run from Python, each in a fork of a process that has done the
imports.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.running import CONTENDERS, print_table, read_lines, run_process, write_lines

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def _write_data(options: argparse.Namespace, work_directory: Path, size: int) -> None:
    sentences_by_language = {code: read_lines(options.data / f"train.{code}") for code in ("en", "de", "fr")}
    for code, sentences in sentences_by_language.items():
        monolingual_sentences = (
            sentences[2 * size :][:size] if code == "en" else sentences[2 * size :][size // 10 :][:size]
        )
        parts = {
            "train": sentences[:size],
            "general": sentences[size : 2 * size],
            "text": monolingual_sentences,
            "dev": sentences[-30:],
            "test": sentences[-60:-30],
        }
        for name, part in parts.items():
            write_lines(work_directory / f"{name}.{code}", part)


def _build_commands(model: str, work_directory: Path) -> dict[str, list[Any]]:
    languages = ["--src-lang", "en", "--tgt-lang", "de"]
    pairs = work_directory / "train"
    texts = [work_directory / "text.en", work_directory / "text.de"]
    keys = [
        f"model={model}",
        "src=en",
        "tgt=de",
        f"train={pairs}",
        "training.max_steps=2",
        f"out={work_directory / 'run'}",
    ]
    return {
        "dictionary": ["dictionary", pairs, *languages, "-o", work_directory / "words.tsv"],
        "induce-dictionary": ["induce-dictionary", *texts, *languages, "--dictionary", work_directory / "words.tsv"],
        "inspect": ["inspect", pairs, *languages, "--model", model],
        "translate": ["translate", model, *languages, "-i", texts[0], "--beam", 1],
        "evaluate": ["evaluate", model, *languages, "--test", pairs, "--beam", 1],
        "export --trim": ["export", model, *languages, "--trim", pairs, "-o", work_directory / "export"],
        "run finetune": ["run", "finetune", *keys],
    }


def _build_recipes(work_directory: Path) -> dict[str, dict[str, Any]]:
    """Return recipes by name that together contain every stage kind."""
    train, general, dictionary = (
        {key: str(work_directory / name)}
        for key, name in (("train",) * 2, ("general",) * 2, ("dictionary", "words.tsv"))
    )
    mono_src = {"mono_src": str(work_directory / "text.en")}
    mono_tgt = {"mono_tgt": str(work_directory / "text.de")}
    monolingual = mono_src | mono_tgt
    greedy = {"beam": 1}
    french = {"src": "de", "tgt": "fr", "train": {"path": train["train"], "src": "de", "tgt": "en"}, "dev": None}
    parent = {"general": {"path": general["general"], "src": "en", "tgt": "fr"}}
    stages = {
        "pairs": (train | monolingual | dictionary, {
            "filter": {"scorer": "model"}, "substitute": {}, "extract-phrases": {}, "rare-words": {}, "train": {},
            "multitask": {}, "curriculum": {}, "untranslated": {},
        }),
        "text": (train | monolingual, {
            "add-language": {}, "pretrain": {}, "paraphrase": greedy, "backtranslate": greedy, "dual": {},
            "iterate": {"rounds": 1, "synthesis": greedy}, "student": greedy,
        }),
        "domains": (train | general, {"select": {}, "mix": {}, "discriminate": {}, "take-turns": {}}),
        "fusion": (train | mono_tgt, {"language-model": {}, "deep-fusion": {}, "shallow-fusion": {"weights": [0.1]}}),
        "anchors": (monolingual | dictionary, {
            "anchor": {}, "fuse": {"kind": "embeddings"}, "unsupervised": {"view": "forward"},
            "bi-view": greedy | {"view": "forward"},
        }),
        "encoder": (train | mono_src, {"pretrained-encoder": {"encoder": ENCODER}, "single-encoder": greedy}),
        "start": (monolingual | dictionary, {"start": {"kind": "words"}}),
        "phrase-based": (monolingual | dictionary | {"training": None}, {"phrase-based": {"rounds": 1}}),
        "word-by-word": (monolingual | dictionary | {"training": None}, {"word-by-word": {}}),
        "mine": (train | monolingual, {"mine": {"scorer": "dictionary", "threshold": 1.0}, "train": {}}),
        "scratch": (train | monolingual | {"model": "scratch"}, {"word-vectors": {}, "multilingual": {}}),
        "transfer": (train | parent, {"parent": {}, "new-vocabulary": {}}),
        "auto": (train | monolingual | general | dictionary, {"auto": {}}),
        "distil": (french, {"distil": greedy}),
        "pivot": (french | {"train": None, "training": None}, {"pivot": {}}),
    }  # fmt: skip
    common_keys = {"src": "en", "tgt": "de", "test": str(work_directory / "test"), "training": {"max_steps": 2}}
    return {
        name: common_keys | ({"dev": str(work_directory / "dev")} if "train" in data else {}) | data
        | {"stages": {use: {"use": use, **stage_options} for use, stage_options in kinds.items()}}
        for name, (data, kinds) in stages.items()
    }  # fmt: skip


def benchmark_scaling(options: argparse.Namespace, work_directory: Path) -> None:
    cells_by_job: dict[str, list[list[str]]] = defaultdict(lambda: [["", ""], ["", ""]])
    for column, size in enumerate((options.size, 10 * options.size)):
        (data_directory := work_directory / str(size)).mkdir()
        _write_data(options, data_directory, size)
        for name, arguments in _build_commands(options.small, data_directory).items():
            if name in (options.only or [name]) or name == "dictionary":
                try:
                    process = run_process("-m", "hf_lowres", *arguments)
                    cells = [f"{process.seconds:.1f}", f"{process.peak_gb:.2f}"]
                except RuntimeError as error:
                    cells = [str(error).splitlines()[-1], ""]
                cells_by_job[f"`{name}`"][column] = cells
        for name, recipe in _build_recipes(data_directory).items():
            if name in (options.only or [name]):
                (data_directory / f"{name}.yaml").write_text(
                    json.dumps({"model": options.small} | recipe), encoding="utf-8"
                )
        for name, cells in run_process(CONTENDERS / "stages.py", data_directory).result.items():
            cells_by_job[name][column] = cells
    header = ["", f"seconds, {options.size:,} lines", "peak GB", "seconds, ten times that", "peak GB"]
    print_table(
        "Growth",
        header,
        [[name, *base_cells, *large_cells] for name, (base_cells, large_cells) in cells_by_job.items()],
    )
