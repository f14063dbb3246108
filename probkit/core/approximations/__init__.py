"""Mathematical functions as short programs of arithmetic and bit operations.

Each takes float32 or float64 scalars and is some primitive's `expand`, from which the compiler
renders a SIMD function for the CPU and a device function for CUDA. None reads a table. They also
run on whole concrete tensors, since they branch only through `either`.
"""
