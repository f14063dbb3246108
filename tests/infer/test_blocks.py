"""Which models go in blocks of rows, and that those give the answers of the whole."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist
from probkit.core.control.loops import while_any
from probkit.infer.graph.structure import structure_of

pytestmark = pytest.mark.filterwarnings("error")


def table_of(rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows)
    return {"x": x, "y": 1 * (x > rng.logistic(size=rows))}


def log_chances(m, x):
    return pk.special.log_softmax(pk.stack([0 * x, m.param("b") * x], axis=1), axis=1)


def by_rows(m, x, y):
    m.factor("y", log_chances(m, x)[np.arange(len(y)), y])


def by_columns(m, x, y):
    m.factor("y", log_chances(m, x).T[y, np.arange(len(y))])


def shuffled(m, x, y):
    order = np.random.default_rng(0).permutation(len(y))
    m.factor("y", log_chances(m, x)[order, y[order]])


def after_a_loop(m, x, y):
    slope = pk.scan(lambda total, part: (total + part, None), 0.0, m.param("b") * np.ones(8) / 8)[0]
    m.observe("y", dist.Bernoulli(logits=slope * x), y)


@pytest.mark.parametrize(
    ("fn", "blocks"), [(by_rows, 20), (by_columns, 20), (shuffled, 1), (after_a_loop, 1)]
)
def test_no_block_repeats_much_work(fn, blocks):
    model = pk.Model(fn, table := table_of(20_000))
    objective = model.source().objective
    assert len(objective._blocks) == blocks
    if blocks > 1:
        assert (
            max(x.size for n in objective._cover.blocks.program.graph.walk() for x in n.inputs)
            < 5000
        )
    assert_allclose(model.fit().errors, sm.Logit(table["y"], table["x"]).fit(disp=0).bse, 1e-6)


def test_a_matrix_exponential_for_each_row_leaves_rows_independent():
    def dying(m, gap, y):
        rates = m.param("rate", support=dist.positive) * np.array([[-1.0, 1.0], [0.0, 0.0]])
        m.observe("y", dist.Bernoulli(probs=pk.linalg.expm(gap[:, None, None] * rates)[:, 0, 1]), y)

    rng = np.random.default_rng(0)
    gap = rng.exponential(3, 300)
    y = 1 * (rng.exponential(size=300) < gap)
    fit = pk.Model(dying, {"gap": gap, "y": y}).fit()
    rate, new = fit.params["rate"], np.array([0.01, 1.0, 20.0])
    assert_allclose(fit.predict({"gap": new})["y"], -np.expm1(-rate * new))
    scores = np.where(y, gap / np.expm1(rate * gap), -gap)
    assert_allclose(fit.cov("robust"), fit.cov() ** 2 * (scores @ scores), 1e-6)


@pytest.mark.parametrize("family", [dist.Poisson, lambda shape: dist.Gamma(shape, 1.0)])
def test_a_quantile_for_each_row_leaves_rows_independent(family):
    def fn(m, x, y):
        m.observe("y", dist.Normal(family(pk.exp(m.param("b") * x)).quantile(0.7)), y)

    assert structure_of(pk.Model(fn, table_of(5)).graph).coupling is None


def halved_apart(z):
    return while_any(lambda z: z > 1, lambda z: z / 2, z)


def halved_together(z):
    return pk.while_loop(lambda z: pk.any(z > 1), lambda z: z / 2, z)


def halved_in_name_only(z):
    body = lambda c: (c[0] & (c[1] > 2), c[1] / 2)
    return pk.while_loop(lambda c: pk.any(c[0]), body, (z > 1, z))[1]


@pytest.mark.parametrize("halved", [halved_apart, halved_together, halved_in_name_only])
def test_a_loop_couples_rows_unless_each_stops_by_itself(halved):
    fn = lambda m, x, y: m.observe("y", dist.Normal(halved(m.param("b") * x)), y)
    coupled = structure_of(pk.Model(fn, table_of(5)).graph).coupling is not None
    z = pk.asarray([0.5, 3.0, 40.0])
    assert coupled == (halved(z)[:2].tolist() != halved(z[:2]).tolist())


@pytest.mark.slow
def test_an_ode_for_each_subject_compiles_once_and_fits_as_its_closed_form():
    rng, subject = np.random.default_rng(0), np.repeat(np.arange(5), [4, 7, 5, 9, 6])
    time = np.concatenate([np.sort(rng.uniform(0, 4, n)) for n in np.bincount(subject)])
    table = {"subject": subject, "time": time, "y": rng.normal((1 + subject) * 0.6**time, 0.1)}

    def looped(m, subject, time, y):
        rate = m.param("rate")
        for k in range(5):
            own = np.asarray(subject == k)
            path = pk.odeint(lambda _, z: -rate * z, 1.0 + k, pk.concat([pk.zeros(1), time[own]]))
            m.observe(f"y{k}", dist.Normal(path[1:], 0.1), y[own])

    def solved(m, subject, time, y):
        m.observe("y", dist.Normal((1 + subject) * pk.exp(-m.param("rate") * time), 0.1), y)

    found, expected = pk.Model(looped, table).fit(), pk.Model(solved, table).fit()
    assert_allclose([found.estimates, found.errors], [expected.estimates, expected.errors], 1e-4)
    nodes = found.model.source().objective._program.graph.nodes
    assert [node.params["length"] for node in nodes if "length" in node.params] == [5]
