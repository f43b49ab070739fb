"""The tensors that a module keeps: parameters, buffers and plain attributes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.nn.modules.batchnorm import _NormBase

from lamina.interop.torch.lines import line_of_function
from lamina.interop.torch.snapshot import Place

COUNTER = "num_batches_tracked"
"""Batch norm's count of steps. PyTorch loads a state dict without it."""


class State:
    """Each tensor by its key, as it was when the import began."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._places: dict[str, Place] = {
            f"{path}.{name}".removeprefix("."): Place(holder, name)
            for path, each in module.named_modules(remove_duplicate=False)
            for holder in (each._parameters, each._buffers, vars(each))
            for name, value in holder.items()
            if isinstance(value, torch.Tensor)
        }
        self._taken = {(id(holder), name) for holder, name in self._places.values()}
        self.tensors: dict[str, torch.Tensor] = {key: self.current(key) for key in self._places}
        saved = [key for key in module.state_dict(keep_vars=True) if key in self.tensors]
        learned = [key for key, _ in module.named_parameters(remove_duplicate=False)]
        self.persistent = [
            key for key in dict.fromkeys(saved + learned) if not key.endswith(COUNTER)
        ]
        self.keys = {self.tensors[key]: key for key in [*self.persistent, *self.tensors][::-1]}
        """The first key of each tensor."""
        self.frozen_norms = dict(self._frozen_norms())

    def current(self, key: str) -> Any:
        holder, name = self._places[key]
        return holder[name] if name in holder else None  # noqa: SIM401 (TorchScript's have no get)

    def owner(self, key: str) -> torch.nn.Module:
        return self.module.get_submodule(key.rpartition(".")[0])

    def holds(self, place: Place) -> bool:
        return (id(place.holder), place.key) in self._taken

    def reinstate(self) -> None:
        """Put each tensor back where a call has put another."""
        for key, place in self._places.items():
            place.put(self.tensors[key])

    def forget_history(self) -> None:
        """End autograd's history of what a call has left, as the end of a step does."""
        for key, place in self._places.items():
            if isinstance(x := self.current(key), torch.Tensor) and x.grad_fn is not None:
                place.put(x.detach())

    def _frozen_norms(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """Those in eval() whose parameters are frozen, or for want of any those around them."""
        for path, each in self.module.named_modules(remove_duplicate=False):
            if isinstance(each, _NormBase) and not each.training and each.running_mean is not None:
                around = path
                while not (weights := [*self.module.get_submodule(around).parameters()]) and around:
                    around = around.rpartition(".")[0]
                if weights and not any(weight.requires_grad for weight in weights):
                    yield path, each


def take_backward_hooks(module: torch.nn.Module) -> list[str]:
    """The lines of the hooks on the backward pass. Those of submodules are removed."""
    own = [x for each in module.modules() for x in (each._backward_hooks, each._backward_pre_hooks)]
    others: list[Any] = [modules._global_backward_hooks, modules._global_backward_pre_hooks]
    for weight in module.parameters():
        others += [weight._backward_hooks, weight._post_accumulate_grad_hooks]
    hooks = [hook for table in own + others if table for hook in table.values()]
    for table in own:
        table.clear()
    return [line_of_function(getattr(hook, "hook", hook)) for hook in hooks]
