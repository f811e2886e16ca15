"""Locating the built-in recipes, without importing any training method."""

import os
from pathlib import Path

from hf_lowres.errors import UserError, format_suggestion

_PACKAGED_DIRECTORY = Path(__file__).parent / "builtin"
BUILTIN_DIRECTORY = _PACKAGED_DIRECTORY if _PACKAGED_DIRECTORY.is_dir() else Path(__file__).parents[2] / "recipes"
# The output of `hf-lowres recipes`. Computing it takes a second, so `make reference` generates it in advance.
LISTING_FILE = BUILTIN_DIRECTORY / "listing.txt"


def list_builtin_names() -> list[str]:
    """Return the names of the built-in recipes, sorted."""
    return sorted(file.stem for file in BUILTIN_DIRECTORY.glob("*.yaml"))


def find_recipe(recipe: str | os.PathLike[str], base_directory: Path = Path()) -> Path:
    """Return the YAML file of `recipe`, which is a built-in name or a path relative to `base_directory`."""
    name = os.fspath(recipe)
    if name in list_builtin_names():
        return BUILTIN_DIRECTORY / f"{name}.yaml"
    if (path := base_directory / Path(name).expanduser()).is_file():
        return path
    raise UserError(
        f"There is no recipe '{name}': it is neither a file nor one of {', '.join(list_builtin_names())}."
        + format_suggestion(name, list_builtin_names())
    )
