"""The regularised incomplete gamma and beta functions."""

from __future__ import annotations

from probkit.core import ops
from probkit.core.control import cond, while_loop
from probkit.core.control.pointwise import AUTOMATIC, pointwise
from probkit.core.special.gamma import log_beta_kernel, log_gamma_kernel
from probkit.core.special.logarithms import log1mexp


def _fraction(first, term):
    def step(state):
        k, f, c, d, _ = state
        top, bottom = term(k)
        d, c = 1 / (bottom + top * d), bottom + top / c
        return k + 1, f * c * d, c, d, ops.where(abs(c * d - 1) > 4e-16, k + 8, state[4])

    one = ops.ones_like(first)
    return while_loop(
        lambda s: (s[0] < s[4]) & (s[0] < 3000), step, (one, first, first, 0 * one, 8 * one)
    )[1]


def _gamma_tail(a, x, upper=False):
    below = x < a + 1
    low = lambda k: (ops.where(k % 2 == 1, -(a + (k - 1) / 2) * x, k / 2 * x), a + k)
    f = cond(
        below,
        lambda: _fraction(a, low),
        lambda: _fraction(x + 1 - a, lambda k: (k * (a - k), x + 2 * k + 1 - a)),
    )
    tail = ops.where(x == float("inf"), -x, log_gamma_kernel(a, x) - ops.log(f))
    return ops.where(below != upper, tail, log1mexp(tail))


def _beta_tail(a, b, x, y):
    below = x * (b + 1) < y * (a + 1)
    kernel = log_beta_kernel(a, b, x, y)
    a, b, x, y = [ops.where(below, *p) for p in ((a, b), (b, a), (x, y), (y, x))]
    lead = a * y - b * x + 1

    def term(m):
        top = (a + m - 1) * (a + b + m - 1) * m * (b - m) * x * x / (a + 2 * m - 1) ** 2
        rest = (a + m) * (lead + m * (1 + y)) / (a + 2 * m + 1)
        return top, m + m * (b - m) * x / (a + 2 * m - 1) + rest

    tail = kernel - ops.log(_fraction(a * lead / (a + 1), term))
    return ops.where(below, tail, log1mexp(tail))


_log_gammainc = pointwise("log_gammainc", "", _gamma_tail, AUTOMATIC, AUTOMATIC, domain=(0.5, 4.0))
log_betainc = pointwise("log_betainc", "", _beta_tail, *[AUTOMATIC] * 4, register=False)


def log_gammainc(a, x):
    return _log_gammainc(a, x)


def log_gammaincc(a, x):
    return _log_gammainc(a, x, upper=True)


def gammainc(a, x):
    return ops.exp(log_gammainc(a, x))


def gammaincc(a, x):
    return ops.exp(log_gammaincc(a, x))


def betainc(a, b, x):
    a, b, x = ops.promote(a, b, x, kinds="f")
    return ops.exp(log_betainc(a, b, x, 1 - x))
