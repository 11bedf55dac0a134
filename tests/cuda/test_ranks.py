"""GPU buffers reach other ranks by way of the host. The ranks offload their state."""

from tests.bits import assert_same_bits
from tests.ranks.test_training import results


def test_two_ranks_on_emulated_gpus_have_the_bits_of_two_replicas(tmp_path):
    (alone,) = results(tmp_path, 0, 2, "emulated")
    for found in results(tmp_path, 2, 1, "emulated"):
        assert_same_bits(found, alone)
