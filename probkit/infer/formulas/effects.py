"""The random parts of a linear predictor: effects of groups, smooths and autoregressions.

Each declares its unknowns and gives its share of every row. `prefix` starts its names, where a
model has several predictors. It starts at about `size`, and `spread` scales its default priors.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import linalg, ops, random
from probkit.core.control import scan
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.infer.formulas.design import Design, on, upper_factor
from probkit.infer.formulas.series import SPARE, TimeIndex
from probkit.infer.formulas.smooths import Smooth
from probkit.infer.formulas.syntax import RandomTerm
from probkit.infer.formulas.unknowns import bounded
from probkit.infer.graph.recorder import Recorder
from probkit.infer.graph.sites import Site

Columns = Mapping[str, Tensor]
# Bounds neighbours' correlation. Any nearer to 1, the likelihood's rounding would lead the search.
_NEARLY_ONE = 1 - 1e-9
_UNBOUNDED = (-math.inf, math.inf)
_INSIDE = 1e-14  # Correlations shrink by this, so that those of a singular fit can be factorised.


class GroupEffects:
    """Normal effects on a design's columns in each group: a factor times unit normals."""

    def __init__(
        self, index: int, term: RandomTerm, design: Design, prefix: str, size: float, spread: float
    ) -> None:
        if not design.names:
            raise ValueError(f"the random effect ({term.terms} | ...) has no columns")
        self.index, self.group = index, ":".join(term.groups)
        self.columns = [prefix + name for name in design.names]
        self.deviations = tuple(f"(sd {column} | {self.group})" for column in self.columns)
        correlated = term.correlated and self.columns[1:]
        self.correlation = f"(cor {prefix}| {self.group})" if correlated else None
        self.parameters = [*self.deviations, *filter(None, [self.correlation])]
        self.typical = spread / design.sizes
        guess = size * (design.rotation if term.correlated else np.diag(1 / design.sizes))
        self.start = np.linalg.norm(guess, axis=1)
        triangle = upper_factor((guess / self.start[:, None]).T)
        self.start_factor = triangle.T * np.sign(triangle.diagonal())

    def __call__(self, m: Recorder, priors: Mapping[str, Any], columns: Columns) -> Tensor:
        deviations = [
            bounded(m, name, priors, dist.Exponential(1 / typical), start)
            for name, typical, start in zip(self.deviations, self.typical, self.start)
        ]
        count, by = len(self.columns), f"group{self.index}"
        factor = ops.eye(count, device=deviations[0].device)
        if self.correlation:
            prior = priors.get(self.correlation)
            name = f"(cor {' + '.join(self.columns)} | {self.group})"
            site = Site(name, prior, dist.cholesky_correlation, (count, count))
            site.init, site.view = self.start_factor, _Correlations(self.columns, self.group)
            site.sampling_prior, site.scales = (
                prior or dist.LKJCholesky(count, 2.0),
                self.deviations,
            )
            factor = m.declare(site)
        factor = ops.stack(deviations)[:, None] * factor
        view = _Effects(tuple(f"({column} | {self.group})" for column in self.columns), factor)
        name = f"({' + '.join(self.columns)} | {self.group})"
        site = Site(name, dist.Normal(0.0, 1.0), dist.real, (count,), by, latent=True, view=view)
        site.stretch = ops.diagonal(factor)
        if self.correlation:
            # On orthonormal columns, the data bear on each of a group's effects by itself.
            first = self.start[:, None] * self.start_factor
            site.stretch = on(np.tril(np.linalg.inv(first)), factor) @ factor
        picked, z = m.declare(site)[columns[by]], columns[f"z{self.index}"]
        if count == 1:
            return z[:, 0] * picked[:, 0] * factor[0, 0]
        return ops.sum((z @ factor) * picked, axis=1)


class SmoothEffects:
    """The effects on a smooth's penalised columns: their deviations times unit normals."""

    def __init__(self, key: str, smooth: Smooth, prefix: str, size: float, spread: float) -> None:
        self.key, self.penalties, self.size, self.spread = key, smooth.penalties, size, spread
        self.name = f"({prefix}{smooth.name})"
        along = [f" along {x.name}" for x in smooth.margins] if smooth.margins[1:] else [""]
        self.parameters = [f"(sd {prefix}{smooth.name}{which})" for which in along]

    def __call__(self, m: Recorder, priors: Mapping[str, Any], columns: Columns) -> Tensor:
        default = dist.HalfStudentT(3.0, self.spread)  # A rough curve needs one far above its size.
        deviations = [bounded(m, name, priors, default, self.size) for name in self.parameters]
        if len(deviations) == 1:
            scales = deviations[0] * on(self.penalties[0] ** -0.5, deviations[0])
        else:
            shares = ops.chain(
                on(self.penalties, deviations[0]), ops.stack(deviations)[:, None] ** -2
            )
            scales = ops.sum(shares, axis=0) ** -0.5
        view = _Scaled((self.name,), scales)
        site = Site(
            self.name, dist.Normal(0.0, 1.0), dist.real, scales.shape, latent=True, view=view
        )
        site.stretch = scales
        return columns[self.key] @ (scales * m.declare(site))


class SeriesEffects:
    """A stationary autoregression in each group. New cells follow their fitted neighbours."""

    def __init__(
        self, index: int, series: TimeIndex, prefix: str, size: float, spread: float
    ) -> None:
        self.index, self.gaps, self.size, self.spread = index, series.gaps, size, spread
        self.label = f"{prefix}ar1 | {':'.join(series.groups)}"
        self.parameters = [f"(sd {self.label})", f"(rho {self.label})"]

    def __call__(self, m: Recorder, priors: Mapping[str, Any], columns: Columns) -> Tensor:
        cells, steps, unseen = (f"{key}{self.index}" for key in ("cells", "steps", "unseen"))
        sd = bounded(m, self.parameters[0], priors, dist.Exponential(1 / self.spread), self.size)
        ends, name = (-1.0, 1.0), self.parameters[1]
        rho = bounded(m, name, priors, dist.Uniform(*ends), 0.5, ends, is_autocorrelation=True)
        name, chain = f"({self.label})", _Chain(_NEARLY_ONE * rho ** on(self.gaps, rho))
        view = _Scaled((name,), sd)
        units = m.declare(Site(name, chain, dist.real, self.gaps.shape, latent=True, view=view))
        name = f"(unseen {self.label})"
        fresh = m.declare(
            Site(name, dist.Normal(0.0, 1.0), dist.real, (), unseen, True, view=_Hidden())
        )
        # The normal, given its neighbours, with which it has the correlations a and b.
        a, b = ops.unstack(rho ** columns[steps], axis=1)
        before, after = ops.unstack(units[columns[cells]], axis=1)
        free_a, free_b, free_ab = 1 - a * a, 1 - b * b, 1 - (a * b) ** 2
        rest = ops.where(columns[unseen] >= SPARE, ops.sqrt(free_a * free_b / free_ab), 0)
        mean = (a * free_b * before + b * free_a * after) / free_ab
        return sd * (mean + rest * fresh[columns[unseen]])


@dataclass
class _Chain:
    """Unit normals, each of which has a given correlation with the one before."""

    correlations: Tensor
    event_shape = ()
    support = dist.real

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.correlations.shape

    def log_prob(self, value: Tensor) -> Tensor:
        before = ops.concat([ops.zeros_like(value[:1]), value[:-1]])
        return dist.Normal(self.correlations * before, self._innovations()).log_prob(value)

    def sample(self, shape: tuple[int, ...], *, seed: Seed) -> Tensor:
        assert not shape
        noise = random.normal(self.batch_shape, device=self.correlations.device, seed=seed)
        step = lambda last, item: (item[0] * last + item[1],) * 2
        return scan(step, 0 * noise[0], (self.correlations, self._innovations() * noise))[1]

    def _innovations(self) -> Tensor:
        return ops.sqrt((1 - self.correlations) * (1 + self.correlations))


@dataclass
class _Scaled:
    """Shows unit normals as the effects that they stand for."""

    names: tuple[str, ...]
    scale: Tensor
    bounds: tuple[float, float] = _UNBOUNDED

    def show(self, value: Tensor) -> Tensor:
        return (self.scale * value)[None]

    def restore(self, shown: Tensor) -> Tensor:
        return shown[0] / self.scale


class _Hidden:
    """Shows nothing, of an unknown that only new rows use."""

    names: tuple[str, ...] = ()
    bounds = _UNBOUNDED

    def show(self, value: Tensor) -> Tensor:
        return ops.zeros(0, device=value.device)

    def restore(self, shown: Tensor) -> Tensor:
        return ops.zeros(())


class _Correlations:
    """Shows a correlation matrix's Cholesky factor as the correlations themselves."""

    bounds = (-1.0, 1.0)

    def __init__(self, columns: list[str], group: str) -> None:
        self.size = len(columns)
        self.pairs = [(i, j) for i in range(self.size) for j in range(i)]
        self.names = tuple(f"(cor {columns[j]}, {columns[i]} | {group})" for i, j in self.pairs)

    def show(self, value: Tensor) -> Tensor:
        return ops.stack([value[i] @ value[j] for i, j in self.pairs])

    def restore(self, shown: Tensor) -> Tensor:
        matrix = ops.eye(self.size, device=shown.device)
        for (i, j), value in zip(self.pairs, shown * (1 - _INSIDE)):
            matrix = matrix.at[i, j].set(value).at[j, i].set(value)
        return linalg.cholesky(matrix)


@dataclass
class _Effects:
    """Shows unit normals as effects, a quantity for each column."""

    names: tuple[str, ...]
    factor: Tensor
    bounds: tuple[float, float] = _UNBOUNDED

    def show(self, value: Tensor) -> Tensor:
        return self.factor @ value.T

    def restore(self, shown: Tensor) -> Tensor:
        return linalg.solve_triangular(self.factor.to(shown.device), shown, lower=True).T
