"""Code for other systems assembles, and where native code does not work the interpreter does."""

import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

import probkit as pk
from probkit.compiler.calling import selftest
from probkit.compiler.llvm import machine, symbols, threads
from probkit.compiler.llvm.backend import rendered
from tests.cuda import workloads

HERE = Path(__file__).parent
# On Windows, llvmlite makes ELF files with Windows' calling convention.
TARGETS = {
    "macOS": ("arm64-apple-darwin23.0.0", "apple-m1", "", machine.Host(16, True)),
    "Windows": ("x86_64-pc-windows-msvc-elf", "haswell", "", machine.Host(32, True)),
    "Windows, old": ("x86_64-pc-windows-msvc-elf", "nehalem", "", machine.Host(16, False)),
}


def exports(system):
    lines = (HERE / "exports" / f"{system.partition(',')[0].lower()}.txt").read_text().splitlines()
    return {name for line in lines if not line.startswith("#") for name in line.split()}


def undefined(file):
    """The symbols that a 64-bit ELF or Mach-O object file leaves to the linker."""
    read = lambda layout, offset: struct.unpack_from("<" + layout, file, offset)
    text = lambda offset: file[offset : file.index(b"\0", offset)].decode()
    if file.startswith(b"\x7fELF"):
        (start,), (count,) = read("Q", 0x28), read("H", 0x3C)
        sections = [read("IIQQQQI", start + 64 * i) for i in range(count)]
        ((*_, offset, size, names),) = [section for section in sections if section[1] == 2]
        entries = [read("IBBH", place) for place in range(offset, offset + size, 24)]
        return {text(sections[names][4] + name) for name, *_, home in entries if name and not home}
    place = 32
    while read("I", place) != (2,):  # LC_SYMTAB.
        place += read("I", place + 4)[0]
    offset, count, names = read("III", place + 8)
    entries = [read("IB", offset + 16 * i) for i in range(count)]
    return {text(names + name)[1:] for name, kind in entries if not kind & 0x0E}


def _everything_else(x):
    """The C library in both widths, a growing stack, roundings, float16 and a tiled product."""
    narrow = pk.astype(x[0], "float32")
    calls = [(pk.hypot(y, 2), pk.atan2(y, 2), pk.sin(y), y % 3, y**y) for y in (x[0], narrow)]
    grow = lambda c: pk.sum(pk.while_loop(lambda c: c[0] < 9, lambda c: c * c + 1, c))
    roundings = pk.round(narrow), pk.floor(x[0]), pk.astype(narrow, "float16") * 2
    return calls, pk.grad(grow)(x[0]), roundings, x @ x


def programs(thorough):
    yield _everything_else, np.ones((99, 99))
    yield from [(f, np.ones(shape)) for f, shape in selftest.CHECKS.values()]
    for cases in workloads.GROUPS * thorough:
        yield workloads.together(cases), [case.args for case in cases]


@pytest.mark.parametrize(
    ("system", "thorough"),
    [(system, False) for system in TARGETS]
    + [pytest.param(system, True, marks=pytest.mark.slow) for system in ("macOS", "Windows")],
)
def test_code_assembles_and_calls_only_what_the_system_has(system, thorough, monkeypatch):
    triple, cpu, features, host = TARGETS[system]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if os.name == "nt" and system != "macOS":
        triple = triple.removesuffix("-elf")  # llvmlite adds it.
    elif os.name == "nt":
        pytest.skip("llvmlite makes only ELF files here")
    monkeypatch.setattr(machine, "host", lambda: host)
    target, texts = machine.Target(triple, cpu, features, ()), {threads.SOURCE}
    for function, argument in programs(thorough):
        program = pk.jit(function).trace(argument)._native.program("llvm")
        module = rendered(program).module
        texts.update(map(str, [module, *module.reached().values()]))
    needed = set().union(*[undefined(machine.emit_object(text, target)) for text in texts])
    assert {"c.hypotf", "c.sched_yield", "lapack.dsyevd", "pool.run"} <= needed
    for name in needed:
        if re.match(r"(blas|lapack)\.|c\.Py", name):  # SciPy and Python export these everywhere.
            assert symbols.address(name)
        elif name.startswith("c."):
            renamed = symbols.WINDOWS_NAMES if "Windows" in system else {}
            needed = needed - {name} | {renamed.get(name[2:], name[2:])}
    unknown = {n for n in needed - exports(system) if not re.match(r"\w+\.", n)}
    assert not sorted(unknown)


def run(code, cache, *arguments):
    return subprocess.run(
        [sys.executable, *arguments, *["-c", code] * bool(code)],
        env={**os.environ, "PROBKIT_CACHE_DIR": str(cache), "PROBKIT_JIT": "1"},
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
    )


WORK = """
import numpy as np, probkit as pk
w = pk.Variable([1.0, 2.0])
step = pk.jit(lambda: w.assign_sub(0.25 * pk.grad(lambda w: pk.sum(w * w))(w.value)))
step(), step()
assert w.tolist() == [0.25, 0.5]
assert pk.while_loop(lambda c: c < 5000, lambda c: c + 1, 0) == 5000
assert abs(pk.jit(pk.special.betainc)(1.0, 2.0, 0.5) - 0.75) < 1e-14
"""
FAULTS = {
    "no LLVM": "import sys; sys.modules['llvmlite'] = None",
    "no executable memory": """
import llvmlite.binding
def refuse(): raise PermissionError("cannot allocate executable memory")
llvmlite.binding.check_jit_execution = refuse""",
    "a wrong answer": """
import llvmlite.binding
parse = llvmlite.binding.parse_assembly
llvmlite.binding.parse_assembly = lambda text, *rest: parse(text.replace("fadd", "fsub"), *rest)""",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_interpreter_takes_over_with_one_warning(fault, tmp_path):
    done = run(FAULTS[fault] + WORK, tmp_path, "-W", "always")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("native code does not work here") == 1
    if fault == "a wrong answer":  # Its bad code must not be found later.
        done = run(WORK, tmp_path)
        assert (done.returncode, done.stderr) == (0, "")


AT_A_LIMIT = """
import re, resource, numpy as np, probkit as pk, pytest
def wavy(x):
    for i in range(20):
        x = pk.sin(x) * x[::-1] + i / 50
    return pk.sum(x)
pk.jit(pk.sin)(1.0)
used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
limits, slope = resource.getrlimit(resource.RLIMIT_DATA), pk.jit(pk.grad(wavy))
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**22, limits[1]))
pytest.raises(MemoryError, slope, np.ones(100)).match("compiling needs")
resource.setrlimit(resource.RLIMIT_DATA, limits)
np.testing.assert_allclose(slope(np.ones(100)), pk.grad(wavy)(np.ones(100)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_compiling_at_a_hard_limit_on_memory_raises(tmp_path):
    done = run(AT_A_LIMIT, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_self_test_runs_once_for_an_installation(tmp_path):
    assert run(WORK, tmp_path).returncode == 0
    done = run("import probkit.compiler.calling.selftest as s; s.run = None" + WORK, tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Removed" in run("", tmp_path, "-m", "probkit", "--clear-cache").stdout
    assert not [*tmp_path.iterdir()]


@pytest.mark.slow
def test_the_command_describes_the_machine(tmp_path):
    done = run("", tmp_path, "-m", "probkit")
    assert done.returncode == 0, done.stderr
    for fact in (np.__version__, machine.target().triple, str(tmp_path), "self-test  passed"):
        assert fact in done.stdout
