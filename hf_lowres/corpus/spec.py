"""The schema of data items, and validation of recipe options."""

import os
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from hf_lowres.errors import UserError, format_suggestion
from hf_lowres.text.languages import Direction, normalize_language
from hf_lowres.text.lines import validate_encoding

HUB_PREFIX = "hf://datasets/"


def _validate_language(value: str) -> str:
    try:
        return normalize_language(value)
    except UserError as error:
        raise ValueError(str(error)) from error


Language = Annotated[str, AfterValidator(_validate_language)]
Encoding = Annotated[str, AfterValidator(validate_encoding)]


class Options(BaseModel):
    """Base class of all recipe options. Instances are immutable, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class DataItem(Options):
    """A data path with its reader options."""

    path: str = Field(min_length=1, description="A file, a prefix, a directory or hf://datasets/NAME.")
    src: Language | None = Field(None, description="The source language, if the recipe does not set it.")
    tgt: Language | None = Field(None, description="The target language, if the recipe does not set it.")
    domain: str | None = Field(None, description="The domain name for reports, domain tags and discriminators.")
    weight: float = Field(1.0, gt=0, description="Multiplies the training loss of each pair.")
    columns: tuple[int | str, int | str] | None = Field(
        None, description="The source and target columns, by name or by 1-based index."
    )
    separator: str | None = Field(None, min_length=1, description="tab, comma, semicolon, space, or a literal string.")
    encoding: Encoding | None = Field(None, description="Overrides the encoding of the recipe.")
    lines: str | None = Field(None, description="The inclusive range of lines to read, such as 1-10000.")
    documents: int | str | None = Field(
        None,
        description="The document boundary: `true` or a number of blank lines, `files`, or a column or file of ids.",
    )
    reverse: bool | None = Field(None, description="In a multilingual recipe, false disables the reverse direction.")

    @field_validator("columns", mode="before")
    @classmethod
    def _parse_columns(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return value.get("src", value.get("source")), value.get("tgt", value.get("target"))
        columns = [part.strip() for part in str(value).split(",")] if isinstance(value, str | int) else value
        # Monolingual data has one column, which is used for both sides.
        return columns * 2 if isinstance(columns, list) and len(columns) == 1 else columns

    @field_validator("documents", mode="before")
    @classmethod
    def _parse_documents(cls, value: Any) -> Any:
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value).strip()
        if value is None or text.lower() in ("false", "no"):
            return None
        if re.fullmatch(r"-?\d+", text) and int(text) < 1:
            raise ValueError(f"the number of blank lines that end a document must be 1 or more, got {text}.")
        if text.lower() in ("true", "yes"):
            return 1
        return int(text) if text.isdecimal() else text

    @field_validator("lines")
    @classmethod
    def _validate_lines(cls, value: str | None) -> str | None:
        match = re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", value or "")
        if value is not None and not (match and 1 <= int(match[1]) <= int(match[2])):
            raise ValueError(f"'{value}' is not a range of lines. Use FIRST-LAST, counted from 1, such as 1-10000.")
        return value

    @property
    def line_range(self) -> range | None:
        if self.lines is None:
            return None
        first, last = map(int, self.lines.split("-"))
        return range(first, last + 1)

    @property
    def name(self) -> str:
        return self.domain or Path(self.path).name or self.path


def create_unique_names(items: list[DataItem], directions: Sequence[Direction] = ()) -> list[str]:
    """Return short names, such as `medical/test` and `law/test`, that with `directions` identify each of `items`."""
    qualified_names = [item.domain or "/".join(Path(item.path).parts[-2:]) for item in items]
    for names in ([item.name for item in items], qualified_names):
        if len(set(zip_longest(names, directions))) == len(names):
            return names
    return [f"{item.name} ({index})" for index, item in enumerate(items, 1)]


def normalize_data_items(data: Any) -> Any:
    """Convert `data`, which is a path, a mapping or a list of these, to a list of mappings."""
    items = data if isinstance(data, list | tuple) else [data]
    return [{"path": str(item)} if isinstance(item, str | int | os.PathLike) else item for item in items]


Data = Annotated[list[DataItem], BeforeValidator(normalize_data_items), Field(min_length=1)]
OptionsT = TypeVar("OptionsT", bound=BaseModel)


def validate_options(model: type[OptionsT], content: Any, key_prefix: str) -> OptionsT:
    """Validate options, and raise a `UserError` that names the invalid key.

    Args:
        model (`type[BaseModel]`):
            The pydantic model.
        content (`Any`):
            The unvalidated options.
        key_prefix (`str`):
            Prepended to the key in error messages, such as `"training."`.
    """
    try:
        return model.model_validate(content)
    except ValidationError as error:
        details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        # Omit list indices, and the names that pydantic gives to the members of a union.
        path = [part for part in details["loc"] if isinstance(part, str) and part not in ("int", "str", "[key]")]
        key = key_prefix + ".".join(path)
        if details["type"] == "extra_forbidden":
            valid_keys = list((DataItem if len(path) > 1 else model).model_fields)
            hint = format_suggestion(path[-1], valid_keys) or f" The valid keys are {', '.join(valid_keys)}."
            raise UserError(f"Unknown key '{key}'.{hint}") from error
        if details["type"] == "value_error":
            raise UserError(f"{key}: {details['msg'].removeprefix('Value error, ')}") from error
        actual = "" if details["type"] == "missing" else f", not {str(details['input'])[:80]!r}"
        raise UserError(f"{key}: {details['msg']}{actual}.") from error
