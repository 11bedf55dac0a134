"""The training of fit_digits.py, with sharded state: mpiexec -n 2 python fit_digits_mpi.py

Two ranks end on the same weights as two replicas.
"""

import sys
from collections.abc import Iterator

import numpy as np
from fit_digits import batches, fit, report

from dualopt import distributed, io


class OwnRows:
    """This rank's rows of each batch. All ranks have one seed, so they shuffle alike."""

    def __init__(self, whole: io.NDArrayIter) -> None:
        self.whole, self.reset = whole, whole.reset
        self.provide_data, self.provide_label = whole.provide_data, whole.provide_label

    def __iter__(self) -> Iterator[io.DataBatch]:
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        for batch in self.whole:
            images, labels = (np.array_split(x, ranks)[rank] for x in (*batch.data, *batch.label))
            yield io.DataBatch([images], [labels])


if __name__ == "__main__":
    training, held_out = batches()
    model = fit(OwnRows(training), ["cpu"], "dist_sync")
    if distributed.get_rank() == 0:
        sys.exit(report(model, held_out))
