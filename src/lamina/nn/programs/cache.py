"""Compiled graphs, kept for as long as all that they were traced from is unchanged."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lamina import backends
from lamina.backends import Executable
from lamina.errors import located
from lamina.ir import changing, context, dtypes, parameter, parameter_lock
from lamina.ir.collection import graphs_collected
from lamina.ir.graph import Graph
from lamina.ir.recurrence import bodies
from lamina.nn import inputs, locking, names, state, tracing
from lamina.nn.programs.validity import Validity, require_repeatable
from lamina.nn.record import BaseLayer, record_of, walk
from lamina.tables import Activity, Structure

CAPACITY = 64
"""How many programs one cache keeps. They share their working memory."""
REPEATS = 2


class Program(NamedTuple):
    executable: Executable
    structure: Structure
    is_general: bool
    """Whether it holds for any values of its inputs."""


class _Earlier(NamedTuple):
    """What is kept of a program once it is outdated, since often only a number has changed."""

    constants: changing.Constants
    signature: object = None
    executable: Executable | None = None


class Programs:
    """The programs made from one model, by purpose and by the shapes of their inputs.

    `functions` gives what else is traced into them, such as a loss.
    """

    def __init__(self, functions: Callable[[], Sequence[object]] = tuple) -> None:
        self._functions = functions
        self._programs: dict[Hashable, Program] = {}
        self._earlier: dict[Hashable, _Earlier] = {}
        self._changing: set[Hashable] = set()
        self._decisive: dict[Structure, tuple[int, ...]] = {}
        """The positions of the inputs whose values belong to the key."""
        self._bodies: dict[Hashable, bodies.Body] = {}
        self._latest: tuple[object, int] | None = None
        self._workspace = backends.Workspace()
        self._users: weakref.WeakKeyDictionary[Programs, weakref.ref[BaseLayer]] | None = None
        """In a layer's own cache: all caches that have traced the layer, each with its model."""
        self.independent: object = None
        """The inputs and weights for which `predict` last found that samples do not mix."""
        self.validity: Validity | None = None
        """What all of the programs rest on."""
        self.shortcut: Callable[..., Activity] = backends.declined
        """Repeats a `run` that came again and again, given `x` and its tokens, or gives None."""

    def __reduce__(self) -> tuple[type[Programs], tuple[Any, ...]]:
        return Programs, (self._functions,)  # native code does not outlive the process

    def clear(self) -> None:
        self._programs, self.validity, self.independent = {}, None, None
        self.shortcut, self._latest = backends.declined, None

    def run(
        self,
        root: BaseLayer,
        purpose: Hashable,
        record: Callable[[Activity], Graph],
        x: Activity,
        backend: str = "cpu",
        tokens: tuple[object, ...] = (),
    ) -> Activity:
        """The result on `x` of the graph that `record(x)` gives. It is called once per shape.

        `tokens` are all but `x` that this call depends on.
        """
        if type(x) is not np.ndarray:
            x = names.with_row_labels(root, x)
        validity = self.validity
        program, arrays = self.find(root, purpose, record, x, backend)
        outputs = program.executable(*arrays)
        if tokens and program.is_general and validity is not None and validity is self.validity:
            # Making a shortcut takes as long as ten calls, so it waits until calls repeat.
            call = id(program), tokens, int(parameter.writes[0])
            latest, count = self._latest or (None, 0)
            self._latest = call, count + 1 if call == latest else 0
            if call == latest and count >= REPEATS and count.bit_count() == 1:
                self.shortcut = backends.shortcut(
                    program.executable, x, arrays, tokens, validity.tests, program.structure
                )
        return program.structure.fill(outputs)

    def find(
        self,
        root: BaseLayer,
        purpose: Hashable,
        record: Callable[[Activity], Graph],
        x: Activity,
        backend: str = "cpu",
    ) -> tuple[Program, list[np.ndarray]]:
        """The program for `x`, and the arrays to call its executable with."""
        leaves, structure = inputs.flatten(x)
        convert = dtypes.canonical_array if backend == "cpu" else dtypes.numeric_array
        try:
            arrays = [convert(leaf) for leaf in leaves]
        except Exception:
            with located(state.label("", root)):
                raise
        specs = tuple([(array.shape, array.dtype) for array in arrays])
        key = (purpose, backend, backends.debugging.get(), structure, specs)
        program = self._valid(key, structure, arrays)
        if program is None:
            with locking.locked({record_of(layer) for _, layer in walk(root)}), graphs_collected():
                program = self._valid(key, structure, arrays)  # another thread may have made it
                program = program or self._make(root, key, record, structure, arrays, backend)
        return program, arrays

    def _valid(
        self, key: Hashable, structure: Structure, arrays: list[np.ndarray]
    ) -> Program | None:
        """It takes no lock, so a warm call waits for no compilation."""
        validity, programs = self.validity, self._programs
        if validity is None or not validity.holds():
            return None
        return programs.get(self._with_values(key, structure, arrays) if self._decisive else key)

    def _with_values(
        self, key: Hashable, structure: Structure, arrays: list[np.ndarray]
    ) -> Hashable:
        positions = self._decisive.get(structure)
        return (key, *[(i, arrays[i].tobytes()) for i in positions]) if positions else key

    def _make(
        self,
        root: BaseLayer,
        key: Hashable,
        record: Callable[[Activity], Graph],
        structure: Structure,
        arrays: list[np.ndarray],
        backend: str,
    ) -> Program:
        roots, found = [root, *self._functions()], tracing.Findings()
        if (validity := self.validity) is None or not validity.holds():
            self.clear()
            validity = Validity(roots)
        earlier = self._earlier.get(self._with_values(key, structure, arrays))
        # A `forward` that assigns something at each trace would make two caches outdate each other
        # for ever. So what a repeated trace changes counts for none of them.
        peers = self._meet_peers(root)
        spared = [
            (peer, model, before)
            for peer, model in (peers.items() if earlier else ())
            if (before := peer.validity) and before.holds()
        ]
        is_native = backend == "cpu" and not backends.debugging.get()
        constants = changing.Constants(self._changing, earlier and earlier.constants)
        with context.setting(tracing.findings, found), context.setting(bodies.traced, self._bodies):
            if validity.may_draw and earlier is None:
                require_repeatable(
                    root, lambda: record(structure.fill(arrays)), validity.generators
                )
            with context.setting(changing.constants, constants if is_native else None):
                graph = changing.lifted(record(structure.fill(arrays)))
                signature = earlier and changing.signature(graph)
                executable = earlier and signature == earlier.signature and earlier.executable
                executable = executable or backends.compile_graph(graph, backend, self._workspace)
        if values := constants.finish():
            parameter_lock.assign(values)
        if found.decisive:
            places = (i for i, x in enumerate(arrays) if any(x is y for y in found.decisive))
            self._decisive[structure] = tuple({*self._decisive.get(structure, ()), *places})
        if found.has_renamed:
            self.clear()
            spared = []
        key = self._with_values(key, structure, arrays)
        program = Program(executable, graph.output_structure, not found.decisive)
        _keep(self._earlier, key, _Earlier(constants, signature, earlier and executable))
        _keep(self._programs, key, program)
        self.validity = validity.after_tracing(roots, found.evaluated)
        for peer, model, before in spared:
            if peer.validity is before:
                peer.validity = before.after_tracing([model, *peer._functions()], ())
        return program

    def _meet_peers(self, root: BaseLayer) -> dict[Programs, BaseLayer]:
        """The other caches that have traced a layer of `root`, each with its model."""
        peers: dict[Programs, weakref.ref[BaseLayer]] = {}
        for _, layer in walk(root):
            own: Programs = vars(layer)["_programs"]
            own._users = own._users or weakref.WeakKeyDictionary()
            own._users[self] = weakref.ref(root)
            peers.update(own._users)
        models = {peer: reference() for peer, reference in peers.items() if peer is not self}
        return {peer: model for peer, model in models.items() if model is not None}


def _keep(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= CAPACITY and key not in cache:
        del cache[next(iter(cache))]
    cache[key] = value
