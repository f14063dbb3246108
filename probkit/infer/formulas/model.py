"""regression: the Model that a formula states."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.tensor import Tensor
from probkit.infer.data import Data, hold
from probkit.infer.formulas.columns import Recipe
from probkit.infer.formulas.families import FAMILIES, LINKS, link_name
from probkit.infer.formulas.syntax import parse, unquoted
from probkit.infer.formulas.unknowns import Coefficients, RandomEffects, positive
from probkit.infer.messages import suggestion
from probkit.infer.model import Model
from probkit.infer.prediction import Predictor
from probkit.infer.sites import Run
from probkit.infer.tables import Table

if TYPE_CHECKING:
    from probkit.infer.search import Optimum


def regression(
    formula: str,
    data: Any,
    *,
    family: str = "normal",
    link: str | None = None,
    dispersion: str | None = None,
    offset: Any = None,
    weights: Any = None,
    trials: Any = None,
    censored: Any = None,
    priors: Mapping[str, Any] | None = None,
    fixed: Mapping[str, float] | None = None,
    missing: str = "raise",
    device: str | None = None,
) -> Model:
    """The Model that a formula states, such as `"log(wage) ~ education + (1 | region)"`.

    Coefficients are named by their design columns, and other unknowns stand in parentheses, as
    "(scale)" does. The formula is formulaic's, with lme4's random effects. It can run any Python,
    so take formulas only from people that you trust.

    Args:
        family: "normal", "student_t", "beta", "bernoulli", "binomial", "gamma", "poisson",
            "negative_binomial" or "weibull".
        link: "identity", "log", "logit", "probit", "cloglog", "inverse" or "sqrt".
        dispersion: A formula such as "~ x", for the log of the family's scale, precision,
            concentration or dispersion.
        offset: Added to the linear predictor. This and the next three are each a column's name,
            an expression such as "log(exposure)", or an array.
        weights: They multiply the rows' log densities.
        trials: The binomial's number of trials; the response counts the successes.
        censored: True where the outcome is only known to exceed the response. For the other side
            too, give a mapping with the keys "left" and "right".
        priors: Distributions, by name. `fit` uses only these; `sample` gives the other unknowns
            weakly informative ones.
        fixed: Known values of the family's own parameters, such as `{"(df)": 4}`.
        missing: "raise" or "drop".

    >>> table = {"x": [1, 2, 3, 4], "y": [2.1, 3.9, 6.2, 7.8]}
    >>> pk.regression("y ~ x", table).fit().params["x"].round(6)
    np.float64(1.94)
    """
    if missing not in ("raise", "drop"):
        raise ValueError(f"missing must be 'raise' or 'drop', not {missing!r}")
    link, parts, table = link_name(family, link), parse(formula), Table(data)
    if (trials is not None) != (family == "binomial"):
        raise ValueError(
            "trials= goes with family='binomial', whose response counts successes; for a response "
            "of 0 or 1, use family='bernoulli'"
        )
    if dispersion is not None:
        spread = parse(dispersion, response=False)
        if FAMILIES[family].spread is None or spread.random or spread.offsets:
            raise ValueError(
                "dispersion= takes fixed terms only, for a family with a parameter of spread "
                "(not bernoulli, binomial or poisson)"
            )
        dispersion = spread.fixed
    sides = censored if isinstance(censored, Mapping) else {"right": censored}
    if sides.keys() - {"left", "right"}:
        raise ValueError(f"censored= has the keys 'left' and 'right', not {list(sides)}")
    values = {"y": parts.response, "weights": weights, "trials": trials, **sides}
    values |= {f"offset{i}": given for i, given in enumerate([*parts.offsets, offset])}
    values = {key: given for key, given in values.items() if given is not None}
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    scope = ChainMap(dict(caller.f_locals), caller.f_globals) if caller else {}
    recipe = Recipe(table, parts, dispersion, values, scope)
    arrays, frame = recipe.learn(table, values, missing, binary=family == "bernoulli")
    with np.errstate(all="ignore"):
        statement = Statement(recipe, family, link, arrays, parts)
    statement.constrain(dict(priors or {}), dict(fixed or {}))
    tensors = {key: hold(array, device, copy=False) for key, array in arrays.items()}
    held = Data(tensors, recipe.group_levels, frame.rows, frame.length)
    return Regression(f"{formula} ({family}, {link} link)", statement, recipe, held, device)


class Statement:
    """A regression's model function, with starting values and default priors from its data."""

    def __init__(
        self, recipe: Recipe, family: str, link: str, arrays: Mapping[str, Any], parts: Any
    ) -> None:
        self.family, self.link, self.response = family, link, unquoted(parts.response)
        self.priors: Mapping[str, Any] = {}
        self.fixed: Mapping[str, float] = {}
        kind, x, y = FAMILIES[family], arrays["x"], arrays["y"]
        offset = sum(array for key, array in arrays.items() if key.startswith("offset"))
        inside = kind.inside(y, arrays.get("trials", 1))
        target = LINKS[link].forward(inside) - offset
        centre = LINKS[link].forward(np.mean(inside, keepdims=True))[0] - np.mean(offset)
        target = np.where(np.isfinite(target), target, centre)
        start = _least_squares(x, target)
        mean = LINKS[link].mean(ops.asarray(x @ start + offset)).numpy()
        if not np.isfinite(LINKS[kind.links[0]].forward(mean)).all() and link != kind.links[0]:
            start = x.mean(axis=0) * centre  # The link let some means leave their range.
            mean = np.full_like(y, inside.mean())
        # Where the link is not a plain change of units, one is a large effect.
        measured = link in ("identity", "inverse", "sqrt")
        spread = (target.std() or 1.0) if measured else max(target.std(), 1.0)
        self.coefficients = Coefficients(recipe.designs["x"], "{}", start, target.mean(), spread)
        residual = np.std(target - x @ start) if recipe.groups else 0.0
        self.effects = []
        for i, term in enumerate(parts.random):
            design = recipe.designs[f"z{i}"]
            if not design.names:
                raise ValueError(f"the random effect ({term.terms} | ...) has no columns")
            shape = design.rotation if term.correlated else np.diag(1 / design.sizes)
            guess = shape * 0.6 * (residual or 1.0)
            group = ":".join(term.groups)
            self.effects.append(
                RandomEffects(group, design.names, term.correlated, guess, spread / design.sizes)
            )
        self.guess = (
            float(np.nan_to_num(kind.guess(y, mean), nan=1, posinf=1e20)) if kind.guess else 1
        )
        self.exact = (
            kind.spread == "scale"
            and np.std(y - mean) + abs(np.mean(y - mean)) <= 1e-14 * abs(y).max()
        )
        self.guess, self.deviation = self.guess or 1e-16 * (abs(y).max() or 1.0), y.std() or 1.0
        self.dispersion = None
        if "dispersion" in arrays:
            level, label = np.log(self.guess), f"(log {kind.spread}: {{}})"
            start = arrays["dispersion"].mean(axis=0) * level
            self.dispersion = Coefficients(recipe.designs["dispersion"], label, start, level, 1.0)

    def constrain(self, priors: Mapping[str, Any], fixed: Mapping[str, float]) -> None:
        """Take the user's priors and fixed values, after checking them."""
        own = [f"({name})" for name in self._own_parameters()]
        for name, value in fixed.items():
            if name not in own:
                raise ValueError(
                    f"fixed names {name!r}, no parameter of the family; {suggestion(name, own)}"
                )
            if not value > 0:
                raise ValueError(f"the fixed value of {name!r} must be positive, not {value}")
        linear = [*self.coefficients.names, *(self.dispersion.names if self.dispersion else ())]
        matrices = [effects.correlation for effects in self.effects if effects.correlation]
        known = [name for name in own if name not in fixed] + linear + matrices
        known += [name for effects in self.effects for name in effects.deviations]
        for name, prior in priors.items():
            if name not in known:
                raise ValueError(f"priors names {name!r}, no unknown; {suggestion(name, known)}")
            if not isinstance(prior, dist.Distribution):
                raise TypeError(f"the prior of {name!r} must be a distribution, not {prior!r:.60}")
            if prior.batch_shape or (prior.event_shape and name not in matrices):
                raise ValueError(f"{name!r} is one number, but its prior is on several")
            if name in linear and (prior.support.low, prior.support.high) != (None, None):
                raise ValueError(
                    f"the prior of the coefficient {name!r} must allow every real number; to "
                    "restrict it, write the model as a function and use pk.Model"
                )
        self.priors, self.fixed = priors, fixed

    def _own_parameters(self) -> list[str]:
        spread = FAMILIES[self.family].spread
        return [spread] * bool(spread and not self.dispersion) + ["df"] * (
            self.family == "student_t"
        )  # type: ignore[return-value]

    def _own(self, m: Run, name: str) -> Any:
        if f"({name})" in self.fixed:
            return float(self.fixed[f"({name})"])
        default: Any = dist.LogNormal(np.log(self.guess), 2.0)
        if name == "scale":
            default = dist.Exponential(1 / self.deviation)
        start, default = (6.0, dist.Gamma(2.0, 0.1)) if name == "df" else (self.guess, default)
        return positive(m, f"({name})", self.priors, default, start)

    def _linear(self, m: Run, block: Coefficients, matrix: Tensor) -> Tensor:
        if not block.names:
            return ops.zeros(len(matrix), device=matrix.device)
        return matrix @ block.declare(m, self.priors)

    def __call__(self, m: Run, **columns: Tensor) -> None:
        kind = FAMILIES[self.family]
        eta = self._linear(m, self.coefficients, columns["x"])
        eta = sum((x for key, x in columns.items() if key.startswith("offset")), eta)
        others = {"trials": columns["trials"]} if "trials" in columns else {}
        if self.dispersion:
            others[str(kind.spread)] = ops.exp(
                self._linear(m, self.dispersion, columns["dispersion"])
            )
        others |= {name: self._own(m, name) for name in self._own_parameters()}
        for i, effects in enumerate(self.effects):
            units, factor = effects.declare(m, self.priors, by=f"group{i}")
            picked, z = units[columns[f"group{i}"]], columns[f"z{i}"]
            if effects.columns == ["Intercept"]:
                eta = eta + picked[:, 0] * factor[0, 0]
            else:
                eta = eta + ops.sum((z @ factor) * picked, axis=1)
        law = kind.law(eta, LINKS[self.link], **others)
        if sides := {side: columns[side] for side in ("left", "right") if side in columns}:
            law = dist.Censored(law, **sides)
        m.observe(self.response, law, columns["y"], weights=columns.get("weights"))


def _least_squares(x: np.ndarray, target: np.ndarray) -> np.ndarray:
    """For nearly orthogonal columns, each pass over the residuals adds many digits."""
    coefficients = target @ x / len(x)
    for _ in range(3 if len(x) < 100_000 else 0):
        coefficients += (target - x @ coefficients) @ x / len(x)
    return coefficients


class Regression(Model):
    """A Model whose columns come from a formula."""

    fn: Statement

    def __init__(
        self, name: str, statement: Statement, recipe: Recipe, data: Data, device: str | None
    ) -> None:
        self.name, self.fn, self.recipe, self.data = name, statement, recipe, data
        self.missing, self.device = "raise", device
        self._discover()

    def _call_with(self, run: Run, data: Data) -> None:
        self.fn(run, **data.columns)

    def coupling(self, need: str) -> None:
        return None

    @property
    def notes(self) -> list[str]:
        return super().notes + self.recipe.notes

    def read_new(self, data: Any) -> Data:
        return self.recipe.apply(Table(data), self.device)

    def predictor(self, data: Any = None) -> Any:
        return Predictor(self, data, complete=True)

    def find_optimum(self, init: Mapping[str, Any] | None) -> Optimum:
        from probkit.infer.search import Optimum

        if not self.fn.exact or self.fn.priors or "(scale)" in self.fn.fixed:
            return super().find_optimum(init)
        x = self.initial_vector()[~self.layout.latent]
        reason = (
            "This is an exact fit: the residuals vanish, so '(scale)' is at zero, the likelihood "
            "has no maximum, and there are no standard errors."
        )
        every = np.eye(len(x))
        return Optimum(
            x, self.objective.value(x), every[:, :0], every, np.ones(len(x)), False, reason
        )
