"""A guess, from how a tensor is made, at the share of its elements that are not zero."""

import math

from lamina.backends.cpu.kernels.conv.channelwise import MAXIMUM, Slide
from lamina.ir.primitives.elementwise import Elementwise
from lamina.ir.primitives.movement import Concatenate, Pad, View
from lamina.ir.tensor import Tensor


def density(x: Tensor, reach: int = 8) -> float:
    """It decides only which kernel is the faster. `reach` is how many nodes back to look."""
    inputs = x.node.inputs
    match x.node.operator if reach else None:
        case View() | Pad() | Elementwise("minimum"):
            return density(inputs[0], reach - 1)
        case Concatenate():
            return sum(part.size * density(part, reach // 2) for part in inputs) / x.size
        case Slide(kind) if kind == MAXIMUM:
            return math.sqrt(density(inputs[0], reach - 1))  # neighbours tend to agree
        case Elementwise("relu" | "maximum"):
            return _positive_share(inputs[0])
    return 1


def _positive_share(x: Tensor) -> float:
    match x.node.operator:
        case Slide(kind) if kind == MAXIMUM:
            return 0.9
        case Elementwise("add") if all(term.shape == x.shape for term in x.node.inputs):
            return 0.65  # a residual connection
    return 0.5
