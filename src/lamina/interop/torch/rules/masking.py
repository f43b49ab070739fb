"""`x[mask]`, whose shape depends on values, on its way back into `y[mask] = ...`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lamina.errors import ConversionError
from lamina.ir.primitives.elementwise import where
from lamina.ir.tensor import Tensor

REFUSAL = "the shape of x[mask] depends on values; keep the shape, and use torch.where"


@dataclass(frozen=True, eq=False)
class Selection:
    """The elements of `values` where `mask` holds. The mask covers the axes from `axis` on."""

    values: Tensor
    mask: Tensor
    axis: int

    @property
    def trailing(self) -> int:
        return self.values.ndim - self.axis - self.mask.ndim

    @property
    def holds(self) -> Tensor:
        """The mask, ready to broadcast against the values."""
        return self.mask.reshape(self.mask.shape + (1,) * self.trailing)

    def aligned(self, operand: Any) -> Any:
        """An operand that pairs with the selected elements, as one that pairs with all of them."""
        if isinstance(operand, Selection):
            if operand.mask is not self.mask or operand.axis != self.axis:
                raise ConversionError("selections by two masks are not supported; compute one once")
            if operand.trailing != self.trailing:
                raise ConversionError(REFUSAL)
            return operand.values
        if not isinstance(operand, Tensor):
            return operand
        split = max(operand.ndim - self.trailing, 0)
        if any(extent != 1 for extent in operand.shape[:split]):
            raise ConversionError(REFUSAL)
        return operand.reshape(operand.shape[split:])


def selection(x: Tensor, indices: Sequence[Tensor | None]) -> Selection | None:
    """`x[indices]`, if there is a mask among them."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if not any(index.dtype == bool for _, index in given):
        return None
    if len(given) > 1:
        raise ConversionError("a mask together with other index arrays is not supported")
    ((axis, mask),) = given
    # What is not selected must not bring a NaN into a gradient.
    return Selection(where(Selection(x, mask, axis).holds, x, x.dtype.type(1)), mask, axis)


def elementwise(rule: Callable[..., Tensor], arguments: Sequence[Any]) -> Selection:
    first = next(each for each in arguments if isinstance(each, Selection))
    return Selection(rule(*map(first.aligned, arguments)), first.mask, first.axis)
