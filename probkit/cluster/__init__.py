"""Fitting and training on shards of data that stay on the workers of a Dask cluster."""

from probkit.cluster.model import ShardedModel
from probkit.cluster.training import DataParallel

__all__ = ["ShardedModel", "DataParallel"]
