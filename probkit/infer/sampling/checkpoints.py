"""The file from which a stopped run of the sampler goes on."""

from __future__ import annotations

import hashlib
import os
import time
from typing import Any

import numpy as np

from probkit.core import tree
from probkit.infer.graph.guides import AS_WRITTEN
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.sampling.chain import Sampler, Settings
from probkit.infer.sampling.workers import ChainRun

_KIND = "sampling checkpoint"
_VERSION = 2
_PARTS = ("state", "positions", "reports")
_SHORTEST_INTERVAL = 0.5  # Seconds.


def began_in_version1(path: Any) -> bool:
    """Whether `path` is the checkpoint of a run that version 1 began."""
    from probkit.storage import load

    saved = load(path) if isinstance(path, str | os.PathLike) and os.path.exists(path) else None
    return _is_checkpoint(saved) and _first_version(saved) == 1


def _is_checkpoint(saved: Any) -> bool:
    return isinstance(saved, dict) and str(saved.get("kind")) == _KIND


def _first_version(saved: Any) -> int:
    return saved.get("began", saved["version"])


class Checkpoint:
    """Every chain's state and draws, beside what identifies the run that they belong to."""

    def __init__(
        self, path: str | os.PathLike[str], model: ModelGraph, settings: Settings, marginalize: bool
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {path!r}")
        self._path, self._settings = (
            os.fspath(path),
            settings._asdict() | {"marginalize": marginalize},
        )
        described = repr((model.layout.quantities, model.data.fingerprint()))
        self._fingerprint = hashlib.sha256(described.encode()).hexdigest()
        # A formula's design is computed, and its last digits depend on the release and processor.
        self._is_computed = model.definition.recipe is not None
        self._due, self._began = 0.0, _VERSION

    def resume(self, fresh: list[ChainRun], kernel: Sampler, *, seeded: bool) -> list[ChainRun]:
        """The saved runs, or the `fresh` ones if there is no file yet."""
        from probkit.storage import load

        if not os.path.exists(self._path):
            self.save(fresh)  # A folder that cannot be written to shows now, not after an hour.
            return fresh
        saved = load(self._path)
        if not _is_checkpoint(saved):
            raise self._refusal("holds something other than a sampler's checkpoint")
        if saved["version"] > _VERSION:
            raise self._refusal("was written by another version of the sampler")
        if saved["model"] != self._fingerprint and not self._is_computed:
            raise self._refusal("is from another model or other data")
        self._began = _first_version(saved)
        options = {"marginalize": False} | saved["options"]
        for name, value in self._options(fresh).items():
            if options[name] != value:
                raise self._refusal(f"is from a run with {name}={options[name]}, not {value}")

        # What the first version did not save: no restart, and coordinates as written.
        first = fresh[0].chain
        written = np.repeat(np.array(AS_WRITTEN)[:, None], first.centring.shape[1], axis=1)
        (blank, structure), runs = tree.flatten(first._replace(centring=written)), []
        for entry in saved["runs"]:
            state, positions, reports = tree.map(np.array, [entry[k] for k in _PARTS])
            chain: Any = structure.unflatten([*state, *blank[len(state) :]])
            runs.append(ChainRun(chain, [(positions, reports)]))
        for run, new in zip(runs, fresh):
            if seeded and run.chain.key != new.chain.key:
                raise self._refusal("is from a run with another seed")
            if run.chain.point.position.shape != new.chain.point.position.shape:
                raise self._refusal("is from another model or other data")
            if run.chain.centring.shape != written.shape:
                raise self._refusal("is from another model, or another choice of reparameterize")
            # The fingerprint covers names and data. The density tells two functions apart.
            then = run.chain.point
            now = kernel.evaluate(then.position, run.chain.centring)
            if now is None or not np.isclose(now.log_density, then.log_density, 1e-11, 1e-9):
                raise self._refusal("is from another model or other data: its density differs")
        return runs

    def is_due(self) -> bool:
        """Whether enough time has passed that saving takes only a small share of it."""
        return time.monotonic() >= self._due

    def save(self, runs: list[ChainRun]) -> None:
        """Replace the file, atomically."""
        from probkit.storage import save

        began = time.monotonic()
        entries = [dict(zip(_PARTS, [tree.leaves(run.chain), *run.joined()])) for run in runs]
        identity = {"kind": _KIND, "version": _VERSION, "began": self._began}
        run = {"model": self._fingerprint, "options": self._options(runs), "runs": entries}
        save(self._path, identity | run)
        self._due = began + max(_SHORTEST_INTERVAL, 20 * (time.monotonic() - began))

    def _options(self, runs: list[ChainRun]) -> dict[str, Any]:
        """What must not change. The number of draws may: a finished run can be made longer."""
        options = self._settings | {"chains": len(runs)}
        del options["draws"]
        return options

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"the checkpoint {self._path!r} {reason}; give another path, or delete the file to "
            "start afresh"
        )
