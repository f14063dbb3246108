"""The tests. A package, so that they can share helper modules."""
