"""Tables as people really have them."""

import decimal
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist

pytestmark = pytest.mark.filterwarnings("error::probkit.FitWarning")
rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "région": rng.choice(["north", "south", "east"], 40),
        "body mass": rng.integers(50, 90, 40),
        "ill": rng.random(40) < 0.5,
        "y": rng.normal(size=40),
        "remark": [None, "unused"] * 20,
    }
)
FORMULA = "y ~ région + `body mass` + ill"
CSV = TABLE.to_csv(index=False)
WITH_BLANKS = CSV.replace("unused\n", "unused\n,,,,\n", 2)


def by_region(m, région, body_mass, ill, y):
    mean = m.param("base", by="région")[région] + m.param("b") * body_mass + m.param("c") * ill
    m.observe("y", dist.Normal(mean, 1.0), y)


@pytest.fixture(scope="module")
def fit():
    return pk.Model(by_region, TABLE).fit()


@pytest.mark.parametrize(
    "table",
    [
        lambda: TABLE.iloc[:, ::-1].sample(frac=1, random_state=0),
        lambda: TABLE.convert_dtypes().set_index("remark"),
        lambda: TABLE.astype({"région": "category", "body mass": "uint8", "ill": object}),
        lambda: pd.read_csv(io.StringIO(WITH_BLANKS)),
        lambda: pd.read_csv(io.StringIO(WITH_BLANKS), dtype_backend="numpy_nullable"),
        lambda: pl.read_csv(io.StringIO(WITH_BLANKS)),
        lambda: pl.read_csv(io.StringIO(CSV)).cast({"région": pl.Categorical}).lazy(),
        lambda: TABLE.to_dict("list"),
        lambda: dict(TABLE),
    ],
)
def test_every_form_of_a_table_gives_one_model(table):
    point = np.linspace(-0.3, 0.3, 6)
    for make, size in [
        (lambda t, **o: pk.Model(by_region, t, **o), 5),
        (lambda t, **o: pk.regression(FORMULA, t, **o), 6),
    ]:
        model, expected = make(table(), missing="drop"), make(TABLE)
        assert model.layout == expected.layout
        assert_allclose(*[x.run(point[:size]).log_density() for x in (model, expected)], 1e-10)


def test_levels_label_parameters_and_code_new_rows(fit):
    assert fit.parameter_labels[:3] == ["base[east]", "base[north]", "base[south]"]
    new = {"région": ["south", "north"], "body mass": 0, "ill": False}
    assert_allclose(fit.predict(new)["y"], fit.params["base"][[2, 1]])
    with pytest.raises(ValueError, match="'région' holds 'west'"):
        fit.predict(new | {"région": ["south", "west"]})
    with pytest.raises(ValueError, match="need the column 'ill'"):
        fit.predict({"région": ["south"], "body mass": [1]})


@pytest.mark.parametrize("term", ["g", "C(k)"])
def test_formulas_code_new_rows_as_the_fit_did(term):
    table = pd.DataFrame({"g": list("aabbcc"), "k": [1, 1, 5, 5, 7, 7], "y": [1, 2, 4, 6, 9, 11]})
    fit = pk.regression(f"y ~ {term}", table).fit()
    assert_allclose(fit.predict(pl.DataFrame({"g": ["c", "b"], "k": [7.0, 5.0]}))["y"], [10, 5])
    with pytest.raises(ValueError, match="'zz'|99"):
        fit.predict({"g": ["zz"], "k": [99]})


def test_categories_keep_their_order():
    order = ["south", "north", "west", "east"]
    for table in (
        TABLE.astype({"région": pd.CategoricalDtype(order)}),
        pl.read_csv(io.StringIO(CSV)).cast({"région": pl.Enum(order)}),
    ):
        assert pk.Model(by_region, table).layout.quantities[0].levels == ("south", "north", "east")


def test_missing_values_are_named_or_counted():
    table = TABLE.set_axis(TABLE.index + 100)
    table.loc[[103, 107], "y"] = np.nan
    with pytest.raises(ValueError, match=r"column 'y'.*row 3 \(index 103\)"):
        pk.Model(by_region, table)
    with pytest.raises(ValueError, match="row 2, which is empty"):
        pk.regression(FORMULA, pl.read_csv(io.StringIO(WITH_BLANKS)))
    summary = str(pk.Model(by_region, table, missing="drop").fit().summary())
    assert "Dropped 2 rows with missing values (y: 2)" in summary
    with pytest.raises(ValueError, match="no rows are left"):
        pk.Model(by_region, table.assign(y=np.nan), missing="drop")
    for make in (lambda t: pk.Model(by_region, t), lambda t: pk.regression(FORMULA, t)):
        with pytest.raises(ValueError, match="no rows"):
            make(TABLE[:0])


@pytest.mark.parametrize(
    ("spell", "culprit"),
    [
        (lambda i: f"{i},5", "'0,5' in row 0"),
        (lambda i: f"{i * 400:,}", "'1,200' in row 3"),
        (lambda i: "n/a" if i == 7 else str(i), "'n/a' in row 7"),
        (lambda i: "unknown" if i == 7 else i, "'unknown' in row 7"),
        (lambda i: f"${i}", "'\\$0' in row 0"),
        (lambda i: pd.Timestamp(2020, 1, 1 + i % 9), "dates"),
    ],
)
def test_numbers_as_text_raise(spell, culprit):
    table = TABLE.assign(**{"body mass": [spell(i) for i in range(40)]})
    for make in (lambda: pk.Model(by_region, table), lambda: pk.regression(FORMULA, table)):
        with pytest.raises(ValueError, match=f"'body mass'.*{culprit}"):
            make()


def test_lookalike_levels_warn():
    table = TABLE.copy()
    table.loc[0, "région"] = "North "
    with pytest.warns(pk.FitWarning, match="'North ' and 'north'"):
        pk.regression(FORMULA, table)


def test_misaligned_series_raise():
    with pytest.raises(ValueError, match="another index"):
        pk.regression(FORMULA, TABLE, weights=TABLE["body mass"].sort_values())


def test_codes_are_not_mistaken_for_the_numbers_behind_them():
    def model(m, county, y):
        m.observe("y", dist.Normal(m.param("a", by="county")[county - 1], 1.0), y)

    with pytest.raises(ValueError, match="'county'.*codes"):
        pk.Model(model, {"county": [1, 2, 3], "y": [1.0, 2.0, 3.0]})


def test_nothing_in_a_table_is_evaluated(capsys):
    name = "print('evaluated')"
    model = pk.regression("y ~ .", {"y": [1.0, 2, 3, 5], name: [name, "b", "b", name]})
    assert model.layout.quantities[1].name == f"{name}[T.{name}]"
    assert not capsys.readouterr().out


def _line(m, x, y):
    m.observe("y", dist.Normal(m.param("a") + m.param("b") * x, 1.0), y)


MAKERS = [
    lambda data: pk.regression("y ~ x", data),
    lambda data: pk.regression("y ~ x", {"x": [0, 1, 2], "y": [0, 2, 1]}).with_data(data),
    lambda data: pk.Model(_line, data),
]


@pytest.mark.parametrize("make", MAKERS)
def test_an_array_edited_in_place_is_not_read_later(make):
    data = {"x": rng.normal(size=40), "y": rng.normal(size=40), "g": np.arange(40) // 4}
    model = make(data)
    fit = model.fit()
    before = fit.cov("cluster", groups="g")
    data["g"][[0, 39]] = 9, 0
    for call in (
        lambda: fit.cov("cluster", groups="g"),
        lambda: fit.bootstrap(5, kind="cluster", groups="g"),
        lambda: model.cross_validate(2, groups="g"),
        lambda: model.fit_by("g"),
    ):
        with pytest.raises(ValueError, match="'g' has been edited in place"):
            call()
    data["g"].sort()
    assert_allclose(fit.cov("cluster", groups="g"), before)


def test_averages_do_not_read_an_edited_predictor():
    data = np.rec.fromarrays([rng.normal(size=40), rng.random(40) < 0.5], names="x,y")
    fit = pk.regression("y ~ x", data, family="bernoulli").fit()
    data["x"] *= 2
    with pytest.raises(ValueError, match="'x' has been edited in place"):
        fit.marginal_effects()


@pytest.mark.parametrize(
    "kind", [list, pd.Series, pl.Series, pd.Categorical, lambda x: np.array(x, object)]
)
def test_other_columns_keep_their_values_through_an_edit(kind):
    labels = [*"abcde"] * 8
    data = {"x": rng.normal(size=40), "y": rng.normal(size=40), "g": kind(labels)}
    fit = pk.regression("y ~ x", data).fit()
    data["g"][0] = "b"
    assert_allclose(fit.cov("cluster", groups="g"), fit.cov("cluster", groups=labels))


def test_new_rows_that_cannot_be_read_are_blamed_for_the_cause():
    fit = pk.Model(by_region, TABLE).fit()
    masses = [*map(str, TABLE["body mass"][1:]), "about 70"]
    for new, cause in [
        (TABLE.assign(**{"body mass": masses}), "holds 'about 70', where the fit read a number"),
        (TABLE.rename(columns={"ill": "ILL"}), "did you mean 'ILL'"),
        (TABLE.set_index("ill"), "it is in the index"),
        (pd.read_csv(io.StringIO(TABLE.to_csv(sep=";"))), "wrong separator"),
        (TABLE.to_dict(), "has a mapping or a set for a value"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            fit.predict(new)


def test_many_numbers_with_a_unit_warn():
    with pytest.warns(pk.FitWarning, match="numbers with a unit, such as '5. kg'"):
        pk.regression("y ~ mass", TABLE.assign(mass=[f"{x} kg" for x in TABLE["body mass"]]))
    pk.regression("y ~ dose", TABLE.assign(dose=["5 mg", "10 mg"] * 20))


@pytest.mark.parametrize("missing", ["keep", "impute"])
def test_a_gap_in_text_can_be_neither_kept_nor_imputed(missing):
    table = TABLE.assign(région=TABLE.région.mask(TABLE.index == 3))
    with pytest.raises(ValueError, match="'région' has a missing .* row 3; a level can be neither"):
        pk.Model(by_region, table, missing=missing)


@pytest.mark.parametrize(
    ("first", "make"),
    [
        (2**70, list),
        (2**60, lambda ids: [np.nan, *ids[1:]]),
        (10**18, lambda ids: [x and decimal.Decimal(x) for x in ids]),
        (2**63 - 2, lambda ids: pd.Series(ids, dtype="uint64[pyarrow]")),
        (2**60, lambda ids: pd.array(ids, "Int64")),
        (2**63, lambda ids: pa.array(ids, pa.uint64())),
        (2**70, lambda ids: pl.Series(ids, dtype=pl.Int128)),
    ],
)
def test_long_ids_stay_distinct(first, make):
    ids = [None, *[first + i % 4 for i in range(1, 40)]]
    table, new = {"id": make(ids), "y": TABLE.y}, {"id": [first + 2, first + 1]}
    means = [TABLE.y[2::4].mean(), TABLE.y[1::4].mean()]
    assert_allclose(
        pk.regression("y ~ C(id)", table, missing="drop").fit().predict(new)["y"], means
    )
    assert pk.regression("y ~ (1 | id)", table, missing="drop").levels["id"] == tuple(ids[4:8])


def test_python_never_rounds_long_ids_silently():
    table = TABLE.assign(id=2**60 + 100 * (TABLE.index % 4), apart=2**60 + 1001 * (TABLE.index % 4))
    for term in ("id.astype(str)", "y.groupby(id).transform('mean')"):
        with pytest.raises(ValueError, match="would merge, since .* 'id' rounded"):
            pk.regression(f"y ~ {term}", table)
    with pytest.warns(pk.FitWarning, match="'apart' rounded to 16 digits"):
        pk.regression("y ~ C(apart % 3)", table)
    fit = pk.regression("y ~ id.astype(str)", table.astype({"id": "category"})).fit()
    assert_allclose(fit.params["Intercept"], TABLE.y[::4].mean())
