"""The processor, and turning IR text into code that it can run."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

CACHE_LINE = 64  # Bytes.
_ONE_ARGUMENT = 8  # METH_O.
lock = threading.RLock()  # Held while compiling, which shares one target machine and one library.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire,
        after_in_parent=lock.release,
        after_in_child=lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Host(NamedTuple):
    """What generated code may assume of the processor."""

    vector_bytes: int
    converts_float16: bool


@cache
def _binding() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@cache
def _features() -> str:
    llvm = _binding()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system.
        features = ""
    if llvm.llvm_version_info[0] >= 21 and llvm.get_process_triple().startswith("x86"):
        # Given AVX-512's short forms, LLVM narrows a shuffle of doubles of which only two are
        # used, and gets the second wrong. Full-width vectors need neither of these extensions.
        features += ",-avx512vl,-avx512fp16"
    return features.lstrip(",")


@cache
def host() -> Host:
    """This processor: AVX-512, AVX2, or 16-byte vectors such as NEON's."""
    features = _features().split(",")
    width = 64 if "+avx512dq" in features else 32 if "+avx2" in features else 16
    arm = _binding().get_process_triple().startswith(("aarch64", "arm64"))
    return Host(width, arm or "+f16c" in features)


def _new_target() -> Any:
    llvm = _binding()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), _features(), opt=1, jit=True
    )


_target = cache(_new_target)


@lru_cache(maxsize=32)  # A loop that runs outside jit is traced afresh at each call.
def _object_code(source: str) -> bytes:
    """The text is already vectorised and hoisted, so a few clean-up passes are enough."""
    llvm = _binding()
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = llvm.get_process_triple(), str(_target().target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=0)
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(_target(), options))
        return _target().emit_object(module)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Code:
    """Machine code in memory, which is freed with this object."""

    def __init__(self, source: str) -> None:
        llvm = _binding()
        with lock:
            context = llvm.create_context()
            empty = llvm.parse_assembly("", context)
            self._engine = llvm.create_mcjit_compiler(empty, _new_target())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code(source)))
            self._engine.finalize_object()
        self._free = weakref.finalize(self, _close, self._engine, context)
        self._free.atexit = False

    def address(self, name: str) -> int:
        """Where a function or a global variable is."""
        return self._engine.get_global_value_address(name)

    def builtin(self, name: str) -> Callable[[Any], Any]:
        """A function of Python's C API for one argument. Calling it is quicker than ctypes is."""
        definition = _MethodDefinition(b"compiled", self.address(name), _ONE_ARGUMENT, None)
        thing, pointer = ctypes.py_object, ctypes.c_void_p
        new = ctypes.PYFUNCTYPE(thing, pointer, thing, pointer)(
            ("PyCFunction_NewEx", ctypes.pythonapi)
        )
        return new(ctypes.addressof(definition), (definition, self), None)  # It keeps both alive.

    def keep_forever(self) -> None:
        """For code that other code, or a thread, may be inside at any time."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


def _close(engine: Any, context: Any) -> None:
    engine.close()
    context.close()


def define_symbol(name: str, address: int) -> None:
    """Let IR that is compiled from now on call `@name`."""
    _binding().add_symbol(name, address)


@cache
def c_function(name: str) -> str:
    """A symbol for a function of the C library or of Python. LLVM would abort on a missing one."""
    libraries: list[Any] = [ctypes.pythonapi]
    libraries += [
        ctypes.CDLL(n) for n in (["ucrtbase", "kernel32"] if sys.platform == "win32" else [None])
    ]
    for library in libraries:
        if hasattr(library, name):
            define_symbol(
                f"c.{name}", ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
            )
            return f"c.{name}"
    raise RuntimeError(f"the C library has no {name}; set PROBKIT_JIT=0 to run without compiling")
