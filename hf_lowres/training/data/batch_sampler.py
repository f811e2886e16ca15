"""Deterministic batch sampling: the pairs of an optimizer step depend only on the seed and the step index."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from hf_lowres.training.data.packing import Batch, pack_batch
from hf_lowres.training.data.tasks import Task

_NO_INDICES = np.zeros(0, np.int64)


class EpochSampler:
    """An infinite sequence of one task's pairs, reshuffled for each epoch and addressed by cumulative cost.

    Args:
        costs: The cost of each pair: its token count, or 1.
        seed: Combined with the epoch index to seed the shuffle.
        epoch_fractions: See `Task`.
    """

    def __init__(self, costs: np.ndarray, seed: tuple[int, ...], epoch_fractions: Sequence[float] = (1.0,)) -> None:
        self.costs = costs
        self.total_cost = int(costs.sum())
        self._pair_counts = [max(1, round(fraction * len(costs))) for fraction in epoch_fractions]
        self.epoch_costs = [int(costs[:count].sum()) for count in self._pair_counts]
        self._epoch_offsets = [0, *accumulate(self.epoch_costs[:-1])]
        self._seed = seed
        self._cached_epoch: tuple[int, np.ndarray, np.ndarray] | None = None

    def _find_epoch(self, offset: int) -> int:
        epoch = bisect_right(self._epoch_offsets, offset) - 1
        return epoch + (offset - self._epoch_offsets[epoch]) // self.epoch_costs[epoch]

    def _shuffle_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the epoch's pair indices and the offset at which each pair starts."""
        if self._cached_epoch is None or self._cached_epoch[0] != epoch:
            fraction_index = min(epoch, len(self._pair_counts) - 1)
            order = np.random.default_rng([*self._seed, epoch]).permutation(self._pair_counts[fraction_index])
            start = self._epoch_offsets[fraction_index] + (epoch - fraction_index) * self.epoch_costs[fraction_index]
            self._cached_epoch = (epoch, order, start + np.cumsum(self.costs[order]) - self.costs[order])
        return self._cached_epoch[1:]

    def get_indices(self, start: int, stop: int) -> np.ndarray:
        """Return the pairs that start at an offset in [`start`, `stop`), or else the one pair that spans the range."""
        chunks = []
        for epoch in range(self._find_epoch(start), self._find_epoch(stop - 1) + 1):
            order, offsets = self._shuffle_epoch(epoch)
            first, last = np.searchsorted(offsets, [start, stop])
            chunks.append(order[first:last])
        indices = np.concatenate(chunks)
        return indices if len(indices) else order[first - 1 : first]


class _SubsetSampler:
    """Samples from `indices` only. With a `batch_size`, consecutive indices form batches, which are shuffled."""

    def __init__(self, costs: np.ndarray, indices: np.ndarray, seed: tuple[int, ...], batch_size: int | None) -> None:
        self._indices = indices
        self._batch_size = batch_size
        costs = costs[indices]
        if batch_size:
            self._batches = np.split(indices, np.flatnonzero(np.diff((np.cumsum(costs) - costs) // batch_size)) + 1)
            costs = np.full(len(self._batches), batch_size)
        self._sampler = EpochSampler(costs, seed)

    def get_indices(self, start: int, stop: int) -> np.ndarray:
        selected = self._sampler.get_indices(start, stop)
        if self._batch_size:
            return np.concatenate([self._batches[index] for index in selected])
        return self._indices[selected]


def compute_sampling_ratios(sizes: Sequence[int], real_share: float | None) -> list[float]:
    """Return the fraction of each optimizer step for the real data and for each synthetic dataset.

    Args:
        sizes: The size of the real data, followed by that of each synthetic dataset.
        real_share: The fraction for the real data. By default, real and synthetic data are sampled in proportion to the
            square roots of their sizes, which oversamples the smaller one.
    """
    real_size = sizes[0]
    synthetic_size = sum(sizes[1:])
    if not synthetic_size:
        return [1.0]
    real_share = real_share or float(real_size**0.5 / (real_size**0.5 + synthetic_size**0.5))
    return [real_share, *(float((1 - real_share) * size / synthetic_size) for size in sizes[1:])]


def find_epoch_task(tasks: Sequence[Task]) -> Task:
    """Return the task that needs the most steps for one pass over its data, and so defines the length of an epoch."""
    independent_tasks = (task for task in tasks if not task.mirrored_task)
    return max(independent_tasks, key=lambda task: task.sizes.sum() / task.epoch_ratio)


class TaskScheduler:
    """Assigns each batch slot of a step to the task that is furthest below its sampling ratio.

    Args:
        sampling_ratios: The relative frequency of each task.
        slot_count: The number of slots in each step.
    """

    def __init__(self, sampling_ratios: Sequence[float], slot_count: int) -> None:
        self._slots_per_step = slot_count * np.array(sampling_ratios) / sum(sampling_ratios)
        self._slot_count = slot_count
        self._step = -1
        self._counts_before = np.zeros(len(sampling_ratios), np.int64)
        self._counts_after = np.zeros(len(sampling_ratios), np.int64)

    def get_slot_counts(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each task's cumulative slot count before and after `step`."""
        if step < self._step:
            self._step = -1
            self._counts_after = np.zeros_like(self._counts_after)
        while self._step < step:
            self._step += 1
            self._counts_before = self._counts_after.copy()
            for _ in range(self._slot_count):
                deficits = (self._step + 1) * self._slots_per_step - self._counts_after
                self._counts_after[deficits.argmax()] += 1
        return self._counts_before, self._counts_after


class BatchSampler:
    """Selects the pairs of each optimizer step, and only then splits them into shards.

    One large batch, gradient accumulation and several processes therefore train on the same pairs, and a run can resume
    at any step with any number of processes.

    Args:
        tasks: The tasks. Each gets its `sampling_ratio` of a step.
        update_size: The number of tokens or pairs in one optimizer step.
        count_pairs: Whether `update_size` counts pairs instead of tokens.
        seed: The seed of shuffling and noise.
        max_batches: With more tasks than this, a `TaskScheduler` alternates them, because many small batches are slow.
    """

    def __init__(
        self, tasks: Sequence[Task], update_size: int, count_pairs: bool, seed: int, max_batches: int | None = None
    ) -> None:
        self.tasks = tasks
        self._samplers = [
            EpochSampler(
                np.ones_like(task.sizes) if count_pairs else task.sizes, (seed, task_index), task.epoch_fractions
            )
            for task_index, task in enumerate(tasks)
        ]
        slot_count = max_batches if max_batches and len(tasks) > max_batches else None
        self._scheduler = TaskScheduler([task.sampling_ratio for task in tasks], slot_count) if slot_count else None
        self._batch_sizes = [
            min(
                max(1, round(update_size * (1 / slot_count if slot_count else task.sampling_ratio))),
                *sampler.epoch_costs,
            )
            for task, sampler in zip(tasks, self._samplers, strict=True)
        ]
        self._subset_samplers: dict[int, _SubsetSampler] = {}
        self._batches_per_step = [slot_count * task.sampling_ratio if slot_count else 1 for task in tasks]
        self._seed = seed
        # Changes whenever prefetched batches become invalid.
        self.revision = 0
        self._recent_indices: dict[int, list[np.ndarray]] = {}
        # For each task, the task whose sampler it uses.
        self._sampler_indices = [tasks.index(task.mirrored_task or task) for task in tasks]

    @property
    def steps_per_epoch(self) -> float:
        index = self.tasks.index(find_epoch_task(self.tasks))
        step_cost = self._batch_sizes[index] * self._batches_per_step[index] * self.tasks[index].pass_count
        return self._samplers[index].total_cost / step_cost

    def restrict_task(self, task: Task, indices: np.ndarray, phase: int, keep_order: bool) -> None:
        """Sample only a subset of a task's pairs from now on.

        Args:
            task: The task to restrict.
            indices: The pairs to sample.
            phase: Added to the seed, so that each restriction shuffles differently.
            keep_order: Whether the pairs of one step are consecutive in `indices`.
        """
        task_index = self.tasks.index(task)
        batch_size = self._batch_sizes[task_index] if keep_order else None
        seed = (self._seed, task_index, phase)
        self._subset_samplers[task_index] = _SubsetSampler(self._samplers[task_index].costs, indices, seed, batch_size)
        self._recent_indices.clear()
        self.revision += 1

    def get_indices(self, step: int) -> list[np.ndarray]:
        """Return each task's pair indices for the zero-based optimizer `step`."""
        if step not in self._recent_indices:
            # The previous step stays cached: it is counted after the next is packed, and rewinding is slow.
            self._recent_indices = {key: value for key, value in self._recent_indices.items() if key == step - 1}
            self._recent_indices[step] = self._sample_indices(step)
        return self._recent_indices[step]

    def _sample_indices(self, step: int) -> list[np.ndarray]:
        if self._scheduler:
            counts_before, counts_after = self._scheduler.get_slot_counts(step)
        else:
            counts_before = np.full(len(self.tasks), step)
            counts_after = counts_before + 1
        indices = []
        for index in self._sampler_indices:
            start = int(counts_before[index]) * self._batch_sizes[index]
            stop = int(counts_after[index]) * self._batch_sizes[index]
            sampler = self._subset_samplers.get(index, self._samplers[index])
            indices.append(sampler.get_indices(start, stop) if stop > start else _NO_INDICES)
        return indices

    def count_tokens(self, step: int) -> int:
        """Return the number of source and target tokens in `step`, before noise."""
        task_indices = zip(self.tasks, self.get_indices(step), strict=True)
        return sum(int(task.sizes[indices].sum()) for task, indices in task_indices)

    def create_batches(self, step: int, shard_index: int, shard_count: int, fixed_shapes: bool = False) -> list[Batch]:
        """Pack one shard of an optimizer step.

        Args:
            step: The zero-based optimizer step.
            shard_index: The shard to pack.
            shard_count: The number of shards, over all processes, accumulation steps and micro-batches.
            fixed_shapes: See `pack_batch`.

        Returns:
            One batch for each task that is active in `step`.
        """
        batches = []
        for task_index, (task, indices) in enumerate(zip(self.tasks, self.get_indices(step), strict=True)):
            if not len(indices):
                continue
            sorted_indices = indices[np.argsort(-(task.mirrored_task or task).sizes[indices], kind="stable")]
            seed = (self._seed, step, task_index)
            batches.append(pack_batch(task, sorted_indices[shard_index::shard_count], seed, fixed_shapes))
        return batches
