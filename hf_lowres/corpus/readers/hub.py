"""Reader of datasets on the Hugging Face Hub: hf://datasets/NAME[:CONFIGURATION[:SPLIT]]."""

import re
from collections.abc import Iterator, Sequence

from hf_lowres.corpus.readers import Request, Row
from hf_lowres.corpus.readers.records import read_records
from hf_lowres.corpus.spec import HUB_PREFIX
from hf_lowres.errors import UserError, summarize_error
from hf_lowres.text.languages import Direction, find_closest_languages


def read_hub(uri: str, request: Request, split_names: Sequence[str]) -> Iterator[Row]:
    """Read the dataset at `uri`. Unless `uri` names a split, the first of `split_names` that exists is used."""
    import datasets

    name, config_name, split = [*uri.removeprefix(HUB_PREFIX).strip("/").split(":", 2), "", ""][:3]
    try:
        config_name = config_name or _select_config(uri, datasets.get_dataset_config_names(name), request)
        dataset_dict = datasets.load_dataset(name, config_name or None)
    except UserError:
        raise
    except Exception as error:  # `datasets` raises many exception types for an invalid name or a network failure.
        raise UserError(
            f"Cannot fetch {uri}: {summarize_error(error)}. Check its name, your connection and `hf auth login`."
        ) from error
    candidates = [split] if split else split_names
    matches = [candidate for candidate in candidates if candidate in dataset_dict]
    if not matches:
        raise UserError(
            f"{uri} has no split '{candidates[0]}', only {', '.join(dataset_dict)}. "
            f"Specify one, as in {HUB_PREFIX}{name}:{config_name}:{next(iter(dataset_dict))}."
        )
    return read_records(enumerate(dataset_dict[matches[0]], 1), request, uri)


def _select_config(uri: str, config_names: list[str], request: Request) -> str:
    if len(config_names) <= 1:
        return ""
    for direction in (request.direction, Direction(*request.direction[::-1])):
        for name in config_names:
            labels = re.split("-" if "-" in name else "_", name)
            if len(labels) == 2 and all(
                find_closest_languages(code, [label]) for code, label in zip(direction, labels, strict=True)
            ):
                return name
    if "default" in config_names:
        return "default"
    raise UserError(
        f"{uri} has no configuration named for {request.direction}. It has {', '.join(config_names[:20])}: "
        f"specify one, as in {uri}:{config_names[0]}."
    )
