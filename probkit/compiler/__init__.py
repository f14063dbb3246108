"""The compiler: from graphs to fused loops, and from loops to native code."""

from probkit.compiler.jit import jit

__all__ = ["jit"]
