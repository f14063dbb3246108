"""The engine's conformance cases on a GPU: eager, batched and compiled."""

import numpy as np
import pytest

import probkit as pk
from probkit.core import tree
from tests.core import conformance
from tests.core.conformance import assert_close
from tests.cuda.checks import agrees, to
from tests.cuda.workloads import CASES, GROUPS, together, with_gradient

each_case = pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])


@each_case
def test_eager(case, device):
    assert_close(case.function(*to(device, case.args)), case.reference(*case.args), case.rtol)
    agrees(with_gradient(case), *case.args, device=device, rtol=case.rtol, compiled=False)


@each_case
def test_batched(case, device):
    batch = [np.stack([x, x]) for x in case.args]
    agrees(pk.vmap(case.function), *batch, device=device, rtol=case.rtol, compiled=False)


@each_case
def test_forward_mode(case, device):
    if case.smooth and all(x.dtype.kind in "fc" for x in case.args):
        along = lambda *args: pk.jvp(case.function, args, tree.map(pk.cos, args))
        agrees(along, *case.args, device=device, rtol=1e-8, compiled=False)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(cases, marks=[pytest.mark.slow] * (i in (3, 4)), id=f"from {cases[0].name}")
        for i, cases in enumerate(GROUPS)  # Those two hold the factorisations.
    ],
)
def test_compiled(cases, device):
    agrees(together(cases), [case.args for case in cases], device=device, rtol=1e-9, eager=False)


def extreme_arguments(primitive):
    for dtype in conformance.dtypes_of(primitive):
        args = conformance.draw(primitive, dtype, [(37,)])
        if dtype.kind == "f":
            extremes = [0.0, -0.0, np.inf, -np.inf, np.nan]
        elif dtype.kind in "iu" and primitive.name != "pow":
            extremes = [0, 3, np.iinfo(dtype).max, np.iinfo(dtype).min, ~dtype.type(0)]
        else:
            extremes = []
        if extremes:
            args[0][:25] = np.repeat(np.array(extremes, dtype), 5)
            args[-1][:25] = np.tile(np.array(extremes, dtype), 5)
        yield args


ELEMENTWISE = conformance.self_enrolled()


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, len(ELEMENTWISE), 8))
def test_every_dtype_with_extreme_values(start, device):
    primitives = ELEMENTWISE[start : start + 8]

    def f(groups):
        return [[p(*args) for args in group] for p, group in zip(primitives, groups)]

    agrees(f, [list(extreme_arguments(p)) for p in primitives], device=device, rtol=1e-9)
