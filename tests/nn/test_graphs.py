"""From layers to the IR and back."""

import dataclasses
import pickle

import pytest

import lamina as lm
from lamina import ir, nn

from .comparison import assert_close, normal, randomized

X = normal(2, 2, 4, 4)
DY = normal(2, 3)


def network():
    features = nn.Conv2d(4, 3, padding=1) >> nn.BatchNorm() >> nn.ReLU() >> nn.MaxPool(2)
    return randomized(features >> nn.Flatten() >> nn.Linear(3) >> nn.Softmax(), X)


def test_a_trace_keeps_operators_whole_and_prints():
    graph = lm.trace(network(), X)
    names = [node.operator.name for node in graph.nodes if node.inputs]
    spatial = ["SpatialConvolution", "SpatialBatchNormalization", "ReLU", "SpatialMaxPooling"]
    assert names == [*spatial, "Flatten", "Linear", "SoftMax"]
    assert repr(lm.trace(nn.ReLU() >> nn.Softmax(0), DY)).splitlines() == [
        "%0: float32[2, 3] = Input()",
        "%1: float32[2, 3] = ReLU(%0)  # ReLU at '0'",
        "%2: float32[2, 3] = SoftMax[axis=0](%1)  # Softmax at '1'",
        "return %2",
    ]


def test_operators_are_frozen_values():
    operator = ir.SpatialMaxPooling([2, 3])
    assert isinstance(operator, ir.Operator) and {operator} == {ir.SpatialMaxPooling((2, 3))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        operator.window = 3


def test_a_graph_layer_shares_weights_and_follows_shape_and_mode():
    model = network().freeze("0.bias").scale_gradients(2, 3)
    replay = nn.GraphLayer(lm.trace(model, X))
    assert_close(replay(X[:1]), model(X[:1]))
    twin = pickle.loads(pickle.dumps(replay))
    assert_close(lm.forward_backward(twin, X, DY), lm.forward_backward(model, X, DY))
    assert_close([twin.state_dict(), replay.state_dict()], [model.state_dict()] * 2)
    assert_close(replay(X), model(X))


def test_a_graph_of_user_code_holds_only_where_it_was_traced():
    class Moody(nn.Layer):
        def forward(self, x):
            return x / len(x) if self.mode.is_training else x

    replay = nn.GraphLayer(lm.trace(Moody(), DY, mode=lm.Mode.TRAINING))
    assert_close(replay(DY, mode=lm.Mode.TRAINING), DY / 2)
    with pytest.raises(lm.LaminaError, match=r"Moody read self\.mode"):
        replay(DY)
    with pytest.raises(lm.LaminaError, match=r"only for shape \(2, 3\), not \(1, 3\)"):
        replay(DY[:1], mode=lm.Mode.TRAINING)


def test_wiring_by_hand_with_named_inputs_and_a_layer():
    a, b = ir.Input((2, 3))(), ir.Input((2, 3))()
    head, weight = nn.Linear(2), normal(3, 3)
    mixed = ir.CAddTable()(ir.Linear()(a, ir.Parameter(weight)), ir.Identity()(b))
    layer = nn.GraphLayer(ir.Graph({"a": a, "b": b}, head(mixed)))
    assert_close(layer(b=2 * DY, a=DY), head(DY @ weight.T + 2 * DY))
    assert list(layer.state_dict()) == ["parameter_0", "parameter_1", "bias_2"]
    with pytest.raises(lm.LaminaError, match="the graph takes"):
        layer(DY, DY)
    with pytest.raises(lm.LaminaError, match=r"all of its ir\.Input tensors"):
        nn.GraphLayer(ir.Graph(a, mixed))


class Formula(ir.ConvertBase):
    def __init__(self):
        self.converted = 0

    def can_convert(self, node):
        return isinstance(node.operator, ir.Input | ir.ReLU | ir.ConcatTable | ir.CAddTable)

    def convert_node(self, node, inputs):
        self.converted += 1
        if isinstance(node.operator, ir.ConcatTable):
            return inputs
        return [f"{node.operator.name}({', '.join(inputs)})"]


def test_convert_base_keeps_the_order_of_inputs():
    graph = lm.trace((nn.ReLU() >> nn.ReLU()) + nn.ReLU() >> nn.Add(), DY)
    assert Formula().convert(graph)[graph.result] == "CAddTable(ReLU(ReLU(Input())), ReLU(Input()))"


def test_convert_base_names_all_it_lacks_before_it_starts():
    converter = Formula()
    with pytest.raises(NotImplementedError, match=r"(?s)Tanh at '1'.*Softmax 'end' at '2'"):
        converter.convert(lm.trace(nn.ReLU() >> nn.Tanh() >> nn.Softmax(name="end"), DY))
    assert converter.converted == 0
