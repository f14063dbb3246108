"""From a user's function to a finished search: on NumPy, or as part of the graph around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from probkit.compiler import Jit
from probkit.core import control, derivatives, ops
from probkit.core.bridge import on_arrays
from probkit.core.context import current, using
from probkit.core.tensor import Tensor, as_tensor, is_differentiated
from probkit.core.tracing import Spec, stage
from probkit.optim.solvers import implicit
from probkit.optim.solvers.backends import EAGER, TRACED, Array
from probkit.optim.solvers.flat import Flattening
from probkit.optim.solvers.problem import Ending, Problem, Search


def compiled_on_arrays(function: Callable[..., Any], compiled: bool = True) -> Callable[..., Any]:
    """`function` on NumPy vectors. A search is over too soon for what it reads to change."""
    return on_arrays(Jit(function, guarded=False, patient=True) if compiled else function)


def on_numpy(objective: Callable[[Array], Sequence[Any]], **terms: Any) -> Problem:
    """The problem for an objective on NumPy arrays. `terms` are those of `Problem`."""

    def converted(x: Array) -> Sequence[Any]:
        value, gradient, *extra = objective(x)
        return np.float64(value), np.asarray(gradient, float), *extra

    return Problem(EAGER, converted, **terms)


class SolverCall:
    """One call of a solver, on `function` of a flat float64 vector.

    Attributes:
        parameters: What the function reads from outside, if any of that, or the start or bounds,
            is traced or differentiated. Otherwise None, and the result will be of NumPy arrays.
    """

    def __init__(
        self, function: Callable[[Tensor], Tensor], flat: Flattening, bounds: Any, jit: bool
    ) -> None:
        self._function, self.flat, self._jit = function, flat, jit
        self.bounds = None if bounds is None else flat.bounds(bounds)
        self.parameters: list[Tensor] | None = None
        trace, tapes, _ = current()
        self._traced = trace is not None
        if self._traced or (tapes and jit):
            with using(tolerant=self._traced):
                staged = stage(function, [Spec(flat.start.shape, np.dtype(float))], "a minimiser")
            read = staged.surroundings()
            ends = [as_tensor(end) for end in self.bounds or ()]
            if self._traced or any(map(is_differentiated, read + ends)):
                # A search's vectors are on the CPU, and a rule's inputs must share a device.
                self._graph, self.parameters = staged.graph, [x.to("cpu") for x in read + ends]

    def evaluate(self, x: Tensor, *parameters: Tensor) -> Tensor:
        """The function, on these values of `parameters`."""
        placed = [y.to(like.device) for y, like in zip(parameters, self._graph.inputs[1:])]
        return self._graph(x, *placed)[0].to("cpu")

    def derived(self, transform: Callable[[Any], Any]) -> Callable[..., Any]:
        """A transform of the function, such as its Hessian, as the search will call it."""
        if not self._traced:
            return compiled_on_arrays(transform(self._function), self._jit)
        fixed = ops.stop_gradient(self.parameters)
        function = transform(lambda x: self.evaluate(x, *fixed))
        return lambda *vectors: function(*map(as_tensor, vectors))

    def product(
        self, start: Array, loss: Callable[[Tensor], Tensor] = lambda value: value
    ) -> Callable[[Array, Array], Array] | None:
        """Products with the Hessian of the function's `loss`, unless it has no rule for them."""
        product = self.derived(lambda f: lambda x, v: derivatives.hvp(lambda x: loss(f(x)), x, v))
        try:
            product(start, np.ones(len(start)))
        except (TypeError, ValueError, NotImplementedError):
            return None  # A fault of the function itself has shown already.
        return product

    def search(
        self,
        objective: Callable[[Array], Any],
        method: Callable[[Problem, Search], Search],
        callback: Callable[[Any], Any] | None,
        **terms: Any,
    ) -> Search:
        """Run `method` from the start. Under a trace, a start that is not finite is an ending."""
        flat = self.flat
        if terms["maxiter"] < 0 or not terms["tol"] >= 0:
            raise ValueError(
                "maxiter and tol may not be negative, but are {maxiter} and {tol}".format(**terms)
            )

        def stops(x: np.ndarray) -> np.bool_:
            assert callback is not None
            try:
                callback(flat.arrays(x))
            except StopIteration:
                return np.True_
            return np.False_

        terms |= {"eps": flat.eps, "wary": True}
        start, bounds = ops.stop_gradient((flat.start, self.bounds))
        if self._traced:
            report = callback and (lambda x: control.callback(stops, x, like=np.False_))
            problem = Problem(TRACED, objective, bounds, callback=report, **terms)
            with using(tapes=(), tolerant=True):
                return method(problem, problem.start(start))
        bounds = bounds and (bounds[0].numpy(), bounds[1].numpy())
        problem = on_numpy(objective, bounds=bounds, callback=callback and stops, **terms)
        with np.errstate(all="ignore"):
            search = problem.start(start.numpy())
            _check_start(search, flat)
            search = method(problem, search)
        if current().tapes and not self._jit:
            self._refuse_derivative(search.here.x)
        return search

    def _refuse_derivative(self, x: np.ndarray) -> None:
        ends = [as_tensor(end) for end in self.bounds or ()]
        if any(map(is_differentiated, [as_tensor(self._function(as_tensor(x))), *ends])):
            raise TypeError(
                "to differentiate a solution, its function must be traced; drop jit=False"
            )

    def root(self, search: Search) -> Tensor:
        """The solution, differentiated as a zero of the function."""
        x, regular = as_tensor(search.here.x), as_tensor(search.ended(Ending.MINIMUM))
        return implicit.solution(self.evaluate, x, regular, self.parameters or (), False)

    def minimum(self, search: Search, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The solution and the value there, differentiated as a minimum of `loss(function(x))`."""
        # The rules may run after this trace has ended, so all that they read must be an input.
        parameters = list(self.parameters or ())
        if self.bounds is not None:
            parameters += [as_tensor(search.here.x <= ops.stop_gradient(parameters[-2]))]
            parameters += [as_tensor(search.here.x >= ops.stop_gradient(parameters[-2]))]

        def value(x: Tensor, *given: Tensor) -> Tensor:
            return loss(self.evaluate(self._held(x, given), *given))

        def condition(x: Tensor, *given: Tensor) -> Tensor:
            # A held unknown has no effect on the value, so this term settles it.
            return derivatives.grad(value)(x, *given) + (x - self._held(x, given))

        def located(x: Tensor, regular: Tensor, given: Sequence[Tensor]) -> Tensor:
            return implicit.solution(condition, ops.stop_gradient(x), regular, given, True)

        def envelope(inputs: list[Tensor], g: Tensor) -> list[Any]:
            x, regular, smooth, *given = inputs
            message = "the minimum has no derivative: the search did not converge, or met a kink"
            g = implicit.required(smooth, g, message)
            return [None] * 3 + implicit.through(value, [located(x, regular, given), *given], 1, g)

        x, least = as_tensor(search.here.x), as_tensor(search.here.value)
        regular = as_tensor(search.ended(Ending.MINIMUM))
        smooth = as_tensor(search.ended(Ending.MINIMUM, Ending.FLAT_MINIMUM))
        content = implicit.traced(value, [x, *parameters], "envelope", self.bounds is None)
        least = implicit.with_rule(least, [x, regular, smooth, *parameters], envelope, content)
        return located(x, regular, parameters), least

    def _held(self, x: Tensor, given: Sequence[Tensor]) -> Tensor:
        """`x`, with the bounds in place of the unknowns that ended on them."""
        if self.bounds is None:
            return x
        lower, upper, on_lower, on_upper = given[-4:]
        return ops.where(on_lower, lower, ops.where(on_upper, upper, x))


def _check_start(search: Search, flat: Flattening) -> None:
    _, value, gradient, extra = search.here
    for residuals in extra[:1]:
        for i in np.flatnonzero(~np.isfinite(residuals)).tolist():
            raise ValueError(
                f"residual {i} is {residuals[i]} at the start; check that row's data, or start "
                "where the model is defined"
            )
    if not np.isfinite(value):
        raise ValueError(f"the objective is {value} at the start; start where it is finite")
    for i in np.flatnonzero(~np.isfinite(gradient)).tolist():
        raise ValueError(
            f"the derivative with respect to {flat.name(i)} is {gradient[i]} at the start; start "
            "where the objective is smooth"
        )
