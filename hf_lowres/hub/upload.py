"""Upload of a model's files and its model card to the Hub. No other file of a run is uploaded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from hf_lowres.decoding.backend_loading import load_inference_spec
from hf_lowres.errors import UserError, summarize_error
from hf_lowres.hub.card import render_model_card
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.manifest import ANCHORS_FILE, MANIFEST_FILE, WORD_LIST_FILES
from hf_lowres.models.model_directory import MODEL_CARD_FILE, MODEL_FILES, PHRASE_TABLE_FILE, matches_any_pattern
from hf_lowres.progress import log

_LOGIN_HINT = "Run `hf auth login`, or set HF_TOKEN, with a token that has write access."


@contextmanager
def _catch_hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `huggingface_hub` propagates the exceptions of its HTTP client unchanged.
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in (401, 403):
            raise UserError(f"The Hub token has no write access to {repo} (HTTP {status}). {_LOGIN_HINT}") from error
        raise UserError(
            f"Cannot push to {repo}: {summarize_error(error)}. Check your connection and try again."
        ) from error


def check_repository(repo: str, public: bool, token: str | None = None) -> tuple[str, list[str] | None]:
    """Raise `UserError` if a push would fail or publish files unintentionally. Nothing on the Hub is modified.

    Args:
        repo (`str`):
            Repository id, as `USER/NAME` or `NAME`.
        public (`bool`):
            Whether the model may be public.
        token (`str`, *optional*):
            Hub token. Defaults to the stored token.

    Returns:
        `tuple[str, list[str] | None]`: The full repository id, and its file names, or `None` if it does not exist.
    """
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise UserError(f"'{repo}' is not a Hub repository name. Use the form USER/NAME.") from error
    if not (token or get_token()):
        raise UserError(f"Pushing to {repo} needs a Hub token, but none is set. {_LOGIN_HINT}")
    api = HfApi(token=token)
    with _catch_hub_errors(repo):
        user = api.whoami()
        repo = repo if "/" in repo else f"{user['name']}/{repo}"
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise UserError(f"Cannot push to {repo}: the Hub token is read-only. {_LOGIN_HINT}")
        namespaces = [user["name"], *(org["name"] for org in user.get("orgs", []) if org.get("roleInOrg") != "read")]
        if repo.split("/")[0].lower() not in map(str.lower, namespaces):
            raise UserError(f"Cannot push to {repo}: the writable namespaces are {', '.join(namespaces)}.")
        try:
            model_info = api.model_info(repo, timeout=30)
        except RepositoryNotFoundError:
            return repo, None
        if not model_info.private and not public:
            raise UserError(f"{repo} exists and is public. Choose another name, or add --public to publish the model.")
        file_names = [file.rfilename for file in model_info.siblings or []]
        unrelated_files = [
            name
            for name in file_names
            if not matches_any_pattern(name, [*MODEL_FILES, MODEL_CARD_FILE, ".gitattributes"])
        ]
        if model_info.private and public and unrelated_files:
            raise UserError(
                f"{repo} is private, and --public would also publish its {unrelated_files[0]}. Choose another name."
            )
        try:
            api.auth_check(repo, write=True)
        except HfHubHTTPError as error:
            # Mirrors of the Hub may not implement this endpoint.
            if error.response.status_code in (401, 403):
                raise
    return repo, file_names


def prepare_repository(repo: str, public: bool, token: str | None = None) -> tuple[str, list[str]]:
    """Call `check_repository`, and create a missing repository, which is the only test of the permission to do so."""
    repo, file_names = check_repository(repo, public, token)
    if file_names is None:
        with _catch_hub_errors(repo):
            HfApi(token=token).create_repo(repo, private=not public, exist_ok=True)
    return repo, file_names or []


def push(
    run: str | os.PathLike[str],
    repo: str,
    *,
    public: bool = False,
    word_lists: bool = False,
    token: str | None = None,
    message: str | None = None,
) -> str:
    """Upload a model and its model card to the Hub in one commit.

    Args:
        run (`str` or `os.PathLike`):
            A run directory or a model directory.
        repo (`str`):
            Repository id, as `USER/NAME` or `NAME`.
        public (`bool`, *optional*, defaults to `False`):
            Whether to make the repository public.
        word_lists (`bool`, *optional*, defaults to `False`):
            Whether to upload the glossary and other word lists, which contain the user's text.
        token (`str`, *optional*):
            Hub token. Defaults to the stored token.
        message (`str`, *optional*):
            Commit message.

    Returns:
        `str`: The URL of the repository.
    """
    if not Path(run).expanduser().is_dir():
        raise UserError(f"{run} not found. Pass a run directory, such as runs/finetune.")
    model_directory = fetch_model(run)
    if model_directory.is_converted or not (model_directory.path / MANIFEST_FILE).exists():
        raise UserError(f"{run} is not a model that hf-lowres trained. Pass a run directory or a Transformers export.")
    spec = load_inference_spec(model_directory)
    files = model_directory.list_named_files()
    required_word_lists = [name for name, file in files.items() if file.name in (ANCHORS_FILE, PHRASE_TABLE_FILE)]
    if required_word_lists and not word_lists:
        raise UserError(
            f"{required_word_lists[0]} contains words from your data, and the model cannot translate without it. "
            "To upload it, use `hf-lowres push --word-lists`."
        )
    repo, remote_files = prepare_repository(repo, public, token)
    excluded_files = [] if word_lists else [name for name, file in files.items() if file.name in WORD_LIST_FILES]
    files = {name: file for name, file in files.items() if name not in excluded_files}
    if excluded_files:
        log.warning(
            "Skipped the word lists from your data: %s. `push --word-lists` uploads them.", ", ".join(excluded_files)
        )
    operations: list = [
        *(CommitOperationAdd(name, file) for name, file in files.items()),
        CommitOperationAdd(MODEL_CARD_FILE, render_model_card(spec, repo, word_lists).encode()),
        # Stale files of a previous model with another architecture would be loaded instead of the new ones.
        *(
            CommitOperationDelete(name)
            for name in remote_files
            if matches_any_pattern(name, MODEL_FILES) and name not in files
        ),
    ]
    api = HfApi(token=token)
    with _catch_hub_errors(repo):
        api.create_commit(repo, operations, commit_message=message or "Upload a model trained with hf-lowres")
        if public and api.model_info(repo).private:
            api.update_repo_settings(repo, private=False)
    return f"{api.endpoint}/{repo}"
