"""The ops that a saved program may hold. Files outlive releases, so a row is never changed."""

from dualopt.graph.stored import Form
from dualopt.static import retired  # noqa: F401 - it defines the ops that only old files hold

_MANY = 1 << 20


def _rows(names: str, least: int, attrs: str = "", most: int = 0) -> dict[str, Form]:
    """An attribute that ends in "?" may be missing."""
    optional = frozenset(name[:-1] for name in attrs.split() if name.endswith("?"))
    required = frozenset(name for name in attrs.split() if not name.endswith("?"))
    return dict.fromkeys(
        names.split(), Form(range(least, max(least, most) + 1), required, optional)
    )


FORMS = {
    **_rows("full", 0, "shape dtype value"),
    **_rows("arange", 0, "start end step dtype"),
    **_rows("uniform normal randint", 0, "shape dtype numbers"),
    **_rows("window_sizes", 0, "geometry of padded dtype"),
    **_rows("neg abs sign floor ceil round sqrt exp expm1 log log1p sin cos tanh", 1),
    **_rows("relu sigmoid silu erf gelu gelu_tanh isnan isinf isfinite logical_not", 1),
    **_rows("alias contiguous argsort", 1),
    **_rows("cast checked_cast", 1, "dtype"),
    **_rows("reshape expand", 1, "to"),
    **_rows("transpose", 1, "perm"),
    **_rows("slice", 1, "key"),
    **_rows("split", 1, "key axis sizes"),
    **_rows("sections", 1, "axis sizes"),
    **_rows("sum mean max min all any argmax argmin first_max", 1, "axes keepdim"),
    **_rows("softmax log_softmax masked_softmax", 1, "axis"),
    **_rows("sort_keys", 1, "descending"),
    **_rows("eigh", 1, "upper"),
    **_rows("qr", 1, "complete only_r"),
    **_rows("svd", 1, "full"),
    **_rows("one_hot", 1, "classes"),
    **_rows("unfold", 1, "geometry fill"),
    **_rows("conv2d", 2, "geometry groups channels_last", most=3),
    **_rows("max_pool2d", 1, "geometry channels_last"),
    **_rows("avg_pool2d", 1, "geometry channels_last padded divisor"),
    **_rows("adaptive_avg_pool2d", 1, "counts channels_last"),
    **_rows("batch_moments", 1, "axis"),
    **_rows("batch_norm", 5, "axis epsilon batch"),
    **_rows("concat", 1, "axis", most=_MANY),
    **_rows("add subtract multiply divide floor_divide remainder pow maximum minimum", 2),
    **_rows("equal not_equal less_than less_equal greater_than greater_equal", 2),
    **_rows("logical_and logical_or logical_xor embedding", 2),
    **_rows("matmul", 2, "transposed?"),
    **_rows("nll", 2, "ignore_index softmax"),
    **_rows("labelled_mean", 2, "ignore_index"),
    **_rows("take", 2, most=_MANY),
    **_rows("write", 2, most=3),
    **_rows("guarded_write", 2),
    **_rows("where affine", 3),
    **_rows("layer_norm", 3, "epsilon"),
    **_rows("layer_normalization", 3, "epsilon"),
    **_rows("cross_entropy", 2, "ignore_index"),
    **_rows("attention", 3, "causal scale", most=4),
    **_rows("rms_norm", 2, "epsilon"),
    **_rows("binary_cross_entropy", 2),
    **_rows("gru rnn_tanh rnn_relu", 5, "reverse"),
    **_rows("checked_lengths", 1, "steps"),
    **_rows("lstm", 6, "reverse"),
    **_rows("sparse_embedding", 2, "padding"),
    **_rows("cumsum cumprod", 1, "axis"),
    **_rows("topk", 1, "k"),
    **_rows("searchsorted", 2, "right", most=_MANY),
    **_rows("checked_weights", 1, "least"),
    **_rows("gumbel_scores", 2),
    **_rows("cond while_loop", 1, "arguments blocks", most=_MANY),
    **_rows("checked_repeats", 2, "size"),
    **_rows("untake", 2, "to", most=_MANY),
    **_rows("log2 log10", 1),
}
