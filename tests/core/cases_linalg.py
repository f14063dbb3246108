"""Conformance cases for factorisations and solves."""

import numpy as np
import scipy.linalg

import probkit as pk
from probkit import linalg as la
from tests.core.conformance import Case

RNG = np.random.default_rng(0)
A, B, TALL = (
    RNG.normal(size=(4, 4)) + 4 * np.eye(4),
    RNG.normal(size=(4, 2)),
    RNG.normal(size=(4, 3)),
)
DEFINITE = A @ A.T


def shared(name, *args, primitive=None, oracle=np.linalg, **options):
    ours, theirs = (getattr(module, name) for module in (la, oracle))
    return Case(primitive or name, ours, args, theirs, **options)


def without_signs(xp, factors):
    """A factorisation's squares, which do not depend on the signs that it chose."""
    return [xp.abs(x) ** 2 for x in factors]


def up_to_signs(name, a):
    ours = lambda a: without_signs(pk, getattr(la, name)(a))
    return Case(name, ours, (a,), lambda a: without_signs(np, getattr(np.linalg, name)(a)))


def root_along(a):
    return pk.jvp(la.sqrtm, (a,), (DEFINITE[:2, :2],))[1]


def root_along_in_scipy(a):
    root = scipy.linalg.sqrtm(a)
    return scipy.linalg.solve_sylvester(root, root, DEFINITE[:2, :2])


CASES = [
    shared("cholesky", DEFINITE),
    shared("cholesky", DEFINITE[:2, :2], label="tiny"),
    shared("solve_triangular", A, B, oracle=scipy.linalg),
    shared("solve", A, B),
    shared("solve", A[:2, :2], B[:2], label="tiny"),
    shared("lu", TALL, oracle=scipy.linalg),
    shared("det", A),
    shared("slogdet", A),
    shared("pinv", TALL),
    shared("sqrtm", A[:2, :2], oracle=scipy.linalg),
    Case("sylvester", root_along, (A[:2, :2],), root_along_in_scipy, smooth=False),
    up_to_signs("eigh", DEFINITE),
    up_to_signs("eig", A),
    up_to_signs("qr", TALL),
    up_to_signs("svd", TALL),
]
