"""Primitives, the registry that holds them, and `bind`, through which every operation passes."""

from __future__ import annotations

import contextvars
import enum
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from typing import Any, ClassVar, NamedTuple

import numpy as np

from probkit.core.context import current
from probkit.core.devices import CPU, gpu_among
from probkit.core.memory import out_of_memory
from probkit.core.tensor import Tensor, escaped, wrap

Rule = Callable[..., Any]
PRIMITIVES: dict[str, Primitive] = {}
_MAKERS = (__name__, "probkit.core.ops.elementwise", "probkit.core.control.pointwise")

# Evaluation runs in a copy of this context, which has no tapes and no floating-point warnings.
# Copying it is ten times cheaper than entering np.errstate.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")

# By thread, since evaluation leaves the caller's context.
_observers: dict[int, Rule] = {}


@contextmanager
def observing(observer: Rule | None) -> Iterator[None]:
    """Have `observer(primitive, args, params)` run this thread's operations, for a block."""

    def install(new: Rule | None) -> Rule | None:
        old = _observers.pop(get_ident(), None)
        if new is not None:
            _observers[get_ident()] = new
        return old

    before = install(observer)
    try:
        yield
    finally:
        install(before)


def quietly(function: Rule, *args: Any) -> Any:
    """`function(*args)`, in the context that primitives are evaluated in."""
    return _QUIET.copy().run(function, *args)


def is_observed() -> bool:
    """Whether an observer needs to see each operation, so that loops must not compile."""
    return get_ident() in _observers


class Kind(enum.Enum):
    """How the entries of a primitive's result depend on those of its inputs."""

    ELEMENTWISE = enum.auto()  # Each on the same entry of the broadcast inputs.
    VIEW = enum.auto()  # Each is an entry, or a position, that index arithmetic finds.
    REDUCTION = enum.auto()  # Each on all the entries along `axes`.
    GATHER = enum.auto()  # Entries are copied or added by position: lookups, updates and joins.
    PRODUCT = enum.auto()  # Each on a row of one input and a column of the other.
    CONTROL = enum.auto()  # As the graphs among its parameters say.
    OPAQUE = enum.auto()  # Each on any entry, but see `core_ndim`.


class Node(NamedTuple):
    """One use of a primitive, on a tape or in a graph."""

    primitive: Primitive
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    params: dict[str, Any]


class Primitive:
    """An operation that the engine knows directly, with all its rules.

    Calling it binds it to tensors; keywords are static, hashable parameters.

    - `kind` is what analyses and back ends go by. An opaque primitive that acts on the last
      `core_ndim` axes of its inputs, and broadcasts over the others, says so.
    - `infer(*tensors, **params)` gives `(shape, dtype)`, or a list of them if `multiple`.
    - `evaluate(*arrays, **params)` computes on NumPy or CuPy arrays, and changes none of them.
    - `vjp(node, cotangent, wanted)` gives each input's cotangent or None, written in operations.
      If `multiple`, `cotangent` is a list with None for zero. The driver undoes broadcasting.
      Forward mode is this rule's own VJP, unless `jvp(node, tangents)` is given, as control flow
      needs. With no rule, the outputs are constants to differentiation.
    - `accumulates` is true if `vjp` also takes `claim`. `claim(x)` hands over the cotangent that an
      input has so far, or None, for the rule to add to in place and give back.
    - `batch(size, args, batched, **params)` computes for arguments whose first axis, where
      `batched`, runs over `size` examples. By default the primitive itself takes a leading axis.
    - `expand(*tensors, **params)` states it in other operations for the compiler, or gives
      NotImplemented. What the compiler can neither lower nor expand, it calls `evaluate` for.
    - `flow(node, differentiable)` gives, for each output, a bit mask of the inputs that reach it.
    - `flops(*tensors, **params)` counts its arithmetic for `profile`, where its kind does not tell.
    - `effect` is "raises" or "calls" for what must run even if its result is unused.
    - `prefers_reverse` is true if forward mode, the VJP of the VJP, is to be avoided.
    - `bounded` is false for a loop that may never end.
    - `yields` names the parameters that are graphs whose outputs become its own.
    """

    evaluate_on_gpu: ClassVar[Rule]  # Of (primitive, tensors, params). Set as the engine loads.

    def __init__(
        self,
        name: str,
        *,
        infer: Rule,
        evaluate: Rule,
        kind: Kind = Kind.OPAQUE,
        core_ndim: int | None = None,
        flops: Rule | None = None,
        vjp: Rule | None = None,
        jvp: Rule | None = None,
        batch: Rule | None = None,
        expand: Rule | None = None,
        flow: Rule | None = None,
        multiple: bool = False,
        effect: str | None = None,
        accumulates: bool = False,
        prefers_reverse: bool = False,
        bounded: bool = True,
        yields: tuple[str, ...] = (),
        register: bool = True,
    ) -> None:
        self.name = name
        self.flops = flops
        self.kind = kind
        self.core_ndim = core_ndim
        self.infer = infer
        self.evaluate = evaluate
        self.vjp = vjp
        self.jvp = jvp
        self.batch = batch
        self.expand = expand
        self.flow = flow
        self.multiple = multiple
        self.effect = effect
        self.accumulates = accumulates
        self.prefers_reverse = prefers_reverse
        self.bounded = bounded
        self.yields = yields
        self.constant_inputs: frozenset[int] = frozenset()  # Those with no derivative.
        self.is_own = _made_by_probkit()  # If so, its name says what it does.
        if register:
            if name in PRIMITIVES:
                raise ValueError(f"there is already a primitive named {name!r}")
            PRIMITIVES[name] = self

    def __repr__(self) -> str:
        return self.name

    def bind(self, *args: Tensor, **params: Any) -> Any:
        """Evaluate or trace this primitive, and tell the open tapes."""
        context = current()
        trace, tapes = context.trace, context.tapes
        try:
            if trace is not None:
                out = trace.apply(self, args, params)
            elif _observers and (observer := _observers.get(get_ident())):
                out = observer(self, args, params)
            else:
                out = self.run(args, params)
        except MixedDevices:
            if not context.tolerant or len(gpus := {x.device for x in args} - {CPU}) != 1:
                raise
            return self.bind(*[x.to(*gpus) for x in args], **params)
        if tapes and self.vjp is not None:
            for tape in tapes:
                tape.record(self, args, out, params)
        return out

    __call__ = bind

    def run(self, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        """Evaluate on concrete tensors."""
        arrays, on_gpu = [], self.yields and any(params[key].gpus for key in self.yields)
        for arg in args:
            if type(arg._data) is not np.ndarray:
                if arg._data is None:
                    raise escaped(arg)
                on_gpu = True
            arrays.append(arg._data)
        try:
            if on_gpu:
                out = _QUIET.copy().run(Primitive.evaluate_on_gpu, self, args, params)
            else:
                out = _QUIET.copy().run(self.evaluate, *arrays, **params)
        except (ValueError, TypeError, MemoryError) as error:
            raise self.explain(error, args, params) from error.__cause__
        return [wrap(array) for array in out] if self.multiple else wrap(out)

    def explain(self, error: Exception, args: Sequence[Tensor], params: Any) -> Exception:
        """The error that tracing would have given, since checking first would slow every call."""
        try:
            kinds = self.infer(*args, **params)
        except (ValueError, TypeError) as clearer:
            return clearer
        if not self.multiple and (isinstance(error, MemoryError) or "too big" in str(error)):
            return out_of_memory(self.name, *kinds)
        return error


def _made_by_probkit() -> bool:
    """Whether the code that asked for the primitive now being made is probkit's."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__") in _MAKERS and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] == "probkit"


class LinearPrimitive(Primitive):
    """A primitive that is linear in its floating-point inputs, taken together.

    Its one derivative rule is `transpose(node, cotangent, i)`, the cotangent of input `i`.
    """

    def __init__(self, name: str, *, transpose: Rule, **rules: Any) -> None:
        def vjp(node: Node, cotangent: Tensor, wanted: Sequence[bool]) -> list[Any]:
            return [transpose(node, cotangent, i) if w else None for i, w in enumerate(wanted)]

        super().__init__(name, vjp=vjp, **rules)


class MixedDevices(ValueError):
    """An operation's arguments are on different devices."""


def common_device(name: str, args: Sequence[Tensor]) -> str:
    """The one device of `args`. Scalars on the CPU go wherever they are needed."""
    for arg in args:
        if arg.device != CPU:
            break
    else:
        return CPU
    found = {arg.device for arg in args if arg.shape or arg.device != CPU}
    if len(found) > 1:
        raise MixedDevices(
            f"{name} got tensors on different devices, {' and '.join(sorted(found))}; "
            "move them together with .to(device)"
        )
    return found.pop()


def result_devices(
    primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any], count: int
) -> list[str]:
    """The device of each of an operation's `count` results."""
    if primitive.yields:
        alternatives = zip(*[params[key].outputs for key in primitive.yields])
        return [gpu_among(x.device for x in outputs) for outputs in alternatives]
    return [params.get("device") or common_device(primitive.name, args)] * count
