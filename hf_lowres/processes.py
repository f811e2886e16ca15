"""Collective operations for the processes of `accelerate launch`. In a single process, each is a direct call."""

import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from hf_lowres.errors import UserError

T = TypeVar("T")
U = TypeVar("U")


def _get_distributed() -> Any:
    """Return `torch.distributed` if its process group is initialized, and `None` otherwise. Never imports torch."""
    distributed: Any = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


@cache
def is_fsdp_launch() -> bool:
    """Test whether the launcher requested FSDP.

    The variable is removed from the environment: the trainer shards the model, and accelerate would wrap it again.
    """
    return os.environ.pop("ACCELERATE_USE_FSDP", "false").lower() == "true"


def is_distributed_launch() -> bool:
    """Test whether a launcher started several processes. Unlike `get_world_size`, it needs no process group."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def init_process_group(use_cpu: bool) -> None:
    """Initialize the process group if a launcher started several processes. `use_cpu` selects the CPU backend."""
    if is_distributed_launch() and not _get_distributed():
        import torch
        from accelerate import PartialState

        # The other processes block while the main one runs serial work, such as searching a million sentences.
        PartialState(cpu=use_cpu or not torch.accelerator.is_available(), timeout=timedelta(hours=24))


def destroy_process_group() -> None:
    """Destroy the process group after a successful run. An open connection can abort the process at exit."""
    if distributed := _get_distributed():
        distributed.barrier()
        distributed.destroy_process_group()


def is_main_process() -> bool:
    """Test whether this process has rank 0, and so writes the log. Unlike `get_rank`, it needs no process group."""
    return os.environ.get("RANK", "0") == "0"


def get_rank() -> int:
    return _get_distributed().get_rank() if _get_distributed() else 0


def get_world_size() -> int:
    return _get_distributed().get_world_size() if _get_distributed() else 1


def gather_results(function: Callable[[], T]) -> list[T]:
    """Call `function` in every process, and return all results, ordered by rank, in every process.

    A `UserError` in one process is raised in all of them, so that none blocks.
    """
    if get_world_size() == 1:
        return [function()]
    result: Any
    try:
        result = function()
    except UserError as error:
        result = error
    results: list[Any] = [None] * get_world_size()
    _get_distributed().all_gather_object(results, result)
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results


def on_main(work: Callable[[], T]) -> T:
    """Call `work` in the main process only, and return its result in every process."""
    results: list[Any] = gather_results(lambda: work() if get_rank() == 0 else None)
    return results[0]


def map_distributed(function: Callable[[Sequence[T]], list[U]], items: Sequence[T]) -> list[U]:
    """Compute `function(items)`, with each process handling one shard.

    Args:
        function: Returns one result for each item that it receives.
        items: The same items in every process.

    Returns:
        The results in the order of `items`, in every process.
    """
    shards = gather_results(lambda: function(items[get_rank() :: get_world_size()]))
    return [shards[index % len(shards)][index // len(shards)] for index in range(len(items))]
