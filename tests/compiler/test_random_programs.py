"""Compiled equals interpreted, on random programs under random stacks of transforms."""

import pytest

from tests.compiler import programs

SEEDS = [*range(60), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(60, 200)]]


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_equals_interpreted(seed):
    program = programs.generate(seed)
    assert programs.disagreement(program) is None, program.source()


@pytest.mark.parametrize("seed", range(200, 260))
def test_traced_control_flow_equals_pythons(seed):
    program = programs.generate(seed)
    assert programs.disagreement(program, "unrolled") is None, program.source()
