"""What a model observes, by content: likelihoods can be compared only if that is the same."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from probkit.core.ops.lookup import gather_p
from probkit.distributions.cox import RelativeHazard
from probkit.distributions.distribution import Distribution
from probkit.infer.data.tall import sum_of
from probkit.infer.graph.evaluation import evaluate
from probkit.infer.graph.sites import Observation
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import counted, warn

_WORD = 2**64
_MIXER = np.uint64(0xBF58476D1CE4E5B9)  # From SplitMix64 (Steele, Lea and Flood, 2014).
_USUAL = {"responses": np.nan, "weights": 1.0, "trials": 1.0, "censoring": 0.0}


def is_cox(model: ModelGraph) -> bool:
    """Whether the model leaves its baseline hazard open."""
    sites = model.sites.observations.values()
    return any(isinstance(site.uncensored, RelativeHazard) for site in sites)


def observed_unknowns(model: ModelGraph) -> list[str]:
    """The sites whose values are made of unknowns alone, as Stan's `u ~ ...` is: no data."""
    slicer, sites = model.slicer, model.sites.observations
    unknowns = {site.value for site in model.sites.sites.values()}

    def is_one(value: Any) -> bool:
        made = slicer.upstream([value], lambda x: x in unknowns or x not in model.moving)
        nodes = [slicer.nodes[x] for x in (made & model.moving) - unknowns]
        return all(
            model.moving.issuperset(inputs[:1] if primitive is gather_p else inputs)
            for primitive, inputs, *_ in nodes
        )

    return [
        name for name, site in sites.items() if site.value in model.moving and is_one(site.value)
    ]


class Tally(NamedTuple):
    """The number of observations, the total of their weights, and that of their magnitudes."""

    observations: int
    weight: float
    total: float


def tally(model: ModelGraph) -> Tally:
    """Observations are the values with a density and a weight; a lone series counts its steps."""
    model = model.written
    sites = model.sites.observations.values()
    each = _counted(model).values()
    count, weight = sum(n for n, _ in each), sum((w for _, w in each), 0.0)
    values = [x for x in model.settled(site.value for site in sites) if x is not None]
    if not sites:
        weight = count = max([model.data.length, *[x.size for x in model.sites.factors.values()]])
    return Tally(count, weight, sum(map(_magnitude, values), 0.0))


def _counted(model: ModelGraph) -> dict[str, tuple[int, float]]:
    """Each site's number of observations, and their weight."""
    sites, found = model.sites.observations.values(), {}
    for site, weights in zip(sites, model.settled(site.weights for site in sites)):
        own = np.asarray(1 if weights is None else weights)
        repeats = math.prod(_counted_shape(site)) // max(own.size, 1)
        found[site.name] = repeats * int(np.count_nonzero(own)), repeats * float(own.sum())
    return found


def entry_weights(model: ModelGraph, whole: float) -> dict[str, float]:
    """The weight of all the entries of each site, in rows whose `Tally` has the weight `whole`."""
    found, sites = _counted(model.written), model.written.sites.observations
    scale = whole / (sum(weight for _, weight in found.values()) or 1)  # They may be a sample.
    entries = lambda site: math.prod(site.shape[len(_counted_shape(site)) :])
    return {name: scale * weight * entries(sites[name]) for name, (_, weight) in found.items()}


def _magnitude(x: np.ndarray) -> float:
    return sum_of(lambda some: np.fmax(abs(some), 0), np.atleast_1d(x))  # `fmax` drops NaN.


def flags(model: ModelGraph) -> dict[str, np.ndarray]:
    """A formula's events, censored rows and weights, by row."""
    columns = model.data.columns if model.definition.recipe else {}
    found = {key: columns[key].numpy() for key in ("left", "right", "weights") if key in columns}
    if sides := [found[side] for side in ("left", "right") if side in found]:
        found["events"] = ~np.logical_or.reduce(sides)
    return found


def flag_counts(model: ModelGraph) -> dict[str, float]:
    """The totals of its `flags`, which show one that was meant otherwise."""
    return {key: float(x.sum()) for key, x in flags(model).items()}


def flag_notes(counts: Mapping[str, float]) -> list[str]:
    """What a summary says of the `flag_counts`."""
    notes = []
    if sides := [side for side in ("left", "right") if side in counts]:
        censored = [f"{counted(int(counts[side]), 'row')} {side}-censored" for side in sides]
        notes.append(f"{counted(int(counts['events']), 'event')}; {'; '.join(censored)}.")
    if "weights" in counts:
        total = float(f"{counts['weights']:.9g}")
        notes.append(f"The weights total {total:,.12g}, and count as that many rows.")
    return notes


def tallies(
    model: ModelGraph, groups: Sequence[np.ndarray], lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `tally`, for groups of the rows that all sites run over, from tables of some `lengths`."""
    sizes, rows = np.array([*map(len, groups)]), np.concatenate(groups)
    sites, starts = model.sites.observations.values(), np.cumsum(sizes) - sizes
    summed = lambda x: np.add.reduceat(x.reshape(len(x), -1).sum(axis=1)[rows], starts)
    counts, totals = np.zeros(len(sizes), int), np.zeros(len(sizes))
    for site in sites:
        weights, value = model.settled([site.weights, site.value])
        if weights is None:
            counts += sizes * math.prod(site.batch_shape[1:])
        else:
            counts += summed(np.broadcast_to(weights != 0, site.batch_shape))
        totals += 0 if value is None else summed(np.fmax(abs(value), 0))
    width = max((math.prod(x.shape[1:]) for x in model.sites.factors.values()), default=0)
    return counts if sites else np.maximum(lengths, sizes * width), totals


def _counted_shape(site: Observation) -> tuple[int, ...]:
    return site.batch_shape or site.shape[:1]


class Digest(NamedTuple):
    """Sums of hashes of the observed values, so that those of shards add up.

    `parts` has one for each aspect of them, in which their order does not count. `ordered` has all
    aspects, by position. `dropped` stands for the rows of the table that were left out.
    """

    length: int
    parts: dict[str, int]
    ordered: int
    counts: bool
    dropped: str

    def then(self, other: Digest) -> Digest:
        """The digest of these values, followed by the others."""
        parts = {key: (x + other.parts[key]) % _WORD for key, x in self.parts.items()}
        ordered = self.ordered + other.ordered + 2 * self.length * other.parts["censoring"]
        counts = self.counts and other.counts
        return Digest(self.length + other.length, parts, ordered % _WORD, counts, self.dropped)


def digest(model: ModelGraph) -> Digest:
    """The digest of all that a model observes with a weight above zero."""
    model, rows = model.written, model.data.rows
    gone = b"" if rows.kept is None else np.int64(rows.kept).tobytes()
    dropped = f"{rows.total} {hashlib.sha256(gone).hexdigest()}" if rows.dropped else ""
    found = Digest(0, dict.fromkeys(_USUAL, 0), 0, True, dropped)
    sites = [site for site in model.sites.observations.values() if site.value is not None]
    counts = [next(_trials(site.distribution), (None, 0)) for site in sites]
    wanted = [x for site, (n, _) in zip(sites, counts) for x in (site.value, site.weights, n)]
    arrays = iter(model.settled(wanted))
    for site, (_, axes), (value, weights, trials) in zip(sites, counts, zip(*[arrays] * 3)):
        if value is None:
            continue
        if trials is not None and axes:
            trials = trials.reshape(*trials.shape[:-axes], -1).max(axis=-1)
        value = value.astype(float)
        events = (..., *[None] * (len(site.shape) - len(site.batch_shape)))
        sides = _sides(model, site)
        aspects: list[Any] = [value, None if weights is None else weights[events], trials, sides]
        used = np.broadcast_to(True if weights is None else aspects[1] > 0, site.shape)
        hashes, parts = np.zeros(int(used.sum()), np.uint64), {}
        for (key, usual), x in zip(_USUAL.items(), aspects):
            # In single precision, since two libraries' logarithms differ in the last digit.
            x = np.broadcast_to(usual if x is None else x, site.shape)[used] + 0.0
            with np.errstate(over="ignore"):
                hashes = _mix(_mix(hashes + x.astype(np.float32).view(np.uint32)))
            parts[key] = int(hashes.sum())
        ordered = int(hashes @ np.arange(1, 2 * len(hashes), 2, dtype=np.uint64))
        found = found.then(Digest(len(hashes), parts, ordered, bool((value % 1 == 0).all()), ""))
    return found


def _trials(law: Any) -> Iterator[tuple[Any, int]]:
    """The numbers of trials at any depth, and how many of their last axes run over components."""
    if not isinstance(law, Distribution) or law.event_shape:
        return
    if "total_count" in law.parameters:
        yield law.parameters["total_count"], 0
    for name, parts in law.parameters.items():
        for part in parts if isinstance(parts, tuple) else [parts]:
            for count, axes in _trials(part):
                yield count, axes + len(law._split_shape(name, part)[1])


def _sides(model: ModelGraph, site: Observation) -> Any:
    """1 where a value is censored on the left, and 2 on the right, as its whole law reads it."""
    given = site.censoring.values() if isinstance(site.distribution, Distribution) else ()
    if not given or not model.moving.isdisjoint(given):
        return 0
    masks = lambda at: model.run(at).observations[site.name].distribution._censoring()
    found = evaluate(masks, np.zeros(model.layout.size))
    return sum(side * mask for side, mask in enumerate(found, 1))


def _mix(x: np.ndarray) -> np.ndarray:
    return (x ^ (x >> np.uint64(29))) * _MIXER + np.uint64(1)


def require_same(digests: Sequence[Digest | None], what: str, *, in_order: bool = False) -> None:
    """Raise unless the results that have a digest observed the same values."""
    known = [found for found in digests if found is not None]
    for first, other in itertools.combinations(known, 2):
        sizes = [found.dropped.partition(" ")[0] for found in (first, other)]
        if first.dropped != other.dropped and sizes[0] == sizes[1]:
            raise ValueError(
                f"these {what} dropped different rows, so they cannot be compared; remove the rows "
                "that either has a gap in from the table, and fit both to that"
            )
        for key in _USUAL:
            if first.parts[key] != other.parts[key]:
                raise ValueError(
                    f"these {what} differ in their {key}, so they cannot be compared; give each "
                    f"model the same rows, with the same responses, weights, trials and censoring"
                )
        if first.ordered != other.ordered and in_order:
            raise ValueError(
                f"these {what} observed the same values in another order, so their rows cannot be "
                "paired; give each model the same table"
            )
        if first.ordered != other.ordered and first.counts:
            warn(
                f"these {what} observed the same counts in another order. They can be compared "
                "only if their rows are the same ones; give each model the same table to be sure"
            )
