"""The compiler: from graphs to fused loops, and from loops to native code."""

from probkit.compiler.jit import jit
from probkit.compiler.traced import compile_graph
from probkit.core import native

native.install(compile_graph)

__all__ = ["jit"]
