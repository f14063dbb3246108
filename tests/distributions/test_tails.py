"""Tails and extreme parameters, against mpmath."""

from dataclasses import dataclass
from functools import cache

import mpmath as mp
import numpy as np
import pytest

import probkit as pk
from probkit import distributions as dist

log, exp, lg, pi = mp.log, mp.exp, mp.loggamma, mp.pi


@pytest.fixture(autouse=True)
def _digits():
    with mp.workdps(100):
        yield


def log_beta(a, b):
    return lg(a) + lg(b) - lg(a + b)


@cache
def beta_series(a, b, x):
    term, total, k = mp.mpf(1), 1, 0
    while term > total * mp.eps:
        term *= (a + b + k) * x / (a + 1 + k)
        total, k = total + term, k + 1
    return exp(a * log(x) + b * mp.log1p(-x) - log_beta(a, b)) / a * total


def beta_tail(a, b, x, y):
    """The incomplete beta function, by whichever series converges fast, with digits to spare."""
    if y < (b + 1) / (a + b + 2) and y < 0.9:
        return 1 - beta_series(b, a, y)
    if x < 0.9 or (y > 1e-3 and a * y > 100):
        return beta_series(a, b, x)
    with mp.extradps(40 + int(a * y)):
        return 1 - beta_series.__wrapped__(b, a, y)


def beta_tails(a, b, x, y):
    return beta_tail(a, b, x, y), beta_tail(b, a, y, x)


def gamma_tails(a, x):
    return mp.gammainc(a, 0, x, regularized=True), mp.gammainc(a, x, mp.inf, regularized=True)


def t_density(x, df, scale=1):
    kernel = -(df + 1) / 2 * mp.log1p((x / scale) ** 2 / df)
    return kernel - log_beta(df / 2, mp.mpf(0.5)) - log(scale * mp.sqrt(df))


def t_masses(t, df):
    return beta_tails(mp.mpf(0.5), df / 2, t * t / (df + t * t), df / (df + t * t))


def t_tails(t, df):
    tail = t_masses(t, df)[1] / 2
    return (tail, 1 - tail) if t < 0 else (1 - tail, tail)


def from_hazard(h):
    return -mp.expm1(-h), exp(-h)


def mirrored(cdf):
    return lambda x, loc, scale: (cdf((x - loc) / scale), cdf((loc - x) / scale))


def log_choose(n, k):
    return lg(n + 1) - lg(k + 1) - lg(n - k + 1)


def expit(x):
    return 1 / (1 + exp(-x))


def within(low, high):
    def mass(a, b):
        return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)

    return (
        lambda loc: dist.Truncated(dist.Normal(loc, 1), low, high),
        lambda x, loc: log(mp.npdf(x - loc) / mass(low - loc, high - loc)),
        lambda x, loc: [
            mass(a - loc, b - loc) / mass(low - loc, high - loc) for a, b in [(low, x), (x, high)]
        ],
    )


@dataclass
class Extreme:
    """`log_prob` and `tails` are exact functions of `(x, *parameters)`."""

    name: str
    make: object
    log_prob: object
    tails: object
    points: list  # Each is (x, *parameters).
    density_only: tuple = ()  # Points at which the exact tails would take too long.


# fmt: off
EXTREMES = [
    Extreme("StudentT", dist.StudentT, lambda x, df, loc, s: t_density(x - loc, df, s),
            lambda x, df, loc, s: t_tails((x - loc) / s, df),
            [(-2e9, 3, 0, 1), (1e200, 0.5, 0, 1), (-1e30, 4, 1, 2), (1.5, 1e8, 0, 1),
             (-30, 1e16, 0, 1), (1e-9, 4, 0, 1), (0.04, 2, 0, 1), (3, 1e-4, 0, 1),
             (-8, 1e4, 0, 1), (-50, 300, 0, 1), (1e-10, 5, 0, 1e-12), (-2.5, 1e6, 0, 1),
             (-10, 10001, 0, 1), (0.01, 1e12, 0, 1)]),
    Extreme("Beta", dist.Beta,
            lambda x, a, b: (a - 1) * log(x) + (b - 1) * mp.log1p(-x) - log_beta(a, b),
            lambda x, a, b: beta_tails(a, b, x, 1 - x),
            [(1e-300, 2, 3), (1e-20, 1, 4), (1 - 2**-20, 0.5, 30), (0.3, 5e-4, 5e-4),
             (0.2, 3000, 2000), (3e-15, 2, 1e15), (0.5, 1e-8, 7)],
            [(0.25 + 2**-22, 2**40, 3 * 2**40), (0.5, 1e8, 1e8)]),
    Extreme("Normal", dist.Normal, lambda x, m, s: log(mp.npdf(x, m, s)), mirrored(mp.ncdf),
            [(-11, 0, 1), (40, 1, 1), (-1e6, 0, 2), (8, 0, 1), (3e-12, 0, 1e-12)]),
    Extreme("Gamma", dist.Gamma, lambda x, a, b: a * log(b) + (a - 1) * log(x) - b * x - lg(a),
            lambda x, a, b: gamma_tails(a, b * x),
            [(900, 2.5, 1), (1e-300, 1e-3, 1), (1e-300, 3, 1e-100), (1e-20, 1, 2), (130, 100.5, 1),
             (5, 1e-10, 1), (10, 500.5, 2)],
            [(2**40 + 2**20, 2**40, 1), (1e8, 1e8, 1)]),
    Extreme("InverseGamma", dist.InverseGamma,
            lambda x, a, b: a * log(b) - (a + 1) * log(x) - b / x - lg(a),
            lambda x, a, b: gamma_tails(a, b / x)[::-1],
            [(1e-3, 2, 1), (1e100, 3, 2), (1, 1e-3, 1e-3)], [(1, 1e9, 1e9 + 2**14)]),
    Extreme("Exponential", dist.Exponential, lambda x, r: log(r) - r * x,
            lambda x, r: from_hazard(r * x), [(1e-30, 3), (1e4, 3), (20, 2), (1e-200, 1e-150)]),
    Extreme("Uniform", dist.Uniform, lambda x, a, b: -log(b - a),
            lambda x, a, b: ((x - a) / (b - a), (b - x) / (b - a)),
            [(1e-30, 0, 2), (-1e-30, -3, 0)]),
    Extreme("Cauchy", dist.Cauchy, lambda x, m, s: t_density(x - m, mp.mpf(1), s),
            mirrored(lambda z: mp.atan2(1, -z) / pi), [(-1e200, 0, 1), (1e25, 1, 2), (1e-9, 0, 1)]),
    Extreme("Laplace", dist.Laplace, lambda x, m, s: -abs(x - m) / s - log(2 * s),
            mirrored(lambda z: exp(z) / 2 if z < 0 else 1 - exp(-z) / 2),
            [(-2e3, 0, 1), (70, 1, 2)]),
    Extreme("Logistic", dist.Logistic,
            lambda x, m, s: log(expit((x - m) / s) * expit((m - x) / s) / s), mirrored(expit),
            [(-2000, 0, 1), (70, 1, 2)]),
    Extreme("Gumbel", dist.Gumbel, lambda x, m, s: (m - x) / s - exp((m - x) / s) - log(s),
            lambda x, m, s: from_hazard(exp((m - x) / s))[::-1],
            [(-9, 0, 1), (2e3, 1, 2), (30, 0, 1)]),
    Extreme("LogNormal", dist.LogNormal, lambda x, m, s: log(mp.npdf(log(x), m, s) / x),
            lambda x, m, s: mirrored(mp.ncdf)(log(x), m, s), [(1e-300, 0, 1), (1e30, 2, 0.5)]),
    Extreme("HalfNormal", dist.HalfNormal, lambda x, s: log(2 * mp.npdf(x, 0, s)),
            lambda x, s: (mp.erf(x / s / mp.sqrt(2)), 2 * mp.ncdf(-x / s)),
            [(1e-30, 2), (100, 2), (8, 1)]),
    Extreme("HalfCauchy", dist.HalfCauchy, lambda x, s: log(2) + t_density(x, mp.mpf(1), s),
            lambda x, s: (2 * mp.atan2(x, s) / pi, 2 * mp.atan2(s, x) / pi),
            [(1e-30, 2), (1e200, 2)]),
    Extreme("HalfStudentT", dist.HalfStudentT, lambda x, df, s: log(2) + t_density(x, df, s),
            lambda x, df, s: t_masses(x / s, df),
            [(1e-200, 3, 2), (1e30, 3, 2), (0.05, 3, 1), (20, 1e12, 1)]),
    Extreme("Weibull", dist.Weibull,
            lambda x, k, s: log(k / s) + (k - 1) * log(x / s) - (x / s) ** k,
            lambda x, k, s: from_hazard((x / s) ** k),
            [(1e-200, 4, 2), (300, 2, 3), (1000 + 2**-12, 1e6, 1000), (1e30, 1e-3, 1)]),
    Extreme("Bernoulli", lambda z: dist.Bernoulli(logits=z),
            lambda k, z: -mp.log1p(exp((1 - 2 * k) * z)), lambda k, z: (expit(-z), expit(z)),
            [(0, 900), (0, -40)], [(1, 40), (1, -900)]),
    Extreme("Binomial", lambda n, z: dist.Binomial(n, logits=z),
            lambda k, n, z: log_choose(n, k) - k * mp.log1p(exp(-z)) - (n - k) * mp.log1p(exp(z)),
            lambda k, n, z: beta_tails(n - k, k + 1, expit(-z), expit(z)),
            [(0, 10, -40), (3, 10, 900), (3, 10, -900), (400, 5000, 0.5), (2, 2**40, -27)],
            [(2**39 + 2**20, 2**40, 0), (10, 10, 40)]),
    Extreme("Categorical", lambda z: dist.Categorical(logits=pk.stack([0 * z, z, 2 * z], axis=-1)),
            lambda k, z: k * z - log(1 + exp(z) + exp(2 * z)),
            lambda k, z: [sum(exp(j * z) for j in js) / (1 + exp(z) + exp(2 * z))
                          for js in (range(int(k) + 1), range(int(k) + 1, 3))],
            [(0, -50), (1, 900), (1, -900)]),
    Extreme("Poisson", dist.Poisson, lambda k, r: k * log(r) - r - lg(k + 1),
            lambda k, r: gamma_tails(k + 1, r)[::-1],
            [(0, 1e-30), (500, 3), (3, 2000), (5, 1e-200)], [(2e7, 2e7), (2**50 + 2**25, 2**50)]),
    Extreme("Poisson log_rate", lambda z: dist.Poisson(log_rate=z),
            lambda k, z: k * z - exp(z) - lg(k + 1), lambda k, z: gamma_tails(k + 1, exp(z))[::-1],
            [(2, -900), (0, 20)], [(24154000, 17)]),
    Extreme("NegativeBinomial", dist.NegativeBinomial,
            lambda k, m, r: log_choose(k + r - 1, k) - r * mp.log1p(m / r) + k * log(m / (m + r)),
            lambda k, m, r: beta_tails(r, k + 1, r / (r + m), m / (r + m)),
            [(5, 3, 1e8), (5, 3, 1e16), (0, 1e9, 1e-3), (3000, 2, 0.5), (2, 1e-20, 3)],
            [(1e9, 2e9, 2), (2**40, 2**40, 2**42)]),
    Extreme("Truncated far", *within(45, 46),
            [(45.01, 0), (45.9, 0), (45 + 2**-30, 0), (45.5, 99)]),
    Extreme("Truncated narrow", *within(1, 1 + 2**-22), [(1 + 2**-23, 0.3)]),
    Extreme("Mixture", lambda m: dist.Mixture([0.25, 0.75], [dist.Normal(m), dist.Laplace()]),
            lambda x, m: log(mp.npdf(x - m) / 4 + 3 * exp(-abs(x)) / 8),
            lambda x, m: [mp.ncdf(s * (x - m)) / 4 + (3 * exp(s * x) / 8 if s * x < 0
                          else (6 - 3 * exp(-s * x)) / 8) for s in (1, -1)],
            [(-2000, 1), (50, 45)]),
]
# fmt: on
every = pytest.mark.parametrize("case", EXTREMES, ids=lambda case: case.name)


def exact_logs(case, point):
    cdf, sf = case.tails(*point)
    return (log(cdf), mp.log1p(-cdf)) if cdf < sf else (mp.log1p(-sf), log(sf))


def columns(points, dtype=np.float64):
    """The points that the dtype can hold, as arrays and as exact numbers."""
    low, high = float(np.finfo(dtype).tiny), float(np.finfo(dtype).max)
    points = [p for p in points if all(x == 0 or low < abs(x) < high for x in p)]
    arrays = np.array(points, dtype)
    return arrays.T, [[mp.mpf(float(x)) for x in point] for point in arrays]


def check(found, expected, points, rtol, what, atol=0):
    limits = np.finfo(found.dtype)
    errors = [
        f"{what} at {[float(x) for x in point]}: {value!r}, not {float(exact)!r}"
        for value, exact, point in zip(found.tolist(), expected, points)
        if abs(exact) < limits.max
        and not abs(value - exact) <= rtol * abs(exact) + limits.tiny + atol
    ]
    assert not errors, "\n".join(errors)


@every
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-10), (np.float32, 1e-4)])
def test_values(case, dtype, rtol):
    (x, *args), points = columns([*case.points, *case.density_only], dtype)
    check(
        case.make(*args).log_prob(x), [case.log_prob(*p) for p in points], points, rtol, "log_prob"
    )
    (x, *args), points = columns(case.points, dtype)
    d, (lower, upper) = case.make(*args), zip(*[exact_logs(case, p) for p in points])
    for name, logs in [("cdf", lower), ("sf", upper)]:
        check(getattr(d, f"log_{name}")(x), logs, points, rtol, f"log_{name}")
        check(getattr(d, name)(x), list(map(exp, logs)), points, rtol, name)


@every
def test_compiled_log_prob(case):
    (x, *args), points = columns([*case.points, *case.density_only])
    found = pk.jit(lambda x, *args: case.make(*args).log_prob(x))(x, *args)
    check(found, [case.log_prob(*p) for p in points], points, 1e-10, "log_prob")


def exact_slope(function, point, i):
    step = (abs(point[i]) or 1e-15 * max(1, abs(point[0]))) * mp.mpf(10) ** -30
    ends = [function([*point[:i], point[i] + h, *point[i + 1 :]]) for h in (step, -step)]
    return (ends[0] - ends[1]) / (2 * step)


def moving(case, arrays):
    """The positions of the arguments that have derivatives."""
    skipped = case.make(*arrays[1:]).support.is_discrete + (case.name == "Binomial")
    return tuple(range(skipped, len(arrays)))


# Slopes below these are not resolved: by the oracle's differences, or where terms of order 1
# (a narrow truncation) or 1 / dispersion (the negative binomial's tails) cancel.
FLOORS = {"Truncated narrow": 1e-15, "NegativeBinomial": 1e-21}


def check_slopes(case, method, function, points):
    arrays, points = columns(points)
    wanted = moving(case, arrays)
    slopes = pk.grad(lambda x, *a: pk.sum(getattr(case.make(*a), method)(x)), wanted)(*arrays)
    for i, found in zip(wanted, slopes):
        expected = [exact_slope(function, p, i) for p in points]
        check(found, expected, points, 1e-8, f"slope {i} of {method}", FLOORS.get(case.name, 1e-45))


@every
def test_slopes_of_log_prob(case):
    check_slopes(case, "log_prob", lambda p: case.log_prob(*p), [*case.points, *case.density_only])


@pytest.mark.slow
@every
@pytest.mark.parametrize("side", [0, 1])
def test_slopes_of_tails(case, side):
    method = ("log_cdf", "log_sf")[side]
    check_slopes(case, method, lambda p: exact_logs(case, p)[side], case.points)


@every
def test_quantiles_invert_the_lower_tail(case):
    (x, *args), points = columns(case.points)
    p = np.array([float(case.tails(*point)[0]) for point in points])
    usable = (p > 1e-300) & (p < 0.999) & (abs(p - 0.5) > 1e-3)
    np.testing.assert_allclose(case.make(*args).quantile(p).numpy()[usable], x[usable], rtol=1e-10)


def test_vector_families():
    a, x = [2.0**40, 2.0**41, 2.0**40], [0.25 + 2**-22, 0.5, 0.25 - 2**-22]
    exact = lg(sum(a)) + sum((k - 1) * log(p) - lg(k) for k, p in zip(a, x))
    assert float(dist.Dirichlet(a).log_prob(x)) == pytest.approx(float(exact), rel=1e-10)
    exact = lg(sum(a) + 1) + sum(k * log(p) - lg(k + 1) for k, p in zip(a, x))
    found = dist.Multinomial(sum(a), probs=x).log_prob(a)
    assert float(found) == pytest.approx(float(exact), rel=1e-10)
    for df, far in [(3, 1e200), (1e16, 1.5), (1e-3, 7.0)]:
        df = mp.mpf(df)  # In two dimensions the constant does not depend on df.
        exact = -log(2 * pi) - (df + 2) / 2 * mp.log1p(mp.mpf(far) ** 2 / df)
        found = dist.MultivariateStudentT(float(df), 0, np.eye(2)).log_prob([far, 0])
        assert float(found) == pytest.approx(float(exact), rel=1e-10)


def test_statistics_at_extreme_parameters():
    def t_entropy(df):
        digammas = mp.digamma((df + 1) / 2) - mp.digamma(df / 2)
        return (df + 1) / 2 * digammas - t_density(0, df)

    def t_information(df):
        trigammas = mp.polygamma(1, df / 2) - mp.polygamma(1, (df + 1) / 2)
        return trigammas / 4 - (df + 5) / (2 * df * (df + 1) * (df + 3))

    def beta_entropy(a):
        return log_beta(a, a) + 2 * (a - 1) * (mp.digamma(2 * a) - mp.digamma(a))

    for size in 0.01, 39.0, 41.0, 1e4, 1e12:
        a = mp.mpf(size)
        pairs = [
            (dist.StudentT(size).entropy(), t_entropy(a)),
            (dist.StudentT(size).fisher_information()[0, 0], t_information(a)),
            (dist.Gamma(size).entropy(), a + lg(a) + (1 - a) * mp.digamma(a)),
            (dist.Beta(size, size).entropy(), beta_entropy(a)),
        ]
        if size > 1:
            variance = mp.gamma(1 + 2 / a) - mp.gamma(1 + 1 / a) ** 2
            pairs.append((dist.Weibull(size).variance(), variance))
        for found, exact in pairs:
            assert float(found) == pytest.approx(float(exact), rel=1e-10, abs=0)
