"""Each primitive's axis rule, against what its NumPy meaning reads."""

import numpy as np
import pytest

from lamina import ir, tables
from lamina.ir.primitives import convolution, indexing, movement, pooling
from lamina.ir.primitives.elementwise import Cast, Elementwise
from lamina.ir.primitives.matmul import MatMul
from lamina.ir.primitives.reduction import Reduce
from lamina.ir.primitives.regions import Span
from lamina.ir.primitives.windows import Window

WINDOWS = (Window(3, before=1, after=1),) * 2
CUBE, IMAGES = (3, 3, 3), (3, 3, 3, 3)
REGION = (Span(0, 3), Span(2, 3, -1), Span(1, 2))
CASES = [
    (Elementwise("add"), [(3, 1, 3), (3, 3)]),
    (Cast(np.dtype(np.float64)), [CUBE]),
    (Reduce("add", (1,)), [CUBE]),
    (MatMul(), [(3, 1, 3, 3), CUBE]),
    (convolution.Convolution(WINDOWS, 1), [IMAGES, IMAGES]),
    (convolution.TransposedConvolution(WINDOWS, 1, (3, 3)), [IMAGES, IMAGES]),
    (pooling.MaxPool(WINDOWS), [IMAGES]),
    (pooling.SumPool(WINDOWS), [IMAGES]),
    (pooling.Unpool(WINDOWS, (3, 3)), [IMAGES]),
    (movement.Transpose((1, 2, 0)), [CUBE]),
    (movement.Broadcast(CUBE), [(3, 1)]),
    (movement.Slice(REGION), [CUBE]),
    (movement.Pad(REGION, CUBE), [(3, 3, 2)]),
    (movement.Concatenate(1), [CUBE, CUBE]),
    (indexing.Gather(), [CUBE, (3, 3)]),
]


@pytest.mark.parametrize(("operator", "shapes"), CASES, ids=[each.name for each, _ in CASES])
def test_a_slice_of_an_operand_changes_only_its_slice_of_the_result(operator, shapes):
    random = np.random.default_rng(0)
    arrays = [random.random(shape, np.float32) for shape in shapes]
    if isinstance(operator, indexing.Gather):
        arrays[1] = random.integers(3, size=shapes[1])
    node = tables.leaves(operator(*(ir.Input(x.shape, x.dtype)() for x in arrays)))[0].node
    before = tables.leaves(operator.evaluate(*arrays))[0]
    mapped = [
        (axis, position, source)
        for axis in range(before.ndim)
        for position, source in enumerate(node.operand_axes(axis))
        if source is not None
    ]
    assert mapped
    for axis, position, source in mapped:
        changed = [x.copy() for x in arrays]
        np.moveaxis(changed[position], source, 0)[0] += 1
        differs = np.moveaxis(tables.leaves(operator.evaluate(*changed))[0] != before, axis, 0)
        assert differs[0].any() and not differs[1:].any()
