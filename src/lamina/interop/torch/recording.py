"""Recording one mode of a module: what a call computes, and what it leaves for the next."""

import collections
import contextlib
import itertools
import logging
import random
import threading
import types
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._export.utils import _compiling_state_context
from torch._subclasses import FakeTensor
from torch.export._trace import _ignore_backend_decomps

from lamina import tables
from lamina.errors import ConversionError
from lamina.interop.torch import lines
from lamina.interop.torch.aliases import Alias
from lamina.interop.torch.autograd import TensorMethods, custom_functions
from lamina.interop.torch.example import Axis, Example
from lamina.interop.torch.program import Program, Reference
from lamina.interop.torch.recorder import Recorder
from lamina.interop.torch.snapshot import Change, Snapshot
from lamina.interop.torch.state import State, take_backward_hooks
from lamina.interop.torch.symbolic import Substitutions, symbolic_sizes
from lamina.interop.torch.values import SYMBOLS, memory_of

_RANDOMNESS = (
    "it draws or seeds random numbers outside PyTorch's operators, which would be fixed at "
    "import; use torch.rand and torch.where"
)
_ITERATORS = (
    types.GeneratorType,
    itertools.count,
    itertools.cycle,
    type(iter([0])),
    type(iter((0,))),
    type(iter(range(1))),
)


@dataclass
class Recording:
    example: Example
    program: Program
    """It reads all of the module's tensors by key, and does not yet make the `updates`."""
    updates: dict[str, tuple[Reference | None, str]] = field(default_factory=dict)
    """For each key that a call changes, the new value and the user's line. The value is None if
    it has another shape or type, or shares its memory with another key's."""
    switched: set[str] = field(default_factory=set)
    """The keys that `eval()` itself changes."""
    unit_axes: set[Axis] = field(default_factory=set)
    narrowed: set[Axis] = field(default_factory=set)
    hooks: list[str] = field(default_factory=list)
    """The lines of the hooks on its backward pass."""
    inspected: dict[str, str] = field(default_factory=dict)
    changes_attributes: bool = False
    epsilon: float = 0
    """That of the coarsest floats that it computes with."""


def refusal(cause: str, line: str) -> ConversionError:
    error = ConversionError(cause)
    error.line = line or lines.current_line()
    return error


def record(
    example: Example, state: State, training: bool, fixed: Collection[Axis] = ()
) -> Recording:
    """`fixed` axes keep the example's extents. The module is left as it was."""
    module = example.module
    with _explaining(module), symbolic_sizes(module), Snapshot(module) as snapshot:
        snapshot.replace(_ITERATORS, lambda _: _Unadvanced())
        torch.rand(())  # so that seeding shows, even with the seed that was last given
        session = _Session(example, state, fixed)
        recording = session.first_call(training)
        if session.has_drawn:
            session.refuse_randomness(training)
        if recording.changes_attributes:
            session.refuse_memory(training)
    return recording


@contextlib.contextmanager
def _explaining(module: torch.nn.Module) -> Iterator[None]:
    """Failures become refusals, and PyTorch does not also print them."""
    log = logging.getLogger("torch")
    level = log.level
    try:
        log.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause = str(error.args[0] if isinstance(error, ConversionError) else error)
        cause = cause.strip().partition("\n")[0]
        if "data-dependent" in cause:
            cause = "it makes a Python value of a tensor, or branches on one; use torch.where"
        line = getattr(error, "line", None) or lines.line_of_error(error)
        raise refusal(f"{type(module).__name__} cannot be recorded: {cause}", line) from error
    finally:
        log.setLevel(level)


@contextlib.contextmanager
def _without_entropy() -> Iterator[None]:
    """A generator that is seeded by the system, as `np.random.default_rng()` is, starts here."""
    source, thread = vars(random)["_urandom"], threading.get_ident()

    def refusing(size: int) -> Any:
        if threading.get_ident() == thread:
            raise ConversionError(_RANDOMNESS)
        return source(size)

    vars(random)["_urandom"] = refusing
    try:
        yield
    finally:
        vars(random)["_urandom"] = source


class _Unadvanced:
    """Stands for an iterator, which could not be put back."""

    def __iter__(self) -> NoReturn:
        raise ConversionError("it advances an iterator, whose value would be fixed at import")

    __next__ = __iter__


class _Session:
    """Calls of a module on fake tensors. The first is the recording, and the others test it."""

    def __init__(self, example: Example, state: State, fixed: Collection[Axis]) -> None:
        self.example, self.module, self.state = example, example.module, state
        self.recorder = recorder = Recorder(self.module, state.keys, example.precision)
        self.inputs = [
            recorder.sizes.fake_input(recorder.fakes, name, x, fixed)
            for name, x in example.tensors.items()
        ]

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        recorder = self.recorder
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            _compiling_state_context(),  # libraries skip their tests of values under an export
            _ignore_backend_decomps(),
            enable_python_dispatcher(),
            recorder.fakes,
            torch._C._AutoDispatchBelowAutograd(),
            recorder,
            TensorMethods(recorder),
            _NonStrictTorchFunctionHandler(),
            Substitutions(),
            custom_functions(recorder),
            _without_entropy(),
        ):
            yield

    def _call(self) -> Any:
        with self._recording():
            tensors = [x.clone() for x in self.inputs]
            return tables.map_leaves(self._result, self.example.call(tensors))

    def _switch(self, training: bool) -> None:
        with self._recording():
            self.module.train(training)

    def _result(self, value: Any) -> Reference:
        if not isinstance(value, (torch.Tensor, int, float, *SYMBOLS)):
            raise ConversionError(f"it returns a {type(value).__name__}, which is no tensor")
        found = self.recorder.read(value, True)
        program = self.recorder.program
        return found if isinstance(found, Reference) else program.call("constant", found)

    def first_call(self, training: bool) -> Recording:
        recorder, program = self.recorder, self.recorder.program
        for index, x in enumerate(self.inputs):
            recorder.bind(x, Alias(program.call("input", index), False))
        hooks, was_training = take_backward_hooks(self.module), self.module.training
        self._switch(training)
        switched = self._updates({})
        for key, (_, line) in switched.items():
            if training or not was_training:
                raise refusal(f"train() changes {key!r}; call it before the import", line)
        before = Snapshot(self.module)
        program.result = self._call()
        program.conditions = recorder.sizes.conditions()
        updates = self._updates(switched)
        self.has_drawn = before.has_drawn()
        changes = [each for each in before.changes() if not self.state.holds(each.place)]
        self._refuse_stray_writes()
        return Recording(
            self.example,
            replace(program, calls=list(program.calls)),
            updates,
            set(switched),
            set(recorder.sizes.unit_axes),
            recorder.sizes.narrowed_to_one(),
            hooks + recorder.hooks,
            dict(recorder.inspected),
            bool(changes),
            recorder.epsilon,
        )

    def _updates(self, known: Mapping[str, Any]) -> dict[str, tuple[Reference | None, str]]:
        """The keys whose values are neither the first nor the `known` ones."""
        recorder, updates = self.recorder, {}
        written = dict(recorder.writes)
        sharers = collections.Counter(map(memory_of, recorder.twins))
        for key, first in self.state.tensors.items():
            now = self.state.current(key)
            if now is first and first not in recorder.twins:
                continue
            value, line = None, lines.line_of_function(self.state.owner(key).forward)
            if isinstance(now, torch.Tensor):
                value, line = (
                    recorder.read(now, False),
                    written.get(recorder.alias(now).memory, line),
                )
                call = recorder.program.calls[value.position]
                if call.target == "parameter" and call.arguments[0] == (self.state.keys[first],):
                    continue
                if key in known and value == known[key][0]:
                    continue
                line = call.line or line
                shape = tuple(map(recorder.sizes.formula, now.shape))
                if (shape, now.dtype) != (first.shape, first.dtype) or sharers[
                    memory_of(first)
                ] > 1:
                    value = None
            updates[key] = value, line
        return updates

    def _refuse_stray_writes(self) -> None:
        written = dict(self.recorder.writes)
        for tensor in self.recorder.twins.keys() - self.state.keys.keys():
            if (line := written.get(self.recorder.alias(tensor).memory)) is not None:
                raise refusal("it writes to a tensor that is not one of its buffers", line)

    def refuse_randomness(self, training: bool) -> None:
        """Another thread may have drawn the numbers, so a further call has to show the line."""
        torch.rand(())
        with lines.watching(Snapshot(self.module).has_drawn) as found:
            self._switch(training)
            self._call()
        if found:
            raise refusal(_RANDOMNESS, found[0])

    def refuse_memory(self, training: bool) -> None:
        """Attributes may hold caches and logs, but nothing that changes what later calls give.

        A cache is left alone by a second call. What that call changes again must never be read.
        """
        recorder, calls = self.recorder, self.recorder.program.calls
        self.state.reinstate()
        before, writes = Snapshot(self.module), len(recorder.writes)
        fakes = [x for x in before.tensors if isinstance(x, FakeTensor)]
        kept = {recorder.alias(x).memory: recorder.read(x, False) for x in fakes}
        for x in recorder.twins:
            kept.pop(recorder.alias(x).memory, None)
        varying = {"input", "parameter"} if training else {"input"}
        recorder.reads = []
        self._failure(training, [])
        rewritten = dict(recorder.writes[writes:])
        for memory, line in {alias.memory: line for alias, line in recorder.reads[::-1]}.items():
            if memory in kept:
                needed = recorder.program.needed([kept[memory]])
                if memory in rewritten or any(calls[each].target in varying for each in needed):
                    raise refusal(
                        "it reads a tensor that an earlier call left in an attribute; keep that "
                        "in a buffer",
                        line,
                    )
        recorder.reads = None
        restless = [each for each in before.changes() if not self.state.holds(each.place)]
        for mode in dict.fromkeys([training, False] if restless else []):
            with Snapshot(self.module):
                error = self._failure(mode, restless)
            if error is not None and self._failure(mode, []) is None:
                names = " or ".join(sorted({repr(place.key) for place, _ in restless}))
                raise refusal(
                    f"it reads {names}, which every call changes and which would be fixed at "
                    "import; keep that in a buffer, and use torch.where",
                    lines.line_of_error(error),
                )

    def _failure(self, training: bool, unreadable: list[Change]) -> Exception | None:
        """What a further call raises, if the `unreadable` places can only be added to."""
        self.state.reinstate()
        for place, _ in unreadable:
            place.put(_WriteOnly())
        try:
            self._switch(training)
            self._call()
        except Exception as error:
            return error
        return None


class _WriteOnly:
    """Stands for a counter or a log. It can be added to, and any other use is an error."""

    def _extend(self, *_: Any) -> "_WriteOnly":
        return self

    def _compare(self, *_: Any) -> NoReturn:
        raise ConversionError("it is read")

    __add__ = __radd__ = __sub__ = append = extend = clear = _extend
    __bool__ = __eq__ = __ne__ = _compare
