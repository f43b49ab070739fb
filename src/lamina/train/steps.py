"""Which model's training steps each layer counts, where models share layers."""

from weakref import WeakSet

from lamina.ir.parameter import Parameter
from lamina.nn.layer import Layer
from lamina.nn.record import Record, record_of, walk

_models: WeakSet[Record] = WeakSet()
"""The layers that were given to a trainer."""
_borrowers: WeakSet[Record] = WeakSet()
"""The layers whose counter is that of a model around them."""


def reserve_counter(model: Layer) -> None:
    """Keep larger models from giving `model` their counter."""
    _models.add(record_of(model))


def share_counter(model: Layer) -> Parameter:
    """The counter of `model`, which is about to train, and of its layers that have no other."""
    root = record_of(model)
    counter = former = root.step_counter()
    if root in _borrowers:  # its steps are not those of the larger model
        counter = Parameter(former.view)
    for _, layer in walk(model):
        record = record_of(layer)
        if record.step is not counter and (record.step is former or _is_free(record, counter)):
            record.step = counter
            record.revise()
            _borrowers.add(record)
    _borrowers.discard(root)
    return counter


def _is_free(record: Record, counter: Parameter) -> bool:
    """Whether `record` can take `counter` without losing a count of its own."""
    if record in _models or record in _borrowers:
        return False
    return record.step is None or int(record.step.view) in (0, int(counter.view))
