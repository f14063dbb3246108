"""Three compilers for one source: g++ under the shim, which also runs it, and NVRTC and nvcc."""

import atexit
import ctypes
import itertools
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
_FAULTS = {1: "threads diverged at a barrier or a shuffle", 2: "a shuffle left out some lanes"}
_numbers = itertools.count()


@cache
def _folder():
    folder = tempfile.mkdtemp(prefix="probkit-shim-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _run(command, source):
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:4000]


def _library(source, *flags, mode=ctypes.RTLD_LOCAL):
    path = _folder() / f"{next(_numbers)}.so"
    common = ["-shared", "-fPIC", "-pipe", "-fno-exceptions", "-ffp-contract=off", f"-I{HERE}"]
    _run(["g++", *common, "-o", path, *flags], source)
    return ctypes.PyDLL(str(path), mode)  # Holds the GIL: there is one set of fibres.


@cache
def _scheduler():
    return _library("", "-O2", "-U_FORTIFY_SOURCE", HERE / "shim.cpp", mode=ctypes.RTLD_GLOBAL)


def parameters(source):
    """The C types of each kernel's parameters."""
    found = re.findall(r"__global__ void (?:__launch_bounds__\(\d+\) )?(\w+)\(([^)]*)\)", source)
    return {name: [p.split()[0] for p in listed.split(",")] for name, listed in found}


@cache
def under_shim(source):
    """A function that runs one of the source's kernels, on arguments given as 64-bit integers."""
    scheduler, entries = _scheduler(), []
    for name, types in parameters(source).items():
        given = ", ".join(f"({kind})a[{i}]" for i, kind in enumerate(types))
        entries.append(f'extern "C" void enter_{name}(void** a) {{ {name}({given}); }}')
    # What is undefined in C, or misaligned, is free to go wrong on a GPU, so here it traps.
    checks = "-fsanitize=alignment,shift-exponent,integer-divide-by-zero,signed-integer-overflow"
    library = _library(
        "\n".join(['#include "shim.h"', source, *entries]),
        *[checks, "-fsanitize-undefined-trap-on-error", "-nostdlib", "-xc++", "-", "-lm", "-lgcc"],
    )

    def launch(name, blocks, threads, words, backwards):
        given = (ctypes.c_int64 * len(words))(*words)
        fault = scheduler.shim_launch(library[f"enter_{name}"], given, blocks, threads, backwards)
        assert not fault, _FAULTS[fault]

    return launch


def with_nvrtc(source, architecture):
    """Machine code from the real NVRTC, through the real CuPy's bindings and with its option."""
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}", "-ftz=true"])
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)[:4000]) from None
    finally:
        nvrtc.destroyProgram(program)


def with_nvcc(source, architecture):
    """Machine code from nvcc."""
    path = _folder() / f"{next(_numbers)}.cu"
    path.write_text(source)
    _run(["nvcc", "-cubin", f"-arch={architecture}", "-o", path.with_suffix(".cubin"), path], "")
    return path.with_suffix(".cubin").read_bytes()
