"""Resolution of a model name, a local path or a Hub repository id, to a local directory."""

import os
import re
from pathlib import Path

from hf_lowres.errors import UserError, summarize_error
from hf_lowres.files import catch_write_errors, write_text
from hf_lowres.models.manifest import MANIFEST_FILE
from hf_lowres.models.model_directory import (
    MODEL_CARD_FILE,
    NON_WEIGHT_FILES,
    PICKLED_WEIGHT_FILES,
    SAFE_FILES,
    SAFETENSORS_FILES,
    ModelDirectory,
    matches_any_pattern,
)
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction, get_base_language

FALLBACK_MODEL = "facebook/mbart-large-50-many-to-many-mmt"
# Languages for which opus-mt's model names use an older code.
_OPUS_CODES = {"fil": "tl", "nb": "no"}


class ModelNotFoundError(UserError):
    """The Hub responded that the repository does not exist, or is not visible to this user."""


def get_cache_directory() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HOME) / "hf-lowres"


def fetch_model(model: str | os.PathLike[str]) -> ModelDirectory:
    """Locate a model, and download it if necessary. A completely cached pretrained model needs no Hub request.

    Args:
        model: A model directory, a run directory or a Hub repository id.
    """
    name = os.fspath(model)
    path = Path(name).expanduser()
    if path.is_dir():
        for candidate in (path, path / "model"):
            if any((candidate / file).is_file() for file in ("config.json", MANIFEST_FILE)):
                return ModelDirectory(candidate)
        if path.name.startswith("checkpoint-"):
            raise UserError(f"{path} holds only the state for resuming. Train with training.save_full_model=true.")
        raise UserError(f"{path} is not a model directory: it has no config.json. If it is a run, let the run finish.")
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"Model {name} not found: it is neither a directory nor a Hub name such as google-t5/t5-small.")
    snapshot = _find_cached_snapshot(name)
    # `from_pretrained` caches neither the model card, which has the license, nor a manifest. A fine-tuned model, which
    # has a manifest, may have been updated on the Hub.
    if snapshot and (snapshot / MODEL_CARD_FILE).exists() and not (snapshot / MANIFEST_FILE).exists():
        return ModelDirectory(snapshot, name)
    try:
        return ModelDirectory(_download_snapshot(name, is_first_download=not snapshot), name)
    except UserError:
        if not snapshot:
            raise
        return ModelDirectory(snapshot, name)


def _find_cached_snapshot(repo_id: str) -> Path | None:
    from huggingface_hub import snapshot_download

    for weight_patterns, allow_patterns in (
        (SAFETENSORS_FILES, SAFE_FILES),
        (PICKLED_WEIGHT_FILES, NON_WEIGHT_FILES + PICKLED_WEIGHT_FILES),
    ):
        try:
            snapshot = Path(snapshot_download(repo_id, allow_patterns=allow_patterns, local_files_only=True))
        except (OSError, ValueError):
            continue
        file_names = [file.name for file in snapshot.iterdir()]
        # Other programs share the cache, and may have downloaded only the weights or only the tokenizer.
        required_groups = (weight_patterns, ["config.json"], ["tokenizer.json", "*.spm", "*.model"])
        if MANIFEST_FILE in file_names or all(_contains_match(file_names, group) for group in required_groups):
            return snapshot
    return None


def _contains_match(file_names: list[str], patterns: list[str]) -> bool:
    return any(matches_any_pattern(name, patterns) for name in file_names)


def _download_snapshot(repo_id: str, is_first_download: bool) -> Path:
    from huggingface_hub import model_info, snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        with catch_write_errors(get_cache_directory().parent):
            siblings = model_info(repo_id, timeout=30 if is_first_download else 5).siblings or []
            file_names = [sibling.rfilename for sibling in siblings]
            is_safe = MANIFEST_FILE in file_names or _contains_match(file_names, SAFETENSORS_FILES)
            has_weights = is_safe or _contains_match(file_names, PICKLED_WEIGHT_FILES)
            if MANIFEST_FILE not in file_names and not ("config.json" in file_names and has_weights):
                raise UserError(f"{repo_id} on the Hub is not a Transformers model: it lacks config.json or weights.")
            if is_first_download:
                log.info("Fetching %s", repo_id)
            patterns = SAFE_FILES if is_safe else NON_WEIGHT_FILES + PICKLED_WEIGHT_FILES
            return Path(snapshot_download(repo_id, allow_patterns=[*patterns, MODEL_CARD_FILE]))
    except UserError:
        raise
    except GatedRepoError as error:
        raise UserError(f"Cannot fetch {repo_id}: accept its terms on the Hub, then run `hf auth login`.") from error
    except RepositoryNotFoundError as error:
        raise ModelNotFoundError(
            f"Model {repo_id} not found: there is no such directory, and no such model on the Hub. "
            "Check the name; for a private model, run `hf auth login`."
        ) from error
    except Exception as error:  # huggingface_hub does not wrap the HTTP client's exceptions.
        raise UserError(
            f"Cannot fetch model {repo_id} from the Hub ({summarize_error(error)}). "
            "Check the name and your connection, or give a local directory as the model."
        ) from error


def fetch_default_model(direction: Direction) -> ModelDirectory:
    """Fetch the opus-mt model for `direction`, or `FALLBACK_MODEL` if there is none."""
    return fetch_opus_model(direction) or fetch_model(FALLBACK_MODEL)


def fetch_opus_model(direction: Direction) -> ModelDirectory | None:
    """Fetch the opus-mt model for `direction`. Return `None` if it does not exist; a failed request raises."""
    src, tgt = (_OPUS_CODES.get(get_base_language(code), get_base_language(code)) for code in direction)
    repo_id = f"Helsinki-NLP/opus-mt-{src}-{tgt}"
    # The negative result is cached, so that a run which was validated online can start and resume offline.
    absence_marker = get_cache_directory() / "absent" / f"opus-mt-{src}-{tgt}"
    try:
        return fetch_model(repo_id)
    except ModelNotFoundError:
        write_text(absence_marker, "")
    except UserError:
        if not absence_marker.exists():
            raise
    log.info("The Hub has no %s.", repo_id)
    return None
