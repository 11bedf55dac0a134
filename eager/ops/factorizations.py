"""The eigenvalue, QR and singular value decompositions, and the gradients of two of them."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply_all
from dualopt.eager.op import Inferred, Op
from dualopt.eager.ops.arithmetic import equal, where
from dualopt.eager.ops.layout import unsqueeze
from dualopt.eager.ops.matmul import matmul
from dualopt.eager.ops.triangles import diagonals
from dualopt.eager.shapes import Dim, Shape, Spec, differ, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOATS
from dualopt.kernels.factorizations import factorize
from dualopt.kernels.launch import Array

_Grads: TypeAlias = Sequence[Tensor | None]


def _sizes(x: Spec) -> tuple[Dim, Dim, Dim]:
    """Return the number of rows, that of columns, and the smaller one."""
    if len(x.shape) < 2:
        raise ValueError(f"a matrix needs at least 2 axes, got shape {x.shape}")
    if x.dtype not in FLOATS:
        raise TypeError(f"only floats can be factorized, got {x.dtype.name}. Cast it first.")
    m, n = x.shape[-2:]
    return m, n, min(m, n) if is_known(m, n) else None


def _stacked(x: Spec, *shapes: Shape) -> list[Inferred]:
    return [((*x.shape[:-2], *shape), x.dtype) for shape in shapes]


def _infer_eigh(x: Spec, *, upper: bool) -> list[Inferred]:
    m, n, _ = _sizes(x)
    if differ(m, n):
        raise ValueError(f"the matrices must be square, got shape {x.shape}")
    return _stacked(x, (m,), (m, m))


def _infer_qr(x: Spec, *, complete: bool, only_r: bool) -> list[Inferred]:
    m, n, k = _sizes(x)
    if only_r:
        return _stacked(x, (k, n))
    return _stacked(x, (m, m), (m, n)) if complete else _stacked(x, (m, k), (k, n))


def _infer_svd(x: Spec, *, full: bool) -> list[Inferred]:
    m, n, k = _sizes(x)
    return _stacked(x, (m, m if full else k), (k,), (n if full else k, n))


def _eigh(device: Device, outs: Sequence[Array], x: Array, *, upper: bool) -> None:
    factorize(device, lambda linalg, a: linalg.eigh(a, "U" if upper else "L"), outs, x)


def _qr(device: Device, outs: Sequence[Array], x: Array, *, complete: bool, only_r: bool) -> None:
    def method(linalg: Any, a: Array) -> Any:
        return (
            [linalg.qr(a, "r")] if only_r else linalg.qr(a, "complete" if complete else "reduced")
        )

    factorize(device, method, outs, x)


def _svd(device: Device, outs: Sequence[Array], x: Array, *, full: bool) -> None:
    factorize(device, lambda linalg, a: linalg.svd(a, full), outs, x)


def _off_diagonal(x: Tensor, divisors: Tensor) -> Tensor:
    """Divide matrices whose diagonal is zero, and leave it so."""
    return x / where(equal(diagonals(x), 0), 1, divisors)


def _turning(vectors: Tensor, g: Tensor, values: Tensor) -> Tensor:
    """Return the antisymmetric part of `vectorsᵀ g`, over the gaps between their values."""
    inner = vectors.mT @ g
    return _off_diagonal(inner - inner.mT, unsqueeze(values, -2) - unsqueeze(values, -1))


def _total(terms: list[Tensor]) -> list[Tensor]:
    return [sum(terms[1:], terms[0])]


def _eigh_gradients(
    wanted: Any, grads: _Grads, outs: Sequence[Tensor], x: Tensor, *, upper: bool
) -> list[Tensor]:
    (by_values, by_vectors), (values, vectors) = grads, outs
    terms = []
    if by_values is not None:
        terms.append((vectors * unsqueeze(by_values, -2)) @ vectors.mT)
    if by_vectors is not None:
        terms.append(vectors @ (0.5 * _turning(vectors, by_vectors, values)) @ vectors.mT)
    return _total(terms)


def _through_left(u: Tensor, s: Tensor, vh: Tensor, g: Tensor) -> Tensor:
    """Return the gradient that reaches a matrix through its left singular vectors."""
    row = unsqueeze(s, -2)
    inside = u @ _off_diagonal(_turning(u, g, s) * row, row + row.mT)
    return matmul(inside + (g - u @ (u.mT @ g)) / row, vh)


def _svd_gradients(
    wanted: Any, grads: _Grads, outs: Sequence[Tensor], x: Tensor, *, full: bool
) -> list[Tensor]:
    if full:
        raise NotImplementedError("svd has a gradient only with full_matrices=False")
    (by_u, by_s, by_vh), (u, s, vh) = grads, outs
    terms = []
    if by_u is not None:
        terms.append(_through_left(u, s, vh, by_u))
    if by_s is not None:
        terms.append((u * unsqueeze(by_s, -2)) @ vh)
    if by_vh is not None:
        terms.append(_through_left(vh.mT, s, u.mT, by_vh.mT).mT)
    return _total(terms)


def _qr_gradients(*args: Any, **attrs: Any) -> NoReturn:
    raise NotImplementedError("qr has no gradient. Pass it x.detach(), or use svd, which has one.")


EIGH = Op("eigh", _infer_eigh, _eigh, several=True, gradients=_eigh_gradients)
QR = Op("qr", _infer_qr, _qr, several=True, gradients=_qr_gradients)
SVD = Op("svd", _infer_svd, _svd, several=True, gradients=_svd_gradients)


@checked
def eigh(x: Tensor, UPLO: str = "L", name: str | None = None) -> tuple[Tensor, Tensor]:  # noqa: N803
    """Return a symmetric matrix's rising eigenvalues `w`, and its eigenvectors as columns of `v`.

    So `x = v @ diag(w) @ v.mT`. The gradient is symmetric, as for changes that keep `x` so. Through
    `v` it is not finite if two eigenvalues are equal.

    Args:
        UPLO: Whether the lower triangle ("L") or the upper ("U") gives the values.

    >>> w, v = dualopt.linalg.eigh(dualopt.to_tensor([[3.0, 0.0], [0.0, 2.0]]))
    >>> w.tolist(), v.abs().tolist()
    ([2.0, 3.0], [[0.0, 1.0], [1.0, 0.0]])
    """
    if UPLO not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', got {UPLO!r}")
    values, vectors = apply_all(EIGH, x, upper=UPLO == "U")
    return values, vectors


@checked
def qr(x: Tensor, mode: str = "reduced", name: str | None = None) -> Any:
    """Return `q` with orthonormal columns and upper triangular `r`, so that `x = q @ r`.

    It has no gradient: `backward()` through it raises.

    Args:
        mode: For `[m, n]` and `k = min(m, n)`, "reduced" gives `[m, k]` and `[k, n]`, "complete"
            gives `[m, m]` and `[m, n]`, and "r" gives the reduced `r` alone.

    >>> [factor.shape for factor in dualopt.linalg.qr(dualopt.ones([5, 3, 2]))]
    [[5, 3, 2], [5, 2, 2]]
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"mode must be one of 'reduced', 'complete' and 'r', got {mode!r}")
    factors = apply_all(QR, x, complete=mode == "complete", only_r=mode == "r")
    return factors[0] if mode == "r" else factors


@checked
def svd(
    x: Tensor, full_matrices: bool = False, name: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `u`, the falling singular values `s`, and `vh`, so that `x = u @ diag(s) @ vh`.

    Through `u` and `vh`, the gradient needs singular values that are distinct and not zero.

    Args:
        full_matrices: Whether `u` and `vh` are completed to square matrices, with no gradient.

    >>> dualopt.linalg.svd(dualopt.to_tensor([[0.0, -2.0], [3.0, 0.0]]))[1].tolist()
    [3.0, 2.0]
    """
    u, s, vh = apply_all(SVD, x, full=bool(full_matrices))
    return u, s, vh
