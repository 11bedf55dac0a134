"""Paddle's way to ask for a compiled program."""

from dualopt.graph.program import Program


def CompiledProgram(program_or_graph: Program, build_strategy: None = None) -> Program:  # noqa: N802
    """Return the program itself: an `Executor` optimizes and compiles every one that it runs.

    >>> static.CompiledProgram(main := static.Program()) is main
    True
    """
    if not isinstance(program_or_graph, Program):
        raise TypeError(f"CompiledProgram takes a Program, got {type(program_or_graph).__name__}")
    if build_strategy is not None:
        raise ValueError("build_strategy must be None: all optimizations always apply")
    return program_or_graph
