"""Gradient tapes, for code that works on variables."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from probkit.core import ops, tree
from probkit.core.autodiff import backward
from probkit.core.context import current, user_frame, using
from probkit.core.derivatives import matching
from probkit.core.recording import Recording
from probkit.core.sparse import total
from probkit.core.tensor import Tensor, as_tensor, describe
from probkit.core.variable import Variable


class GradientTape:
    """Records the operations in a `with` block, so that `gradient` can differentiate them.

    Trainable variables are watched when read; anything else needs `watch`. Tapes nest, and a
    `persistent` one gives any number of gradients, those of its own gradients included.

    >>> w = pk.Variable([1.0, 2.0])
    >>> with pk.GradientTape() as tape:
    ...     loss = pk.sum(w * w)
    >>> tape.gradient(loss, w)
    Tensor([2., 4.])
    """

    def __init__(self, persistent: bool = False) -> None:
        self.persistent = persistent
        self._recording = Recording(watch_trainable=True)
        self._used_at: str | None = None

    def __enter__(self) -> GradientTape:
        if self._recording in current().tapes:
            raise ValueError("this tape is already recording; nest a second tape instead")
        self._recording.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._recording.__exit__()

    def watch(self, x: Any) -> None:
        """Follow a tensor, a variable or a tree of them from now on."""
        for leaf in _sources(x, "watch")[0]:
            if leaf.dtype.kind not in "fc":
                raise TypeError(f"cannot watch a {describe(leaf)}; make it floating-point")
            if isinstance(leaf, Variable):
                self._recording.reads.setdefault(leaf, [])
            else:
                self._recording.tracked.add(leaf)

    def watched_variables(self) -> tuple[Variable, ...]:
        """The variables that are watched, in the order of their first use."""
        return tuple(self._recording.reads)

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradient of the sum of `target`, as a tree shaped like `sources`.

        `output_gradients`, shaped like `target`, weights that sum. A source that the target does
        not depend on gives None, and one used only through lookups gives `IndexedSlices`.
        """
        if self._used_at is not None:
            raise ValueError(
                f"this tape already gave its gradient, at {self._used_at}; ask for every source "
                "in one call, or use GradientTape(persistent=True)"
            )
        recording = self._recording
        leaves, structure = _sources(sources, "differentiate with respect to")
        results, target_structure = tree.flatten(target)
        with recording if recording not in current().tapes else using():
            targets = [as_tensor(y) for y in results]  # A variable may be its own target.
        weights = [None] * len(targets)
        if output_gradients is not None:
            weights = matching(output_gradients, target_structure, targets, "output_gradients")
        seeds = [(y, ops.ones_like(y) if g is None else g) for y, g in zip(targets, weights)]

        uses = [recording.reads.get(x, []) if isinstance(x, Variable) else [x] for x in leaves]
        watched = [x for group in uses for x in group if x in recording.tracked]
        tapes = tuple(t for t in current().tapes if self.persistent or t is not recording)
        with using(tapes=tapes):
            parts = backward(tuple(recording.nodes), seeds, watched)
            found = [[part for x in group for part in parts.get(x, ())] for group in uses]
            gradients = [
                total(p, x, keep_sparse=True) if p else None for p, x in zip(found, leaves)
            ]
        if not self.persistent:
            self._used_at = user_frame()[0]
            recording.nodes.clear()
            recording.tracked.clear()
            recording.reads = {variable: [] for variable in recording.reads}
        return structure.unflatten(gradients)


def _sources(sources: Any, action: str) -> tuple[list[Any], tree.Structure]:
    leaves, structure = tree.flatten(sources)
    for leaf in leaves:
        if not isinstance(leaf, Tensor | Variable):
            raise TypeError(
                f"a tape cannot {action} a {type(leaf).__name__}, whose uses it cannot follow; "
                "convert it once with pk.asarray, and use that tensor throughout"
            )
    return leaves, structure


def implicit_value_and_grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function that gives `(f(*args), [(gradient, variable), ...])`.

    The list covers the trainable variables that `f` reads, with gradients as a tape gives them.

    >>> w = pk.Variable(3.0)
    >>> pk.implicit_value_and_grad(lambda: w * w)()
    (Tensor(9.), [(Tensor(6.), Variable(3.))])
    """

    @functools.wraps(f, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with GradientTape() as tape:
            value = tree.map(as_tensor, f(*args, **kwargs))
        if value is None:
            raise ValueError("the function returned None; return the value to differentiate")
        variables = tape.watched_variables()
        if not variables:
            raise ValueError(
                "the function read no trainable floating-point Variable; "
                "use pk.grad to differentiate with respect to its arguments"
            )
        return value, list(zip(tape.gradient(value, variables), variables))

    return wrapped


def implicit_grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function that gives `[(gradient, variable), ...]` for the trainable variables `f` reads."""
    both = implicit_value_and_grad(f)

    @functools.wraps(f, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[1]

    return wrapped
