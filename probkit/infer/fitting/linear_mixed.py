"""Linear mixed models, whose effects integrate out in closed form (Bates and others, 2015).

The residuals are A f, for a sparse matrix A of data and monomials f = κ(x) w, where w are unit
normal effects, or 1. So the rows reduce to G = A'A once, and the Hessian in w is κGκ/σ² + I.
Only the few coefficients κ and σ come from the model's graph, and nothing is compiled.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.batching import vmap
from probkit.core.derivatives import Linearization
from probkit.core.devices import CPU
from probkit.core.flat import Packing
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor, as_tensor
from probkit.infer.fitting.effects import Effects
from probkit.infer.fitting.integrated import Integrated, Mode
from probkit.infer.fitting.joint import strata_of
from probkit.infer.graph.evaluation import interpreted
from probkit.infer.graph.expansion import NO_EFFECT, Expansion, NotLinear, distinct_pairs
from probkit.infer.graph.sites import Observation, Site, per_entry, total
from probkit.infer.graph.sufficient import linear_features
from probkit.infer.graph.trace import ModelGraph

_MOST_SLOPES = 2**25  # Of all the monomials in all the parameters, which then take 270 MB.
_MOST_PRODUCTS = 4e9  # In making G, which then takes ten seconds.
_STIFF = 1e8  # A Hessian's entry from which the rounding of the effects spoils the gradient.
_HALF_LOG_TAU = math.log(2 * math.pi) / 2


class _Solution(NamedTuple):
    """What goes with a mode. `w` ends with a 1, and `pull` is minus half the slope of `squares`."""

    values: np.ndarray  # Of the coefficients.
    slopes: np.ndarray  # Of those, with a column for each parameter.
    rest: np.ndarray  # The gradient of the terms that have no effects.
    kappa: np.ndarray
    w: np.ndarray
    pull: np.ndarray
    squares: float


class _Residuals:
    """A, as a sparse matrix plus some dense columns times a small one; each row times a weight."""

    def __init__(self, terms: Expansion, loc: Tensor, y: Tensor, weights: np.ndarray) -> None:
        own, blocks = terms.parts(loc) if loc.shape == y.shape else (terms.of(loc, y.shape), [])
        own = terms.add(own, -terms.of(y))
        if np.sum(np.diff(own.indptr) ** 2.0) > _MOST_PRODUCTS:
            raise NotLinear
        own.data = own.data * np.repeat(weights, np.diff(own.indptr))
        self._own, self._transpose = own, own.T.tocsr()
        dense = np.hstack([np.zeros((y.size, 0)), *[data for data, _ in blocks]])
        self._dense = np.multiply(dense, weights[:, None], order="F")  # Long loops, for `einsum`.
        self._small = sparse.vstack([own[:0], *[terms.widened(m) for _, m in blocks]], "csr")

    def gram(self) -> Any:
        """A'A."""
        across = sparse.csr_array(self._transpose @ self._dense) @ self._small
        dense = self._small.T @ sparse.csr_array(_products(self._dense, self._dense)) @ self._small
        return self._transpose @ self._own + (across + across.T + dense)

    def at(self, monomials: np.ndarray) -> tuple[float, np.ndarray]:
        """The sum of their squares, which would cancel in G; and minus half its slope."""
        values = self._own @ monomials + np.einsum("ij,j", self._dense, self._small @ monomials)
        slope = self._transpose @ values + np.einsum("ij,i", self._dense, values) @ self._small
        return np.einsum("i,i", values, values), -slope


class LinearMixed(Integrated):
    """The objective of normal data with one scale, whose mean is linear in normal effects.

    The parameters that are `integrated` count among those, with flat priors. Any other model raises
    NotLinear. Its modes' Hessians are in `w`.
    """

    quadratic = has_information = True

    def __init__(self, model: ModelGraph, integrated: Collection[str] = ()) -> None:
        sites = [*model.sites.sites.values()]
        inner = [site for site in sites if site.latent or site.name in integrated]
        super().__init__(model, ~per_entry(sites, lambda s: s.latent or s.name in integrated))
        self._site, others = _terms(model, inner)
        terms = Expansion(model, [site.free for site in inner], math.prod(self._site.shape))
        own = [terms.declare(site.free, *_standardised(site)) for site in inner]
        self._read_rows(terms)
        self._written = sparse.vstack([*map(terms.widened, own)], "csr")
        self._steps, self._coefficient, self._effect = terms.steps, terms.coefficient, terms.effect
        if self.size * len(self._effect) > _MOST_SLOPES:
            raise NotLinear
        count, monomials = self.count, np.flatnonzero(self._effect != NO_EFFECT)
        parts = np.ones(len(monomials)), (self._effect[monomials], monomials)
        self._by_effect = sparse.csr_array(parts, (count, len(self._effect)))
        parts = np.ones(len(self._effect)), (self._coefficient, np.arange(len(self._effect)))
        self._by_coefficient = sparse.csr_array(parts, (terms.coefficients, len(self._effect)))
        self._unit = per_entry(inner, lambda site: 1.0 * site.latent)
        shapes = Packing(site.free.shape for site in inner)
        self._plan(self._read_gram(), strata_of(shapes, [not site.latent for site in inner]))

        self._bases = [step for step in self._steps if isinstance(step, Tensor)]
        curved = [
            *terms.multiplied,
            *others,
            as_tensor(self._site.distribution.parameters["scale"]),
        ]
        curved += [
            y for x in self._bases for y in linear_features(model, x)[0] if y in model.slicer.nodes
        ]
        used = model.slicer.upstream(curved)
        bent = per_entry(sites, lambda site: site.free in used)
        self.linear, self.variances = ~bent[self.outer], bent[self.outer]
        self._program = interpreted(self._with_slopes, np.zeros(self.size))

    def _read_rows(self, terms: Expansion) -> None:
        """Find A and G, the coefficient that is σ, and the constant part of the objective."""
        site, model = self._site, self.model
        loc, scale = (as_tensor(site.distribution.parameters[key]) for key in ("loc", "scale"))
        y, weights = model.settled([site.value, 1.0 if site.weights is None else site.weights])
        spread = terms.of(scale, site.shape)
        monomial = spread.indices[:1]
        one_scale = (np.diff(spread.indptr) == 1).all() and (spread.indices == monomial).all()
        if (
            y is None
            or y.shape != site.shape
            or weights is None
            or scale in terms.reached
            or not one_scale
        ):
            raise NotLinear
        weights = np.broadcast_to(weights, site.shape).ravel()
        with np.errstate(all="ignore"):
            self._rows = _Residuals(terms, loc, site.value, np.sqrt(weights) / spread.data)
            self._constant = np.sum(weights * (np.log(spread.data) + _HALF_LOG_TAU))
            self._gram, self._weight = self._rows.gram(), float(weights.sum())
        if not np.isfinite(self._constant + self._gram.data.sum()):
            raise NotLinear
        self._sigma = int(terms.coefficient[monomial[0]])

    def _read_gram(self) -> np.ndarray:
        """Find the map from pairs of coefficients to the Hessian's entries, and give their keys."""
        gram, count = self._gram.tocoo(), self.count
        inside = np.minimum(self._effect[gram.row], self._effect[gram.col]) != NO_EFFECT
        k, j, each = gram.row[inside], gram.col[inside], np.arange(count)
        down, across = (np.append(self._effect[i], each) for i in (k, j))
        down, across, entry = distinct_pairs(down, across)
        *self._pairs, pair = distinct_pairs(self._coefficient[k], self._coefficient[j])
        shape = len(down), len(self._pairs[0])
        self._to_entries = sparse.csr_array((gram.data[inside], (entry[: len(k)], pair)), shape)
        return down * count + across

    def _with_slopes(self, x: Tensor) -> tuple[Any, Tensor]:
        """The values that coefficients are made from, the other terms, the prior; and slopes."""
        model = self.model

        def values(x: Tensor) -> Tensor:
            parts = iter(Packing(s.shape for s in outer).split(x))
            frees = [next(parts) if s.free in outer else ops.zeros(s.free.shape) for s in sites]
            known = {(site.free, None): free for site, free in zip(sites, frees)}
            replay = Replay(model.slicer, model.inputs() | known)
            run = model.substitute(without, replay)
            prior = run.fitting_prior()
            rest = -(total(run.terms().values()) + prior)
            return ops.concat([*[replay(y).ravel() for y in self._bases], rest[None], -prior[None]])

        sites, run = [*model.sites.sites.values()], model.sites
        flags = [self.outer[u.span].all() for u in model.layout.unknowns.values()]
        outer = dict.fromkeys(site.free for site, flag in zip(sites, flags) if flag)
        without = type(run)(
            {s.name: s for s in sites if s.free in outer and s.prior is not None},
            {name: o for name, o in run.observations.items() if o is not self._site},
            run.factors,
            run.prior_factors,
        )
        linear = Linearization(values, x)
        return linear.value, vmap(lambda v: linear.push([v])[0])(ops.eye(self.size)).T

    def _coefficients(self, found: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All the coefficients and their slopes, from what the program gives."""
        values, slopes, start = np.ones(1), np.zeros((1, self.size)), 0
        for step in self._steps:
            if isinstance(step, Tensor):
                own = slice(start, start := start + step.size)
                value, slope = found[own], moves[own]
            else:
                a, b = values[step[0], None], values[step[1], None]
                value, slope = (a * b)[:, 0], slopes[step[0]] * b + a * slopes[step[1]]
            values, slopes = np.append(values, value), np.concatenate([slopes, slope])
        return values, slopes

    def _found(self, x: np.ndarray) -> Mode | None:
        found, moves = self._program(x)
        values, slopes = self._coefficients(found, moves)
        kappa, sigma, (a, b) = values[self._coefficient], values[self._sigma], self._pairs
        entries = self._to_entries @ (values[a] * values[b] / sigma**2)
        entries[self._diagonal] += self._unit
        scales = self._scales(kappa)
        if not (np.isfinite(entries.sum() + found.sum()) and sigma > 0 and (scales > 0).all()):
            return None
        try:
            factor, exact = self._factor(entries)
        except np.linalg.LinAlgError:
            return None
        push = self._by_effect @ (kappa * (self._gram @ (kappa * (self._effect == NO_EFFECT))))
        w = np.append(-factor.solve(push[:, None] / sigma**2), 1.0)
        monomials = kappa * w[self._effect]
        squares, pull = self._rows.at(monomials)
        if entries.max() > _STIFF:  # One more of Newton's steps, too short for `w` to show.
            left = self._by_effect @ (kappa * pull) / sigma**2 - self._unit * w[:-1]
            pull -= self._gram @ (kappa * (factor.solve(left[:, None])[:, 0] @ self._by_effect))
        value = (squares / sigma**2 + np.sum(self._unit * w[:-1] ** 2) + factor.log_determinant) / 2
        value += self._weight * math.log(sigma) + self._constant + found[-2]
        value -= (self.count - self._unit.sum()) * _HALF_LOG_TAU
        if not (exact and np.isfinite(value)):
            return None
        more = _Solution(values, slopes, moves[-2], kappa, w, pull, squares)
        u = self._written @ monomials
        return Mode(x.copy(), u, entries, factor, float(value), float(found[-1]), [], more)

    def _in_hessian(self, mode: Mode) -> np.ndarray:
        return mode.more.w[:-1]

    def _scales(self, kappa: np.ndarray) -> np.ndarray:
        """Each effect as the model has it, for each unit of `w`."""
        return self._written @ (kappa * (self._effect != NO_EFFECT))

    def gradient_parts(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mode = self._required(x)
        if not mode.gradient:
            at, (a, b) = mode.more, self._pairs
            sigma = at.values[self._sigma]
            traces = mode.factor.inverse() @ self._to_entries * at.values[b] / sigma**2
            determinant = np.bincount(a, traces, len(at.values))
            determinant[self._sigma] -= np.sum(traces * at.values[a]) / sigma
            fit = self._by_coefficient @ (at.pull * at.w[self._effect]) / -(sigma**2)
            fit[self._sigma] += (self._weight - at.squares / sigma**2) / sigma
            mode.gradient.append((determinant @ at.slopes, fit @ at.slopes + at.rest))
        return mode.gradient[0]

    def _along(self, at: _Solution, directions: np.ndarray) -> tuple[Any, Any, Any]:
        """The slopes of the monomials at fixed `w`, of each effect's pull, and of log σ²."""
        slopes = at.slopes @ directions
        stretch, kappas = (
            2 * slopes[self._sigma] / at.values[self._sigma],
            slopes[self._coefficient],
        )
        pulls = self._by_effect @ (kappas * at.pull[:, None])
        return kappas * at.w[self._effect, None], pulls, stretch

    def _spread(self, at: _Solution, w: np.ndarray) -> np.ndarray:
        """The monomials' changes for some of the effects, in columns."""
        return at.kappa[:, None] * (self._by_effect.T @ w)

    def _followed(self, mode: Mode, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slopes of the monomials and of `w`, as the mode moves."""
        at = mode.more
        fixed, pulls, stretch = self._along(at, directions)
        pushed = self._gram @ fixed + np.outer(at.pull, stretch)
        right = self._by_effect @ (at.kappa[:, None] * pushed) - pulls
        w = -mode.factor.solve(right / at.values[self._sigma] ** 2)
        return fixed + self._spread(at, w), w

    def _moves(self, mode: Mode, directions: np.ndarray) -> np.ndarray:
        return self._written @ self._followed(mode, directions)[0]

    def columns(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        if (mode := self._mode(x)) is None:
            return np.full(directions.shape, np.nan)
        at, (monomials, w) = mode.more, self._followed(mode, directions)
        sigma = at.values[self._sigma]
        own = (self._gram @ monomials) * at.w[self._effect, None]
        change = self._by_coefficient @ (own - at.pull[:, None] * (self._by_effect.T @ w))
        change[self._sigma] += 2 * np.einsum("k,kd->d", at.pull, monomials) / sigma
        return at.slopes.T @ change / sigma**2

    def information(self, x: np.ndarray) -> np.ndarray:
        """The average information (Gilmour, Thompson and Cullis, 1995), which needs no trace.

        With V the data's covariance, P its inverse and r the residuals, it is that of a regression
        on each V'Pr, halved; and for the mean's parameters, on the mean's own slopes.
        """
        if (mode := self._mode(x)) is None:
            return np.full((self.size,) * 2, np.nan)
        at, bent, fixed = mode.more, self.variances, self._effect == NO_EFFECT
        variance = at.values[self._sigma] ** 2

        def regression(squares: np.ndarray, pushed: np.ndarray) -> np.ndarray:
            """That on some columns v, given v'v and A'v."""
            right = self._by_effect @ (at.kappa[:, None] * pushed)
            return (squares - _products(right, mode.factor.solve(right)) / variance) / variance

        slopes = at.slopes[self._coefficient[fixed]]
        pushed = self._gram[fixed].T @ slopes
        matrix = regression(slopes.T @ pushed[fixed], pushed)

        # Each V'Pr is A times a change in the monomials, plus a share of the residuals.
        change, pulls, share = self._along(at, np.eye(self.size)[:, bent])
        change[fixed] = 0
        change += self._spread(at, pulls * (self._unit[:, None] / variance))
        pushed = self._gram @ change + np.outer(at.pull, share)
        totals = _products(at.pull[:, None], change)[0] + at.squares * share
        squares = _products(change, pushed) + np.outer(share, totals)
        matrix[np.ix_(bent, bent)] += regression(squares, pushed) / 2
        return matrix

    def effects(self, x: np.ndarray) -> Effects:
        mode = self._required(x)
        scales, (rows, columns) = self._scales(mode.more.kappa), np.divmod(self._keys, self.count)
        if (scales == 1).all():
            return super().effects(x)
        return Effects(self.count, self._keys, mode.entries / (scales[rows] * scales[columns]))


def _products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a.T @ b`, by the BLAS that factorises. NumPy's own would wake threads that compete."""
    return blas.dgemm(1.0, a.T, b.T, trans_b=True) if a.size and b.size else a.T @ b


def _terms(model: ModelGraph, inner: list[Site]) -> tuple[Observation, list[Tensor]]:
    """The one site of data that the effects reach, and all that the other terms are made from."""
    run, reached = model.sites, model.slicer.downstream(site.free for site in inner)
    tensors, frees = model.substitute.tensors, {site.free for site in inner}
    found = [o for o in run.observations.values() if not reached.isdisjoint(tensors(o))]
    priors = [s for s in run.sites.values() if s.free not in frees and s.prior is not None]
    rest = [o for o in run.observations.values() if all(o is not own for own in found)]
    others = tensors([rest, run.factors, run.prior_factors, priors])
    if len(found) != 1 or not reached.isdisjoint(others) or model.device != CPU:
        raise NotLinear
    (site,) = found
    if type(site.distribution) is not dist.Normal or site.value is None or model.enumeration:
        raise NotLinear
    return site, others


def _standardised(site: Site) -> tuple[Any, Any]:
    """The location and scale of an effect's prior. A parameter's must be flat."""
    normal = type(site.prior) is dist.Normal
    if site.value is not site.free or not (normal if site.latent else site.prior is None):
        raise NotLinear
    return (site.prior.parameters["loc"], site.prior.parameters["scale"]) if normal else (0.0, 1.0)
