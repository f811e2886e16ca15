from collections import Counter
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres.models.architectures.tokenization_spec import SpecialTokenIds
from hf_lowres.training.data.batch_sampler import BatchSampler
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.data.ragged_array import RaggedArray
from hf_lowres.training.data.tasks import Task

from fixtures import toys

LENGTHS = st.lists(st.tuples(st.integers(1, 120), st.integers(2, 120)), min_size=1, max_size=40)


def create_task(lengths):
    special_ids = SpecialTokenIds([], [], decoder_start_id=1, forced_ids=[2], eos_id=0)
    tokenizer = SimpleNamespace(special_ids=special_ids, direction=None)
    sides = [
        RaggedArray.from_sequences([np.arange(pair[side]) + 1000 * index for index, pair in enumerate(lengths)])
        for side in (0, 1)
    ]
    return Task(tokenizer, *sides, np.ones(len(lengths), np.float32))


@given(LENGTHS)
def test_pack_batch_keeps_each_pair_in_one_row(lengths):
    task = create_task(lengths)
    batch = pack_batch(task, np.arange(len(lengths)))
    for index, (source_length, _) in enumerate(lengths):
        source_mask = batch.source.pair_indices == index
        target_mask = batch.target.pair_indices == index
        assert batch.source.ids[source_mask].tolist() == list(task.sources[index])
        assert batch.source.positions[source_mask].tolist() == list(range(source_length))
        assert batch.target.ids[target_mask].tolist() == [1, *task.targets[index][:-1]]
        assert batch.labels[batch.label_pair_indices == index].tolist() == list(task.targets[index][1:])
        assert source_mask.any(dim=1).tolist() == target_mask.any(dim=1).tolist()
        assert source_mask.any(dim=1).sum() == 1


def test_create_batches_adds_under_five_percent_padding():
    generator = np.random.default_rng(0)
    source_lengths = generator.lognormal(3, 0.6, 2000)
    target_lengths = source_lengths * generator.lognormal(0, 0.2, 2000)
    lengths = np.stack([source_lengths, target_lengths], axis=1).astype(int) + 2
    sampler = BatchSampler([create_task(lengths)], 2048, False, seed=0)
    batches = [sampler.create_batches(step, 0, 1)[0] for step in range(30)]
    capacity = sum(batch.source.ids.numel() + batch.target.ids.numel() for batch in batches)
    assert sum(batch.token_count for batch in batches) > 0.95 * capacity


@given(LENGTHS, st.integers(240, 3000), st.integers(1, 5), st.integers(0, 3))
def test_batch_sampler_covers_pairs_equally_for_any_shard_count(lengths, update_size, shard_count, seed):
    task = create_task(lengths)
    sampler = BatchSampler([task], update_size, False, seed)
    sample_counts = Counter()
    for step in range(int(2 * sampler.steps_per_epoch) + 1):
        batches = [sampler.create_batches(step, shard_index, shard_count)[0] for shard_index in range(shard_count)]
        indices = [index for batch in batches if not batch.is_filler for index in batch.indices]
        assert sorted(indices) == sorted(BatchSampler([task], update_size, False, seed).get_indices(step)[0])
        assert sum(batch.token_count for batch in batches) < update_size + task.sizes.max()
        sample_counts.update(indices)
    assert len(sample_counts) == len(lengths)
    assert set(sample_counts.values()) <= {2, 3}


def test_batch_sampler_returns_one_pair_if_the_update_size_is_smaller():
    sampler = BatchSampler([create_task([(50, 50), (60, 60)])], 7, False, 0)
    assert {len(sampler.get_indices(step)[0]) for step in range(80)} == {1}


def test_trainer_drops_and_reports_overlong_pairs(toy, messages):
    (task,) = toys.create_trainer(toy(), data=[*toys.TRAIN[:3], ("red " * 100, "rot"), toys.TRAIN[3]]).tasks
    assert len(task) == 4
    assert task.overlong_indices == [3]
    assert "Skipped 1 pairs" in messages.text
