"""The native code that runs a plan: the entry point, the walk over its table, and the workers.

Threads share one control block, with a seat for each. For a parallel instruction, the caller that
owns the pool puts the job and a range of its items in every seat. A thread claims an item by
advancing a range, its own first and then the others'. It reads the job only after a claim has
succeeded, and the owner moves on only when every item is reported done, so a late thread is
harmless. A seat is one cache line, because each line that changes cores costs up to 100 ns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np

from lamina.backends.cpu import target
from lamina.backends.cpu.builder.buffers import ABSOLUTE, ARENA, FIRST_ARRAY
from lamina.backends.cpu.codegen.control import Variable, forever, local, loop, when
from lamina.backends.cpu.codegen.language import (
    Index,
    Pointer,
    Value,
    as_value,
    call,
    greatest,
    instruction,
    least,
    literal,
    select,
    statement,
)
from lamina.backends.cpu.execute.interpreter import api
from lamina.ir.dtypes import BOOL, INT


class Code(IntEnum):
    """What an instruction does."""

    SERIAL = 0
    PARALLEL = 1
    PAUSE = 2
    BRANCH_IF = 3
    BRANCH_UNLESS = 4


class Field(IntEnum):
    """The words of an instruction.

    `frame[SLOT] + OFFSET` is its item count, or where its condition lies. A branch tests
    `frame[SLOT]`, and goes `OFFSET` instructions on.
    """

    CODE = 0
    SLOT = 1
    OFFSET = 2
    KERNEL = 3
    OPERANDS = 4


class Header(IntEnum):
    """The words before a table's instructions."""

    POOL = 0
    """The control block, or null if the plan is too small to be worth waking threads for."""
    SCRATCH = 1
    INSTRUCTIONS = 2


LINE = 16
"""Words between fields that different threads write: two cache lines, which travel in pairs."""


class Pool(IntEnum):
    """The words of the control block."""

    THREADS = 0
    OWNED = 1
    NAP = 2
    """A lock that is never free: waiting on it with a timeout is a portable short sleep."""
    SEATS = LINE


class Seat(IntEnum):
    """The words of one thread in the control block."""

    RANGE = 0
    """The next item in the low half, and the end in the high half."""
    UNFINISHED = 1
    ROW = 2
    """The instruction."""
    FRAME = 3
    CIRCLE = 4
    """How many seats may have items to spare."""
    ASLEEP = 5
    LOCK = 6


SPINS = 1 << 14
"""How often a waiting thread looks before it sleeps: most of a millisecond."""


def _observe(word: Pointer) -> Value:
    return Value(instruction(f"load atomic i64, {word} acquire, align 8"), INT)


def publish(word: Pointer, value: Index) -> None:
    statement(f"store atomic {as_value(value)}, {word} release, align 8")


def atomically(operation: str, word: Pointer, value: Index) -> Value:
    """Apply `operation` to `word`, and return what it held."""
    return Value(instruction(f"atomicrmw {operation} {word}, {as_value(value)} acq_rel"), INT)


def _relax() -> None:
    if target.host().is_arm:
        call("llvm.aarch64.isb", "void", literal(15, np.int32))
    else:
        call("llvm.x86.sse2.pause", "void")


def _wait_for(lock: Pointer, microseconds: int) -> None:
    call("PyThread_acquire_lock_timed", "i32", lock, literal(microseconds), literal(0, np.int32))


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    if target.host().is_arm:
        saved = Value(call("llvm.aarch64.get.fpcr", "i64"), INT)
        call("llvm.aarch64.set.fpcr", "void", literal(1 << 24))
        yield
        call("llvm.aarch64.set.fpcr", "void", saved)
    else:
        modes = local(2, np.int32)
        modes[1] = 0x9FC0  # round to nearest, exceptions masked, denormals zero both ways
        call("llvm.x86.sse.stmxcsr", "void", modes)
        call("llvm.x86.sse.ldmxcsr", "void", modes + 1)
        yield
        call("llvm.x86.sse.ldmxcsr", "void", modes)


def _seat(pool: Pointer, thread: Index) -> Pointer:
    return pool + (thread * LINE + int(Pool.SEATS))


def _has_items(packed: Value) -> Value:
    return (packed & 0xFFFFFFFF) < (packed >> 32)


def _run(row: Pointer, frame: Pointer, scratch: Pointer, item: Index) -> None:
    kernel, operands = row.follow(Field.KERNEL), row.follow(Field.OPERANDS)
    statement(f"call void {kernel.text}({operands}, {frame}, {scratch}, {as_value(item)})")


def _drain(seat: Pointer, scratch: Pointer) -> None:
    """Run the items of a seat until none is left to claim."""
    done = Variable(0)
    with when(_has_items(_observe(seat + Seat.RANGE))), forever() as leave_if:
        claim = atomically("add", seat + Seat.RANGE, 1)
        leave_if(~_has_items(claim))
        _run(seat.follow(Seat.ROW, INT), seat.follow(Seat.FRAME), scratch, claim & 0xFFFFFFFF)
        done.value += 1
        leave_if(~_has_items(claim + 1))
    with when(done.value > 0):
        atomically("sub", seat + Seat.UNFINISHED, done.value)


def _share(pool: Pointer, row: Pointer, items: Value, frame: Pointer, scratch: Pointer) -> None:
    shares = least(_observe(pool + Pool.THREADS), items)
    for thread in loop(0, shares):
        seat = _seat(pool, thread)
        first, end = greatest(items * thread // shares, 1), items * (thread + 1) // shares
        seat.point(Seat.ROW, row)
        seat.point(Seat.FRAME, frame)
        seat[Seat.UNFINISHED], seat[Seat.CIRCLE] = end - first, select(items > shares, shares, 0)
        publish(seat + Seat.RANGE, (end << 32) | first)
        asleep = seat + Seat.ASLEEP
        with when(_observe(asleep) > 0), when(atomically("xchg", asleep, 0) > 0):
            call("PyThread_release_lock", "void", seat.follow(Seat.LOCK))
    _run(row, frame, scratch, 0)  # unclaimed: an atomic would wait for the stores above
    for thread in loop(0, shares):
        _drain(_seat(pool, thread), scratch)
    spins = Variable(0)
    for thread in loop(0, shares):
        with forever() as leave_if:
            leave_if(_observe(_seat(pool, thread) + Seat.UNFINISHED).equals(0))
            _relax()
            spins.value += 1
            with when(spins.value > 4 * SPINS):  # the thread that holds an item may need this core
                _wait_for(pool.follow(Pool.NAP), 20)


def walk(table: Pointer, frame: Pointer, scratch: Pointer, start: Value, single: Value) -> Value:
    """Run instructions from `start`, to the end or just a `single` one.

    Returns the number of the next, or the complement of the number of one that paused.
    """
    pool = table.follow(Header.POOL, INT)
    owner = Variable(literal(0, BOOL))
    with when(table[Header.POOL].differs(0)):
        owner.value = atomically("xchg", pool + Pool.OWNED, 1).equals(0)
    counter = Variable(start)
    with forever() as leave_if:
        leave_if(counter.value >= table[Header.INSTRUCTIONS])
        row = table + (counter.value * len(Field) + len(Header))
        code, slot, offset = row[Field.CODE], row[Field.SLOT], row[Field.OFFSET]
        with when(code.equals(Code.PAUSE)), when((frame.follow(slot, BOOL) + offset)[0]):
            counter.value = ~counter.value
            leave_if(literal(1, BOOL))
        with when(code < Code.PAUSE):
            items, shared = frame[slot] + offset, code.equals(Code.PARALLEL) & owner.value
            with when(shared):
                _share(pool, row, items, frame, scratch)
            for item in loop(0, select(shared, 0, items)):
                _run(row, frame, scratch, item)
        taken = code.equals(select(frame[slot].differs(0), Code.BRANCH_IF, Code.BRANCH_UNLESS))
        counter.value += select(taken, offset, 1)
        leave_if(single > 0)
    with when(owner.value):
        publish(pool + Pool.OWNED, 0)
    stopped: Value = counter.value
    return stopped


def run(table: Pointer, frame: Pointer, start: Value, single: Value) -> Value:
    """`walk`, without the GIL, on a frame that holds the addresses of the call's arrays."""
    frame[ABSOLUTE] = 0
    frame.point(ARENA, frame)
    thread = api("PyEval_SaveThread")
    with _denormals_flushed():
        stopped = walk(table, frame, frame.view(np.uint8) + table[Header.SCRATCH], start, single)
    call("PyEval_RestoreThread", "void", thread)
    return stopped


def run_plan() -> None:
    """The built-in function `run_plan(table, arena, start, single, *arrays)`."""
    arguments = Pointer("%arguments", INT)
    table, frame = (api("PyLong_AsVoidPtr", arguments.follow(i)) for i in (0, 1))
    start, single = (
        Value(call("PyLong_AsLongLong", "i64", arguments.follow(i)), INT) for i in (2, 3)
    )
    view, result = local(10, INT), Variable(Pointer("null"))  # a Py_buffer, whose address is first
    with forever() as leave_if:
        for index in loop(4, Value("%count", INT)):
            simple = literal(0, np.int32)
            status = call("PyObject_GetBuffer", "i32", arguments.follow(index), view, simple)
            leave_if(Value(status, simple.dtype) < 0)
            frame[index + (FIRST_ARRAY - 4)] = view[0]
            call("PyBuffer_Release", "void", view)  # the caller's reference keeps the memory
        result.value = api("PyLong_FromLongLong", run(table, frame, start, single))
        leave_if(literal(1, BOOL))
    statement(f"ret {result.value}")


WORKER = "void @{}(ptr %pool, i64 %thread, ptr %scratch)"


def worker() -> None:
    """A thread's whole life: watch its range, help with what appears there, sleep when idle."""
    pool, thread, scratch = Pointer("%pool", INT), Value("%thread", INT), Pointer("%scratch")
    seat, idle = _seat(pool, thread), Variable(0)
    with _denormals_flushed(), forever():
        with when(_has_items(_observe(seat + Seat.RANGE))):
            for line in range(2):  # a loop changes the frame with each step
                (seat.follow(Seat.FRAME, INT) + 8 * line).prefetch(1)
            circle = _observe(seat + Seat.CIRCLE)
            _drain(seat, scratch)
            for turn in loop(1, circle):
                _drain(_seat(pool, (thread + turn) % circle), scratch)
            idle.value = 0
        _relax()
        idle.value += 1
        with when(idle.value > SPINS):
            # Missing a wake-up here costs only time: the others take this thread's items.
            publish(seat + Seat.ASLEEP, 1)
            _wait_for(seat.follow(Seat.LOCK), -1)
            idle.value = 0
    statement("ret void")
