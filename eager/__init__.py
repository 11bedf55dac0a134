"""Tensors, parameters, the ops, their one dispatch point, and autodiff. This layer is internal."""

from dualopt.eager import methods

methods.attach()

__all__: list[str] = []
