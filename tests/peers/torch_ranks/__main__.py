"""A job: `python -m tests.peers.torch_ranks RANKS FOLDER [PATTERN]`.

It runs its share of the scenarios, or all whose names match. Each rank writes a line of JSON for
each: its name, and its traceback or null.
"""

import json
import os
import re
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from tests.peers.torch_ranks.scenarios import scenarios


def run(rank, size, folder, pattern=None):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    meeting, patience = (folder / "meeting").as_uri(), timedelta(seconds=60)
    dist.init_process_group("gloo", meeting, patience, world_size=size, rank=rank)
    with (folder / f"{rank}.jsonl").open("w", buffering=1) as report:
        for name, scenario in scenarios(size, everything=pattern is not None):
            if not re.search(pattern or "", name):
                continue
            failure = None
            try:
                scenario(folder / name)
            except (Exception, CheckpointException, pytest.fail.Exception):
                failure = traceback.format_exc()
            print(json.dumps([name, failure]), file=report)
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    size, folder = int(sys.argv[1]), Path(sys.argv[2])
    # Forked ranks share the seconds that importing torch takes.
    torch.multiprocessing.start_processes(
        run, (size, folder, *sys.argv[3:]), nprocs=size, start_method="fork"
    )
