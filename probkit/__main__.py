"""Describe this installation of probkit, and test that its native code gives right answers."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import probkit
from probkit.compiler import cache
from probkit.compiler.calling import selftest
from probkit.compiler.llvm import machine, symbols, threads
from probkit.core.memory import format_bytes

_LIBRARIES = ("numpy", "scipy", "llvmlite", "pandas", "narwhals", "formulaic", "distributed")


def _versions() -> str:
    found = []
    for name in _LIBRARIES:
        try:
            found.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            found.append(f"no {name}")
    return ", ".join(found)


def _llvm() -> str:
    try:
        target, bits = machine.target(), 8 * machine.host().vector_bytes
    except machine.NoNativeCode as error:
        return f"not working ({error})"
    version = ".".join(map(str, target.llvm))
    return f"{version}, target {target.triple}, {target.cpu}, {bits}-bit vectors"


def _blas() -> str:
    build = importlib.import_module("scipy").show_config(mode="dicts")["Build Dependencies"]["blas"]
    text = (
        f"{build['name']} {build['version']}, {8 * symbols.fortran_integer().itemsize}-bit integers"
    )
    if build["name"].lower() == "accelerate":
        return f"{text}; only VECLIB_MAXIMUM_THREADS can limit its threads"
    return text


def _gpus() -> str:
    try:
        probkit.zeros((), device="cuda")
    except (ImportError, RuntimeError, ValueError) as error:
        return f"none ({error})"
    return ", ".join(probkit.devices()[1:])


def _cache() -> str:
    if obstacle := cache.obstacle():
        return f"{cache.folder() or 'none'} (not used: {obstacle})"
    sizes = cache.sizes()
    return f"{cache.folder()} ({len(sizes)} entries, {format_bytes(sum(sizes))})"


def _failures() -> Iterator[str]:
    for name in selftest.CHECKS:
        try:
            selftest.run(name)
        except machine.NoNativeCode as error:
            yield str(error)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m probkit", description=__doc__)
    parser.add_argument("--clear-cache", action="store_true", help="remove all compiled code")
    if parser.parse_args().clear_cache:
        before = len(cache.sizes())
        try:
            cache.clear()
        except OSError as error:
            parser.exit(1, f"The cache could not be cleared: {error}\n")
        print(f"Removed {before} entries from the cache, {cache.folder() or 'which is off'}")
        return 0
    print(f"probkit    {probkit.__version__}")
    print(f"Python     {platform.python_version()} on {platform.platform()}")
    print(f"libraries  {_versions()}")
    print(f"LLVM       {_llvm()}")
    print(f"threads    {threads.thread_count()}")
    print(f"BLAS       {_blas()}")
    print(f"GPUs       {_gpus()}")
    print(f"cache      {_cache()}", flush=True)
    if os.environ.get("PROBKIT_JIT") == "0":
        print("self-test  not run, since PROBKIT_JIT=0 chooses the interpreter")
        return 0
    failures = [*dict.fromkeys(_failures())]
    if not failures:
        print(f"self-test  passed: {', '.join(selftest.CHECKS)}")
        return 0
    print(f"self-test  FAILED: {'; '.join(failures)}. Set PROBKIT_JIT=0 to use the interpreter")
    return 1


if __name__ == "__main__":
    sys.exit(main())
