"""Cutting data into batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from probkit.core import random, tree
from probkit.core.devices import CPU, is_device_array, move
from probkit.core.operand import Operand
from probkit.core.options import as_count, host_generator


def _rows_of(data: Any) -> tuple[int, Callable[[np.ndarray], Any]]:
    """How many rows the arrays in a tree have, and a function that takes some from each."""
    flat = lambda x: isinstance(x, list) and bool(x) and all(map(_is_literal, x))
    leaves, structure = tree.flatten(data, is_leaf=flat)
    arrays = [x if isinstance(x, Operand) or is_device_array(x) else np.asarray(x) for x in leaves]
    if not arrays or any(not x.shape for x in arrays):
        raise ValueError("the data must be arrays with one row for each example")
    if len({len(x) for x in arrays}) > 1:
        found = ", ".join(f"{len(x)} in {p}" for x, p in zip(arrays, tree.paths(structure)))
        raise ValueError(f"the arrays must have the same number of rows, but there are {found}")
    return len(arrays[0]), lambda rows: structure.unflatten(x[rows] for x in arrays)


def _is_literal(x: Any) -> bool:
    return np.isscalar(x) or (isinstance(x, list) and all(map(_is_literal, x)))


def batches(
    *arrays: Any,
    size: int,
    shuffle: bool = True,
    epochs: int | None = 1,
    drop_last: bool = False,
    seed: random.Seed = None,
) -> Iterator[Any]:
    """Tuples of matching batches of `size` rows from arrays or trees of them; for one, its batches.

    Each of `epochs` passes (endless for None) gives every row once, in a new order if `shuffle`.
    Its last batch is smaller where `size` does not divide the rows, unless `drop_last`. Tensors and
    CuPy arrays stay what they are, and everything else comes as NumPy arrays.

    >>> list(pk.nn.batches(np.arange(3), np.array([5, 6, 7]), size=2, shuffle=False))
    [(array([0, 1]), array([5, 6])), (array([2]), array([7]))]
    """
    count, take = _rows_of(arrays[0] if len(arrays) == 1 else arrays)
    size, generator = as_count("size", size), host_generator(seed)
    stop = count - count % size if drop_last else count
    if not stop:
        raise ValueError(f"{count} rows give no batch of size {size}")
    passes = itertools.count() if epochs is None else range(as_count("epochs", epochs))
    orders = (generator.permutation(count) if shuffle else np.arange(count) for _ in passes)
    return (take(order[start : start + size]) for order in orders for start in range(0, stop, size))


def stratified_sample(
    data: Any, labels: Any, proportions: Any, size: int, *, seed: random.Seed = None
) -> tuple[Any, Any]:
    """One batch, `(data's rows, their labels)`, of `size` rows with classes in given proportions.

    `data` is a tree of arrays, and `labels` is (rows,). `proportions` sum to 1: a list with one for
    each of the classes 0, 1, ..., or a mapping from label to share. Each class gets its share of
    the batch rounded up or down at random, without bias. Its rows repeat only if it has too few.

    >>> x, y = pk.nn.stratified_sample(np.arange(10), [0] * 9 + [1], [0.5, 0.5], 4, seed=0)
    >>> sorted(y.tolist())
    [0, 0, 1, 1]
    """
    take, size = _rows_of((data, labels))[1], as_count("size", size)
    known = labels.numpy() if isinstance(labels, Operand) else labels
    members, shares = _strata(move(known, CPU) if is_device_array(known) else known, proportions)
    generator = host_generator(seed)
    # Evenly spaced points with one random offset fall in each class within 1 of its due.
    edges = np.round(np.cumsum(shares) / shares.sum() * size, 9)
    counts = np.diff(np.floor(edges + generator.random()).astype(int), prepend=0)
    chosen = []
    for rows, count in zip(members, counts):
        rounds, rest = divmod(count, len(rows))
        chosen += [np.tile(rows, rounds), generator.choice(rows, rest, replace=False)]
    return take(generator.permutation(np.concatenate(chosen)))


def _strata(labels: Any, proportions: Any) -> tuple[list[np.ndarray], np.ndarray]:
    """The rows and the share of each class that has a share."""
    labels = np.asarray(labels)
    if labels.ndim != 1:
        raise ValueError(f"labels must be a vector with one for each row, not shape {labels.shape}")
    named = isinstance(proportions, Mapping)
    shares = np.asarray(list(proportions.values()) if named else proportions, dtype=float)
    if shares.ndim != 1 or not (np.all(shares >= 0) and abs(shares.sum() - 1) < 1e-5):
        raise ValueError(f"proportions must be non-negative and sum to 1, but are {proportions}")
    classes = list(proportions) if named else list(range(len(shares)))
    masks = [labels == label for label in classes]
    if (stray := ~np.any(masks, axis=0)).any():
        row = int(np.argmax(stray))
        raise ValueError(
            f"the label {labels.tolist()[row]!r} in row {row} is out of range: proportions gives "
            f"shares for {classes}; give its class one, which may be 0"
        )
    for label, mask, share in zip(classes, masks, shares):
        if share and not mask.any():
            raise ValueError(f"class {label!r} has a target share of {share:g} but no examples")
    return [np.flatnonzero(mask) for mask, share in zip(masks, shares) if share], shares[shares > 0]
