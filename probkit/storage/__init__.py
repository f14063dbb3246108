"""Saving and loading: one checked safetensors file, from which no code is run."""

from probkit.storage.files import load, save

__all__ = ["save", "load"]
