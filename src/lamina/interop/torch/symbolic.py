"""Keeping sizes symbolic where PyTorch would fix them at the example's.

It unrolls `nn.RNN`, `nn.LSTM` and `nn.GRU` over time, and `max_pool1d`, `len` and the windows
of pooling take plain numbers.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental import _config
from torch.nn.modules import transformer

from lamina.errors import ConversionError
from lamina.interop.torch.values import SYMBOLS

_RECURRENCES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_POOLS = {f"{kind}_pool{rank}d": rank for kind in ("avg", "max") for rank in (1, 2, 3)}


@torch.library.custom_op("lamina::recurrence", mutates_args=())
def _recurrence(
    kind: str,
    x: Tensor,
    state: Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    raise ConversionError("this operator is only ever recorded")


@_recurrence.register_fake
def _results(kind: str, x: Tensor, state: Sequence[Tensor], *options: Any) -> list[Tensor]:
    *_, bidirectional, _ = options
    outputs = x.new_empty(*x.shape[:2], state[0].shape[2] * (1 + bidirectional))
    return [outputs, *(part.new_empty(part.shape) for part in state)]


class Substitutions(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "_pack_padded_sequence":
            raise ConversionError(
                "the size of a PackedSequence depends on values; pass the padded batch instead, "
                "or load the weights into an nn.RNN, which takes lengths"
            )
        if function is torch.nn.functional.batch_norm:
            return _batch_norm(*arguments, **(options or {}))
        if name == "__setitem__" and _selects_by_tensor(arguments[1]):
            x, key, value = arguments
            return x[key].copy_(value) if isinstance(value, Tensor) else x[key].fill_(value)
        if name == "new" and isinstance(arguments[-1], torch.Size):  # symbols would pass for data
            return arguments[0].new_empty(arguments[-1])
        if name in _POOLS and _is_global(_POOLS[name], *arguments, **(options or {})):
            return getattr(torch.nn.functional, f"adaptive_{name}")(arguments[0], 1)
        if name == "max_pool1d":
            return _max_pool(*arguments, **(options or {}))
        if name not in _RECURRENCES or function is not getattr(torch, name):
            return function(*arguments, **(options or {}))
        x, state, *others = arguments
        return tuple(_recurrence(name, x, state if name == "lstm" else [state], *others))


def _selects_by_tensor(key: Any) -> bool:
    """Whether `key` gives a view, at a position that is the value of a tensor."""
    entries = key if isinstance(key, tuple) else (key,)
    arrays = [each for each in entries if isinstance(each, Tensor | list)]
    return bool(arrays) and all(
        isinstance(each, Tensor) and not each.ndim and each.dtype != torch.bool for each in arrays
    )


def _batch_norm(
    x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, training: bool, **options: float
) -> Tensor:
    """Without the test for a lone sample, which ours makes unless its statistics are frozen."""
    momentum, eps = options["momentum"], options["eps"]
    return torch.batch_norm(x, weight, bias, mean, variance, training, momentum, eps, False)


def _is_global(
    rank: int,
    x: Any = None,
    /,
    kernel_size: Any = None,
    stride: Any = None,
    *rest: Any,
    **more: Any,
) -> bool:
    """Whether the window follows the input and covers it, as in `avg_pool2d(x, x.shape[2:])`."""
    window = list(kernel_size) if isinstance(kernel_size, Sequence) else [kernel_size] * rank
    defaults = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
    return (
        x is not None
        and any(isinstance(size, SYMBOLS) for size in window)
        and not rest
        and more.items() <= defaults.items()
        and window == list(x.shape[-rank:])
    )


def _max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    options = zip(
        (1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True
    )
    pairs = [(row, size if isinstance(size, int) else size[0]) for row, size in options]
    arguments: Any = *pairs, ceil_mode
    return torch.max_pool2d(x.unsqueeze(-2), *arguments).squeeze(-2)


def _is_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Transformers would look at the values of a mask, only to choose a faster kernel."""
    return is_causal is True


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)


def _is_instance(value: Any, kinds: Any) -> bool:
    is_symbol = isinstance(value, SYMBOLS)
    return isinstance(value, kinds) or (is_symbol and issubclass(value.node.pytype, kinds))


_BUILTINS = {"len": _length, "isinstance": _is_instance}
"""No `__len__` may return a symbol, and no symbol is an `int`. So these names are shadowed."""


@contextlib.contextmanager
def symbolic_sizes(module: torch.nn.Module, namespaces: list[dict[str, Any]]) -> Iterator[None]:
    """Sizes pass for numbers in `namespaces`, and in the files that define the module."""
    own = [getattr(inspect.unwrap(each.forward), "__globals__", {}) for each in module.modules()]
    with contextlib.ExitStack() as stack:
        for names, (name, stand_in) in itertools.product(own + namespaces, _BUILTINS.items()):
            if name not in names and not names.get("__name__", "").startswith("torch."):
                names[name] = stand_in
                stack.callback(names.pop, name)
        # Unless oblivious of it, a branch on an extent of 1 leaves no guard.
        stack.enter_context(_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        stack.enter_context(mock.patch.object(transformer, "_detect_is_causal_mask", _is_causal))
        yield
