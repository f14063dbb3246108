"""Gaussian processes: distributions of a function's values at some points."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self, Unpack

from probkit.core import linalg, ops, random, tree
from probkit.core.context import tolerating_failures
from probkit.core.derivatives import grad, jacobian
from probkit.core.dtypes import Shape, float64
from probkit.core.options import as_count
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike, as_tensor
from probkit.distributions.bijectors import Bijector
from probkit.distributions.distribution import Options
from probkit.distributions.elliptical import MultivariateNormal
from probkit.distributions.fisher import as_dicts
from probkit.distributions.kernels import Box, Kernel, as_points
from probkit.distributions.location_scale import Normal
from probkit.distributions.numerics import append_axes, apply, diagonal, identity, spread
from probkit.distributions.parametrised import Requirement
from probkit.distributions.process import Process
from probkit.distributions.supports import ProductSupport, Support, nonnegative, real, real_vector

_JITTER = 1e-8  # Of the variance, added to it. Without that a smooth kernel's matrix is singular.
_MOST_POINTS = 10_000  # Their covariance, its factor and the gradients of both take 4 GB.


class GaussianProcess(Process):
    """The values of a random function at `x`: numbers (n,), or points (n, d).

    They are normal, with the covariance `kernel(x)` and the mean `loc`, a number or (*batch, n).
    `noise` is the deviation of independent errors in them. A model's predictions at new `x` are
    conditioned on the fitted values.

    `basis=m` puts m waves along each dimension in place of the n values, at a cost of n m and not
    n³. It is an approximation, within a box that is `boundary` times as wide as `x`.

    >>> dist = pk.distributions
    >>> process = dist.GaussianProcess(dist.kernels.Matern12(1.0, 1 / np.log(2)), [0.0])
    >>> process.conditional([4.0], [1.0, 2.0]).mean().numpy().round(6)
    array([2., 1.])
    """

    constraints: ClassVar = {"x": real, "loc": real_vector, "noise": nonnegative}
    kernel: Kernel
    x: Tensor
    loc: Tensor

    _settings = ("basis", "boundary")

    def __init__(
        self,
        kernel: Kernel,
        x: TensorLike,
        *,
        basis: int | Sequence[int] | None = None,
        boundary: float = 1.5,
        loc: TensorLike = 0.0,
        noise: TensorLike = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(
                f"GaussianProcess needs a kernel, as from dist.kernels.RBF, not {kernel!r:.60}"
            )
        x = self._accept("x", x)
        count, dimensions = as_points(x).shape
        counts = basis if isinstance(basis, tuple | list) else [basis] * dimensions
        self.basis = None if basis is None else tuple(as_count("basis", m) for m in counts)
        self.boundary = float(boundary)
        if len(counts) != dimensions:
            raise ValueError(
                f"GaussianProcess: basis needs a count for each of {dimensions} dimensions"
            )
        if not self.boundary > 1:
            raise ValueError(f"GaussianProcess: boundary must be above 1, but is {boundary}")
        if basis is None:
            _refuse_many(count, "give basis=, such as 40")
        given = {"kernel": kernel, "x": x, "loc": loc} | ({} if noise is None else {"noise": noise})
        super().__init__(given, **options)

    def _split_shape(self, name: str, part: Any) -> tuple[Shape, Shape]:
        if name == "x":
            return (), part.shape
        if name != "loc":
            return super()._split_shape(name, part)
        if part.shape[-1:] not in ((), (1,), self.event_shape):
            raise ValueError(
                f"GaussianProcess: loc has length {part.shape[-1]}, but x has {len(self.x)} points"
            )
        return part.shape[:-1], part.shape[-1:]

    def _is_count(self, name: str) -> bool:
        return name == "x"  # Like a count, it has no Fisher information and sets no dtype.

    def _expand(self, batch: Shape) -> Self:
        return super()._expand(batch)._replace(x=self.x)  # The batch shares its points.

    def _validity(self, *, only_concrete: bool = False) -> Tensor | None:
        own = super()._validity(only_concrete=only_concrete)
        inner = None if only_concrete else self.kernel._all_valid()
        return own if inner is None else inner if own is None else own & inner

    def _relations(self) -> Iterator[Requirement]:
        if self.basis:
            low, high = self._extremes()
            yield "x", self.x, ops.all(low < high), "varied in each dimension, to have a basis"

    @property
    def event_shape(self) -> Shape:
        return self.x.shape[:1]

    @property
    def support(self) -> Support:
        return real_vector if self.basis and "noise" in self._given else _Whitened(self)

    def conditional(
        self, value: TensorLike, x: TensorLike, *, loc: TensorLike = None
    ) -> MultivariateNormal:
        """The distribution at the points `x`, noise included, given the `value` at its own.

        `loc` is the mean at those points, which is needed if it varies from point to point.
        """
        d, value, _ = self._with_value("conditional", value)
        if loc is None and d.loc.shape[-1:] not in ((), (1,)):
            raise ValueError("conditional needs loc=, the mean at the new points")
        new = d._replace(x=ops.astype(x, float64), loc=d.loc if loc is None else as_tensor(loc))
        return d._given_white(_solve(d.factor(), value - d.loc), new)

    # A value is `loc + factor() @ w` for standard normal w, or that of the basis' `expansion()`.

    def _extremes(self) -> tuple[Tensor, Tensor]:
        points = as_points(self.x)
        return ops.min(points, axis=0), ops.max(points, axis=0)

    def expansion(self, x: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Internal: the waves (n, m) at `x` or its own points, and their deviations (*batch, m)."""
        low, high = self._extremes()
        margin = (self.boundary - 1) / 2 * (high - low)
        box = Box(low - margin, high + margin, self.basis or ())
        return self.kernel._expansion(as_points(self.x) if x is None else box.holding(x), box)

    def lost_variance(self) -> Tensor:
        """Internal: the share of the kernel's variance at `x` that the basis lacks, at worst."""
        kept = ops.mean(ops.sum(self._features() ** 2, axis=-1), axis=-1)
        return ops.max(1 - kept / self._kernel_variance())

    def _between(self, x: Tensor | None = None, y: Tensor | None = None) -> Tensor:
        """The function's covariances, where None stands for its own points."""
        if not self.basis:
            return self.kernel(self.x if x is None else x, self.x if y is None else y)
        (left, deviations), right = self.expansion(x), self.expansion(y)[0]
        return (left * deviations[..., None, :] ** 2) @ right.T

    def _kernel_variance(self) -> Tensor:
        return self.kernel(as_points(self.x)[:1])[..., 0, 0]

    def _nugget(self) -> Tensor:
        """The variance that each value has to itself."""
        return _JITTER * self._kernel_variance() + self._given.get("noise", 0.0) ** 2

    def _factorised(self, covariance: Tensor, noisy: bool = True) -> Tensor:
        _refuse_many(covariance.shape[-1], "take fewer at once, or make it a prior with basis=")
        own = self._nugget() if noisy else _JITTER * self._kernel_variance()
        nugget = append_axes(own, 2) * identity(covariance.shape[-1], covariance)
        with tolerating_failures():
            return linalg.cholesky(covariance + nugget)

    def factor(self) -> Tensor:
        """Internal: the Cholesky factor of the values' covariance."""
        return self._factorised(self._between())

    def root(self) -> Tensor:
        """Internal: the matrix that makes its values, less `loc`, from standard normal numbers."""
        return self._features() if self.basis else self.factor()

    def _given_white(
        self, white: Tensor, new: GaussianProcess, noisy: bool = True
    ) -> MultivariateNormal:
        with tolerating_failures():
            shared = linalg.solve_triangular(self.factor(), self._between(None, new.x), lower=True)
        rest = self._factorised(self._between(new.x, new.x) - shared.mT @ shared, noisy)
        mean = new.loc + apply(shared.mT, white)
        return MultivariateNormal(mean, scale_tril=rest, validate_args=False)

    def around_draw(self, value: Tensor, new: GaussianProcess, key: Tensor) -> MultivariateNormal:
        """Internal: `conditional` in two stages, as noise around a function that `key` draws."""
        white = _solve(self.factor(), value - self.loc)
        function = _draw(self._given_white(white, new, noisy=False), key)
        noise = append_axes(ops.sqrt(self._nugget()), 2) * identity(len(new.x), function)
        return MultivariateNormal(function, scale_tril=noise, validate_args=False)

    def extended(self, free: Tensor, new: GaussianProcess, key: Tensor | None) -> Tensor:
        """Internal: values at the points of `new`, given the real numbers behind its own.

        They are drawn by `key`, or with none are their mean.
        """
        if not self.support.is_white:
            return _draw(self.conditional(free, new.x, loc=new.loc), key)
        if not self.basis:
            return _draw(self._given_white(free, new), key)
        waves, deviations = self.expansion(new.x)
        return new.loc + apply(waves, deviations * free)

    def _normal(self) -> MultivariateNormal:
        loc = spread(self.loc, self.event_shape)
        law = MultivariateNormal(loc, scale_tril=self.factor(), validate_args=False)
        return law._replace(_checked=True)

    def _excludes(self, x: Tensor) -> Tensor:
        return ops.any(ops.isinf(x), axis=-1)

    def _log_prob(self, x: Tensor) -> Tensor:
        if not self.basis:
            return self._normal().log_prob(x)
        # By Bayes' rule at the likeliest weights, which takes no matrix of n by n.
        features, nugget = self._features(), append_axes(self._nugget(), 1)
        precision = features.mT @ features / nugget[..., None] + identity(features.shape[-1], x)
        with tolerating_failures():
            root = linalg.cholesky(precision)
            pull = _solve(root, apply(features.mT, x - self.loc) / nugget)
            weights = linalg.solve_triangular(root.mT, pull[..., None], lower=False)[..., 0]
        errors = Normal(self.loc + apply(features, weights), ops.sqrt(nugget), validate_args=False)
        prior = weights * weights / 2 + ops.log(diagonal(root))
        return ops.sum(errors.log_prob(x), axis=-1) - ops.sum(prior, axis=-1)

    def _features(self) -> Tensor:
        waves, deviations = self.expansion()
        return waves * deviations[..., None, :]

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        z = self._noise(random.normal, shape, seed, self.event_shape)
        if not self.basis:
            return self.loc + apply(self.factor(), z)
        waves, deviations = self.expansion()
        weights = deviations * self._noise(random.normal, shape, seed, waves.shape[1:])
        return self.loc + apply(waves, weights) + append_axes(ops.sqrt(self._nugget()), 1) * z

    def _mean(self) -> Tensor:
        return self.loc

    _mode = _mean

    def _variance(self) -> Tensor:
        if self.basis:
            return ops.sum(self._features() ** 2, axis=-1) + append_axes(self._nugget(), 1)
        return append_axes(self._kernel_variance() + self._nugget(), 1)

    def _covariance(self) -> Tensor:
        own = self._between()
        return own + append_axes(self._nugget(), 2) * identity(own.shape[-1], own)

    def _entropy(self) -> Tensor:
        return self._normal().entropy()

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        """Scores in forward mode, since the usual copy for each draw would factorise its own."""
        d, rank = self._expand(self.batch_shape), len(self.batch_shape)
        x = ops.stop_gradient(d.sample(draws, seed=seed))
        density = lambda law, x: law.log_prob(x) / draws**0.5
        leaves, structure = tree.flatten(
            {k: d._given[k] for k in d._given if k not in ("x", "loc")}
        )

        def scores(i: int, leaf: Tensor) -> Tensor:
            def moved(shift: Tensor) -> Tensor:
                parts = structure.unflatten([*leaves[:i], leaf + shift, *leaves[i + 1 :]])
                return density(d._replace(**parts), x)

            return jacobian(moved)(ops.zeros(leaf.shape[rank:], device=x.device))

        slope = -grad(lambda x: ops.sum(density(d, x)))(x)
        loc = slope if d.loc.shape[-1] > 1 else ops.sum(slope, axis=-1, keepdims=True)
        roots = structure.unflatten([scores(i, leaf) for i, leaf in enumerate(leaves)])
        return as_dicts(d._replace(loc=loc, **roots))


def _refuse_many(count: int, cure: str) -> None:
    if count > _MOST_POINTS:
        raise ValueError(
            f"GaussianProcess factorises the covariance of at most {_MOST_POINTS:,} points, not "
            f"{count:,}; {cure}"
        )


def _solve(factor: Tensor, x: Tensor) -> Tensor:
    with tolerating_failures():
        return linalg.solve_triangular(factor, x[..., None], lower=True)[..., 0]


def _draw(law: MultivariateNormal, key: Tensor | None) -> Tensor:
    return law.loc if key is None else law.sample(seed=key)


class _Colouring(Bijector):
    """From standard normal numbers to a process's values. A basis has fewer of those numbers."""

    input_ndims = event_ndims = 1
    process: GaussianProcess

    def __init__(self, process: GaussianProcess) -> None:
        super().__init__(process=process)

    def forward(self, u: TensorLike) -> Tensor:
        d, u = self.process._read("sample", float64), as_tensor(u)
        if d.basis:
            waves, deviations = d.expansion()
            values = apply(waves, deviations * u)
        else:  # The zeros show a model's analysis that the values run over the rows of x.
            values = apply(d.factor(), u) + 0 * as_points(d.x)[:, 0]
        return d._finish(d.loc + values, float64, 1)

    def inverse(self, x: TensorLike) -> Tensor:
        d = self.process._read("sample", float64)
        x = as_tensor(x) - d.loc
        return apply(linalg.pinv(d._features()), x) if d.basis else _solve(d.factor(), x)

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        if self.process.basis:
            raise TypeError(
                "a GaussianProcess with basis= is made of fewer numbers than it has values"
            )
        logs = ops.log(diagonal(self.process.factor()))
        return spread(ops.sum(logs, axis=-1), as_tensor(u).shape[:-1])

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], len(self.process.x))

    def inverse_shape(self, shape: Shape) -> Shape:
        process = self.process
        return (*shape[:-1], process.expansion()[0].shape[1]) if process.basis else tuple(shape)


class _Whitened(ProductSupport):
    """Any vector, reached by the map that makes one process's values standard normal."""

    is_white = True

    def __init__(self, process: GaussianProcess) -> None:
        super().__init__(real, 1)
        self._process, self.is_fixed = process, False

    @property
    def bijector(self) -> Bijector:
        return _Colouring(self._process)
