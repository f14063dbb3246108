"""What to say when memory runs out."""

import gc
import math

from probkit.core.dtypes import DType, Shape
from probkit.core.tensor import Tensor, describe


def format_bytes(count: float) -> str:
    """A size such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} PiB"


def out_of_memory(operation: str, shape: Shape, dtype: DType) -> MemoryError:
    """An error naming what `operation` asked for, and the largest tensors that are alive."""
    sizes = {}
    for item in gc.get_objects():
        if type(item) is Tensor and item._data is not None and 0 not in item._data.strides:
            sizes[id(item._data)] = (item._data.nbytes, describe(item))
    largest = sorted(sizes.values(), reverse=True)[:5]
    return MemoryError(
        f"{operation} could not allocate {format_bytes(math.prod(shape) * dtype.itemsize)} for a "
        f"{dtype} tensor of shape {shape}; look for an unintended broadcast, or work in batches. "
        "Largest live tensors: "
        + (", ".join(f"{name} ({format_bytes(size)})" for size, name in largest) or "none")
    )
