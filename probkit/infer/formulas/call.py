"""regression: the Model that a formula states."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.infer.data.columns import Data, hold
from probkit.infer.data.tables import Table
from probkit.infer.fitting.sources import RowSource
from probkit.infer.formulas.columns import Recipe
from probkit.infer.formulas.effects import GroupEffects
from probkit.infer.formulas.families import FAMILIES, check_options, link_name
from probkit.infer.formulas.frame import Frame
from probkit.infer.formulas.learning import Reading, learn, read_factors
from probkit.infer.formulas.model import Regression
from probkit.infer.formulas.statement import Statement
from probkit.infer.formulas.syntax import fixed_terms, parse
from probkit.infer.graph.trace import Definition, ModelGraph, trace_model
from probkit.infer.messages import warn
from probkit.infer.model import Model
from probkit.infer.parts.runners import Runner, source_for

_CONTINUOUS = ("normal", "student_t", "lognormal", "gamma", "weibull", "beta")
_EXACT = (
    "This is an exact fit: the residuals vanish, so '(scale)' is at zero, the likelihood has no "
    "maximum, and there are no standard errors."
)
_EXACT_BY_GROUP = (
    "This is an exact fit: the response is constant within each level of {!r}, so the random "
    "effects leave no residuals, the likelihood has no maximum, and the estimates are only "
    "starting values. Keep one row for each level, and drop that random effect."
)


class _Scope(ChainMap[str, Any]):
    """The caller's names. Its first map gathers those that are read, so the rest can be let go."""

    def __getitem__(self, name: str) -> Any:
        self[name] = value = super().__getitem__(name)
        return value


def regression(
    formula: str,
    data: Any,
    *,
    family: str = "normal",
    link: str | None = None,
    dispersion: str | None = None,
    zero_inflation: str | None = None,
    hurdle: str | None = None,
    offset: Any = None,
    weights: Any = None,
    precision_weights: Any = None,
    trials: Any = None,
    censored: Any = None,
    event: Any = None,
    entry: Any = None,
    strata: Any = None,
    priors: Mapping[str, Any] | None = None,
    fixed: Mapping[str, float] | None = None,
    missing: str = "raise",
    device: str | None = None,
    client: Any = None,
) -> Model:
    """The Model that a formula states, such as `"log(wage) ~ education + (1 | region)"`.

    Coefficients are named by their design columns, and other unknowns stand in parentheses, as
    "(scale)" does. The formula is as in formulaic, with lme4's random effects. It can run any
    Python, so take formulas only from people that you trust.

    Args:
        family: "normal", "student_t", "lognormal", "gamma", "weibull", "tweedie", "beta",
            "bernoulli", "binomial", "beta_binomial", "poisson", "negative_binomial", "ordinal",
            "categorical" or "cox".
        link: "identity", "log", "logit", "probit", "cloglog", "inverse" or "sqrt".
        dispersion: A formula such as "~ x", for the log of the family's scale, precision,
            concentration or dispersion.
        zero_inflation: A formula for the logit of a structural zero.
        hurdle: A formula for the logit of any zero. The family then gives only other values.
        offset: Added to the linear predictor. This and the next seven are each a column's name,
            an expression such as "log(exposure)", or an array.
        weights: They multiply the rows' log densities.
        precision_weights: They divide the rows' variances, as the weights of R's `lm` do.
        trials: The binomial's number of trials; the response counts the successes.
        censored: True where the outcome is only known to exceed the response. For the other side
            too, give a mapping with the keys "left" and "right".
        event: True where the outcome was seen: the opposite of `censored`.
        entry: For Cox, the time after which a row is at risk.
        strata: For Cox, labels that each have a baseline of their own. It may list several names.
        priors: Distributions, by name. `fit` uses only these; `sample` gives the other unknowns
            weakly informative ones.
        fixed: Known values of the family's own parameters, such as `{"(df)": 4}`.
        missing: "raise" or "drop".
        client: A Dask client. This and `data` are as for `Model`.

    >>> table = {"x": [1, 2, 3, 4], "y": [2.1, 3.9, 6.2, 7.8]}
    >>> pk.regression("y ~ x", table).fit().params["x"].round(6)
    np.float64(1.94)
    """
    if missing not in ("raise", "drop"):
        raise ValueError(f"missing must be 'raise' or 'drop', not {missing!r}")
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    names = ChainMap(dict(caller.f_locals), caller.f_globals) if caller else {}
    scope, priors, fixed = _Scope({}, names), dict(priors or {}), dict(fixed or {})
    link = link_name(family, link)
    parts = parse(formula, own=[name for name in ("s", "te") if callable(names.get(name))])
    sides = censored if isinstance(censored, Mapping) else {"right": censored}
    if sides.keys() - {"left", "right"}:
        raise ValueError(f"censored= has the keys 'left' and 'right', not {list(sides)}")
    values = {"y": parts.response, "weights": weights, "precision": precision_weights}
    values |= {"trials": trials, "event": event, "entry": entry, **sides}
    values["strata0"] = strata
    values |= {f"offset{i}": given for i, given in enumerate([*parts.offsets, offset])}
    values = {key: given for key, given in values.items() if given is not None}
    texts = {"dispersion": dispersion, "zero_inflation": zero_inflation, "hurdle": hurdle}
    formulas = {key: text for key, text in texts.items() if text is not None}
    check_options(family, {key.rstrip("0123456789") for key in (*values, *formulas)})
    others = {k if k == "dispersion" else "zero": fixed_terms(k, x) for k, x in formulas.items()}
    zeros = dist.Hurdle if hurdle else dist.ZeroInflated if zero_inflation else None

    def read(recipe: Recipe, frame: Frame) -> Reading:
        listed = isinstance(strata, list | tuple) and all(x in frame.table.names for x in strata)
        each = {f"strata{i}": name for i, name in enumerate(strata)} if listed else {}
        return read_factors(recipe, frame, parts, others, values | each)

    def state(frame: Frame) -> ModelGraph:
        recipe = Recipe(family, link)
        arrays = learn(recipe, frame, parts, read(recipe, frame), missing)
        with np.errstate(all="ignore"):
            statement = Statement(parts, recipe, arrays, zeros, frame.version1)
        statement.constrain(priors, fixed)
        return _traced(
            f"{formula} ({family}, {link} link)", statement, recipe, arrays, frame, device, missing
        )

    def in_parts(runner: Runner) -> RowSource:
        from probkit.infer.formulas.streaming import regress_in_parts

        return regress_in_parts(runner, scope, missing, partial(read, Recipe(family, link)), state)

    def restate(table: Table) -> ModelGraph:
        read(Recipe(family, link), whole := Frame(table, scope))
        return state(whole.as_version1(missing))

    in_memory = lambda table: state(Frame(Table(table).sealed(), scope))
    model = Regression.of(source_for(data, client, in_memory, in_parts))
    del scope.maps[1:]
    if not model.graph.definition.absent_rows and (table := model.data.rows.table):
        model.restate = partial(restate, table)
    for note in model.recipe.aliased:
        warn(note)
    return model


def _traced(
    name: str,
    statement: Statement,
    recipe: Recipe,
    arrays: Mapping[str, np.ndarray],
    frame: Frame,
    device: str | None,
    missing: str,
) -> ModelGraph:
    tensors = {key: hold(array, device, copy=False) for key, array in arrays.items()}
    held = Data(tensors, recipe.group_levels, frame.rows, frame.length, aligned=True)
    notes, reason = (*recipe.notes, *recipe.aliased), _no_maximum(statement, recipe, arrays)
    definition = Definition(
        name, statement, (*tensors,), device, missing, True, recipe, notes, reason
    )
    return trace_model(definition, held)


def _no_maximum(statement: Statement, recipe: Recipe, arrays: Mapping[str, np.ndarray]) -> str:
    """Why the density can narrow without limit around the data, where those alone show it."""
    spread = FAMILIES[statement.family].spread
    if statement.priors or f"({spread})" in statement.fixed:
        return ""
    if statement.exact:
        return _EXACT
    y = arrays["y"]
    continuous = statement.family in _CONTINUOUS or (statement.family == "tweedie" and y.all())
    if not continuous or arrays.keys() & {"left", "right", "zero", "dispersion"}:
        return ""
    fitted = [y, *[array for key, array in arrays.items() if key.startswith("offset")]]
    rows = arrays["weights"].sum() if "weights" in arrays else len(y)
    for effects in statement.effects[0]:
        if isinstance(effects, GroupEffects):
            codes = arrays[f"group{effects.index}"]
            member = np.full(codes.max() + 1, -1)  # One row of each level.
            member[codes] = np.arange(len(y))
            alike = all(np.array_equal(values, values[member[codes]]) for values in fitted)
            intercept = "Intercept" in recipe.designs[f"z{effects.index}"].names
            if alike and intercept and rows > np.sum(member >= 0):
                return _EXACT_BY_GROUP.format(effects.group)
    return ""
