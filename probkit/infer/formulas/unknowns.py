"""A regression's unknowns: held in well-conditioned forms, and reported in the usual ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops, random
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.infer.formulas.design import Design, on
from probkit.infer.graph.recorder import Recorder
from probkit.infer.graph.sites import Site, draw

_WIDTH = 2.5  # Of a default prior, in standard deviations of the response on the link's scale.


class Coefficients:
    """One site of coefficients on a design's orthogonal columns, shown by its own columns.

    Each name stands between the two parts of `label`. `level` and `spread` are typical of the
    linear predictor, and scale the default priors.
    """

    bounds, holds_no_tensor = (-math.inf, math.inf), True

    def __init__(
        self, design: Design, label: tuple[str, str], start: np.ndarray, level: float, spread: float
    ) -> None:
        self.design, self.start, self.level, self.spread = design, start, level, spread
        self.names = tuple(name.join(label) for name in design.names)
        self.site = "(coefficients)".join(label)

    def show(self, value: Tensor) -> Tensor:
        return self.design.coefficients(value)

    def restore(self, shown: Tensor) -> Tensor:
        return self.design.coordinates(shown)

    def declare(self, m: Recorder, priors: Mapping[str, Any], widen: bool) -> Tensor:
        """The site's value. `widen` lets default priors allow for collinear columns."""
        given = {j: priors[name] for j, name in enumerate(self.names) if name in priors}
        site = Site(self.site, None, dist.real, (len(self.names),), init=self.start, view=self)
        site.prior = _CoefficientPrior(self.design, given, None) if given else None
        site.sampling_prior = self._default_prior(given, self.design.reaches * widen)
        return m.declare(site)

    def _default_prior(self, given: dict[int, Any], reaches: np.ndarray) -> _CoefficientPrior:
        design, loc = self.design, np.zeros(len(self.names))
        # Nearly collinear columns, such as a year and its square, need large coefficients.
        if design.names[0] != "Intercept":
            widths = np.maximum(_WIDTH / design.sizes, reaches)
            scale = math.hypot(self.level, self.spread) * widths
            return _CoefficientPrior(design, given, (loc, scale))
        loc[0], widths = self.level, np.maximum(_WIDTH / design.moments[1][1:], reaches[1:])
        scale = self.spread * np.r_[_WIDTH, widths]
        return _CoefficientPrior(design, given, (loc, scale), 0 not in given)


@dataclass
class _CoefficientPrior:
    """Independent priors on a design's coefficients: those `given`, or else `normal`.

    If `centred`, the intercept's is on the predictor's mean.
    """

    design: Design
    given: dict[int, Any]
    normal: tuple[np.ndarray, np.ndarray] | None
    centred: bool = False
    batch_shape = ()

    @property
    def event_shape(self) -> tuple[int]:
        return (len(self.design.kept),)

    def log_prob(self, value: Tensor) -> Tensor:
        entries = self.design.coefficients(value)
        terms = [law.log_prob(entries[j]) for j, law in self.given.items()]
        if self.centred:
            entries = ops.concat([(on(self.design.constant, value) @ value)[None], entries[1:]])
        rest = np.delete(np.arange(len(entries)), list(self.given))
        if self.normal is not None and rest.size:
            law = dist.Normal(*[on(x[rest], value) for x in self.normal])
            terms.append(ops.sum(law.log_prob(entries[rest] if self.given else entries)))
        return sum(terms[1:], terms[0])

    def sample(self, shape: tuple[int, ...], *, seed: Seed) -> Tensor:
        assert self.normal is not None and not shape
        generator = random.as_generator(seed)
        entries = dist.Normal(*self.normal).sample(seed=generator)
        for j, law in self.given.items():
            entries = entries.at[j].set(draw(law, (), generator))
        if self.centred:
            entries = entries.at[0].add(-on(self.design.moments[0][1:], entries) @ entries[1:])
        return self.design.coordinates(entries)


def bounded(
    m: Recorder,
    name: str,
    priors: Mapping[str, Any],
    default: Any,
    start: Any,
    ends: tuple[float, float] = (0.0, math.inf),
    **marks: Any,
) -> Tensor:
    """An unknown between `ends`, with its prior among `priors`, or for sampling `default`."""
    support, prior = (
        dist.positive if ends[1] == math.inf else dist.interval(*ends),
        priors.get(name),
    )
    if prior is None:
        return m.declare(Site(name, None, support, (), init=start, sampling_prior=default, **marks))
    own = tuple(map(float, prior.support.ends))
    shared = max(own[0], ends[0]), min(own[1], ends[1])
    support = (
        prior.support if shared == own else support if shared == ends else dist.interval(*shared)
    )
    if not support.contains(start):
        start = support.bijector.forward(ops.zeros(()))
    return m.declare(Site(name, prior, support, (), init=start, **marks))


def cutpoints(m: Recorder, levels: Sequence[Any], start: np.ndarray, shift: Tensor) -> Tensor:
    """The cuts between ordered levels, for centred columns. They are shown with `shift` added."""
    names = tuple(f"(cut {a} | {b})" for a, b in itertools.pairwise(levels))
    free = dist.Normal(dist.ordered.bijector.inverse(start), np.r_[_WIDTH, np.ones(len(start) - 1)])
    site = Site("(cuts)", None, dist.ordered, start.shape, init=start, view=_Shifted(names, shift))
    site.sampling_prior = dist.Transformed(dist.Independent(free), dist.ordered.bijector)
    return m.declare(site)


@dataclass
class _Shifted:
    names: tuple[str, ...]
    shift: Tensor
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def show(self, value: Tensor) -> Tensor:
        return value + self.shift

    def restore(self, shown: Tensor) -> Tensor:
        return shown - self.shift
