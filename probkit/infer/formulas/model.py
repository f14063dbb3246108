"""A formula's Model, which can state itself again as version 1 did, for what that saved."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import FitWarning
from probkit.infer.model import Model


class Regression(Model):
    """What `regression` gives. Internal: `restate` makes its graph by the rules of version 1."""

    restate: Callable[[], ModelGraph] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"restate": None}  # It holds the whole table.

    def as_version1(self) -> Model:
        """Internal: the model that the same call gave in version 1."""
        if self.restate is None:
            return self
        with warnings.catch_warnings(action="ignore", category=FitWarning):  # They were given once.
            return Model.of(RowSource(self.restate()))

    @functools.wraps(Model.sample)
    def sample(self, **options: Any) -> Any:
        from probkit.infer.sampling.checkpoints import began_in_version1

        # All of a run's draws must come from one posterior.
        model = self.as_version1() if began_in_version1(options.get("checkpoint")) else self
        posterior = Model.sample(model, **options)
        posterior.model = self
        return posterior
