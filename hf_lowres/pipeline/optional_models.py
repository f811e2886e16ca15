"""Selecting the reverse model of a run for which a pretrained one is optional."""

from pathlib import Path

from hf_lowres.errors import UserError
from hf_lowres.models.fetch import fetch_opus_model
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.pipeline.recipe import SCRATCH
from hf_lowres.pipeline.result import METRICS_FILE
from hf_lowres.pipeline.run_directory import RunDirectory
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction


def find_optional_reverse_model(direction: Direction, run_directory: Path) -> ModelDirectory | None:
    """Return the opus-mt model for `direction`, or `None` (train from scratch) if it is unavailable.

    Args:
        direction (`Direction`):
            The reverse of the run's direction.
        run_directory (`Path`):
            The run's `out`. An unfinished run there that began with a model from scratch keeps it: another reverse
            model would make it a different run, which could not resume.
    """
    identities = RunDirectory(run_directory, is_default=False).read_identities()
    if identities and identities[0].get("reverse_model") == SCRATCH and not (run_directory / METRICS_FILE).exists():
        log.info("The unfinished run in %s has reverse_model=scratch. Set reverse_model to change it.", run_directory)
        return None
    try:
        # No fallback to mBART-50: it can be many times slower than the model that the time budget is based on.
        return fetch_opus_model(direction)
    except UserError as error:
        log.warning("Continuing without a pretrained reverse_model for %s. %s", direction, error)
        return None
