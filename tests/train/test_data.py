"""Memory maps, frames, loaders and folders of images."""

import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import lamina as lm
from lamina import nn
from train.test_fit import BATCHES, X, Y, classifier


def weights_after(*data, **options):
    trainer = classifier(nn.Dropout(0.25))
    trainer.fit(*data, epochs=2, batch_size=16, progress=False, **options)
    return trainer.model.state_dict()


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_form_of_arrays_gives_the_same_bits(shuffle, tmp_path, monkeypatch):
    expected = weights_after(X, Y, shuffle=shuffle)
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    frame = pd.DataFrame(X, index=range(50, 0, -1)).astype({0: "Float64"})
    forms = [(mapped, Y), (np.asfortranarray(X, float), Y), (frame, pd.Series(Y, dtype="category"))]
    for small_blocks in (False, True):
        if small_blocks:
            monkeypatch.setattr("lamina.train.data.sources.BLOCK_BYTES", 1100)
            monkeypatch.setattr("lamina.train.data.sources.CONVERTED_BYTES", 0)
        for data in forms:
            np.testing.assert_equal(weights_after(*data, shuffle=shuffle), expected)


def test_a_frame_may_mix_types_and_its_faults_name_the_column():
    frame = pd.DataFrame({"a": [True, False], "b": pd.array([1, 2], "Int64"), "c": [0.5, 1.5]})
    assert nn.Identity().predict(frame).tolist() == [[1, 1, 0.5], [0, 2, 1.5]]
    for values, message in [
        (["x", "y"], "the column 'd' holds"),
        (pd.to_datetime(["2020", "2021"]), "the column 'd' holds datetime"),
        ([1, None], "the column 'd' has no value in row '1'"),
    ]:
        with pytest.raises(lm.LaminaError, match=message):
            classifier().fit(frame.assign(d=values), [0, 1])


def test_frames_that_position_would_pair_wrongly_are_refused():
    frame, labels = pd.DataFrame(X, columns=[*"abcdef"]), pd.Series(Y)
    with pytest.raises(lm.LaminaError, match="the same index in different orders"):
        classifier().fit(frame, labels.sort_values())


def test_a_memory_map_is_never_read_whole(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (2048, 4096))
    y = np.zeros((len(x), 1), np.float32)
    trainer = lm.Trainer(nn.Linear(1), loss=lm.losses.mse, optimizer=lm.optim.SGD(0.1))

    def use():
        trainer.fit(x, y, progress=False), trainer.evaluate(x, y, batch_size=32)
        trainer.model.predict(x, batch_size=32)

    use()  # compiling takes memory of its own
    tracemalloc.start()
    try:
        use()
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 8
    finally:
        tracemalloc.stop()


def test_a_dataloader_and_a_source_that_reuses_its_arrays():
    def reusing(epoch):
        x = np.empty_like(X[:16])
        for rows, y in BATCHES:
            x[: len(y)] = rows
            yield x[: len(y)], y

    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    for data in (torch.utils.data.DataLoader(dataset, 16), reusing):
        np.testing.assert_equal(weights_after(data), weights_after(BATCHES))


def test_the_next_batch_is_prepared_during_a_step_and_errors_come_in_turn():
    ahead, threads = threading.Event(), set()

    def batches():
        threads.add(threading.current_thread())
        yield BATCHES[0]
        ahead.set()
        raise KeyError("lost")

    def waiting(x):
        assert not threads or ahead.wait(30)
        return x

    trainer = classifier(nn.NumpyLayer(waiting, lambda x, dy: dy))
    with pytest.raises(KeyError, match="lost"):
        trainer.fit(batches())
    assert trainer.model.current_step == 1 and threading.current_thread() not in threads
    with pytest.raises(KeyError):
        trainer.fit(batches(), prefetch=False)
    assert threading.current_thread() in threads


def test_a_failed_run_ends_its_thread():
    with pytest.raises(lm.LaminaError, match="not a class"):
        classifier().fit(iter(lambda: (X, Y + 9), None))
    for thread in threading.enumerate():
        if thread.name == "lamina-prefetch":
            thread.join(30)
            assert not thread.is_alive()


UPRIGHT = np.kron(np.uint8([[0, 85], [170, 255], [255, 0]]), np.ones((8, 8), np.uint8))


@pytest.fixture
def photos(tmp_path):
    """One picture, saved in many ways, among what else gathers in folders."""
    grey, folder = Image.fromarray(UPRIGHT), tmp_path / "b é" / "2024"
    folder.mkdir(parents=True), (tmp_path / "a").mkdir(), (tmp_path / "empty").mkdir()
    hole = Image.fromarray(np.stack([UPRIGHT % 255, 255 * (UPRIGHT < 255).astype("u1")], 2))
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.rotate(90, expand=True).save(folder / "turned.JPG", exif=exif, quality=100)
    grey.convert("CMYK").save(folder / "print.jpeg", quality=100)
    grey.convert("RGB").save(folder / "lossless.webp", lossless=True)
    grey.convert("RGB").save(folder / "no suffix", "BMP")
    grey.convert("P").save(folder / "moving.gif", save_all=True, append_images=[grey.rotate(9)])
    Image.fromarray(UPRIGHT * np.uint16(257)).save(folder / "deep.png")
    hole.save(tmp_path / "a" / "alpha.PNG")
    hole.convert("RGBA").save(tmp_path / "a" / "really a png.jpg", "PNG")
    palette = grey.convert("P")
    palette.putpalette([level % 255 for level in range(256) for _ in range(3)])
    palette.save(tmp_path / "a" / "palette.png", transparency=255)
    for stray in ("a/Thumbs.db", "a/._alpha.PNG", "a/notes.txt", ".DS_Store", "labels.csv"):
        (tmp_path / stray).write_text("stray")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    grey.save(tmp_path / ".ipynb_checkpoints" / "copy.png")
    return tmp_path


def test_photographs_are_taken_as_they_come(photos):
    images = lm.ImageFolder(photos, (24, 16))
    assert images.classes == ["a", "b é", "empty"] and images.labels.tolist() == [0] * 3 + [1] * 6
    batch = images.read(images.paths)
    np.testing.assert_allclose(batch, np.broadcast_to(UPRIGHT / 255, (9, 3, 24, 16)), atol=0.02)
    middle = lm.ImageFolder(photos, 16, crop=8, grey=True).read(images.paths[0])
    np.testing.assert_allclose(middle, UPRIGHT[None, None, 8:16, 4:12] / 255, atol=1e-6)
    halved = lm.ImageFolder(photos, (12, 8)).read(images.paths[0])
    np.testing.assert_allclose(halved[0, 0, 1::4, 1::4], UPRIGHT[::8, ::8] / 255, atol=1e-6)


def test_only_training_crops_at_random_and_flips(photos):
    seen = []
    model = nn.NumpyLayer(lambda x: seen.extend(x.copy()) or x) >> nn.Flatten() >> nn.Linear(2)
    trainer = lm.Trainer(model, loss=lm.losses.cross_entropy, optimizer=lm.optim.Adam())
    images = lm.ImageFolder(photos, (24, 16), crop=(22, 16), flip=True, grey=True)

    def variants(run):
        run(), seen.clear(), run()
        return {np.round(3 * image).astype(int).tobytes() for image in seen}

    assert len(variants(lambda: trainer.evaluate(images))) == 1
    assert len(variants(lambda: trainer.fit(images, epochs=5, progress=False))) == 3 * 2


def test_a_resumed_run_repeats_its_crops_and_flips(photos, tmp_path_factory):
    images = lm.ImageFolder(photos, 8, crop=6, flip=True)
    folder = tmp_path_factory.mktemp("run")

    def run():
        model = nn.Flatten() >> nn.Linear(2)
        saving = {"checkpoint_dir": folder, "checkpoint_every": 1}
        trainer = lm.Trainer(
            model, loss=lm.losses.cross_entropy, optimizer=lm.optim.Adam(), **saving
        )
        return trainer.fit(images, batch_size=2, resume=True), model.state_dict()

    whole = run()
    for path in sorted(folder.iterdir())[1:]:
        path.unlink()
    np.testing.assert_equal(run(), whole)


def test_a_split_keeps_every_image_and_the_same_numbers(photos):
    images = lm.ImageFolder(photos, 8)
    rest, held_out = images.split(1 / 3)
    assert held_out.classes == rest.classes == images.classes
    assert sorted(rest.paths + held_out.paths) == sorted(images.paths)
    other = lm.ImageFolder(photos, 8, classes=["b é", "c", "a"])
    assert other.labels.tolist() == [2] * 3 + [0] * 6
    with pytest.raises(lm.LaminaError, match=r"classes=training\.classes"):
        classifier().fit(images, validation=other)


def test_bad_images_and_folders_are_named(photos):
    (photos / "a" / "empty.jpg").touch()
    whole = (photos / "a" / "alpha.PNG").read_bytes()
    (photos / "a" / "cut.png").write_bytes(whole[:50])
    with pytest.warns(match=r"left out 1 unreadable images: .*empty\.jpg"):
        images = lm.ImageFolder(photos, 8)
    with pytest.raises(lm.LaminaError, match=r"cannot read the image .*cut\.png"):
        classifier().fit(images)
    for folder, message in [("a", "one for each class"), ("none", "No such file")]:
        with pytest.raises(lm.LaminaError, match=message):
            lm.ImageFolder(photos / folder, 8)
