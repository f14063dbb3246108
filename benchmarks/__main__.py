"""Run the named suites."""

import importlib
import sys

from benchmarks.harness import line

for name in sys.argv[1:]:
    for comparison in importlib.import_module(f"benchmarks.{name}").run():
        print(line(comparison), flush=True)
