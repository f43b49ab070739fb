"""The kernel language, its compilation by LLVM, and the disk cache of machine code."""
