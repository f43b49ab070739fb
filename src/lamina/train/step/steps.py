"""Which model's training steps each layer counts, where models share layers."""

from lamina.ir.parameter import Parameter
from lamina.nn.layer import Layer
from lamina.nn.record import Record, record_of, walk


def reserve_counter(model: Layer) -> None:
    """Keep larger models from giving `model` their counter."""
    record_of(model).has_trainer = True


def share_counter(model: Layer) -> Parameter:
    """The counter of `model`, which is about to train, and of its layers that have no other."""
    root = record_of(model)
    counter = former = root.step_counter()
    if root.borrows_step:  # its steps are not those of the larger model
        counter = Parameter(former.view)
    for _, layer in walk(model):
        record = record_of(layer)
        is_new = record.step is not counter or not record.counts_steps
        if is_new and (record.step is former or _is_free(record, counter)):
            record.step, record.counts_steps = counter, True
            record.borrows_step = record is not root
            record.revise()
    return counter


def _is_free(record: Record, counter: Parameter) -> bool:
    """Whether `record` can take `counter` without losing a count of its own."""
    if record.has_trainer or record.borrows_step:
        return False
    return record.step is None or int(record.step.view) in (0, int(counter.view))
