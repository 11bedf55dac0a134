"""Looking rows of a table up by their numbers."""

from functools import partial

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import without_casts
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op
from dualopt.eager.ops.arithmetic import equal, where
from dualopt.eager.ops.indexing import TAKE, as_index
from dualopt.eager.ops.layout import unsqueeze
from dualopt.eager.ops.lookups import bind_rows
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import Spec, as_int
from dualopt.eager.sparse import of_lookup
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import is_grad_enabled
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import DTypeLike
from dualopt.kernels.launch import Array
from dualopt.kernels.places import PlaceLike
from dualopt.nn.layer import Layer
from dualopt.nn.parameters import AttrLike
from dualopt.options import positive, refuse


def _infer(table: Spec, ids: Spec, **attrs: int) -> Inferred:
    if len(table.shape) != 2:
        raise ValueError(f"the weight must have 2 axes, got shape {table.shape}")
    return (*ids.shape, table.shape[1]), table.dtype


def _bad_id(rows: int, found: int) -> Exception:
    return IndexError(f"an embedding's ids must be in [0, {rows}), got {found}")


def _bind(device: Device, out: Array, table: Array, ids: Array, **attrs: int) -> Call:
    # Unlike an index, a negative id is a mistake, such as a label that is to be ignored.
    check = device.range_check(ids, 0, len(table), partial(_bad_id, len(table)))
    return in_turn(check, bind_rows(device, out, table, ids))


_EMBEDDING = Op("embedding", _infer, gradient=TAKE.gradient, bind=_bind)


def _sparse_gradient(
    k: int, g: Tensor, out: Tensor, table: Tensor, ids: Tensor, *, padding: int
) -> Tensor:
    if table.is_leaf and not is_grad_enabled():
        return of_lookup(g, ids, table._shape, padding)
    assert TAKE.gradient is not None  # other ops are about to read it, or it has a gradient itself
    return TAKE.gradient(k, g, out, table, ids)


_SPARSE_EMBEDDING = Op("sparse_embedding", _infer, gradient=_sparse_gradient, bind=_bind)


def _check(max_norm: float | None, scale_grad_by_freq: bool) -> None:
    if max_norm is not None:
        raise ValueError("max_norm is not supported: a lookup never changes the weight")
    refuse("scale_grad_by_freq", scale_grad_by_freq, "the gradients of repeated ids add up")


def _padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= as_int(padding_idx, "padding_idx") < rows:
        raise ValueError(f"padding_idx must be in [{-rows}, {rows}), got {padding_idx}")
    return padding_idx % rows


@checked
def embedding(
    x: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    sparse: bool = False,
    scale_grad_by_freq: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the row of `weight` for each id. `padding_idx` gives zeros, and gets no gradient.

    With `sparse`, the weight's gradient keeps only the rows that were looked up. It reads as the
    dense one, and an optimizer with `lazy_mode=True` updates only those rows.

    >>> nn.functional.embedding(dualopt.to_tensor([1, 0]), dualopt.eye(2), padding_idx=0).tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """
    _check(max_norm, scale_grad_by_freq)
    ids = as_index(x, weight)
    with without_casts():  # a cast would convert the whole table
        padding = -1 if padding_idx is None else _padding_row(padding_idx, len(weight))
        if sparse:
            rows = apply(_SPARSE_EMBEDDING, weight, ids, padding=padding)
        else:
            rows = apply(_EMBEDDING, weight, ids)
        return rows if padding < 0 else where(unsqueeze(equal(ids, padding), -1), 0, rows)


class Embedding(Layer):
    """A table with a row for each id, drawn by `XavierUniform` by default.

    With `sparse`, its gradient keeps only the rows that were looked up, as `embedding` describes.

    >>> nn.Embedding(10, 4)(dualopt.to_tensor([[1, 2, 2]])).shape
    [1, 3, 4]
    """

    sparse = False  # for a layer that was pickled without it

    @checked
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        *,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        device: PlaceLike | None = None,
        dtype: DTypeLike | None = None,
        weight_attr: AttrLike = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dtype=dtype)
        _check(max_norm, scale_grad_by_freq)
        if weight_attr is False:
            raise ValueError("weight_attr must not be False: an embedding is its weight")
        rows = positive("num_embeddings", num_embeddings)
        self.padding_idx = None if padding_idx is None else _padding_row(padding_idx, rows)
        self.sparse = bool(sparse)
        shape = [rows, positive("embedding_dim", embedding_dim)]
        self.weight: Parameter = self.create_parameter(shape, weight_attr, device=device)

    def forward(self, x: Tensor) -> Tensor:
        return embedding(x, self.weight, self.padding_idx, sparse=self.sparse)

    def extra_repr(self) -> str:
        (rows, width), sparse = self.weight.shape, ", sparse=True" if self.sparse else ""
        return f"{rows}, {width}, padding_idx={self.padding_idx}{sparse}"
