"""Models on Parquet files and Dask DataFrames, against the same ones on a table in memory."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist
from probkit.cluster import parquet, scan_parquet
from probkit.infer.data import partitions
from probkit.infer.formulas import streaming
from probkit.infer.parts import source, summed

pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("error")
ROWS, FILES = 6000, 3


def make_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=ROWS) + np.arange(ROWS) / ROWS})
    table["z"], table["school"] = rng.gamma(2, size=ROWS), np.arange(ROWS) // 40 * 7 % 151
    table["kind"] = rng.choice(["b", "c", "d"], ROWS)
    table.loc[ROWS - 30 :, "kind"] = "a"  # Only in the last file, and yet the baseline.
    table["size"] = pd.Categorical(rng.choice(["small", "large"], ROWS), ["small", "large"])
    table["rare"], table["firm"] = (
        1.0 * np.isin(np.arange(ROWS), [1001, 1002]),
        rng.integers(9, size=ROWS),
    )
    effects = rng.normal(size=(151, 2))[table.school]
    table["y"] = table.x * (1 + effects[:, 1] / 2) + effects[:, 0] + rng.normal(size=ROWS)
    return table.assign(hit=table.y > rng.logistic(size=ROWS), late=rng.random(ROWS) < 0.3)


TABLE = make_table()


def write(folder, table=TABLE):
    for i, rows in enumerate(np.array_split(np.arange(len(table)), FILES)):
        table.iloc[rows].to_parquet(folder / f"part{i}.parquet", row_group_size=700)
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return scan_parquet(write(tmp_path_factory.mktemp("rows")))


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_CELLS", 5000)
    monkeypatch.setattr(partitions, "_MOST_COLLECTED", 0)
    for name, value in {"_MOST_KEPT": 0, "_SAMPLE_CELLS": 0, "_FEWEST_SAMPLED": 600}.items():
        monkeypatch.setattr(source, name, value)


def assert_same(ours, theirs, digits=1e-8):
    assert ours.converged and ours.labels == theirs.labels and ours.notes == theirs.notes
    assert ours.observations == theirs.observations
    assert_allclose(ours.estimates, theirs.estimates, digits, digits)
    assert_allclose(ours.errors, theirs.errors, 10 * digits)
    assert_allclose(ours.log_likelihood, theirs.log_likelihood, 1e-11)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("hit ~ scale(x) * kind + size + poly(z, 2)", {"family": "bernoulli"}),
        ("y ~ I(kind.cat.codes) + pd.get_dummies(firm, drop_first=True)", {}),
        ("y ~ bs(x, df=5) + ns(z, 3) + rare + C(firm // 2)", {}),
        (
            "z ~ I(x - x.mean()) + I(y > y.median()) + pd.qcut(y, 3)",
            {"family": "weibull", "censored": "late"},
        ),
    ],
)
def test_a_formula_on_files_is_the_one_in_memory(files, formula, options):
    ours, theirs = (pk.regression(formula, data, **options).fit() for data in (files, TABLE))
    assert_same(ours, theirs)
    (name,) = expected = theirs.predict(TABLE[-50:], "confidence")
    assert_allclose(ours.predict(TABLE[-50:], "confidence")[name], expected[name], 1e-6, 1e-8)


def test_errors_predictions_and_files(files, tmp_path, monkeypatch):
    passes = []
    total = summed.Summed.total
    monkeypatch.setattr(summed.Summed, "total", lambda *args: passes.append(1) or total(*args))
    ours, theirs = (pk.regression("y ~ x + kind", data).fit() for data in (files, TABLE))
    assert len(passes) <= 6
    for kind, groups in [("robust", None), ("HC1", None), ("cluster", "firm")]:
        assert_allclose(ours.cov(kind, groups=groups), theirs.cov(kind, groups=groups), 1e-6, 1e-12)
    expected = theirs.predict()["y"]
    pk.save(tmp_path / "fit.pk", ours)
    for found in (
        ours.predict(),
        theirs.predict(files),
        pk.load(tmp_path / "fit.pk").predict(files),
    ):
        assert_allclose(found["y"], expected, atol=1e-7)
    assert pk.likelihood_ratio_test(pk.regression("y ~ x", TABLE).fit(), ours).df == 3
    for needs_rows in (ours.residuals, ours.marginal_effects, ours.bootstrap, ours.model.sample):
        with pytest.raises(NotImplementedError, match="all the rows in one place"):
            needs_rows()


def mixed(m, x, y, school):
    own = m.latent("own", dist.Normal(0, m.param("spread", dist.HalfNormal(0.5))), by="school")
    m.observe("y", dist.Normal(m.param("b", dist.Normal(0, 0.1)) * x + own[school], 1.2), y)


@pytest.mark.parametrize(
    "make",
    [
        lambda data: pk.regression("y ~ x + kind + (x | school)", data),
        lambda data: pk.Model(mixed, data),
    ],
)
def test_random_effects_whose_groups_lie_in_one_file(files, make):
    ours, theirs = make(files).fit(), make(TABLE).fit()
    assert_same(ours, theirs, 1e-5)
    assert_allclose(ours.predict(TABLE[::500])["y"], theirs.predict(TABLE[::500])["y"], atol=1e-5)


@pytest.mark.slow
def test_a_singular_fit_on_files_is_called_so(files, monkeypatch):
    monkeypatch.setattr(source, "_MOST_KEPT", np.inf)
    with pytest.warns(pk.FitWarning, match="singular"):
        ours, theirs = (pk.regression("late ~ (1 | school)", x).fit() for x in (files, TABLE))
    assert ours.singular and ours.converged
    assert_allclose(ours.estimates, theirs.estimates, atol=1e-6)


@pytest.mark.slow
def test_a_level_without_weight_leaves_the_other_estimates_alone(tmp_path):
    table = TABLE.assign(weight=1.0 * (TABLE.firm > 0), last=TABLE.firm == 0)[:900]
    with pytest.warns(UserWarning, match="not identified in 'last"):
        ours, theirs = (
            pk.regression("y ~ x + last", data, weights="weight").fit()
            for data in (scan_parquet(write(tmp_path, table)), table)
        )
    assert_allclose(ours.estimates[[0, 1, 3]], theirs.estimates[[0, 1, 3]], 1e-7)
    assert_allclose(ours.errors, theirs.errors, 1e-6)


def test_a_file_with_no_weight_adds_no_observations(tmp_path):
    table = TABLE[:900].assign(weight=1.0 * (np.arange(900) >= 600))
    fit = pk.regression("y ~ x", scan_parquet(write(tmp_path, table)), weights="weight").fit()
    assert fit.observations == 300


def test_a_fit_is_exact_only_if_all_its_rows_are(files):
    with pytest.warns(UserWarning, match="exact fit"):
        assert_allclose(pk.regression("I(2 * x) ~ x", files).fit().params["x"], 2)
    nearly = pk.regression("I(x + rare) ~ x", files)  # Its sample misses the two rare rows.
    assert not nearly.graph.definition.no_maximum


@pytest.mark.slow
def test_variational_inference_on_files(files):
    fit = pk.regression("y ~ x + size", TABLE).fit()
    posterior = pk.regression("y ~ x + size", files).variational(seed=0, draws=500)
    assert posterior.stats["converged"] and posterior.stats["pareto_k"] < 0.7
    for name, draws in posterior.draws.items():
        assert abs(draws.mean() - fit.params[name]) < 0.2 * fit.stderr[name]
        assert draws.std() == pytest.approx(fit.stderr[name], rel=0.12)
    with pytest.raises(NotImplementedError):
        posterior.loo()


def test_dates_have_extremes_and_lists_of_columns_go_by_row(tmp_path):
    table = TABLE.assign(day=pd.Timestamp("2024-01-01") - pd.to_timedelta(TABLE.index // 9, "D"))
    files = scan_parquet(write(tmp_path, table))
    formula = "y ~ days(day - day.min()) + np.select([x < 0, z < 1], [1, 2])"
    assert_same(*[pk.regression(formula, rows).fit() for rows in (files, table)])
    with pytest.raises(ValueError, match="median is not of numbers.* read in parts"):
        pk.regression("y ~ I(day > day.median())", files)


@pytest.mark.parametrize(
    "term", ["kind.pipe(lambda s: [x.upper() for x in s])", "kind.fillna('e')"]
)
def test_a_column_may_be_empty_in_the_first_file(tmp_path, term):
    table = TABLE.assign(kind=TABLE.kind.mask(TABLE.index < ROWS // FILES))
    both = scan_parquet(write(tmp_path, table)), table
    assert_same(*[pk.regression(f"y ~ {term}", rows, missing="drop").fit() for rows in both])


@pytest.mark.parametrize(("first", "dtype"), [(2**63 - 2, "UInt64"), (2**60, "Int64")])
def test_long_ids_stay_distinct_across_files(tmp_path, first, dtype):
    table = TABLE.assign(id=pd.array([None, *[first + i // 1500 for i in range(1, ROWS)]], dtype))
    files = scan_parquet(write(tmp_path, table))
    fit = pk.regression("y ~ 0 + C(id)", files, missing="drop").fit()
    assert_allclose(fit.estimates[:-1], table.groupby("id").y.mean(), 1e-6)


def lump_rare(kind, fewest):
    return kind.where(kind.map(kind.value_counts()) >= fewest, "other")


@pytest.mark.parametrize("fewest", [500, 1500])  # More than the first rows have, or any file.
def test_a_function_of_counts_is_refused_though_a_sample_cannot_show_it(files, fewest):
    with pytest.raises(ValueError, match="lump_rare.* is computed across the rows"):
        pk.regression(f"y ~ x + lump_rare(kind, {fewest})", files)


def test_a_function_inside_a_statistic_is_checked_too(files):
    with pytest.raises(ValueError, match="inside a statistic' is computed across the rows"):
        pk.regression("y ~ I(x - np.cumsum(z).mean())", files)
    formula = "y ~ I(x - np.sinc(z).mean())"
    assert_same(*[pk.regression(formula, rows).fit() for rows in (files, TABLE)])


def test_a_function_of_too_many_rows_to_check_warns(files, monkeypatch):
    monkeypatch.setattr(streaming, "_MOST_GATHERED", ROWS - 1)
    with pytest.warns(pk.FitWarning, match="cannot tell whether 'np.sinc.x.' works row by row"):
        pk.regression("y ~ np.sinc(x)", files)
    pk.regression("y ~ x.map(np.sinc) + np.vectorize(max)(x, 0)", files)


def test_gaps_are_dropped_or_named(tmp_path):
    table = TABLE.assign(x=TABLE.x.mask((TABLE.index >= 4000) | (TABLE.index == 2500)))
    files = scan_parquet(write(tmp_path, table))
    assert_same(*[pk.regression("y ~ center(x)", x, missing="drop").fit() for x in (files, table)])
    with pytest.raises(ValueError, match=r"part1.parquet: column 'x' has a missing .* row 500"):
        pk.regression("y ~ x", files)


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ (1 | firm)", r"group 0 .* both .*part0.parquet and .*part1.parquet"),
        ("y ~ s(x)", "smooth"),
        ("y ~ lag(x)", "across the rows"),
        ("y ~ I(x / x.skew())", "read in parts"),
        ("y ~ bs(x, knots=np.percentile(x, [30, 60]))", "read in parts"),
    ],
)
def test_what_needs_all_the_rows_at_once_is_refused(files, formula, words):
    with pytest.raises(ValueError, match=words):
        pk.regression(formula, files)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"weights": TABLE.z.to_numpy()}, "weights="),
        ({"offset": TABLE.z}, "offset="),
        ({"censored": [False] * ROWS}, "censored="),
        ({"offset": "np.log(TABLE.z)"}, "TABLE.z.*"),
    ],
)
def test_an_array_beside_rows_in_parts_is_refused(files, options, name):
    with pytest.raises(ValueError, match=f"{name} is an array, which cannot be matched"):
        pk.regression("y ~ x", files, **options)


def test_a_bad_file_is_named(tmp_path):
    path = write(tmp_path) / "part1.parquet"
    whole = path.read_bytes()
    faults = [
        lambda: path.write_bytes(whole[: len(whole) // 2]),
        lambda: path.write_bytes(whole[:20] + bytes(3000) + whole[3020:]),
        lambda: TABLE.drop(columns="z").to_parquet(path),
        lambda: TABLE.assign(x="?").to_parquet(path),
    ]
    for fault in faults:
        fault()
        with pytest.raises(ValueError, match=r"part1\.parquet"):
            pk.regression("y ~ x", scan_parquet(tmp_path)).fit()
    with pytest.raises(FileNotFoundError, match="no Parquet files"):
        scan_parquet(tmp_path / "*.pq")


def test_folders_give_columns(tmp_path):
    TABLE.to_parquet(tmp_path, partition_cols=["kind"])
    assert_same(*[pk.regression("y ~ x + kind", x).fit() for x in (scan_parquet(tmp_path), TABLE)])


def test_a_dask_dataframe_is_streamed_or_else_collected():
    frame = pytest.importorskip("dask.dataframe").from_pandas(TABLE, npartitions=3)
    for formula, streamed in [("y ~ x + kind", True), ("y ~ x + (1 | firm)", False)]:
        model = pk.regression(formula, frame)
        assert (len(model.data.columns["y"]) < ROWS) == streamed
        assert_same(model.fit(), pk.regression(formula, TABLE).fit())
        assert len(model.simulate(seed=0)["y"]) == ROWS


@pytest.mark.slow
def test_workers_give_the_same_fit_even_if_one_dies(files, client, kill_a_worker):
    for formula, digits in [("y ~ center(x) + (1 | school)", 1e-5), ("y ~ ns(x, 3) + kind", 1e-8)]:
        model = pk.regression(formula, files, client=client)
        assert_same(fit := model.fit(), pk.regression(formula, TABLE).fit(), digits)
    kill_a_worker()
    np.testing.assert_array_equal(model.fit().estimates, fit.estimates)
