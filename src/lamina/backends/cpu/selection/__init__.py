"""Choosing the kernels for products, convolutions and pooling, from their shapes alone."""
