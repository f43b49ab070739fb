"""Conversions that a user asks for."""

from typing import Any

import numpy as np

from lamina.ir import dtypes
from lamina.ir.functions.calls import traces
from lamina.ir.primitives.elementwise import Cast, cast
from lamina.ir.primitives.leaves import as_tensor
from lamina.ir.tensor import Tensor


@traces(np.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Tensor:
    """`copy` makes no difference, because tensors never change."""
    x, dtype = as_tensor(x), dtypes.carried(dtype)
    # A float32 tensor may stand for a float64 input, which this cast must round.
    result: Tensor = Cast(dtype)(x) if dtype == dtypes.FLOAT else cast(x, dtype)
    return result
