"""The ways in which the compiler is varied. None of them may change a result."""

import math
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import lamina as lm
from lamina import backends
from lamina.backends.cpu import compiler, target
from lamina.backends.cpu.builder import calls
from lamina.backends.cpu.execute import plan, threads
from lamina.backends.cpu.kernels.conv.winograd import choice
from lamina.backends.cpu.kernels.gemm import pairs
from lamina.backends.cpu.kernels.gemm.sparse import convolution as sparse
from lamina.backends.cpu.passes import banding, fusion, layout, slicing
from lamina.backends.cpu.selection import products
from lamina.ir import passes

THREADS = (1, 2, 5)


@contextmanager
def replaced(*replacements):
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


def without_passes():
    """Only what a plan cannot do without: each operator as it was traced, in its own kernel."""
    return replaced(
        (backends, "fold_batch_norm", lambda graph: graph),
        (backends, "pool_first", lambda graph: graph),
        (passes, "_simplified", lambda node, inputs: None),
        (passes, "_tiled", lambda total, pieces: total),
        (layout, "_permuted", lambda operator, order: None),
        (layout, "_request", lambda x, order: None),
        (fusion, "INLINED_COST", -1),
        (choice, "SCHEMES", ()),
        (compiler, "slice_chains", lambda graph, target: graph),
        (compiler, "hoist", lambda graph, workspace, assemble: (graph, [])),
    )


def without_widening():
    """For the reference, which computes everything in float64 anyway."""
    return replaced((backends, "keep_precision", lambda graph: graph))


def finely_cut():
    """Small graphs are shared among threads as large ones are."""
    return replaced((calls, "ITEM_CYCLES", 100), (plan, "WAKING_CYCLES", 0))


def on_cores(count):
    """Plans are made as for a machine with this many."""
    return replaced((calls, "_cores", lambda: count))


def many_cores():
    return on_cores(64)


def eager_skipping():
    """Every product skips zeros, as those after a rectifier do."""
    return replaced((products, "density", lambda x: 0.5), (sparse, "cycles", lambda *_: -math.inf))


def eager_pairs():
    """Products of few rows are paired as those of many are."""
    pays = pairs.pays
    return replaced((pairs, "pays", lambda target, rows, *others: pays(target, 4096, *others)))


def eager_slicing():
    """Small chains run in slices, and small batches in bands, as large ones do."""
    begun = slicing._begun
    return replaced(
        (slicing, "_begun", lambda node, target: begun(node, target._replace(level2=0))),
        (slicing, "WEIGHT_BYTES", 0),
        (slicing, "LEAST_QUERIES", 2),
        (slicing, "LEAST_PRODUCTS", 2),
        (slicing, "LEAST_BATCHES", 2),
        (banding, "LEAST_ROWS", 2),
    )


def small_caches():
    """Small graphs are blocked and streamed as large ones are."""
    shrunk = {
        name: description._replace(level1=16 << 10, level2=64 << 10)
        for name, description in target.TARGETS.items()
    }
    return mock.patch.dict(target.TARGETS, shrunk)


def environment(name, checking=True):
    return mock.patch.dict(os.environ, LAMINA_TARGET=name, LAMINA_CHECK=str(int(checking)))


@contextmanager
def on_threads(count):
    chosen = threads.pool.chosen
    lm.set_num_threads(count)
    try:
        with replaced((threads.machine, "available_cores", lambda: count)):
            yield
    finally:
        threads.pool.chosen, threads.pool.ready = chosen, False
