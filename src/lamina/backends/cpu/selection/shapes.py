"""What a convolution and its gradients ask of their shapes, and do to them, alike."""

from lamina.backends.cpu.target import Target
from lamina.ir.primitives.movement import (
    broadcast,
    pad,
)
from lamina.ir.primitives.windows import Windows
from lamina.ir.tensor import Tensor


def mixes_lanes(target: Target, depth: int, outputs: int, groups: int) -> bool:
    """Whether several groups fit one vector, and give as many channels as they take."""
    return groups > 1 and outputs == depth * groups and target.lanes // 2 % depth == 0


def repeated(x: Tensor, times: int) -> Tensor:
    """Each channel `times` times."""
    if times == 1:
        return x
    return broadcast(x.reshape(*x.shape, 1), (*x.shape, times)).reshape(*x.shape[:3], -1)


def padded(x: Tensor, windows: Windows) -> tuple[Tensor, Windows]:
    return pad(x, ((0, 0), *[(w.before, w.after) for w in windows], (0, 0))), unpadded(windows)


def unpadded(windows: Windows) -> Windows:
    return windows[0]._replace(before=0, after=0), windows[1]._replace(before=0, after=0)
