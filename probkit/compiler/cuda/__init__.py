"""The GPU back end: the same programs rendered as CUDA C, and launched through CuPy."""
