"""An imported module among the rest of Lamina: guards, names, other files and memory."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from production.test_independence import USES, X
from torch import nn

import lamina as lm
from lamina.nn.programs.dependencies import Dependencies
from lamina.nn.record import held_parameters

from .comparison import assert_close, assert_predicts
from .test_fidelity import Net, accumulating, custom_functions, hooked, moving_mean


def dense():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def test_a_call_has_no_guards_to_test():
    assert not Dependencies([lm.from_torch(dense(), X)]).guards


def assert_freed(make, use):
    gc.disable()
    try:
        model = make()
        use(model)
        references = [weakref.ref(held.parameter) for held in held_parameters(model).values()]
        del model
        assert references and not any(reference() for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("make", [dense, lambda: Net(moving_mean), lambda: Net(custom_functions)])
def test_a_dropped_import_is_freed_without_the_cycle_collector(make, use):
    assert_freed(lambda: lm.from_torch(make(), X), USES[use])


@pytest.mark.parametrize("function", [accumulating, hooked])
def test_a_refused_mode_keeps_nothing_alive(function):
    assert_freed(lambda: lm.from_torch(Net(function), X), lambda model: None)


def test_a_state_dict_keeps_the_names_of_columns():
    frame = pd.DataFrame(np.random.default_rng(0).random((8, 3), np.float32), columns=[*"abc"])
    model = lm.from_torch(dense(), X)
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.1))
    trainer.step(frame, frame.to_numpy())
    fresh = lm.from_torch(dense(), X).load_state_dict(model.state_dict())
    np.testing.assert_allclose(fresh(frame[[*"cab"]]), model(frame), atol=1e-6)


def scaled(self, x):
    return x * (len(x) if isinstance(x.shape[0], int) else 4)


def test_a_size_is_an_int_in_a_file_without_a_forward():
    module = Net(scaled)
    assert_predicts(lm.from_torch(module, X), module, torch.randn(7, 3), backend="numpy")
    assert not {"len", "isinstance"} & globals().keys()


def test_keywords_are_paired_by_name():
    class Difference(nn.Module):
        def forward(self, a, b=None, *, scale=1, **others):
            return (a - 2 * b) * scale + others["c"]["u"] - 3 * others["c"]["v"]

    module, (a, b, u, v) = Difference(), torch.randn(4, 2, 3)
    model = lm.from_torch(module, c={"v": v, "u": u}, b=b, scale=2, a=a)
    expected = module(a, b, scale=2, c={"u": u, "v": v})
    assert_close(model(a=a, c={"u": u, "v": v}, b=b), expected)
    with pytest.raises(lm.errors.ShapeError, match="give c, b, a by name"):
        model(a, b, {"u": u, "v": v})
    model = lm.from_torch(module, a, b=b, scale=2, c={"v": v, "u": u})
    assert_close(model(a, b, {"u": u, "v": v}), expected)


def test_the_import_is_a_copy():
    module = Net(lambda self, x: self.body(x) * self.gain, gain=2)
    model, expected = lm.from_torch(module, X), module(torch.tensor(X))
    module.gain = 3
    module.body.weight.data.zero_()
    assert_close(model(X), expected)


@pytest.mark.parametrize("batch_first", [False, True])
def test_an_imported_recurrence_is_not_cut_along_its_time(batch_first):
    module, x = nn.LSTM(3, 3, batch_first=batch_first), np.ones((300, 2, 3), np.float32)
    model = lm.from_torch(module, x[:4]) >> lm.nn.Select(0)
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.1))
    if batch_first:
        loss = ((module(torch.from_numpy(x))[0] - 1) ** 2).mean().item()
        assert trainer.evaluate(x, x)["loss"] == pytest.approx(loss, rel=1e-5)
    else:
        with pytest.raises(lm.LaminaError, match="time-major"):
            trainer.evaluate(x, x)
