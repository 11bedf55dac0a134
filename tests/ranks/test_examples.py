"""The data-parallel examples do what they say."""

import re

from tests.ranks.launch import output_of


def test_digits_end_on_the_same_weights_with_two_replicas_and_with_two_ranks():
    printed = output_of(0, "examples/fit_digits.py")
    assert float(printed.partition("%")[0]) >= 95
    assert output_of(2, "examples/fit_digits_mpi.py") == printed


def test_the_bucketed_network_needs_its_carried_state():
    carried, forgotten = re.findall(r"([\d.]+)%", output_of(0, "examples/bucketing.py"))
    assert float(carried) > 98 and float(forgotten) < 75
