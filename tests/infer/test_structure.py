"""The analysis of a model's graph, against dense Jacobians."""

import gc
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist
from probkit.core.structure.dependence import dependence
from probkit.core.structure.packing import packed
from probkit.core.structure.patterns import Pattern
from probkit.core.tracing import trace_graph
from probkit.infer.fitting.joint import Joint
from probkit.infer.graph.structure import structure_of

pytestmark = pytest.mark.filterwarnings("error")
N = 6  # Also the number of levels and of features, so that no length tells axes apart.
RNG = np.random.default_rng(0)
X, Y, WIDE = RNG.normal(size=N), RNG.normal(size=N), RNG.normal(size=(N, N))
G = np.array([3, 0, 0, 5, 2, 3])
TURN = np.array([[0.0, 9.0], [-9.0, 0.0]])
BAND = np.eye(N) + np.eye(N, k=1)


def running(h):
    return pk.scan(lambda c, v: (0.5 * c + v, c + v), pk.zeros(()), h)[1]


def delayed(h):
    return pk.scan(lambda c, v: (v, c), pk.zeros(()), h, reverse=True)[1]


def halved(h):
    return pk.while_loop(lambda z: pk.any(abs(z) > 0.1), lambda z: pk.sin(z) / 2, h)


def along_features(h, w):
    return pk.scan(lambda c, column: (pk.tanh(c + column), None), h, w.T)[0]


# Each takes the predictor so far, and the columns and unknowns in `v`.
BY_ROW = {
    "bend": lambda h, v: pk.tanh(h) * v["a"],
    "column": lambda h, v: h * v["x"],
    "product": lambda h, v: h + v["w"] @ v["u"],
    "lookup": lambda h, v: h + v["u"][v["g"]],
    "features": lambda h, v: pk.sum(pk.cumulative_sum(h[:, None] * v["w"], axis=1), axis=1),
    "transposed": lambda h, v: (v["w"].T * h).mean(axis=0),
    "flattened": lambda h, v: pk.sin((h[:, None] * v["w"]).ravel()).reshape(-1, N)[:, 2],
    "stacked": lambda h, v: pk.special.logsumexp(pk.stack([h, v["x"]]), axis=0),
    "picked": lambda h, v: (h[:, None] * v["w"])[pk.arange(len(h)), v["g"]],
    "mapped": lambda h, v: pk.vmap(lambda one, row: one * (row @ v["u"]))(h, v["w"]),
    "branch": lambda h, v: pk.cond(v["a"] > 0, lambda: h * v["x"], lambda: -h),
    "choice": lambda h, v: pk.where(v["x"] > 0, h, h * h),
    "compiled": lambda h, v: pk.jit(lambda z: z * pk.cos(z))(h),
    "steps": lambda h, v: along_features(h, v["w"]),
    "batched loop": lambda h, v: pk.linalg.expm(h[:, None, None] * TURN)[:, 0, 1],
    "mapped loop": lambda h, v: pk.vmap(halved)(h),
    "nested": lambda h, v: pk.scan(lambda c, _: (pk.vmap(halved)(3 * c), None), h, length=2)[0],
    "updated": lambda h, v: pk.vmap(lambda one, row, g: row.at[g].add(one)[3])(h, v["w"], v["g"]),
    "ranked": lambda h, v: pk.sort(pk.stack([h, v["x"]], axis=1), axis=1)[:, 0],
    "centred": lambda h, v: h * (v["x"] - v["centre"]),
}
OWN = {"own": lambda h, v: h + v["u"], "walk": lambda h, v: h + pk.cumulative_sum(v["u"])}
ACROSS = {
    "roll": lambda h, v: pk.roll(h, 1),
    "lag": lambda h, v: pk.concat([pk.zeros(1), h[:-1]]),
    "cumsum": lambda h, v: pk.cumulative_sum(h),
    "flip": lambda h, v: h[::-1],
    "scan": lambda h, v: running(h),
    "shared loop": lambda h, v: halved(h),
    "turning": lambda h, v: pk.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, pk.roll(c[1], 1)), (0, h)
    )[1],
    "scanned loop": lambda h, v: pk.scan(lambda c, z: (halved(c + z), c), pk.zeros(()), h)[1],
    "delay": lambda h, v: delayed(h),
    "gather": lambda h, v: h[v["g"]],
    "scatter": lambda h, v: pk.zeros(N).at[v["g"]].add(h),
    "sort": lambda h, v: pk.sort(h),
    "band": lambda h, v: BAND @ h,
    "spatial": lambda h, v: v["w"] @ h,
    "pairs": lambda h, v: pk.sum(pk.exp(-((h[:, None] - h) ** 2)), axis=1),
    "softmax": lambda h, v: h - pk.special.logsumexp(h * v["a"]),
    "refolded": lambda h, v: h.reshape(2, 3).T.ravel(),
    "diagonal": lambda h, v: pk.sum((h[:, None] * v["w"]).T, axis=1),
}
STEPS = BY_ROW | OWN | ACROSS


def predictor(steps, **v):
    h = v["a"] * v["x"]
    for step in steps:
        h = STEPS[step](h, v)
    return h + v["x"]


def model_of(steps):
    def fn(m, x, w, g, y):
        a, u = m.param("a"), m.latent("u", dist.Normal(), shape=N)
        mean = predictor(steps, a=a, u=u, x=x, w=w, g=g, centre=x.mean())
        m.observe("y", dist.StudentT(4, mean, 1.0), y)

    return pk.Model(fn, {"x": X, "w": WIDE, "g": G, "y": Y})


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.sampled_from([*BY_ROW, *STEPS]), min_size=1, max_size=4))
def test_the_analysis_agrees_with_dense_jacobians(steps):
    model, point = model_of(steps), np.linspace(0.3, 1.1, N + 1)
    fixed = {"a": pk.asarray(point[0]), "u": pk.asarray(point[1:]), "g": pk.asarray(G)}
    by_x = pk.jacobian(lambda x: predictor(steps, x=x, w=pk.asarray(WIDE), centre=0.1, **fixed))(X)
    coupling = structure_of(model.graph).coupling
    assert coupling or not by_x.numpy()[~np.eye(N, dtype=bool)].any()
    assert coupling is None or not set(steps) <= BY_ROW.keys()

    terms = lambda vector: model.run(vector).terms()["y"]
    graph = trace_graph(lambda vector: [terms(vector)], [pk.asarray(point)])
    (found,) = dependence(graph, [Pattern.seed(np.arange(N + 1), N + 1)])
    dense = pk.jacobian(terms)(point).numpy() != 0
    assert not (dense & ~found.matrix().toarray()).any()

    joint = Joint(model.graph)
    hessian = pk.hessian(lambda w: joint.program(pk.asarray(point[:1]), w)[0])
    assert set(np.flatnonzero(hessian(point[1:][joint.index]))) <= set(joint.pattern())


@pytest.mark.parametrize("step", BY_ROW)
def test_any_rows_predict_as_they_were_fitted(step):
    model, rows = model_of([step, "bend", step]), [4, 1, 1]
    vectors = np.linspace(0.3, 1.1, N + 1)[None, None]
    posterior = pk.Posterior.from_vectors(model, vectors, method="given")
    some = posterior.predict({"x": X[rows], "w": WIDE[rows], "g": G[rows]}, interval="confidence")
    assert_allclose(some["y"].mean, posterior.predict(interval="confidence")["y"].mean[rows])


@pytest.mark.parametrize(
    ("prior", "entries"),
    [
        (lambda u: dist.Normal().log_prob(pk.diff(u)), 3 * 400 - 2),
        (lambda u: dist.Normal(delayed(u)).log_prob(u), 3 * 400 - 2),
        (lambda u: -u @ (np.eye(400) + np.eye(400, k=7)) @ u, 3 * 400 - 14),
        (
            lambda u: dist.MultivariateNormal(0.0, covariance=np.eye(2) + 1).log_prob(
                u.reshape(-1, 2)
            ),
            800,
        ),
        (lambda u: pk.vmap(lambda k: pk.odeint(lambda t, y: -k * y, 1.0, [0, 1, 2]))(u) ** 2, 400),
        (lambda u: pk.linalg.expm(u[:, None, None] * TURN) ** 2, 400),
        (lambda u: dist.Gamma(2.0, 1.0).quantile(pk.special.ndtr(u)) ** 2, 400),
    ],
)
def test_sparse_hessians_are_found_to_be_sparse(prior, entries):
    model = pk.Model(
        lambda m: m.factor("f", m.param("a") * prior(m.latent("u", dist.Normal(), shape=400))), {}
    )
    joint = Joint(model.graph)
    padding = len(joint.index) - joint.count  # It has only its diagonal.
    assert len(joint.pattern()) - padding == entries


@pytest.mark.parametrize("step", [name for name in STEPS if "loop" in name] + ["nested", "turning"])
def test_the_pattern_through_a_loop_holds_the_dense_hessian(step):
    joint, point = Joint(model_of(["own", step]).graph), np.linspace(0.3, 1.1, N + 1)
    hessian = pk.hessian(lambda w: joint.program(pk.asarray(point[:1]), w)[0])
    assert set(np.flatnonzero(hessian(point[1:][joint.index]))) <= set(joint.pattern())
    assert (len(joint.pattern()) == len(joint.index)) == (step in BY_ROW)


@pytest.mark.parametrize("inside", [True, False])
def test_the_pattern_follows_a_rule_for_a_root_that_bisection_finds(inside):
    def bisect(h):
        step = lambda x, size: (x + pk.where(x**3 + x < h, size, -size), None)
        return pk.scan(step, pk.zeros(N), 0.5 ** np.arange(50))[0]

    root = pk.custom_vjp(lambda x, h: bisect(h) if inside else x)
    root.defvjp(lambda x, h: (root(x, h),) * 2, lambda x, g: (None, g / (3 * x**2 + 1)))

    def fn(m, y):
        h = m.param("a") * m.latent("u", dist.Normal(), shape=N)
        m.observe("y", dist.Normal(BAND @ root(bisect(h), h)), y)

    assert Joint(pk.Model(fn, {"y": Y}).graph).pattern().tolist() == [
        *np.flatnonzero(BAND.T @ BAND)
    ]


def test_an_entry_that_vanishes_at_the_start_is_in_the_pattern():
    def fn(m, y):
        u = m.latent("u", dist.Normal(), shape=2)
        m.observe("y", dist.Normal(m.param("a") + pk.maximum(u[0] - 5, 0) * u[1]), y)

    assert Joint(pk.Model(fn, {"y": Y}).graph).pattern().tolist() == [0, 1, 2, 3]


def two_sites(m, x, y, z):
    m.observe("y", dist.Normal(m.param("a") * x), y)
    m.observe("z", dist.Normal(m.param("b")), z)


def test_sites_share_rows_by_the_graph_or_the_table_and_never_by_length():
    def shared(m, x, y, z):
        m.observe("y", dist.Normal(m.param("a") * x), y)
        m.observe("z", dist.Normal(m.param("b") * x), z)

    data = {"x": X, "y": Y, "z": Y[::-1]}
    sets = lambda *args: [rows.sites for rows in structure_of(pk.Model(*args).graph).row_sets]
    assert sets(two_sites, data) == [("y",), ("z",)]
    assert sets(shared, data) == sets(two_sites, pd.DataFrame(data)) == [("y", "z")]


def test_a_table_as_long_as_the_rows_loses_none_of_its_own():
    def fn(m, size, g, y):
        m.observe("y", dist.Normal(m.param("b") * size[g]), y)

    y = np.where(np.arange(N) == 3, np.nan, Y)
    fit = pk.Model(fn, {"size": X, "g": G, "y": y}, missing="drop").fit()
    x, y = np.delete(X[G], 3), np.delete(Y, 3)
    assert_allclose(fit.params["b"], x @ y / (x @ x))


@pytest.mark.parametrize(
    "mean",
    [
        lambda x, y: pk.arange(len(y)),
        lambda x, y: np.arange(len(y)),
        lambda x, y: pk.cumulative_sum(x),
    ],
)
def test_rows_whose_positions_matter_are_not_dropped(mean):
    fn = lambda m, x, y: m.observe("y", dist.Normal(m.param("b") * mean(x, y)), y)
    with pytest.raises(ValueError, match="missing='drop'"):
        pk.Model(fn, {"x": X, "y": [np.nan, *Y[1:]]}, missing="drop")


def test_one_lagged_row_among_many_is_found():
    def fn(m, y):
        m.observe(
            "y",
            dist.Normal(
                m.param("a") * pk.zeros(len(y)).at[7].set(y[6:7].sum())
                + pk.roll(y, 1) * (pk.arange(len(y)) == 9) * m.param("b")
            ),
            y,
        )

    assert "coupled" in pk.Model(fn, {"y": RNG.normal(size=50_000)}).explain()


def test_a_column_that_is_only_reordered_counts_as_coupled():
    fn = lambda m, x, y: m.observe("y", dist.Normal(m.param("b") * x[G]), y)
    assert "coupled" in pk.Model(fn, {"x": X, "y": Y}).explain()


@pytest.mark.parametrize(
    "hide", [lambda y: np.roll(np.asarray(y), 1), lambda y: pk.callback(np.sort, y, like=y)]
)
def test_what_the_graph_cannot_see_is_said(hide):
    fit = pk.Model(
        lambda m, y: m.observe("y", dist.Normal(m.param("b") * hide(y)), y), {"y": Y}
    ).fit()
    with pytest.warns(pk.FitWarning, match="cannot tell"):
        fit.cov("robust")


def test_explain():
    def fn(m, x, g, y):
        u = m.latent("u", dist.Normal(), by="g")
        m.observe(
            "y",
            dist.Poisson(log_rate=u[g] + m.latent("e", dist.Normal(), shape=N) + m.param("b") * x),
            y,
        )

    text = str(pk.Model(fn, {"x": X, "g": G, "y": G}).explain())
    for words in (
        "by level of 'g'",
        "by row",
        "Poisson",
        "6 rows",
        "independent",
        "Laplace",
        "NUTS",
    ):
        assert words in text
    assert (
        "coupled" in model_of(["scan"]).explain()
        and "Laplace" not in pk.regression("y ~ x", {"x": X, "y": Y}).explain()
    )


@pytest.mark.parametrize(
    "declare", [lambda m, v: m.param("step"), lambda m, v: m.observe("step", dist.Normal(), v)]
)
def test_a_site_inside_a_loop_says_what_to_write(declare):
    fn = lambda m, y: pk.scan(lambda c, v: (c, declare(m, v)), 0.0, y)
    with pytest.raises(ValueError, match="'step' is declared inside scan.*before the loop"):
        pk.Model(fn, {"y": Y})


def test_a_sum_of_booleans_warns():
    with pytest.warns(pk.FitWarning, match="adds booleans"):
        pk.Model(lambda m, x: m.factor("f", m.param("b") * ((x > 0) + (x > 1))), {"x": X})


def test_every_method_sees_what_the_function_reads_now():
    settings = {"scale": 100.0}

    def fn(m, y):
        m.observe("y", dist.Normal(m.param("mu", dist.Normal(0.0, settings["scale"]))), y)

    model = pk.Model(fn, {"y": np.full(4, 5.0)})
    first, before = model.fit(), model.log_density([1.0])
    model.sample(seed=0, chains=1)
    settings["scale"] = 0.5
    assert_allclose(model.fit().params["mu"], 2.5)
    assert_allclose(model.sample(seed=0).draws["mu"].mean(), 2.5, atol=0.05)
    assert_allclose(model.variational(seed=0).draws["mu"].mean(), 2.5, atol=0.05)
    assert_allclose(model.simulate(draws=2000, seed=0)["mu"].std(), 0.5, rtol=0.1)
    assert_allclose(before - model.log_density([1.0]), 2 - 5e-5 - np.log(200))
    assert_allclose(first.interval(method="profile")["mu"], first.interval()["mu"], 1e-5)


def test_a_tensor_that_the_function_closes_over_keeps_its_gradient():
    def density(scale):
        fn = lambda m: m.param("a", dist.Normal(0.0, 2 * scale))
        return pk.Model(fn, {}).log_density([3.0])

    assert_allclose(pk.grad(density)(pk.asarray(1.0)), 9 / 4 - 1)


def test_many_scalar_sites_become_a_few_vectors():
    def fn(m, y):
        for i, row in enumerate(y):
            m.observe(f"y{i}", dist.Normal(m.param(f"a{i}", dist.Normal(0, 1 + i)), 1.0), row)

    y = RNG.normal(size=100)
    model = pk.Model(fn, {"y": y})
    graph = trace_graph(lambda v: [model.run(v).log_density()], [pk.asarray(y)])
    assert len(packed(graph).nodes) < 60 < len(graph.nodes) / 10
    assert_allclose(model.fit().estimates, y / (1 + np.arange(1.0, 101) ** -2))


@pytest.mark.parametrize(
    "make",
    [
        lambda table: pk.Model(two_sites, table),
        lambda table: pk.regression("y ~ x", table),
        lambda table: pk.regression("y ~ x + (1 | g)", table),
    ],
)
def test_a_dropped_model_frees_its_data_at_once(make):
    table = pd.DataFrame(
        {"x": np.tile(X, 5), "y": RNG.normal(size=30), "z": 1.0, "g": np.tile(G, 5)}
    )
    warnings.simplefilter("ignore")
    gc.disable()
    try:
        model = make(table)
        arrays = [weakref.ref(x._data) for x in model.data.columns.values()]
        fit, posterior = model.fit(), model.sample(chains=1, warmup=20, draws=20, seed=0)
        fit.predict(table, "prediction"), posterior.loo(), model.explain()
        model.log_density(fit.vector)
        del model, fit, posterior
        assert not any(array() is not None for array in arrays)
    finally:
        gc.enable()


def test_too_many_parameters_are_refused_at_once():
    fn = lambda m, g, y: m.observe("y", dist.Normal(m.param("unit", by="g")[g]), y)
    with pytest.raises(ValueError, match="30,000 of them in 'unit'.*m.latent"):
        pk.Model(fn, {"g": np.arange(30_000), "y": np.zeros(30_000)}).fit()
