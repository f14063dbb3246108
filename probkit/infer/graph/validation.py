"""Checks of a model against its data, whose errors name the site and the row."""

from __future__ import annotations

import numpy as np

from probkit.core.tensor import is_concrete, peek, wrap
from probkit.infer.data.columns import Data
from probkit.infer.graph.sites import Observation


def place(data: Data, bad: np.ndarray) -> str:
    """Where the first True of `bad` is, for a message."""
    if not bad.ndim:
        return ""
    row, *rest = np.argwhere(bad)[0].tolist()
    name = data.rows.name(row) if len(bad) == data.length else f"row {row}"
    return f" in {name}" + (f", entry {rest}" if rest else "")


def check_observation(site: Observation, data: Data, allow_missing: bool) -> int:
    """Raise if data are absent, missing or impossible. Counts the gaps that the site allows for."""
    if site.weights is not None and is_concrete(site.weights):
        weights = site.weights.numpy()
        bad = ~(np.isfinite(weights) & (weights >= 0))
        if bad.any():
            raise ValueError(
                f"site {site.name!r} has the weight {weights[bad][0]}{place(data, bad)}; "
                "weights must be finite and not negative"
            )
    if site.value is None or not is_concrete(site.value):
        return 0
    values = peek(site.value)
    if not values.size:
        raise ValueError(f"site {site.name!r} has no observations: the data have no rows")
    gaps = np.isnan(values)
    support = site.distribution.support
    if gaps.any() and not (allow_missing or support.allows_missing):
        raise ValueError(
            f"site {site.name!r} observes NaN{place(data, gaps)}; correct or remove that row"
        )
    inside = support.contains(wrap(site.value._data))  # Not followed, so nothing is recorded.
    bad = np.isinf(values)
    if not bad.any() and is_concrete(inside):
        bad = ~peek(inside) & ~gaps.any(axis=tuple(range(-support.event_ndims, 0)))
    if bad.any():
        raise ValueError(
            f"site {site.name!r} observes {values[bad][0]}{place(data, bad)}, outside the support "
            f"of its {type(site.uncensored).__name__} distribution ({support}); correct that "
            "row, or choose a distribution that can produce it"
        )
    return int(gaps.sum()) if support.allows_missing else 0
