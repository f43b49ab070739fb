"""How many multiply-adds this machine can do, and how many a workload asks of it."""

import numpy as np

import lamina as lm
from benchmarks.race import median_seconds
from benchmarks.workloads import Workload
from lamina.backends.cpu import target
from lamina.backends.cpu.builder.buffers import FIRST_ARRAY, Strided
from lamina.backends.cpu.builder.calls import Builder
from lamina.backends.cpu.codegen.control import Variable, loop
from lamina.backends.cpu.codegen.language import fma
from lamina.backends.cpu.execute.plan import Plan, Preparations
from lamina.backends.cpu.execute.template import Template
from lamina.backends.cpu.execute.workspace import Workspace

CHAINS, STEPS, ITEMS = 12, 200_000, 256


def multiply_add(item, memory) -> None:
    factor, sums = memory.load(), [Variable((memory + chain).load()) for chain in range(CHAINS)]
    for _ in loop(0, STEPS):
        for total in sums:
            total.value = fma(factor, factor, total.value)
    memory.store(sum((total.value for total in sums), factor))


def peak_flops() -> float:
    """Of independent vector multiply-adds on registers, on all threads."""
    builder = Builder(target.current(), (), FIRST_ARRAY)
    memory = Strided.empty((64,), np.dtype(np.float32)).address
    builder.launch(multiply_add, "multiply-add", ITEMS, CHAINS * STEPS * ITEMS, memory=memory)
    plan = Plan(Template(builder.entries, builder.slots, []), Preparations(), Workspace())
    seconds = min(median_seconds(plan) for _ in range(3))
    return 2 * builder.target.lanes * CHAINS * STEPS * ITEMS / seconds


def executed_flops(workload: Workload) -> float:
    """Those of Lamina's products, which for Winograd are fewer than the definition's."""
    model, x, _ = workload.build()
    kernels = lm.explain(model, x, backward=workload.trains).kernels
    return sum(kernel.flops for kernel in kernels) * (workload.fill or 1)
