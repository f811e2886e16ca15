"""Validating a recipe dictionary into a `Recipe`. Errors name the offending key."""

from hf_lowres.corpus.spec import Options, validate_options
from hf_lowres.errors import UserError
from hf_lowres.methods.auto.stage import AutoStage
from hf_lowres.methods.kinds import KINDS
from hf_lowres.pipeline.recipe import DATA_KEYS, MONOLINGUAL, TRAINING_DATA, Recipe
from hf_lowres.pipeline.stage import Stage
from hf_lowres.progress import log
from hf_lowres.recipes.recipe_loader import ENABLED, RecipeDict, merge_options

STAGES: dict[str, type[Stage]] = KINDS | {"auto": AutoStage}


class _EnabledOption(Options):
    enabled: bool = True


def get_disabled_stages(recipe_dict: RecipeDict) -> list[str]:
    """Return the names of the stages that `recipe_dict` has with `enabled: false`."""
    stages = recipe_dict.get("stages")
    if not isinstance(stages, dict):
        return []
    disabled_names = []
    for name, options in stages.items():
        has_option = isinstance(options, dict) and ENABLED in options
        if has_option and not validate_options(_EnabledOption, {ENABLED: options[ENABLED]}, f"stages.{name}.").enabled:
            disabled_names.append(name)
    return disabled_names


def parse_stages(recipe_dict: RecipeDict) -> dict[str, Stage]:
    """Validate the enabled stages of `recipe_dict`, and return them by name."""
    stages = recipe_dict.get("stages")
    disabled_names = get_disabled_stages(recipe_dict)
    if isinstance(stages, dict):
        stages = {name: options for name, options in stages.items() if name not in disabled_names}
    if not isinstance(stages, dict) or not stages:
        raise UserError("The recipe has no `stages`. Add some, or start the file with `extends: finetune`.")
    parsed_stages = {}
    for name, options in stages.items():
        use = options.get("use") if isinstance(options, dict) else None
        if use is None:
            other_names = [str(other) for other in stages if other != name]
            raise UserError(
                f"There is no stage '{name}', only {', '.join(other_names) or 'none'}. A new one needs `use`."
            )
        if str(use) not in STAGES:
            raise UserError(f"stages.{name}.use: '{use}' is not a kind of stage. The kinds are {', '.join(STAGES)}.")
        stage_options = {key: value for key, value in options.items() if key != ENABLED}
        parsed_stages[name] = validate_options(STAGES[use], stage_options, f"stages.{name}.")
        if parsed_stages[name].capabilities.is_inference_only and name != list(stages)[-1]:
            raise UserError(f"stages.{name} gives a model that can only translate, so it must be the last stage.")
    return parsed_stages


def get_required_keys(stages: dict[str, Stage]) -> list[str]:
    """Return the data keys that a recipe with `stages` must set.

    `train` is also required as the source of the dev and test splits, unless a stage provides training pairs.
    """
    keys = dict.fromkeys(["train", *(key for stage in stages.values() for key in stage.needs())])
    provides_pairs = any(stage.capabilities.provides_training_pairs for stage in stages.values())
    needs_train = any(
        "train" in stage.needs()
        or (stage.capabilities.requires_parallel_data and not stage.capabilities.accepts_any_language_pair)
        for stage in stages.values()
    )
    if provides_pairs or not needs_train:
        del keys["train"]
    return list(keys)


def get_optional_keys(stages: dict[str, Stage]) -> list[str]:
    """Return the keys that `stages` read if they are set, with `reverse_model` last."""
    keys = []
    if any(stage.capabilities.provides_training_pairs for stage in stages.values()):
        keys.append("train")
    for stage in stages.values():
        keys += [*stage.get_optional_recipe_keys(), *stage.get_fallback_inputs()]
    keys.sort(key=lambda key: key == "reverse_model")
    required_keys = get_required_keys(stages)
    return [key for key in dict.fromkeys(keys) if key not in required_keys]


def parse_recipe(recipe_dict: RecipeDict, name: str) -> Recipe:
    """Validate a recipe, including that it has all required data and no unused data.

    Args:
        recipe_dict (`RecipeDict`):
            The recipe with all overrides applied. If it has no data, its `demo` section supplies defaults.
        name (`str`):
            The recipe's name, for messages.
    """
    recipe_dict = dict(recipe_dict)
    demo = recipe_dict.pop("demo", None)
    is_demo = isinstance(demo, dict) and not any(key in recipe_dict for key in DATA_KEYS)
    if is_demo:
        recipe_dict = merge_options(demo, recipe_dict)
    stages = parse_stages(recipe_dict)
    recipe = validate_options(Recipe, recipe_dict | {"stages": stages}, "")
    _validate_data_keys(recipe, name)
    if is_demo:
        log.info(f"No data was given, so this is a demonstration of {name}. `hf-lowres recipes {name}` shows its data.")
    return recipe


def _validate_data_keys(recipe: Recipe, name: str) -> None:
    required_keys = get_required_keys(recipe.stages)
    data = recipe.get_data_items()
    if missing_keys := [key for key in required_keys if key not in data]:
        example = " ".join(f"{key}=FILE" for key in required_keys)
        kind = "text" if missing_keys[0] in MONOLINGUAL else "parallel data"
        raise UserError(f"{name} needs {kind} in {' and '.join(missing_keys)}, as in: src=en tgt=de {example}")
    used_keys = {"test", "glossary", *required_keys, *get_optional_keys(recipe.stages)}
    if any(stage.capabilities.requires_parallel_data for stage in recipe.stages.values()):
        used_keys.add("dev")
    input_keys = [*data, "reverse_model"] if recipe.reverse_model else list(data)
    if unused_keys := [key for key in input_keys if key not in used_keys]:
        alternative = ", or name it in a stage's `data`" if unused_keys[0] in TRAINING_DATA else ""
        raise UserError(f"No stage of {name} uses `{unused_keys[0]}`. Remove it{alternative}.")
    for key in ("dev", "test", "dictionary", "glossary", *MONOLINGUAL):
        if any(item.weight != 1 for item in data.get(key, [])):
            raise UserError(f"`weight` is for training, and would do nothing in `{key}`. Remove it.")
