"""Primitives that hold graphs or Python functions: control flow, calls and custom rules."""

from probkit.core.control.branches import cond
from probkit.core.control.custom import callback, custom_vjp
from probkit.core.control.loops import while_loop
from probkit.core.control.scans import scan

__all__ = ["callback", "cond", "custom_vjp", "scan", "while_loop"]
