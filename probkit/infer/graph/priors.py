"""Values of an unknown from its prior, which is truncated to its support."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops, random
from probkit.core.control import while_loop
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.infer.graph.sites import Site, draw
from probkit.infer.graph.trace import ModelGraph

_MOST_REJECTIONS = 10_000  # Enough for a support that holds a thousandth of the prior.
_SYMMETRIC = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)  # About `loc`.


def restricted_prior(site: Site) -> Any:
    """The site's prior, truncated where its support is a narrower interval."""
    prior, support = site.sampling_prior or site.prior, site.support
    if prior is None:
        raise ValueError(
            f"{site.name!r} has a flat prior, which cannot be drawn from; give it a prior, "
            "or a value in params"
        )
    if _covers(site) or support.event_ndims or not isinstance(prior, dist.Univariate):
        return prior
    return dist.Truncated(prior, support.low, support.high)


def _covers(site: Site) -> bool:
    """Whether the site's support is known to hold all of its prior."""
    support, own = site.support, getattr(site.sampling_prior or site.prior, "support", None)
    if site.own_support or own is None or own == support:
        return True
    if support.event_ndims or not (support.is_fixed and own.is_fixed):
        return False
    return bool(support.ends[0] <= own.ends[0] and own.ends[1] <= support.ends[1])


def _is_exchangeable(prior: Any) -> bool:
    return not prior.event_shape and prior.batch_shape[-1:] < (2,)


def cut_unevenly(model: ModelGraph, site: Site, moves: Callable[[Any], bool]) -> bool:
    """Whether the share of a prior that lies in its site's support changes with what `moves`."""
    prior, support = site.sampling_prior or site.prior, site.support
    if prior is None or _covers(site) or not moves([prior, support]):
        return False
    if _is_exchangeable(prior) and support in (dist.ordered, dist.positive_ordered):
        support = dist.real if support is dist.ordered else dist.positive  # All orders are alike.
    if support.event_ndims:  # A prior that ties its own entries, as an ICAR does, is not cut.
        return not prior.support.elements.event_ndims

    def holds(compare: np.ufunc, a: Any, b: Any) -> bool:
        first, second = model.settled([a, b])
        return a is b or (first is not None and second is not None and compare(first, second).all())

    sides = zip(
        (support.low, support.high), prior.support.elements.ends, (np.less_equal, np.greater_equal)
    )
    cuts = [x for x, own, beyond in sides if x is not None and not holds(beyond, x, own)]
    halved = (
        len(cuts) == 1 and isinstance(prior, _SYMMETRIC) and holds(np.equal, cuts[0], prior.loc)
    )
    return bool(cuts) and not halved


def draw_unknown(site: Site, seed: Seed) -> Tensor:
    """A value from the site's prior, given that it lies in the site's support."""
    prior, generator = restricted_prior(site), random.as_generator(seed)
    value = draw(prior, site.shape, generator)
    if _covers(site) or prior is not (site.sampling_prior or site.prior):
        return value
    if site.support is dist.sum_to_zero and isinstance(prior, dist.Normal):
        variances = ops.broadcast_to(prior.variance(), value.shape)
        excess, spread = (ops.sum(x, axis=-1, keepdims=True) for x in (value, variances))
        return value - excess * variances / spread
    if _is_exchangeable(prior):
        if site.support is dist.ordered:
            return ops.sort(value)
        if site.support is dist.positive_ordered:
            above = replace(site, support=dist.positive)
            return ops.sort(draw_unknown(above, generator))

    def inside(x: Tensor) -> Tensor:
        ok = site.support.contains(x)
        ok = ops.all(ok) if len(prior.event_shape) > site.support.event_ndims else ok
        return ops.reshape(ok, ok.shape + (1,) * (x.ndim - ok.ndim))

    def again(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        count, x = state
        return count + 1, ops.where(inside(x), x, draw(prior, site.shape, generator))

    # Independent entries never meet a tie, such as a fixed sum, however often they are drawn.
    loose = site.support.event_ndims and not prior.event_shape
    tied = loose and math.prod(site.support.bijector.inverse_shape(site.shape)) < value.size
    tries = 0 if tied else _MOST_REJECTIONS
    unfinished = lambda state: (state[0] < tries) & ~ops.all(inside(state[1]))
    value = while_loop(unfinished, again, (0, value))[1]
    name = site.name.replace("{", "{{").replace("}", "}}")
    message = f"draws from the prior of {name!r} hardly ever lie in its support; give it a value"
    ops.check(inside(value), ValueError, message)
    return value


def central_value(site: Site) -> Tensor:
    """The median of a prior on numbers, and the mean of any other."""
    prior = restricted_prior(site)
    return ops.broadcast_to(prior.mean() if prior.event_shape else prior.quantile(0.5), site.shape)
