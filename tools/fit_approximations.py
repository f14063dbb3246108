"""Fit the coefficients in probkit/core/approximations/coefficients.py, and rewrite that file.

Each fit is the shortest whose error adds under half a rounding to the function that uses it.
Run `python tools/fit_approximations.py` from the repository's root; it needs mpmath.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mpmath import mp, mpf

mp.dps = 110
TARGET = Path("probkit/core/approximations/coefficients.py")
HEADER = '''"""Fitted coefficients, constant term first, for floats of 32 and of 64 bits.

Written by tools/fit_approximations.py. A ratio is a numerator and a denominator.
"""

# fmt: off'''


class Problem(NamedTuple):
    """A function to fit, and by how much its error counts towards the final relative error."""

    formula: str
    function: Callable[[Any], Any]
    weight: Callable[[Any], Any]
    low: float
    high: float
    ratio: bool = False
    warp: Callable[[Any], Any] = lambda x: x  # From the interval to the argument.


def fit(points: list[Any], values: list[Any], weights: list[Any], top: int, bottom: int) -> Any:
    """Near-minimax P / Q and its error: linearised least squares, reweighted by Lawson's rule."""
    rows = [
        [x**k for k in range(top)] + [-y * x**k for k in range(1, bottom)]
        for x, y in zip(points, values)
    ]
    columns = list(zip(*rows))
    emphasis, below = [mpf(1)] * len(points), [mpf(1)] * len(points)
    for sweep in range(6):
        scale = [e * (w / q) ** 2 for e, w, q in zip(emphasis, weights, below)]
        scaled = [[s * c for s, c in zip(scale, column)] for column in columns]
        gram = mp.matrix([[mp.fdot(a, b) for b in columns] for a in scaled])
        solution = list(mp.lu_solve(gram, mp.matrix([mp.fdot(a, values) for a in scaled])))
        p, q = solution[:top], [mpf(1), *solution[top:]]
        below = [mp.polyval(q[::-1], x) for x in points]
        errors = [
            abs(w * (mp.polyval(p[::-1], x) / d - y))
            for x, y, w, d in zip(points, values, weights, below)
        ]
        if sweep >= 2:
            emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors)]
    return p, q, max(errors)


def shortest(problem: Problem) -> dict[int, Any]:
    """The coefficients for each width of float."""
    middle, half = (mpf(problem.high) + problem.low) / 2, (mpf(problem.high) - problem.low) / 2
    points = [problem.warp(middle + half * mp.cospi((k + mpf(0.5)) / 56)) for k in range(56)]
    values, weights = [*map(problem.function, points)], [*map(problem.weight, points)]
    found: dict[int, Any] = {}
    count = 2
    while 64 not in found:
        top, bottom = ((count + 1) // 2, count // 2 + 1) if problem.ratio else (count, 1)
        p, q, error = fit(points, values, weights, top, bottom)
        for width, digits in ((32, 24), (64, 53)):
            if width not in found and error < 2.0 ** -(digits + 1):
                found[width] = (p, q) if problem.ratio else p
        count += 3 if 32 in found and error > 1e-12 else 1
    return found


def atanh_series(z: Any) -> Any:
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


def stirling(z: Any) -> Any:
    x = 1 / mp.sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def gammaln_ratio(t: Any) -> Any:
    return mp.loggamma(1 + t) / (t * (t - 1))


ROOT = mp.findroot(mp.digamma, 1.46)


def digamma_ratio(x: Any) -> Any:
    return (mp.digamma(x + 1) - 1 / ROOT) / (x - ROOT)


def erfcx(x: Any) -> Any:
    return mp.exp(x * x) * mp.erfc(x)


def erfc_root(t: Any) -> Any:
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / 2) + t * t, t - 0.5 / t)


def pinned(function: Callable[[Any], Any], end: int) -> Callable[[Any], Any]:
    """The slope from the value at the far end, where Horner's rule rounds the most."""
    return lambda x: (function(x) - function(mpf(end))) / (end - x)


# fmt: off
EDGE = 0.85**2
PROBLEMS = {
    "EXP": Problem(
        "(exp(r) - 1 - r) / r^2", lambda r: (mp.expm1(r) - r) / r**2, lambda r: r * r / mp.exp(r),
        -0.3467, 0.3467),
    "EXPM1": Problem(
        "The same, to the relative accuracy of exp(r) - 1", lambda r: (mp.expm1(r) - r) / r**2,
        abs, -0.3467, 0.3467),
    "LOG": Problem(
        "(2 atanh(s) - 2 s) / s^3 in z = s^2, for |s| < 0.172", atanh_series, lambda z: z / 2,
        0, 0.02944),
    "LOG_WIDE": Problem("The same for |s| < 1/3", atanh_series, lambda z: z / 2, 0, 1 / 9),
    "LOG1PMX": Problem(
        "The same, to the relative accuracy of log(1 + x) - x", atanh_series,
        lambda z: mp.sqrt(z) / 2, 0, 1 / 9),
    "LOG_LONG": Problem(
        "(2 atanh(s) - 2 s - 2 s^3 / 3) / s^5, with the 12 more bits that powers need",
        lambda z: (atanh_series(z) - mpf(2) / 3) / z, lambda z: 2048 * z * z, 0, 0.02944),
    "SIN": Problem(
        "(sin(r) - r) / r^3 in z = r^2", lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z, abs, 0, 0.625),
    "COS": Problem(
        "(cos(r) - 1) / r^2 in z = r^2", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: 1.5 * z, 0, 0.625),
    "COT": Problem(
        "g(r^2), where pi cot(pi r) = (1 - 4 r^2) (1 / r + r g(r^2)), for |r| < 1/2",
        lambda z: (mp.cospi(r := mp.sqrt(z)) / mp.sincpi(r) / (1 - 4 * z) - 1) / z, abs,
        0, 0.25, True),
    "GAMMALN_FAR": Problem(
        "x times the remainder of Stirling's formula, in 1 / x^2, for x > 8", stirling,
        lambda z: mp.sqrt(z) / 8, 0, 1 / 64),
    "GAMMALN_NEAR": Problem(
        "(g(t) - g(7)) / (7 - t), where g(t) = gammaln(1 + t) / (t (t - 1))",
        pinned(gammaln_ratio, 7), lambda t: (7.5 - t) / gammaln_ratio(t), 0, 7, True),
    "DIGAMMA_FAR": Problem(
        "x^2 (log(x) - 1 / (2 x) - digamma(x)), in 1 / x^2, for x > 8",
        lambda z: (-mp.log(z) / 2 - mp.sqrt(z) / 2 - mp.digamma(1 / mp.sqrt(z))) / z,
        lambda z: z / 2, 0, 1 / 64),
    "DIGAMMA_NEAR": Problem(
        "(g(x) - g(8)) / (8 - x), where g(x) = (digamma(x + 1) - 1 / root) / (x - root)",
        pinned(digamma_ratio, 8), lambda x: (8.5 - x) * x * (x - ROOT) / (x * mp.digamma(x)),
        0, 8, True),
    "ERF": Problem(
        "erf(x) / x - 1 in x^2, for |x| < 1", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: 1, 0, 1),
    "ERFCX": Problem(
        "h(x), where 1 / erfcx(x) = 1 + sqrt(pi) x (1 - h(x)), for x > 0",
        lambda x: 1 - (1 / erfcx(x) - 1) / (mp.sqrt(mp.pi) * x),
        lambda x: mp.sqrt(mp.pi) * x * erfcx(x), 0, 1, True, lambda u: 3 * u / (1 - u)),
    "ERFINV_NEAR": Problem(
        "(erfinv(y) / y - sqrt(pi) / 2) / y^2 in 0.85^2 - y^2",
        lambda w: (mp.erfinv(y := mp.sqrt(EDGE - w)) / y - mp.sqrt(mp.pi) / 2) / y**2,
        lambda w: EDGE - w, 0, EDGE, True),
    "ERFINV_FAR": Problem(
        "t - x, where erfc(x) / 2 = exp(-t^2), in t - 1.6, for t < 27.3",
        lambda u: u + 1.6 - erfc_root(u + 1.6), lambda u: 1 / (u + 1), 0, 3.2847, True, mp.expm1),
}
# fmt: on


def literal(coefficients: list[Any], indent: int) -> str:
    text = "(" + ", ".join(repr(float(c)) for c in coefficients) + "),"
    margin = " " * indent
    return textwrap.fill(text, 100, initial_indent=margin, subsequent_indent=margin + " ")


def main() -> None:
    lines = [HEADER]
    for name, problem in PROBLEMS.items():
        lines += [f"# {problem.formula}", f"{name} = {{"]
        for width, found in shortest(problem).items():
            if problem.ratio:
                lines += [f"    {width}: (", *[literal(part, 8) for part in found], "    ),"]
            else:
                lines.append(f"    {width}: {literal(found, 8).lstrip()}")
        lines.append("}")
    lines += [
        f"GAMMALN_END = {float(gammaln_ratio(mpf(7)))!r}",
        f"DIGAMMA_END = {float(digamma_ratio(mpf(8)))!r}",
        f'DIGAMMA_ROOT = "{mp.nstr(ROOT, 40)}"',
    ]
    TARGET.write_text("\n".join(lines) + "\n# fmt: on\n")


if __name__ == "__main__":
    main()
