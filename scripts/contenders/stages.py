"""Run each recipe in a directory. Print each stage's seconds and the run's peak memory so far, as JSON."""

import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import hf_lowres.training.translation_trainer  # noqa: F401  (once, for all forks)
from hf_lowres import UserError, run
from hf_lowres.pipeline import execution


def measure_recipe(recipe: Path) -> dict[str, list[str]]:
    cells_by_stage = {}
    run_stage = execution.run_or_load_stage

    def run_timed_stage(stage, *inputs):
        start_time = time.perf_counter()
        stage_result = run_stage(stage, *inputs)
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        cells_by_stage[f"`use: {stage.use}`"] = [f"{time.perf_counter() - start_time:.1f}", f"{peak_bytes / 1e9:.2f}"]
        return stage_result

    execution.run_or_load_stage = run_timed_stage
    try:
        run(recipe, out=recipe.with_name(f"{recipe.stem}-run"))
    except UserError as error:
        cells_by_stage[f"{recipe.stem} failed"] = [str(error), ""]
    return cells_by_stage


if __name__ == "__main__":
    results = []
    for file in sorted(Path(sys.argv[1]).glob("*.yaml")):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            results.append(pool.submit(measure_recipe, file).result())
    print(json.dumps({name: cells for result in results for name, cells in result.items()}))
