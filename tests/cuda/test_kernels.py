"""How loops are spread over threads, blocks and launches."""

import re

import numpy as np
import pytest

import probkit as pk
from probkit.compiler.cuda import launches, phases, statements
from tests.compiler import programs
from tests.cuda import toolchain, workloads
from tests.cuda.checks import agrees, in_both_orders, normal, to

RNG = np.random.default_rng(0)
SEEDS = [*range(6), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 40)]]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed, device, monkeypatch):
    if seed % 2:  # Small programs then take the paths of large ones.
        monkeypatch.setattr(phases, "_LARGEST_IN_ONE_BLOCK", 8)
    on_gpu = workloads.ProgramOn(seed, device)
    assert programs.disagreement(on_gpu, "eager") is None, on_gpu.program.source()
    for _ in in_both_orders():
        assert programs.disagreement(on_gpu) is None, on_gpu.program.source()


@pytest.mark.parametrize("shape", [(1, 70_001), (20_011, 3), (9, 3001), (3001, 40), (5, 130)])
def test_sums_along_each_axis(shape, device):
    def f(x):
        small = pk.astype(10 * x, pk.int8)
        return [
            (pk.sum(x, axis), pk.max(x, axis), pk.min(small, axis), pk.any(x > 3, axis))
            for axis in (None, 0, 1)
        ], x * 2

    agrees(f, normal(*shape), device=device, eager=False)


def test_a_sum_does_not_depend_on_the_order_of_threads(device):
    x, total = to(device, normal(100_003)), pk.jit(lambda x: pk.sum(x**3))
    assert len({total(x).item() for _ in in_both_orders()}) == 1


@pytest.mark.parametrize("places", [7, 5000])
def test_scatters_with_repeated_indices(places, device):
    index = RNG.integers(-places, places, 9001)
    values = [(50 * normal(9001)).astype(np.int64).astype(t) for t in "?bHildfD"]

    def f(index, values):
        zeros = [pk.zeros(places, dtype=x.dtype, device=x.device).at[index] for x in values]
        return [(at.set(x), at.add(x)) for at, x in zip(zeros, values)]

    agrees(f, index, values, device=device)


@pytest.mark.parametrize("shape", [(700, 2), (2, 700), (3, 3)])
def test_the_last_set_wins_across_an_unrolled_axis(shape, device):
    index = RNG.integers(9, size=shape)
    agrees(lambda x, i, v: x.at[i].set(v), normal(9), index, normal(*shape), device=device)


def test_half_precision(device):
    x = np.array([1 + 2.0**-11 + 2.0**-30, 65519.9, 1e-7, -0.0, np.inf, np.nan])
    narrow = pk.jit(lambda x: pk.astype(x, pk.float16))(to(device, x))
    np.testing.assert_array_equal(narrow.numpy(), x.astype(np.float16), strict=True)
    agrees(lambda h: (pk.sum(h * h), pk.exp(h), h.T @ h), normal(90, 3).astype("e"), device=device)


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize("sizes", [(17, 19, 23), (70, 130, 33), (32, 64, 64), (300, 3, 90)])
def test_products_in_tiles(sizes, dtype, device):
    def f(a, b, stack):
        turned = pk.matrix_transpose(b) @ pk.matrix_transpose(a)
        return a @ b, turned, a[::-1] @ b[:, ::2], stack[:, None] @ pk.stack([b, -b, 2 * b])

    rows, depth, columns = sizes
    shapes = (rows, depth), (depth, columns), (2, rows, depth)
    args = [np.rint(3 * normal(*shape)).astype(dtype) for shape in shapes]  # Sums are exact.
    assert "tile<" in pk.jit(f).trace(*args).source("cuda")
    agrees(f, *args, device=device)


def test_only_the_largest_products_are_left_to_cublas(device):
    assert "tile<" not in pk.jit(pk.matmul).trace(*np.ones((2, 999, 999))).source("cuda")
    agrees(lambda x: x.T @ x, normal(5000, 9), device=device)


def test_a_zero_beats_nan_in_a_large_products_gradient(device):
    x, keep = normal(3, 70, 60), np.arange(70)[:, None] > 0
    x[:, 0, 0] = np.nan, np.inf, 1
    slope = pk.grad(lambda w, x, keep: pk.sum(pk.where(keep, x @ w, 0)))
    assert np.isfinite(slope(*to(device, (normal(60, 50), x, keep))).numpy()).all()
    agrees(slope, normal(60, 50), x, keep, device=device)


def test_more_buffers_and_sums_than_a_launch_has_room_for(device, monkeypatch):
    for module in (launches, statements):
        monkeypatch.setattr(module, "MOST_EXCHANGED", 2)
    agrees(lambda x: [pk.sum(x**k) for k in range(1, 6)], normal(999), device=device, eager=False)
    parts = [np.array(float(i)) for i in range(600)]
    agrees(lambda parts: pk.stack(parts), parts, device=device, eager=False)


def test_indices_are_wide_enough_for_large_tensors():
    huge = np.broadcast_to(np.int8(1), (2**17, 2**16))
    source = pk.jit(lambda x: x + 1).trace(huge).source("cuda")
    assert f"< {2**33}ll" in source
    assert not re.search(r"\b(int|int32|uint32) (item|term)", source)


@pytest.mark.parametrize(("grouped", "most", "waits"), [(False, 3, 0), (True, 6, 1)])
def test_launches_in_a_regressions_gradient(grouped, most, waits, activity):
    f, args = (
        pk.value_and_grad(workloads.regression),
        workloads.regression_arguments(20_000, grouped),
    )
    agrees(f, *args, device="cuda:1")
    fast, given = pk.jit(f), to("cuda:1", args)
    fast(*given)
    activity.clear()
    fast(*given)
    assert activity.launches + activity.operations <= most
    assert (activity.uploads, activity.waits) == (0, waits)  # A lookup's check is a status.


@pytest.mark.parametrize("grouped", [False, True])
def test_a_regressions_gradient_reads_ten_million_rows_once(grouped):
    params, *columns = workloads.regression_arguments(1, grouped)
    columns = [np.broadcast_to(x, (10**7, *x.shape[1:])) for x in columns]
    traced = pk.jit(pk.value_and_grad(workloads.regression)).trace(params, *columns)
    source = traced.source("cuda")
    assert source.count("__global__") <= 3
    assert len(re.findall(r"< \d{7,}ll; \w+ \+=", source)) == 1


def test_a_scan_of_small_steps_is_one_launch(activity):
    def f(w, xs):
        return pk.scan(lambda h, x: (pk.tanh(w @ h + x), pk.sum(h)), xs[0], xs, reverse=True)

    agrees(f, normal(40, 40) / 9, normal(30, 40), device="cuda:1", eager=False)
    assert activity.launches == 2  # One for each order.


def test_host_loops_around_large_steps(device):
    def f(x, rates):
        grown = pk.while_loop(lambda x: pk.max(x) < 9, lambda x: x * 1.5 + pk.mean(x), x)
        step = lambda x, r: (pk.cond(r > 0, lambda: x * r, lambda: x[::-1]), pk.sum(x))
        return pk.sum(pk.scan(step, grown, rates)[1] ** 2)

    agrees(pk.value_and_grad(f, (0, 1)), normal(9000), normal(4), device=device)


def test_the_shim_notices_a_missing_or_divergent_barrier(activity):
    def run(between):
        launch = toolchain.under_shim(
            f"""extern "C" __global__ void k(int* x) {{
            x[threadIdx.x] = 1; {between} x[64 + threadIdx.x] = x[63 - threadIdx.x]; }}"""
        )
        results = np.zeros((2, 128), np.int32)
        for backwards, x in enumerate(results):
            launch("k", 1, 64, [x.ctypes.data], backwards)
        return results

    assert run("__syncthreads();").all()
    assert not np.array_equal(*run(""))
    with pytest.raises(AssertionError, match="diverged"):
        run("if (threadIdx.x < 40) __syncthreads();")
