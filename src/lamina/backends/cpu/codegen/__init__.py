"""The kernel language, and its way through LLVM and the disk cache to machine code."""
