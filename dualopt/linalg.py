"""Norms and factorizations of matrices, and of stacks of them in the last two axes.

A matrix's factors do not depend on what it is stacked with, nor on the number of threads. One that
holds an infinity or a NaN gets factors of NaN, and raises nothing. Half precision is factorized in
float32. The sign of each vector is the library's choice, and may differ between devices.
"""

from dualopt.eager.ops.factorizations import eigh, qr, svd
from dualopt.eager.ops.norms import matrix_norm, norm, vector_norm

__all__ = ["eigh", "matrix_norm", "norm", "qr", "svd", "vector_norm"]
