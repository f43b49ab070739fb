"""Models neither wait for each other nor outlive their last reference."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lamina as lm
from lamina import nn
from lamina.backends.cpu.codegen import jit
from lamina.ir import parameter
from lamina.nn.record import held_parameters

X = np.ones((4, 3), np.float32)
PATIENCE = 60


def trainer_of(model):
    return lm.Trainer(model, loss=lambda out, y: (out**2).mean(), optimizer=lm.optim.Adam())


def test_a_warm_model_waits_for_no_compilation():
    model = nn.Linear(64) >> nn.ReLU() >> nn.Linear(3)
    trainer = trainer_of(model)
    trainer.step(X, X), model(X)
    nn.Linear(2).build(X).load_state_dict({"bias": [1, 2]}, strict=False)
    with ThreadPoolExecutor(1) as pool, jit.lock:
        with parameter.copying:
            pool.submit(lambda: [model(X) for _ in range(10)]).result(PATIENCE)
        pool.submit(trainer.step, X, X).result(PATIENCE)
    assert model.current_step == 2


def test_unrelated_models_trace_at_the_same_time():
    together = threading.Barrier(2, timeout=PATIENCE)

    def meet(x):
        together.wait()
        return x + 1

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: nn.Identity().map(meet)(X), range(2)))
    np.testing.assert_array_equal(found, [X + 1, X + 1])


@pytest.mark.parametrize("shares", [False, True])
def test_a_numpy_layer_calls_a_model_through_a_thread_pool(shares):
    inner, pool = nn.Linear(3), ThreadPoolExecutor(1)
    detour = nn.NumpyLayer(lambda y: pool.submit(inner, y).result(PATIENCE), lambda y, dy: dy)
    first = inner if shares else nn.Linear(3)
    model = first >> detour
    np.testing.assert_allclose(model(X), inner(first(X)), atol=1e-6)
    trainer = trainer_of(model)
    trainer.step(X, X), trainer.step(X, X)
    assert model.current_step == 2


def test_a_waiting_writer_does_not_block_the_call_that_it_waits_for():
    inner, pool = nn.Linear(3, weight_init=1, bias_init=0).build(X), ThreadPoolExecutor(2)
    loads = []

    def detour(y):
        if loads == [None]:
            loads[0] = pool.submit(inner.load_state_dict, {"weight": np.zeros((3, 3))}, False)
            while len(lm.ir.parameter_lock._queue) < 2:
                pass
        return pool.submit(inner, y).result(PATIENCE)

    model = inner >> nn.NumpyLayer(detour)
    model(X)
    loads.append(None)
    assert (model(X) == 9).all()
    loads[0].result(PATIENCE)
    assert (model(X) == 0).all()


class Own(nn.Layer):
    def __init__(self):
        self.blocks = [nn.Linear(3), nn.BatchNorm()]

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x)) * self.get_parameter("gain", 3)


MODELS = {
    "dense": lambda: nn.Linear(64) >> nn.ReLU() >> nn.Linear(3),
    "own": Own,
    "checked": lambda: nn.Linear(3).map(lambda y: (y > 0) * 1) >> nn.Embedding(2, 2),
    "python": lambda: nn.Linear(3) >> nn.NumpyLayer(np.sin, lambda x, dy: dy * np.cos(x)),
    "recurrent": lambda: nn.Reshape(3, 1) >> nn.RNN(nn.LSTMCell(4)) >> nn.Select(0),
    "convolution": lambda: nn.Reshape(1, 3, 1) >> nn.Conv2d(8, 3, padding=1) >> nn.BatchNorm(),
}
USES = {
    "build": lambda model: model.build(X),
    "call": lambda model: [model(X) for _ in range(6)],
    "backward": lambda model: lm.forward_backward(model, X, model(X)),
    "fit": lambda model: trainer_of(model).fit(X, X, validation=(X, X), progress=False),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", MODELS)
def test_a_dropped_model_is_freed_without_the_cycle_collector(kind, use):
    gc.disable()
    try:
        model = MODELS[kind]()
        USES[use](model)
        references = [weakref.ref(held.parameter) for held in held_parameters(model).values()]
        del model
        assert references and not any(reference() for reference in references)
    finally:
        gc.enable()


def test_serving_and_training_through_pools_at_once():
    inner, pool = nn.Linear(3).build(X), ThreadPoolExecutor(4)
    detour = nn.NumpyLayer(lambda y: y + pool.submit(inner, y).result(PATIENCE), lambda y, dy: dy)
    model = inner >> detour
    trainer, weights = trainer_of(model), model.state_dict()
    jobs = [lambda: trainer.step(X, X), lambda: model(X), lambda: model.load_state_dict(weights)]
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(lambda job: [job() for _ in range(5)], jobs, timeout=PATIENCE))
    assert model.current_step == 5
