"""Square roots of the Fisher information: sampling, assembling and multiplying them out."""

from __future__ import annotations

import math
from typing import Any

from probkit.core import ops, tree
from probkit.core.derivatives import grad
from probkit.core.dtypes import Shape
from probkit.core.tensor import Tensor, as_tensor, is_differentiated
from probkit.core.variable import Variable
from probkit.distributions.numerics import identity
from probkit.distributions.parametrised import Parametrised


def moving_support(d: object, *names: str) -> ValueError:
    """The error for a Fisher information that does not exist."""
    return ValueError(
        f"{type(d).__name__} has no Fisher information, because its support moves with "
        f"{' and '.join(names)}; use the empirical Fisher instead"
    )


def refuse_fitted_bounds(d: Any) -> None:
    """Raise if an edge of the support, here or in a part, is plainly being fitted."""
    for name in d._bounds():
        for x in tree.leaves(d._given[name]):
            if x.trainable if isinstance(x, Variable) else is_differentiated(as_tensor(x)):
                raise moving_support(d, name)
    for part in d._nested():
        refuse_fitted_bounds(part)


def scores(d: Parametrised, function: Any) -> dict[str, Any]:
    """The gradient of a function of `d`, in the form of a root."""
    leaves, structure = tree.flatten(d)
    moving = [i for i, x in enumerate(leaves) if x.dtype.kind == "f"]

    def rebuilt(values: list[Tensor]) -> Any:
        changed = dict(zip(moving, values))
        return structure.unflatten(changed.get(i, x) for i, x in enumerate(leaves))

    return as_dicts(rebuilt(grad(lambda xs: function(rebuilt(xs)))([leaves[i] for i in moving])))


def as_dicts(x: Any) -> Any:
    """A law that holds scores in place of its parameters, in the form of a root."""
    if type(x) is tuple:
        return tuple(map(as_dicts, x))
    if not isinstance(x, Parametrised):
        return x
    skipped = x._bounds()
    names = [name for name in x._given if not x._is_count(name) and name not in skipped]
    return {name: as_dicts(x._given[name]) for name in names}


def units(size: int, like: Tensor, batch_ndims: int) -> Tensor:
    """The unit vectors of length `size` along a first axis, with room for a batch between."""
    return ops.reshape(identity(size, like), (size, *(1,) * batch_ndims, size))


def by_leaf(x: Any, root: Any) -> list[Tensor | None]:
    """The entries of `root` in the order of the leaves of `x`."""
    if root is None:
        return [None] * len(tree.leaves(x))
    if type(x) is tuple:
        return [leaf for part, entry in zip(x, root) for leaf in by_leaf(part, entry)]
    if isinstance(x, Parametrised):
        return [leaf for name in x._given for leaf in by_leaf(x._given[name], root.get(name))]
    return [as_tensor(root)]


def information(roots: list[Tensor | None], batch: Shape) -> Tensor:
    """The matrices that these roots are the roots of."""
    cut = 1 + len(batch)
    flat = [
        ops.reshape(x, (*x.shape[:cut], math.prod(x.shape[cut:]))) for x in roots if x is not None
    ]
    root = ops.moveaxis(ops.concat(flat, axis=-1), 0, -2)
    return root.mT @ root
