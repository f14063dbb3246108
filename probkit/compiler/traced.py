"""One trace of a compiled function."""

from __future__ import annotations

from typing import Any

from probkit.core import native
from probkit.core.devices import Array
from probkit.core.tensor import wrap
from probkit.core.tracing import Staged


class Traced:
    """A function's graph for one signature."""

    def __init__(self, staged: Staged) -> None:
        self.staged = staged

    def run(self, arrays: list[Array]) -> Any:
        """Run outside any tape or trace."""
        staged = self.staged
        arrays = [x.copy() for x in arrays] + [x._data for x in staged.surroundings()]
        return staged.finish([wrap(x) for x in native.runner(staged.graph)(*arrays)])
