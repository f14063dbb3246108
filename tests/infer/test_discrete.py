"""Discrete unknowns and missing values, against sums over every joint value."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import probkit as pk
from probkit import distributions as dist
from probkit.core.structure.dependence import dependence
from probkit.core.structure.patterns import Pattern
from probkit.core.tracing import stage
from probkit.infer.fitting.joint import Joint
from probkit.infer.graph.discrete import Enumeration

pytestmark = pytest.mark.filterwarnings("error::probkit.FitWarning")
RNG = np.random.default_rng(0)
Y, G = np.array([0.1, 2.3, 1.7, -0.4, 2.9, 0.6]), np.array([0, 0, 1, 2, 2, 2])
MOVES = np.array([[0.8, 0.2], [0.3, 0.7]])
FAIR = dist.Bernoulli(probs=0.4)
CHAINS, ALONG = np.repeat([0, 1, 2], [3, 6, 4]), 2 * np.sin(np.arange(13.0))
LINKED = np.flatnonzero(np.diff(CHAINS) == 0)


def by_row(m, g, y):
    m.observe("y", dist.Normal(m.param("a") * m.latent("z", FAIR, shape=len(y))), y)


def by_group(m, g, y):
    z = m.latent("z", dist.Binomial([1, 3, 2], probs=0.5), by="g")
    m.observe("y", dist.Normal(m.param("a") * z[g]), y)


def change_point(m, g, y):
    z = m.param("z", dist.Truncated(dist.Poisson(3.0), 1, 5))
    m.observe("y", dist.Normal(pk.where(pk.arange(6) < z, 0.0, m.param("a"))), y)


def two_for_each_row(m, g, y):
    z, wide = m.latent("z", FAIR, shape=3), m.latent("wide", FAIR, shape=3)
    m.observe("y", dist.Normal(m.param("a") * z, 1 + wide), y[:3])


def chain(m, g, y):
    z = m.latent("z", FAIR, shape=6)
    m.factor("moves", pk.log(MOVES)[z[:-1], z[1:]])
    m.observe("y", dist.Normal(m.param("a") * z), y)


def two_chains_and_a_switch(m, g, y):
    z, on = (
        m.latent("z", FAIR, shape=(2, 5)),
        m.param("on", dist.Categorical(probs=[0.2, 0.5, 0.3])),
    )
    m.factor("moves", on * pk.log(MOVES)[z[:, :-1], z[:, 1:]])
    m.observe("y", dist.Normal(m.param("a") * z), y[:5] * np.ones((2, 1)))


def step_by_step(m, g, y):
    a, state = m.param("a"), 0
    for t in range(5):
        state = m.latent("z" + "'" * t, dist.Categorical(probs=pk.asarray(MOVES)[state]))
        m.observe(f"y{t}", dist.Normal(a * state), y[t])


def spike_and_slab(m, g, y):
    m.observe("y", dist.Normal(m.param("a", dist.Normal(0, 0.5 + 3 * m.param("z", FAIR)))), y)


MODELS = [
    by_row,
    by_group,
    change_point,
    two_for_each_row,
    chain,
    two_chains_and_a_switch,
    step_by_step,
    spike_and_slab,
]


def brute_force(model, a):
    """Every joint value of the model as written, and its log density."""
    total = model.graph.enumeration
    values = np.array([*itertools.product(*map(range, total.plan.counts))]) + total.lows

    def density(vector):
        run = total.written.run(vector)
        return run.log_likelihood() + run.log_prior()

    return values, pk.vmap(density)(total.joined(np.full((len(values), 1), a), values)).numpy()


@pytest.mark.parametrize("fn", MODELS)
def test_sums_probabilities_and_draws(fn):
    model = pk.Model(fn, {"g": G, "y": Y})
    fit = model.fit(init={"a": 1.5})
    values, logs = brute_force(model, float(fit.params["a"]))
    assert_allclose(
        [fit.log_likelihood + fit.log_prior, model.log_density(fit.vector)], special.logsumexp(logs)
    )
    slope = lambda h: special.logsumexp(brute_force(model, float(fit.params["a"]) + h)[1])
    assert abs(slope(1e-4) - slope(-1e-4)) < 1e-9 and "enumeration" in model.explain()
    chances, found = special.softmax(logs), fit.probabilities["z"]
    found = found.reshape(-1, found.shape[-1])
    states = values[:, : len(found), None] - values.min() * (fn is change_point) == np.arange(
        found.shape[1]
    )
    assert_allclose(found, np.tensordot(chances, states, 1), atol=1e-12)
    draws = pk.Posterior.from_vectors(
        model, np.tile(fit.vector, (1, 6000, 1)), method="given", seed=0
    ).draws
    draws = np.hstack([draws[name].reshape(6000, -1) for name in model.graph.enumeration.sites])
    assert draws.dtype == np.int64
    assert_allclose(np.cov(draws.T, ddof=0), np.cov(values.T, aweights=chances, ddof=0), atol=0.05)


def labelled(m, y):
    means, weight = (
        m.param("means", dist.Normal(0, 5), shape=2, support=dist.ordered),
        m.param("w", dist.Beta(2, 2)),
    )
    z = m.latent("z", dist.Bernoulli(probs=weight), shape=len(y))
    m.derived("members", z.sum())
    m.observe("y", dist.Normal(means[z]), y)


def mixed(m, y):
    means, weight = (
        m.param("means", dist.Normal(0, 5), shape=2, support=dist.ordered),
        m.param("w", dist.Beta(2, 2)),
    )
    m.observe("y", dist.Mixture(pk.stack([1 - weight, weight]), dist.Normal(means)), y)


@pytest.mark.slow
def test_labels_by_row_are_a_mixture(tmp_path):
    data = {"y": RNG.normal(size=200) + 4 * (np.arange(200) % 4 == 0)}
    model, expected = (
        pickle.loads(pickle.dumps(pk.Model(labelled, data))),
        pk.Model(mixed, data).fit(),
    )
    fit, new = model.fit(), {"y": [0.0, 2.0, 5.0]}
    assert_allclose([fit.estimates, fit.errors], [expected.estimates, expected.errors], 1e-6)
    assert_allclose(fit.cov("robust"), expected.cov("robust"), 1e-5)
    assert_allclose(fit.log_likelihood_of(new), expected.log_likelihood_of(new), 1e-6)
    assert_allclose(fit.predict(new)["y"], expected.predict(new)["y"], atol=0.1)
    assert_allclose(fit.predict()["y"], fit.probabilities["z"] @ fit.params["means"], atol=0.12)
    assert len(pk.compare(fit, expected).labels) == 2
    posterior = model.sample(seed=0, chains=2)
    assert_allclose(posterior.draws["members"], posterior.draws["z"].sum(axis=2))
    assert_allclose(posterior.draws["z"].mean(axis=(0, 1)), fit.probabilities["z"][:, 1], atol=0.08)
    assert posterior.loo().pointwise.shape == (200,) and not posterior.warnings
    pk.save(tmp_path / "both.pk", [fit, posterior])
    fit, loaded = pk.load(tmp_path / "both.pk", model=model)
    assert_allclose(loaded.predict(seed=1)["y"], posterior.predict(seed=1)["y"])
    assert fit.probabilities["z"].shape == (200, 2) and model.simulate(draws=3)["z"].shape == (
        3,
        200,
    )


def test_visits_that_a_mask_leaves_out_keep_rows_independent():
    def occupancy(m, y, visited):
        z = m.latent("z", FAIR, shape=len(y))
        seen = z[:, None] * m.param("p", support=dist.unit_interval)
        m.observe("y", dist.Bernoulli(probs=seen), y, weights=visited)

    y, visited = np.array([[1, 0], [0, 0], [1, 1], [0, 0]]), np.array([[1, 1], [1, 0]] * 2)
    fit = pk.Model(occupancy, {"y": y, "visited": visited}).fit()
    y, visited, p = y[1:], visited[:3], fit.params["p"]
    present = (stats.bernoulli.pmf(y, p) ** visited).prod(axis=1)
    expected = np.log(0.4 * present + 0.6 * ~(y * visited).any(axis=1))
    assert_allclose(fit.log_likelihood_of({"y": y, "visited": visited}), expected)


def test_new_rows_draw_the_fitted_unknowns_only_if_they_read_them(monkeypatch):
    def fn(m, x, y):
        z = m.latent("z", FAIR, shape=len(y))
        m.observe("y", dist.Normal(m.param("b") * x + 4 * z), y)

    data, counts, drawn = {"g": G, "x": np.arange(6.0), "y": Y}, [], Enumeration.drawn
    counted = lambda self, vectors, seed: counts.append(len(vectors)) or drawn(self, vectors, seed)
    monkeypatch.setattr(Enumeration, "drawn", counted)
    fit = pk.Model(fn, data).fit()
    found = fit.predict({"x": [0.0, 3.0]}, interval="prediction", seed=0)["y"]
    assert_allclose(found.mean, fit.params["b"] * np.array([0, 3]) + 4 * 0.4, atol=0.1)
    assert max(counts) == 1
    fit = pk.Model(by_group, data).fit()
    known = fit.params["a"] * fit.probabilities["z"] @ np.arange(4)
    assert_allclose(fit.predict({"g": [2, 0]}, seed=0)["y"], known[[2, 0]], atol=0.05)


def test_a_model_with_no_other_unknowns():
    fn = lambda m: m.observe(
        "test", dist.Bernoulli(probs=0.05 + 0.9 * m.param("ill", dist.Bernoulli(probs=0.01))), 1
    )
    assert_allclose(pk.Model(fn, {}).fit().probabilities["ill"][1], 0.0095 / (0.0095 + 0.0495))


@pytest.mark.parametrize(
    ("mean", "words"),
    [
        (lambda m: m.latent("z", FAIR, shape=40).sum(), "too many of their entries"),
        (lambda m: pk.cumulative_sum(m.latent("z", FAIR, shape=6000))[::1000], "too many of their"),
        (lambda m: m.param("z", dist.Poisson(2.0)), "finitely many"),
        (lambda m: m.param("a", support=dist.interval(m.param("z", FAIR), 2)), "support of 'a'"),
    ],
)
def test_what_cannot_be_summed_is_refused_at_once(mean, words):
    with pytest.raises(ValueError, match=words):
        pk.Model(lambda m, y: m.observe("y", dist.Normal(mean(m)), y), {"y": Y})


def test_values_that_one_term_rules_out_may_make_another_invalid():
    def removal(m, first, second, caught_first=True):
        n = m.latent("n", dist.Binomial(9, probs=0.5), shape=len(first))
        p = m.param("p", support=dist.unit_interval)
        if caught_first:
            m.observe("first", dist.Binomial(n, probs=p), first)
        m.observe("second", dist.Binomial(n - first, probs=p), second)

    first, second = np.array([2, 3, 1]), np.array([1, 0, 2])
    fit = pk.Model(removal, {"first": first, "second": second}).fit()
    caught = 0.5 * fit.params["p"] * np.array([1, 1 - fit.params["p"]])
    counts = np.column_stack([first, second, 9 - first - second])
    expected = stats.multinomial.logpmf(counts, 9, [*caught, 1 - caught.sum()])
    assert_allclose(fit.log_likelihood, expected.sum())
    density = pk.Model(lambda m: removal(m, first, second, False), {}).log_density
    assert not np.isfinite(float(density(np.zeros(1))))


def test_a_sum_by_group_leaves_the_groups_effects_uncoupled():
    def fn(m, g, y):
        z, u = m.latent("z", FAIR, by="g"), m.latent("u", dist.Normal(), by="g")
        m.observe("y", dist.Normal(z[g] + u[g]), y)

    graph = pk.Model(fn, {"g": G, "y": Y}).graph
    slope = stage(pk.grad(lambda u: graph.run(u).log_density()), [graph.vector], "the model")
    (found,) = dependence(slope.graph, [Pattern.seed(np.arange(3), 3)])
    assert_allclose(found.matrix().toarray(), np.eye(3))


def test_bounds_that_move_are_refused_with_a_cure():
    def thinned(m, cured=True):
        law = dist.Binomial(m.param("n", dist.Binomial(3, probs=0.5)), probs=0.4)
        k = m.param("k", dist.Categorical(probs=[0.25] * 4) if cured else law)
        m.factor("thinning", law.log_prob(k))
        m.observe("y", dist.Normal(m.param("a")), Y)

    with pytest.raises(ValueError, match="depend on no other unknown.*Categorical.*m.factor"):
        pk.Model(lambda m: thinned(m, False), {})
    found = pk.Model(thinned, {}).fit().probabilities["k"]
    assert_allclose(found, stats.binom.pmf(range(4), 3, 0.2))


X = RNG.normal(2, 1, 60)
FULL = {"x": X, "y": 1 + 2 * X + RNG.normal(size=60)}
GAPS = np.arange(60) % 6 == 0


def counts(m, x, y):
    m.observe("y", dist.Poisson(m.param("b", dist.Gamma(2, 1)) * abs(x)), y)


def test_a_missing_response_changes_nothing_and_is_drawn():
    data = {"x": X, "y": np.where(GAPS, np.nan, RNG.poisson(3 * abs(X)))}
    model, dropped = (
        pk.Model(counts, data, missing="impute"),
        pk.Model(counts, data, missing="drop").fit(),
    )
    fit = model.fit()
    assert_allclose(
        [fit.params["b"], fit.stderr["b"], fit.log_likelihood],
        [dropped.params["b"], dropped.stderr["b"], dropped.log_likelihood],
    )
    assert fit.observations == 50 and fit.predict({"x": [1.0]})["y"][0] == pytest.approx(
        fit.params["b"]
    )
    assert_allclose(
        model.sample(seed=0).draws["y_missing"].mean(axis=(0, 1)),
        fit.params["b"] * abs(X[GAPS]),
        0.08,
    )
    assert model.with_data({"x": X[:9], "y": data["y"][:9]}).fit().observations == 7


def test_a_missing_predictor_is_integrated_out():
    def fn(m, x, y):
        m.observe("x", dist.Normal(m.param("mu"), 1.0), x)
        m.observe("y", dist.Normal(m.param("a") + m.param("b") * x, 1.0), y)

    def loss(p):
        seen = stats.norm.logpdf(X, p[0]) + stats.norm.logpdf(FULL["y"], p[1] + p[2] * X)
        return -np.where(
            GAPS, stats.norm.logpdf(FULL["y"], p[1] + p[2] * p[0], np.hypot(1, p[2])), seen
        ).sum()

    fit = pk.Model(fn, FULL | {"x": np.where(GAPS, np.nan, X)}, missing="impute").fit()
    best = optimize.minimize(loss, [2, 1, 2], tol=1e-9)
    assert_allclose(
        [*[fit.params[k] for k in ("mu", "a", "b")], -fit.log_likelihood], [*best.x, best.fun], 1e-5
    )
    assert np.corrcoef(fit.params["x_missing"], X[GAPS])[0, 1] > 0.7
    assert_allclose(fit.predict({"x": [1.0]})["y"], best.x[1:].sum(), 1e-5)


def test_other_rows_are_scored_after_gaps_of_both_kinds():
    def fn(m, x, y):
        m.observe("x", dist.Normal(), x)
        m.observe("y", dist.Normal(m.param("b") * x), y)

    data = {"x": [np.nan, 1, 2, 3], "y": [1, np.nan, 2, 4]}
    fit = pk.Model(fn, data, missing="impute").fit()
    expected = stats.norm.logpdf([2, 1], [0, 2 * fit.params["b"]]).sum()
    assert_allclose(fit.log_likelihood_of({"x": [2.0], "y": [1.0]}), [expected])


def test_a_missing_flag_is_summed_out():
    def fn(m, x, y):
        m.observe("x", dist.Bernoulli(probs=0.5), x)
        m.observe("y", dist.Normal(m.param("b") * x), y)

    fit = pk.Model(fn, {"x": [0, 1, 1, np.nan], "y": [0.2, 3.0, 2.5, 2.0]}, missing="impute").fit()
    odds = stats.norm.pdf(2, [0, fit.params["b"]])
    assert_allclose(fit.probabilities["x_missing"], [odds / odds.sum()])


@pytest.mark.parametrize("law", [dist.Normal(0.4, 0.5), FAIR])
def test_simulation_draws_a_column_with_gaps_whole(law):
    def fn(m, x, y):
        m.observe("x", law, x)
        m.observe("y", dist.Normal(m.param("b") * x, 1e-6), y)

    model = pk.Model(fn, {"x": [0, 1, np.nan], "y": [0.0, 3.0, 2.0]}, missing="impute")
    drawn = model.simulate({"b": 3.0}, draws=2000, seed=0)
    assert_allclose(drawn["x"].mean(axis=0), 0.4, atol=0.05)
    assert_allclose(drawn["y"], 3 * drawn["x"], atol=1e-5)


def _with_a_gap(law):
    def fn(m, x, y):
        m.observe("x", law, x)
        m.observe("y", dist.Normal(m.param("b") * x), y)

    return pk.Model(fn, {"x": [1, 2, np.nan], "y": [1.0, 2.5, 3.0]}, missing="impute")


@pytest.mark.parametrize(
    ("law", "oracle"),
    [
        (dist.Binomial(4, probs=0.3), stats.binom(4, 0.3)),
        (dist.Truncated(dist.Poisson(2.0), high=4), stats.poisson(2)),
    ],
)
def test_a_missing_count_is_summed_between_its_bounds(law, oracle):
    fit, k = _with_a_gap(law).fit(), np.arange(5)
    odds = oracle.pmf(k) * stats.norm.pdf(3, fit.params["b"] * k)
    assert_allclose(fit.probabilities["x_missing"], [odds / odds.sum()])


@pytest.mark.parametrize(
    "law", [dist.Hurdle(dist.Exponential(), probs=0.5), dist.Uniform(0, np.array([3.0, 4, 5]))]
)
def test_a_gap_that_has_no_one_range_is_refused(law):
    with pytest.raises(ValueError, match=f"cannot be imputed from its {type(law).__name__}"):
        _with_a_gap(law)


def test_a_hidden_markov_series_keeps_its_gaps():
    def fn(m, y):
        m.observe("y", dist.HiddenMarkov([1.0], [[1.0]], dist.Normal(m.param("a", shape=1))), y)

    fit = pk.Model(fn, {"y": [1.0, np.nan, 2.0]}, missing="impute").fit()
    assert_allclose(fit.log_likelihood, 2 * stats.norm.logpdf(0.5))


def test_a_gap_does_not_pass_for_data():
    def model(made):
        fn = lambda m, y: m.observe("y", dist.Normal(m.param("a")), made(y))
        return pk.Model(fn, {"y": [-1.0, np.nan, 1.0, 6.0]}, missing="impute")

    for made in (lambda y: y > 0, lambda y: pk.where(y > 0, 1.0, 0.0), lambda y: y.astype(int)):
        with pytest.raises(ValueError, match="would pass for data"):
            model(made)
    assert_allclose(model(lambda y: pk.where(y > 3, 3, y)).fit().params["a"], 1)
    assert_allclose(model(lambda y: y[~pk.isnan(y)]).fit().params["a"], 2)


@pytest.mark.parametrize("missed", [pk.isnan, lambda y: ~pk.isfinite(y)])
def test_a_model_that_asks_where_the_gaps_are_is_told_or_refused(missed):
    def selection(m, y, slope=0):
        m.observe("y", dist.Normal(m.param("a")), y)
        odds = m.param("odds")
        m.observe("missed", dist.Bernoulli(logits=odds + slope * y if slope else odds), missed(y))

    data = {"y": [-1.0, np.nan, 1.0, 6.0]}
    fit = pk.Model(lambda m, y: selection(m, y), data, missing="impute").fit()
    assert_allclose([fit.params["a"], fit.params["odds"]], [2, np.log(1 / 3)], 1e-6)
    alone = lambda m, y: m.observe("missed", dist.Bernoulli(logits=m.param("odds")), missed(y))
    assert_allclose(pk.Model(alone, data, missing="impute").fit().params["odds"], -np.log(3), 1e-6)
    with pytest.raises(ValueError, match="asks which values of column 'y' are missing"):
        pk.Model(lambda m, y: selection(m, y, 1), data, missing="impute")


def test_a_gap_with_no_distribution_is_refused():
    with pytest.raises(ValueError, match="column 'x' has missing values.*m.observe"):
        pk.Model(counts, {"x": [1.0, np.nan], "y": [1, 2]}, missing="impute")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probkit.SamplingWarning")
def test_a_discrete_model_is_calibrated():
    """Where the truth is drawn from the prior, its rank among the posterior's draws is uniform."""
    response = pk.Variable(np.zeros(8), trainable=False)

    def outliers(m):
        shift, share = m.param("shift", dist.Normal(2, 0.5)), m.param("share", dist.Beta(2, 2))
        level = m.param("level", dist.Binomial(3, probs=0.5))
        z = m.latent("z", dist.Bernoulli(probs=share), shape=8)
        m.observe("y", dist.Normal(0.5 * level + shift * z), response)

    model, ranks, rng = pk.Model(outliers, {}), [], np.random.default_rng(0)
    untied = lambda x: x + 1e-9 * rng.uniform(size=np.shape(x))
    for seed in range(120):
        truth = model.simulate(seed=seed)
        response.assign(truth["y"])
        draws = model.sample(chains=1, warmup=100, draws=245, seed=10_000 + seed).draws
        below = [np.sum(untied(x[0, ::5]) < untied(truth[k]), axis=0) for k, x in draws.items()]
        ranks.append(np.hstack(below))
    assert np.shape(ranks) == (120, 11)
    for column in np.transpose(ranks):
        assert stats.chisquare(np.bincount(column // 5, minlength=10)).pvalue > 0.001


def test_a_level_of_one_row_is_still_shared_with_other_rows():
    def classes(m, y, g):
        z = m.latent("z", dist.Bernoulli(probs=0.5), by="g")
        m.observe("y", dist.Normal(z[g] * m.param("mu", init=3.0), 1), y)

    table = {"y": [0.1, 4.0, -0.3, 3.5], "g": [0, 1, 2, 3]}
    fit = pk.Model(classes, table).fit()
    assert_allclose(fit.log_likelihood_of(table).sum(), fit.log_likelihood)
    with pytest.raises(ValueError, match="share discrete unknowns"):
        fit.log_likelihood_of({"y": [4.0, 4.0], "g": [0, 1]})


def test_effects_with_a_mode_for_each_class_are_warned_of():
    def growth(m, g, t, y):
        level, grows = m.latent("u", dist.Normal(), by="g"), m.latent("z", FAIR, by="g")
        m.observe("y", dist.Normal(level[g] + m.param("b", init=1.0) * grows[g] * t, 0.5), y)

    rng, (g, t) = np.random.default_rng(2), np.divmod(np.arange(100), 5)
    y = rng.normal(size=20)[g] + g % 2 * t + rng.normal(0, 0.5, 100)
    with pytest.warns(pk.FitWarning, match="several modes"):
        pk.Model(growth, {"g": g, "t": t, "y": y}).fit()


@pytest.mark.slow
def test_quadrature_of_an_occupancy_model_with_uneven_detection():
    def occupancy(m, site, y):
        ease = m.latent("ease", dist.Normal(m.param("a")), by="site")
        present = m.latent("z", dist.Bernoulli(logits=m.param("b")), by="site")
        m.observe("y", dist.Bernoulli(probs=present[site] * pk.special.expit(ease[site])), y)

    def loss(p):
        chance, k = special.expit(p[0] + nodes), np.bincount(site, y)[:, None]
        seen = chance**k * (1 - chance) ** (5 - k) @ weights / weights.sum()
        return -np.log(special.expit(p[1]) * seen + special.expit(-p[1]) * (k[:, 0] == 0)).sum()

    rng, site = np.random.default_rng(0), np.repeat(np.arange(60), 5)
    y = (site % 3 > 0) * (rng.logistic(size=300) < rng.normal(size=60)[site])
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    fit = pk.Model(occupancy, {"site": site, "y": y}).fit(quadrature=25)
    exact = optimize.minimize(loss, [0, 0])
    assert_allclose([fit.params["a"], fit.params["b"]], exact.x, atol=1e-4)
    assert_allclose(fit.log_likelihood, -exact.fun, atol=1e-5)


def test_quadrature_where_only_some_rows_have_a_discrete_unknown():
    def grouped(m, g, x, y):
        m.observe("x", FAIR, x)
        own = m.latent("own", dist.Normal(m.param("a")), by="g")
        m.observe("y", dist.Normal(own[g] + 0.5 * x, 1), y)

    def exact(a):
        covariance = np.eye(6) + (G[:, None] == G)
        filled = [np.where(np.isnan(x), value, x) for value in (0, 1)]
        logs = [stats.multivariate_normal.logpdf(Y, a + 0.5 * x, covariance) for x in filled]
        return special.logsumexp(logs + stats.bernoulli.logpmf(filled, 0.4).sum(axis=1))

    x = np.array([np.nan, 1, 0, 0, 1, 1])
    fit = pk.Model(grouped, {"g": G, "x": x, "y": Y}, missing="impute").fit(quadrature=15)
    assert_allclose(fit.log_likelihood, exact(fit.params["a"]))


def ragged_chains(m, level):
    """Chains of 3, 6 and 4 links, each with a level of its own."""
    z = m.latent("z", dist.Bernoulli(probs=0.5), shape=13)
    m.factor("moves", pk.log(pk.asarray(MOVES))[z[LINKED], z[LINKED + 1]])
    m.observe("y", dist.Normal(z + level[CHAINS], 2), ALONG)


def test_chains_of_several_lengths_are_summed_and_drawn_apart():
    model = pk.Model(lambda m: ragged_chains(m, m.param("level", shape=3)), {})
    level, z = np.array([0.2, -0.5, 0.1]), np.array([*itertools.product([0, 1], repeat=13)])
    logs = stats.norm.logpdf(ALONG, z + level[CHAINS], 2).sum(axis=1) + 13 * np.log(0.5)
    logs += np.log(MOVES)[z[:, LINKED], z[:, LINKED + 1]].sum(axis=1)
    assert_allclose(model.log_density(level), special.logsumexp(logs))
    drawn = model.graph.enumeration.drawn(np.tile(level, (10_000, 1)), 0)[:, 3:]
    assert_allclose(drawn.T @ drawn / len(drawn), z.T * special.softmax(logs) @ z, atol=0.02)


def test_the_random_effects_of_separate_chains_are_not_coupled():
    model = pk.Model(lambda m: ragged_chains(m, m.latent("level", dist.Normal(), shape=3)), {})
    joint = Joint(model.graph)
    assert len(joint.pattern()) == len(joint.index)  # The diagonal alone.


def test_a_prior_with_a_point_mass_is_refused_unless_that_is_cut_off():
    def model(prior):
        return pk.Model(lambda m: m.observe("y", dist.Normal(m.param("a", prior)), Y), {})

    prior = dist.Hurdle(dist.Exponential(1), probs=0.5)
    for method in (model(prior).fit, model(prior).sample):
        with pytest.raises(ValueError, match="Hurdle prior of 'a' has a mass"):
            method()
    assert (model(prior).simulate(draws=50, seed=0)["a"] == 0).any()
    assert_allclose(model(dist.Truncated(prior, 0.1)).fit().params["a"], Y.mean() - 1 / 6)


def test_slips_with_discrete_values_are_named():
    def flipped(m, y):
        m.observe("y", dist.Normal(~m.latent("z", FAIR)), y)

    with pytest.warns(pk.FitWarning, match="applies ~"):
        model = pk.Model(flipped, {"y": Y})
    with pytest.raises(ValueError, match="all the unknowns are discrete"):
        model.sample()
    with pytest.warns(pk.FitWarning, match="text in 'y' for measurements"):
        pk.Model(lambda m, y: m.observe("y", dist.Normal(m.param("a")), y), {"y": list("abca")})


@pytest.mark.parametrize("trials", [2, 0])
def test_a_gap_among_counts_with_their_own_trials(trials):
    def share(m, n, y):
        m.observe("y", dist.Binomial(n, probs=m.param("p", support=dist.unit_interval)), y)

    fit = pk.Model(share, {"n": [9, trials, 3], "y": [7, np.nan, 1]}, missing="impute").fit()
    assert_allclose(fit.params["p"], 8 / 12)
    assert np.isnan(fit.residuals()["y"]).tolist() == [False, True, False]


def test_a_discrete_prior_on_a_continuous_support_is_refused():
    def fn(m, y):
        count = m.param("count", dist.Poisson(3), support=dist.interval(0, 9))
        m.observe("y", dist.Normal(count), y)

    model = pk.Model(fn, {"y": Y})
    for method in (model.fit, model.sample):
        with pytest.raises(ValueError, match="'count' is on whole numbers.*dist.Truncated"):
            method()
