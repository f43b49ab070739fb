"""The walker: generated code that interprets a plan's table, and the workers that help it.

    table                            pool: one work queue for each thread
    +---------------------------+
    | header                    |    queue 0       queue 1       queue 2
    | CALL      kernel, 1 item  |    (caller)      (worker)      (worker)
    | CALL      kernel, 9 items | -> items 0..2    items 3..5    items 6..8
    | BRANCH    back by 2       |        |             ^
    | PAUSE     return to Python|        +-- steals ---+  once its own queue is empty
    | operands  (slot, offset)  |
    +---------------------------+    an operand's value is frame[slot] + offset

For a call of several items, the caller that owns the pool gives each queue a range of the items. A
thread claims an item by atomically advancing a range. It reads the instruction only after a claim
has succeeded, and the caller moves on only when every item is reported done, so a late thread is
harmless. A queue fits one cache line, because moving a line between cores costs up to 100 ns.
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
from lamina.backends.cpu.execute.cpython import api, buffer_address
from lamina.ir.dtypes import BOOL, INT


class Code(IntEnum):
    """What an instruction does."""

    CALL = 0
    PAUSE = 1
    BRANCH_IF = 2
    BRANCH_UNLESS = 3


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
"""Words between fields that different threads write. Processors fetch cache lines in pairs."""


class Pool(IntEnum):
    """The words of the control block."""

    THREADS = 0
    OWNED = 1
    SLEEP_LOCK = 2
    """A lock that is never free: waiting on it with a timeout is a portable short sleep."""
    QUEUES = LINE


class Queue(IntEnum):
    """The words of one thread's work queue in the control block."""

    RANGE = 0
    """The next item in the low half, and the end in the high half."""
    UNFINISHED = 1
    INSTRUCTION = 2
    FRAME = 3
    VICTIMS = 4
    """How many queues to try stealing from. Zero if each got at most one item."""
    ASLEEP = 5
    LOCK = 6


SPINS = 1 << 14
"""How often a waiting thread polls before it sleeps. That takes most of a millisecond."""


def _load_acquire(word: Pointer) -> Value:
    return Value(instruction(f"load atomic i64, {word} acquire, align 8"), INT)


def store_release(word: Pointer, value: Index) -> None:
    statement(f"store atomic {as_value(value)}, {word} release, align 8")


def atomically(operation: str, word: Pointer, value: Index) -> Value:
    """Apply `operation` to `word`, and return what it held."""
    return Value(instruction(f"atomicrmw {operation} {word}, {as_value(value)} acq_rel"), INT)


def _spin_hint() -> None:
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


def _queue(pool: Pointer, thread: Index) -> Pointer:
    return pool + (thread * LINE + int(Pool.QUEUES))


def _has_items(packed: Value) -> Value:
    return (packed & 0xFFFFFFFF) < (packed >> 32)


def _run(entry: Pointer, frame: Pointer, scratch: Pointer, item: Index) -> None:
    kernel, operands = entry.follow(Field.KERNEL), entry.follow(Field.OPERANDS)
    statement(f"call void {kernel.text}({operands}, {frame}, {scratch}, {as_value(item)})")


def _drain(queue: Pointer, scratch: Pointer) -> None:
    """Run the items of a queue until none is left to claim."""
    done = Variable(0)
    with when(_has_items(_load_acquire(queue + Queue.RANGE))), forever() as leave_if:
        claim = atomically("add", queue + Queue.RANGE, 1)
        leave_if(~_has_items(claim))
        _run(
            queue.follow(Queue.INSTRUCTION, INT),
            queue.follow(Queue.FRAME),
            scratch,
            claim & 0xFFFFFFFF,
        )
        done.value += 1
        leave_if(~_has_items(claim + 1))
    with when(done.value > 0):
        atomically("sub", queue + Queue.UNFINISHED, done.value)


def _run_parallel(
    pool: Pointer, entry: Pointer, items: Value, frame: Pointer, scratch: Pointer
) -> None:
    """Run the items of one instruction on all threads, and wait until they are done."""
    threads = least(_load_acquire(pool + Pool.THREADS), items)
    for thread in loop(0, threads):
        queue = _queue(pool, thread)
        first, end = greatest(items * thread // threads, 1), items * (thread + 1) // threads
        queue.point(Queue.INSTRUCTION, entry)
        queue.point(Queue.FRAME, frame)
        queue[Queue.UNFINISHED], queue[Queue.VICTIMS] = (
            end - first,
            select(items > threads, threads, 0),
        )
        store_release(queue + Queue.RANGE, (end << 32) | first)
        asleep = queue + Queue.ASLEEP
        with when(_load_acquire(asleep) > 0), when(atomically("xchg", asleep, 0) > 0):
            call("PyThread_release_lock", "void", queue.follow(Queue.LOCK))
    _run(entry, frame, scratch, 0)  # in no queue: claiming it would wait for the stores above
    for thread in loop(0, threads):
        _drain(_queue(pool, thread), scratch)
    spins = Variable(0)
    for thread in loop(0, threads):
        with forever() as leave_if:
            leave_if(_load_acquire(_queue(pool, thread) + Queue.UNFINISHED).equals(0))
            _spin_hint()
            spins.value += 1
            with when(spins.value > 4 * SPINS):  # the thread that holds an item may need this core
                _wait_for(pool.follow(Pool.SLEEP_LOCK), 20)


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
        entry = table + (counter.value * len(Field) + len(Header))
        code, slot, offset = entry[Field.CODE], entry[Field.SLOT], entry[Field.OFFSET]
        with when(code.equals(Code.PAUSE)), when((frame.follow(slot, BOOL) + offset)[0]):
            counter.value = ~counter.value
            leave_if(literal(1, BOOL))
        with when(code.equals(Code.CALL)):
            items = frame[slot] + offset
            shared = (items > 1) & owner.value
            with when(shared):
                _run_parallel(pool, entry, items, frame, scratch)
            for item in loop(0, select(shared, 0, items)):
                _run(entry, frame, scratch, item)
        taken = code.equals(select(frame[slot].differs(0), Code.BRANCH_IF, Code.BRANCH_UNLESS))
        counter.value += select(taken, offset, 1)
        leave_if(single > 0)
    with when(owner.value):
        store_release(pool + Pool.OWNED, 0)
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
    result = Variable(Pointer("null"))
    with forever() as leave_if:
        for index in loop(4, Value("%count", INT)):
            frame[index + (FIRST_ARRAY - 4)] = buffer_address(arguments.follow(index), leave_if)
        result.value = api("PyLong_FromLongLong", run(table, frame, start, single))
        leave_if(literal(1, BOOL))
    statement(f"ret {result.value}")


WORKER = "void @{}(ptr %pool, i64 %thread, ptr %scratch)"


def worker() -> None:
    """A worker's main loop: poll its queue, drain it, steal from the others, and sleep if idle."""
    pool, thread, scratch = Pointer("%pool", INT), Value("%thread", INT), Pointer("%scratch")
    queue, idle = _queue(pool, thread), Variable(0)
    with _denormals_flushed(), forever():
        with when(_has_items(_load_acquire(queue + Queue.RANGE))):
            for line in range(2):  # the caller rewrites the frame at each step of a loop
                (queue.follow(Queue.FRAME, INT) + 8 * line).prefetch(1)
            victims = _load_acquire(queue + Queue.VICTIMS)
            _drain(queue, scratch)
            for distance in loop(1, victims):
                _drain(_queue(pool, (thread + distance) % victims), scratch)
            idle.value = 0
        _spin_hint()
        idle.value += 1
        with when(idle.value > SPINS):
            # Missing a wake-up here costs only time: the others take this thread's items.
            store_release(queue + Queue.ASLEEP, 1)
            _wait_for(queue.follow(Queue.LOCK), -1)
            idle.value = 0
    statement("ret void")
