"""The compiler: from graphs to fused loops, and from loops to native code."""

from probkit.compiler.calling.jit import Jit as Jit
from probkit.compiler.calling.jit import jit
from probkit.compiler.calling.traced import compile_graph, run_once
from probkit.core import native

native.install(compile_graph, run_once)

__all__ = ["jit"]
