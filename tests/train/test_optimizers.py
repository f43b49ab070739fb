"""Steps against PyTorch, and what a step does when something is wrong."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nn.comparison import assert_close, normal
from torch.optim import lr_scheduler as schedulers

import lamina as lm
from lamina import nn

X, LABELS = normal(8, 6), np.arange(8) % 3


def network():
    return (nn.Linear(4, bias=False) >> nn.BatchNorm() >> nn.Tanh() >> nn.Linear(3)).build(X)


def twin_of(model, *layers):
    layers = layers or [
        *(torch.nn.Linear(6, 4, bias=False), torch.nn.BatchNorm1d(4)),
        *(torch.nn.Tanh(), torch.nn.Linear(4, 3)),
    ]
    twin = torch.nn.Sequential(*layers)
    twin.load_state_dict({key: torch.tensor(value) for key, value in model.state_dict().items()})
    return twin


def trainer_of(model, optimizer, **options):
    return lm.Trainer(model, loss=lm.losses.cross_entropy, optimizer=optimizer, **options)


def step_both(trainer, twin, optimizer, steps, shape=X.shape, before=None, after=None):
    for seed in range(steps):
        x = normal(*shape, seed=seed)
        optimizer.zero_grad()
        loss = F.cross_entropy(twin(torch.tensor(x)), torch.tensor(LABELS))
        loss.backward()
        before and before()
        optimizer.step()
        after and after()
        found = trainer.step(x, LABELS)
        assert type(found) is float and found == pytest.approx(loss.item(), rel=1e-4)
    state = trainer.model.state_dict()
    assert_close(state, {key: twin.state_dict()[key].numpy() for key in state}, 1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.05, "momentum": 0.9}),
        ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"lr": 0.01}),
        ("Adam", {"lr": 0.01, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
        ("AdamW", {"lr": 0.01}),
        ("AdamW", {"lr": 0.01, "betas": (0.9, 0.8), "weight_decay": 0.5}),
        ("RMSprop", {}),
        ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2, "weight_decay": 0.1}),
        ("Adadelta", {}),
        ("Adadelta", {"lr": 0.5, "rho": 0.8, "eps": 1e-3, "weight_decay": 0.1}),
    ],
    ids=str,
)
def test_twenty_steps_follow_pytorch(name, options):
    trainer = trainer_of(network(), getattr(lm.optim, name)(**options))
    twin = twin_of(trainer.model)
    step_both(trainer, twin, getattr(torch.optim, name)(twin.parameters(), **options), 20)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_a_convolutional_network_follows_pytorch(name):
    features = nn.Conv2d(4, 3, padding=1, bias=False) >> nn.BatchNorm() >> nn.ReLU()
    model, x = features >> nn.MaxPool(2) >> nn.Flatten() >> nn.Linear(3), normal(8, 2, 4, 4)
    model(x)  # what this call prepares must not outlive the steps
    twin = twin_of(
        model,
        *(torch.nn.Conv2d(2, 4, 3, padding=1, bias=False), torch.nn.BatchNorm2d(4)),
        *(torch.nn.ReLU(), torch.nn.MaxPool2d(2), torch.nn.Flatten(), torch.nn.Linear(16, 3)),
    )
    trainer = trainer_of(model, getattr(lm.optim, name)(0.01))
    step_both(trainer, twin, getattr(torch.optim, name)(twin.parameters(), 0.01), 20, x.shape)
    assert_close(model(x), twin.eval()(torch.tensor(x)).detach().numpy(), 1e-4)


def test_assigned_options_act_on_the_next_step_and_lr_needs_no_trace():
    traces = []
    trainer = trainer_of(network(), lm.optim.SGD(0.1, momentum=0.9))
    trainer.loss = lambda *pair: traces.append(pair) or lm.losses.cross_entropy(*pair)
    twin = twin_of(trainer.model)
    theirs = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    for option, value, count in [("lr", 0.1, 1), ("lr", 0.01, 1), ("momentum", 0.5, 2)]:
        setattr(trainer.optimizer, option, value)
        theirs.param_groups[0][option] = value
        step_both(trainer, twin, theirs, 2)
        assert len(traces) == count


def test_frozen_parameters_and_their_optimiser_state_wait():
    trainer = trainer_of(network(), lm.optim.Adam(0.01, weight_decay=0.1))
    model, twin = trainer.model, twin_of(trainer.model)
    theirs = torch.optim.Adam(twin.parameters(), 0.01, weight_decay=0.1)
    step_both(trainer, twin, theirs, 3)
    before = model.freeze("0", "1")[:2].state_dict()
    twin[:2].requires_grad_(False).eval()
    step_both(trainer, twin, theirs, 3)
    np.testing.assert_equal(model[:2].state_dict(), before)
    model.unfreeze()
    twin.requires_grad_(True).train()
    step_both(trainer, twin, theirs, 3)


def slope_trainer(optimizer, **options):
    """The loss is the one weight itself, so its gradient is 1."""
    model = nn.Linear(1, bias=False, weight_init=2, **options)
    return lm.Trainer(model, loss=lambda output, _: output.mean(), optimizer=optimizer)


ONE = np.ones((1, 1), np.float32)


def warm_then_cosine(optimizer):
    rising = schedulers.LinearLR(optimizer, 0.25, total_iters=3)
    falling = schedulers.CosineAnnealingLR(optimizer, 16)
    return schedulers.SequentialLR(optimizer, [rising, falling], [4])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lm.schedules.Step(0.1, 0.5, every=6), lambda o: schedulers.StepLR(o, 6, 0.5)),
        (lm.schedules.Exponential(0.1, 0.9), lambda o: schedulers.ExponentialLR(o, 0.9)),
        (
            lm.schedules.Polynomial(0.1, 15, power=0.5),
            lambda o: schedulers.PolynomialLR(o, 15, 0.5),
        ),
        (
            lm.schedules.Cosine(0.1, 20, end=0.01),
            lambda o: schedulers.CosineAnnealingLR(o, 20, 0.01),
        ),
        (lm.schedules.WarmUp(lm.schedules.Cosine(0.1, 16), 4), warm_then_cosine),
    ],
)
def test_schedules_follow_pytorch(ours, theirs):
    trainer = trainer_of(network(), lm.optim.SGD(ours))
    twin = twin_of(trainer.model)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    scheduler = theirs(optimizer)
    step_both(trainer, twin, optimizer, 20, after=scheduler.step)
    assert trainer.learning_rate == ours(20) == pytest.approx(scheduler.get_last_lr()[0], abs=1e-7)


def test_plateau_follows_pytorch():
    ours = lm.schedules.Plateau(1, 0.5, patience=2, threshold=0.01, end=0.01)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    theirs = schedulers.ReduceLROnPlateau(optimizer, "min", 0.5, 2, 0.01, min_lr=0.01)
    for value in 9 + normal(40) - np.minimum(np.arange(40), 15) / 3:
        ours.observe(value), theirs.step(value)
        assert ours(0) == pytest.approx(theirs.get_last_lr()[0])
    assert ours(0) < 0.1


def test_a_schedule_counts_steps_from_zero():
    trainer = slope_trainer(lm.optim.SGD(lambda step: 0.5**step))
    assert [trainer.step(ONE, ONE) for _ in range(4)] == [2, 1, 0.5, 0.25]


def test_a_schedule_that_turns_negative_is_an_error():
    trainer = slope_trainer(lm.optim.SGD(lambda step: 1 - step))
    assert [trainer.step(ONE, ONE) for _ in range(2)] == [2, 1]
    with pytest.raises(lm.LaminaError, match="learning rate -1"):
        trainer.step(ONE, ONE)
    assert trainer.model.state_dict() == {"weight": 1}


def test_regularisers_and_scales_enter_a_step_but_not_evaluate():
    trainer = slope_trainer(lm.optim.SGD(0.25), weight_regularizer=lm.L1L2(l1=1, l2=3))
    trainer.model.scale_gradients(0.5)
    assert trainer.step(ONE, ONE) == 2 + 2 + 6
    assert trainer.evaluate(ONE, ONE) == {"loss": 2 - 0.25 * 0.5 * (1 + 1 + 6)}


def test_an_optimiser_of_ones_own():
    class Adagrad(lm.optim.Optimizer):
        def init(self, param):
            return np.zeros_like(param)

        def update(self, param, grad, state, lr, step):
            state = state + grad * grad
            return param - lr / step * grad / (np.sqrt(state) + 1e-10), state

    trainer = trainer_of(network(), Adagrad(0.1))
    twin = twin_of(trainer.model)
    step_both(trainer, twin, torch.optim.Adagrad(twin.parameters(), 0.1, lr_decay=1), 5)


def changed(array, value):
    array = array.astype(np.result_type(array, value))
    array[5] = value
    return array


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (changed(X, np.nan), LABELS, FloatingPointError, "not finite"),
        (changed(X, np.inf), LABELS, FloatingPointError, "not finite"),
        (changed(X, 1e30), LABELS, FloatingPointError, "not finite"),  # only the variance overflows
        (X, changed(LABELS, 3), IndexError, r"label 3 at \[5\]"),
        (X, changed(LABELS, -1), IndexError, r"label -1 at \[5\]"),
        (X, changed(LABELS, 0.5), ValueError, r"label 0.5 at \[5\]"),
        (X, changed(LABELS, np.nan), ValueError, r"label nan at \[5\]"),
        (X, LABELS[:, None], ValueError, r"y has shape \(8, 1\)"),
        (X[:, :5], LABELS, ValueError, "Linear at '0'"),
        (X[:0], LABELS[:0], ValueError, "the batch is empty"),
    ],
)
def test_a_failed_step_leaves_no_trace(x, y, error, message):
    trainer = trainer_of(network() >> nn.Dropout(0.25), lm.optim.Adam(0.01))
    trainer.step(X, LABELS)
    spared = copy.deepcopy(trainer)
    with pytest.raises(error, match=message) as raised:
        trainer.step(x, y)
    assert isinstance(raised.value, lm.LaminaError) and trainer.model.current_step == 1
    assert trainer.step(X, LABELS) == spared.step(X, LABELS)
    np.testing.assert_equal(trainer.model.state_dict(), spared.model.state_dict())


def test_a_non_finite_gradient_of_a_finite_loss_is_an_error():
    trainer = slope_trainer(lm.optim.SGD(0.1))
    trainer.loss = lambda output, _: np.sqrt(output - 2).mean()
    with pytest.raises(FloatingPointError):
        trainer.step(ONE, ONE)
    assert trainer.model.state_dict() == {"weight": 2}


class Reckless(lm.optim.Adam):
    def update(self, param, grad, state, lr, step):
        return param / (grad - grad), state


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize(
    ("optimizer", "slope", "weight"),
    [
        (lm.optim.SGD(1e30), 1e10, 1),  # the change
        (lm.optim.SGD(1e30), -1e8, 3e38),  # only the sum
        (lm.optim.SGD(0, momentum=0.9, weight_decay=2), 1, 3e38),  # only the velocity
        (lm.optim.Adam(), 1e25, 1),  # only the square
        (lm.optim.Adam(3e38), -1, 3e38),
        (lm.optim.Adam(eps=0), 0, 1),
        (lm.optim.AdamW(1, weight_decay=10), 1, 3e38),
        (lm.optim.RMSprop(), 1e25, 1),
        (Reckless(), 1, 1),
    ],
)
def test_an_update_that_overflows_changes_nothing(optimizer, slope, weight, is_split):
    model = nn.Linear(1, bias=False, weight_init=weight)

    def loss(output, slope):  # zero, with that slope
        return ((output - lm.ops.stop_gradient(output)) * slope).sum()

    trainer, batch = lm.Trainer(model, loss=loss, optimizer=optimizer), (ONE, slope * ONE)
    with pytest.raises(FloatingPointError, match="the step changed nothing"):
        trainer.step_over([batch]) if is_split else trainer.step(*batch)
    assert model.state_dict() == {"weight": np.float32(weight)} and model.current_step == 0


def test_a_huge_gradient_that_does_no_harm_is_taken():
    trainer = slope_trainer(lm.optim.Adam(0.5))
    trainer.step(1e18 * ONE, ONE)
    assert trainer.model.state_dict()["weight"] == pytest.approx(1.5)


def test_debug_names_the_update_that_overflows():
    with lm.debug(), pytest.raises(FloatingPointError, match=r"SGD on 'weight': .* update pass"):
        slope_trainer(lm.optim.SGD(1e30)).step(1e10 * ONE, ONE)


def test_clipping_and_lr_scale_follow_pytorch():
    options = {"clip_value": 0.1, "clip_norm": 0.3, "lr_scale": {"": 0.5, "3": 2, "3.bias": 0}}
    trainer = trainer_of(network(), lm.optim.SGD(0.1, momentum=0.9), **options)
    twin = twin_of(trainer.model)
    rates = [(twin[:2].parameters(), 0.05), ([twin[3].weight], 0.2), ([twin[3].bias], 0)]
    theirs = torch.optim.SGD([{"params": some, "lr": lr} for some, lr in rates], momentum=0.9)

    def clip():
        torch.nn.utils.clip_grad_value_(twin.parameters(), 0.1)
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.3)

    step_both(trainer, twin, theirs, 20, before=clip)


def test_clipping_tames_a_huge_gradient_but_hides_no_infinite_one():
    model = nn.Linear(1, bias=False, weight_init=2)
    options = {"loss": lambda output, _: output.mean(), "optimizer": lm.optim.SGD(1)}
    lm.Trainer(model, clip_norm=2, **options).step(1e30 * ONE, ONE)
    assert model.state_dict()["weight"] == pytest.approx(0, abs=1e-6)
    options["loss"] = lambda output, _: np.sqrt(output - lm.ops.stop_gradient(output)).mean()
    with pytest.raises(FloatingPointError):
        lm.Trainer(model, clip_value=1, **options).step(ONE, ONE)


def test_train_updates_only_the_layers_named():
    maker, judge = nn.Linear(6) >> nn.Tanh(), network()
    trainer = trainer_of((maker >> judge).build(X), lm.optim.SGD(0.1), train=maker)
    before = judge.state_dict()
    _, _, grads = lm.forward_backward(copy.deepcopy(trainer.model), X, np.ones((8, 3)))
    expected = {key: value - 0.1 * grads[key] for key, value in maker.state_dict().items()}
    trainer.loss = lambda output, _: output.sum()
    trainer.step(X, LABELS)
    assert_close(maker.state_dict(), expected)
    np.testing.assert_equal(judge.state_dict(), before)


def test_a_pickled_trainer_carries_on():
    trainer = trainer_of(network(), lm.optim.Adam(0.01))
    trainer.step(X, LABELS)
    restored = pickle.loads(pickle.dumps(trainer))
    for _ in range(3):
        assert restored.step(X, LABELS) == trainer.step(X, LABELS)


def test_a_step_reads_any_layout():
    trainer = trainer_of(network(), lm.optim.SGD(0))
    expected = trainer.step(X, LABELS)
    assert trainer.step(np.asfortranarray(X), LABELS.repeat(2)[::2]) == expected
    assert trainer.step(X.tolist(), LABELS.tolist()) == expected
    assert trainer.step(np.float64(X), LABELS.astype(np.uint8)) == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lm.optim.SGD(-1), "lr must be"),
        (lambda: lm.optim.SGD(0.1, nesterov=True), "needs a momentum"),
        (lambda: lm.optim.Adam(betas=(0.9, 1)), "betas must be"),
        (lambda: lm.optim.RMSprop(alpha=2), "alpha must be"),
        (lambda: lm.schedules.Step(0.1, 0, every=1), "factor must be"),
        (lambda: lm.schedules.Cosine(0.1, 0), "steps must be"),
        (lambda: trainer_of(network(), lm.optim.Adam(), clip_norm=0), "erase every gradient"),
        (lambda: trainer_of(network(), lm.optim.Adam(), train=nn.Linear(2)), "the model lacks"),
        (
            lambda: trainer_of(network(), lm.optim.Adam(), lr_scale={"7": 1}).step(X, LABELS),
            "no key starts with '7'",
        ),
        (lambda: trainer_of(network(), lm.optim.Adam), "optimizer must be"),
        (lambda: lm.Trainer(network(), loss="mse", optimizer=lm.optim.Adam()), "loss must be"),
        (lambda: trainer_of(network(), lm.optim.Adam(), metrics=[F.mse_loss]), "a traced function"),
        (lambda: lm.losses.cross_entropy(label_smoothing=0.1), "functools.partial"),
        (lambda: slope_trainer(lm.optim.Optimizer(1)).step(ONE, ONE), "has no update"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(lm.LaminaError, match=message):
        make()
