"""Generating the recipe listing and the reference page from the option definitions. `make reference` writes both."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from hf_lowres.pipeline.recipe import Recipe
from hf_lowres.recipes import catalog
from hf_lowres.recipes.groups import RECIPE_GROUPS
from hf_lowres.recipes.recipe_loader import RecipeDict, read_recipe
from hf_lowres.recipes.schema import STAGES, get_optional_keys, get_required_keys, parse_stages
from hf_lowres.training.arguments import TranslationArguments

_OPTION_COLUMNS = ("option", "default", "meaning")


def render_listing() -> str:
    """Return the output of `hf-lowres recipes`."""
    recipes = _read_builtin_recipes()
    sections = ["Recipes by the data that you have. Try those marked * first. `hf-lowres recipes NAME` prints one.\n"]
    for group in RECIPE_GROUPS:
        section = f"{group.title}\n"
        for name in (*group.main_recipes, *group.other_recipes):
            marker = "*" if name in group.main_recipes else " "
            section += f"{marker} {name}\n      {recipes[name]['description']}\n"
            section += f"      needs: {_describe_inputs(recipes[name])}\n"
        sections.append(section)
    return "\n".join(sections)


def render_reference() -> str:
    """Return the content of docs/reference.md."""
    recipes = _read_builtin_recipes()
    sections = [
        "# Reference\n",
        "`make reference` generates this page. An option without a default is unset, or determined by the run.\n",
        "## Recipes\n",
        "Recipes are grouped by the data that you have. Try those in bold first.\n",
    ]
    for group in RECIPE_GROUPS:
        rows = []
        for name in (*group.main_recipes, *group.other_recipes):
            label = f"**`{name}`**" if name in group.main_recipes else f"`{name}`"
            rows.append((label, recipes[name]["description"], _describe_inputs(recipes[name])))
        sections += [f"### {group.title}\n", _render_table(("recipe", "description", "needs"), rows)]
    training_rows = (
        (f"`{field.name}`", _format_default(field.default), field.metadata["help"])
        for field in fields(TranslationArguments)
        if field.name in TranslationArguments.__annotations__
    )
    sections += [
        "## Keys\n",
        _render_options(Recipe),
        "## Training options\n",
        "Set these as `training.NAME`, like the other fields of `Seq2SeqTrainingArguments`.\n",
        _render_table(_OPTION_COLUMNS, training_rows),
        "## Stages\n",
        "Set these as `stages.NAME.OPTION`. A training stage also has `training`, which overrides the recipe's, and "
        "`time`, its weight in the division of `minutes`.\n",
    ]
    for kind, stage_class in sorted(STAGES.items()):
        recipe_names = [
            f"`{name}`"
            for name, recipe in recipes.items()
            if any(stage["use"] == kind for stage in recipe["stages"].values())
        ]
        sections.append(f"### `use: {kind}`\n\nUsed by {', '.join(recipe_names)}.\n")
        sections.append(_render_options(stage_class, hidden_names=("use", "training", "time")))
    return re.sub(r"\|  \|", "| |", "\n".join(sections))


def _read_builtin_recipes() -> dict[str, RecipeDict]:
    return {name: read_recipe(catalog.find_recipe(name)) for name in catalog.list_builtin_names()}


def _describe_inputs(recipe: RecipeDict) -> str:
    stages = parse_stages(recipe)
    description = ", ".join(["src", "tgt", *get_required_keys(stages)])
    if optional_keys := get_optional_keys(stages):
        description += f"; optional: {', '.join(optional_keys)}"
    if "demo" in recipe:
        description += "; runs a demonstration if no data is given"
    return description


def _render_table(columns: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    lines = (columns, ["---"] * len(columns), *rows)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _format_default(value: Any) -> str:
    if value is None or isinstance(value, BaseModel) or value in ("", {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _list_choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{choice}`" for choice in get_args(annotation)]
    return [choice for argument in get_args(annotation) for choice in _list_choices(argument)]


def _render_options(options_class: type[BaseModel], hidden_names: Iterable[str] = ()) -> str:
    rows = []
    for name, field in options_class.model_fields.items():
        if name in hidden_names:
            continue
        default = "required" if field.is_required() else _format_default(field.get_default(call_default_factory=True))
        sentences = [field.description] if field.description else []
        if choices := _list_choices(field.annotation):
            sentences.append(f"One of {', '.join(choices)}.")
        rows.append((f"`{name}`", default, " ".join(sentences)))
    return _render_table(_OPTION_COLUMNS, rows) if rows else "This stage has no further options.\n"


if __name__ == "__main__":
    catalog.LISTING_FILE.write_text(render_listing(), encoding="utf-8")
    Path(sys.argv[1]).write_text(render_reference(), encoding="utf-8")
