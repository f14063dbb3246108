"""Regressions from a DataFrame to standard errors, beside statsmodels and scikit-learn.

Each time covers building the model from its formula, compiling and fitting, and is the shortest of
four runs, so the compile cache is warm: a new number of rows follows another new one, which
compiles the code for all later ones. Imports are not timed. The rivals are given a ready-made
matrix. scikit-learn takes Newton's steps, and its errors are worked out in NumPy. Memory is the
peak that Python and NumPy allocate beyond the table itself. The answers are checked to agree.
"""

import tracemalloc
import warnings

import numpy as np
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression

import probkit as pk
from benchmarks.harness import Comparison, once
from benchmarks.tables import COLUMNS, LOGISTIC, binary_table, grouped_table


def logistic(table):
    return pk.regression(LOGISTIC, table, family="bernoulli").fit()


def errors_from_scikit_learn(matrix, y):
    model = LogisticRegression(C=np.inf, fit_intercept=False, solver="newton-cholesky", tol=1e-8)
    p = model.fit(matrix, y).predict_proba(matrix)
    weighted = matrix * np.sqrt(p[:, :1] * p[:, 1:])
    return np.sqrt(np.diag(np.linalg.inv(weighted.T @ weighted)))


def mixed(table):
    return pk.regression("y ~ x + (1 | group)", table).fit()


def timed(function, runs=4):
    """The shortest time, and the result."""
    results = []
    return min(once(lambda: results.append(function())) for _ in range(runs)), results[-1]


def peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def run():
    small, table = binary_table(100_000), binary_table(1_000_000)
    tenth, _ = timed(lambda: logistic(small))
    ours, fit = timed(lambda: logistic(table))
    name = "Logistic regression, 1,000,000 rows by 20"
    matrix, y = sm.add_constant(table[COLUMNS].to_numpy()), table.y.to_numpy()
    for rival, function, target in [
        ("statsmodels", lambda: sm.Logit(y, matrix).fit(disp=0).bse, 8),
        ("scikit-learn", lambda: errors_from_scikit_learn(matrix, y), None),
    ]:
        theirs, errors = timed(function)
        np.testing.assert_allclose(fit.errors, errors, 1e-5)
        yield Comparison(name, rival, ours, theirs, target)
    further = min(once(lambda n=n: logistic(table[:n])) for n in (999_001, 999_002))
    again = "the same table again"
    yield Comparison(f"{name}, on a new number of rows", again, further, ours, 0.67, internal=True)
    size = table.memory_usage().sum()
    peak = peak_bytes(lambda: logistic(table))
    yield Comparison(f"{name}: memory", "the table", peak, size, 0.5, "B", internal=True)
    yield Comparison(name, "10 fits of 100,000 rows", ours, 10 * tenth, 0.8, internal=True)

    table = grouped_table(5000)
    ours, fit = timed(lambda: pk.regression("y ~ x + C(group)", table).fit())
    within = table - table.groupby("group").transform("mean")
    np.testing.assert_allclose(fit.params["x"], within.x @ within.y / (within.x @ within.x))
    yield Comparison("A factor of 5,000 levels, 50,000 rows", "a cap", ours, 3.0, 1, internal=True)

    small, table = grouped_table(10_000), grouped_table(100_000)
    tenth, fit = timed(lambda: mixed(small))
    with warnings.catch_warnings(action="ignore"):
        expected = sm.MixedLM.from_formula("y ~ x", small, groups=small.group).fit(reml=False)
    np.testing.assert_allclose(fit.log_likelihood, expected.llf, 1e-7)
    ours, _ = timed(lambda: mixed(table))
    name = "Random intercepts, 100,000 groups"
    yield Comparison(name, "10 fits of 10,000 groups", ours, 10 * tenth, 0.8, internal=True)
