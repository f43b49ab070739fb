"""`np.einsum`, as a chain of batched matrix products."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lamina.errors import ArgumentError, ShapeError
from lamina.ir.extents import by_size_class
from lamina.ir.functions.calls import traces
from lamina.ir.functions.patterns import diagonal
from lamina.ir.functions.products import grouped, matmul
from lamina.ir.functions.reductions import total
from lamina.ir.functions.shapes import reshape, transpose
from lamina.ir.primitives.elementwise import cast, promote
from lamina.ir.tensor import Tensor

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_FORMULA = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


class _Factor(NamedTuple):
    """A tensor with a label for each axis. An ellipsis's axes are "-1", "-2"... from its end."""

    tensor: Tensor
    labels: list[str]

    def axes(self, labels: Iterable[str]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def summed_to(self, kept: Collection[str]) -> "_Factor":
        summed = [axis for axis, label in enumerate(self.labels) if label not in kept]
        tensor = cast(total(self.tensor, summed), self.tensor.dtype) if summed else self.tensor
        return _Factor(tensor, [label for label in self.labels if label in kept])


@traces(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = True) -> Tensor:
    """The pair with the smallest product always goes first, whatever `optimize` says."""
    factors, output = _parsed(subscripts, operands)
    extents = _extents(factors)
    factors = [_without_broadcasting(_without_repeats(factor), extents) for factor in factors]

    def needed(pair: tuple[int, int]) -> set[str]:
        inside: set[str] = set()
        outside = set(output)
        for index, factor in enumerate(factors):
            (inside if index in pair else outside).update(factor.labels)
        return inside & outside

    while len(factors) > 1:
        pairs = [*itertools.combinations(range(len(factors)), 2)]
        sizes = [math.prod(map(extents.__getitem__, sorted(needed(pair)))) for pair in pairs]
        first, second = pairs[_smallest(*sizes) if len(pairs) > 1 else 0]
        kept = needed((first, second))
        factors[first] = _contracted(factors[first], factors.pop(second), kept, extents)
    result = factors[0].summed_to(output)
    return transpose(result.tensor, result.axes(output))


@by_size_class
def _smallest(*sizes: int) -> int:
    return sizes.index(min(sizes))


def _parsed(subscripts: Any, operands: Sequence[Any]) -> tuple[list[_Factor], list[str]]:
    """The labelled operands, and the labels of the result."""
    match = _FORMULA.fullmatch(subscripts.replace(" ", "")) if isinstance(subscripts, str) else None
    if match is None:
        raise ArgumentError(f"np.einsum starts with a formula like 'ij,jk->ik', not {subscripts!r}")
    terms = match[1].split(",")
    if len(terms) != len(operands):
        raise ArgumentError(f"{subscripts!r} takes {len(terms)} operands, not {len(operands)}")
    factors, widest = [], 0
    for term, x in zip(terms, promote(operands), strict=True):
        hidden = max(x.ndim - len(term.replace("...", "")), 0)
        factors.append(_Factor(x, _labels(term, hidden)))
        widest = max(widest, hidden)
        if len(factors[-1].labels) != x.ndim:
            raise ShapeError(f"{term!r} in {subscripts!r} does not fit shape {x.shape}")
    counts = Counter(label for factor in factors for label in factor.labels)
    once = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    term = "..." + "".join(once) if match[2] is None else match[2]
    output = _labels(term, widest)
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise ArgumentError(f"the result of {subscripts!r} must name operands' axes, each once")
    if widest and "..." not in term:
        raise ArgumentError(f"the result of {subscripts!r} needs '...' for the unnamed axes")
    return factors, output


def _labels(term: str, hidden: int) -> list[str]:
    before, ellipsis, after = term.partition("...")
    return [*before, *map(str, range(-hidden if ellipsis else 0, 0)), *after]


def _extents(factors: list[_Factor]) -> dict[str, int]:
    extents: dict[str, int] = {}
    for tensor, labels in factors:
        for label, extent in zip(labels, tensor.shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                shapes = " and ".join(str(factor.tensor.shape) for factor in factors)
                name = label if label.isalpha() else "..."
                raise ShapeError(f"shapes {shapes} disagree on the extent of {name!r}")
    return extents


def _without_repeats(factor: _Factor) -> _Factor:
    """A label that stands twice picks a diagonal."""
    tensor, labels = factor
    for pair in itertools.combinations(range(len(labels)), 2):
        if (label := labels[pair[0]]) == labels[pair[1]]:
            if tensor.shape[pair[0]] != tensor.shape[pair[1]]:
                raise ShapeError(f"the axes {label!r} of shape {tensor.shape} differ in extent")
            others = [other for axis, other in enumerate(labels) if axis not in pair]
            return _without_repeats(_Factor(diagonal(tensor, 0, *pair), [*others, label]))
    return factor


def _without_broadcasting(factor: _Factor, extents: dict[str, int]) -> _Factor:
    """An axis that would be stretched is the same as no axis."""
    pairs = zip(factor.labels, factor.tensor.shape, strict=True)
    return factor.summed_to([label for label, extent in pairs if extent == extents[label]])


def _contracted(a: _Factor, b: _Factor, kept: set[str], extents: dict[str, int]) -> _Factor:
    a, b = a.summed_to({*kept, *b.labels}), b.summed_to({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    batches = [[label] for label in batch]  # merging them could force a copy
    left = grouped(a.tensor, *map(a.axes, [*batches, rows, depth]))
    right = grouped(b.tensor, *map(b.axes, [*batches, depth, columns]))
    result = matmul(left, right) if depth else cast(left * right, left.dtype)
    labels = batch + rows + columns
    return _Factor(reshape(result, [extents[label] for label in labels]), labels)
