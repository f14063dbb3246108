"""Small fits, and many of them, beside statsmodels.

A script is a new process that imports its library, reads 500 rows, fits a logistic regression from
a formula and prints the summary; its time is the median of five, taken in alternation. The other
times are within one process, after a first call. A further fit is on a number of rows that no
earlier one had; a mixed one has a new number of levels too. On an empty cache its time is the
median of the second fit to the 21st, which are interpreted. statsmodels' refits use its matrix
interface and start from the first estimates, as ours do; its loops are timed whole. The answers are
checked to agree.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import statsmodels.api as sm
import statsmodels.formula.api as smf

import probkit as pk
from benchmarks.harness import Comparison, once, race
from benchmarks.tables import binary_table
from probkit import distributions as dist

COLUMNS = ["x0", "x1", "x2"]
FORMULA = "y ~ " + " + ".join(COLUMNS)
READ = "import sys, pandas as pd; table = pd.read_csv(sys.argv[1]); "
OURS = f"import probkit as pk; print(pk.regression({FORMULA!r}, table, family='bernoulli').fit())"
THEIRS = f"import statsmodels.formula.api as s; print(s.logit({FORMULA!r}, table).fit().summary())"


def model(table):
    return pk.regression(FORMULA, table, family="bernoulli")


def logit(table, **options):
    return sm.Logit(table[:, 0], table[:, 1:]).fit(disp=0, **options)


def matrix(table):
    return np.column_stack([table.y, np.ones(len(table)), table[COLUMNS]])


def scripts(table):
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder) / "table.csv", index=False)

        def seconds(script, cache):
            environment = os.environ | {"PROBKIT_CACHE_DIR": str(Path(folder) / cache)}
            command = [sys.executable, "-c", READ + script, str(path)]
            return once(lambda: subprocess.check_output(command, env=environment))

        seconds(OURS, "warm"), seconds(THEIRS, "none")
        jobs = lambda turn: [(OURS, f"empty{turn}"), (OURS, "warm"), (THEIRS, "none")]
        turns = [[seconds(*job) for job in jobs(turn)] for turn in range(5)]
    empty, warm, theirs = map(statistics.median, zip(*turns))
    yield Comparison("Script of 500 rows", "statsmodels", empty, theirs, 1, cache="empty")
    yield Comparison("Script of 500 rows", "statsmodels", warm, theirs, 1.5)


def further_fits(table):
    own, other = itertools.count(400), itertools.count(400)
    fits = (
        lambda: model(table[: next(own)]).fit().stderr,
        lambda: smf.logit(FORMULA, table[: next(other)]).fit(disp=0).bse,
    )
    name = "A further fit, on another number of rows"
    early = [[once(fit) for fit in fits] for _ in range(100)][1:21]  # The rest warm the cache.
    yield Comparison(name, "statsmodels", *np.median(early, axis=0).tolist(), 1, cache="empty")
    yield Comparison(name, "statsmodels", *race(*fits), 1)


def further_mixed_fits(table):
    def fit(turn):
        rows = table[: 600 + 7 * turn]
        rows = rows.assign(g=np.arange(len(rows)) % (20 + turn))
        rows["k"] = np.random.default_rng(turn).poisson(np.exp(rows.x0 / 2 + np.sin(rows.g)))
        return pk.regression("k ~ x0 + (1 | g)", rows, family="poisson").fit()

    turns = itertools.count(1)
    new, same = race(lambda: fit(next(turns)), lambda: fit(0))
    name = "A further mixed fit, on other rows and levels"
    yield Comparison(name, "the same table again", new, same, 0.67, internal=True)


def local_level(m, y):
    noise, level = (m.param(name, support=dist.positive) for name in ("noise", "level"))
    m.observe("y", dist.LinearGaussianStateSpace(len(y), 1, level, 1, noise), y)


def further_series():
    shocks, noise = np.random.default_rng(0).normal(size=(2, 1000))
    y = np.cumsum(shocks) + 2 * noise
    ours = lambda n: pk.Model(local_level, {"y": y[:n]}).fit().errors
    rival = lambda n: sm.tsa.UnobservedComponents(y[:n], "local level", use_exact_diffuse=True)
    theirs = lambda n: rival(n).fit(disp=0, cov_type="approx").bse
    np.testing.assert_allclose(ours(300), theirs(300), 0.01)
    own, other = itertools.count(400, 13), itertools.count(400, 13)
    times = race(lambda: ours(next(own)), lambda: theirs(next(other)))
    yield Comparison("A further local level model, on another length", "statsmodels", *times)


def bootstrap(table, draws=10_000):
    fit, rows, found = model(table).fit(), matrix(table), []
    fit.bootstrap(draws, seed=1)
    ours = once(lambda: found.append(fit.bootstrap(draws, seed=0).draws["x0"]))
    picks = np.random.default_rng(0).integers(len(rows), size=(draws, len(rows)))
    refit = lambda pick: logit(rows[pick], start_params=fit.estimates).params[1]
    theirs = once(lambda: found.append([*map(refit, picks)]))
    np.testing.assert_allclose(*map(np.std, found), 0.05)
    yield Comparison("10,000 bootstrap refits", "a loop over statsmodels", ours, theirs, 20)


def parametric_bootstrap(table, draws=10_000):
    fit, rows, found = model(table).fit(), matrix(table), []
    fit.bootstrap(draws, kind="parametric", seed=1)
    ours = once(lambda: found.append(fit.bootstrap(draws, kind="parametric", seed=0).draws["x0"]))
    rng, x, chances = np.random.default_rng(0), rows[:, 1:], logit(rows).predict()
    drawn = lambda: 1.0 * (rng.random(len(x)) < chances)
    refit = lambda: sm.Logit(drawn(), x).fit(fit.estimates, disp=0).params[1]
    theirs = once(lambda: found.append([refit() for _ in range(draws)]))
    np.testing.assert_allclose(*map(np.std, found), 0.05)
    yield Comparison("10,000 refits to simulated data", "a loop over statsmodels", ours, theirs)


def leave_one_out(table):
    rows, found = matrix(table), []
    model(table).cross_validate(len(rows), seed=1)
    ours = once(lambda: found.append(model(table).cross_validate(len(rows), seed=0).total))
    start = logit(rows).params
    without = lambda i: logit(np.delete(rows, i, 0), start_params=start).params
    score = lambda i: -np.logaddexp(0, (1 - 2 * rows[i, 0]) * rows[i, 1:] @ without(i))
    theirs = once(lambda: found.append(sum(map(score, range(len(rows))))))
    np.testing.assert_allclose(*found, 1e-6)
    yield Comparison("Leaving out each of 500 rows", "a loop over statsmodels", ours, theirs)


def standardised(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


def on_own_scales(m, x0, x1, x2, y):
    x = standardised(pk.stack([x0, x1, x2], axis=1))
    m.observe("y", dist.Bernoulli(logits=m.param("a") + x @ m.param("b", shape=3)), y)


def groups(name, make, design, target=None, count=2000):
    sizes = np.random.default_rng(0).integers(80, 400, count)
    table, found = binary_table(sizes.sum()).assign(g=np.repeat(np.arange(count), sizes)), []
    by_group = lambda: make(table).fit_by("g").to_frame()
    errors = by_group().filter(like="stderr").iloc[:, 1]
    ours = once(by_group)
    each = lambda rows: np.asarray(logit(design(matrix(rows))).bse)[1]
    theirs = once(lambda: found.append(table.groupby("g").apply(each)))
    np.testing.assert_allclose(errors, found[0], 1e-5)
    yield Comparison(name, "a groupby over statsmodels", ours, theirs, target)


def scalar_sites(count):
    def function(m, y):
        scale = m.param("scale", support=dist.positive)
        for i in range(count):
            m.observe(f"y{i}", dist.Normal(m.param(f"mean{i}"), scale), y[i])

    return pk.Model(function, {"y": np.random.default_rng(0).normal(size=(count, 5))}).fit()


def run():
    warnings.simplefilter("ignore")
    table = binary_table(10_000)[["y", *COLUMNS]]
    yield from scripts(table[:500])
    yield from further_fits(table)
    yield from further_mixed_fits(table)
    yield from further_series()
    yield from bootstrap(table[:500])
    yield from parametric_bootstrap(table[:500])
    yield from leave_one_out(table[:500])
    yield from groups("2,000 groups of unequal size", model, lambda rows: rows, 20)
    yield from groups(
        "2,000 groups, each standardised by the model",
        lambda table: pk.Model(on_own_scales, table),
        lambda rows: np.column_stack([rows[:, :2], standardised(rows[:, 2:])]),
    )
    few, many = (once(lambda count=count: scalar_sites(count)) for count in (200, 1000))
    name = "1,000 scalar parameters and sites"
    yield Comparison(name, "5 fits of 200", many, 5 * few, 0.5, internal=True, cache="empty")
    fit = pk.regression("x0 ~ x1 + x2", table[:500]).fit()
    ours, theirs = race(*[lambda k=k: fit.predict(table, k) for k in ("prediction", "confidence")])
    name = "Prediction intervals, 10,000 rows"
    yield Comparison(name, "confidence intervals", ours, theirs, 0.1, internal=True)
