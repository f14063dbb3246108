"""The response distributions of a regression, and the links from its linear predictor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probkit import distributions as dist
from probkit.core import ops, special
from probkit.core.tensor import Tensor
from probkit.infer.messages import listed, suggestion


class Link(NamedTuple):
    """`forward` takes means to predictors, in NumPy. `logits` keeps a probability's tails exact."""

    forward: Callable[[np.ndarray], Any]
    mean: Callable[[Tensor], Tensor]
    logits: Callable[[Tensor], Tensor] | None = None


LINKS = {
    "identity": Link(lambda mean: mean, lambda eta: eta),
    "log": Link(np.log, ops.exp),
    "inverse": Link(np.reciprocal, ops.reciprocal),
    "sqrt": Link(np.sqrt, ops.square),
    "logit": Link(lambda p: np.log(p / (1 - p)), special.expit, lambda eta: eta),
    "probit": Link(
        lambda p: special.ndtri(p).numpy(),
        special.ndtr,
        lambda eta: special.log_ndtr(eta) - special.log_ndtr(-eta),
    ),
    "cloglog": Link(
        lambda p: np.log(-np.log1p(-p)),
        lambda eta: -ops.expm1(-ops.exp(eta)),
        lambda eta: ops.exp(eta) + ops.log(-ops.expm1(-ops.exp(eta))),
    ),
}


def _chance(eta: Tensor, link: Link) -> dict[str, Any]:
    return {"logits": link.logits(eta)} if link.logits else {"probs": link.mean(eta)}


def _beta(eta: Tensor, link: Link, precision: Tensor) -> Any:
    if link.logits is None:
        return dist.Beta(link.mean(eta) * precision, (1 - link.mean(eta)) * precision)
    logits = link.logits(eta)
    return dist.Beta(special.expit(logits) * precision, special.expit(-logits) * precision)


def _poisson(eta: Tensor, link: Link) -> Any:
    return dist.Poisson(log_rate=eta) if link is LINKS["log"] else dist.Poisson(link.mean(eta))


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(x**2)))


class Family(NamedTuple):
    """`law(eta, link, **others)` is the distribution, and `links[0]` the default link.

    `spread` names the parameter that a dispersion formula models, and `guess(y, mean)` is a rough
    value for it. `inside(y, trials)` moves responses off any edge that a link sends to infinity.
    """

    law: Callable[..., Any]
    links: tuple[str, ...]
    spread: str | None = None
    guess: Callable[[np.ndarray, np.ndarray], Any] | None = None
    inside: Callable[[np.ndarray, Any], np.ndarray] = lambda y, trials: y


_REAL = ("identity", "log", "inverse")
_POSITIVE = ("log", "identity", "inverse", "sqrt")
_UNIT = ("logit", "probit", "cloglog", "log", "identity")
_proportion = lambda y, trials: (y + 0.25) / (trials + 0.5)
_count = lambda y, trials: y + 0.5

FAMILIES = {
    "normal": Family(
        lambda eta, link, scale: dist.Normal(link.mean(eta), scale),
        _REAL,
        "scale",
        lambda y, mean: _rms(y - mean),
    ),
    "student_t": Family(
        lambda eta, link, scale, df: dist.StudentT(df, link.mean(eta), scale),
        _REAL,
        "scale",
        lambda y, mean: 1.4 * np.median(abs(y - mean)) or _rms(y - mean),
    ),
    "beta": Family(
        _beta,
        _UNIT,
        "precision",
        lambda y, mean: max(np.mean(mean * (1 - mean)) / np.mean((y - mean) ** 2) - 1, 0.5),
    ),
    "bernoulli": Family(
        lambda eta, link: dist.Bernoulli(**_chance(eta, link)), _UNIT, inside=_proportion
    ),
    "binomial": Family(
        lambda eta, link, trials: dist.Binomial(trials, **_chance(eta, link)),
        _UNIT,
        inside=_proportion,
    ),
    "gamma": Family(
        lambda eta, link, concentration: dist.Gamma(concentration, concentration / link.mean(eta)),
        _POSITIVE,
        "concentration",
        lambda y, mean: max(1 / np.mean((y / mean - 1) ** 2), 0.2),
    ),
    "poisson": Family(_poisson, _POSITIVE, inside=_count),
    "negative_binomial": Family(
        lambda eta, link, dispersion: dist.NegativeBinomial(link.mean(eta), dispersion),
        _POSITIVE,
        "dispersion",
        lambda y, mean: 1 / np.clip(np.mean((y - mean) ** 2 - mean) / np.mean(mean**2), 0.05, 5),
        _count,
    ),
    "weibull": Family(
        lambda eta, link, concentration: dist.Weibull(concentration, link.mean(eta)),
        _POSITIVE,
        "concentration",
        lambda y, mean: 1 / _rms(np.log(y / mean)),
    ),
}


def link_name(family: str, link: str | None) -> str:
    """The link to use, after checking both names."""
    if not isinstance(family, str) or family not in FAMILIES:
        hint = "did you mean 'normal'?" if family == "gaussian" else suggestion(family, FAMILIES)
        raise ValueError(f"there is no family {family!r}; {hint}")
    links = FAMILIES[family].links
    if link is not None and link not in links:
        raise ValueError(f"the {family} family has the links {listed(links)}, and not {link!r}")
    return link or links[0]
