"""Regressions whose terms or priors version 1 read otherwise. Their files are that release's."""

import shutil
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import probkit as pk

FOLDER = Path(__file__).with_name("regressions")
STEPS = np.arange(24)
TABLE = pd.DataFrame(
    {
        "y": np.where(STEPS == 23, np.nan, np.cos(3 * STEPS) + STEPS / 9),
        "x": STEPS**1.5,
        "z": np.where(STEPS == 2, np.nan, np.sin(STEPS)),
        "w": np.where(STEPS == 5, np.nan, 1.0),
        "year": 1990 + STEPS,
        "a": STEPS % 2 == 0,
        "b": STEPS % 5 < 2,
        "g": np.array(list("pqr"))[STEPS % 3],
        "day": pd.Categorical([f"2020-01-0{1 + i % 4}" for i in STEPS]),
    }
)
ROWS = TABLE.dropna()
SCORES = {"p": 1, "q": 2, "r": 5}
# Each formula's terms, and the columns beside the intercept that they stood for.
TERMS = {
    "learnt": ("center(x) + I(z.fillna(0))", [ROWS.x, ROWS.z]),
    "offset": ("z + offset(center(x))", [ROWS.z]),
    "logical": ("z + I(a + b) + I(-b)", [ROWS.z, ROWS.a | ROWS.b, ~ROWS.b]),
    "dated": ("z + I(day == '2020-01-02')", [ROWS.z, ROWS.day == "2020-01-02"]),
    "mapped": ("z + g.map(SCORES)", [ROWS.z, ROWS.g == "q", ROWS.g == "r"]),
}
OPTIONS = {"warmup": 60, "chains": 1, "seed": 0}


def model(name):
    return pk.regression(f"y ~ {TERMS[name][0]}", TABLE, weights=TABLE.w, missing="drop")


def collinear():
    return pk.regression("y ~ center(x) + year + I(year**2)", TABLE, missing="drop")


def wide():
    steps = np.arange(8500)
    table = {"g": [f"g{i % 64:02}" for i in steps], "y": np.cos(steps * steps)}
    return pk.regression("y ~ g", table), table


@pytest.mark.parametrize("name", TERMS)
def test_the_same_call_opens_a_fit_and_predicts_as_it_did(name):
    design = np.column_stack([np.ones(len(ROWS)), *TERMS[name][1]])
    offset = (ROWS.x - ROWS.x.mean()) * (name == "offset")
    expected = design @ np.linalg.lstsq(design, ROWS.y - offset)[0] + offset
    fit = pk.load(FOLDER / f"{name}.pk", model=(given := model(name)))
    assert fit.model is given
    np.testing.assert_allclose(fit.predict(ROWS[:2])["y"], expected[:2], atol=1e-8)
    np.testing.assert_allclose(fit.residuals("response")["y"], ROWS.y - expected, atol=1e-8)


def test_a_factor_that_is_now_held_as_codes():
    given, table = wide()
    found = pk.load(FOLDER / "wide.pk", model=given).predict({"g": ["g07"]})["y"]
    np.testing.assert_allclose(found, table["y"][7::64].mean())


def test_other_rows_are_still_refused():
    other = pk.regression(f"y ~ {TERMS['learnt'][0]}", TABLE[4:], missing="drop")
    with pytest.raises(ValueError, match="a regression on other data"):
        pk.load(FOLDER / "learnt.pk", model=other)


def test_a_model_lets_go_of_the_names_that_it_does_not_read():
    def make():
        unread = np.zeros(3)
        return pk.regression("y ~ x", ROWS), weakref.ref(unread)

    kept, reference = make()
    assert kept.restate and reference() is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probkit.SamplingWarning")
def test_a_run_goes_on_under_the_priors_that_it_began_with(tmp_path):
    path = shutil.copy(FOLDER / "checkpoint.pk", tmp_path)
    saved = pk.load(path)["runs"][0]["positions"]
    collinear().sample(draws=12, checkpoint=path, **OPTIONS)
    posterior = collinear().sample(draws=14, checkpoint=path, **OPTIONS)
    np.testing.assert_allclose(posterior.vectors[0, :10], saved[-10:])
    pk.save(tmp_path / "posterior.pk", posterior)
    assert pk.load(tmp_path / "posterior.pk", model=collinear()).predict(ROWS, seed=0)["y"].size
