"""Bounds on what a file can ask for, so that an absurd request is an error and not a crash."""

import math

from lamina.errors import ShapeError
from lamina.ir.tensor import HIGHEST_RANK, Shape
from lamina.machine import memory_limit
from lamina.memory import MODEST_BYTES

OLDEST_OPSET, NEWEST_OPSET = 7, 29
DEEPEST_NESTING = 24
"""Of graphs within nodes, and of calls within functions."""

LARGEST_EXPANSION = 512 << 20
"""Bytes that inlining a model's functions may add, where a node counts `NODE_BYTES` extra."""
NODE_BYTES = 2 << 10

LARGEST_DECISIVE_INPUT = 256
"""Elements. An input that decides a shape or a branch is compared, and compiled for, by value."""


def affordable(shape: Shape, itemsize: int = 8) -> Shape:
    """`shape`, if this machine could hold such a tensor."""
    if len(shape) > HIGHEST_RANK:
        raise ShapeError(f"a tensor has {len(shape)} axes, and the limit is {HIGHEST_RANK}")
    size = math.prod(max(extent, 1) for extent in shape) * itemsize
    if size > MODEST_BYTES and size > memory_limit():
        raise ShapeError(f"a tensor of shape {shape} would not fit in this machine's memory")
    return shape
