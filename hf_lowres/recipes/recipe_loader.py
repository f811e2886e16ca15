"""Reading recipe files as dictionaries, and applying `extends` and overrides."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from hf_lowres.corpus.spec import normalize_data_items
from hf_lowres.errors import UserError, format_suggestion, summarize_error
from hf_lowres.pipeline.recipe import DATA_KEYS, SCRATCH, Recipe
from hf_lowres.recipes.catalog import find_recipe
from hf_lowres.text.lines import read_lines

# A stage with `enabled: false` is left out of the recipe.
ENABLED = "enabled"
RecipeDict = dict[str, Any]
# Groups of training options that set the same quantity, so that setting one removes the inherited others.
_ALTERNATIVE_OPTIONS = (
    {"max_steps", "num_train_epochs", "stop_at_step"},
    {"batch_tokens", "per_device_train_batch_size"},
)


class _TextLoader(yaml.SafeLoader):
    """Loads scalars as strings for the schema to convert. YAML 1.1 reads the code `no` as false, and `1e-4` as text."""

    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str, location: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise UserError(f"{location}{line}: not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{location}: not valid YAML: {summarize_error(error)}.") from error


def parse_value(text: str, location: str) -> Any:
    """Parse a command-line value: a YAML list or mapping, `None` if empty or `null`, or else the string itself.

    Args:
        text (`str`):
            The value as typed.
        location (`str`):
            The key or option that it belongs to, for error messages.
    """
    if text.startswith(("[", "{")) and text.endswith(("]", "}")):
        return _parse_yaml(text, location)
    return None if text in ("", "null") else text


def parse_overrides(arguments: Iterable[str]) -> RecipeDict:
    """Parse `arguments` of the form `key=value`."""
    overrides: RecipeDict = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise UserError(f"'{argument}' is not of the form key=value. Write no spaces around the =.")
        if key in overrides:
            raise UserError(f"{key} is given twice. For several files, write {key}=[first,second].")
        overrides[key] = parse_value(text, key)
    return overrides


def read_recipe(file: Path, descendants: tuple[Path, ...] = ()) -> RecipeDict:
    """Read a recipe file, make its paths absolute, and merge it over the recipe that it extends.

    Args:
        file (`Path`):
            The YAML file.
        descendants (`tuple[Path, ...]`, *optional*):
            The files that extend `file`, for detecting cycles.
    """
    if file.resolve() in descendants:
        raise UserError(f"{file} extends itself, directly or through other recipes.")
    recipe_dict = _parse_yaml("\n".join(read_lines(file)) + "\n", str(file))
    if not isinstance(recipe_dict, dict):
        raise UserError(f"{file} is not a recipe: it should hold keys and values, such as `extends: finetune`.")
    dotted_options = {key: recipe_dict.pop(key) for key in list(recipe_dict) if "." in str(key)}
    recipe_dict = apply_overrides(recipe_dict, dotted_options)
    demo = recipe_dict.get("demo")
    if "push" in recipe_dict or (isinstance(demo, dict) and "push" in demo):
        raise UserError(
            f"{file} has `push`, but a file must not decide where a model goes. Set it on the command line."
        )
    _resolve_relative_paths(recipe_dict, file.absolute().parent)
    parent = recipe_dict.pop("extends", None)
    base = read_recipe(find_recipe(str(parent), file.parent), (*descendants, file.resolve())) if parent else {}
    return merge_options(base, recipe_dict)


def make_absolute(path: str, base_directory: Path) -> str:
    """Resolve `path` against `base_directory`, unless it is a URL."""
    return path if "://" in path else os.path.abspath(base_directory / Path(path).expanduser())


def _resolve_relative_paths(recipe_dict: RecipeDict, base_directory: Path) -> None:
    """Make the paths of data, `out` and local models absolute, in place."""

    def resolve_item(value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_item(item) for item in value]
        if isinstance(value, dict) and isinstance(value.get("path"), str):
            paths = {"path": make_absolute(value["path"], base_directory)}
            document_ids = value.get("documents")
            if isinstance(document_ids, str) and (base_directory / Path(document_ids).expanduser()).is_file():
                paths["documents"] = make_absolute(document_ids, base_directory)
            return value | paths
        return make_absolute(value, base_directory) if isinstance(value, str) else value

    for key in (*DATA_KEYS, "out"):
        if key in recipe_dict:
            recipe_dict[key] = resolve_item(recipe_dict[key])
    sections = [recipe_dict]
    if isinstance(recipe_dict.get("stages"), dict):
        sections += [options for options in recipe_dict["stages"].values() if isinstance(options, dict)]
    for section in sections:
        for key, name in section.items():
            is_model_key = str(key).endswith(("model", "encoder", "teacher", "vectors"))
            is_model = is_model_key and isinstance(name, str) and name != SCRATCH
            if is_model and (name.startswith(("./", "../", ".\\", "..\\")) or (base_directory / name).exists()):
                section[key] = make_absolute(name, base_directory)


def merge_options(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> RecipeDict:
    """Merge `overrides` into a copy of `base`: mappings recursively, other values and data items by replacement.

    A value of `None` removes its key.
    """
    merged = dict(base)
    for key, value in overrides.items():
        if value is None:
            merged.pop(key, None)
        elif (
            isinstance(value, dict) and isinstance(merged.get(key), dict) and not (key in DATA_KEYS and "path" in value)
        ):
            removed_names: set[str] = set()
            if key == "training":
                set_names = {name for name, option in value.items() if option is not None}
                removed_names = _expand_alternatives(set_names) - set_names
            # Setting any option of a disabled stage enables it.
            if "use" in merged[key]:
                removed_names.add(ENABLED)
            inherited = {name: option for name, option in merged[key].items() if name not in removed_names}
            merged[key] = merge_options(inherited, value)
        else:
            merged[key] = value
    return merged


def apply_overrides(recipe_dict: RecipeDict, overrides: Mapping[str, Any]) -> RecipeDict:
    """Apply `overrides`, whose keys may be dotted (`training.max_steps`, `train.lines`), in order of their depth.

    A stage's `enabled` is applied last, because its other options would enable it.
    """
    for dotted_key in sorted(overrides, key=lambda key: (str(key).endswith(f".{ENABLED}"), str(key).count("."))):
        value = overrides[dotted_key]
        top_key, *nested_keys = str(dotted_key).split(".")
        if (
            top_key in DATA_KEYS
            and nested_keys
            and len(items := normalize_data_items(recipe_dict.get(top_key))) == 1
            and items[0]
        ):
            recipe_dict = recipe_dict | {top_key: items[0]}
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        for key in reversed(nested_keys):
            value = {key: value}
        recipe_dict = merge_options(recipe_dict, {top_key: value})
    return recipe_dict


def apply_user_overrides(recipe_dict: RecipeDict, overrides: Mapping[str, Any]) -> RecipeDict:
    """Apply the caller's `overrides`. A `training.NAME` also replaces the stages' values, such as recipe.yaml has."""
    for dotted_key in (
        str(key) for key, value in overrides.items() if value is None and key not in Recipe.model_fields
    ):
        section: Any = recipe_dict
        for key in dotted_key.split("."):
            if not isinstance(section, dict) or key not in section:
                hint = format_suggestion(key, [*section, *Recipe.model_fields] if isinstance(section, dict) else [])
                raise UserError(f"'{dotted_key}' is not set, so it cannot be unset.{hint}")
            section = section[key]
    training_options = apply_overrides({}, overrides).get("training")
    if isinstance(training_options, dict):
        _remove_training_options(recipe_dict, _expand_alternatives(set(training_options)))
    return apply_overrides(recipe_dict, overrides)


def _expand_alternatives(names: set[str]) -> set[str]:
    """Return the training options `names` together with those that set the same quantity."""
    return names.union(*(group for group in _ALTERNATIVE_OPTIONS if names & group - {"stop_at_step"}))


def _remove_training_options(section: Any, names: set[str]) -> None:
    """Remove the options `names` from every `training` mapping in `section`, at any depth."""
    if not isinstance(section, dict):
        return
    for key, value in section.items():
        if key == "training" and isinstance(value, dict) and "use" not in value:
            section[key] = {name: option for name, option in value.items() if name not in names}
        else:
            _remove_training_options(value, names)
