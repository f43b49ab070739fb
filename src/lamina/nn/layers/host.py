"""Ordinary Python as a layer."""

from collections.abc import Callable
from dataclasses import dataclass

from lamina import ir
from lamina.errors import ArgumentError
from lamina.ir import context, parameter_lock
from lamina.nn import locking, tracing
from lamina.nn.layers.builtin import Builtin
from lamina.tables import Activity


@dataclass(frozen=True)
class _Untraced:
    """Runs `function` outside the trace in progress, so that layers it calls return arrays."""

    function: Callable[..., Activity]

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, *arguments: Activity) -> Activity:
        with (
            context.setting(tracing.active, None),
            context.setting(context.pinned_mode, None),
            context.setting(context.origin, context.Origin()),
            context.setting(tracing.findings, None),
            locking.unlocked(),
            parameter_lock.paused(),
        ):
            return self.function(*arguments)


class NumpyLayer(Builtin):
    """Runs `forward(x)` on NumPy arrays at every call, from inside a compiled graph.

    `backward(x, dy)` returns the gradient towards `x`; without it, none can pass. Tracing calls
    `forward` once on placeholder data to learn its shapes, which must not depend on values.
    """

    def __init__(
        self,
        forward: Callable[[Activity], Activity],
        backward: Callable[[Activity, Activity], Activity] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.function, self.backward = forward, backward
        self.operator()

    def operator(self) -> ir.Operator:
        if not callable(self.function) or not (self.backward is None or callable(self.backward)):
            raise ArgumentError(
                f"forward and backward must be functions, not {self.function!r}, {self.backward!r}"
            )
        backward = None if self.backward is None else _Untraced(self.backward)
        return ir.GeneralModule(_Untraced(self.function), backward)

    def traced_options(self) -> list[object]:
        return []  # its functions run at every call

    def describe(self) -> str:
        return _Untraced(self.function).__name__
