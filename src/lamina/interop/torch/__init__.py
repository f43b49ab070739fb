"""Importing PyTorch modules.

Only `capture` and what it imports need PyTorch. They leave plain data, from which the layer is
traced for each input shape, so it can be unpickled and trained where there is no PyTorch.
"""

from typing import Any

from lamina.errors import needs_extra
from lamina.interop.torch.layer import TorchModule


def from_torch(module: Any, /, *example: Any, **named: Any) -> TorchModule:
    """A trainable layer that computes `module(*example, **named)`, at other sizes too.

    It holds copies of the weights under the same keys, and follows `lm.Mode` as the module follows
    `train()` and `eval()`. Arguments that are not arrays keep the values given here. Each mode is
    checked against the module on the example, and refused if it differs.
    """
    with needs_extra("torch"):
        from lamina.interop.torch.capture import imported
    return imported(module, example, named)
