"""Normal approximations to a posterior, in the unconstrained space.

Variational inference here averages the ELBO over a fixed set of draws, which makes it an ordinary
smooth objective, with no learning rate to tune (Giordano, Ingram and Broderick, 2024; Burroni,
Domke and Sheldon, 2024). Fresh draws then test whether the answer depended on that set.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops, random
from probkit.core.context import eagerly
from probkit.core.control import scan
from probkit.core.derivatives import value_and_grad
from probkit.core.options import as_count
from probkit.core.progress import progress_bar
from probkit.core.structure.replay import take
from probkit.core.tensor import Tensor
from probkit.core.tracing import Spec
from probkit.infer.graph.cuts import RowCut
from probkit.infer.graph.programs import Function, ModelProgram
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.values import no_finite_start
from probkit.infer.messages import listed
from probkit.infer.sampling.blocks import in_blocks
from probkit.infer.sampling.modes import PathMixture, mixture_draws
from probkit.infer.sampling.pathfinder import FOR_DRAWS, survey
from probkit.infer.sampling.starts import Jitter
from probkit.infer.sampling.targets import Whole, density_program

FAMILIES = {"full_rank": "full-rank", "mean_field": "mean-field", "pathfinder": "Pathfinder"}
_LARGEST_FULL_RANK = 2000  # Its 2 million parameters, times L-BFGS's history, take 0.5 GB.
_FEWEST_PAIRS = 16
_PROPOSALS = 4  # For each draw that Pathfinder keeps, as in Stan.
_ROUNDS = 6  # Each has four times the draws of the last.
_MOST_NOISE = 2**25  # Entries of the fixed draws: 256 MB.


class NormalGuide(NamedTuple):
    """The law of `mean + factor @ z`, for a standard normal z. A diagonal factor is a vector."""

    mean: np.ndarray
    factor: np.ndarray

    def spread(self, noise: np.ndarray) -> np.ndarray:
        """The factor times each row."""
        return noise * self.factor if self.factor.ndim == 1 else noise @ self.factor.T

    def whiten(self, gradients: np.ndarray) -> np.ndarray:
        """The factor's transpose times each row."""
        return gradients * self.factor if self.factor.ndim == 1 else gradients @ self.factor

    def moved(self, change: np.ndarray) -> NormalGuide:
        """This normal after a shift, log scales, and then any entries below the diagonal."""
        size = len(self.mean)
        shift, scale, below = change[:size], np.exp(change[size : 2 * size]), change[2 * size :]
        if self.factor.ndim == 1:
            return NormalGuide(self.mean + self.spread(shift), self.factor * scale)
        triangle = np.diag(scale)
        triangle[np.tri(size, k=-1, dtype=bool)] = below
        return NormalGuide(self.mean + self.spread(shift), self.factor @ triangle)


class Elsewhere(NamedTuple):
    """Rows that a graph does not hold: their `log_likelihoods`, and a normal to `start` from."""

    log_likelihoods: Callable[[np.ndarray, bool], list[np.ndarray]]
    start: NormalGuide


def _prior_program(model: ModelGraph) -> ModelProgram:
    prior = lambda run: [run.log_prior() + run.log_jacobian()]
    return ModelProgram(lambda vector: prior(model.run(vector)), model.vector)


def _at_points(density: Function, *args: Tensor) -> Any:
    one = value_and_grad(lambda *own: density(*own)[0])
    return scan(lambda _, own: (None, one(*own)), None, args)[1]


def _minibatches(model: ModelGraph, size: int) -> tuple[int, ModelProgram]:
    """The number of rows, and the log density with weights on the `size` rows that it is given."""
    sets = [rows.sites for rows in structure_of(model).row_sets]

    def by_row(vector: Tensor) -> list[Tensor]:
        run = model.run(vector)
        return [run.pointwise(sets), run.log_prior() + run.log_jacobian()]

    def density(vector: Tensor, rows: Tensor, weights: Tensor) -> list[Tensor]:
        terms, rest = cut(vector, size, lambda key, replay: take(replay(key[0]), key[1], rows))
        return [ops.sum(ops.chain(weights, ops.astype(terms, float))) + rest]

    cut = RowCut(ModelProgram(by_row, model.vector))
    like = [Spec((size,), np.dtype(kind), model.device) for kind in (np.int64, float)]
    return cut.rows, ModelProgram(density, model.vector, *like)


class _Elbo:
    """A model's ELBO, averaged over pairs of opposite draws that stay fixed until `redraw`.

    With minibatches each pair has rows of its own, and the pairs cover every row equally often.
    """

    def __init__(
        self,
        model: ModelGraph,
        batch_size: int | None,
        stream: random.Generator,
        elsewhere: Elsewhere | None,
    ) -> None:
        self._elsewhere = elsewhere
        self.size, self._batch_size, self._stream = model.layout.size, batch_size, stream
        if batch_size:
            self._length, program = _minibatches(model, batch_size)
        else:
            program = _prior_program(model) if elsewhere else density_program(model)
        self._at_points = in_blocks(program.compiled(_at_points, patient=False))

    def redraw(self, pairs: int) -> int:
        """Take at least `pairs` new pairs, with exactly the moments that they should have."""
        self._batches: list[np.ndarray] = []
        if self._batch_size:
            batches = math.ceil(self._length / self._batch_size)
            passes, slots = math.ceil(pairs / batches), batches * self._batch_size
            orders = [random.permutation(slots, seed=self._stream).numpy() for _ in range(passes)]
            rows, pairs = np.reshape(orders, (-1, self._batch_size)), passes * batches
            self._batches = [rows % self._length, (rows < self._length) * float(batches)]
        noise = random.normal((pairs, self.size), seed=self._stream).numpy()
        if pairs >= 2 * self.size:
            self.noise = np.linalg.qr(noise).Q * math.sqrt(pairs)
        else:
            self.noise = noise / np.sqrt(np.mean(noise**2, axis=0))
        return pairs

    def _at(self, points: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean log density of one point from each pair, and the gradients."""
        values, gradients = self._at_points(points, *self._batches)
        if self._elsewhere:
            rest = self._elsewhere.log_likelihoods(points, True)
            values, gradients = values + rest[0], gradients + rest[1]
        return float(values.mean()), gradients

    def loss(self, base: NormalGuide, change: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the ELBO of `base.moved(change)`, up to a constant, and its pathwise gradient."""
        normal, log_scale = base.moved(change), change[self.size : 2 * self.size]
        offsets = normal.spread(self.noise)
        (above, up), (below, down) = (self._at(normal.mean + s * offsets) for s in (1, -1))
        shift = base.whiten((up + down).mean(axis=0) / 2)
        slopes = base.whiten(up - down) / (2 * len(offsets))
        parts = [shift, np.sum(slopes * self.noise, axis=0) * np.exp(log_scale) + 1]
        if base.factor.ndim == 2:
            parts.append((slopes.T @ self.noise)[np.tri(self.size, k=-1, dtype=bool)])
        return -(above + below) / 2 - log_scale.sum(), -np.concatenate(parts)

    def unchanged(self, base: NormalGuide) -> np.ndarray:
        """The change that leaves `base` as it is."""
        return np.zeros(2 * self.size + (base.factor.ndim == 2) * self.size * (self.size - 1) // 2)

    def narrowed(self, normal: NormalGuide) -> NormalGuide | None:
        """`normal`, shrunk until the density is finite at all its draws; None if it never is."""
        for _ in range(12):
            value, gradient = self.loss(normal, self.unchanged(normal))
            if np.isfinite(value) and np.isfinite(gradient).all():
                return normal
            normal = normal._replace(factor=normal.factor / 4)
        return None


def _improve(
    elbo: _Elbo, normal: NormalGuide, tol: float, restarts: int = 20
) -> tuple[NormalGuide, float, bool]:
    """The best normal for the present draws, the ELBO that it gains, and whether it was reached."""
    from probkit.optim.solvers.quasi_newton import descend
    from probkit.optim.solvers.running import on_numpy

    gained = 0.0
    for restart in range(restarts):  # Each is in coordinates that the last one has made rounder.
        start = elbo.unchanged(normal)
        problem, units = on_numpy(partial(elbo.loss, normal), tol=tol / 1000), np.ones(len(start))
        with np.errstate(all="ignore"):
            search, finished = descend(problem, problem.start(start), units, 25 + 10 * restart)
        normal, gained = normal.moved(search.here.x), gained + search.gained
        if not np.abs(normal.factor).max() < 1e30:
            break
        if finished and search.gained < tol:
            return normal, gained, True
    return normal, gained, False


def nearest_normal(
    model: ModelGraph,
    family: str,
    batch_size: int | None,
    stream: random.Generator,
    init: Mapping[str, Any] | None,
    tol: float,
    progress: bool,
    elsewhere: Elsewhere | None = None,
) -> tuple[NormalGuide, bool]:
    """The normal that maximises the ELBO, and whether it converged. See `Model.variational`."""
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {listed(FAMILIES)}, not {family!r}")
    if not tol > 0:
        raise ValueError(f"tol must be positive, but is {tol}")
    size = model.layout.size
    if family == "full_rank" and size > _LARGEST_FULL_RANK:
        raise ValueError(
            f"a full-rank normal over {size:,} unknowns has {size * (size + 3) // 2:,} parameters; "
            "use family='mean_field', or sample()"
        )
    if elsewhere:
        batch_size = None  # Each pass reads every row anyway.
    elif batch_size is not None:
        batch_size, structure = as_count("batch_size", batch_size), structure_of(model)
        structure.require_independent("batch_size")
        # Each batch draws every unknown, so smaller ones would cost rows times unknowns in all.
        batch_size = max(batch_size, size)
        batch_size = batch_size if batch_size < sum(r.length for r in structure.row_sets) else None

    with eagerly(), np.errstate(all="ignore"):
        starts, density = Jitter(model, init), log_densities(model)
        elbo = _Elbo(model, batch_size, stream, elsewhere)
        elbo.redraw(_FEWEST_PAIRS)
        vectors = (x for group in ([starts.centre], starts.candidates(stream)) for x in group)
        finite = (x for x in vectors if np.isfinite(density(x[None])))
        tries = (
            [elsewhere.start] if elsewhere else (NormalGuide(x, np.full(size, 0.1)) for x in finite)
        )
        normal = next(filter(None, map(elbo.narrowed, tries)), None)
        if normal is None:
            raise no_finite_start(model, starts.centre)
        with progress_bar(_ROUNDS, "variational inference", progress) as bar:
            return _search(elbo, normal, family, tol * size, bar)


def _search(
    elbo: _Elbo, normal: NormalGuide, family: str, tol: float, bar: Any
) -> tuple[NormalGuide, bool]:
    """Rounds of ever more draws, until one finds the last one's answer good enough."""
    normal, _, _ = _improve(elbo, normal, tol)  # A diagonal is cheap, and finds the scales.
    if family == "full_rank":
        normal = normal._replace(factor=np.diag(normal.factor))
    # Twice as many pairs as unknowns let their whole covariance be matched.
    pairs = 2 * max(elbo.size if family == "full_rank" else min(elbo.size, 64), _FEWEST_PAIRS)
    before = math.inf
    for turn in range(_ROUNDS):
        if turn > 1 and pairs * elbo.size > _MOST_NOISE:
            break
        pairs = 4 * elbo.redraw(pairs)
        if (start := elbo.narrowed(normal)) is None:
            break
        normal, gained, reached = _improve(elbo, start, tol, 4 if turn else 20)
        bar.update(1)
        if reached and turn and gained < tol:
            return normal, True
        if not reached or (turn > 1 and gained > max(10 * tol, before / 2)):
            break  # More draws are not helping.
        before = gained
    return normal, False


def pathfinder_draws(
    model: ModelGraph,
    batch_size: int | None,
    stream: random.Generator,
    init: Mapping[str, Any] | None,
    count: int,
) -> PathMixture:
    """Draws from multi-path Pathfinder's normals, of which `count` are to be resampled."""
    if batch_size is not None:
        raise ValueError("Pathfinder uses all the rows at each step, so it takes no batch_size")
    with eagerly(), np.errstate(all="ignore"):
        starts = Jitter(model, init)
        surface = Whole(model, reparameterize=False).kernel(max_depth=1).surface()
        paths = survey(surface, partial(starts.points, surface, stream), stream, FOR_DRAWS)
        return mixture_draws(surface, paths, _PROPOSALS * count, stream)


def _value(density: Function, vector: Tensor) -> Tensor:
    return density(vector)[0]


def log_densities(model: ModelGraph, elsewhere: Any = None) -> Callable[[np.ndarray], np.ndarray]:
    """A function that gives the model's log density at each row of a matrix.

    `elsewhere` gives the log likelihoods, if the graph does not hold the rows.
    """
    program = _prior_program(model) if elsewhere else density_program(model)
    one = program.compiled(_value, patient=False)
    return lambda xs: np.array([*map(one, xs)]) + (elsewhere(xs, False)[0] if elsewhere else 0)
