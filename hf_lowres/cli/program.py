"""The Typer application, and the argument parsing and output helpers that its commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from hf_lowres.files import catch_write_errors

app = Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Encoding = Annotated[str | None, Option(help="The input's encoding if it is not UTF-8, such as windows-1252.")]


def print_result(result: object) -> None:
    """Print `result` to standard output, and report a write error as a `UserError`."""
    with catch_write_errors(Path("standard output")):
        print(result, flush=True)


def parse_data_arguments(arguments: list[str], option_name: str) -> list[Any]:
    """Parse DATA `arguments` into a flat list of data items. Error messages name `option_name`."""
    from hf_lowres.recipes.recipe_loader import parse_value

    values = [parse_value(argument, option_name) for argument in arguments]
    return [item for value in values for item in (value if isinstance(value, list) else [value])]
