"""The passes from a graph of primitives to a schedule of kernels."""
