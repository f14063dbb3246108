"""Many chains, and many refits, at once on a GPU."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist
from probkit.infer.fitting import subsets
from probkit.infer.results import bootstrap, validation
from probkit.infer.sampling import chain, together
from tests.cuda import toolchain
from tests.cuda.checks import in_both_orders, normal
from tests.cuda.test_models import DATA, grouped, line

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
GPU = "cuda:1"
# Rounding errors grow along a chain, so only short ones can be compared draw by draw.
SHORT = {"chains": 3, "warmup": 12, "draws": 5, "seed": 0, "max_depth": 4, "progress": False}


def wide(m, x, y):
    """Too many unknowns for a dense metric."""
    effects = m.param("b", dist.Normal(0, 1), shape=60)
    m.observe("y", dist.Normal(effects * x[:60], 1.0), y[:60])


def shares(m, x, y):
    """A simplex takes a cumulative sum."""
    w = m.param("b", dist.Dirichlet(pk.ones(3, device=x.device)))
    m.observe("y", dist.Normal(w[0] * x, 1 + w[1]), y)


def factorised(m, x, y):
    """The factorisation is CuPy's, so the host has to run the trajectory."""
    b = m.param("b", dist.Normal(0, 1))
    root = pk.linalg.cholesky(pk.eye(20, device=b.device) * (1 + b * b) + 0.1)
    m.observe("y", dist.Normal(b * x, root[3, 3]), y)


@pytest.fixture
def stretches(activity, monkeypatch):
    """The chains, launches and waits of each call for all chains, after the one that compiles."""
    found, call = [], together._Batch.__call__

    def counted(batch, calls):
        call(batch, calls[:1])
        activity.clear()
        results = call(batch, calls)
        found.append((len(calls), activity.launches + activity.operations, activity.waits))
        return results

    monkeypatch.setattr(together._Batch, "__call__", counted)
    return found


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (line, {}),
        (grouped, {}),
        (wide, {}),
        (shares, {}),
        (factorised, {"warmup": 0, "max_depth": 2}),
        (grouped, {"warmup": 0, "draws": 2, "max_depth": 2, "marginalize": True}),
    ],
    ids=["line", "random effects", "wide", "simplex", "factorised", "marginalised"],
)
def test_chains_draw_as_on_the_cpu(model, options, device):
    expected = pk.Model(model, DATA).sample(**SHORT | options)
    for _ in in_both_orders():
        found = pk.Model(model, DATA, device=device).sample(**SHORT | options)
        assert_allclose(found.draws["b"], expected.draws["b"], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("model", "launches", "waits"), [(line, 1, 1), (grouped, 2, 2), (shares, 2, 1)]
)
def test_a_stretch_of_all_chains_is_one_kernel(model, launches, waits, stretches):
    pk.Model(model, DATA, device=GPU).sample(**SHORT | {"chains": 7})
    assert stretches[0][0] == 7
    # What no chain changes may be worked out first. The draws, and any checks, are copied back.
    assert {counts[1:] for counts in stretches} == {(launches, waits)}


def test_chains_wait_for_each_other_at_a_review(device, monkeypatch):
    reviewed, review = [], together.review

    def noted(chains):
        reviewed.append([int(own.iteration) for own in chains])
        return review(chains)

    monkeypatch.setattr(together, "review", noted)
    monkeypatch.setattr(together, "_SECONDS", 1e-9)  # Chains then drift apart.
    monkeypatch.setattr(together, "_FEWEST_STEPS", 20)
    found = pk.Model(line, DATA, device=device).sample(**SHORT | {"warmup": 100, "draws": 30})
    assert reviewed == [[mark] * 3 for mark in chain.reviews(100)] != []
    assert found.draws["b"].shape == (3, 30)
    fit = pk.Model(line, DATA).fit()
    assert abs(found.draws["b"].mean() - fit.params["b"]) < fit.stderr["b"]


def test_an_interrupt_keeps_the_draws_and_leaves_no_thread(device, monkeypatch):
    call, calls = together._Batch.__call__, []

    def interrupted(batch, given):
        if calls:
            raise KeyboardInterrupt
        calls.append(given)
        return call(batch, given)

    monkeypatch.setattr(together._Batch, "__call__", interrupted)
    found = pk.Model(line, DATA, device=device).sample(**SHORT | {"warmup": 0, "draws": 500})
    assert 0 < found.draws["b"].shape[1] < 500
    assert not [t for t in threading.enumerate() if t.name.startswith("probkit-chain")]


def test_an_error_in_one_chain_is_raised(device, monkeypatch):
    adapt, errors = chain._adapt, [ArithmeticError("in one chain")]

    def failing(*args):
        if errors:
            raise errors.pop()
        return adapt(*args)

    monkeypatch.setattr(chain, "_adapt", failing)
    with pytest.raises(ArithmeticError, match="in one chain"):
        pk.Model(line, DATA, device=device).sample(**SHORT)


def test_nvrtc_compiles_the_chains(activity, monkeypatch):
    pytest.importorskip("cupy_backends")
    pk.Model(grouped, DATA, device=GPU).sample(**SHORT | {"chains": 2})
    (source,) = [text for text in activity.sources if "+= gridDim.x" in text]
    monkeypatch.undo()  # NVRTC is loaded by the real CuPy.
    for architecture in ("sm_80", "sm_90"):
        assert toolchain.with_nvrtc(source, architecture).startswith(b"\x7fELF")


def many_columns(m, x, y):
    m.observe("y", dist.StudentT(5, x @ m.param("b", shape=12), 1.0), y)


LONG = {"x": normal(700, 12), "y": normal(700, seed=1)}


@pytest.mark.parametrize(
    ("model", "data", "kind"),
    [(line, DATA, "rows"), (many_columns, LONG, "rows"), (many_columns, LONG, "parametric")],
)
def test_a_bootstrap_is_the_cpus(model, data, kind, device, monkeypatch):
    monkeypatch.setattr(bootstrap, "_refit", lambda *_: pytest.fail("a refit was made alone"))
    found, expected = (
        pk.Model(model, data, device=place).fit().bootstrap(12, kind=kind, seed=0, progress=False)
        for place in (device, "cpu")
    )
    assert_allclose(found.draws["b"], expected.draws["b"], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("model", "data", "fewest"), [(line, DATA, 128), (many_columns, LONG, 16)])
def test_a_bootstraps_launches_do_not_grow_with_its_refits(
    model, data, fewest, activity, monkeypatch
):
    fit, solve, counts = pk.Model(model, data, device=GPU).fit(), bootstrap.many.solve, []

    def counted(*args):
        solve(*args)  # This compiles.
        activity.clear()
        solutions = solve(*args)
        counts.append((activity.launches + activity.operations, activity.waits))
        return solutions

    monkeypatch.setattr(bootstrap.many, "solve", counted)
    for draws in (fewest, 4 * fewest):
        fit.bootstrap(draws, seed=0, progress=False)
    few, many = np.array(counts)
    assert (many <= 2 * few).all()  # The slowest refit may take a step or two more.


def test_folds_that_go_together_are_the_cpus(device, monkeypatch):
    monkeypatch.setattr(validation, "_fold", lambda *_: pytest.fail("a fold was fitted alone"))
    found, expected = (
        pk.regression("y ~ x", DATA, device=place).cross_validate(seed=0, progress=False)
        for place in (device, "cpu")
    )
    assert_allclose(found.pointwise, expected.pointwise, rtol=1e-6)


def test_fits_by_group_are_the_cpus(device, monkeypatch):
    monkeypatch.setattr(subsets, "FEWEST_TOGETHER", 2)
    further, solved = subsets.many.from_further_starts, []
    noting = lambda found, *args: solved.append(found) or further(found, *args)
    monkeypatch.setattr(subsets.many, "from_further_starts", noting)
    found, expected = (
        pk.Model(line, DATA, device=place).fit_by("g", progress=False) for place in (device, "cpu")
    )
    assert solved[0].solved.any()
    assert_allclose(solved[0].x, solved[1].x, rtol=1e-5, atol=1e-7)
    assert len(found) == len(expected)
