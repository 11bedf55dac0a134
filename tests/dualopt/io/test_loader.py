"""What a loader's batches hold, with and without workers."""

import os
import random
from collections import namedtuple
from itertools import chain

import numpy as np
import pytest

import dualopt
from dualopt import amp, io, jit, static
from tests.bits import assert_same_bits

Pair = namedtuple("Pair", "x y")
any_workers = pytest.mark.parametrize("workers", [0, 2])


class Calls(io.Dataset):
    def __init__(self, function, size=6):
        self.function, self.size = function, size

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.size


class Numbers(io.IterableDataset):
    def __init__(self, shares=True):
        self.shares = shares

    def __iter__(self):
        info = io.get_worker_info() if self.shares else None
        return iter(range(7) if info is None else [range(1), range(1, 7)][info.id])


def listed(loader):
    return [batch.tolist() for batch in loader]


@any_workers
def test_fields_are_stacked_onto_the_current_device(workers):
    def sample(at):
        pair = Pair(np.full(2, at, np.uint8), dualopt.to_tensor([at], "bfloat16"))
        return {"pair": pair, "rest": (at, at / 2, at > 0, f"n{at}")}

    (batch,) = io.DataLoader(Calls(sample, 2), batch_size=2, num_workers=workers)
    pair = [np.uint8([[0, 0], [1, 1]]), np.array([[0], [1]], dualopt.bfloat16)]
    assert_same_bits(
        batch,
        {"pair": pair, "rest": [*map(np.array, ([0, 1], [0, 0.5], [False, True])), ["n0", "n1"]]},
    )
    assert {x.place.name for x in (*batch["pair"], *batch["rest"][:3])} == {dualopt.get_device()}
    assert isinstance(batch["pair"], Pair)


def test_order_and_random_numbers_are_the_same_with_any_number_of_workers():
    class Lazy(io.Sampler):  # it draws in the middle of a pass
        def __iter__(self):
            return ([dualopt.randint(0, 9).item()] for _ in range(3))

    def run(seed=1, **options):
        dualopt.seed(seed)
        data = Calls(lambda at: (at, dualopt.rand([])), 9)
        loaders = [io.DataLoader(data, batch_size=2, shuffle=True, **options)] * 2
        loaders.append(io.DataLoader(data, batch_sampler=Lazy(), **options))
        return [(a.tolist(), b.tolist(), dualopt.rand([]).item()) for a, b in chain(*loaders)]

    alone = run()
    assert run(num_workers=1) == run(num_workers=3, persistent_workers=True) == alone != run(2)
    first, second = ([at for row in rows for at in row[0]] for rows in (alone[:5], alone[5:10]))
    assert sorted(first) == sorted(second) == list(range(9)) and first != second
    draws = [x for row in alone for x in (*row[1], row[2])]
    assert len(set(draws)) == len(draws)


@pytest.mark.host_only
def test_numpys_and_pythons_numbers_differ_between_workers_and_passes_and_follow_the_seed():
    data = Calls(lambda at: (np.random.rand(), random.random()), 2)

    def run():
        dualopt.seed(1)
        loader = io.DataLoader(data, num_workers=2)
        return [x.item() for _ in range(2) for batch in loader for x in batch]

    assert len(set(first := run())) == 8 and run() == first


@pytest.mark.host_only
@pytest.mark.parametrize("persists", [False, True])
def test_streams_of_unequal_length_take_turns_in_every_pass(persists):
    assert listed(io.DataLoader(Numbers(), batch_size=4)) == [[0, 1, 2, 3], [4, 5, 6]]
    assert list(io.DataLoader(Numbers(), batch_size=None)) == list(range(7))
    options = {"batch_size": 2, "num_workers": 2, "persistent_workers": persists}
    loader = io.DataLoader(Numbers(), **options)
    assert listed(loader) == listed(loader()) == [[0], [1, 2], [3, 4], [5, 6]]
    assert listed(io.DataLoader(Numbers(), drop_last=True, **options)) == [[1, 2], [3, 4], [5, 6]]
    with pytest.warns(UserWarning, match="must choose its share"):
        assert len(listed(io.DataLoader(Numbers(shares=False), **options))) == 8


@pytest.mark.host_only
def test_a_worker_knows_itself_and_is_initialized_once():
    def sample(at):
        info = io.get_worker_info()
        return np.array([info.id, info.num_workers, info.dataset.size, info.seed, os.getpid()])

    def init(number):
        io.get_worker_info().dataset.size += 10 + number

    options = {"num_workers": 2, "worker_init_fn": init, "persistent_workers": True}
    loader = io.DataLoader(Calls(sample, 2), batch_size=None, **options)
    first, second = rows = listed(loader)
    assert (first[:3], second[:3], first[3]) == ([0, 2, 12], [1, 2, 13], second[3])
    assert listed(loader) == rows
    loader.dataset = Calls(lambda at: np.array(at), 2)  # the workers that persist have the old one
    assert listed(loader) == [0, 1]


@pytest.mark.parametrize(("workers", "shares"), [(0, True), (1, True), (1, False)])
def test_a_large_batch_is_a_copy_of_a_buffer_that_the_dataset_reuses(workers, shares):
    buffer = np.zeros((300, 400), np.float32)

    def sample(at):
        buffer[...] = np.arange(400) + at
        return buffer, buffer.T, buffer[::2], buffer

    options = {"num_workers": workers, "use_shared_memory": shares}
    for at, batch in enumerate(list(io.DataLoader(Calls(sample, 3), batch_size=None, **options))):
        batch[3].set_value(np.zeros_like(buffer))
        assert_same_bits(batch[:3], sample(at)[:3])


def test_a_tensor_dataset_gives_the_same_batches_at_once_as_sample_by_sample():
    class Doubled(io.TensorDataset):
        def __getitem__(self, index):
            return tuple(x * 2 for x in super().__getitem__(index)) if np.ndim(index) == 0 else None

    x = dualopt.to_tensor(np.random.default_rng(0).random((5, 2)), stop_gradient=False)
    fields, order = [x, np.arange(5, dtype=np.int32)], [4, 0, 2]
    whole = io.DataLoader(io.Subset(io.TensorDataset([f * 2 for f in fields]), order), batch_size=2)
    single = io.DataLoader(io.Subset(Doubled(fields), order), batch_size=2)
    assert_same_bits(list(whole), list(single))
    assert [batch[1].tolist() for batch in whole()] == [[8, 0], [4]] and len(whole()) == 2
    assert all(batch[0].stop_gradient for batch in chain(whole, single))


def test_workers_refuse_a_tensor_dataset_on_a_gpu():
    loader = io.DataLoader(io.TensorDataset([dualopt.arange(2)]), num_workers=1)
    if dualopt.get_device() == "cpu":
        assert [x.item() for (x,) in loader] == [0, 1]
    else:
        with pytest.raises(RuntimeError, match="cannot read a TensorDataset on gpu"):
            list(loader)


@any_workers
def test_a_batch_feeds_a_program_and_no_mode_reaches_the_dataset(workers):
    dualopt.enable_static()
    with static.program_guard(main := static.Program()):
        x, y = static.data("x", [None, 1]), static.data("y", [None], "int64")
        total = x.sum() + y.sum()
    data = Calls(lambda at: (dualopt.full([1], 1025.5) @ dualopt.ones([1, 1]), at), 3)
    loader = io.DataLoader(data, [x, y], return_list=False, batch_size=2, num_workers=workers)
    with amp.auto_cast():
        batches = list(loader)
    assert [static.Executor().run(main, batch, [total])[0] for batch in batches] == [2052, 1027.5]
    with pytest.raises(ValueError, match="a batch has 2 fields"):
        list(io.DataLoader(data, [x], return_list=False))


@any_workers
def test_a_block_that_a_stream_yields_from_holds_for_the_stream_alone(workers):
    def settings():
        return [dualopt.is_grad_enabled(), amp.is_autocast_enabled()]

    class Teacher(io.IterableDataset):
        def __iter__(self):
            with dualopt.no_grad(), amp.auto_cast():
                while True:
                    yield np.array(settings())

    batches = iter(io.DataLoader(Teacher(), num_workers=min(workers, 1)))
    for _ in range(2):
        assert (next(batches).tolist(), settings()) == ([[False, True]], [True, False])
    with dualopt.no_grad(), amp.auto_cast():
        batches.close()
        assert settings() == [False, True]


def test_a_captured_function_cannot_take_batches():
    batches = iter(loader := io.DataLoader([1, 2]))
    for take in (lambda: next(batches), lambda: next(iter(loader))):
        with pytest.raises(RuntimeError, match="only once"):
            jit.to_static(take)()


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        ([{"a": np.ones(2)}, {"a": np.ones(3)}], r"sample\['a'\] has shape \[2\] .* but \[3\]"),
        ([{"a": 1}, {"a": 1, "b": 2}], "has the keys"),
        ([(1, 2), (1, 2, 3)], "has length 2"),
        ([(1,), ("1",)], r"sample\[0\] has type int .* but str"),
        ([(1, 2), (1, None)], r"sample\[1\] is a NoneType"),
        ([dualopt.ones([1], half) for half in ("float16", "bfloat16")], "has dtype float16"),
    ],
)
def test_samples_that_do_not_stack_are_named(samples, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        list(io.DataLoader(samples, batch_size=2))


@pytest.mark.host_only
def test_spawned_workers_give_the_same_batches():
    data = io.TensorDataset([dualopt.rand([4, 20_000]), np.arange(4)])
    spawned = io.DataLoader(data, batch_size=3, num_workers=1, start_method="spawn")
    assert_same_bits(list(spawned), list(io.DataLoader(data, batch_size=3)))
