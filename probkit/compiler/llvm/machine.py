"""The processor, and turning IR text into code that it can run. Only this file calls LLVM."""

from __future__ import annotations

import _thread
import atexit
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, wraps
from queue import SimpleQueue
from typing import Any, NamedTuple, ParamSpec, TypeVar

from probkit.compiler import cache as disk
from probkit.compiler.llvm import symbols
from probkit.compiler.llvm.builder import IRModule

P = ParamSpec("P")
T = TypeVar("T")
CACHE_LINE = 64  # Bytes.
_ONE_ARGUMENT = 8  # METH_O.
_LEAST_ROOM = 2**25  # Bytes, for a thread's stack and a small job, twice over.
_ROOM_A_CHARACTER = 64  # Of IR. LLVM was measured to take about half that many bytes.

_lock = threading.RLock()  # Compiling shares one target machine and one table of symbols.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


@atexit.register
def _let_llvm_finish() -> None:
    """It must not be unloaded under a job that Ctrl-C abandoned."""
    with _lock:
        pass


class NoNativeCode(RuntimeError):
    """LLVM cannot be loaded, or cannot make code that runs here."""


def _require_room(size: int) -> None:
    """At a hard limit on memory, LLVM would abort the process, and a new thread could hang it."""
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError(
            f"compiling needs {size >> 20} MiB, which this process may not allocate; free some "
            "memory, raise its limit, or set PROBKIT_JIT=0"
        ) from None


def exclusive(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` under the lock, and never on the main thread.

    Python delivers Ctrl-C there, and drops it if it lands in a `__del__`, as llvmlite's objects
    have. Waiting for another thread can also be interrupted, which a call of LLVM cannot.
    """

    def locked(*args: Any, **kwargs: Any) -> Any:
        try:
            with _lock:
                return function(*args, **kwargs)
        except (NoNativeCode, MemoryError):
            raise
        except Exception as error:
            raise NoNativeCode(f"{type(error).__name__}: {error}") from error

    def report(outcome: SimpleQueue[Any], args: Any, kwargs: Any) -> None:
        try:
            outcome.put((locked(*args, **kwargs), None))
        except BaseException as error:
            outcome.put((None, error))

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if _lock._is_owned() or threading.get_ident() != threading.main_thread().ident:  # type: ignore[attr-defined]
            return locked(*args, **kwargs)
        _require_room(_LEAST_ROOM)
        outcome: SimpleQueue[Any] = SimpleQueue()
        try:
            _thread.start_new_thread(report, (outcome, args, kwargs))
        except RuntimeError:  # No thread is to be had, as when Python is shutting down.
            return locked(*args, **kwargs)
        result, error = outcome.get()
        if error is not None:
            raise error
        return result

    return run


class Target(NamedTuple):
    """What code is made for, and by which version of LLVM."""

    triple: str
    cpu: str
    features: str
    llvm: tuple[int, ...]


class Host(NamedTuple):
    """What generated code may assume of the processor."""

    vector_bytes: int
    converts_float16: bool


@cache
def _binding() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()  # Some security policies forbid it, and LLVM would crash.
    return llvm


@cache
@exclusive
def target() -> Target:
    """This process's."""
    llvm = _binding()
    triple, version = llvm.get_process_triple(), tuple(llvm.llvm_version_info)
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system.
        features = ""
    if version[0] >= 21 and triple.startswith("x86"):
        # Given AVX-512's short forms, LLVM narrows a shuffle of doubles of which only two are
        # used, and gets the second wrong. Its byte forms without those can abort it, at a masked
        # store. Full-width vectors of floats need none of these extensions.
        features += ",-avx512vl,-avx512fp16,-avx512bw"
    return Target(triple, llvm.get_host_cpu_name(), features.lstrip(","), version)


@cache
def host() -> Host:
    """This processor: AVX-512, AVX2, or 16-byte vectors such as NEON's."""
    features = target().features.split(",")
    width = 64 if "+avx512dq" in features else 32 if "+avx2" in features else 16
    return Host(width, target().triple.startswith(("aarch64", "arm64")) or "+f16c" in features)


def _new_machine(of: Target) -> Any:
    with_triple = _binding().Target.from_triple(of.triple)
    return with_triple.create_target_machine(of.cpu, of.features, opt=1, jit=True)


_machine = cache(_new_machine)


@exclusive
def emit_object(source: str, of: Target) -> bytes:
    """The text is already vectorised and hoisted, so a few clean-up passes are enough."""
    _require_room(_LEAST_ROOM + _ROOM_A_CHARACTER * len(source))
    llvm, machine = _binding(), _machine(of)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = of.triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=0)
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(machine, options))
        return machine.emit_object(module)


@lru_cache(maxsize=32)  # A loop that runs outside jit is traced afresh at each call.
def object_file(source: str) -> bytes:
    """IR text as an object file for this process."""
    key = ("object", target(), source)
    found = disk.load(key)
    if found is None:
        disk.store(key, found := emit_object(source, target()))
    return found


class ObjectCode(NamedTuple):
    """An object file, the functions that it offers, and the code and foreign ones that it calls."""

    file: bytes
    names: Sequence[str]
    foreign: Sequence[str]
    needs: Sequence[ObjectCode] = ()


_shared: dict[str, ObjectCode] = {}  # Where each shared function now in memory came from.


def assemble(module: IRModule, names: Sequence[str], keep: bool = True) -> ObjectCode:
    """A module's code, with all that linking it in another process would need."""
    reached, known = module.reached(), dict(_shared)
    needs = [*{id(known[name]): known[name] for name in reached if name in known}.values()]
    # Each object file costs milliseconds however small, so the new shared functions go in one.
    if new := {name: own for name, own in reached.items() if name not in known}:
        needs.append(_assembled(IRModule.joined(new.values()), [*new], [*needs], keep))
    return _assembled(module, names, needs, keep)


def _assembled(
    module: IRModule, names: Sequence[str], needs: Sequence[ObjectCode], keep: bool
) -> ObjectCode:
    file = object_file(str(module)) if keep else emit_object(str(module), target())
    return ObjectCode(file, names, [*filter(symbols.is_foreign, module.declarations)], needs)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class Code:
    """Machine code in memory. Once this is dropped, the next link frees it."""

    def __init__(self, addresses: dict[str, int]) -> None:
        self.addresses = addresses

    def builtin(self, name: str) -> Callable[[Any], Any]:
        """A function of Python's C API for one argument. Calling it is quicker than ctypes is."""
        definition = _MethodDefinition(b"compiled", self.addresses[name], _ONE_ARGUMENT, None)
        return _new_builtin(ctypes.addressof(definition), (definition, self), None)  # Keeps both.


# Dropping code runs no Python, for the reason that `exclusive` gives.
_engines: dict[weakref.ref[Code], tuple[Any, ...]] = {}
_dropped: list[weakref.ref[Code]] = []
_permanent: list[Code] = []
for _kept in (_engines, _permanent):  # A thread may be inside the code as Python shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))


@exclusive
def link(code: ObjectCode, *, share: bool = False) -> Code:
    """Put code in memory, and find its names. If shared, it stays, for later code to call."""
    llvm = _binding()
    while _dropped:
        for resource in _engines.pop(_dropped.pop()):
            resource.close()
    for symbol in code.foreign:
        if (address := symbols.address(symbol)) is None:  # LLVM would abort.
            raise NoNativeCode(f"the function {symbol} is missing")
        llvm.add_symbol(symbol, address)
    for needed in code.needs:
        if not _shared.keys() >= {*needed.names}:
            link(needed, share=True)
            _shared.update(dict.fromkeys(needed.names, needed))
    context = llvm.create_context()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), _new_machine(target()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.file))
    engine.finalize_object()
    linked = Code({name: engine.get_global_value_address(name) for name in code.names})
    _engines[weakref.ref(linked, _dropped.append)] = engine, context
    if share:
        _permanent.append(linked)
        for name, address in linked.addresses.items():
            llvm.add_symbol(name, address)
    return linked
