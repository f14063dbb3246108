"""The tensor engine: tensors, primitives, transforms, graphs and their interpreter."""

# Tensor comes first: its module ends by importing the operations, which need the class.
from probkit.core import tensor  # isort: skip
from probkit.core import control, dispatch, memory, ops, primitive, sparse

__all__ = ["control", "dispatch", "memory", "ops", "primitive", "sparse", "tensor"]
