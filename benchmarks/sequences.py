"""What padding, a cell of your own, long sequences and new shapes cost; and the small calls."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import lamina as lm
from benchmarks import networks, race
from benchmarks.contestants import RATE
from benchmarks.options import choosing
from benchmarks.report import line, table
from benchmarks.workloads import WORKLOADS
from lamina import nn
from lamina.backends.cpu.codegen import jit


class OwnLSTMCell(nn.Cell):
    """An LSTM as a user would write it."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.units, self.inward, self.recurrent = units, nn.Linear(4 * units), nn.Linear(4 * units)

    def initial_state(self, batch):
        return tuple(np.zeros((2, batch, self.units), np.float32))

    def forward(self, pair):
        x, (h, c) = pair
        i, f, g, o = np.split(self.inward(x) + self.recurrent(h), 4, axis=1)
        c = lm.ops.sigmoid(f) * c + lm.ops.sigmoid(i) * np.tanh(g)
        h = lm.ops.sigmoid(o) * np.tanh(c)
        return h, (h, c)


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def step_of(model: nn.Layer) -> Callable:
    return lm.Trainer(model, loss=lm.losses.cross_entropy, optimizer=lm.optim.Adam(RATE)).step


def two_layers(cell: Callable, units: int) -> nn.Layer:
    return networks.tagged(networks.stacked, cell, units, 2)


def interleaved(calls: list[Callable], rounds: int) -> np.ndarray:
    """The median seconds of each call."""
    return np.median([[*map(race.median_seconds, calls)] for _ in range(rounds)], axis=0)


def share(title: str, calls: list[Callable], rounds: int) -> str:
    first, second = interleaved(calls, rounds) * 1e3
    return line(title, f"{first:.2f}", f"{second:.2f}", f"{first / second:.0%}")


def padding(rounds: int) -> str:
    model, (x, lengths), y = WORKLOADS["bilstm-train"].build()
    step, batches = step_of(model), [(x, lengths), (x, np.full_like(lengths, x.shape[1]))]
    rows = [
        share("Training", [partial(step, batch, y) for batch in batches], rounds),
        share("Inference", [partial(model, batch) for batch in batches], rounds),
    ]
    return table(["Bidirectional LSTM 2×256", "40% filled, ms", "Full, ms", "Share"], rows)


def own_cell(rounds: int) -> str:
    models = [two_layers(cell, 256) for cell in (OwnLSTMCell, nn.LSTMCell)]
    x, y = normal(32, 100, 128), np.arange(32) % 10
    rows = [
        share("Training, batch 32", [partial(step_of(model), x, y) for model in models], rounds),
        share("Inference, batch 32", [partial(model, x) for model in models], rounds),
        share("Inference, batch 1", [partial(model, x[:1]) for model in models], rounds),
    ]
    return table(["LSTM 2×256, 100 steps", "Own cell, ms", "Built-in, ms", "Share"], rows)


def _long_step(steps: int) -> Callable:
    return partial(step_of(two_layers(nn.LSTMCell, 128)), normal(8, steps, 64), np.arange(8))


def length(rounds: int) -> str:
    rows = []
    for steps in (100, 1000, 10_000):
        (ours,) = race.race("length", {"Lamina": partial(_long_step, steps)}, rounds).values()
        figures = ours.seconds * 1e3, ours.seconds * 1e6 / steps, ours.megabytes
        rows.append(line(f"{steps:,}", *(f"{figure:.0f}" for figure in figures)))
    return table(["Training LSTM 2×128, batch 8: steps", "ms", "µs a step", "Peak MiB"], rows)


def _planning(cell: type, shapes: int) -> str:
    """The first step on a shape, less the second."""
    step, random = step_of(two_layers(cell, 128)), np.random.default_rng(0)

    def cost(batch: int, steps: int) -> float:
        x = normal(batch, steps, 64), random.integers(1, steps + 1, batch)
        marks = [time.perf_counter()]
        for _ in range(2):
            step(x, np.arange(batch) % 10)
            marks.append(time.perf_counter())
        return 1e3 * (2 * marks[1] - marks[0] - marks[2])

    for shape in (32, 21 + shapes), (5, 9), (2, 50):
        cost(*shape)
    before = jit.statistics.compiled + jit.statistics.loaded
    costs = [cost(random.integers(4, 33), 21 + index) for index in range(shapes)]
    kernels = jit.statistics.compiled + jit.statistics.loaded - before
    middles = (f"{middle(costs):.2f}" for middle in (statistics.median, statistics.mean))
    return line(f"{cell.__name__} 2×128", *middles, f"{kernels} in {shapes} shapes")


def new_shapes(rounds: int) -> str:
    rows = [race.elsewhere(_planning, cell, 5 * rounds) for cell in (nn.LSTMCell, nn.GRUCell)]
    return table(
        ["A training step on a new shape adds", "Median, ms", "Mean, ms", "New kernels"], rows
    )


def _streaming(library: str, kind: str, units: int) -> Callable:
    """One step of one sequence, from the same state each time."""
    lm.seed(0)
    cell, x = getattr(nn, kind)(units), normal(1, units)
    step = cell.create_cell(lm.Mode.INFERENCE, x.shape)
    _, state = step(x, cell.initial_state(1))
    if library == "Lamina":
        return lambda: step(x, state)[0]
    import torch

    torch.set_num_threads(lm.get_num_threads())
    torch.set_grad_enabled(False)
    module = getattr(torch.nn, kind)(units, units)
    module.load_state_dict({key: torch.tensor(w) for key, w in cell.state_dict().items()})
    held = lm.tables.map_leaves(torch.from_numpy, state)
    if kind == "LSTMCell":
        return lambda: module(torch.from_numpy(x), held)[0].numpy()
    return lambda: module(torch.from_numpy(x), held).numpy()


def _operator(library: str, name: str, shape: tuple[int, ...]) -> Callable:
    """The peers index with positions, which they must work out from the lengths."""
    x, lengths = normal(*shape), np.random.default_rng(0).integers(1, shape[1] + 1, shape[0])
    if library == "Lamina":
        return partial(getattr(lm, name), x, lengths, axis=1)
    peer = np
    if library == "PyTorch":
        import torch as peer

        peer.set_num_threads(lm.get_num_threads())
    x, ends = peer.asarray(x), peer.asarray(lengths)[:, None]
    rows, steps = peer.arange(shape[0])[:, None], peer.arange(shape[1])
    return {
        "sequence_reverse": lambda: x[rows, peer.where(steps < ends, ends - 1 - steps, steps)],
        "sequence_mask": lambda: peer.where((steps < ends)[..., None], x, 0.0),
        "sequence_last": lambda: x[rows, ends - 1][:, 0],
    }[name]


def _raced(title: str, prepare: Callable, peers: list[str], options: tuple, rounds: int) -> str:
    entrants = {library: partial(prepare, library, *options) for library in ["Lamina", *peers]}
    ours, *theirs = (each.seconds * 1e6 for each in race.race(title, entrants, rounds).values())
    return line(title, *(f"{each:.1f}" for each in (ours, *theirs)), f"{min(theirs) / ours:.1f}×")


def streaming(rounds: int) -> str:
    rows = [
        _raced(f"{kind}({units})", _streaming, ["PyTorch"], (kind, units), rounds)
        for kind, units in (("LSTMCell", 64), ("LSTMCell", 256), ("GRUCell", 128))
    ]
    return table(["One streaming step", "Lamina, µs", "PyTorch, µs", "Speed"], rows)


def operators(rounds: int) -> str:
    names, peers = ("sequence_reverse", "sequence_mask", "sequence_last"), ["NumPy", "PyTorch"]
    rows = [
        _raced(f"`{name}` {shape}", _operator, peers, (name, shape), rounds)
        for name, shape in itertools.product(names, [(8, 20, 16), (64, 200, 256)])
    ]
    return table(["On arrays", "Lamina, µs", "NumPy, µs", "PyTorch, µs", "Speed"], rows)


PARTS = {
    each.__name__: each for each in (padding, own_cell, length, new_shapes, streaming, operators)
}


def main() -> None:
    parser = choosing("benchmarks.sequences", __doc__, "part", PARTS)
    arguments = parser.parse_args()
    print(f"{lm.get_num_threads()} threads")
    for name in arguments.parts or PARTS:
        print(f"\n{PARTS[name](arguments.rounds)}", flush=True)


if __name__ == "__main__":
    main()
