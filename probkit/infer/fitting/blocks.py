"""A likelihood in blocks of rows. One block's program serves any number of rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.context import eagerly
from probkit.core.devices import CPU
from probkit.core.tensor import Tensor, peek, wrap
from probkit.core.tracing import Spec
from probkit.core.variable import Variable
from probkit.infer.data.columns import taken
from probkit.infer.data.tall import TALL_BLOCK, spans
from probkit.infer.graph.cuts import RowCut
from probkit.infer.graph.programs import ModelProgram
from probkit.infer.graph.sites import by_row, total
from probkit.infer.graph.trace import ModelGraph

Source = tuple[Tensor, int]  # An array, and its axis of rows.
Copied = dict[Source, np.ndarray]
SMALL_BLOCK = 1024  # Rows, whose arithmetic then takes about as long as a call's overhead.
_FEWEST_BLOCKS = 4  # Of those read in place, so the last one's overlap adds under a quarter.
GOLDEN = (5**0.5 - 1) / 2  # The fractional parts of its multiples are the most evenly spread.


def likelihood_program(
    model: ModelGraph, *, priors: bool = True, whole: bool = False
) -> ModelProgram:
    """The longest terms of the log likelihood by row, the sum of the others, and the log prior.

    If they stay `whole`, all are among the others.
    """
    return ModelProgram(partial(_terms, model, priors, whole), model.vector)


def _terms(model: ModelGraph, priors: bool, whole: bool, x: Tensor) -> list[Tensor]:
    run = model.run(x)
    terms = list(run.terms().values())
    longest = None if whole else max([term.shape[:1] for term in terms] + [(1,)])
    rows = [by_row(ops.astype(term, float)) for term in terms if term.shape[:1] == longest]
    rest = total(term for term in terms if term.shape[:1] != longest)
    prior = run.fitting_prior() if priors else total([])
    return [sum(rows[1:], rows[0]) if rows else ops.zeros(1), rest, prior]


class Packed(NamedTuple):
    """Along a first axis of jobs: a block of each array, the rows' weights, and the fit.

    `owners` ascend. An array with fewer blocks than there are jobs is shared, and starts again.
    """

    arrays: list[np.ndarray]
    weights: np.ndarray
    owners: np.ndarray

    def with_own(self, values: Iterable[np.ndarray]) -> Packed:
        """The jobs, with the values of their fits' own Variables. Each is stacked over the fits."""
        return self._replace(arrays=[*self.arrays, *[x[self.owners] for x in values]])


class Blocks:
    """A local cut, `length` rows at a time.

    `program` takes the unknowns, each row's weight, the weight of the terms that are not by row,
    the block's part of each array, and a value for each of some Variables of the fit's `own`. It
    gives what the cut's program does, weighted, with the rows along the last axis.
    """

    def __init__(self, cut: RowCut, length: int, like: Spec, own: Sequence[Variable] = ()) -> None:
        self.rows, self.length, self.device = cut.rows, length, like.device
        self._cut, self._like, self._own = cut, like, own
        self._arrays = [(cut.whole(source), source[1].axis) for source in cut.sources]

        def terms(x: Tensor, weights: Tensor, once: Tensor, *parts: Tensor) -> list[Tensor]:
            given, values = dict(zip(cut.sources, parts)), dict(zip(own, parts[len(cut.sources) :]))
            rows, *others = cut(x, length, lambda source, _: given[source], values)
            return [ops.chain(weights, rows.T), *[ops.chain(once, other) for other in others]]

        parts = [Spec(a.resized(x.shape, length), x.dtype, x.device) for x, a in cut.sources]
        parts += [Spec(x.shape, x.dtype, x.device) for x in own]
        weights = like._replace(shape=(length,))
        self.program = ModelProgram(terms, like, weights, like._replace(shape=()), *parts)

    @cached_property
    def variables(self) -> list[Variable | None]:
        """For each array, the Variable that holds it, if one does."""
        return [*map(self._cut.variable, self._cut.sources)]

    def resized(self, length: int) -> Blocks:
        """The same rows, so many at a time."""
        return self if length == self.length else Blocks(self._cut, length, self._like, self._own)

    def views(self, stride: int = 1) -> Iterator[list[Tensor]]:
        """The arguments of every `stride`th block, weighted to stand for all. Nothing is copied."""
        full = np.full(self.length, float(stride))
        for some, seen in [*spans(self.rows, self.length)][::stride]:
            weights = np.concatenate([np.zeros(seen), full[seen:]]) if seen else full
            # NumPy's own slicing, as the columns may be many.
            parts = [wrap(x._data[(slice(None),) * axis + (some,)]) for x, axis in self._arrays]
            with eagerly():
                once = np.array(float(not some.start))
                block = [
                    ops.asarray(x, device=self.device, copy=self.device != CPU)
                    for x in (weights, once)
                ]
            yield [*block, *parts]

    def packed(self, groups: Sequence[np.ndarray], only: Sequence[Source] | None = None) -> Packed:
        """Groups of rows, each in blocks of its own. Its last is filled up with other rows."""
        length, sizes = self.length, np.array([*map(len, groups)])
        counts = -(-sizes // length)
        owners, ends = np.repeat(np.arange(len(groups)), counts), np.cumsum(sizes)
        skipped = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * length
        starts = (ends - sizes)[owners] + skipped
        rows = np.concatenate([*groups, np.full(length, groups[-1][-1])])
        arrays = []
        for x, axis in self._arrays if only is None else only:
            own = taken(peek(x).swapaxes(axis, -1), rows, x.ndim - 1)
            shape, strides = (ends[-1], *own.shape[:-1], length), (own.itemsize, *own.strides)
            windows = np.ndarray(shape, own.dtype, own, strides=strides)  # One from each row on.
            # Rows are the fastest axis, with strides that no count affects.
            arrays.append(np.ascontiguousarray(windows[starts]).swapaxes(-1, axis + 1))
        weights = np.arange(length) < (ends[owners] - starts)[:, None]
        return Packed(arrays, weights.astype(float), owners)

    @cached_property
    def _whole(self) -> Packed:
        return self.packed([np.arange(self.rows)])

    def repeated(self, weights: np.ndarray, values: Mapping[Variable, np.ndarray]) -> Packed:
        """A fit of all the rows for each row of `weights`, and of some `variables`' `values`."""
        (shared, inside, _), count = self._whole, len(weights)
        rows = np.minimum(np.arange(inside.size), self.rows - 1)
        groups, arrays = [rows + i * self.rows for i in range(count if values else 0)], [*shared]
        for i, (variable, (x, axis)) in enumerate(zip(self.variables, self._arrays)):
            if variable is not None and variable in values:
                end_to_end = wrap(np.concatenate(values[variable], axis, dtype=x.dtype))
                (arrays[i],) = self.packed(groups, [(end_to_end, axis)]).arrays
        padded = np.zeros((count, inside.size))
        padded[:, : self.rows] = weights
        jobs = Packed(arrays, padded.reshape(-1, self.length), np.arange(count).repeat(len(inside)))
        return jobs.with_own(values[x].astype(x.dtype) for x in self._own)

    def sample(self) -> list[Tensor]:
        """The arguments of one block that stands for all. No period in the rows can match its."""
        rows = np.sort(np.arange(self.length) * GOLDEN % 1 * self.rows).astype(int)
        parts = [x[0, ...] for x in self.packed([rows]).arrays]
        return [*map(wrap, [np.full(self.length, self.rows / self.length), np.ones(()), *parts])]

    def copies(self, known: Copied) -> list[list[Tensor]]:
        """The arguments of every block. Arrays that are `known` are not copied again."""
        new = [array for array in self._arrays if array not in known]
        arrays, weights, _ = self.packed([np.arange(self.rows)], new)
        known.update(zip(new, arrays))
        columns = [weights, np.eye(1, len(weights))[0], *map(known.__getitem__, self._arrays)]
        return [[wrap(x[i, ...]) for x in columns] for i in range(len(weights))]


class Cover(NamedTuple):
    """The `blocks` of all rows: the arguments of each, and which of its rows are its `own`."""

    blocks: Blocks
    args: list[list[Tensor]]
    own: list[slice]


def covering(cut: RowCut, like: Spec, copied: Copied | None) -> Cover | None:
    """Blocks whose code serves any number of rows, if there are such.

    Very many rows are read where they lie, on all cores. Fewer are added to `copied`, if given.
    """
    rows, is_tall = cut.rows, cut.rows > TALL_BLOCK
    tall = TALL_BLOCK if rows >= _FEWEST_BLOCKS * TALL_BLOCK else TALL_BLOCK // _FEWEST_BLOCKS
    length = tall if is_tall else SMALL_BLOCK
    if like.device != CPU or not (cut.is_separable and cut.suits(rows / length)):
        return None
    if is_tall and not any(_lies_by_columns(cut.whole(s), s[1].axis) for s in cut.sources):
        own = [slice(seen, length) for _, seen in spans(rows, length)]
        return Cover(blocks := Blocks(cut, length, like), [*blocks.views()], own)
    if not is_tall and copied is not None:
        own = [slice(0, min(length, rows - start)) for start in range(0, rows, length)]
        return Cover(blocks := Blocks(cut, length, like), blocks.copies(copied), own)
    return None


def _lies_by_columns(x: Tensor, axis: int) -> bool:
    """Its strides then hold its length, and code is made for strides."""
    strides = np.abs(peek(x).strides)
    return any(n > 1 and stride > strides[axis] for n, stride in zip(x.shape, strides))


def fitting_length(size: float, most: int) -> int:
    """The power of two, from 16 to `most`, that holds `size` rows."""
    return int(np.clip(2 ** math.ceil(math.log2(size)), 16, most))
