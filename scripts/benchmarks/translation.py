"""Translation speed compared with the stock tools, a student's speed compared with its teacher's, and start-up time."""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.running import CONTENDERS, format_table, print_table, read_lines, run_process, write_lines

# Random weights never end a sentence.
FIXED_LENGTH = 24


def benchmark_translation(options: argparse.Namespace, work_directory: Path) -> None:
    from huggingface_hub import constants
    from sacrebleu import corpus_chrf

    source = options.data / "test.en"
    output = work_directory / "output"
    converted_model = work_directory / "plain"
    references = read_lines(options.data / "test.de")
    has_ctranslate2 = find_spec("ctranslate2") is not None
    if has_ctranslate2:
        converter = ["-m", "ctranslate2.converters.transformers", "--quantization", "int8"]
        run_process(*converter, "--model", options.t5, "--output_dir", converted_model)
    for beam in options.beams:
        # A new HF_HOME for each beam, so that the first call has to convert the model.
        environment = os.environ | {
            "HF_HOME": str(work_directory / f"home-{beam}"),
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        }
        if options.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        stock_command = [CONTENDERS / "translation.py", options.t5, source, output, beam, options.device]
        hf_lowres_command = ["-m", "hf_lowres", "translate", options.t5, "--tgt-lang", "de", "--beam", beam]
        hf_lowres_command += ["-i", source, "-o", output]
        contenders = {"`generate()`, sorted by length": stock_command}
        if has_ctranslate2:
            contenders["plain CTranslate2 int8, converted beforehand"] = [*stock_command, converted_model]
            contenders["hf-lowres, first use of the model"] = hf_lowres_command
        contenders["hf-lowres"] = hf_lowres_command
        results = {}
        for name, arguments in contenders.items():
            seconds = run_process(*arguments, environment=environment).seconds
            hypotheses = read_lines(output)
            results[name] = (len(references) / seconds, corpus_chrf(hypotheses, [references]).score)
        baseline = next(iter(results.values()))[0]
        rows = [
            [name, f"{speed:.1f}", f"{speed / baseline:.2f}x", f"{chrf:.2f}"] for name, (speed, chrf) in results.items()
        ]
        print_table(f"Translation, beam {beam}, start-up included", ["", "sentences/s", "ratio", "chrF"], rows)


def compare_decoders(options: argparse.Namespace, work_directory: Path) -> None:
    """Compare the PyTorch decoder with `generate()` on the model `--translator`, which defaults to `--t5`."""
    for beam in options.beams:
        arguments = [options.translator or options.t5, options.data, "--device", options.device, "--beam", beam]
        results = run_process(CONTENDERS / "decoding.py", *arguments).result
        print(format_decoder_results(f"The PyTorch decoder, beam {beam}, without start-up", results), flush=True)


def compare_decoders_on_shape(options: argparse.Namespace, work_directory: Path) -> None:
    """Compare the decoders at opus-mt's size, with random weights and a fixed output length."""
    run_process(CONTENDERS / "shapes.py", "marian", options.data, work_directory / "marian")
    for beam in options.beams:
        arguments = [work_directory / "marian", options.data, "--device", options.device, "--beam", beam]
        results = run_process(CONTENDERS / "decoding.py", *arguments, "--length", FIXED_LENGTH).result
        print(format_decoder_results(f"Marian-base shape, beam {beam}, {FIXED_LENGTH} tokens", results), flush=True)


def format_decoder_results(title: str, results: dict[str, dict[str, float]]) -> str:
    """Return a table of what contenders/decoding.py prints. Its first entry is the default `generate()`."""
    stock_speeds = [result["speed"] for name, result in results.items() if name.startswith("`generate()`")]
    rows = []
    for name, result in results.items():
        speed = result["speed"]
        rows.append([name, f"{speed:,.1f}", f"{speed / stock_speeds[0]:.2f}x", f"{speed / max(stock_speeds):.2f}x"])
        rows[-1] += [f"{result['chrf']:.2f}", f"{result['agreement']:.1%}"] if "chrf" in result else ["", ""]
    header = ["", "sentences/s", "to default", "to best `generate()`", "chrF", "same output as default"]
    return format_table(title, header, rows)


def benchmark_student(options: argparse.Namespace, work_directory: Path) -> None:
    from yaml import safe_load

    teacher = safe_load((options.student / "recipe.yaml").read_text(encoding="utf-8"))["model"]
    run_process("-m", "hf_lowres", "export", teacher, "--format", "ctranslate2", "-o", work_directory / "teacher")
    for beam in options.beams:
        arguments = work_directory / "teacher", options.student / "ctranslate2", options.data, beam
        results = run_process(CONTENDERS / "student.py", *arguments).result
        best_teacher_speed = max(speed for name, (speed, _) in results.items() if name != "student")
        rows = [
            [name, f"{speed:.0f}", f"{speed / best_teacher_speed:.2f}x", f"{chrf:.2f}"]
            for name, (speed, chrf) in results.items()
        ]
        print_table(f"A student, beam {beam}, without start-up", ["", "sentences/s", "to the best", "chrF"], rows)


def benchmark_startup(options: argparse.Namespace, work_directory: Path) -> None:
    program = str(Path(sys.executable).with_name("hf-lowres"))
    source = write_lines(work_directory / "in", ["A dog runs."])
    translate_arguments = ["translate", options.t5, "--tgt-lang", "de", "-i", source]
    commands = {"--help": ["--help"], "recipes": ["recipes"], "translate, one sentence": translate_arguments}
    # The first call converts the model.
    times = {
        name: sorted(run_process(*arguments, program=program).seconds for _ in range(5))
        for name, arguments in commands.items()
    }
    print_table(
        "Start-up", ["", "seconds, the median of 5"], [[name, f"{seconds[2]:.2f}"] for name, seconds in times.items()]
    )
