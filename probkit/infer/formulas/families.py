"""The response distributions of a regression, and the links from its linear predictor."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from probkit import distributions as dist
from probkit.core import ops, special
from probkit.core.tensor import Tensor
from probkit.distributions.cox import RelativeHazard
from probkit.infer.messages import listed, suggestion


class Link(NamedTuple):
    """`forward` takes means to predictors, in NumPy. `logits` keeps a probability's tails exact.

    The mean of a `one_sided` link is monotone only on each side of zero.
    """

    forward: Callable[[np.ndarray], Any]
    mean: Callable[[Tensor], Tensor]
    logits: Callable[[Tensor], Tensor] | None = None
    one_sided: bool = False


LINKS = {
    "identity": Link(lambda mean: mean, lambda eta: eta),
    "log": Link(np.log, ops.exp),
    "inverse": Link(np.reciprocal, ops.reciprocal, one_sided=True),
    "sqrt": Link(np.sqrt, ops.square, one_sided=True),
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


def _shapes(eta: Tensor, link: Link, precision: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the beta with this mean, which sum to `precision`."""
    if link.logits is None:
        return link.mean(eta) * precision, (1 - link.mean(eta)) * precision
    logits = link.logits(eta)
    return special.expit(logits) * precision, special.expit(-logits) * precision


def _ordinal(eta: Tensor, link: Link, cuts: Tensor) -> Any:
    if link is LINKS["logit"] or link.logits is None:
        return dist.OrderedLogistic(eta, cuts)
    return dist.OrderedLogistic(0.0, link.logits(cuts - eta[:, None]))


def _categorical(eta: Tensor, link: Link) -> Any:
    return dist.Categorical(logits=ops.concat([ops.zeros_like(eta[:, :1]), eta], axis=1))


def _poisson(eta: Tensor, link: Link) -> Any:
    return dist.Poisson(log_rate=eta) if link is LINKS["log"] else dist.Poisson(link.mean(eta))


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(x**2)))


class Family(NamedTuple):
    """`law(eta, link, **others)` is the distribution, and `links[0]` the default link.

    `spread` names the parameter that a dispersion formula models, and `guess(y, mean)` is a rough
    value for it. `inside(y, trials, mean)` moves responses off any edge that a link sends to
    infinity. It gets some rows at a time, and the mean of all.
    `shape` names a further parameter. The `outcome` is a "number", "successes" out of trials, a
    "time" with an open baseline, or one of "two", "ordered" or unordered "levels".
    """

    law: Callable[..., Any]
    links: tuple[str, ...]
    spread: str | None = None
    guess: Callable[[np.ndarray, np.ndarray], Any] | None = None
    inside: Callable[[np.ndarray, Any, float], np.ndarray] = lambda y, trials, mean: y
    shape: str | None = None
    outcome: str = "number"


_REAL = ("identity", "log", "inverse")
_POSITIVE = ("log", "identity", "inverse", "sqrt")
_UNIT = ("logit", "probit", "cloglog", "log", "identity")
_proportion = lambda y, trials, mean: (y + 0.25) / (trials + 0.5)
_count = lambda y, trials, mean: y + 0.5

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
        shape="df",
    ),
    "beta": Family(
        lambda eta, link, precision: dist.Beta(*_shapes(eta, link, precision)),
        _UNIT,
        "precision",
        lambda y, mean: max(np.mean(mean * (1 - mean)) / np.mean((y - mean) ** 2) - 1, 0.5),
    ),
    "bernoulli": Family(
        lambda eta, link: dist.Bernoulli(**_chance(eta, link)),
        _UNIT,
        inside=_proportion,
        outcome="two",
    ),
    "binomial": Family(
        lambda eta, link, trials: dist.Binomial(trials, **_chance(eta, link)),
        _UNIT,
        inside=_proportion,
        outcome="successes",
    ),
    "beta_binomial": Family(
        lambda eta, link, trials, precision: dist.BetaBinomial(
            trials, *_shapes(eta, link, precision)
        ),
        _UNIT,
        "precision",
        lambda y, mean: 10.0,
        _proportion,
        outcome="successes",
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
    "lognormal": Family(
        lambda eta, link, scale: dist.LogNormal(eta, scale),
        ("log",),
        "scale",
        lambda y, mean: _rms(np.log(y / mean)),
    ),
    "tweedie": Family(
        lambda eta, link, dispersion, power: dist.Tweedie(link.mean(eta), dispersion, power),
        _POSITIVE,
        "dispersion",
        lambda y, mean: np.mean((y - mean) ** 2 / mean**1.5),
        lambda y, trials, mean: (y + mean) / 2,
        "power",
    ),
    "ordinal": Family(_ordinal, _UNIT[:3], outcome="ordered"),
    "categorical": Family(_categorical, _UNIT[:1], outcome="levels"),
    "cox": Family(lambda eta, link: RelativeHazard(eta), ("log",), outcome="time"),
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


def check_options(family: str, given: Collection[str]) -> None:
    """Refuse options that the family does not take, or that contradict each other."""
    if ("trials" in given) != (FAMILIES[family].outcome == "successes"):
        raise ValueError(
            "trials= goes with family='binomial' or 'beta_binomial', whose response counts "
            "successes; for a response of 0 or 1, use family='bernoulli'"
        )
    ordered = [name for name, kind in FAMILIES.items() if kind.outcome != "levels"]
    zeros = ["poisson", "negative_binomial", "binomial", "beta_binomial"]
    zeros += ["gamma", "lognormal", "weibull", "beta"]
    takers: dict[str, Collection[str]] = {
        "dispersion": [name for name, kind in FAMILIES.items() if kind.spread],
        "precision": ["normal", "student_t", "lognormal", "gamma", "tweedie"],
        **dict.fromkeys(["zero_inflation", "hurdle"], zeros),
        **dict.fromkeys(["offset", "right", "event"], ordered),
        "left": [name for name in ordered if name != "cox"],
        **dict.fromkeys(["entry", "strata"], ("cox",)),
    }
    options = {"precision": "precision_weights", "left": "left censored", "right": "censored"}
    for key, families in takers.items():
        if key in given and family not in families:
            raise ValueError(
                f"{options.get(key, key)}= goes with the families {listed(families, 20)}, and not "
                f"with {family!r}"
            )
    for a, b in [("zero_inflation", "hurdle"), ("event", "right")]:
        if a in given and b in given:
            raise ValueError(f"give {a}= or {options.get(b, b)}=, but not both")
