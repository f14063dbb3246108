"""Keeping compiled code on disk, so that another process need not compile it again.

An entry is a file named by the digest of its key, and signed with the digest of its name and its
contents. Whatever goes wrong in reading or writing one is a miss, which costs only time.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import importlib.util
import io
import os
import pickle
import stat
import sys
import tempfile
import time
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from probkit.core.context import IMPORTED_AT
from probkit.core.primitive import PRIMITIVES, Primitive

LARGEST = 1 << 28  # Bytes in all: room for about ten thousand programs.
_SHELVES = "0123456789abcdef"  # Subfolders with an equal share each, so a write lists only one.
_PATTERN = "*.probkit*"  # Entries, and those that a killed process left half written.
_SIGNATURE_BYTES = hashlib.sha256().digest_size


def folder() -> Path | None:
    """Where entries are kept: PROBKIT_CACHE_DIR, by default in the user's cache folder."""
    setting = os.environ.get("PROBKIT_CACHE_DIR")
    with contextlib.suppress(RuntimeError):  # A container's user may have no home.
        if setting is None:
            import platformdirs

            setting = platformdirs.user_cache_dir("probkit", appauthor=False)
        return Path(setting).expanduser() if setting else None
    return None


def obstacle() -> str | None:
    """Why the cache is not in use, or None if it is."""
    place = folder()
    if place is None:
        return "PROBKIT_CACHE_DIR is empty, or there is no home folder"
    with contextlib.suppress(OSError):
        if not _is_private(place.stat()):
            return "other users can write to that folder"
    return None if _installation() else "probkit's source has changed, or cannot be read"


def _is_private(status: os.stat_result) -> bool:
    """Entries are code, so whoever can write one can run anything."""
    if sys.platform == "win32":  # It has access lists instead, and the default folder's is private.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _installation() -> str | None:
    """A digest of probkit's source and of the libraries beneath it, none of which it imports.

    A file is known by its place, size and time, as it is to Python's own cache of bytecode.
    """
    digest = hashlib.sha256(sys.version.encode())
    try:
        sources = sorted(_sources(os.path.dirname(os.path.dirname(__file__))))
        if any(IMPORTED_AT < changed <= time.time() for *_, changed in sources):
            return None  # What is running may be the text from before.
        digest.update(repr(sources).encode())
        for name in ("numpy", "scipy", "llvmlite"):
            origin = getattr(importlib.util.find_spec(name), "origin", None) or ""
            digest.update(repr((origin, os.stat(origin).st_mtime_ns)).encode())
    except (OSError, ImportError, ValueError):
        return None
    return digest.hexdigest() if sources else None


def _sources(place: str) -> Iterator[tuple[str, int, float]]:
    for entry in [*os.scandir(place)]:
        if entry.name.endswith(".py"):
            yield entry.path, entry.stat().st_size, entry.stat().st_mtime
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


def _path(key: Hashable) -> Path | None:
    place = folder()
    if place is None or obstacle():
        return None
    name = hashlib.sha256(repr((_installation(), key)).encode()).hexdigest()
    return place / name[0] / f"{name}.probkit"


def _signature(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()


def load(key: Hashable) -> Any:
    """What was stored under `key`, which is plain data that `repr` spells in full; else None."""
    path = _path(key)
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            private = _is_private(os.fstat(file.fileno()))
            signature, contents = file.read(_SIGNATURE_BYTES), file.read(LARGEST // len(_SHELVES))
        if not private or signature != _signature(path, contents):
            return None
        value = _EntryReader(io.BytesIO(contents)).load()
    except Exception:  # It may name what is not here, or be of another version of a library.
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The entries that have gone longest unused are the first to be removed.
    return value


def store(key: Hashable, value: Any) -> bool:
    """Keep `value` if that can be done, and say whether it was."""
    path = _path(key)
    if path is None:
        return False
    try:
        _EntryWriter(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        contents = buffer.getvalue()
        for parent in (path.parents[1], path.parent):
            parent.mkdir(0o700, parents=True, exist_ok=True)
        if not _make_room(path.parent, _SIGNATURE_BYTES + len(contents)):
            return False
        handle, partial = tempfile.mkstemp(".probkit-partial", dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_signature(path, contents) + contents)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
    except Exception:  # It cannot be pickled, or the disk will not take it.
        return False
    return True


def _make_room(shelf: Path, size: int) -> bool:
    room = LARGEST // len(_SHELVES) - size
    if room < 0:
        return False
    for _, taken, path in sorted(_files(shelf), reverse=True):
        room -= taken
        if room < 0:
            path.unlink(missing_ok=True)
    return True


def _files(shelf: Path) -> list[tuple[float, int, Path]]:
    """When each was last used, its size and its path."""
    found = []
    for name in glob.glob(_PATTERN, root_dir=shelf):  # None, if the shelf cannot be read.
        with contextlib.suppress(OSError):  # Another process has just moved it.
            if stat.S_ISREG((status := (shelf / name).stat()).st_mode):
                found.append((status.st_mtime, status.st_size, shelf / name))
    return found


def _shelves() -> list[Path]:
    place = folder()
    return [place / name for name in _SHELVES] if place else []


def sizes() -> list[int]:
    """The bytes in each entry."""
    return [size for shelf in _shelves() for _, size, _ in _files(shelf)]


def clear() -> None:
    """Remove every entry, and nothing else that the folder may hold."""
    for shelf in _shelves():
        for _, _, path in _files(shelf):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            shelf.rmdir()


class _EntryWriter(pickle.Pickler):
    """Writes primitives by name, and refuses one whose name could come to mean something else."""

    def persistent_id(self, value: Any) -> str | None:
        if not isinstance(value, Primitive):
            return None
        if not value.is_own or PRIMITIVES.get(value.name) is not value:
            raise pickle.PicklingError(value.name)
        return value.name


class _EntryReader(pickle.Unpickler):
    def persistent_load(self, name: str) -> Primitive:
        return PRIMITIVES[name]
