"""ShardedModel on a real cluster, against the same model on all the rows at once."""

import gc
import os
import pickle
import time
from itertools import pairwise

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import probkit as pk
from probkit import distributions as dist
from probkit.cluster import ShardedModel
from probkit.infer.parts.summed import Summed
from probkit.remote import shards

CUTS = [0, 30, 30, 2000, 6500]  # Unequal shards, one of them empty.


def make_table():
    rng = np.random.default_rng(0)
    rows = CUTS[-1]
    region = rng.choice(["west", "east", "north"], rows)
    region[:30], region[-40:] = "west", "alps"  # No shard has every level.
    x, year = rng.normal(size=rows), rng.choice([2021, 1999, 2005], rows)
    y = 2 * x + (region == "west") + (year == 1999) + rng.standard_t(4, rows)
    return pd.DataFrame(
        {"x": x, "y": y, "region": region, "year": year, "firm": np.arange(rows) % 17}
    )


TABLE = make_table()


def split(table, cuts=CUTS):
    return [lambda part=table[a:b]: part for a, b in pairwise(cuts)]


def robust(m, x, y, region, year):
    level = m.param("level", by="region")
    shift = m.param("shift", dist.Normal(0, 0.1), by="year")
    slope = m.param("slope", dist.Normal(0, 0.05))
    scale = m.param("scale", support=dist.positive)
    m.derived("ratio", slope / scale)
    m.observe("y", dist.StudentT(4, level[region] + shift[year] + slope * x, scale), y)


def line(m, x, y):
    m.observe("y", dist.Normal(m.param("a") + m.param("b") * x), y)


def assert_same(ours, theirs):
    assert ours.converged and ours.quantities == theirs.quantities
    assert ours.observations == theirs.observations
    np.testing.assert_allclose(ours.estimates, theirs.estimates, rtol=0, atol=1e-8)
    np.testing.assert_allclose(ours.errors, theirs.errors, rtol=1e-8)
    assert ours.log_likelihood == pytest.approx(theirs.log_likelihood, rel=1e-10)


@pytest.fixture(scope="module")
def local_line():
    return pk.Model(line, TABLE).fit()


def test_a_sharded_fit_equals_the_local_one(client, tmp_path):
    local, model = pk.Model(robust, TABLE).fit(), ShardedModel(robust, split(TABLE), client)
    fit = model.fit()
    assert_same(fit, local)
    assert fit.levels["level"] == ("alps", "east", "north", "west")
    for kind, groups in [("robust", None), ("cluster", "firm"), ("expected", None)]:
        expected = local.cov(kind, groups=groups)
        np.testing.assert_allclose(fit.cov(kind, groups=groups), expected, rtol=1e-6, atol=1e-12)
    new = TABLE[-3:].drop(columns="y")
    np.testing.assert_allclose(fit.predict(new)["y"], local.predict(new)["y"], atol=1e-7)

    pk.save(tmp_path / "fit.pk", fit)
    for attached in (model, local.model):
        loaded = pk.load(tmp_path / "fit.pk", model=attached)
        np.testing.assert_allclose(loaded.predict(new)["y"], fit.predict(new)["y"])
    for unavailable in (fit.predict, fit.residuals, fit.sample, model.sample, model.simulate):
        with pytest.raises(NotImplementedError, match="sharded"):
            unavailable()


@pytest.mark.slow
def test_many_rows_on_workers_need_one_exact_hessian(client, monkeypatch):
    def wide(m, x, y):
        beta, scale = m.param("beta", shape=8), m.param("scale", support=dist.positive)
        m.observe("y", dist.StudentT(4, x @ beta, scale), y)

    def rows(which):
        rng = np.random.default_rng(1)
        x = rng.normal(size=(300_000, 8))
        return {"x": x[which], "y": (x @ np.arange(8) + rng.standard_t(4, len(x)))[which]}

    halves = [lambda i=i: rows(slice(i, None, 2)) for i in range(2)]
    expand, roughs = Summed.expand, []

    def counting(self, points, basis, rough=False):
        roughs.append(rough)
        return expand(self, points, basis, rough)

    monkeypatch.setattr(Summed, "expand", counting)
    fit = ShardedModel(wide, halves, client).fit()
    assert roughs == [True, False]
    assert_same(fit, pk.Model(wide, rows(slice(None))).fit())


def test_a_label_means_the_same_in_shards_that_lack_it(client):
    def alpine(m, region, y):
        m.observe("y", dist.Normal(m.param("mean") * (region == "alps")), y)

    fit = ShardedModel(alpine, split(TABLE), client).fit()
    assert fit.params["mean"] == pytest.approx(TABLE.y[TABLE.region == "alps"].mean())


@pytest.mark.slow
def test_a_dask_dataframe_with_gaps_and_categories(client):
    dd = pytest.importorskip("dask.dataframe")
    table = TABLE[:900].assign(region=pd.Categorical(TABLE.region[:900], ["west", "east", "north"]))
    table.loc[[5, 700], "x"] = np.nan

    def means(m, x, y, region):
        m.observe("y", dist.Normal(m.param("level", by="region")[region] + m.param("b") * x), y)

    frame = dd.from_pandas(table, npartitions=3)
    fit = ShardedModel(means, frame, client, missing="drop").fit()
    local = pk.Model(means, table, missing="drop").fit()
    assert_same(fit, local)
    assert fit.notes == local.notes
    with pytest.raises(ValueError, match=r"shard \d, on the worker tcp://.*'x' has a missing"):
        ShardedModel(means, frame, client)


def test_shards_load_and_compile_once_and_are_freed(client, tmp_path):
    def note(what):
        with open(tmp_path / what, "a") as file:
            file.write(f"{os.getpid()}\n")

    def noted(m, x, y):
        note("traces")
        line(m, x, y)

    loaders = [lambda f=f: (note("loads"), f())[1] for f in split(TABLE, [0, 50, 100, 150, 200])]
    model = ShardedModel(noted, loaders, client)
    objective = model.objective
    objective.value(np.zeros(2))
    traces = (tmp_path / "traces").read_text()
    assert len({objective.value(np.full(2, i)) for i in (1.0, 2.0, 3.0)}) == 3
    assert (tmp_path / "traces").read_text() == traces
    loads = (tmp_path / "loads").read_text().split()
    assert sorted(map(loads.count, set(loads))) == [2, 2] and str(os.getpid()) not in loads

    del model, objective
    gc.collect()
    deadline = time.monotonic() + 20
    while any(client.has_what().values()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_jobs_share_nothing_and_can_move(client, other_client, local_line):
    first = ShardedModel(line, split(TABLE), client)
    with ShardedModel(line, split(TABLE.assign(y=-TABLE.y)), client) as second:
        np.testing.assert_allclose(second.fit().estimates, -local_line.estimates)
    before = first.fit()
    assert_same(before, local_line)
    copy = pickle.loads(cloudpickle.dumps(first))
    client.close()
    for job in (first, copy):
        with pytest.raises(RuntimeError, match="move_to"):
            job.fit()
    np.testing.assert_array_equal(copy.move_to(other_client).fit().estimates, before.estimates)


def test_errors_name_the_worker_and_the_shard(client):
    class Unpicklable(OSError):
        def __init__(self):
            super().__init__("no such disk")
            self.handle = (i for i in ())

    def broken():
        raise Unpicklable

    good = split(TABLE, [0, 20])
    cases = [
        (broken, OSError, "Unpicklable: no such disk"),
        (lambda: np.empty(2**56), MemoryError, "allocate"),
        (lambda: {"x": [1.0]}, ValueError, "no column 'y'"),
        (lambda: {"x": [1.0, 2.0], "y": [1.0, np.inf]}, ValueError, "inf in row 1"),
    ]
    for loader, kind, words in cases:
        with pytest.raises(kind, match=rf"shard 1, on the worker tcp://127.0.0.1:\d+: .*{words}"):
            ShardedModel(line, [*good, loader], client)


def centred(m, x, y):
    m.observe("y", dist.Normal(m.param("b") * (x - x.mean())), y)


def prior_from_data(m, y):
    m.observe("y", dist.Normal(m.param("a", dist.Normal(float(y.mean()), 1.0))), y)


def one_for_each_row(m, y):
    m.observe("y", dist.Normal(m.param("a", shape=len(y))), y)


def mixed(m, y, firm):
    m.observe("y", dist.Normal(m.latent("u", dist.Normal(), by="firm")[firm] + m.param("a")), y)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (centred, "coupled"),
        (prior_from_data, "a prior depends on the rows"),
        (one_for_each_row, "coupled|shape of 'a'"),
        (mixed, "random effect 'u'"),
    ],
)
def test_a_model_that_is_no_sum_over_shards_is_refused(client, fn, words):
    with pytest.raises(ValueError, match=words):
        ShardedModel(fn, split(TABLE, [0, 20, 50]), client)


def test_bad_shards(client):
    good = split(TABLE, [0, 20])
    with pytest.raises(ValueError, match="'x' holds numbers in shard 0, but holds text in shard 1"):
        ShardedModel(line, [*good, lambda: {"x": ["a"], "y": [1.0]}], client)
    with pytest.raises(ValueError, match="no rows"):
        ShardedModel(line, split(TABLE, [0, 0]), client)
    with pytest.raises(ValueError, match="no shards"):
        ShardedModel(line, [], client)
    for wrong in (TABLE, [TABLE]):
        with pytest.raises(TypeError, match="functions that each load"):
            ShardedModel(line, wrong, client)
    with pytest.raises(TypeError, match="Client"):
        ShardedModel(line, good, "127.0.0.1:8786")


def test_chains_on_workers_give_the_local_draws(client):
    model = pk.Model(line, TABLE[:50])
    options = {"chains": 2, "warmup": 300, "draws": 600, "seed": 3}
    remote, local = model.sample(executor=client, **options), model.sample(**options)
    np.testing.assert_equal((remote.draws, remote.stats), (local.draws, local.stats))


def test_a_worker_killed_mid_fit_changes_nothing(client, kill_a_worker, monkeypatch):
    model = ShardedModel(line, split(TABLE), client)
    expected, workers = model.fit(), set(client.nthreads())
    submit, calls = client.submit, []

    def submit_then_kill(*args, **options):
        calls.append(submit(*args, **options))
        if len(calls) == 5:
            kill_a_worker()
        return calls[-1]

    monkeypatch.setattr(client, "submit", submit_then_kill)
    fit = model.fit()
    assert set(client.nthreads()) != workers
    np.testing.assert_array_equal(
        [fit.estimates, fit.errors], [expected.estimates, expected.errors]
    )


@pytest.mark.slow
def test_a_shard_that_kills_every_worker_is_named(client):
    with pytest.raises(MemoryError, match=r"shard 0, on the worker tcp://.*died"):
        ShardedModel(line, [lambda: os._exit(1)], client)


@pytest.mark.slow
def test_a_worker_paused_for_memory_is_named(other_client, monkeypatch):
    model = ShardedModel(line, split(TABLE), other_client)
    monkeypatch.setattr(shards, "_PATIENCE", 0.1)

    def pause(dask_worker):  # As Dask does when the process nears its limit.
        dask_worker.memory_manager.memory_pause_fraction = 1e-9

    other_client.run(pause)
    while "paused" not in model._shards._statuses().values():
        time.sleep(0.05)
    with pytest.raises(MemoryError, match=r"shard 0, on the worker tcp://.*paused.*memory_limit"):
        model.objective.value(np.zeros(2))
