"""The verifier notices each kind of broken pass, and any pass's graph can be printed."""

from dataclasses import replace

import numpy as np
import pytest
from fuzz import settings

import lamina as lm
from lamina import nn
from lamina.errors import ArgumentError, StateError
from lamina.ir import pipeline
from lamina.ir.graph import Graph
from lamina.ir.primitives.leaves import Input
from lamina.ir.primitives.matmul import MatMul
from lamina.ir.recurrence.loops import Loop

X = np.ones((2, 3), np.float32)


def at_products(change):
    def rule(node, inputs):
        return change(node, *inputs) if isinstance(node.operator, MatMul) else None

    return lambda graph, *_: graph.rewrite(rule)


@pytest.mark.parametrize("mode", ["1", "graphs"])
@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (
            at_products(lambda node, a, b: node.on([a[:1], b])),
            r"MatMul in .*Linear.* holds float32\[2, 4\], but its inputs give float32\[1, 4\]",
        ),
        (at_products(lambda node, a, b: node.on([a.T, b])), "Linear.* does not take its inputs"),
        (at_products(lambda node, a, b: Input((2, 4))()), "not among the graph's inputs"),
        (lambda graph: graph.replacing(graph.result.T, []), r"output float32\[4, 2\], which was"),
        (lambda graph: graph.replacing([], []), "other outputs"),
        (lambda graph: Graph([Input((5,))(), *graph.inputs], graph.result), "the inputs are"),
    ],
)
def test_a_broken_pass_is_named(broken, message, mode, monkeypatch):
    monkeypatch.setenv("LAMINA_CHECK", mode)
    with (
        settings.with_pass("random-key", broken),
        pytest.raises(StateError, match=f"after the pass 'random-key', .*{message}"),
    ):
        (nn.Linear(4) >> nn.ReLU())(X)


def test_the_bodies_of_loops_are_verified():
    def rule(node, inputs):
        if not isinstance(node.operator, Loop) or not node.operator.body.carries:
            return None
        body = node.operator.body
        stale = body.updates[0].node.on([x[:1] for x in body.updates[0].node.inputs])
        loop = replace(node.operator, body=replace(body, updates=[stale, *body.updates[1:]]))
        return loop(*node.arguments(inputs))

    with (
        settings.with_pass("random-key", lambda graph: graph.rewrite(rule)),
        pytest.raises(StateError, match="but its inputs give"),
    ):
        nn.RNN(nn.RNNCell(4))(np.ones((2, 5, 3), np.float32))


def test_the_verifier_is_off_by_default(monkeypatch):
    monkeypatch.delenv("LAMINA_CHECK")
    monkeypatch.delattr(pipeline, "Verifier")
    assert nn.ReLU()(X).tolist() == X.tolist()


def test_printing(monkeypatch, capsys):
    def printed(names):
        monkeypatch.setenv("LAMINA_PRINT_AFTER", names)
        lm.explain(nn.Linear(4), X)
        parts = capsys.readouterr().err.split("# after ")[1:]
        return dict(part.split("\n", 1) for part in parts)

    graphs = printed("expand-all, select")
    assert list(graphs) == ["expand-all", "select"]
    assert "MatMul" in graphs["expand-all"] and "MatMul" not in graphs["select"]
    lists = [getattr(owner, name) for owner, name in settings.PASS_LISTS]
    assert printed("all").keys() == {each.name for passes in lists for each in passes}
    assert not printed("")
    with pytest.raises(ArgumentError, match=r"takes all, .*layout.*, not 'layuot'"):
        printed("layuot")
