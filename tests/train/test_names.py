"""Named data is paired by name: columns, rows, keys and classes."""

import collections
import copy
import pickle
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from PIL import Image

import lamina as lm
from lamina import nn
from lamina.errors import ArgumentError, NonFiniteError, ShapeError

PEOPLE = pd.DataFrame({"age": [1.0, 2.0, 3.0, 4.0], "income": [10.0, 20.0, 30.0, 40.0]})
SWAPPED = PEOPLE[["income", "age"]]
AGES = PEOPLE[["age"]].to_numpy()
FIELDS = {name: PEOPLE[[name]].to_numpy() for name in PEOPLE}
REVERSED = dict(reversed(FIELDS.items()))


def first_feature():
    return nn.Linear(1, weight_init=[[1, 0]], bias=False)


def trainer_of(model, **options):
    return lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(1e-4), **options)


TRAININGS = {
    "fit": lambda model, x: trainer_of(model).fit(x, AGES, progress=False),
    "in order": lambda model, x: trainer_of(model).fit(x, AGES, shuffle=False, progress=False),
    "accumulated": lambda m, x: trainer_of(m).fit(x, AGES, accumulate=2, progress=False),
    "batches": lambda model, x: trainer_of(model).fit(iter([(x, AGES)]), progress=False),
    "step": lambda model, x: trainer_of(model).step(x, AGES),
    "build": lambda model, x: model.build(x),
}


@pytest.mark.parametrize("train", TRAININGS)
def test_columns_in_another_order(train):
    model = nn.Dropout(0) >> first_feature()
    TRAININGS[train](model, PEOPLE)
    np.testing.assert_array_equal(model(SWAPPED), AGES)
    np.testing.assert_array_equal(model.predict(SWAPPED, batch_size=3), AGES)
    np.testing.assert_array_equal(model(SWAPPED, backend="numpy"), AGES)
    np.testing.assert_array_equal(model(SWAPPED.iloc[1]), AGES[1])
    np.testing.assert_array_equal((model >> nn.ReLU())(SWAPPED), AGES)
    np.testing.assert_array_equal(model.map(abs)(SWAPPED), AGES)
    assert trainer_of(model).evaluate(SWAPPED, AGES)["loss"] == 0
    assert trainer_of(model).fit(SWAPPED, AGES, validation=(PEOPLE, AGES))[0]["val_loss"] == 0
    _, slopes, _ = lm.forward_backward(model, SWAPPED, np.ones((4, 1)))
    assert slopes.tolist() == [[0, 1]] * 4


@pytest.mark.parametrize("train", TRAININGS)
def test_keys_in_another_order(train):
    class Own(nn.Layer):
        def __init__(self):
            self.linear = first_feature()

        def forward(self, x):
            return self.linear(np.concatenate(list(x.values()), axis=1))

    for model in (nn.Join(1) >> first_feature(), Own()):
        TRAININGS[train](model, FIELDS)
        for _ in range(5):
            np.testing.assert_array_equal(model(**FIELDS), AGES)
        np.testing.assert_array_equal(model(**REVERSED), AGES)
        np.testing.assert_array_equal((model >> nn.ReLU()).predict(REVERSED, 3), AGES)


def test_other_names_are_an_error():
    model, joined = first_feature().build(PEOPLE), (nn.Join(1) >> first_feature()).build(FIELDS)
    for other in (model, model >> nn.Linear(2)):
        with pytest.raises(ArgumentError, match="missing: 'income'; unknown: 'height'"):
            other(PEOPLE.rename(columns={"income": "height"}))
    with pytest.raises(ArgumentError, match="unknown: 'height'"):
        joined(age=AGES, height=AGES)
    with pytest.raises(ArgumentError, match=r"validation.*unknown: 'height'"):
        trainer_of(model).fit(PEOPLE, AGES, validation=(PEOPLE.assign(height=1), AGES))
    both = (nn.Join(1) >> nn.Linear(1)).build((PEOPLE, PEOPLE.add_prefix("partner_")))
    with pytest.raises(ArgumentError, match="partner_age"):
        both(PEOPLE.add_prefix("partner_"), PEOPLE)


def test_data_without_names_counts_by_position():
    model = first_feature().build(PEOPLE)
    np.testing.assert_array_equal(model(SWAPPED.to_numpy()), 10 * AGES)
    np.testing.assert_array_equal(model(pd.DataFrame(SWAPPED.to_numpy())), 10 * AGES)
    unnamed = first_feature().build(PEOPLE.to_numpy())
    np.testing.assert_array_equal([unnamed(SWAPPED), unnamed(PEOPLE)], [10 * AGES, AGES])
    trainer_of(unnamed).step(PEOPLE, AGES)
    np.testing.assert_array_equal(unnamed(SWAPPED), AGES)


def test_a_layer_without_weights_serves_models_of_other_columns():
    shared, renamed = nn.ReLU(), PEOPLE.add_prefix("partner_")
    first, second = (shared >> first_feature()).build(PEOPLE), shared >> first_feature()
    np.testing.assert_array_equal(second(renamed), AGES)
    np.testing.assert_array_equal([first(SWAPPED), second(renamed.iloc[:, ::-1])], [AGES, AGES])


def through_weights(model, fresh, folder):
    lm.save_weights(model, folder / "weights")
    return lm.load_weights(fresh, folder / "weights")


def through_checkpoint(model, fresh, folder):
    trainer_of(model).save(folder / "checkpoint")
    trainer_of(fresh).restore(folder / "checkpoint")
    return fresh


COPIES = {
    "weights": through_weights,
    "checkpoint": through_checkpoint,
    "state dict": lambda model, fresh, _: fresh.load_state_dict(model.state_dict()),
    "copy_module": lambda model, fresh, _: lm.utils.copy_module(model, fresh),
    "pickle": lambda model, *_: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, *_: copy.deepcopy(model),
}


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("way", COPIES)
def test_names_survive_saving_and_loading(way, is_built, tmp_path):
    for start, given, swapped in (
        (nn.ReLU, PEOPLE, SWAPPED),
        (lambda: nn.Join(1), FIELDS, REVERSED),
    ):
        model, fresh = start() >> first_feature(), start() >> nn.Linear(1, bias=False)
        trainer_of(model).step(given, AGES)
        if is_built:
            fresh(swapped)
        np.testing.assert_array_equal(COPIES[way](model, fresh, tmp_path)(swapped), AGES)


def test_weights_that_were_saved_without_names_keep_their_meaning(tmp_path):
    model = first_feature().build(PEOPLE.to_numpy())
    for fresh in (nn.Linear(1, bias=False), nn.Linear(1, bias=False).build(SWAPPED)):
        loaded = through_weights(model, fresh, tmp_path)
        np.testing.assert_array_equal([loaded(SWAPPED), loaded(PEOPLE)], [10 * AGES, AGES])


def test_targets_are_paired_by_name():
    trainer = trainer_of(nn.Linear(2, weight_init=np.eye(2), bias=False))
    trainer.step(PEOPLE.to_numpy(), PEOPLE)
    assert trainer.evaluate(PEOPLE.to_numpy(), SWAPPED)["loss"] == 0
    assert trainer.step(PEOPLE.to_numpy(), SWAPPED) == 0
    with pytest.raises(ArgumentError, match="target columns"):
        trainer.evaluate(PEOPLE.to_numpy(), PEOPLE.add_prefix("partner_"))
    with pytest.raises(ArgumentError, match="same columns in different orders"):
        lm.losses.mse(PEOPLE, SWAPPED)


def test_rows_in_another_order_are_an_error():
    shuffled, trainer = PEOPLE[["age"]].iloc[[2, 0, 3, 1]], trainer_of(first_feature())
    for call in (
        lambda: trainer.step(PEOPLE, shuffled),
        lambda: trainer.step_over([(PEOPLE, shuffled)]),
        lambda: trainer.fit(iter([(PEOPLE, shuffled)])),
        lambda: trainer.fit({"x": PEOPLE}, shuffled),
        lambda: trainer.evaluate(PEOPLE, shuffled),
        lambda: nn.Add()(PEOPLE, shuffled),
        lambda: lm.losses.mse(PEOPLE["age"], shuffled["age"]),
    ):
        with pytest.raises(ArgumentError, match="same index in different orders"):
            call()


def images_of(folder, *colours):
    for colour in colours:
        (folder / colour).mkdir(parents=True)
        for number in range(2):
            Image.new("RGB", (2, 2), colour).save(folder / colour / f"{number}.png")
    return lm.ImageFolder(folder, 1)


def test_classes_are_paired_by_name(tmp_path):
    def classifier(model):
        options = {"optimizer": lm.optim.SGD(1e-3), "metrics": [lm.metrics.accuracy]}
        return lm.Trainer(model, loss=lm.losses.cross_entropy, **options)

    model = nn.Flatten() >> nn.Linear(3, weight_init=np.eye(3)[::-1], bias=False)
    classifier(model).fit(images_of(tmp_path / "all", "blue", "lime", "red"))
    loaded = through_weights(model, nn.Flatten() >> nn.Linear(3, bias=False), tmp_path)
    some = images_of(tmp_path / "some", "lime", "red")
    assert classifier(loaded >> nn.Identity()).evaluate(some)["accuracy"] == 1
    with pytest.raises(ArgumentError, match=r"classes=\['blue', 'lime', 'red'\]"):
        classifier(loaded).fit(some)
    others = images_of(tmp_path / "others", "black", "white")
    with pytest.raises(ArgumentError, match=r"but not \['black', 'white'\]"):
        classifier(loaded).evaluate(others)
    assert len(classifier(loaded >> nn.Linear(2)).fit(others, validation=others)) == 1


def test_a_state_dict_of_which_nothing_fits_is_an_error():
    for model in (nn.Linear(2) >> nn.ReLU(), (nn.Linear(2) >> nn.ReLU()).build(AGES)):
        with pytest.raises(ShapeError, match=r"none of its keys.*module\.0\.weight"):
            model.load_state_dict({"module.0.weight": np.ones((2, 1))}, strict=False)
    unbuilt = nn.Linear(2).load_state_dict({"kernel": np.ones((2, 1))}, strict=False)
    with pytest.raises(ShapeError, match=r"none of its keys.*kernel"):
        unbuilt(AGES)


MIXERS = {
    "time-major": lambda: nn.RNN(nn.GRUCell(4), time_major=True) >> nn.Select(0),
    "noisy": lambda: nn.RNN(nn.GRUCell(4), time_major=True).map(
        lambda y: y[0] + 1e-9 * lm.ops.random_normal(y[0].shape)
    ),
    "centred": lambda: nn.Identity().map(lambda x: x - x.mean(0)),
    "running": lambda: nn.Identity().map(lambda x: x.cumsum(0)),
    "positions": lambda: nn.Identity().map(lambda x: x + np.arange(len(x))[:, None, None]),
    "python": lambda: nn.NumpyLayer(lambda x: np.sort(x, axis=0)),
}


@pytest.mark.parametrize("kind", MIXERS)
def test_predict_gives_what_a_call_gives(kind):
    model, x = MIXERS[kind](), np.random.default_rng(0).standard_normal((300, 2, 3), np.float32)
    np.testing.assert_allclose(model.predict(x), model(x), atol=1e-6)


def test_predict_keeps_to_batches_where_samples_are_independent():
    sizes, x = [], np.random.default_rng(0).standard_normal((300, 5, 3), np.float32)
    model = nn.NumpyLayer(lambda x: sizes.append(len(x)) or x).map(lambda x: x.swapaxes(0, 1))
    model >>= nn.RNN(nn.GRUCell(4), time_major=True) >> nn.Select(1)
    found = model.predict(x, batch_size=100)
    assert max(sizes) == 100
    np.testing.assert_allclose(found, model(x), atol=1e-5)


def test_a_time_axis_is_not_cut_into_batches():
    trainer, x = trainer_of(MIXERS["time-major"]()), np.ones((300, 2, 4), np.float32)
    for call in (trainer.fit, trainer.evaluate):
        with pytest.raises(ShapeError, match="time-major"):
            call(x, x)


def test_any_mapping_is_a_dict_and_a_sparse_matrix_an_array():
    model = nn.Join(1) >> first_feature()
    for given in (collections.UserDict(FIELDS), types.MappingProxyType(REVERSED)):
        np.testing.assert_array_equal(model(given), AGES)
        np.testing.assert_array_equal(model.predict(given, 3), AGES)
        assert trainer_of(model).fit(given, AGES)[0]["loss"] == 0
        assert trainer_of(model).fit(iter([(given, AGES)]))[0]["loss"] == 0
    sparse = scipy.sparse.csr_matrix(PEOPLE.to_numpy())
    np.testing.assert_array_equal(first_feature().predict(sparse, 3), AGES)
    assert trainer_of(first_feature()).fit(sparse.tocoo(), AGES)[0]["loss"] == 0


def test_frames_of_mixed_types():
    columns = {"a": [1, 2], "b": [True, False], "c": [0.5, 1.5], "d": [3, 2**40], "e": [7, 8]}
    frame = pd.DataFrame(columns).astype({"a": "Int64", "c": "Float32", "e": "category"})
    np.testing.assert_array_equal(nn.Identity()(frame), np.float32([*columns.values()]).T)
    assert nn.Identity()(frame[["a", "b", "d"]]).tolist() == [[1, 1, 3], [2, 0, 2**40]]
    with pytest.raises(NonFiniteError, match="'a' has no value in row '1'"):
        nn.Identity()(frame.assign(a=pd.array([1, None], "Int64")))


def trained_on(x, first=None):
    model = (first or nn.Identity()) >> nn.Linear(1)
    trainer = lm.Trainer(model, loss=lambda out, y: out.mean(), optimizer=lm.optim.SGD(0.1))
    trainer.step(x, AGES)
    return model


def test_an_arrow_table_and_a_copied_state_dict_keep_their_names():
    model, swapped = trained_on(PEOPLE), PEOPLE[["income", "age"]]
    twin = (nn.Identity() >> nn.Linear(1)).load_state_dict(model.state_dict().copy())
    np.testing.assert_allclose(model(pa.table(swapped)), model(PEOPLE.to_numpy()))
    np.testing.assert_allclose(twin(swapped), model(PEOPLE.to_numpy()))


@pytest.mark.parametrize("columns", [["age", "income"], [2019, 2020]])
def test_a_row_inside_a_dict(columns):
    frame = PEOPLE.set_axis(columns, axis=1)
    model = trained_on({"person": frame}, nn.Identity().map(lambda x: x["person"]))
    found = model({"person": frame.iloc[0].iloc[::-1]})
    np.testing.assert_allclose(found, model({"person": frame.to_numpy()})[0], rtol=1e-6)


def test_columns_in_another_order_cannot_pass_through_arithmetic():
    model = trained_on(PEOPLE)
    wrapped = nn.Identity().map(lambda x: x * 2) >> model
    np.testing.assert_allclose(wrapped(PEOPLE), model(PEOPLE * 2), rtol=1e-6)
    with pytest.raises(ArgumentError, match="another order"):
        wrapped(PEOPLE[["income", "age"]])


def test_a_graph_and_an_export_keep_the_order_of_their_example(tmp_path):
    model = first_feature().build(PEOPLE)
    for example in (PEOPLE, SWAPPED):
        replayed = nn.GraphLayer(lm.trace(model, example))
        np.testing.assert_array_equal([replayed(PEOPLE), replayed(SWAPPED)], [AGES, AGES])
        lm.export_onnx(model, tmp_path / "model.onnx", example)
        exported = lm.load_onnx(tmp_path / "model.onnx")
        np.testing.assert_array_equal(exported(example.to_numpy(np.float32)[:3]), AGES[:3])


def test_a_series_among_the_constants_must_be_in_the_order_of_the_columns():
    mean = PEOPLE.mean()
    centre = nn.Identity().map(lambda x: x - mean)
    np.testing.assert_array_equal(centre(PEOPLE), PEOPLE - mean)
    with pytest.raises(ArgumentError, match="pandas constant"):
        centre(SWAPPED)
    model = (centre >> first_feature()).build(PEOPLE)
    np.testing.assert_array_equal(model(SWAPPED), AGES - 2.5)


def test_predict_asks_again_whether_samples_mix_once_the_model_has_changed():
    share, x = 0.0, np.random.default_rng(0).standard_normal((300, 2), np.float32)
    model = nn.Identity().map(lambda x: x - share * x.cumsum(0))
    for share in (0.0, 0.0, 1.0):
        np.testing.assert_allclose(model.predict(x), x - share * x.cumsum(0), atol=1e-4)


def test_sequences_of_frames_are_paired_by_name():
    model = nn.RNN(nn.GRUCell(2)) >> nn.Select(1)
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.1))
    trainer.fit(lm.LengthBatches([PEOPLE / 40, PEOPLE[:2] / 40], np.eye(2)), progress=False)
    expected = model(*lm.pad_sequences([PEOPLE.to_numpy() / 40] * 2))
    for pair in ([PEOPLE, SWAPPED], [SWAPPED, PEOPLE], [SWAPPED, SWAPPED]):
        found = model(*lm.pad_sequences([frame / 40 for frame in pair]))
        np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(ArgumentError, match="'wage'"):
        lm.pad_sequences([PEOPLE, PEOPLE.rename(columns={"income": "wage"})])
    with pytest.raises(ArgumentError, match="different orders"):
        lm.LengthBatches(pd.Series([AGES, AGES[:2]]), pd.Series([0, 1])[::-1])
