"""The names that users look for and dualopt lacks, and the errors that say what to use instead."""

import sys

_OWN_LOOP = "Write the training loop yourself, or use dualopt.module.Module and its fit()."
_OWN_DATA = "Wrap your data in a dualopt.io.Dataset, and batch it with dualopt.io.DataLoader."
_OWN_MODEL = (
    "Build the model from dualopt.nn and wrap your data in a dualopt.io.Dataset, or keep a PyTorch "
    "model and take only the optimizer, from dualopt.torch."
)
_DEPLOYING = "Save a model with dualopt.jit.save, and run it with dualopt.jit.load."
_LEGACY = "Use the public names: dualopt.nn, dualopt.optimizer and dualopt.static."
_SCIPY = "Compute it with NumPy or SciPy, and pass the result to dualopt.to_tensor."

_INSTEAD = {
    **dict.fromkeys(["Model", "hapi", "callbacks"], _OWN_LOOP),
    **dict.fromkeys(["summary", "flops"], "Use print(model) and model.named_parameters()."),
    **dict.fromkeys(["vision", "text", "audio", "geometric"], _OWN_MODEL),
    **dict.fromkeys(["dataset", "reader", "batch"], _OWN_DATA),
    **dict.fromkeys(["inference", "onnx"], _DEPLOYING),
    **dict.fromkeys(["base", "fluid", "incubate"], _LEGACY),
    **dict.fromkeys(["fft", "signal"], _SCIPY),
    "DataParallel": "Wrap the optimizer with dualopt.distributed.distributed_optimizer.",
    "distribution": "Draw with dualopt.normal, uniform, bernoulli and multinomial.",
    "hub": "Download the weights yourself, and read them with dualopt.load.",
    "profiler": "Time your steps with the standard library, after dualopt.device.synchronize().",
    "quantization": "To save memory in training, use dualopt.amp or an optimizer's optim_bits.",
    "sparse": "For sparse gradients, use dualopt.nn.Embedding(sparse=True).",
}

_CALLED = {
    "dualopt.cat": "dualopt.concat",
    "dualopt.clamp": "dualopt.clip",
    "dualopt.from_numpy": "dualopt.to_tensor",
    "dualopt.manual_seed": "dualopt.seed",
    "dualopt.optim": "dualopt.optimizer",
    "dualopt.while_loop": "dualopt.static.nn.while_loop",
    "dualopt.cond": "dualopt.static.nn.cond",
    "dualopt.nn.Module": "dualopt.nn.Layer",
    "dualopt.nn.ModuleList": "dualopt.nn.LayerList",
    "dualopt.nn.Parameter": "dualopt.Parameter",
}


def no_attribute(module: str, name: str) -> AttributeError:
    """Return the error for a name that a module lacks, with dualopt's name for it if it has one."""
    advice = f". Use {ours}." if (ours := _CALLED.get(f"{module}.{name}")) else ""
    return AttributeError(f"module {module!r} has no attribute {name!r}{advice}")


def explanation(name: str) -> str | None:
    """Return why `dualopt.<name>` is missing and what to use, if it is left out on purpose."""
    if name not in _INSTEAD:
        return None
    return f"Paddle's `{name}` is outside dualopt's scope. {_INSTEAD[name]}"


class _Finder:
    """The import system's last resort, which explains a failed import of one of those names."""

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> None:
        package, _, name = fullname.partition(".")
        if package == "dualopt" and (message := explanation(name)):
            # With `name=`, `from dualopt import Model` would replace the message by its own.
            raise ModuleNotFoundError(message)


def explain_imports() -> None:
    """Have `import dualopt.vision` and its like raise their explanation."""
    if _Finder not in sys.meta_path:
        sys.meta_path.append(_Finder)
