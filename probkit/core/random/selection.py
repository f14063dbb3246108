"""Choosing among things, and putting them in a random order."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.dtypes import float64, int64, uint64
from probkit.core.ops.elementwise import FLOAT
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.shaping import as_axis, as_shape
from probkit.core.random.continuous import exponential, uniform
from probkit.core.random.discrete import integers
from probkit.core.random.generator import Seed
from probkit.core.random.keys import words
from probkit.core.random.samplers import draw, require, sampler
from probkit.core.tensor import Tensor, TensorLike, as_tensor


def _vectors(name: str, value: TensorLike) -> Tensor:
    (x,) = ops.promote(ops.stop_gradient(as_tensor(value)), kinds=FLOAT, name=name)
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"{name} needs a last axis of categories, but has shape {x.shape}")
    return ops.astype(x, float64)


def _weights(probs: TensorLike) -> Tensor:
    w = _vectors("probs", probs)
    message = "probs must be finite and not negative, but holds {}"
    require((w >= 0) & (w < math.inf), message, w, dtype=int64)
    largest = ops.max(w, axis=-1, keepdims=True)
    require(largest > 0, "probs must not all be zero", dtype=int64)
    return w / largest


def categorical(
    shape: Any = (), probs: TensorLike = None, *, logits: TensorLike = None, seed: Seed = None
) -> Tensor:
    """Indices into the last axis of `probs` or `logits`, shaped `shape` and then their other axes.

    Neither need be normalised.

    >>> pk.random.categorical(3, [0.0, 0.0, 1.0], seed=0)
    Tensor([2, 2, 2])
    """
    if (probs is None) == (logits is None):
        raise TypeError("categorical needs exactly one of probs and logits")
    if probs is None:
        logits = _vectors("logits", logits)
        top = ops.max(logits, axis=-1, keepdims=True)
        message = "logits must hold no NaN, and not all be -inf, but their largest is {}"
        require(top > -math.inf, message, top, dtype=int64)
        weights = ops.where(logits == top, 1, ops.exp(logits - top))
    else:
        weights = _weights(probs)
    *batch, count = weights.shape
    totals = ops.cumulative_sum(weights, axis=-1)
    target = uniform((*as_shape(shape), *batch), device=totals.device, seed=seed) * totals[..., -1]
    # Bisect for the first total above the target. It lies among `count` places from `found` on.
    start = ops.reshape(ops.iota(math.prod(batch), totals.device), batch) * count
    found, flat = ops.broadcast_to(start, target.shape), totals.ravel()
    while count > 1:
        half = count // 2
        found = ops.where(gather_p(flat, found + (half - 1)) <= target, found + half, found)
        count -= half
    return found - start


@sampler(result=uint64)
def _bits(key: Tensor, index: Tensor) -> Tensor:
    """64 random bits."""
    return words(key, index)[0]


def _population(x: TensorLike, axis: int, name: str) -> tuple[Tensor | None, int]:
    """The things to choose from, or None for the integers below a count; and how many."""
    if isinstance(x, int | np.integer):
        if x < 0:
            raise ValueError(f"{name} needs a count that is not negative, but got {x}")
        return None, operator.index(x)
    x = as_tensor(x)
    if not x.ndim:
        raise TypeError(f"{name} needs a Python int, or a tensor with at least one axis")
    return x, x.shape[as_axis(axis, x.ndim)]


def permutation(
    x: TensorLike, *, axis: int = 0, device: str | None = None, seed: Seed = None
) -> Tensor:
    """`x` shuffled along `axis`; for an int `n`, the numbers 0, ..., n - 1 in a random order.

    >>> sorted(pk.random.permutation(4, seed=0).numpy().tolist())
    [0, 1, 2, 3]
    """
    items, count = _population(x, axis, "permutation")
    device = device if items is None else items.device
    order = ops.argsort(draw(_bits, count, seed=seed, device=device))
    return order if items is None else ops.take(items, order, axis=axis)


def choice(
    shape: Any,
    x: TensorLike,
    *,
    replace: bool = True,
    probs: TensorLike = None,
    axis: int = 0,
    seed: Seed = None,
) -> Tensor:
    """Entries of `x` along `axis`, which `shape` replaces; for an int `n`, of 0, ..., n - 1.

    `probs` weights the entries. Without `replace`, each is drawn from those that remain.

    >>> pk.random.choice(2, [10, 20, 30], probs=[0, 1, 0], seed=0)
    Tensor([20, 20])
    """
    shape = as_shape(shape)
    items, count = _population(x, axis, "choice")
    size, device = math.prod(shape), None if items is None else items.device
    if size > count and not (replace and count):
        cure = "" if replace else " without replacement"
        raise ValueError(f"choice cannot draw {size} of {count} entries{cure}")
    if probs is not None and (probs := as_tensor(probs)).shape != (count,):
        raise ValueError(f"probs must have shape ({count},), one for each entry, not {probs.shape}")
    if replace and probs is None:
        chosen = integers(shape, max(count, 1), device=device, seed=seed)
    elif replace:
        chosen = categorical(shape, probs, seed=seed)
    elif probs is None:
        chosen = ops.reshape(permutation(count, device=device, seed=seed)[:size], shape)
    else:
        weights = _weights(probs)
        possible = ops.sum(weights > 0)
        message = f"choice cannot draw {size} different entries when only {{}} have any probability"
        ops.check(possible >= size, ValueError, message, possible)
        # Entries arrive in the order of exponential waiting times with these rates.
        waits = ops.log(exponential(count, device=weights.device, seed=seed)) - ops.log(weights)
        chosen = ops.reshape(ops.argsort(waits)[:size], shape)
    return (
        chosen if items is None else items[(slice(None),) * as_axis(axis, items.ndim) + (chosen,)]
    )
