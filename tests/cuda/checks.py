"""Comparing a function on a GPU with the interpreter on the CPU."""

import numpy as np

import probkit as pk
from probkit.core import tree
from tests.core.conformance import assert_close
from tests.cuda import standin


def to(device, values):
    return tree.map(lambda x: pk.asarray(x, device=device), values)


def in_both_orders():
    """Has the shim run threads and blocks forwards, then backwards. Real hardware runs twice."""
    for standin.activity.backwards in (False, True):
        yield


def agrees(f, *args, device, rtol=1e-10, eager=True, compiled=True):
    """`f` gives on `device` what it gives on the CPU, and leaves its results there."""
    expected, given = f(*to("cpu", args)), to(device, args)
    results = [f(*given)] if eager else []
    if compiled:
        fast = pk.jit(f)
        results += [fast(*given) for _ in in_both_orders()]
    for found in results:
        assert_close(found, expected, rtol)
        assert all(x.device == device or not x.shape for x in tree.leaves(found))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)
