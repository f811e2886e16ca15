"""The commands and their arguments. Imports are local to each command, so that `--help` does not load torch."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from hf_lowres import __version__, processes
from hf_lowres.cli.program import Encoding, app, parse_data_arguments, print_result

Model = Annotated[str, Argument(metavar="MODEL", help="A model directory, a run directory or a Hub name.")]
SrcLang = Annotated[str | None, Option(help="The source language. Default: what the model was trained for.")]
TgtLang = Annotated[str | None, Option(help="The target language. Default: what the model was trained for.")]
Beam = Annotated[int, Option(help="The beam size; 1 is greedy search, and about three times as fast.")]
Backend = Annotated[
    Literal["auto", "ctranslate2", "transformers"], Option(help="auto: CTranslate2 on a CPU, Transformers on a GPU.")
]
Precision = Annotated[
    Literal["int8", "float32"] | None, Option(help="The weights' precision. Default for CTranslate2: int8.")
]
LanguageContrast = Annotated[float, Option(help="Contrastive decoding against off-target output; try 0.1.")]
SourceContrast = Annotated[float, Option(help="Contrastive decoding against hallucination; try 0.7.")]
Glossary = Annotated[list[str] | None, Option(metavar="DATA", help="Required term translations. Repeatable.")]
WordLists = Annotated[bool, Option(help="Use the glossary and other word lists that are saved with the model.")]
Weights = Annotated[
    list[str] | None, Option("--weight", help="Once for each model of an ensemble: a number, or text of its domain.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Public = Annotated[bool, Option("--public", help="Make the Hub repository public.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise Exit


def _parse_weights(arguments: list[str] | None) -> list[Any]:
    return [parse_data_arguments([value], "--weight") if value[:1] in "[{" else value for value in arguments or []]


@app.callback()
def hf_lowres(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Adapt a pretrained translation model with little data, and prove that it got better."""


@app.command()
def run(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A name from `hf-lowres recipes`, or a YAML file.")],
    keys: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="src=en tgt=de train=pairs.tsv")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Validate and print the plan without training.")] = False,
    public: Public = False,
) -> None:
    """Train, evaluate and write a report. Repeating the command resumes the run."""
    from hf_lowres.recipes import launch, recipe_loader
    from hf_lowres.report.terminal import format_summary

    result = launch.run(recipe, recipe_loader.parse_overrides(keys or []), dry_run=dry_run, public=public)
    if processes.is_main_process():
        print_result(result if dry_run else format_summary(result))
    processes.destroy_process_group()


@app.command()
def translate(
    model: Model,
    input: Annotated[Path | None, Option("--input", "-i", help="Default: standard input.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: standard output.")] = None,
    src_lang: SrcLang = None,
    tgt_lang: TgtLang = None,
    beam: Beam = 4,
    backend: Backend = "auto",
    precision: Precision = None,
    guards: Annotated[
        bool, Option(help="Split into sentences, and check placeholders, numbers, repetitions and the language.")
    ] = True,
    language_contrast: LanguageContrast = 0,
    source_contrast: SourceContrast = 0,
    glossary: Glossary = None,
    word_lists: WordLists = True,
    domain: Annotated[str | None, Option(help="A domain tag. Default: predicted by the discriminator.")] = None,
    ensemble: Annotated[list[str] | None, Option(metavar="MODEL", help="Another ensemble member. Repeatable.")] = None,
    weights: Weights = None,
    documents: Annotated[bool, Option("--documents", help="Use context. A blank line ends a document.")] = False,
    lm_weight: Annotated[float | None, Option(help="The language model's weight; 0 disables fusion.")] = None,
    encoding: Encoding = None,
    format: Annotated[
        Literal["text", "po", "xliff"] | None, Option(help="The input format. Default: by file extension.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Write one JSON object for each line or message, with its confidence and flags.")
    ] = False,
    n_best: Annotated[int, Option(metavar="N", help="With --json, also list up to N - 1 alternatives.")] = 1,
) -> None:
    """Translate text, line for line; or fill in a PO or XLIFF file, merging it into an existing output."""
    from hf_lowres.decoding.file_translation import FileOptions, translate_file
    from hf_lowres.decoding.translator import Translator

    input_path, output_path = (None if str(path) == "-" else path for path in (input, output))

    def load_translator() -> Translator:
        options: dict[str, Any] = {"language_contrast": language_contrast, "source_contrast": source_contrast}
        options |= {"beam": beam, "backend": backend, "precision": precision, "guards": guards, "domain": domain}
        options |= {"documents": documents, "lm_weight": lm_weight}
        options |= {"word_lists": word_lists, "ensemble": ensemble or (), "weights": _parse_weights(weights)}
        if not glossary:
            return Translator(model, src_lang, tgt_lang, **options)
        from hf_lowres.corpus.load import check_output_is_not_input, parse_data
        from hf_lowres.text.languages import Direction

        items = [
            item.model_copy(update={"encoding": item.encoding or encoding})
            for item in parse_data(parse_data_arguments(glossary, "--glossary"))
        ]
        translator = Translator(model, src_lang, tgt_lang, glossary=items, **options)
        check_output_is_not_input(output_path, items, Direction(translator.src_lang, translator.tgt_lang))
        return translator

    file_options = FileOptions(encoding, format, tgt_lang, as_json, n_best, parses_icu=guards)
    translate_file(load_translator, input_path, output_path, file_options)


@app.command()
def evaluate(
    models: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help="The first is the baseline.")] = None,
    test: Annotated[list[str] | None, Option(metavar="DATA", help="Parallel test data. Repeatable.")] = None,
    hypotheses: Annotated[list[Path] | None, Option(help="A file with one translation per line. Repeatable.")] = None,
    as_json: Json = False,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write an HTML report, which quotes the data.")
    ] = None,
    src_lang: SrcLang = None,
    tgt_lang: TgtLang = None,
    beam: Beam = 4,
    backend: Backend = "auto",
    language_contrast: LanguageContrast = 0,
    source_contrast: SourceContrast = 0,
    glossary: Glossary = None,
    word_lists: WordLists = True,
    ensemble: Annotated[bool, Option("--ensemble", help="Also score the ensemble of all models.")] = False,
    weights: Weights = None,
    wrong_context: Annotated[bool, Option("--wrong-context", help="Also score with shuffled documents.")] = False,
    contrastive: Annotated[list[Path] | None, Option(help="A contrastive test set, as JSON. Repeatable.")] = None,
    annotations: Annotated[Path | None, Option(help="Annotations of the test documents for TC, CP and PT.")] = None,
    annotated: Annotated[str, Option(help="The document counts for TC, CP and PT, such as 50,46,52.")] = "",
    encoding: Encoding = None,
) -> None:
    """Score one model, or compare several. Run directories need no --test."""
    from hf_lowres.pipeline.comparison import compare
    from hf_lowres.report.page import check_destination, write_comparison
    from hf_lowres.report.terminal import format_comparison

    if report:
        check_destination(report)
    scores = compare(
        models or [],
        parse_data_arguments(test or [], "--test"),
        hypotheses=hypotheses or [],
        src_lang=src_lang,
        tgt_lang=tgt_lang,
        beam=beam,
        backend=backend,
        encoding=encoding,
        language_contrast=language_contrast,
        source_contrast=source_contrast,
        glossary=parse_data_arguments(glossary, "--glossary") if glossary else None,
        word_lists=word_lists,
        ensemble=ensemble,
        weights=_parse_weights(weights),
        wrong_context=wrong_context,
        contrastive=contrastive or [],
        annotations=annotations,
        annotated=[int(count) if count.strip().isdecimal() else -1 for count in annotated.split(",") if annotated],
        sentences=bool(report),
    )
    sentence_rows = scores.pop("sentences", [])
    print_result(json.dumps(scores, indent=2, ensure_ascii=False) if as_json else format_comparison(scores))
    if report:
        write_comparison(report, scores, sentence_rows)


@app.command()
def inspect(
    data: Annotated[list[str], Argument(metavar="DATA...", help="Parallel data in any format.")],
    src_lang: Annotated[str | None, Option(help="The source language.")] = None,
    tgt_lang: Annotated[str | None, Option(help="The target language.")] = None,
    model: Annotated[str | None, Option(help="Also report this model's tokenizer coverage.")] = None,
    glossary: Annotated[
        list[str] | None, Option(metavar="DATA", help="Also list its terms that the pairs contradict.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the pairs as read; - for stdout.")] = None,
    as_json: Json = False,
    encoding: Encoding = None,
) -> None:
    """Show what is read from data, and what cleaning would drop and why."""
    from hf_lowres.pipeline.inspection import inspect as inspect_data
    from hf_lowres.report.inspection import format_inspection

    terms = parse_data_arguments(glossary, "--glossary") if glossary else None
    report = inspect_data(
        parse_data_arguments(data, "DATA"),
        src_lang,
        tgt_lang,
        model=model,
        glossary=terms,
        output=output,
        encoding=encoding,
    )
    text = json.dumps(report, indent=2, ensure_ascii=False) if as_json else format_inspection(report)
    if str(output) == "-":
        print(text, file=sys.stderr)
    else:
        print_result(text)


@app.command()
def export(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", help="A new directory.")],
    format: Annotated[Literal["transformers", "ctranslate2"], Option(help="The export format.")] = "transformers",
    src_lang: SrcLang = None,
    tgt_lang: TgtLang = None,
    precision: Precision = None,
    trim: Annotated[
        list[str] | None, Option(metavar="DATA", help="Keep only this text's vocabulary. Repeatable.")
    ] = None,
) -> None:
    """Export a model for plain Transformers or CTranslate2."""
    from hf_lowres.decoding import export

    trim_data = parse_data_arguments(trim or [], "--trim")
    print_result(export.export(model, output, format, src_lang, tgt_lang, precision, trim_data))


@app.command()
def push(
    run: Annotated[str, Argument(metavar="RUN", help="A run directory, or its model.")],
    repo: Annotated[str, Argument(metavar="REPO", help="USER/NAME on the Hub.")],
    public: Public = False,
    word_lists: Annotated[bool, Option("--word-lists", help="Upload the model's glossary and word lists too.")] = False,
) -> None:
    """Upload a model and its card, and nothing else. Private unless --public."""
    from hf_lowres.hub import upload

    print_result(upload.push(run, repo, public=public, word_lists=word_lists))


@app.command()
def recipes(name: Annotated[str | None, Argument(metavar="[NAME]", help="Print this recipe's YAML.")] = None) -> None:
    """List the recipes, grouped by the data that they need."""
    from hf_lowres.recipes import catalog

    print_result((catalog.find_recipe(name) if name else catalog.LISTING_FILE).read_text(encoding="utf-8").rstrip())
