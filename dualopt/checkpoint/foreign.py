"""Recognising other tools' checkpoints by their first bytes, and saying how to convert them."""

from pathlib import Path

_ZIP, _NPY = b"PK\x03\x04", b"\x93NUMPY"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_NEVER = "dualopt never unpickles, since that can run code. If you trust the file, convert it:"


def _advice(what: str, *lines: str) -> str:
    return "\n    ".join([what, *lines])


def diagnosis(head: bytes, path: Path) -> str:
    """Return what a file is that begins with `head` and is not safetensors, and what to do."""
    old, new = repr(str(path)), repr(f"{path}.safetensors")
    if (head.startswith(_ZIP) and b"/data.pkl" in head) or _OLD_TORCH_MAGIC in head[:32]:
        return _advice(
            f"it is a PyTorch checkpoint, which holds a pickle. {_NEVER}",
            "import safetensors.torch, torch",
            f"state = torch.load({old}, map_location='cpu', weights_only=True)",
            "# If it is nested, pick the model's dict here. Transpose each Linear's weight.",
            "state = {k: v.contiguous().clone() for k, v in state.items()}",
            f"safetensors.torch.save_file(state, {new})",
        )
    if head.startswith(_PICKLES):
        return _advice(
            f"it is a Python pickle, as Paddle's paddle.save writes. {_NEVER}",
            "import dualopt, paddle",
            f"state = paddle.load({old}, return_numpy=True)",
            "# If it is nested, pick the model's dict here. Paddle gives bfloat16 as uint16.",
            "state = {k: v.view(dualopt.bfloat16) if getattr(v, 'dtype', '') == 'uint16' else v",
            "         for k, v in state.items()}",
            f"dualopt.save(state, {new})",
        )
    if head.startswith(_NPY) or (head.startswith(_ZIP) and b".npy" in head):
        return "it is a NumPy file. Read it with numpy.load: set_state_dict takes a dict of arrays"
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Fetch the file itself with `git lfs pull`"
    return f"it is not a safetensors file, or its start is damaged: it begins with {head[:16]!r}"
