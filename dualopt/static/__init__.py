"""Static mode: record ops into a program once, and run it many times."""

from dualopt.graph.backward import append_backward
from dualopt.graph.executor import Executor
from dualopt.graph.program import Program
from dualopt.graph.recording import (
    data,
    default_main_program,
    default_startup_program,
    program_guard,
)
from dualopt.graph.spec import InputSpec
from dualopt.graph.variable import Variable
from dualopt.nn.parameters import create_parameter
from dualopt.static import nn
from dualopt.static.compiled import CompiledProgram
from dualopt.static.inference import load_inference_model, save_inference_model

__all__ = [
    "CompiledProgram",
    "Executor",
    "InputSpec",
    "Program",
    "Variable",
    "append_backward",
    "create_parameter",
    "data",
    "default_main_program",
    "default_startup_program",
    "load_inference_model",
    "nn",
    "program_guard",
    "save_inference_model",
]
