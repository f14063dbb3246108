"""What needs NVIDIA's software but no GPU: CuPy's own interface, NVRTC and nvcc."""

import ast
import inspect
import operator
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import probkit as pk
from probkit.core import gpu
from probkit.core.ops.elementwise import Elementwise
from probkit.core.primitive import PRIMITIVES
from tests.compiler import programs
from tests.cuda import dispatching, standin, toolchain, workloads


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def parameters_of(function):
    """A function's parameters, from its signature or, if it is compiled, its docstring."""
    try:
        return inspect.signature(function).parameters
    except ValueError:
        listed = function.__doc__.partition("(")[2].partition(")")[0].split(", ")
        names = [item.partition("=")[0].split()[-1] for item in listed]
        return inspect.signature(eval(f"lambda {', '.join(names)}: None")).parameters


def assert_takes(function, listed):
    real = [p for p in parameters_of(function).values() if p.name != "self"]
    for i, ours in enumerate(parameters_of(eval(f"lambda {listed}: None")).values()):
        if ours.kind is ours.KEYWORD_ONLY:
            assert ours.name in [p.name for p in real]
        else:
            assert (real[i].kind is ours.VAR_POSITIONAL) == (ours.kind is ours.VAR_POSITIONAL)
            assert real[i].name == ours.name or ours.kind is ours.VAR_POSITIONAL


@pytest.mark.parametrize("name", standin.FUNCTIONS)
def test_functions(name, cupy):
    assert_takes(operator.attrgetter(name)(cupy), standin.FUNCTIONS[name])


@pytest.mark.parametrize("name", standin.METHODS)
def test_methods(name, cupy):
    assert_takes(getattr(cupy.ndarray, name), standin.METHODS[name])


@pytest.mark.parametrize("name", standin.STREAMS)
def test_streams(name, cupy):
    real, ours = (operator.attrgetter(name)(x.cuda) for x in (cupy, standin.cupy))
    assert_takes(real, standin.STREAMS[name])
    listed = list(parameters_of(eval(f"lambda self, {standin.STREAMS[name]}: None")))
    assert list(parameters_of(ours)) == listed


@pytest.mark.parametrize("name", standin.SCIPY_LINALG)
def test_scipy_linalg(name, cupy):
    """Importing it loads cuBLAS, so its source is read instead."""
    folder = Path(cupy.__file__).parent.with_name("cupyx") / "scipy" / "linalg"
    assert name in (folder / "__init__.py").read_text()
    nodes = [node for path in folder.glob("*.py") for node in ast.parse(path.read_text()).body]
    (found,) = [node for node in nodes if getattr(node, "name", None) == name]
    assert_takes(eval(f"lambda {ast.unparse(found.args)}: None"), standin.SCIPY_LINALG[name])


def test_ufuncs_have_a_loop_for_every_dtype(cupy):
    import cupyx.scipy.special

    assert all(isinstance(getattr(cupy, name), cupy.ufunc) for name in standin.UFUNCS)
    assert all(callable(getattr(cupyx.scipy.special, name)) for name in standin.SPECIAL)
    for p in PRIMITIVES.values():
        if isinstance(p, Elementwise) and isinstance(p.evaluate, np.ufunc):
            loops = [
                (t[:-3], t[-1]) for t in getattr(cupy, p.evaluate.__name__).types if "E" not in t
            ]
            for code in [c for c in "?bBhHiIlLefdFD" if np.dtype(c).kind in p.kinds]:
                result = next(out for ins, out in loops if all(np.can_cast(code, c) for c in ins))
                assert np.dtype(result) == (code if p.result is None else p.result), (p, code)


def test_the_rest_of_the_stand_in(cupy):
    import cupyx

    own = {name for name in vars(standin.ndarray) if not name.startswith("_")}
    assert own | {"device", "base"} <= set(dir(cupy.ndarray))
    assert_takes(cupy.ndarray._init, "shape, dtype, memptr, strides")
    assert_takes(cupy.ndarray.get, "*, order")
    assert_takes(cupy.ndarray.__dlpack__, "*, stream, max_version, dl_device, copy")
    assert_takes(cupy.from_dlpack, "array")
    assert_takes(cupy.RawModule.get_function, "name")
    assert_takes(cupyx.errstate, "*, linalg")
    assert cupy.RawModule.__doc__.startswith("RawModule(str code=")
    assert {"ptr", "__add__"} <= set(dir(cupy.cuda.MemoryPointer))
    assert {"id", "__enter__"} <= set(dir(cupy.cuda.Device))
    assert {"__enter__", "__exit__"} <= set(dir(cupy.cuda.Stream))
    assert hasattr(cupy.add, "at") and hasattr(cupy.maximum, "at")
    assert cupy.ndarray.__module__ == "cupy"
    assert cupy.linalg.LinAlgError is np.linalg.LinAlgError
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)


def test_the_stand_in_asks_the_real_dispatch(activity):
    if not dispatching.ASKS:
        pytest.skip("it takes CuPy, and no driver")
    x, i = standin.cupy.asarray(np.zeros(3)), standin.cupy.asarray(np.array([1, 1]))
    with pytest.raises(standin.Refusal, match="the real CuPy refuses"):
        np.add.at(x, (i,), 1.0)
    with pytest.raises(standin.Refusal, match="the real CuPy refuses"):
        np.linalg.svdvals(x[None])
    np.add.at(x, i, 1.0)
    standin.cupy.add.at(x, (i,), 1.0)
    assert x.get().tolist() == [0, 4, 0]


def test_the_message_for_a_machine_with_no_gpu(cupy):
    if pk.devices()[1:]:
        pytest.skip("there is a GPU")
    with pytest.raises((RuntimeError, ValueError), match="no working NVIDIA driver|nvidia-smi"):
        pk.ones(3, device="cuda")


def _source(f, *args):
    return pk.jit(f).trace(*args).source("cuda")


def _program(seed):
    scope = programs.namespace(pk)
    exec(programs.generate(seed).source(), scope)
    return _source(scope["f"], *scope["args"])


def _regression():
    args = workloads.regression_arguments(50_000, grouped=True)
    return _source(pk.value_and_grad(workloads.regression), *args)


def _oddities():
    def f(x, i):
        kinds = [pk.astype(x, t) for t in "?bHief"]
        return [(y.at[i].add(y), y.at[i].set(y), pk.max(y), pk.astype(y, "d")) for y in kinds]

    return _source(f, np.ones(9001), np.zeros(9001, int))


SOURCES = {
    "regression": _regression,
    "narrow types": _oddities,
    "control flow": lambda: _source(
        lambda x, i: (workloads.growths(x), workloads.walks(i, i)), np.ones((4, 9001)), np.arange(5)
    ),
    "products": lambda: _source(
        pk.grad(lambda a, b: pk.sum(pk.sin(a @ a.T)) + pk.sum(pk.sin(b.mT @ b)), (0, 1)),
        *(np.ones((70, 90), "f"), np.ones((3, 20, 40))),
    ),
    "eager": lambda: f"typedef float T;\n{gpu.KERNELS}",
    "eager in float64": lambda: f"typedef double T;\n{gpu.KERNELS}",
    "draws": lambda: _source(lambda like: workloads.draws(3, like), np.ones(3)),
    **{
        f"primitives from {cases[0].name}": lambda cases=cases: _source(
            workloads.together(cases), [case.args for case in cases]
        )
        for cases in workloads.GROUPS
    },
    **{
        f"families from {cases[0].name}": lambda cases=cases: _source(
            workloads.family_gradients(cases), workloads.family_arguments(cases)
        )
        for cases in workloads.FAMILIES
    },
    **{f"program {seed}": lambda seed=seed: _program(seed) for seed in range(10)},
}
QUICK = ["regression", "eager"]


@cache
def source(name):
    return SOURCES[name]()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in SOURCES]
)
def test_nvrtc_compiles(name, cupy):
    for architecture in ("sm_80", "sm_90"):
        assert toolchain.with_nvrtc(source(name), architecture).startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_nvcc_compiles():
    assert toolchain.with_nvcc(source("regression"), "sm_80").startswith(b"\x7fELF")
