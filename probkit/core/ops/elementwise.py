"""The kind of primitive that acts on each element alone, and the three that its rule uses."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from probkit.core.devices import Array
from probkit.core.dtypes import DType, Shape, bool_
from probkit.core.ops.conversion import ANY, INEXACT, NUMERIC, astype, promote
from probkit.core.ops.conversion import FLOAT as FLOAT
from probkit.core.ops.shaping import broadcast_shapes, reshape
from probkit.core.primitive import PRIMITIVES, Kind, Node, Primitive, Rule
from probkit.core.tensor import Tensor, TensorLike, operand, to_array, wrap


class Elementwise(Primitive):
    """A primitive on broadcast arguments of one dtype. Calling it promotes what it is given.

    Its one derivative rule is its `partials`, one for each argument: a function of
    `(out, *args, **params)`, the number 1 or -1, or None for no derivative. A function may give a
    boolean tensor, which lets the derivative through where it is true.

    To run natively it needs one of: an instruction in the renderers; `expand`, the same function
    of scalars in other operations (`cond` and `while_loop` included); or the name `libm` of a C
    function. `domain` is the interval from which the conformance tests draw arguments.
    """

    def __init__(
        self,
        name: str,
        doc: str,
        evaluate: Rule,
        *partials: Rule | int | None,
        kinds: str = INEXACT,
        result: DType | None = None,
        expand: Rule | None = None,
        libm: str | None = None,
        domain: tuple[float, float] = (-3.0, 3.0),
        register: bool = True,
    ) -> None:
        differentiable = any(partial is not None for partial in partials)
        super().__init__(
            name,
            kind=Kind.ELEMENTWISE,
            infer=self._infer,
            evaluate=evaluate,
            vjp=self._vjp if differentiable else None,
            batch=self._batch,
            expand=expand,
            register=register,
        )
        self.__name__ = name
        self.__doc__ = f"{doc}\n\nActs on each element; the result has the broadcast shape."
        self.partials = partials
        self.constant_inputs = frozenset(i for i, p in enumerate(partials) if p is None)
        self.kinds = kinds
        self.result = result
        self.libm = libm
        self.domain = domain

    def __call__(self, *args: TensorLike, **params: Any) -> Tensor:
        if len(args) != len(self.partials):
            raise TypeError(f"{self.name} takes {len(self.partials)} arguments, not {len(args)}")
        if len(args) <= 2 and "f" in self.kinds:
            # The commonest calls need no promotion, which would double their cost.
            x, y = args[0], args[-1]
            if type(x) is Tensor and x.dtype.kind == "f":
                if type(y) is Tensor and y.dtype is x.dtype:
                    return self.bind(*args, **params)
                if type(y) in (float, int) and y:
                    return self.bind(x, _constant(y, x.dtype), **params)
            elif type(x) in (float, int) and x and type(y) is Tensor and y.dtype.kind == "f":
                return self.bind(_constant(x, y.dtype), y, **params)
        try:
            tensors = promote(*args, kinds=self.kinds, name=self.name)
        except OverflowError:
            if self.result != bool_:
                raise
            tensors = promote(*[wrap(to_array(x)) if type(x) is int else x for x in args])
        return self.bind(*tensors, **params)

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, (self.name,)

    @property
    def __signature__(self) -> inspect.Signature:
        count = len(self.partials)
        names = ["x"] if count == 1 else [f"x{i + 1}" for i in range(count)]
        kind = inspect.Parameter.POSITIONAL_ONLY
        return inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def _infer(self, *args: Tensor, **_: Any) -> tuple[Shape, DType]:
        shape = broadcast_shapes(*[x.shape for x in args], name=self.name)
        return shape, args[-1].dtype if self.result is None else self.result

    def _vjp(self, node: Node, cotangent: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        return [self.scale(node, i, cotangent) if want else None for i, want in enumerate(wanted)]

    def scale(self, node: Node, i: int, factor: Tensor) -> Tensor | None:
        """A tangent or cotangent times the partial derivative in argument `i`."""
        partial = self.partials[i]
        if partial is None:
            return None
        if isinstance(partial, int):
            return factor if partial == 1 else negative.bind(factor)
        slope = partial(node.outputs[0], *node.inputs, **node.params)
        if type(slope) is Tensor and slope.dtype is factor.dtype:
            return chain.bind(factor, slope)
        if type(slope) is Tensor and slope.dtype.kind == "b":
            return where(slope, factor, 0)
        return chain(factor, slope)

    def _batch(self, size: int, args: Sequence[Tensor], batched: Sequence[bool], **p: Any) -> Any:
        return self.bind(*align_batches(args, batched), **p)


@lru_cache(256)
def _constant(value: float, dtype: DType) -> Tensor:
    """A number as a tensor. Not for zeros, whose signs the cache would confuse."""
    return operand(value, dtype)


def _registered(name: str) -> Primitive:
    return PRIMITIVES[name]


def align_batches(args: Sequence[Tensor], batched: Sequence[bool]) -> list[Tensor]:
    """Give batched arguments axes of length 1 after the batch axis, so that they broadcast."""
    rank = max(x.ndim - flag for x, flag in zip(args, batched))
    return [
        reshape(x, x.shape[:1] + (1,) * (rank + 1 - x.ndim) + x.shape[1:]) if flag else x
        for x, flag in zip(args, batched)
    ]


_LONGEST_DOT = 10_000  # Beyond, OpenBLAS wakes its threads, which can take a millisecond.


def may_hold_nan(x: Array) -> bool:
    """False only if no element is NaN; found without a temporary, or waiting for a device."""
    if type(x) is np.ndarray:
        x = x.ravel("K")
        x = x.dot(x) if x.size <= _LONGEST_DOT else x.max()
    return not isinstance(x, np.generic) or x != x


def _chain(a: Array, b: Array) -> Array:
    product = a * b
    if not may_hold_nan(product):
        return product
    return np.where((a == 0) | (b == 0), product.dtype.type(0), product)


negative = Elementwise("negative", "`-x`.", np.negative, -1, kinds=NUMERIC)
chain = Elementwise(
    "chain",
    "`x1 * x2`, except that a zero factor beats an infinite or NaN one.",
    _chain,
    lambda out, x, y: y,
    lambda out, x, y: x,
)
select = Elementwise(
    "where",
    "`x2` where the boolean `x1` holds, else `x3`. Bind it through `where`.",
    np.where,
    None,
    lambda out, condition, x, y: condition,
    lambda out, condition, x, y: ~condition,
    kinds=ANY,
)


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where `condition` holds and `x2` elsewhere; the three broadcast together.

    A NaN or infinity in the side that is not chosen reaches neither the value nor its derivatives.

    >>> pk.grad(lambda x: pk.where(x > 0, pk.sqrt(x), 3 * x))(-2.0)
    Tensor(3.)
    """
    return select.bind(astype(condition, bool_), *promote(x1, x2))
