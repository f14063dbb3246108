"""Calling a program on every part of a table: here in turn, or on a cluster's workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from probkit.infer.data.partitions import NotInParts, Part, Partitioned, as_partitioned, naming
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed

# `call(method, *args)` gives each part's number and answer, in their order.
Call = Callable[..., Iterator[tuple[int, Any]]]


def each_batch(
    data: Any, columns: Sequence[str] | None, whole: bool, function: Callable[[Any], Any]
) -> Iterator[Any]:
    """`function` of each batch of a `Part`, or of a table that a worker holds."""
    if not isinstance(data, Part):
        yield function(data)
        return
    with naming(data.name):
        yield from map(function, filter(len, data.batches(columns, whole)))


class _Mapper:
    def __init__(self, job: tuple[Any, ...], data: Any, *_: Any) -> None:
        self._answers = partial(each_batch, data, *job)

    def every(self) -> list[Any]:
        return list(self._answers())

    def first(self) -> Any:
        return next(filter(len, self._answers()), None)


class Runner:
    """The parts of `data`. With a client they are `shards`, on its workers."""

    def __init__(self, data: Partitioned, client: Any) -> None:
        self.data, self.shards = data, None
        self._kept: Sequence[int] = range(len(data.parts))
        if client is not None or not data.parts:
            from probkit.remote.shards import Shards

            self.shards = Shards(data.shards, client)

    def __len__(self) -> int:
        return len(self._kept if self.shards is None else self.shards)

    def name(self, index: int) -> str:
        """How the user knows a part."""
        return self.data.parts[index].name if self.data.parts else f"shard {index}"

    def keep(self, indices: Sequence[int]) -> None:
        """Forget the other parts."""
        self._kept = indices
        if self.shards is not None:
            self.shards.keep(indices)

    def start(self, build: Callable[..., Any]) -> Call:
        """What calls the programs `build(data, index)`, one for each part."""
        if self.shards is None:
            return partial(_here, {i: build(self.data.parts[i], i) for i in self._kept})
        from probkit.remote.shards import Program

        return partial(_on_workers, self.shards, Program(build))

    def map(
        self, function: Callable[[Any], Any], columns: Sequence[str] | None, whole: bool = False
    ) -> Iterator[tuple[int, Any]]:
        """`function` of each batch of rows, with its part's number."""
        call = self.start(partial(_Mapper, (columns, whole, function)))
        return ((index, answer) for index, answers in call("every") for answer in answers)

    def head(self, rows: int, having: Sequence[str] = ()) -> Any:
        """A DataFrame of the first rows that have values in some columns, with all the columns."""
        first = lambda table: table.dropna(subset=having).head(rows).copy()
        for _, table in self.start(partial(_Mapper, (None, False, first)))("first"):
            if table is not None:
                return table
        which = f" with values in {listed(having)}" if having else ""
        raise ValueError(f"the table has no rows{which}")


def source_for(
    data: Any,
    client: Any,
    in_memory: Callable[[Any], ModelGraph],
    in_parts: Callable[[Runner], RowSource],
) -> RowSource:
    """A model's source, by the route that its data call for."""
    if (parts := as_partitioned(data, client)) is not None:
        try:
            return in_parts(Runner(parts, client))
        except NotInParts:
            if parts.collect is None:
                raise
    return RowSource(in_memory(data))


def _here(programs: dict[int, Any], method: str, *args: Any) -> Iterator[tuple[int, Any]]:
    return ((index, getattr(program, method)(*args)) for index, program in programs.items())


def _on_workers(shards: Any, program: Any, method: str, *args: Any) -> Iterator[tuple[int, Any]]:
    return iter(shards.call(program, method, *args).items())
