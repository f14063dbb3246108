"""The CPU back end: programs rendered as vectorised LLVM IR, and run through llvmlite."""
