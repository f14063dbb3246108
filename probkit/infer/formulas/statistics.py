"""What a formula's transforms and statistics learn from a table in parts, by passes over it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np

from probkit.infer.data.partitions import NotInParts
from probkit.infer.data.tables import Table
from probkit.infer.formulas import nodes
from probkit.infer.formulas.nodes import Apply, Frozen, Node, Read
from probkit.infer.formulas.operations import formulaic, pandas
from probkit.infer.formulas.transforms import TRANSFORMS, Learnt, finite
from probkit.infer.parts.runners import Runner

_MARKS = 1024  # Order statistics of each batch. They bracket a quantile within 0.4% of the rows.
_METHODS = ("mean", "std", "var", "min", "max", "sum", "median", "quantile")


class _Moments(NamedTuple):
    rows: int
    mean: Any
    squares: Any  # About the mean.
    least: Any
    most: Any


def _on_values(
    node: Node, select: Callable[[Any], Any], function: Callable[[Any], Any], data: Any
) -> Any:
    table = Table(data)
    read = {x.name: table.read(x.name) for x in nodes.walk(node) if isinstance(x, Read)}
    with np.errstate(all="ignore"):
        values = select(nodes.evaluate(node, read, table.length).plain)
    return function(values) if len(values) else None


def _moments(x: np.ndarray) -> _Moments:
    mean = x.mean(axis=0)
    return _Moments(len(x), mean, np.sum((x - mean) ** 2, axis=0), x.min(axis=0), x.max(axis=0))


def _marks(low: float, high: float, x: np.ndarray) -> tuple[np.ndarray, int, int]:
    x, step = np.sort(x[(low <= x) & (x <= high)]), len(x) // _MARKS + 1
    return np.r_[x[::step], x[-1:]], step, len(x)


def _bracketed(low: float, ends: np.ndarray, x: np.ndarray) -> list[Any]:
    """For each bracket, how many values are below it, and those within it with their counts."""
    x = x[low <= x]
    return [
        (np.sum(x < a), *np.unique(x[(a <= x) & (x <= b)], return_counts=True)) for a, b in ends
    ]


def _recurrence(alpha: Sequence[float], norms: Sequence[float], x: np.ndarray) -> np.ndarray:
    """The sums of p² and x p², for the next monic orthogonal polynomial p (Stieltjes)."""
    before, p = np.zeros(len(x)), np.ones(len(x))
    for k, centre in enumerate(alpha):
        before, p = p, (x - centre) * p - norms[k] / norms[k - 1] * before
    return np.array([p @ p, x @ p**2])


class Statistics:
    """Stands in for the values of a formula's nodes on all the rows. No pass is made twice."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._known = runner, dict[bytes, list[Any]]()
        self.opaque: list[Node] = []  # Those that were taken to work row by row, unchecked.

    def _each(self, node: Node, function: Callable[[Any], Any], select: Any = finite) -> list[Any]:
        job = partial(_on_values, node, select, function)
        if (key := cloudpickle.dumps(job)) not in self._known:
            self.opaque += [node] * nodes.is_opaque(node)
            names = [x.name for x in nodes.walk(node) if isinstance(x, Read)]
            self._known[key] = [x for _, x in self._runner.map(job, names) if x is not None]
        return self._known[key]

    def distinct(self, node: Node) -> Any:
        """A Series that has each of a node's values, once for each batch that does."""
        pd = pandas()
        return pd.concat(self._each(node, pd.Series.drop_duplicates, pd.Series))

    def moments(self, node: Node) -> _Moments:
        """Those of a node's finite values."""
        rows, means, squares, least, most = map(np.array, zip(*self._each(node, _moments)))
        mean = rows @ means / rows.sum()
        squares = squares.sum(axis=0) + rows @ (means - mean) ** 2
        return _Moments(rows.sum(), mean, squares, least.min(axis=0), most.max(axis=0))

    def quantiles(self, node: Node, chances: Any, low: Any = None, high: Any = None) -> np.ndarray:
        """Exactly those of the values between two bounds. One pass brackets them for the next."""
        low, high = -np.inf if low is None else low, np.inf if high is None else high
        marks, steps, counts = zip(*self._each(node, partial(_marks, low, high)))
        values, weights = np.concatenate(marks), np.repeat(steps, [*map(len, marks)])
        ranks, wanted = (
            np.cumsum(weights[np.argsort(values)]),
            np.ravel(chances) * (sum(counts) - 1),
        )
        places = np.searchsorted(ranks, wanted[:, None] + 3 * sum(steps) * np.array([-1, 1]))
        ends = np.sort(values)[np.clip(places + [-1, 1], 0, len(values) - 1)]
        found = []
        for rank, parts in zip(wanted, zip(*self._each(node, partial(_bracketed, low, ends)))):
            below, inside, repeats = zip(*parts)
            order = np.argsort(near := np.concatenate(inside))
            totals = sum(below) + np.cumsum(np.concatenate(repeats)[order])
            a, b = near[order][np.searchsorted(totals, [np.floor(rank), np.ceil(rank)], "right")]
            found.append(a + (b - a) * (rank % 1))
        return np.reshape(found, np.shape(chances))

    def statistic(
        self, function: Any, args: Sequence[Node], options: Mapping[str, Node], like: Any
    ) -> Any:
        """The value of a call that summarises rows, such as `x.mean()`. Some rows gave `like`."""
        name, ddof = None, 0
        match function is operator.call and list(args):
            case [Apply(operator.attrgetter() as getter, (node,)), *rest]:
                name, ddof = next((x for x in _METHODS if getter.__reduce__()[1] == (x,)), None), 1
            case [Frozen(callee), node, *rest]:
                name = next((x for x in _METHODS if getattr(np, x) is callee), None)
                name = name or {min: "min", max: "max", sum: "sum"}.get(callee)
        given = [*rest, *options.values()] if name else []
        if not name or not all(isinstance(x, Frozen) for x in given):
            refuse("it summarises the rows in a way that takes them all at once")
        values = [x.value for x in given]  # type: ignore[union-attr]
        if name in ("std", "var") and list(options) == ["ddof"] and not rest:
            ddof = values.pop()
        if len(values) != (name == "quantile") or options.keys() - {"ddof", "q"}:
            refuse(f"its {name} has options that take all the rows at once")
        if np.asarray(like).dtype.kind not in "biuf":  # Dates, durations or text.
            if name not in ("min", "max"):
                refuse(f"its {name} is not of numbers, so it takes all the rows at once")
            series, extreme = pandas().Series, operator.methodcaller(name)
            return extreme(series(self._each(node, extreme, series.dropna)))
        if name in ("median", "quantile"):
            return self.quantiles(node, values[0] if values else 0.5)[()]
        rows, mean, squares, least, most = self.moments(node)
        found = {"mean": mean, "min": least, "max": most, "sum": mean * rows}
        return (found | {"var": squares / (rows - ddof), "std": (squares / (rows - ddof)) ** 0.5})[
            name
        ]

    def transform(self, name: str, node: Node, x: Any, *args: Any, **options: Any) -> Learnt:
        """What one of the `TRANSFORMS` would learn from all the rows. `x` is some of them."""
        learn = TRANSFORMS.get(name)
        if name in ("center", "scale", "standardize"):
            return self._scale(name, node, *args, **options)
        if learn is None or name in ("cr", "cs", "cc"):
            refuse(f"{name} learns from all the rows at once")
        owner = {"ns": learn, "pd.cut": pandas().cut, "pd.qcut": pandas().qcut}.get(name)
        bound = inspect.signature(owner or formulaic().TRANSFORMS[name]).bind(x, *args, **options)
        bound.apply_defaults()
        given = bound.arguments
        if name == "poly":
            state = {} if given["raw"] else self._polynomials(node, given["degree"])
            return name, args, {**options, "state": state}
        # The rest learn evenly spaced quantiles, which are also those of the quantiles themselves.
        count = given.get("df") or given.get("q", 1)
        if name == "bs" and given["df"]:
            count += 1 - given["degree"] - given["include_intercept"]
        ends = given.get("lower_bound"), given.get("upper_bound")
        if np.ndim(count) or (
            name == "bs" and ends != (None, None) and given["extrapolation"] == "extend"
        ):
            refuse(f"{name} with these options learns from all the rows at once")
        marks = self.quantiles(node, np.linspace(0, 1, max(count, 1) + 1), *ends)
        return learn(pandas().Series(marks), *args, **options)

    def _scale(self, name: str, node: Node, *args: Any, **options: Any) -> Learnt:
        bound = inspect.signature(TRANSFORMS[name]).bind(None, *args, **options)
        bound.apply_defaults()
        centre, scale, ddof = bound.args[1:] or (True, False, 0)
        rows, mean, squares, *_ = self.moments(node)
        centre = (mean if centre else 0.0) if isinstance(centre, bool) else centre
        if isinstance(scale, bool):
            scale = (
                np.sqrt((squares + rows * (mean - centre) ** 2) / (rows - ddof)) if scale else 1.0
            )
        return "rescale", (centre, scale), {}

    def _polynomials(self, node: Node, degree: int) -> dict[str, Any]:
        alpha: list[float] = []
        norms: list[float] = []
        for _ in range(degree + 1):
            norm, moment = np.sum(
                self._each(node, partial(_recurrence, [*alpha], [*norms])), axis=0
            )
            alpha, norms = [*alpha, moment / norm], [*norms, norm]
        return {"alpha": dict(enumerate(alpha[:-1])), "norms2": dict(enumerate(norms))}


def refuse(reason: str) -> NoReturn:
    """Raise for a term that cannot be computed a part at a time."""
    raise NotInParts(f"{reason}, and they are read in parts; make it a column of the table")
