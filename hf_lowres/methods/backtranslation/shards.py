"""Resumable translation of a large corpus in shards, each saved as soon as it is complete."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.table import Corpus
from hf_lowres.progress import create_progress_bar

SHARD_SIZE = 2000
SHARDS_DIRECTORY = "shards"
ShardLimit = Annotated[
    int | None, Field(ge=1, description=f"Maximum number of shards to translate, of up to {SHARD_SIZE:,} sentences.")
]
# Receives a shard, its index and the progress bar, and returns the shard's pairs.
ShardTranslator = Callable[[Corpus, int, Any], Corpus]


def translate_in_shards(
    corpus: Corpus,
    translate_shard: ShardTranslator,
    output_directory: Path,
    max_shards: int | None,
    get_remaining_seconds: Callable[[], float] | None,
) -> list[Path]:
    """Translate `corpus` shard by shard across all processes, skipping shards that are already saved.

    Each shard is a strided sample, so that any number of shards is representative of the corpus.

    Args:
        corpus: Sentences to translate.
        translate_shard: Converts one shard into pairs.
        output_directory: Directory of the shard files.
        max_shards: Maximum number of shards, or `None` for all.
        get_remaining_seconds: Returns the remaining time budget, or `None` for no limit. At least one shard per
            process is translated.

    Returns:
        The files of the completed shards.
    """
    shard_files: list[Path] = []
    total_shards = -(-len(corpus) // SHARD_SIZE)
    shard_count = min(total_shards, max_shards or total_shards)
    world_size = processes.get_world_size()

    def get_shard_file(shard_index: int) -> Path:
        return output_directory / f"{shard_index}.arrow"

    def is_out_of_time(seconds_before_round: float) -> bool:
        """Assume that the next round takes as long as the last one, unless it is already saved."""
        assert get_remaining_seconds
        return 2 * get_remaining_seconds() < seconds_before_round and not get_shard_file(len(shard_files)).exists()

    with create_progress_bar("Translating", len(corpus) * shard_count // total_shards, " sentences") as progress:

        def write_shard(shard_index: int) -> None:
            if shard_index < shard_count and not get_shard_file(shard_index).exists():
                shard = corpus.take(range(shard_index, len(corpus), total_shards))
                translate_shard(shard, shard_index, progress).save(get_shard_file(shard_index))

        for start in range(0, shard_count, world_size):
            seconds_before_round = get_remaining_seconds() if get_remaining_seconds else 0.0
            processes.gather_results(partial(write_shard, start + processes.get_rank()))
            shard_files += [get_shard_file(index) for index in range(start, min(start + world_size, shard_count))]
            progress.update(len(corpus) * len(shard_files) // total_shards - progress.n)
            if get_remaining_seconds and processes.on_main(partial(is_out_of_time, seconds_before_round)):
                break
    return shard_files
