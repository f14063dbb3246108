"""What distributions and bijectors share: each is a tree of its checked constructor arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from probkit.core import ops, tree
from probkit.core.context import current, eagerly
from probkit.core.devices import CPU
from probkit.core.dtypes import DType, Shape, float64
from probkit.core.tensor import Tensor, TensorLike, as_tensor, is_concrete, peek
from probkit.core.variable import Variable

# A parameter's name, its value, where that is acceptable, and what it must be.
Requirement = tuple[str, Tensor, Tensor, str]


class Parametrised:
    """An object whose tensor arguments are attributes, and the leaves of its tree.

    An argument may also be another such object, or a tuple of them. Every other attribute is
    static, and must be hashable.
    """

    constraints: ClassVar[dict[str, Any]] = {}  # The `Support` of each argument, by name.
    _settings: ClassVar[tuple[str, ...]] = ()  # Constructor arguments that are static.
    _given: dict[str, Any] = {}  # noqa: RUF012  (replaced, never changed)
    validate_args = True
    _checked = False  # Whether the parameters are constants that were found valid.

    def __init_subclass__(cls) -> None:
        tree.register(cls, _split, partial(_rebuild, cls))

    def __init__(self, parameters: dict[str, Any], *, validate_args: bool = True) -> None:
        self.validate_args = bool(validate_args)
        self._given = {name: self._accept(name, x) for name, x in parameters.items()}
        self._check_shapes()
        with eagerly():
            valid = self._map_own(_now)._validity(only_concrete=True)
        self._checked = valid is None and all(map(_is_constant, tree.leaves(self)))

    def __getattr__(self, name: str) -> Any:
        if name not in self._given:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return self._given[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._given:
            raise AttributeError(
                f"{type(self).__name__}'s {name} cannot be replaced; give it as a Variable, "
                "and assign to that"
            )
        super().__setattr__(name, value)

    @property
    def parameters(self) -> dict[str, Any]:
        """The constructor's arguments by name, without the options."""
        return self._given | {name: vars(self)[name] for name in self._settings}

    @property
    def batch_shape(self) -> Shape:
        """The broadcast shape of the parameters, without their event axes."""
        shapes = [
            (name, self._split_shape(name, part)[0])
            for name, x in self._given.items()
            for part in _parts(x)
        ]
        try:
            return ops.broadcast_shapes(*[shape for _, shape in shapes])
        except ValueError:
            listed = " and ".join(f"{name} {shape}" for name, shape in shapes if shape)
            raise ValueError(
                f"{type(self).__name__}: the batch shapes of {listed} do not broadcast"
            ) from None

    @property
    def dtype(self) -> DType:
        """The floating-point dtype of results. Python numbers adapt to the other parameters."""
        return self._dtype_with()

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={_brief(x)}" for name, x in self.parameters.items())
        return f"{type(self).__name__}({listed})"

    def __getstate__(self) -> dict[str, Any]:
        # A pickled tensor forgets that it stood for a Python number.
        given = {k: x.item() if getattr(x, "_weak", False) else x for k, x in self._given.items()}
        return vars(self) | {"_given": given}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._given = {name: self._accept(name, x) for name, x in self._given.items()}

    def _accept(self, name: str, value: Any) -> Any:
        """An argument as it is stored."""
        label = f"{type(self).__name__}: {name}"
        if name not in self.constraints and all(isinstance(x, Parametrised) for x in _parts(value)):
            return value
        try:
            x = value if isinstance(value, Variable) else as_tensor(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{label} must be a number or an array of numbers: {error}") from None
        if x.dtype.kind == "c":
            raise TypeError(f"{label} must be real, not {x.dtype}")
        if x.dtype.kind == "f" or isinstance(x, Variable) or self._is_count(name):
            return x
        return as_tensor(float(x)) if x._weak and is_concrete(x) else ops.astype(x, float64)

    def _is_count(self, name: str) -> bool:
        """Whether a parameter is a count or a mask, which has no derivative and sets no dtype."""
        return name in self.constraints and self.constraints[name].is_discrete

    def _bounds(self) -> tuple[str, ...]:
        """The parameters that move the edge of a support, and so have no Fisher information."""
        return ()

    def _event_ndims(self, name: str) -> int:
        """How many of a parameter's last axes belong to one member of the batch."""
        return self.constraints[name].event_ndims if name in self.constraints else 0

    def _split_shape(self, name: str, part: Any) -> tuple[Shape, Shape]:
        """A parameter's batch shape and event shape."""
        shape = part.batch_shape if isinstance(part, Parametrised) else getattr(part, "shape", ())
        cut = len(shape) - self._event_ndims(name)
        if cut < 0:
            raise ValueError(
                f"{type(self).__name__}: {name} needs at least {self._event_ndims(name)} "
                f"axes, but has shape {shape}"
            )
        return shape[:cut], shape[cut:]

    def _check_shapes(self) -> None:
        """Raise if the parameters' shapes do not fit together."""
        _ = self.batch_shape

    def _relations(self) -> Iterator[Requirement]:
        """What the parameters must satisfy beyond `constraints`."""
        return iter(())

    def _validity(self, *, only_concrete: bool = False) -> Tensor | None:
        """Where in the batch the parameters are valid; None if they are known to be everywhere."""
        if self._checked:
            return None
        own = {name: x for name, x in self._given.items() if type(x) is Tensor}
        requirements = []
        for name, x in own.items():
            support = self.constraints.get(name)
            if support and is_concrete(x) and self.validate_args and current().trace is None:
                support = support.elements  # So that a message can point at one.
            if support and (is_concrete(x) or not (only_concrete or support.needs_no_check)):
                requirements.append((name, x, support.contains(x), str(support)))
        if not only_concrete or all(map(_has_value, tree.leaves(self))):
            requirements += self._relations()
        valid = None
        for name, x, ok, wanted in requirements:
            if is_concrete(ok) and peek(ok).all():
                continue
            if is_concrete(ok) and self.validate_args:
                raise ValueError(f"{type(self).__name__}: {_complaint(name, x, ok, wanted)}")
            valid = ok if valid is None else valid & ok
        return valid

    def _replace(self, **attributes: Any) -> Self:
        """A copy with other attributes, which are not checked."""
        copy = object.__new__(type(self))
        given = {name: attributes.pop(name, x) for name, x in self._given.items()}
        vars(copy).update(vars(self), _given=given, **attributes)
        return copy

    def _map_own(self, function: Callable[[Any], Tensor]) -> Self:
        """A copy with `function` applied to each parameter that is a tensor."""
        return self._map(lambda name, x: function(x), lambda name, part: part)

    def _map(self, on_tensor: Callable[..., Any], on_nested: Callable[..., Any]) -> Self:
        """A copy with one function of `(name, value)` applied to tensors, and one to the rest."""

        def apply(name: str, x: Any) -> Any:
            if not _is_nested(x):
                return on_tensor(name, x)
            return tuple(on_nested(name, p) for p in x) if type(x) is tuple else on_nested(name, x)

        return self._replace(**{name: apply(name, x) for name, x in self._given.items()})

    def _nested(self) -> list[Parametrised]:
        """The parameters that are not tensors."""
        return [part for x in self._given.values() if _is_nested(x) for part in _parts(x)]

    def _floats(self) -> Iterator[Any]:
        """The parameters that decide the dtype, nested ones included."""
        for name, x in self._given.items():
            if _is_nested(x):
                for part in _parts(x):
                    yield from part._floats()
            elif not self._is_count(name):
                yield x

    def _dtype_with(self, *values: Tensor) -> DType:
        """The dtype of a result for these values. Whole-number values have no say."""
        dtype = ops.result_type(0.0, *self._floats(), *[x for x in values if x.dtype.kind == "f"])
        return dtype if dtype.kind == "f" else float64

    @property
    def _device(self) -> str:
        return max([getattr(x, "device", CPU) for x in tree.leaves(self)], default=CPU)

    def _cast(self, dtype: DType, working: DType, device: str | None = None) -> Self:
        """A copy with variables read, rounded to `dtype`, and then widened to `working`."""
        device = device or self._device

        def cast(name: str, x: TensorLike) -> Tensor:
            if device != CPU and not x.shape:  # A scalar must join the GPU before it gains axes.
                x = ops.asarray(x, device=device)
            if self._is_count(name):
                return as_tensor(x) if as_tensor(x).dtype.kind == "b" else ops.astype(x, working)
            return ops.astype(ops.astype(x, dtype), working)

        return self._map(cast, lambda name, part: part._cast(dtype, working, device))

    def _expand(self, batch: Shape) -> Self:
        """A copy in which every parameter has the whole batch shape `batch`."""

        def expanded(name: str, x: Tensor) -> Tensor:
            # A number that stands for a vector becomes one, or the batch would be taken for it.
            axes = self.constraints[name].event_ndims if name in self.constraints else 0
            return ops.broadcast_to(x, batch + (self._split_shape(name, x)[1] or (1,) * axes))

        return self._map(
            expanded, lambda name, part: part._expand(batch + self._split_shape(name, part)[1])
        )


class derived:
    """An attribute computed from the parameters, unless it was itself given as one."""

    def __init__(self, function: Callable[[Any], Tensor]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        name = self._function.__name__
        return instance._given[name] if name in instance._given else self._function(instance)


def one_of(family: object, **alternatives: TensorLike) -> dict[str, TensorLike]:
    """The one alternative that was given."""
    given = {name: value for name, value in alternatives.items() if value is not None}
    if len(given) != 1:
        names = " and ".join(alternatives)
        raise ValueError(f"{type(family).__name__} needs exactly one of {names}")
    return given


def split_vector_or_matrix(owner: Parametrised, name: str, matrix: str) -> tuple[Shape, Shape]:
    """The batch and event shapes of a square matrix, or of a vector that must match it."""
    shape, square = owner._given[name].shape, owner._given[matrix].shape[-2:]
    label = type(owner).__name__
    if len(square) < 2 or square[0] != square[1] or not square[0]:
        shape = owner._given[matrix].shape
        raise ValueError(f"{label}: {matrix} must be a square matrix, but has shape {shape}")
    if name == matrix:
        return shape[:-2], square
    if shape and shape[-1] != square[0]:
        raise ValueError(f"{label}: {name} has length {shape[-1]}, but {matrix} is {square}")
    return shape[:-1], square[:1]


def _has_value(x: Any) -> bool:
    return x._array is not None if isinstance(x, Variable) else is_concrete(as_tensor(x))


def _now(x: Tensor | Variable) -> Any:
    """A parameter's present value. A variable that is local to a trace has none, and stays."""
    return as_tensor(x) if _has_value(x) else x


def _is_constant(x: Any) -> bool:
    return type(x) is Tensor and is_concrete(x)


def _parts(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple and value else (value,)


def _is_nested(value: Any) -> bool:
    return isinstance(_parts(value)[0], Parametrised)


def _split(x: Parametrised) -> tuple[Any, Any]:
    static = sorted(item for item in vars(x).items() if item[0] not in ("_given", "_checked"))
    return list(x._given.values()), (tuple(x._given), tuple(static))


def _rebuild(cls: type[Parametrised], static: Any, children: Any) -> Parametrised:
    x = object.__new__(cls)
    vars(x).update(static[1], _given=dict(zip(static[0], children)))
    return x


def _brief(x: Any) -> str:
    if not isinstance(x, Tensor):
        return repr(x)
    if is_concrete(x) and x.size <= 6:
        return " ".join(np.array2string(x.numpy(), separator=", ").split())
    return f"<{x.dtype} of shape {x.shape}>"


def _complaint(name: str, x: Tensor, ok: Tensor, wanted: str) -> str:
    """Which element is the first to fail a requirement."""
    index = tuple(int(i) for i in np.unravel_index(ok.numpy().argmin(), ok.shape))
    values = x.numpy() if x.ndim > ok.ndim else np.broadcast_to(x.numpy(), ok.shape)
    place = f"{name}[{', '.join(map(str, index))}]" if index else "it"
    shown = " ".join(np.array2string(values[index], separator=", ", threshold=20).split())
    return (
        f"{name} must be {wanted}, but {place} is {shown if values[index].ndim else values[index]}"
    )
