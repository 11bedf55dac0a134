"""Datasets, splits and samplers: which samples come, in which order, and what is refused."""

from itertools import chain

import numpy as np
import pytest

import dualopt
from dualopt import io

pytestmark = pytest.mark.host_only


class Stream(io.IterableDataset):
    def __iter__(self):
        return iter([1, 2])


def test_datasets_made_of_others():
    assert list(io.ConcatDataset([[1, 2], [], [3]])) == [1, 2, 3]
    assert [io.ConcatDataset([[1, 2], [3]])[at] for at in (-3, -1, np.int64(1))] == [1, 3, 2]
    assert list(io.Subset([5, 6, 7], dualopt.to_tensor([2, 0]))) == [7, 5]
    assert list(io.ComposeDataset([[(1, 2), [3, 4]], ["a", "b"]])) == [(1, 2, "a"), (3, 4, "b")]
    assert list(io.ChainDataset([Stream(), Stream()])) == [1, 2, 1, 2]
    assert [x.item() for (x,) in io.TensorDataset([dualopt.arange(3)])] == [0, 1, 2]


@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [([3, 0, 7], [3, 0, 7]), ([0.25, 0.75], [3, 7]), ([0, 0.55, 0.45], [0, 6, 4]), ([1], [10])],
)
def test_a_split_has_each_sample_once_and_follows_the_seed(lengths, sizes):
    def split(seed):
        dualopt.seed(seed)
        return [list(part) for part in io.random_split(range(10, 20), lengths)]

    assert list(map(len, split(1))) == sizes
    assert sorted(chain(*split(1))) == list(range(10, 20))
    assert split(1) == split(1) != split(2)


def test_a_split_warns_of_a_fraction_that_gets_nothing():
    with pytest.warns(UserWarning, match="part 1 of the split is empty"):
        io.random_split(range(3), [0.9, 0.1])


@pytest.mark.parametrize(
    ("sampler", "indices"),
    [
        (io.RandomSampler(range(30)), range(30)),
        (io.SubsetRandomSampler(range(5, 35)), range(5, 35)),
        (io.WeightedRandomSampler([0] + [1e308] * 30, 30, False), range(1, 31)),
    ],
    ids=["random", "subset", "weighted"],
)
def test_each_pass_has_a_new_order_that_follows_the_seed(sampler, indices):
    first, second = list(sampler), list(sampler)
    dualopt.seed(0)
    assert list(sampler) == first != second
    assert sorted(first) == list(indices) and len(sampler) == 30


def test_draws_have_their_probabilities():
    weighted = list(io.WeightedRandomSampler(dualopt.to_tensor([1.0, 0, 3]), 10_000))
    np.testing.assert_allclose(np.bincount(weighted) / 10_000, [0.25, 0, 0.75], atol=0.02)
    even = list(io.RandomSampler(range(2), True, 10_000))
    np.testing.assert_allclose(np.bincount(even) / 10_000, 0.5, atol=0.02)
    firsts = [next(iter(io.RandomSampler(range(4), num_samples=2))) for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(firsts) / 2000, 0.25, atol=0.04)
    rows = io.WeightedRandomSampler([[0, 1], [1, 0]], 2)
    assert list(rows) == [1, 1, 0, 0] and len(rows) == 4


@pytest.mark.parametrize("samples", [1, 7, 12])
@pytest.mark.parametrize("ranks", [1, 3])
def test_ranks_share_out_the_samples_whatever_their_own_seeds(samples, ranks):
    shares = []
    for rank in range(ranks):
        dualopt.seed(rank)
        sampler = io.DistributedBatchSampler(range(samples), 2, ranks, rank, shuffle=True, seed=5)
        shares.append(list(sampler))
        assert len(shares[-1]) == len(sampler)
    assert len({tuple(map(len, share)) for share in shares}) == 1
    assert sorted(chain(*chain(*shares))) == sorted(np.resize(range(samples), sampler.total_size))


def test_a_distributed_order_follows_the_epoch_and_its_own_seed():
    sampler = io.DistributedBatchSampler(range(20), 20, 1, 0, shuffle=True)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(1)
    assert first != second == list(sampler)
    assert list(io.DistributedBatchSampler(range(20), 20, 1, 0, True, seed=1)) not in (
        first,
        second,
    )


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: io.TensorDataset(dualopt.ones([2, 2])), "must be a list, got a single Tensor"),
        (lambda: io.TensorDataset([np.ones(2), np.ones(3)]), r"same number .* \[2, 3\]"),
        (lambda: io.TensorDataset([[1, 2]]), r"tensors\[0\] must be"),
        (lambda: io.ConcatDataset([Stream()]), "Stream is an IterableDataset"),
        (lambda: io.ChainDataset([[1]]), "ConcatDataset joins"),
        (lambda: io.Subset([1, 2], np.array([True, False])), "For a mask"),
        (lambda: io.Subset([1, 2], [True, False]), "For a mask"),
        (lambda: list(io.DataLoader([1, 2], batch_sampler=[np.arange(2) > 0])), "For a mask"),
        (lambda: io.random_split(range(5), [2, 2]), "add up to the dataset's 5"),
        (lambda: io.random_split(range(5), [6, -1]), r"lengths\[1\] must be at least 0"),
        (lambda: io.random_split(range(5), [1.5, -0.5]), r"lengths\[0\] must be in"),
        (lambda: io.RandomSampler([]), "is empty"),
        (lambda: io.RandomSampler([1], num_samples=2), "replacement=True"),
        (lambda: io.WeightedRandomSampler([1, np.nan], 1), "got nan"),
        (lambda: io.WeightedRandomSampler([1, 0], 2, False), "at least 2 of the weights"),
        (lambda: io.BatchSampler(io.RandomSampler([1])), "as sampler="),
        (lambda: io.BatchSampler(sampler=[1], shuffle=True), "its own order"),
        (lambda: io.DistributedBatchSampler([1], 1, 2, 2), "rank must be below"),
        (lambda: io.DataLoader([1], 32), "by keyword"),
        (lambda: io.DataLoader(iter([1])), "subclass IterableDataset"),
        (lambda: io.DataLoader(io.Dataset()), "must define __len__"),
        (lambda: io.DataLoader(Stream(), shuffle=True), "its own order"),
        (lambda: io.DataLoader([1], batch_sampler=[[0]], batch_size=2), "to the batch_sampler"),
        (lambda: io.DataLoader([1], places=["cpu", "cpu"]), "one device"),
        (lambda: io.DataLoader([1], return_list=False), "needs feed_list"),
        (lambda: list(io.DataLoader([1], batch_sampler=[0])), "lists of indices"),
        (lambda: len(io.DataLoader(Stream())), "has no length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()
