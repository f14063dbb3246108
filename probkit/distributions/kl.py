"""Kullback-Leibler divergences in closed form."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from probkit.core import linalg, ops, special
from probkit.core.context import tolerating_failures
from probkit.core.tensor import Tensor
from probkit.distributions.beta import Beta, Dirichlet
from probkit.distributions.binomial import Bernoulli, Binomial
from probkit.distributions.categorical import Categorical, Multinomial
from probkit.distributions.distribution import Distribution
from probkit.distributions.elliptical import MultivariateNormal
from probkit.distributions.gamma import Exponential, Gamma, InverseGamma
from probkit.distributions.half import HalfCauchy, HalfNormal
from probkit.distributions.independent import Independent
from probkit.distributions.lifetimes import LogNormal, Weibull
from probkit.distributions.lkj import LKJCholesky
from probkit.distributions.location_scale import Gumbel, Laplace, Normal
from probkit.distributions.numerics import (
    EULER,
    deviance,
    digamma_rest,
    gammaln_rest,
    invert,
    sum_last,
)
from probkit.distributions.poisson import Poisson
from probkit.distributions.student_t import Cauchy
from probkit.distributions.uniform import Uniform
from probkit.distributions.vector_exponential import VectorExponential

Formula = Callable[[Any, Any], Tensor]
_FORMULAS: dict[tuple[type, type], Formula] = {}


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` over draws from `p`, in their broadcast batch.

    It raises NotImplementedError for a pair with no known formula.

    >>> dist = pk.distributions
    >>> dist.kl_divergence(dist.Normal(1, 1), dist.Normal(0, 1))
    Tensor(0.5)
    """
    if not (isinstance(p, Distribution) and isinstance(q, Distribution)):
        raise TypeError(f"kl_divergence needs two distributions, but got {p!r} and {q!r}")
    pairs = ((a, b) for a in type(p).__mro__ for b in type(q).__mro__)
    formula = next((_FORMULAS[pair] for pair in pairs if pair in _FORMULAS), None)
    if formula is None:
        raise _unknown(p, q)
    if p.event_shape != q.event_shape:
        raise ValueError(f"kl_divergence: event shapes {p.event_shape} and {q.event_shape} differ")
    ops.broadcast_shapes(p.batch_shape, q.batch_shape, name="kl_divergence")
    dtype = p._dtype_with(*q._floats())
    p, q = p._read("kl_divergence", dtype), q._read("kl_divergence", dtype)
    return q._finish(p._finish(formula(p, q), dtype), dtype)


def register_kl(p: type, q: type) -> Callable[[Formula], Formula]:
    """A decorator that gives `kl_divergence` a formula, `f(p, q)`, for a pair of families."""

    def register(formula: Formula) -> Formula:
        _FORMULAS[p, q] = formula
        return formula

    return register


def _unknown(p: Distribution, q: Distribution, when: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"there is no closed form for the KL divergence of {type(p).__name__} from "
        f"{type(q).__name__}{when}; estimate it as the mean of p.log_prob(x) - q.log_prob(x) over "
        "draws from p, or add a formula with register_kl"
    )


def _stretch(a: Tensor, b: Tensor) -> Tensor:
    """`r - 1 - log r` for `r = a / b`, exact near 1."""
    return deviance(ops.ones_like(b), (a - b) / b, ops.log(a) - ops.log(b))


def _relative(p: Tensor, log_p: Tensor, q: Tensor, log_q: Tensor) -> Tensor:
    """`p log(p / q) - p + q`: never negative, so a sum of them does not cancel."""
    far = ops.chain(p, log_p - log_q) + (q - p)
    far = ops.where((log_q == -math.inf) & (log_p > -math.inf), math.inf, far)
    return ops.where(abs(q - p) < 0.05 * p, deviance(p, q - p, log_q), far)


@register_kl(HalfNormal, HalfNormal)
def _normal_scales(p: Any, q: Any) -> Tensor:
    return _stretch(p.scale, q.scale) + 0.5 * ((p.scale - q.scale) / q.scale) ** 2


@register_kl(Normal, Normal)
@register_kl(LogNormal, LogNormal)
def _normal(p: Any, q: Any) -> Tensor:
    return _normal_scales(p, q) + 0.5 * ((p.loc - q.loc) / q.scale) ** 2


@register_kl(Cauchy, Cauchy)
@register_kl(HalfCauchy, HalfCauchy)
def _cauchy(p: Any, q: Any) -> Tensor:
    shift = p.loc - q.loc if isinstance(p, Cauchy) else 0
    return ops.log1p(((p.scale - q.scale) ** 2 + shift**2) / (4 * p.scale * q.scale))


@register_kl(Laplace, Laplace)
def _laplace(p: Laplace, q: Laplace) -> Tensor:
    t = ops.where(p.loc < q.loc, q.loc - p.loc, p.loc - q.loc) / p.scale
    shift = deviance(ops.ones_like(t), ops.expm1(-t), -t)
    return _stretch(p.scale, q.scale) + p.scale / q.scale * shift


def _extreme(ratio: Tensor, shift: Tensor) -> Tensor:
    """Between Gumbels whose scales are in `ratio`, with the first `shift` of the second's above."""
    tail = ops.expm1(special.gammaln(1 + ratio) - shift)
    return EULER * (ratio - 1) - ops.log(ratio) + shift + tail


@register_kl(Gumbel, Gumbel)
def _gumbel(p: Gumbel, q: Gumbel) -> Tensor:
    return _extreme(p.scale / q.scale, (p.loc - q.loc) / q.scale)


@register_kl(Weibull, Weibull)
def _weibull(p: Weibull, q: Weibull) -> Tensor:
    return _extreme(q.concentration / p.concentration, q.concentration * ops.log(q.scale / p.scale))


@register_kl(Uniform, Uniform)
def _uniform(p: Uniform, q: Uniform) -> Tensor:
    return ops.where(
        (p.low < q.low) | (p.high > q.high), math.inf, ops.log(q._width() / p._width())
    )


def _shapes(a: Tensor, b: Tensor) -> Tensor:
    """Between gammas of equal mean, with concentrations `a` and `b`."""
    return (a - b) * digamma_rest(a) - gammaln_rest(a) + gammaln_rest(b)


@register_kl(Gamma, Gamma)
@register_kl(Gamma, Exponential)
@register_kl(Exponential, Gamma)
@register_kl(Exponential, Exponential)
@register_kl(InverseGamma, InverseGamma)
def _gamma(p: Any, q: Any) -> Tensor:
    (*a, first), (*b, second) = p._given.values(), q._given.values()
    shape, other = (x[0] if x else ops.ones_like(first) for x in (a, b))
    return _shapes(shape, other) + other * _stretch(shape / first, other / second)


def _dirichlet_terms(a: Tensor, b: Tensor) -> Tensor:
    m, n = ops.sum(a, axis=-1, keepdims=True), ops.sum(b, axis=-1, keepdims=True)
    terms = _shapes(a, b) + b * _stretch(a / m, b / n)
    return ops.sum(terms, axis=-1) - _shapes(m, n)[..., 0]


@register_kl(Beta, Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    return _dirichlet_terms(p._pair(), q._pair())


@register_kl(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    return _dirichlet_terms(p.concentration, q.concentration)


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return _relative(p.rate, p.log_rate, q.rate, q.log_rate)


@register_kl(Bernoulli, Bernoulli)
def _bernoulli(p: Any, q: Any) -> Tensor:
    a, b = p._chances(), q._chances()
    return _relative(a.p, a.log_p, b.p, b.log_p) + _relative(a.q, a.log_q, b.q, b.log_q)


@register_kl(Categorical, Categorical)
def _categorical(p: Any, q: Any) -> Tensor:
    if p._size != q._size:
        raise ValueError(f"kl_divergence: p has {p._size} categories, but q has {q._size}")
    return ops.sum(_relative(*p._chances(), *q._chances()), axis=-1)


@register_kl(Binomial, Binomial)
@register_kl(Multinomial, Multinomial)
def _trials(p: Any, q: Any) -> Tensor:
    ops.check(p.total_count == q.total_count, NotImplementedError, str(_unknown(p, q, _COUNTS)))
    return ops.chain(p.total_count, (_bernoulli if isinstance(p, Binomial) else _categorical)(p, q))


_COUNTS = " with another total_count"


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normal(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    factor = q.scale_tril
    with tolerating_failures():
        change = linalg.solve_triangular(factor, p._factor() - q._factor(), lower=True)
    shift = q._whiten(factor, p._batched(p.loc, 1) + ops.zeros(p.event_shape) - q.loc)
    own = _stretch(linalg.diagonal(p.scale_tril), linalg.diagonal(factor))
    return ops.sum(own + 0.5 * shift * shift, axis=-1) + 0.5 * sum_last(change * change, 2)


@register_kl(VectorExponential, VectorExponential)
def _vector_exponential(p: VectorExponential, q: VectorExponential) -> Tensor:
    edges = invert(q.scale) @ p.scale
    slack = 1e-14 * (abs(invert(q.scale)) @ abs(p.scale))
    leaves = ops.any(edges < -slack, axis=(-2, -1)) | q._excludes(p.loc + 0 * p._mean())
    return ops.where(leaves, math.inf, -p._entropy() - q._log_prob(p._mean()))


@register_kl(LKJCholesky, LKJCholesky)
def _lkj(p: LKJCholesky, q: LKJCholesky) -> Tensor:
    powers = (p.concentration - q.concentration) * ops.sum(p._mean_logs(), axis=-1)
    return powers + p._log_normaliser() - q._log_normaliser()


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    if p.ndims != q.ndims:
        raise _unknown(p, q, " with another ndims")
    return sum_last(kl_divergence(p.base, q.base), p.ndims)
