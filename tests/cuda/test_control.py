"""Loops, branches and checks inside kernels, and scans whose trips run side by side."""

import numpy as np
import pytest

import probkit as pk
from probkit.compiler.calling.compiled import Compiled
from probkit.compiler.cuda import launches
from probkit.core import ops
from tests.cuda import workloads
from tests.cuda.checks import agrees, in_both_orders, normal, to

GPU = "cuda:1"


def counts(activity, f, *args):
    """The launches and waits of one call."""
    fast, given = pk.jit(f), to(GPU, args)
    fast(*given)
    activity.clear()
    fast(*given)
    return activity.launches + activity.operations, activity.waits


def grids(f, *args):
    """The number of blocks in each launch."""
    program = Compiled(pk.jit(f).trace(*args).staged.graph).program("cuda")
    return [launch.blocks for launch in launches.CudaSource(program).kernels]


def test_a_loop_with_a_branch_is_one_launch(activity):
    agrees(workloads.growth, normal(300), device=GPU, eager=False)
    assert counts(activity, workloads.growth, normal(300)) == (1, 0)


def test_a_loop_that_only_overwrites_its_condition(device):
    def f(flags):
        return pk.while_loop(lambda c: c[0], lambda c: (c[1], c[2], c[2] & ~c[1]), tuple(flags))

    agrees(f, np.ones(3, bool), device=device, eager=False)


@pytest.mark.parametrize(
    ("shape", "reverse"), [((5, 300), False), ((5, 40), True), ((3, 9001), False)]
)
def test_independent_trips_have_a_block_each(shape, reverse, activity):
    f = lambda rows: workloads.growths(rows, reverse)
    agrees(f, normal(*shape), device=GPU, eager=False)
    assert counts(activity, f, normal(*shape)) == (1, 0)
    assert grids(f, normal(*shape)) == [shape[0]]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("limit", "value", "blocks"), [("MOST_BLOCKS", 3, 3), ("_MOST_PRIVATE_BYTES", 1, 1)]
)
def test_fewer_blocks_than_trips(limit, value, blocks, reverse, device, monkeypatch):
    monkeypatch.setattr(launches, limit, value)
    f = lambda rows: pk.cumulative_sum(workloads.growths(2 * rows[::-1], reverse)[0], axis=0)
    agrees(f, normal(8, 40), device=device, eager=False)
    assert max(grids(f, normal(8, 40))) == blocks


def test_a_host_loop_round_independent_trips(device):
    def f(rows):
        return pk.scan(lambda rows, _: (workloads.growths(rows)[0] / 9, None), rows, length=3)[0]

    agrees(f, normal(4, 40), device=device, eager=False)
    assert 4 in grids(f, normal(4, 40))


def test_a_shared_function_runs_in_order_with_the_kernels_round_it(device):
    @pk.jit
    def long(x, i):
        for _ in range(45):
            x = pk.abs(x[::-1]) - 0.1
        return x[i]

    def f(rows, i):
        trip = lambda _, x: (None, long(workloads.growth(long(2 * x, i))[0], i) + 1)
        return pk.scan(trip, None, rows)[1]

    agrees(f, normal(3, 9), np.arange(9), device=device, eager=False)
    assert set(grids(f, normal(3, 9), np.arange(9))) == {1}


def test_a_few_huge_trips_each_get_the_whole_gpu():
    assert 2 not in grids(workloads.growths, np.broadcast_to(1.0, (2, 10**6)))


def test_large_scatters_and_nested_scans_in_a_block(device):
    def f(rows, index):
        def trip(_, row):
            x, inner = workloads.growth(row)[0], workloads.growths(row[:12].reshape(3, 4))[0]
            at = pk.zeros(7, device=row.device).at[index]
            return None, (at.add(x), at.set(x), inner)

        return pk.scan(trip, None, rows)[1]

    args = normal(2, 9001), np.arange(9001) % 7
    agrees(f, *args, device=device, eager=False)
    assert 2 in grids(f, *args)


@pytest.mark.parametrize(("depth", "blocks"), [(30, 3), (5000, 1)])
def test_only_a_large_product_keeps_the_loop_on_the_host(depth, blocks, activity):
    def f(rows, w):
        return pk.scan(lambda _, x: (None, workloads.growth((x @ w)[0])), None, rows)[1]

    args = normal(3, 20, depth), normal(depth, 40)
    agrees(f, *args, device=GPU, eager=False)
    assert set(grids(f, *args)) == {blocks}
    assert counts(activity, f, *args)[1] == 0


def lookups(x, places):
    """A loop on the host, with a check in each trip."""
    return pk.scan(lambda x, i: (x[::-1] + x[i], None), x, places)[0]


def test_a_host_loop_waits_once_for_all_its_checks(activity):
    agrees(lookups, normal(9000), np.arange(5), device=GPU, eager=False)
    assert counts(activity, lookups, normal(9000), np.arange(5))[1] == 1


def test_no_launch_runs_after_a_failed_check(device):
    x = pk.Variable(np.ones(9000), device=device)
    f = pk.jit(lambda places: x.assign(lookups(x, places)))
    for _ in range(3):  # The last is replayed from a graph.
        with pytest.raises(IndexError, match="index 9001 is"):
            f(to(device, np.array([0, 9001, 2, 9002])))
    assert (x.numpy() == 1).all()
    f(to(device, np.arange(4)))
    assert (x.numpy() == 16).all()


@pytest.mark.parametrize("reverse", [False, True])
def test_the_first_trip_to_fail_is_reported(reverse, device, monkeypatch):
    monkeypatch.setattr(launches, "MOST_BLOCKS", 3)
    total = pk.Variable(pk.zeros((), device=device))

    @pk.jit
    def f(links, starts):
        total.assign_add(pk.sum(workloads.walks(links, starts, reverse)))

    links = np.array([0, 0, 1, 50, 60, 70])
    for _ in in_both_orders():
        with pytest.raises(IndexError, match=f"index {70 if reverse else 50} is out of range"):
            f(*to(device, (links, np.array([1, 2, 3, 4, 2, 5, 1, 2]))))
    assert total.item() == 0
    f(*to(device, (links, np.full(8, 2))))
    assert total.item() == 16


def test_a_failed_check_ends_a_loop_that_would_not_end(device):
    @pk.jit
    def f(limits):
        def trip(count, limit):
            def body(n):
                ops.check(n < limit, ValueError, "reached {}", limit)
                return n + 1

            return pk.while_loop(lambda n: (n < 4) | (limit < 4), body, 0 * count), None

        return pk.scan(trip, limits[0], limits)[0]

    with pytest.raises(ValueError, match="reached 3"):
        f(to(device, np.array([9, 8, 3, 2])))
