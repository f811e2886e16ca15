"""The commands that build bilingual dictionaries."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from hf_lowres.cli.program import Encoding, app, parse_data_arguments, print_result
from hf_lowres.errors import UserError
from hf_lowres.progress import log


@app.command()
def dictionary(
    data: Annotated[list[str] | None, Argument(metavar="[DATA]...", help="Parallel text to align.")] = None,
    phrase_table: Annotated[Path | None, Option(help="Or a Moses phrase table, which may be compressed.")] = None,
    wikipedia: Annotated[
        str | None, Option(metavar="CATEGORY", help="Or a category of the source language's Wikipedia.")
    ] = None,
    src_lang: Annotated[str | None, Option(help="The source language.")] = None,
    tgt_lang: Annotated[str | None, Option(help="The target language.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .tsv or .csv. Default: standard output.")] = None,
    min_score: Annotated[float | None, Option(help="From 0 to 1. Default: 0.3; for a phrase table, 0.607.")] = None,
    min_count: Annotated[int | None, Option(help="How often a pair must occur. Default: 2; in a table, 1.")] = None,
    max_words: Annotated[int | None, Option(help="The maximum words per side of an entry. Default: 3.")] = None,
    encoding: Encoding = None,
    depth: Annotated[int | None, Option(help="Levels of subcategories. Default: 2.")] = None,
    contact: Annotated[str | None, Option(help="Your e-mail address, which Wikimedia requires of API clients.")] = None,
    api_url: Annotated[str | None, Option(help="Another MediaWiki site's API: https://HOST/w/api.php.")] = None,
) -> None:
    """Build a dictionary from parallel text, a phrase table or Wikipedia."""
    from hf_lowres.lexicon.dictionaries.dictionary_building import build_dictionary

    build_dictionary(
        parse_data_arguments(data or [], "DATA"),
        src_lang,
        tgt_lang,
        phrase_table=phrase_table,
        wikipedia=wikipedia,
        output=output or "-",
        min_score=min_score,
        min_count=min_count,
        max_words=max_words,
        encoding=encoding,
        depth=depth,
        contact=contact,
        api_url=api_url,
    )


@app.command()
def induce_dictionary(
    source: Annotated[str, Argument(metavar="SOURCE", help="Source-language monolingual data, or a .vec file.")],
    target: Annotated[str, Argument(metavar="TARGET", help="Target-language monolingual data, or a .vec file.")],
    src_lang: Annotated[str, Option(help="The source language.")],
    tgt_lang: Annotated[str, Option(help="The target language.")],
    dictionary: Annotated[list[str] | None, Option(metavar="DATA", help="A seed dictionary.")] = None,
    mapping: Annotated[
        Literal["auto", "seed", "identical", "adversarial", "gromov-wasserstein"],
        Option(help="The initial mapping. auto: from the seed dictionary, or else from identical strings."),
    ] = "auto",
    gold: Annotated[list[str] | None, Option(metavar="DATA", help="A reference dictionary, for precision.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .tsv or .csv. Default: standard output.")] = None,
    min_score: Annotated[float, Option(help="The minimum score of an entry, from 0 to 1.")] = 0.3,
    as_json: Annotated[bool, Option("--json", help="Print the metrics instead of the entries.")] = False,
    seed: Annotated[int, Option(help="The random seed.")] = 42,
    encoding: Encoding = None,
) -> None:
    """Induce a dictionary from monolingual data in two languages."""
    from hf_lowres.lexicon.dictionaries.induced_dictionary import induce_dictionary

    _, metrics = induce_dictionary(
        parse_data_arguments([source], "SOURCE"),
        parse_data_arguments([target], "TARGET"),
        src_lang,
        tgt_lang,
        dictionary=parse_data_arguments(dictionary or [], "--dictionary"),
        mapping=mapping,
        gold=parse_data_arguments(gold or [], "--gold"),
        min_score=min_score,
        output=output or (None if as_json else "-"),
        encoding=encoding,
        seed=seed,
    )
    if gold:
        precisions = ", ".join(f"{metrics[f'precision_at_{k}']:.1%} at {k}" for k in (1, 5, 10))
        log.info("Precision on %s words: %s.", f"{metrics['words']:,}", precisions)
    if as_json:
        print_result(json.dumps(metrics, indent=2))
    if metrics["failed"]:
        raise UserError("The mapping has failed, so no dictionary is written.")
