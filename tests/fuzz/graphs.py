"""Random models and their inputs. A structure's number and a size's number decide everything."""

from random import Random

import numpy as np

from lamina import nn
from lamina.errors import ShapeError

from . import moves
from .moves import EXTENTS, LARGEST, MOVES, Draft

SPECIALS = (np.nan, np.inf, -np.inf, 0.0, -0.0)


def _as_float32(y):
    """Without a needless cast, which would round what follows from a float64 input."""
    return y if y.dtype == np.float32 else y.astype(np.float32)


class RandomModel(nn.Layer):
    def __init__(self, structure, is_noisy):
        super().__init__()
        random = Random(f"model {structure}")
        self.structure, self.is_noisy = structure, is_noisy
        self.kind = random.choices(list(MOVES), [4, 4, 2])[0]
        self.data_format = random.choice(["NCHW", "NCHW", "NHWC"])
        self.channel_axis = 1 if self.data_format == "NCHW" else 3
        options, count = MOVES[self.kind], random.choice([1, 2, 3, 4, 5, 6, 8, 12])
        count = count if self.kind == "tensors" else -(-count // 2)
        self.moves = random.choices(list(options), list(options.values()), k=count)
        self.spares = moves.spares(random)

    def forward(self, inputs):
        draft = Draft(self, inputs)
        for number, move in enumerate(self.moves):
            draft.begin(f"{self.structure}_{number}")
            try:
                made = move(draft, draft.pick())
            except ShapeError:  # such as a window that does not fit this size
                continue
            made = made if isinstance(made, list) else [made]
            draft.pool += [_as_float32(y) for y in made if y.size <= LARGEST]
        draft.begin(f"{self.structure}_results")
        return [draft.pool[-1], *[draft.pick() for _ in range(draft.choose(0, 0, 1, 2))]]

    def describe(self):
        return f"{self.data_format}: {', '.join(move.__name__ for move in self.moves)}"

    def inputs(self, size, with_specials, dtype):
        """Channels and features follow the structure. The other extents follow `size` too."""
        fixed, free = Random(f"shape {self.structure}"), Random(f"size {self.structure} {size}")
        batch = free.choice([0] + [1, 1, 2, 2, 3, 4, 5] * 3)
        if self.kind == "images":
            channels = fixed.choice([*EXTENTS, 1, 3, 3, 3])
            sides = [free.choice([1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 14, 16, 17, 23]) for _ in "hw"]
            shape = [batch, *sides]
            shape.insert(self.channel_axis, channels)
        elif self.kind == "sequences":
            time = free.choice([0] + [1, 2, 3, 4, 5, 7, 9, 16, 17] * 2)
            shape = [batch * free.choice([1, 1, 1, 3, 7]), time, fixed.choice(EXTENTS)]
        else:
            rank = fixed.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4])
            choices = [0, *EXTENTS * 2, 130, 300, 1100] if rank < 3 else [0, *EXTENTS[:13] * 3]
            shape = [free.choice(choices) for _ in range(rank)]
            shape[-1:] = [fixed.choice(EXTENTS)] if rank and fixed.random() < 0.6 else shape[-1:]
        generator = np.random.default_rng(free.getrandbits(32))
        other = [1 if fixed.random() < 0.3 else extent for extent in shape]
        x, other = (np.asarray(generator.standard_normal(s), dtype) for s in (shape, other))
        if with_specials and x.size:
            for position in generator.integers(x.size, size=free.choice([1, 1, 2, 5])):
                x.flat[position] = free.choice(SPECIALS)
        return {
            "x": x,
            "other": other,
            "whole": np.asarray(generator.integers(-300, 300, shape)),
            "positions": generator.integers(0, 1000, free.choice([0, 1, 2, 5, 5, 9, 17])),
            "lengths": generator.integers(0, 1000, 64),
        }
