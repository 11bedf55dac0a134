"""The names that Paddle scripts also reach through `paddle.framework`."""

from dualopt.eager.ops.creation import get_default_dtype, set_default_dtype
from dualopt.graph.recording import in_dynamic_mode
from dualopt.kernels.device import CPUPlace, CUDAPlace
from dualopt.nn.parameters import ParamAttr

__all__ = [
    "CPUPlace",
    "CUDAPlace",
    "ParamAttr",
    "get_default_dtype",
    "in_dynamic_mode",
    "set_default_dtype",
]
