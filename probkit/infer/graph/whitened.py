"""Draws from a fit's normal approximation, mended for Gaussian processes.

Data fix a process's values, and these are its kernel's root times its standard normal numbers. So
those numbers follow the kernel along a curve, which draws on a straight line would leave.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from probkit.core import linalg, ops
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor
from probkit.infer.graph.evaluation import along, over_draws
from probkit.infer.graph.sites import Site
from probkit.infer.graph.trace import ModelGraph


def onto_curve(model: ModelGraph, centre: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The rows of `vectors`, moved so that each process's values are linear in the old rows."""
    moved = vectors.copy()
    for name, site in model.sites.sites.items():
        if site.is_white and not model.moving.isdisjoint(model.substitute.tensors(site.prior)):
            straight = _linearised(model, site, centre, vectors)
            spread = straight.std(axis=0) if len(vectors) > 1 else np.zeros(site.shape)
            spread = ops.asarray(np.maximum(spread, 1e-6 * straight.std()), device=model.device)
            steps = over_draws(partial(_step, model, site, spread), moved, straight)
            moved[:, model.layout.unknowns[name].span] += np.nan_to_num(steps).reshape(
                len(moved), -1
            )
    return moved


def _linearised(
    model: ModelGraph, site: Site, centre: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """The site's values at each row of `vectors`, to first order about `centre`."""
    unknowns, read = model.layout.unknowns, model.slicer.upstream([site.value])
    parents = np.zeros(len(centre), bool)
    for name, other in model.sites.sites.items():
        parents[unknowns[name].span] = other.free in read and other is not site

    def value(vector: Tensor, free: Tensor | None = None) -> Tensor:
        own = (
            {}
            if free is None
            else {(site.free, None): ops.reshape(free, site.free.shape).to(model.device)}
        )
        return Replay(model.slicer, model.inputs(vector) | own)(site.value)

    units = 1.0 * (np.arange(len(centre))[:, None] == np.flatnonzero(parents))
    slopes = along(value, centre, units)
    fixed = over_draws(partial(value, ops.asarray(centre)), vectors[:, unknowns[site.name].span])
    return fixed + np.tensordot((vectors - centre)[:, parents], slopes, 1)


def _step(model: ModelGraph, site: Site, spread: Tensor, vector: Tensor, wanted: Tensor) -> Tensor:
    """The change in the site's numbers that an observation of `wanted`, with that error, makes."""
    replay = Replay(model.slicer, model.inputs(vector))
    law = model.substitute(site.prior, replay)
    root = law.root() / spread[..., None]
    gap = ((wanted.to(model.device) - law.loc) / spread)[..., None] - root @ replay(site.free)[
        ..., None
    ]
    precision = root.mT @ root + ops.eye(root.shape[-1], device=model.device)
    return linalg.solve(precision, root.mT @ gap)
