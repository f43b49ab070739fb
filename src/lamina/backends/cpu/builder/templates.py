"""Recording a launch once, for all the plans of a model.

A new batch size leaves much of a plan as it was, such as all work on the weights. For those parts,
only the addresses need to be filled in again.
"""

import copy
from collections.abc import Callable, Hashable, Sequence

from lamina.backends.cpu.builder.buffers import Address, Buffer, Strided
from lamina.backends.cpu.builder.calls import Builder, Call, Entry

MOST_KEPT = 2048


def record(
    builder: Builder,
    key: Hashable,
    arrays: Sequence[Strided],
    launch: Callable[[Sequence[Strided]], None],
) -> None:
    """`launch(arrays)`, whose calls must follow from `key` and from how the arrays are laid out."""
    if any(array.buffer is None for array in arrays):
        launch(arrays)
        return
    layouts = [(x.dtype, x.shape, x.strides, x.live) for x in arrays]
    key = (key, builder.target, builder.fixed_extents, *layouts)
    if (template := builder.templates.get(key)) is None:
        stand_ins = [Strided(Buffer(0), x.dtype, x.shape, x.strides, 0, x.live) for x in arrays]
        main, builder.entries = builder.entries, []
        launch(stand_ins)
        template, builder.entries = ([x.buffer for x in stand_ins], builder.entries), main
        if len(builder.templates) >= MOST_KEPT:
            builder.templates.clear()
        builder.templates[key] = template
    places = dict(zip(template[0], [array.address for array in arrays], strict=True))

    def moved(address: Address) -> Address:
        if address.buffer not in places:  # the launch's own
            places[address.buffer] = Address(Buffer(address.buffer.size), 0, address.dtype)
        buffer, offset, _ = places[address.buffer]
        return Address(buffer, offset + address.offset, address.dtype)

    for entry in template[1]:
        call = copy.copy(entry.action)
        assert isinstance(call, Call)
        call.operands = [moved(x) if type(x) is Address else x for x in call.operands]
        builder.entries.append(Entry(call, entry.description, builder.origins, entry.cycles))
