"""Enabling a stage that a recipe file has with `enabled: false`, if the run requires it."""

from collections.abc import Mapping
from typing import Any

from hf_lowres.pipeline.preparation import PreparedRun, prepare_run
from hf_lowres.pipeline.run_directory import RunDirectory
from hf_lowres.progress import log
from hf_lowres.recipes.recipe_loader import ENABLED, RecipeDict, apply_overrides
from hf_lowres.recipes.schema import (
    get_disabled_stages,
    get_optional_keys,
    get_required_keys,
    parse_recipe,
    parse_stages,
)


def enable_stages_for_data(recipe_dict: RecipeDict, overrides: Mapping[str, Any]) -> RecipeDict:
    """Enable each disabled stage of `recipe_dict` that is the only reader of one of its data keys.

    Args:
        recipe_dict (`RecipeDict`):
            The recipe, with `overrides` applied.
        overrides (`Mapping[str, Any]`):
            The caller's overrides. A stage that they disable stays disabled.
    """
    for enable_key in _get_enable_keys(recipe_dict, overrides):
        candidate = apply_overrides(recipe_dict, {enable_key: True})
        if keys := (_get_input_keys(candidate) - _get_input_keys(recipe_dict)) & recipe_dict.keys():
            log.info("Setting %s=true, as no other stage reads %s.", enable_key, " and ".join(sorted(keys)))
            recipe_dict = candidate
    return recipe_dict


def prepare_stored_run(
    recipe_dict: RecipeDict, overrides: Mapping[str, Any], name: str, public: bool, run_directory: RunDirectory
) -> PreparedRun | None:
    """Return the run in `run_directory`, if the same command began it in a release where the disabled stages ran.

    Args:
        recipe_dict (`RecipeDict`):
            The recipe, with `overrides` applied.
        overrides (`Mapping[str, Any]`):
            The caller's overrides. A stage that they disable stays disabled.
        name (`str`):
            The recipe's name, for messages.
        public (`bool`):
            As for `prepare_run`.
        run_directory (`RunDirectory`):
            The run's output directory.
    """
    enable_keys = _get_enable_keys(recipe_dict, overrides)
    if not (enable_keys and run_directory.may_have_disabled_stages):
        return None
    recipe = parse_recipe(apply_overrides(recipe_dict, dict.fromkeys(enable_keys, True)), name)
    prepared = prepare_run(recipe, public, run_directory.path)
    if prepared.compute_identity() not in run_directory.read_identities():
        return None
    log.info("The run in %s was begun with %s=true, and keeps that.", run_directory.path, " and ".join(enable_keys))
    return prepared


def _get_enable_keys(recipe_dict: RecipeDict, overrides: Mapping[str, Any]) -> list[str]:
    user_disabled_stages = get_disabled_stages(apply_overrides({}, overrides))
    return [f"stages.{name}.{ENABLED}" for name in get_disabled_stages(recipe_dict) if name not in user_disabled_stages]


def _get_input_keys(recipe_dict: RecipeDict) -> set[str]:
    stages = parse_stages(recipe_dict)
    return {*get_required_keys(stages), *get_optional_keys(stages)}
