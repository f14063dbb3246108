"""Parquet files as a source of rows."""

from __future__ import annotations

import glob
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from probkit.compiler.llvm.threads import thread_count
from probkit.core.extras import optional
from probkit.infer.data.partitions import Part, Partitioned, naming, present
from probkit.infer.messages import listed

Path = str | os.PathLike[str]
_BATCH_CELLS = 2**22  # 32 MB. A fit holds about four times that, and spends 10 ms on each batch.
_BUFFER = 2**20  # Bytes of each column that are read at once, in place of its whole row group.


def scan_parquet(path: Path | Sequence[Path]) -> Partitioned:
    """Parquet files as the data of a `Model` or a `regression`, to be read a part at a time.

    `path` is a file, a folder (whose `key=value` subfolders give columns), a pattern such as
    "sales/*.parquet", or a list of files. Only their footers are read here. All must have the same
    columns. A group of a random effect must lie within one file.

    >>> import pandas as pd, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for year in (1, 2):
    ...         pd.DataFrame({"y": [year, 3.0 * year]}).to_parquet(f"{folder}/{year}.parquet")
    ...     fit = pk.regression("y ~ 1", pk.cluster.scan_parquet(folder)).fit()
    >>> fit.params["Intercept"].round(6)
    np.float64(3.0)
    """
    optional("pyarrow", "scan_parquet")
    files = [_File.at(name, keys) for name, keys in _find(path).items()]
    usual = Counter(frozenset(file.columns) for file in files).most_common(1)[0][0]
    for file in (file for file in files if set(file.columns) != usual):
        other = next(x.name for x in files if set(x.columns) == usual)
        faults = {"lacks": usual - {*file.columns}, "also has": {*file.columns} - usual}
        said = " and ".join(f"{verb} {listed(sorted(x))}" for verb, x in faults.items() if x)
        raise ValueError(f"{file.name} has other columns than {other}: it {said}")
    return Partitioned(files, files, rows=sum(file.rows for file in files))


def _find(path: Path | Sequence[Path]) -> dict[str, Mapping[str, Any]]:
    """Each file, with the columns that its folders' names give it."""
    from pyarrow import dataset

    if not isinstance(path, str | os.PathLike):
        found: dict[str, Any] = {os.fspath(name): {} for name in path}
    elif os.path.isdir(path := os.path.expanduser(path)):
        with naming(path):
            fragments = dataset.dataset(path, format="parquet", partitioning="hive").get_fragments()
        found = {x.path: dataset.get_partition_keys(x.partition_expression) for x in fragments}
    else:
        names = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
        found = {name: {} for name in names}
    if not found:
        raise FileNotFoundError(f"there are no Parquet files at {path!r}")
    return {os.path.abspath(name): keys for name, keys in found.items()}


@dataclass
class _File(Part):
    name: str
    keys: Mapping[str, Any]
    columns: list[str]
    rows: int
    stamp: tuple[int, int]

    @classmethod
    def at(cls, name: str, keys: Mapping[str, Any]) -> _File:
        from pyarrow import parquet

        stamp = _stamp(name)
        with naming(f"{name} cannot be read as Parquet"):
            footer = parquet.read_metadata(name)
        own = [
            x for x in footer.schema.to_arrow_schema().names if not x.startswith("__index_level_")
        ]
        return cls(
            name, keys, own + [key for key in keys if key not in own], footer.num_rows, stamp
        )

    def batches(self, columns: Sequence[str] | None, whole: bool) -> Iterator[Any]:
        import pandas as pd
        from pyarrow import int64, parquet, uint64

        if _stamp(self.name) != self.stamp:
            raise ValueError(f"{self.name} has changed since it was scanned; scan it again")
        wanted, threads, start = present(columns, self.columns), thread_count() > 1, 0
        options = {"buffer_size": _BUFFER, "pre_buffer": False, "page_checksum_verification": True}
        # Without these, a gap would turn long IDs into floats, in which they merge.
        nullable = {int64(): pd.Int64Dtype(), uint64(): pd.UInt64Dtype()}
        with parquet.ParquetFile(self.name, **options) as file:
            stored = [name for name in wanted if name in file.schema_arrow.names]
            rows = max(self.rows, 1)
            count = 1 if whole else -(-rows * max(len(stored), 4) // _BATCH_CELLS)
            for batch in file.iter_batches(-(-rows // count), columns=stored, use_threads=threads):
                types = nullable.get if any(x.null_count for x in batch.columns) else None
                frame = batch.to_pandas(split_blocks=True, ignore_metadata=True, types_mapper=types)
                frame.index, start = range(start, start + len(batch)), start + len(batch)
                yield frame.assign(**{x: self.keys[x] for x in wanted if x not in stored})


def _stamp(name: str) -> tuple[int, int]:
    status = os.stat(name)
    return status.st_size, status.st_mtime_ns
