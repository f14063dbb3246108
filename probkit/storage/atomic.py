"""Replacing a file so that, whatever happens, its path holds the old contents or the new."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


def replace_file(path: str, pieces: Iterable[Any]) -> None:
    """Write the buffers `pieces` beside `path`, flush them to the disk, and then rename."""
    target = os.path.realpath(path)  # A link keeps pointing at the file.
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.partial")
    try:
        mode = _permissions(target)
        with open(draft, "xb") as file:
            if mode is not None:
                os.chmod(draft, mode)
            for piece in pieces:
                file.write(piece)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with suppress(OSError):
            os.remove(draft)
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, f"{error.strerror}, so nothing was saved", path) from None
        raise
    _sync_folder(folder)


def _permissions(target: str) -> int | None:
    """Those of the file that is to be replaced, if there is one."""
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "This is a folder")
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "This is not a regular file")
    return stat.S_IMODE(mode)


def _sync_folder(folder: str) -> None:
    """Make the rename itself survive a power cut, where the system can sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
