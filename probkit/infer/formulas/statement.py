"""A regression's model function, with starting values and default priors read from its data."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from functools import cache
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.tensor import Tensor
from probkit.infer.data.tall import row_by_row, sum_of
from probkit.infer.formulas.columns import Recipe
from probkit.infer.formulas.design import Design, on, refuse_extreme
from probkit.infer.formulas.effects import Columns, GroupEffects, SeriesEffects, SmoothEffects
from probkit.infer.formulas.families import FAMILIES, LINKS
from probkit.infer.formulas.series import TimeIndex
from probkit.infer.formulas.syntax import Parts, unquoted
from probkit.infer.formulas.unknowns import Coefficients, bounded, cutpoints
from probkit.infer.graph.recorder import Recorder
from probkit.infer.messages import suggestion

# How a precision weight w changes each parameter of spread: it is multiplied by w to this power.
PRECISION_POWERS = {"scale": -0.5, "concentration": 1.0, "dispersion": -1.0}
_REFINED = 1e-10  # A relative correction. The next would be about its square, far below rounding.


class Statement:
    """The function `fn(m, **arrays)` of a regression.

    It has one linear predictor, or for unordered levels one for each but the first. Its search
    starts from least squares on the link's scale. `exact` says that those leave no residuals, in a
    family whose scale would then be zero. `zeros` is the class that gives zero its own chance.
    Under `version1`, collinear columns get no wider default priors.
    """

    def __init__(
        self,
        parts: Parts,
        recipe: Recipe,
        arrays: Mapping[str, Any],
        zeros: type | None = None,
        version1: bool = False,
    ) -> None:
        self.version1 = version1
        self.family, self.link, self.response = recipe.family, recipe.link, unquoted(parts.response)
        self.stratum_counts = {
            k: len(x.levels or ()) for k, x in recipe.values.items() if k.startswith("strata")
        }
        self.levels, self.zeros, self.exact = recipe.values["y"].levels or (), zeros, False
        self.priors: Mapping[str, Any] = {}
        self.fixed: Mapping[str, float] = {}
        self.coefficients: list[Coefficients] = []
        self.effects: list[list[Any]] = []
        self.others: dict[str, Coefficients] = {}  # Those of the "dispersion" and of the "zero".
        outcome, design, y = FAMILIES[self.family].outcome, recipe.designs["x"], arrays["y"]
        self._design = design
        refuse_extreme(self.response, y)
        self.centred = outcome in ("ordered", "time")  # Cuts or a baseline replace the intercept.
        if outcome in ("ordered", "levels"):
            counts = np.bincount(y.astype(int))
            self.cuts = LINKS[self.link].forward(np.cumsum(counts)[:-1] / len(y))
        if self.centred:
            self.column_means = design.triangle[0, 1:] @ design.centred().rotation
            self._add_predictor(parts, recipe, "", np.zeros(len(design.kept) - 1), 0.0, 1.0, 1.0)
        elif outcome == "levels":
            for prefix, odds in zip(recipe.prefixes, np.log(counts[1:] / counts[0])):
                start = _least_squares(self._design, arrays, np.full(len(y), odds))
                self._add_predictor(parts, recipe, prefix, start, odds, 1.0, 1.0)
        else:
            self._start_from_least_squares(parts, recipe, arrays)

    def _start_from_least_squares(
        self, parts: Parts, recipe: Recipe, arrays: Mapping[str, Any]
    ) -> None:
        kind, y = FAMILIES[self.family], arrays["y"]
        if self.zeros:
            share = (np.sum(y == 0) + 0.5) / (len(y) + 1) / (1 if self.zeros is dist.Hurdle else 2)
            self._add_other("zero", "zero", recipe, arrays, np.log(share / (1 - share)))
            y = y if "trials" in arrays or not y.any() else np.where(y == 0, y[y != 0].mean(), y)
        target, start, mean = self._first_guess({**arrays, "y": y})
        # Where the link is not a plain change of units, one is a large effect.
        measured = self.link in ("identity", "inverse", "sqrt")
        level = target.mean()
        deviation = (sum_of(lambda x: (x - level) ** 2, target) / len(target)) ** 0.5
        spread = (deviation or 1.0) if measured else max(deviation, 1.0)
        residual = (
            np.std(target - _fitted(self._design, arrays, start))
            if parts.random or parts.smooths or parts.series
            else 0
        )
        self._add_predictor(parts, recipe, "", start, level, spread, residual or 1.0)
        if kind.guess is None:
            return
        size = abs(y).max() or 1.0
        self.exact = kind.spread == "scale" and abs(y - mean).max() <= 3e-14 * size
        self.guess = float(np.nan_to_num(kind.guess(y, mean), nan=1, posinf=1e20)) or 1e-16 * size
        self.deviation = (target if self.family == "lognormal" else y).std() or 1.0
        if "precision" in arrays:
            self.guess /= np.mean(arrays["precision"]) ** PRECISION_POWERS[str(kind.spread)]
            self.deviation *= np.mean(arrays["precision"]) ** 0.5
        if "dispersion" in arrays:
            self._add_other("dispersion", f"log {kind.spread}", recipe, arrays, np.log(self.guess))

    def _add_predictor(
        self,
        parts: Parts,
        recipe: Recipe,
        prefix: str,
        start: np.ndarray,
        level: float,
        spread: float,
        residual: float,
    ) -> None:
        design = recipe.designs["x"].centred() if self.centred else recipe.designs["x"]
        self.coefficients.append(Coefficients(design, (prefix, ""), start, level, spread))
        rest = prefix, 0.6 * residual, spread
        self.effects.append(
            [GroupEffects(i, x, recipe.designs[f"z{i}"], *rest) for i, x in enumerate(parts.random)]
            + [SmoothEffects(key, smooth, *rest) for key, smooth in recipe.smooths.items()]
            + [SeriesEffects(i, series, *rest) for i, series in enumerate(recipe.series)]
        )

    def _add_other(
        self, key: str, label: str, recipe: Recipe, arrays: Mapping[str, Any], level: float
    ) -> None:
        start = arrays[key].mean(axis=0) * level
        self.others[key] = Coefficients(
            recipe.designs[key], (f"({label}: ", ")"), start, level, 1.0
        )

    def _first_guess(self, arrays: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, Any]:
        """The response on the link's scale, coefficients for it, and the means if they matter."""
        kind, link = FAMILIES[self.family], LINKS[self.link]
        offset = sum(array for key, array in arrays.items() if key.startswith("offset"))
        response = arrays["y"], arrays.get("trials", 1), arrays["y"].mean()
        typical = lambda: sum_of(kind.inside, *response) / len(arrays["y"])
        centre = cache(lambda: link.forward(np.array([typical()]))[0] - np.mean(offset))
        linked = lambda *some: link.forward(kind.inside(*some[:-1])) - some[-1]
        target = row_by_row(linked, *response, offset)
        if not (finite := np.isfinite(target)).all():
            target[~finite] = centre()
        start = _least_squares(self._design, arrays, target)
        if self.link == kind.links[0] and kind.guess is None:
            return target, start, None
        # The link may let some means leave their range. Then they start alike, but for the offset.
        shifts = [
            np.mean(offset) - end for end in (np.mean(offset), np.max(offset), np.min(offset))
        ]
        ones = np.ones(len(target))
        unit = _least_squares(self._design, arrays, ones)
        for beta in [start, *[unit * (centre() + shift) for shift in shifts]]:
            mean = link.mean(ops.asarray(_fitted(self._design, arrays, beta) + offset)).numpy()
            if self.link == kind.links[0] or np.isfinite(LINKS[kind.links[0]].forward(mean)).all():
                return target, beta, mean
        return target, unit * centre(), ones * typical()

    def constrain(self, priors: Mapping[str, Any], fixed: Mapping[str, float]) -> None:
        """Take the user's priors and fixed values, after checking them."""
        own = [f"({name})" for name in self._own_parameters()]
        for name, value in fixed.items():
            if name not in own:
                raise ValueError(
                    f"fixed names {name!r}, no parameter of the family; {suggestion(name, own)}"
                )
            if not (1 < value < 2 if name == "(power)" else value > 0):
                rule = "between 1 and 2" if name == "(power)" else "positive"
                raise ValueError(f"the fixed value of {name!r} must be {rule}, not {value}")
        linear = [name for x in (*self.coefficients, *self.others.values()) for name in x.names]
        random = [name for each in self.effects for x in each for name in x.parameters]
        if self.response in linear:
            raise ValueError(f"the response {self.response!r} is also a term; leave that out")
        for name in (x for x in random if "Intercept |" in x and random.count(x) > 1):
            raise ValueError(
                f"two terms have the unknown {name!r}; (x | g) has an intercept of its own, so "
                "write (0 + x | g) beside (1 | g)"
            )
        matrices = [name for name in random if name.startswith("(cor ")]
        known = [name for name in own if name not in fixed] + linear + random
        for name, prior in priors.items():
            if name.startswith("(cut "):
                raise ValueError("for priors on cuts, write a model with dist.OrderedLogistic")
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

    def with_series(self, series: list[TimeIndex]) -> Statement:
        """The same, with its autoregressions over other cells."""
        new = copy(self)
        new.effects = [[*map(copy, each)] for each in self.effects]
        for effect in (x for each in new.effects for x in each if isinstance(x, SeriesEffects)):
            effect.gaps = series[effect.index].gaps
        return new

    def _own_parameters(self) -> list[str]:
        kind = FAMILIES[self.family]
        return list(
            filter(None, [None if "dispersion" in self.others else kind.spread, kind.shape])
        )

    def _own(self, m: Recorder, name: str) -> Any:
        if f"({name})" in self.fixed:
            return float(self.fixed[f"({name})"])
        if name == "df":
            return bounded(m, "(df)", self.priors, dist.Gamma(2.0, 0.1), 6.0)
        if name == "power":
            return bounded(m, "(power)", self.priors, dist.Uniform(1.0, 2.0), 1.5, (1.0, 2.0))
        wide = dist.LogNormal(np.log(self.guess), 2.0)
        default = dist.Exponential(1 / self.deviation) if name == "scale" else wide
        return bounded(m, f"({name})", self.priors, default, self.guess)

    def _linear(
        self, m: Recorder, block: Coefficients, columns: Columns, key: str
    ) -> tuple[Tensor, Tensor]:
        """The design `key` times its coefficients, and those."""
        if not block.names:
            y = columns["y"]
            return ops.zeros(len(y), device=y.device), ops.zeros(0, device=y.device)
        beta = block.declare(m, self.priors, widen=not self.version1)
        if key == "x":
            return self._design.times(key, columns, beta, skip=int(self.centred)), beta
        return block.design.times(key, columns, beta), beta

    def _parameters(self, m: Recorder, columns: Columns) -> dict[str, Any]:
        """The family's arguments after the link."""
        spread = str(FAMILIES[self.family].spread)
        found = {"trials": columns["trials"]} if "trials" in columns else {}
        if block := self.others.get("dispersion"):
            found[spread] = ops.exp(self._linear(m, block, columns, "dispersion")[0])
        found |= {name: self._own(m, name) for name in self._own_parameters()}
        if "precision" in columns:
            found[spread] = found[spread] * columns["precision"] ** PRECISION_POWERS[spread]
        return found

    def __call__(self, m: Recorder, **columns: Any) -> None:
        kind = FAMILIES[self.family]
        fixed, betas = zip(*[self._linear(m, block, columns, "x") for block in self.coefficients])
        parameters = self._parameters(m, columns)
        if kind.outcome == "ordered":
            shift = ops.sum(on(self.column_means, betas[0]) * betas[0])
            parameters["cuts"] = cutpoints(m, self.levels, self.cuts, shift)
        zero = self.zeros and self._linear(m, self.others["zero"], columns, "zero")[0]
        offsets = [values for key, values in columns.items() if key.startswith("offset")]
        etas = [
            sum([*offsets, *[effect(m, self.priors, columns) for effect in effects]], part)
            for part, effects in zip(fixed, self.effects)
        ]
        eta = ops.stack(etas, axis=1) if kind.outcome == "levels" else etas[0]
        law = kind.law(eta, LINKS[self.link], **parameters)
        if self.zeros:
            law = self.zeros(law, logits=zero)
        if sides := {side: columns[side] for side in ("left", "right") if side in columns}:
            law = dist.Censored(law, **sides)
        m.observe(self.response, law, columns["y"], weights=columns.get("weights"))
        if kind.outcome == "time":
            weight, log_at_risk = self.risk_sets(columns).steps(eta)
            m.factor("(risk sets)", -weight * log_at_risk)

    @property
    def smooth_scales(self) -> set[str]:
        """The names of the parameters that say how far its smooths may bend."""
        own = [x for each in self.effects for x in each if isinstance(x, SmoothEffects)]
        return {name for smooth in own for name in smooth.parameters}

    def strata(self, columns: Columns) -> Tensor | None:
        """A code for each row's combination of strata, if there are any."""
        code = None
        for key, count in self.stratum_counts.items():
            code = ops.astype(columns[key], int) + (0 if code is None else code * count)
        return code

    def risk_sets(self, columns: Columns) -> dist.RiskSets:
        """Those of a Cox regression."""
        event = ~columns["right"] if "right" in columns else True
        others = {key: columns.get(key) for key in ("entry", "weights")}
        return dist.RiskSets(columns["y"], event, strata=self.strata(columns), **others)


def _fitted(design: Design, arrays: Mapping[str, Any], beta: np.ndarray) -> np.ndarray:
    held = {key: ops.asarray(array, copy=False) for key, array in arrays.items()}
    return design.times("x", held, ops.asarray(beta)).numpy()


def _least_squares(design: Design, arrays: Mapping[str, Any], target: np.ndarray) -> np.ndarray:
    """For nearly orthogonal columns, each pass over the residuals adds many digits."""
    coefficients = design.projected(arrays, target)
    for _ in range(3 if len(target) < 100_000 else 0):
        coefficients += (
            step := design.projected(arrays, target - _fitted(design, arrays, coefficients))
        )
        if (abs(step) <= _REFINED * abs(coefficients)).all():
            break
    return coefficients
