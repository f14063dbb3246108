"""What a formula means: its designs against NumPy, on the fitted rows and on new ones."""

import datetime
import itertools
import math  # noqa: F401 (a formula reads it)
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit.infer.data.tables import Table
from probkit.infer.formulas.stored import build_recipe, recipe_fields
from probkit.storage.graphs import NeedsPython

pytestmark = pytest.mark.filterwarnings("error::probkit.FitWarning")
START = pd.Timestamp("2024-02-27")


def make_table(seed, rows=150):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "y": rng.normal(size=rows),
            "u": rng.uniform(1, 5, rows),
            "v": rng.normal(size=rows),
            "t+": rng.normal(3, 1, rows),
            "t-": rng.normal(-3, 2, rows),
            "k": rng.integers(1, 4, rows),
            "on": rng.random(rows) < 0.5,
            "g": rng.choice(["p", "q", "r"], rows),
            "size": pd.Categorical.from_codes(rng.integers(0, 2, rows), ["small", "big"], True),
            "day": START + pd.to_timedelta(rng.integers(0, 4, rows), unit="D"),
        }
    )


TABLE = make_table(0)


def design(model, data=None):
    """The matrix of the fixed terms, in the formula's own columns."""
    held = model.data if data is None else model.recipe.apply(Table(data), None)
    return held.columns["x"].numpy() @ model.recipe.designs["x"].triangle


def standard(x):
    return (x - np.nanmean(x)) / np.nanstd(x, ddof=1)


def halve(x):
    return x / 2


# Each reads the whole table, as arrays. No product of these is a combination of others.
NUMBERS = {
    "u": lambda t: t["u"],
    "np.sin(3 * u)": lambda t: np.sin(3 * t["u"]),
    "I(-v ** 3)": lambda t: -(t["v"] ** 3),
    "halve(v)": lambda t: t["v"] / 2,
    "scale(`t+`)": lambda t: standard(t["t+"]),
    "scale(`t-`)": lambda t: standard(t["t-"]),
    "I(center(v) * center(v))": lambda t: (t["v"] - np.nanmean(t["v"])) ** 2,
    "log(u / u.max())": lambda t: np.log(t["u"] / np.nanmax(t["u"])),
    "I(on + (`t+` > 3))": lambda t: t["on"] * 1.0 + (t["t+"] > 3),
    "days(day, since='2024-03-01')": lambda t: (
        (t["day"] - np.datetime64("2024-03-01")) / np.timedelta64(1, "D")
    ),
}
FACTORS = {
    "g": ("g", ["p", "q", "r"]),
    "C(k)": ("k", [1, 2, 3]),
    "size": ("size", ["small", "big"]),
}


def by_hand(terms, table):
    """The columns, by name, of an intercept and of terms whose margins are all present."""
    arrays = {name: np.asarray(table[name]) for name in table}
    columns = {"Intercept": np.ones(len(table))}
    for term in terms:
        options = []
        for name in term:
            if name in NUMBERS:
                options.append([(name, NUMBERS[name](arrays))])
            else:
                source, levels = FACTORS[name]
                options.append([(f"{name}[T.{x}]", arrays[source] == x) for x in levels[1:]])
        for choice in itertools.product(*options):
            names, values = zip(*choice)
            columns[":".join(names)] = np.prod(values, axis=0)
    return columns


@pytest.mark.parametrize("seed", range(30))
def test_generated_formulas_match_numpy_and_predict_their_own_rows(seed):
    rng, table = np.random.default_rng(seed), make_table(seed)
    names = rng.permutation([*NUMBERS, *FACTORS, *FACTORS]).tolist()
    a, b, c, d = list(dict.fromkeys(names))[:4]
    text, terms = [
        (f"{a} + {b} + {c} + {d}", [[a], [b], [c], [d]]),
        (f"{a} * {b} + {c}", [[a], [b], [c], [a, b]]),
        (f"({a} + {b} + {c})**2 - {a}:{c}", [[a], [b], [c], [a, b], [b, c]]),
        (f"{a} * ({b} + {c}) + {d} - {d}", [[a], [b], [c], [a, b], [a, c]]),
    ][rng.integers(4)]
    table.loc[rng.choice(len(table), 9), "y"] = np.nan
    table.loc[rng.choice(len(table), 3), "u"] = np.nan
    expected = by_hand(terms, table)
    matrix = np.column_stack(list(expected.values()))
    kept = np.isfinite(matrix).all(axis=1) & table.y.notna().to_numpy()
    form = [lambda t: t, lambda t: t.set_axis(t.index[::-1]), dict][seed % 3]
    model = pk.regression(f"-y ~ {text} + offset(-v)", form(table), missing="drop")
    order = [model.recipe.designs["x"].names.index(name) for name in expected]
    assert design(model).shape == matrix[kept].shape
    assert_allclose(design(model)[:, order], matrix[kept], atol=1e-10)

    some = rng.choice(kept.sum(), [1, 2, 20][seed % 3])
    rows = table[kept].iloc[some].drop(columns="y")
    assert_allclose(design(model, rows), design(model)[some], atol=1e-10)
    if seed < 6:
        target = (table.v - table.y)[kept]
        fitted = matrix[kept] @ np.linalg.lstsq(matrix[kept], target)[0] - table.v[kept].to_numpy()
        assert_allclose(model.fit().predict(rows)["-y"], fitted[some], atol=1e-7)


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("0 + size + g", "size[small] size[big] g[T.q] g[T.r]"),
        ("size:u", "Intercept size[small]:u size[big]:u"),
        ("size/on", "Intercept size[T.big] size[small]:on size[big]:on"),
        ("factor(k)", "Intercept factor(k)[T.2] factor(k)[T.3]"),
        ("C(g,Sum)", "Intercept C(g,Sum)[S.p] C(g,Sum)[S.q]"),
        ("poly(u,2)", "Intercept poly(u,2)[1] poly(u,2)[2]"),
    ],
)
def test_columns_are_named_as_in_formulaic(terms, names):
    found = pk.regression(f"y ~ {terms}", TABLE).recipe.designs["x"].names
    assert [name.replace(" ", "") for name in found] == names.split()


@pytest.mark.parametrize(
    "term",
    [
        "bs(u, df=5) + poly(v, 2):g",
        "ns(u, df=3) + cr(v, df=3, constraints='center')",
        "pd.qcut(u, 3) + pd.cut(v, 2)",
        "I(u - u.groupby(g).transform('mean'))",
        "I(size >= 'big') + g.map({'p': 1, 'q': 2, 'r': 7})",
        "C(day) + C(g, contr.helmert)",
        "I(day.dt.dayofweek) + np.where(g == 'p', u, v)",
        "C(u > u.median()) + (1 + v | g:day) + offset(log(u))",
    ],
)
def test_a_saved_recipe_codes_rows_as_the_fit_did(term, tmp_path):
    model = pk.regression(f"y ~ {term}", TABLE)
    pk.save(tmp_path / "recipe", recipe_fields(model.recipe))
    copies = build_recipe(pk.load(tmp_path / "recipe")), pickle.loads(pickle.dumps(model.recipe))
    for recipe, rows in itertools.product(copies, ([7], [90, 3, 41])):
        new = recipe.apply(Table(TABLE.iloc[rows]), None, observed=True)
        for key, fitted in model.data.columns.items():
            assert_allclose(new.columns[key].numpy(), fitted.numpy()[rows], atol=1e-10)


def test_a_recipe_holds_no_rows():
    formula = "y ~ scale(u) * g + halve(v) + days(day) + (1 | k)"
    sizes = [len(pickle.dumps(pk.regression(formula, make_table(0, n)).recipe)) for n in (99, 9999)]
    assert sizes[0] == sizes[1]


def test_only_the_users_own_python_keeps_a_recipe_out_of_a_file():
    with pytest.raises(NeedsPython, match="the function 'halve'"):
        recipe_fields(pk.regression("y ~ log(halve(u))", TABLE).recipe)
    model = pk.regression("halve(y) ~ u", TABLE, weights=TABLE.u)
    assert build_recipe(recipe_fields(model.recipe)).apply(Table({"u": [1.0]}), None).length == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda design, factor: factor["node"].update(function="eval"),
        lambda design, factor: factor["node"].update(function=print),
        lambda design, factor: factor["node"].update({"is": "frame"}),
        lambda design, factor: factor.pop("levels"),
        lambda design, factor: design.update(kept=[0, 5]),
        lambda design, factor: design.update(triangle=np.zeros((2, 2))),
    ],
)
def test_a_damaged_recipe_is_refused(damage):
    fields = recipe_fields(pk.regression("y ~ log(u)", TABLE).recipe)
    damage(fields["designs"]["x"], fields["designs"]["x"]["blocks"][1]["factors"][0])
    with pytest.raises(ValueError, match="damaged"):
        build_recipe(fields)


def demean(x):
    return x - x.mean()


def cap(x):
    return x.clip(upper=x.quantile(0.99))


@pytest.mark.parametrize("term", ["demean(u)", "cap(u)", "u.cumsum()", "u.shift(fill_value=0)"])
def test_terms_across_rows_serve_the_fitted_table_alone(term):
    model = pk.regression(f"y ~ {term}", TABLE)
    assert_allclose(design(model, TABLE), design(model))
    with pytest.raises(ValueError, match="across the fitted table's rows"):
        design(model, TABLE[:40])


def test_terms_see_the_whole_table_and_only_real_gaps_drop_rows():
    table = TABLE.assign(y=TABLE.y.mask(TABLE.index == 5), v=TABLE.v.mask(TABLE.index == 9))
    model = pk.regression("y ~ lag(u, 2) + v.fillna(0)", table, missing="drop")
    kept = np.setdiff1d(np.arange(2, 150), [5])
    expected = np.c_[TABLE.u[kept - 2], table.v.fillna(0)[kept]]
    assert_allclose(design(model)[:, 1:], expected, atol=1e-12)
    assert "Dropped 3 rows with missing values (y: 1, lag(u, 2): 2)." in model.notes
    with pytest.raises(ValueError, match="column 'v' has a missing value"):
        pk.regression("u ~ I(v > 0)", table)


@pytest.mark.parametrize("flag", ["~on", "not on", "on == 0", "1 - on", "~(on & (u > 0))"])
def test_a_flag_keeps_its_negation(flag):
    model = pk.regression("u ~ v", TABLE, family="weibull", censored=flag, weights="k")
    assert (model.data.columns["right"].numpy() == ~TABLE.on).all()
    events, notes = TABLE.on.sum(), " ".join(model.notes)
    assert f"{events} events; {150 - events} rows right-censored" in notes
    assert f"weights total {TABLE.k.sum()}," in notes


@pytest.mark.parametrize(
    "spell",
    [
        lambda day: [day.date()],
        lambda day: [day.to_pydatetime()],
        lambda day: [str(day.date())],
        lambda day: np.array([day.date()], "datetime64[D]"),
        lambda day: pl.Series([day.to_pydatetime()]).dt.cast_time_unit("ms"),
    ],
)
def test_a_date_is_one_level_in_any_form(spell):
    model = pk.regression("y ~ C(day) + weeks(day):u + (1 | day:g)", TABLE)
    row = TABLE.iloc[4]
    new = model.recipe.apply(Table({"day": spell(row.day), "g": row.g, "u": row.u}), None)
    for key in ("x", "group0"):
        assert_allclose(new.columns[key].numpy()[0], model.data.columns[key].numpy()[4], atol=1e-9)


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_a_duration_is_one_level_in_any_form(unit):
    waits = (TABLE.day - START) * 400
    model = pk.regression("y ~ C(wait) + (1 | wait)", TABLE.assign(wait=waits.dt.as_unit(unit)))
    for form in (waits.dt.as_unit("us"), [x.to_pytimedelta() for x in waits]):
        new = model.recipe.apply(Table({"wait": form}), None)
        for key in ("x", "group0"):
            assert_allclose(new.columns[key].numpy(), model.data.columns[key].numpy(), atol=1e-9)


def test_python_durations_name_coefficients_as_pandas_spells_them():
    waits = [datetime.timedelta(days=int(k)) for k in TABLE.k]
    names = pk.regression("y ~ C(wait)", {"y": TABLE.y, "wait": waits}).recipe.designs["x"].names
    assert names[1:] == ["C(wait)[T.2 days 00:00:00]", "C(wait)[T.3 days 00:00:00]"]


def test_a_float_is_one_level_in_any_precision():
    model = pk.regression("y ~ C(dose)", TABLE.assign(dose=TABLE.k / 10))
    new = {"dose": np.float32([0.3, 0.1])}, {"dose": [0.1 + 0.2, 0.1]}
    assert_allclose([design(model, x) for x in new], [[[1, 0, 1], [1, 0, 0]]] * 2, atol=1e-12)


def test_times_are_numbers_in_a_stated_unit():
    zoned = TABLE.day.dt.tz_localize("Asia/Tokyo")
    table = TABLE.assign(wait=TABLE.day - START, zoned=zoned)
    model = pk.regression("y ~ 0 + hours(wait) + I(zoned.dt.day)", table)
    new = {"wait": [datetime.timedelta(minutes=90)], "zoned": ["2024-03-01T20:00Z"]}
    assert_allclose(design(model, new), [[1.5, 2]])
    with pytest.raises(ValueError, match="in the zone Asia/Tokyo"):
        design(model, new | {"zoned": [START]})
    for term in ("wait", "I(day - day.min())"):
        with pytest.raises(ValueError, match=r"days\(\.\.\.\)"):
            pk.regression(f"y ~ {term}", table)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("0 + on", r"write C\(on\)"),
        ("u:on", r"write C\(on\)"),
        ("u + u^2", r"I\(u\*\*2\)"),
        ("u + u*u", r"I\(u\*\*2\)"),
        ("u - v", r"I\(a - b\)"),
        ("I(on & (k > 1) == 0)", "bind tighter"),
    ],
)
def test_surprising_readings_warn(terms, message):
    with pytest.warns(pk.FitWarning, match=message):
        pk.regression(f"y ~ {terms}", TABLE)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ I(u^2)", r"I\(x\*\*2\)"),
        ("y ~ as.factor(k)", r"write C\(\.\.\.\)"),
        ("y ~ I(u - mean(u))", r"x\.mean\(\)"),
        ("y ~ factor(k, [3, 2, 1])", r"write levels="),
        ("y ~ C(g, 'q')", r"contr\.treatment"),
        ("y ~ C(k, levels=[1, 2])", "leave out 3"),
        ("y ~ u + y", "also a term"),
        ("y ~ (1 | g) + (u | g)", r"\(0 \+ x \| g\)"),
        ("y ~ ifelse(on, u, v)", r"np\.where"),
        ("y ~ `t*`", "no column 't\\*'"),
        ("y ~ u - (1 | g)", "not subtracted"),
        ("y ~ u.sort_values()", "rows may not match"),
        ("y ~ I(u.head().values)", "each of 150 rows"),
    ],
)
def test_other_dialects_are_pointed_to_this_one(formula, message):
    with pytest.raises(ValueError, match=message):
        pk.regression(formula, TABLE)


def test_no_two_coefficients_have_one_name():
    for terms, name in [("Intercept", "Intercept"), ("`u:v` + u:v", "u:v")]:
        with pytest.raises(ValueError, match=f"two coefficients would be named '{name}'"):
            pk.regression(f"y ~ {terms}", TABLE.assign(**{name: TABLE.k}))
    with pytest.warns(pk.FitWarning, match="aliased"):
        fit = pk.regression("y ~ Intercept", TABLE.assign(Intercept=1)).fit()
    assert_allclose(fit.params["Intercept"], TABLE.y.mean())


def test_unseen_levels_are_found_whatever_the_warning_filters():
    model = pk.regression("y ~ C(k + 1)", TABLE)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="holds 8"):
        design(model, {"k": [1, 7]})


def test_designs_that_are_too_wide_are_refused_by_name():
    table = make_table(0, 30_000).assign(serial=lambda t: "s" + t.index.astype(str))
    with pytest.raises(ValueError, match="'serial' has 30,000 levels in 30,000 rows.*- serial"):
        pk.regression("y ~ . - day", table)
    with pytest.raises(ValueError, match=r"'g:C\(shop\)'.*limit of 10,000.*random effect"):
        pk.regression("y ~ g:C(shop)", table.assign(shop=table.index // 6))


def test_nested_factors_keep_their_rank():
    table = make_table(0, 900).assign(pupil=np.arange(900) // 3, school=np.arange(900) // 30)
    with pytest.warns(pk.FitWarning, match="aliased"):
        model = pk.regression("y ~ C(school) + C(pupil)", table)
    x = model.data.columns["x"].numpy()
    assert_allclose(x.T @ x / 900, np.eye(300), atol=1e-10)


@pytest.mark.parametrize(("family", "link"), [("bernoulli", "log"), ("poisson", "identity")])
def test_a_search_starts_inside_the_range_whatever_the_offset(family, link):
    shift = -TABLE.u if link == "log" else 4 * TABLE.u - 12
    table = TABLE.assign(y=(TABLE.u < 2) & TABLE.on if link == "log" else TABLE.k, shift=shift)
    model = pk.regression("y ~ v", table, family=family, link=link, offset="shift")
    assert np.isfinite(model.log_density(model.initial_vector()))


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(u.astype(int))", np.floor),
        ("I(u.apply(lambda x: int(x)))", np.floor),
        ("I(u - np.median(u))", lambda u: u - np.median(u)),
        ("I(u > np.quantile(u, [0.3])[0])", lambda u: u > np.quantile(u, 0.3)),
    ],
)
def test_code_that_cannot_take_gaps_gets_the_other_rows(term, expected):
    table = TABLE.assign(u=TABLE.u.mask(TABLE.index % 7 == 0))
    model = pk.regression(f"y ~ {term}", table, missing="drop")
    rows = table.dropna()
    line = np.polyval(np.polyfit(1.0 * expected(rows.u), rows.y, 1), 1.0 * expected(rows.u))
    assert_allclose(model.fit().predict(rows[:5])["y"], line[:5], atol=1e-8)
    assert_allclose(model.with_data(table).fit().predict()["y"], line, atol=1e-8)
    with pytest.raises(ValueError, match="'u' has a missing value"):
        pk.regression(f"y ~ {term}", table)


@pytest.mark.parametrize(
    ("term", "bad", "expected"),
    [
        ("u.map(math.log)", {"u": -1}, lambda t: np.log(t.u)),
        ("u.astype(int)", {"u": np.inf}, lambda t: np.floor(t.u)),
        ("I(log(u) - log(u).mean())", {"u": 0}, lambda t: np.log(t.u) - np.log(t.u).mean()),
        ("g.map(lambda x: 'pqr'.index(x))", {"g": "z"}, lambda t: t.g.map("pqr".index)),
    ],
)
def test_a_bad_value_does_no_harm_in_a_row_that_is_dropped(term, bad, expected):
    table = pd.concat([TABLE, TABLE[:1].assign(**bad)], ignore_index=True)
    with pytest.raises(ValueError, match="cannot compute|is -?inf|is nan"):
        pk.regression(f"y ~ {term} + v", table, missing="drop")
    table.loc[len(TABLE), "v"] = np.nan
    model = pk.regression(f"y ~ {term} + v", table, missing="drop")
    for rows in (model, model.with_data(table)):
        assert_allclose(design(rows)[:, 1], expected(TABLE), atol=1e-9)


@pytest.mark.parametrize("formula", ["y ~ I(g == 'q') + g:u", "v ~ g.str.upper() + (1 | y)"])
def test_other_rows_may_have_a_new_level_where_they_are_dropped(formula):
    model = pk.regression(formula, table := TABLE.assign(y=TABLE.k), missing="drop")
    more = pd.concat([table, table[:1].assign(g="z", y=np.nan)], ignore_index=True)
    assert_allclose(design(model.with_data(more)), design(model))
    with pytest.raises(ValueError, match="'g' holds 'z'"):
        model.with_data(more.fillna(1))


def test_a_gap_among_numbers_that_come_as_categories_is_no_number():
    with pytest.raises(ValueError, match="'k' has a missing value .* row 1"):
        design(pk.regression("y ~ log(k)", TABLE), {"k": pd.Categorical([1, None, 3])})


@pytest.mark.parametrize(
    "term", ["C(pd.cut(u, [0, 3, 9], labels=False))", "C(g.str.len() // 1)", "C(u // 4)"]
)
def test_gaps_do_not_change_the_names_of_levels(term):
    table = TABLE.assign(g=TABLE.g.replace("q", "qq"))
    gappy = table.assign(u=table.u.mask(table.index == 3), g=table.g.mask(table.index == 3))
    whole, less = (pk.regression(f"y ~ {term}", x, missing="drop") for x in (table, gappy))
    assert less.recipe.designs["x"].names == whole.recipe.designs["x"].names


@pytest.mark.parametrize("flag", ["g == 'Q'", "g in ['p', 'q ']", "size != 1"])
def test_a_label_that_no_row_has_warns(flag):
    with pytest.warns(pk.FitWarning, match="looks for .* never holds; .*'(q|big)'"):
        pk.regression("y ~ u", TABLE, censored=flag)


def test_python_that_fails_names_a_column_of_text_or_of_nothing():
    with pytest.raises(ValueError, match="cannot compute .*; 'g' is text, such as 'p'"):
        pk.regression("y ~ log(g)", TABLE)
    with pytest.raises(ValueError, match="column 'day' has no values"):
        pk.regression("y ~ days(day)", TABLE.assign(day=np.nan), missing="drop")


@pytest.mark.parametrize("gap", [None, np.nan])
def test_a_new_row_may_lack_the_text_that_a_term_fills_in(gap):
    model = pk.regression("y ~ g.fillna('r')", TABLE)
    assert_allclose(design(model, {"g": [gap]}), [[1, 0, 1]], atol=1e-9)


def test_a_part_of_a_date_is_python():
    with pytest.raises(ValueError, match=r"write I\(day.dt.year\)"):
        pk.regression("y ~ day.dt.year", TABLE)


def test_a_function_of_text_runs_once_on_the_whole_table():
    lengths = []

    def initial(words):
        lengths.append(len(words))
        return words.str[0] == "q"

    assert_allclose(design(pk.regression("y ~ initial(g)", TABLE))[:, 1], TABLE.g == "q", atol=1e-9)
    assert lengths.count(len(TABLE)) == 1


def lump_rare(kind):
    return kind.where(kind.map(kind.value_counts(normalize=True)) > 0.1, "m")


def test_a_function_of_shares_gives_new_rows_the_fitted_values_or_refuses():
    # The rare level is at no end or extreme, and every other row has the same shares.
    table = TABLE[:40].assign(g=[*"aaaaaaaaaaaaaaaaaakkzzzzzzzzzzzzzzzzzzzz"])
    model = pk.regression("y ~ lump_rare(g)", table)
    assert_allclose(design(model, {"g": ["z", "a"]}), [[1, 0, 1], [1, 0, 0]], atol=1e-9)
    for rows in (["z"] * 11 + ["a"], ["k"], ["k"] * 9):
        with pytest.raises(ValueError, match="'lump_rare.g.' is computed across"):
            design(model, {"g": rows})


@pytest.mark.parametrize("term", ["capped(u)", "s(capped(u), k=4)"])
def test_new_rows_may_show_that_a_function_reads_other_rows(term):
    def capped(u):
        return np.minimum(u, 100 * np.median(u))

    model = pk.regression(f"y ~ {term}", TABLE)
    assert_allclose(design(model, TABLE[:5]), design(model)[:5], atol=1e-9)
    with pytest.raises(ValueError, match="computed across"):
        design(model, {"u": [1e-4, 1e-4, 2]})


def test_a_pickled_model_says_that_it_cannot_check_a_function():
    model = pickle.loads(pickle.dumps(pk.regression("y ~ np.sinc(u)", TABLE)))
    with pytest.warns(pk.FitWarning, match="cannot tell whether .* has been pickled"):
        assert_allclose(design(model, {"u": [0.5]}), [[1, 2 / np.pi]])


def test_a_lag_never_reaches_past_a_gap():
    table = TABLE.assign(u=TABLE.u.mask(TABLE.index == 3))
    with pytest.raises(ValueError, match="which rows are neighbours"):
        pk.regression("y ~ lag(u.astype(int))", table, missing="drop")


def test_a_function_that_spreads_a_gap_over_all_rows_gets_the_other_rows():
    from scipy.stats import zscore

    table = TABLE.assign(u=TABLE.u.mask(TABLE.index == 3))
    rows = table.dropna()
    slope = pk.regression("y ~ zscore(u)", table, missing="drop").fit().params["zscore(u)"]
    assert_allclose(slope, np.polyfit(zscore(rows.u), rows.y, 1)[0])


@pytest.mark.parametrize(
    ("term", "expected", "by_row"),
    [
        ("pd.Categorical(g, ['r', 'q', 'p'])", lambda t: [t.g == "q", t.g == "p"], True),
        ("np.vectorize(math.exp)(u)", lambda t: [np.exp(t.u)], True),
        ("I(pd.Series(u) * 2)", lambda t: [t.u * 2], True),
        ("I(g.astype('category').cat.codes)", lambda t: [t.g.map("pqr".index)], True),
        ("I(g.cat.codes)", lambda t: [t.g.map("pqr".index)], True),
        ("g.pipe(lambda s: s.cat.codes)", lambda t: [t.g.map("pqr".index)], True),
        (
            "g.pipe(lambda s: s.astype('category').cat.codes)",
            lambda t: [t.g.map("pqr".index)],
            True,
        ),
        ("g.pipe(lambda s: s.replace('q', 'z'))", lambda t: [t.g == "r", t.g == "q"], True),
        ("g.pipe(lambda s: pd.get_dummies(s)['q'])", lambda t: [t.g == "q"], True),
        ("g.pipe(lambda s: s.map(ord) - 112)", lambda t: [t.g.map("pqr".index)], True),
        ("pd.get_dummies(g, drop_first=True)", lambda t: [t.g == "q", t.g == "r"], True),
        ("I(pd.get_dummies(g)['q'])", lambda t: [t.g == "q"], True),
        ("pd.get_dummies(k, drop_first=True)", lambda t: [t.k == 2, t.k == 3], True),
        (
            "pd.get_dummies(g.str.upper(), drop_first=True)",
            lambda t: [t.g == "q", t.g == "r"],
            True,
        ),
        ("I(size.astype('category').cat.codes)", lambda t: [t["size"] == "big"], True),
        ("I(g.groupby(g > 'p').transform('max'))", lambda t: [t.g > "p"], True),
        (
            "I(u.groupby([g, on]).transform('mean'))",
            lambda t: [t.groupby(["g", "on"]).u.transform("mean")],
            False,
        ),
        ("I(u.shift().bfill())", lambda t: [np.r_[t.u[0], t.u[:-1]]], False),
    ],
)
def test_more_of_pandas(term, expected, by_row):
    model = pk.regression(f"y ~ {term}", TABLE)
    assert_allclose(design(model)[:, 1:].T, np.array(expected(TABLE), float), atol=1e-9)
    rows = np.flatnonzero(TABLE.g == "r")[:3]
    if by_row:
        assert_allclose(design(model, TABLE.iloc[rows]), design(model)[rows], atol=1e-9)
    else:
        with pytest.raises(ValueError, match="computed across"):
            design(model, TABLE.iloc[rows])


@pytest.mark.parametrize("term", ["0 + pd.get_dummies(k)", "I(k.astype('category').cat.codes)"])
def test_categories_that_python_made_refuse_a_new_level(term):
    with pytest.raises(ValueError, match="holds 7"):
        design(pk.regression(f"y ~ {term}", TABLE), {"k": [1, 7]})


def test_a_group_with_no_values_has_no_mean():
    table = TABLE.assign(u=TABLE.u.mask(TABLE.g == "q"))
    model = pk.regression("y ~ I(u.groupby(g).transform('mean'))", table, missing="drop")
    assert_allclose(design(model)[:, 1], table.groupby("g").u.transform("mean").dropna())


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("on + (k > 1)", lambda t: t.on | (t.k > 1)),
        ("I(-on + (k > 1) * (v > 0))", lambda t: ~t.on | ((t.k > 1) & (t.v > 0))),
        ("on + (k > 1) == 2", lambda t: t.on & (t.k > 1)),
        ("-on + 1", lambda t: ~t.on),
    ],
)
def test_booleans_add_up_to_their_or_where_only_a_flag_will_do(code, expected):
    table = TABLE.assign(on=TABLE.on.astype("boolean").mask(TABLE.index == 0))
    response = pk.regression(f"{code} ~ u", table, family="bernoulli", missing="drop")
    censored = pk.regression("y ~ u", table, censored=code, missing="drop")
    for found in (response.data.columns["y"], censored.data.columns["right"]):
        assert_allclose(found.numpy() * 1.0, expected(TABLE)[1:])


def test_a_sum_of_booleans_still_counts_beside_the_same_flag():
    model = pk.regression("y ~ I(on + (k > 1))", TABLE, censored="I(on + (k > 1))")
    assert_allclose(design(model)[:, 1], 1 * TABLE.on + (TABLE.k > 1), atol=1e-9)


def test_a_recipe_from_before_a_field_was_added_opens():
    fields = recipe_fields(pk.regression("y ~ u", TABLE).recipe)
    del fields["designs"]["x"]["absorbed"]
    assert build_recipe(fields).designs["x"].names == ["Intercept", "u"]
    del fields["designs"]["x"]["kept"]
    with pytest.raises(ValueError, match="a design has other fields"):
        build_recipe(fields)
