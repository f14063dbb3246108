"""Speed and memory beside rivals. Run `python -m benchmarks --help`."""
