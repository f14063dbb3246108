import numpy as np
import pytest

import probkit as pk
from probkit import exp
from probkit.optim import least_squares


def rational(degree):
    def model(b, x):
        above = sum(b[i] * x**i for i in range(degree + 1))
        return above / (1 + sum(b[degree + i] * x**i for i in range(1, degree + 1)))

    return model


def enso(b, x):
    cycles = [(12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])]
    angle = 2 * np.pi * x
    return b[0] + sum(c * pk.cos(angle / t) + s * pk.sin(angle / t) for t, c, s in cycles)


def gauss(b, x):
    peaks = [b[i] * exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5)]
    return b[0] * exp(-b[1] * x) + sum(peaks)


def lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


NIST = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], gauss),
    "Hahn1": rational(3),
    "Kirby2": rational(2),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], lanczos),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, z: b[0] - b[1] * x * exp(-b[2] * z),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - pk.atan(b[2] / (x - b[3])) / np.pi,
    "Thurber": rational(3),
}


def read_nist(path):
    lines = path.read_text().splitlines()
    table = [line.split()[2:] for line in lines[40:58] if line.split()[1:2] == ["="]]
    y, *x = np.loadtxt(lines[60:]).T
    return np.array(table, float).T, x, np.log(y) if path.stem == "Nelson" else y


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", NIST)
def test_certified_digits(reference, name, start):
    table, x, y = read_nist(reference / "nist" / f"{name}.dat")
    result = least_squares(lambda b: NIST[name](b, *x) - y, table[start])
    assert result.success, result.message
    np.testing.assert_allclose(result.x, table[2], rtol=1e-7)
    if name != "Lanczos1":  # Its residuals are rounding errors.
        np.testing.assert_allclose(result.stderr, table[3], rtol=1e-5)


T, Y = np.arange(5.0), np.array([0.9, 3.2, 4.8, 7.1, 9.0])


def test_a_line_in_trees():
    result = least_squares(
        lambda p: {
            "head": p["a"] + p["b"] * T[:2] - Y[:2],
            "tail": p["a"] + p["b"] * T[2:] - Y[2:],
        },
        {"a": 0.0, "b": 0.0},
    )
    (slope, intercept), cov = np.polyfit(T, Y, 1, cov=True)
    assert result.x == {"a": pytest.approx(intercept), "b": pytest.approx(slope)}
    np.testing.assert_allclose(result.cov, cov[::-1, ::-1])
    np.testing.assert_allclose(result.fun, intercept + slope * T - Y)
    assert result.cost == pytest.approx(result.fun @ result.fun / 2)


def test_undetermined_unknowns_have_no_finite_error():
    result = least_squares(lambda b: b[0] + b[1] + b[2] * T - Y, np.zeros(3))
    assert result.success
    assert np.isinf(result.stderr[:2]).all()
    assert result.stderr[2] == pytest.approx(np.polyfit(T, Y, 1, cov=True)[1][0, 0] ** 0.5)


def test_fewer_residuals_than_unknowns():
    result = least_squares(lambda b: pk.sum(b**2) - 1, [2.0, 1.0])
    assert result.success
    assert result.x @ result.x == pytest.approx(1)


def test_bounds():
    result = least_squares(lambda b: b[0] + b[1] * T - Y, [0.0, 0.0], bounds=(None, [9, 1.5]))
    np.testing.assert_allclose(result.x, [np.mean(Y - 1.5 * T), 1.5])
    assert np.isnan(result.stderr[1])


@pytest.mark.parametrize(
    "residuals", [lambda b: exp(-b), lambda b: [1 / b, 1.0], lambda b: 1 + 0 * b]
)
def test_no_success_without_a_minimum(residuals):
    assert not least_squares(residuals, 1.0).success


def test_a_missing_value_is_named():
    with pytest.raises(ValueError, match="residual 1 is nan"):
        least_squares(lambda b: b - np.array([1.0, np.nan]), 0.0)


def test_a_broken_stick_whose_knot_ends_on_a_data_point():
    t = np.linspace(0, 10, 30)
    y = 2 * np.maximum(t - 4, 0) + np.random.default_rng(0).normal(size=30)
    result = least_squares(lambda p: p[0] * pk.maximum(t - p[1], 0) - y, [1.0, 3.0])
    column = np.maximum(t - t[12], 0)
    assert result.success and "kink" in result.message
    np.testing.assert_allclose(result.x, [column @ y / (column @ column), t[12]], 1e-7)
