"""One program serves series of near lengths and any values, and gives each its own answers."""

from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.structural import UnobservedComponents

import probkit as pk
from probkit import distributions as dist
from probkit.core.context import searching
from probkit.infer.graph import programs
from probkit.infer.graph.programs import ModelProgram

POINT = np.array([0.3, -0.4])


def series(length):
    return np.random.default_rng(length).normal(size=length)


def smoothed(x, y, reverse=False):
    return pk.scan(lambda c, e: (pk.tanh(x[0] * c + e),) * 2, y[0], y + x[1], reverse=reverse)[1]


def looked_up(x, y):
    return pk.scan(lambda c, t: (x[0] * c + y[t - 2], c), 0.0, pk.arange(len(y)))[1]


def filled(x, y):
    def step(state):
        t, table = state
        return t + 1, table.at[len(y) - 1 - t].set(x[1] * t)

    return pk.while_loop(lambda state: state[0] < 3, step, (0, y))[1]


def columns(y):
    return pk.stack([y, pk.cos(y)], axis=1)


# Each takes the unknowns and a series, and gives a series of about that length.
STEPS = {
    "backward": lambda x, y: smoothed(x, y, reverse=True),
    "last carry": lambda x, y: y * pk.scan(lambda c, e: (x[0] * c + e, None), 1.0, y)[0],
    "lookups": looked_up,
    "differences": lambda x, y: y[1:] - x[0] * y[:-1],
    "ends": lambda x, y: y * y[-1] + y[0] * pk.sum(y[-3:] ** 2),
    "reversed": lambda x, y: y[::-1] * pk.exp(y),
    "joined": lambda x, y: pk.concat([x[:1], y, x[1:] * y[-1]]),
    "running sum": lambda x, y: pk.cumulative_sum(y) / len(y),
    "extremes": lambda x, y: y * y.max() + pk.minimum(y, 0.0).min() + y[y.argmax()],
    "mean": lambda x, y: (y - y.mean()) / y.std(),
    "products": lambda x, y: columns(y) @ (columns(y).T @ columns(y) @ x) / len(y),
    "rotated": lambda x, y: pk.linalg.qr(columns(y))[0][:, 1] ** 2,
    "singular values": lambda x, y: y / pk.linalg.svd(columns(y), full_matrices=False)[1][0],
    "added up": lambda x, y: pk.zeros(len(y)).at[np.arange(len(y))[::-1] // 2 * 2].add(y),
    "set": lambda x, y: pk.zeros(len(y)).at[np.arange(len(y))[::-1]].set(y) + y,
    "first set": lambda x, y: y.at[0].set(x[1]).at[-2:].set(y[:2]),
    "rest set": lambda x, y: pk.zeros(len(y)).at[:0:-1].set(y[:-1]) + y,
    "lag added": lambda x, y: y.at[1:].add(x[0] * y[:-1]),
    "column set": lambda x, y: columns(y).at[:, 1].set(y**2) @ x,
    "branch": lambda x, y: pk.cond(x[0] > 0, lambda: y - y[-2], lambda: y**2),
    "constant branches": lambda x, y: y * pk.cond(x[1] > 0, *[lambda: series(len(y))] * 2),
    "table in a loop": filled,
    "compiled": lambda x, y: pk.jit(lambda y: y[:-1] * y.mean())(y),
    "few sweeps": lambda x, y: pk.scan(lambda c, _: (pk.cos(c * x[0]), None), y, length=3)[0],
    "diagonal": lambda x, y: y * pk.linalg.trace(pk.cos(y[:4, None] * y[-4:])),
    "root at zero": lambda x, y: pk.sqrt(pk.abs(y * (np.arange(len(y)) % 2))) + y,
}
RIGID = {
    "sorted": lambda x, y: pk.sort(y) * y,
    "corner set": lambda x, y: columns(y).at[0, 1].set(x[0]) @ x,
    "flattened": lambda x, y: columns(y).ravel()[: len(y)],
    "pairs": lambda x, y: pk.mean(pk.cos(y[:, None] - y), axis=1),
    "carried table": lambda x, y: pk.scan(lambda c, e: (c * x[0] + e, None), y, y)[0],
}


def program_of(steps, length):
    def terms(x):
        y = smoothed(x, pk.asarray(series(length)))
        for step in steps:
            y = step(x, y)
        return [pk.sin(y + 1)]

    return ModelProgram(terms, pk.asarray(POINT))


def check_against_the_whole(program):
    padded = program.as_series()
    with searching():
        found, expected = (
            pk.value_and_grad(lambda x, p=p: pk.sum(p(x)[0]))(POINT) for p in (padded, program)
        )
    for a, b in zip(found, expected):
        assert_allclose(a, b, 1e-9, 1e-10)
    return padded


@pytest.mark.parametrize("name", STEPS)
def test_padding_changes_no_result_and_near_lengths_share_code(name):
    padded = check_against_the_whole(program_of([STEPS[name]], 23))
    assert padded.key() == program_of([STEPS[name]], 58).as_series().key()


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([*STEPS]), min_size=2, max_size=3),
    st.sampled_from([12, 62, 63, 64, 65, 255, 256, 257]),
)
def test_operations_compose_at_any_length(names, length):
    check_against_the_whole(program_of([STEPS[name] for name in names], length))


@pytest.mark.parametrize("name", RIGID)
def test_what_cannot_be_padded_is_left(name):
    assert program_of([RIGID[name]], 23).as_series() is None


@pytest.mark.parametrize("length", [24, 35, 36, 37, 40])
def test_a_series_may_be_cut_from_a_flattened_matrix_or_joined_to_its_length(length):
    def mixed(x, y):
        flat = pk.cos(y[:6, None] * y[-6:]).ravel()
        return y * pk.sum(flat[:30] ** 3) + pk.concat([y[:23], y[-13:]]) @ flat

    program = program_of([mixed], length)
    assert program.as_series() is None if length == 36 else check_against_the_whole(program)


def test_a_panel_of_a_few_series_is_padded_in_time():
    def program(length):
        panel = pk.asarray(series(3 * length).reshape(3, length))
        terms = lambda x: [pk.vmap(lambda y: pk.sum(smoothed(x, y) ** 2))(panel)]
        return ModelProgram(terms, pk.asarray(POINT))

    assert check_against_the_whole(program(23)).key() == program(58).as_series().key()


def past(x, y):
    return pk.scan(lambda c, e: (c, pk.mean(pk.cos(y * e))), 0.0, y)[1]


def waves(x, y):
    return pk.mean(pk.cos(pk.sin(y[:, None] * np.arange(100))), axis=1)


@pytest.mark.parametrize(("steps", "length"), [([past], 260), ([waves], 260), ([], 4200)])
def test_costly_padding_is_at_most_a_quarter(steps, length):
    padded = program_of(steps, length).as_series()
    assert max(x.size for x in padded.arrays) <= 1.25 * length


def test_an_index_past_the_true_end_still_raises():
    ahead = lambda x, y: pk.scan(lambda c, t: (c + y[t + 1], c), 0.0, pk.arange(len(y)))[1]
    with pytest.raises(IndexError, match="index 23 is out of range for axis 0, of length 23"):
        program_of([ahead], 23).as_series()(pk.asarray(POINT))


def test_numbers_from_the_data_are_not_in_the_code():
    def key(y):
        step = lambda x: lambda c, _: (c * x[0] / len(y) + y.std(), None)
        terms = lambda x: [pk.scan(step(x), y[0], length=3)[0]]
        return ModelProgram(terms, pk.asarray(POINT)).key()

    assert key(series(20)) == key(series(30))


def local_level(m, y):
    noise, level = (m.param(name, support=dist.positive) for name in ("noise", "level"))
    m.observe("y", dist.LinearGaussianStateSpace(len(y), 1, level, 1, noise), y)


@pytest.mark.slow
def test_state_space_fits_of_other_lengths_compile_nothing(monkeypatch):
    monkeypatch.setattr(programs, "_forms", OrderedDict())
    for length in (70, 131, 250):
        y = np.cumsum(series(length)) + 2 * series(length + 1)[1:]
        y[5] = np.nan
        fit = pk.Model(local_level, {"y": y}).fit()
        rival = UnobservedComponents(y, "local level", use_exact_diffuse=True)
        expected = rival.fit(disp=0, method="bfgs", gtol=1e-8, cov_type="approx")
        assert_allclose(fit.estimates, expected.params, 1e-4)
        assert_allclose(fit.errors, expected.bse, 1e-3)
    assert len(programs._forms) == 1


def test_a_variable_is_read_afresh():
    scale = pk.Variable(1.0)
    program = program_of([lambda x, y: y * scale], 23)
    padded = program.as_series()
    scale.assign(3.0)
    assert_allclose(padded(pk.asarray(POINT))[0], pk.sum(program(pk.asarray(POINT))[0]))
