"""Images keep their depth, their way up, their class's number and their side of a split."""

import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import lamina as lm

DEEP = np.random.default_rng(0).integers(900, 1100, (4, 6, 4)).astype(np.uint16)
GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").mkdir()
    return tmp_path / "a" / "image"


def read(path, size=(4, 6), **options):
    return lm.ImageFolder(path.parents[1], size, **options).read(path)[0].transpose(1, 2, 0)


def png(values, *more):
    """A 16-bit file, as the specification lays it out. Pillow writes only grey ones."""
    height, width, channels = values.shape
    head = struct.pack(">IIBBBBB", width, height, 16, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + head, *more, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in chunks
    )


def tiff(values, order, compressed, photometric):
    height, width, channels = values.shape
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if compressed else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: photometric}
    tags |= {273: 8, 277: channels, 278: height, 279: len(data)}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return head + data + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def assert_shows(path, expected, **options):
    found = read(path, **options)
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), atol=1e-6)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_png_keeps_sixteen_bits(channels, path):
    path.write_bytes(png(DEEP[..., :channels]))
    shades = DEEP[..., :channels] / 65535
    if channels in (2, 4):
        shades = shades[..., :-1] * shades[..., -1:] + 1 - shades[..., -1:]
    assert_shows(path, shades)
    assert_shows(path, shades @ [[0.299], [0.587], [0.114]] if channels > 2 else shades, grey=True)


def test_a_transparent_value_of_sixteen_bits_is_white(path):
    values = DEEP[..., :1]
    path.write_bytes(png(values, b"tRNS" + struct.pack(">H", values[0, 0, 0])))
    assert_shows(path, np.where(values == values[0, 0], 1, values / 65535))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("order", "channels", "photometric"),
    [("<", 1, 1), (">", 1, 1), ("<", 1, 0), ("<", 3, 2), (">", 3, 2)],
)
def test_a_tiff_keeps_sixteen_bits(order, channels, photometric, compressed, path):
    path.write_bytes(tiff(DEEP[..., :channels], order, compressed, photometric))
    shades = DEEP[..., :channels] / 65535
    assert_shows(path, shades if photometric else 1 - shades)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_image_without_a_natural_range_needs_levels(dtype, path):
    Image.fromarray(GREY.astype(dtype)).save(path, "TIFF")
    with pytest.raises(lm.LaminaError, match=r"image'.*from 0 to 230.*levels="):
        read(path)
    assert_shows(path, ((GREY[..., None] - 10.0) / 200).clip(0, 1), levels=(10, 210))


def test_floats_within_one_are_taken_as_they_are(path):
    Image.fromarray(shades := np.float32(GREY / 1e4)).save(path, "TIFF")
    assert_shows(path, shades[..., None])
    Image.fromarray(shades * np.nan).save(path, "TIFF")
    with pytest.raises(lm.LaminaError, match="NaN"):
        read(path, levels=(0, 1))


STORED = {  # how each orientation of the EXIF standard stores an upright picture
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).T,
    8: lambda x: np.rot90(x, 3),
}


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "I;16"])
@pytest.mark.parametrize(
    "options",
    [{"format": "TIFF"}, {"format": "TIFF", "compression": "tiff_lzw"}, {"format": "PNG"}],
)
def test_every_orientation_comes_upright(mode, options, path):
    for orientation, stored in STORED.items():
        exif, values = Image.Exif(), np.ascontiguousarray(stored(GREY))
        exif[274] = orientation
        deep = Image.fromarray(values * np.uint16(257))
        image = deep if mode == "I;16" else Image.fromarray(values).convert(mode)
        image.save(path, exif=exif, **options)
        assert_shows(path, GREY[..., None] / 255)


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize(
    "exif", [b"not exif at all", b"II*\0\xff\xff\0\0", b"MM\0*\0\0\0\x08\0\x09"]
)
def test_bad_exif_is_passed_over(exif, path):
    Image.fromarray(GREY).save(path, "PNG", exif=exif)
    assert_shows(path, GREY[..., None] / 255)


def fill(root, **counts):
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.new("L", (1, 1)).save(root / name / f"{number}.bmp")
    return lm.ImageFolder(root, 2)


def test_classes_keep_their_numbers(tmp_path):
    images = fill(tmp_path, a=1, b=0, c=2)
    assert (images.classes, images.labels.tolist()) == (["a", "b", "c"], [0, 2, 2])
    other = images.with_classes(["c", "x", "a"])
    assert (other.paths, other.labels.tolist()) == (images.paths, [2, 0, 0])
    assert images.labels.tolist() == [0, 2, 2]
    for names, message in [(["a", "b"], r"images of \['c'\]"), (["a", "c", "a"], "distinct")]:
        with pytest.raises(lm.LaminaError, match=message):
            images.with_classes(names)


def test_an_image_keeps_its_side(tmp_path):
    def names(images):
        return {path.parts[-2:] for path in images.paths}

    rest, held_out = fill(tmp_path / "old", b=200, c=200).split(0.2)
    assert 56 < len(held_out) < 104 and 56 < len(rest.split(0.25)[1]) < 104  # three deviations
    shutil.move(tmp_path / "old", tmp_path / "new")
    (tmp_path / "new" / "c" / "0.bmp").unlink()
    new_rest, new_held_out = fill(tmp_path / "new", a=9, b=201).split(0.2)
    assert not names(rest) & names(new_held_out) and not names(held_out) & names(new_rest)


def test_an_assignment_acts_or_is_an_error(tmp_path):
    images = fill(tmp_path, a=2)
    images.size, images.grey = 5, True
    assert images.read(images.paths).shape == (2, 1, 5, 5)
    images.crop = 3
    assert images.read(images.paths).shape == (2, 1, 3, 3)
    for name, value in [("size", 2), ("gray", True), ("classes", ["b"]), ("levels", 255)]:
        with pytest.raises(lm.LaminaError):
            setattr(images, name, value)


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("plain", [False, True])
def test_a_ppm_keeps_sixteen_bits(plain, white, path):
    values = DEEP[..., :3]
    data = " ".join(map(str, values.flat)).encode() if plain else values.astype(">u2").tobytes()
    path.write_bytes(b"P%d\n# a comment\n6 4\n%d\n" % (3 if plain else 6, white) + data)
    np.testing.assert_allclose(read(path), values / white, atol=1e-5)
