"""Real MPI ranks, sharded or not, leave the bits of as many replicas in one process."""

import pytest

import dualopt
from tests.bits import assert_same_bits
from tests.dualopt.parallel.setups import OPTIMIZERS
from tests.ranks.launch import output_of

RUNS = [
    *OPTIMIZERS,
    "eager",
    "to_static",
    "program",
    "overflow",
    "fit",
    "missing gradients",
    "store",
    "resumed 8-bit",
]


def results(root, ranks, replicas, *extra):
    folder = root / (f"{ranks} ranks" if ranks else f"{replicas} replicas")
    output_of(ranks, "-m", "tests.ranks.training", folder, replicas, *extra)
    return [dualopt.load(folder / f"rank {r}", return_numpy=True) for r in range(ranks or 1)]


def test_two_and_three_ranks_have_the_bits_of_as_many_replicas(tmp_path):
    """All but the first job also resume from the sharded checkpoint of the first."""
    for count in (2, 3):
        ranks, (alone,) = results(tmp_path, count, 1), results(tmp_path, 0, count)
        for rank, found in enumerate(ranks):
            for key in (f"{run} {on}" for run in RUNS for on in (False, True)):
                assert_same_bits(found[key], alone[key], f"{key}, rank {rank} of {count}")
            for key in ("owners", "shaped overflow", "resumed shaped True", "small formats"):
                assert_same_bits(found[key], alone[key], f"{key}, rank {rank} of {count}")
            assert [count * own for own in found["work"]] == list(alone["work"]) == [24, 6]
            assert found["bytes False"] == alone["bytes True"]
            assert found["bytes True"] == pytest.approx(found["bytes False"] / count, rel=0.03)
        assert_same_bits(*alone["small formats"][1:], "resumed in small formats")
        assert alone["overflow True"][1] == 2.0**15
        for kind in ("params", "states"):
            for name, saved in (("8-bit", 4), ("shaped", 2)):
                files = [*tmp_path.glob(f"{count} */{name} *-0001.{kind}")]
                assert (len(files), len({file.read_bytes() for file in files})) == (saved, 1)
