"""The tensor engine: tensors, primitives, transforms, graphs and their interpreter."""

# Tensor comes first: its module ends by importing the operations, which need the class.
from probkit.core import tensor  # isort: skip
from probkit.core import control, ops, primitive, sparse

__all__ = ["control", "ops", "primitive", "sparse", "tensor"]
