"""`run`, the entry point that loads, validates and executes a recipe, writes its report and uploads its model."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hf_lowres import processes
from hf_lowres.corpus.spec import DataItem
from hf_lowres.errors import UserError
from hf_lowres.hub import upload
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.pipeline.clock import Clock
from hf_lowres.pipeline.data_loading import describe_data
from hf_lowres.pipeline.execution import RunExecutor
from hf_lowres.pipeline.preparation import PreparedRun, prepare_run
from hf_lowres.pipeline.result import Result
from hf_lowres.pipeline.run_directory import RunDirectory
from hf_lowres.progress import log
from hf_lowres.recipes import catalog, recipe_loader
from hf_lowres.recipes.disabled_stages import enable_stages_for_data, prepare_stored_run
from hf_lowres.recipes.schema import parse_recipe
from hf_lowres.report.page import write_report


def run(
    recipe: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    /,
    *,
    dry_run: bool = False,
    public: bool = False,
    **keys: Any,
) -> Any:
    """Run or resume a recipe, as in `run("finetune", src="en", tgt="de", train="pairs.tsv")`.

    Args:
        recipe (`str` or `os.PathLike`):
            The name of a built-in recipe, or a YAML file.
        overrides (`Mapping[str, Any]`, *optional*):
            Recipe keys to set, which may be dotted, such as `"training.max_steps"`. `None` unsets a key.
        dry_run (`bool`, *optional*, defaults to `False`):
            Whether to only validate the inputs and return the plan.
        public (`bool`, *optional*, defaults to `False`):
            Whether the Hub repository that `push` names is public.
        **keys:
            Further recipe keys, which take precedence over `overrides`.

    Returns:
        `Result` or `str`: The finished run, with `folder`, `model` and `metrics`; or the plan, for a dry run.
    """
    start_time = time.monotonic()
    recipe_file = catalog.find_recipe(recipe)
    overrides = {**(overrides or {}), **keys}
    if "extends" in overrides or "demo" in overrides:
        raise UserError("`extends` and `demo` are only valid in a YAML file. Name the recipe itself in the command.")
    recipe_dict = recipe_loader.apply_user_overrides(recipe_loader.read_recipe(recipe_file), overrides)
    recipe_dict = enable_stages_for_data(recipe_dict, overrides)
    parsed_recipe = parse_recipe(recipe_dict, recipe_file.stem)
    run_path = Path(parsed_recipe.out).expanduser() if parsed_recipe.out else Path("runs", recipe_file.stem)
    run_directory = RunDirectory(run_path, is_default=not parsed_recipe.out)
    if processes.is_main_process():
        run_directory.check_unlocked()
    stored_run = prepare_stored_run(recipe_dict, overrides, recipe_file.stem, public, run_directory)
    prepared = stored_run or prepare_run(parsed_recipe, public, run_path)
    if dry_run:
        return processes.on_main(lambda: _format_plan(prepared, run_directory))

    repo_id = prepared.recipe.push
    log.info("Pairs: %s.", describe_data(prepared.splits))
    with ExitStack() as exit_stack:

        def claim_run_directory() -> Path | None:
            run_directory.preview_claim(prepared.compute_identity())
            if repo_id:
                upload.prepare_repository(repo_id, public)
            exit_stack.enter_context(run_directory.claim(prepared.compute_identity()))
            return run_directory.moved_to

        run_directory.moved_to = processes.on_main(claim_run_directory)
        _resolve_input_paths(prepared, run_directory)
        clock = Clock(run_path / "clock.json", start_time + prepared.download_seconds)
        if processes.get_rank() == 0:
            exit_stack.enter_context(clock.save_periodically())
        result: Result = RunExecutor(prepared, run_directory, clock).run()
        processes.on_main(lambda: write_report(result))
        if repo_id:
            processes.on_main(lambda: _push_model(result, repo_id, public))
    return result


def _resolve_input_paths(prepared: PreparedRun, run_directory: RunDirectory) -> None:
    """Make input paths absolute for recipe.yaml, and update those that moved with the directory's previous run."""

    def resolve_path(path: str) -> str:
        return run_directory.resolve_moved_path(recipe_loader.make_absolute(path, Path()))

    def resolve_item(item: DataItem) -> DataItem:
        paths = {"path": resolve_path(item.path)}
        if isinstance(item.documents, str) and Path(item.documents).is_file():
            paths["documents"] = resolve_path(item.documents)
        return item.model_copy(update=paths)

    data = prepared.recipe.get_data_items()
    updates: dict[str, Any] = {key: list(map(resolve_item, items)) for key, items in data.items()}
    for key, initial_model in prepared.initial_models.items():
        if initial_model.directory and not initial_model.directory.hub_name:
            updates[key] = run_directory.resolve_moved_path(initial_model.name)
            if updates[key] != initial_model.name:
                log.info("The starting model moved with it. To resume this run, set %s=%s.", key, updates[key])
            initial_model.directory = ModelDirectory(Path(updates[key]))
    prepared.recipe = prepared.recipe.model_copy(update=updates)


def _push_model(result: Result, repo_id: str, public: bool) -> None:
    try:
        log.info("Pushed to %s", upload.push(result.folder, repo_id, public=public))
    except UserError as error:
        raise UserError(f"{error} The model is saved in {result.model}; `hf-lowres push` uploads it.") from error


def _format_plan(prepared: PreparedRun, run_directory: RunDirectory) -> str:
    recipe = prepared.recipe
    model = prepared.initial_models["model"].loaded
    assert model
    lines = {
        "model": f"{recipe.model} ({model.spec.name}), {', '.join(map(str, prepared.directions))}",
        "reverse model": recipe.reverse_model,
        "pairs": describe_data(prepared.splits),
        "out": f"{run_directory.path} ({run_directory.preview_claim(prepared.compute_identity())})",
        "time": recipe.minutes and f"at most {recipe.minutes:g} minutes; training is shortened to fit",
        "push": recipe.push,
    }
    for name, stage in recipe.stages.items():
        lines[f"stage {name}"] = stage.describe(
            prepared.create_context(name, run_directory.get_stage_directory(name)), model
        )
    return "\n".join(f"{title}: {text}" for title, text in lines.items() if text)
