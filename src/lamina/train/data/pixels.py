"""Decoding an image file: upright, at its full depth, and on white where it is transparent."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lamina.errors import FileError, needs_extra
from lamina.train.storage import files

if TYPE_CHECKING:
    from PIL.Image import Image

Levels: TypeAlias = tuple[float, float]
"""The values of black and of white."""

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")
BITS_PER_SAMPLE, PHOTOMETRIC, ORIENTATION = 258, 262, 274
"""Tags of TIFF and EXIF."""
OVERSHOOT = 0.05
"""How far filtering may have taken a float image beyond [0, 1]."""
LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


@contextmanager
def opened(path: Path) -> Iterator[Image]:
    with needs_extra("images"):
        from PIL import Image
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        # Given a name, Pillow maps an uncompressed TIFF, and scrambles one that lies on its side.
        with path.open("rb") as file, Image.open(file, formats=formats) as image:
            yield image
    except FileError:
        raise
    except Exception as error:  # on damaged files, decoders raise all kinds
        raise FileError(f"cannot read the image {files.quoted(path)}: {error}") from error


def decoded(path: Path, size: tuple[int, int], grey: bool, levels: Levels | None) -> np.ndarray:
    """Floats within [0, 1], as `[height, width, channels]`. A grey image may have one channel."""
    with opened(path) as image:
        from PIL import Image

        if image.mode[0] in "IF":  # Pillow's conversions would clip these
            values = np.atleast_3d(np.asarray(_upright(image)))
        elif _low_byte_mode(image):
            values = _deep_colours(image, path)
        elif _is_deep_ppm(image):
            values = _ppm_colours(image, path)
        else:
            return _fitted(_eight_bits(image, size, grey), size).astype(np.float32) / 255
        shades = _on_white(values, levels or _natural_levels(image, values), image)
        planes = np.moveaxis(shades @ LUMA if grey and shades.shape[2] == 3 else shades, 2, 0)
        return np.dstack([_fitted(Image.fromarray(plane), size) for plane in planes]).clip(0, 1)


def _fitted(image: Image, size: tuple[int, int]) -> np.ndarray:
    from PIL import Image, ImageOps

    return np.atleast_3d(np.asarray(ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)))


def _upright(image: Image) -> Image:
    """Not `exif_transpose`, which also writes the EXIF data anew, and fails on any odd tag."""
    from PIL.Image import Transpose

    image.load()
    if image.format == "TIFF":  # loading has turned it
        return image
    try:
        turn = {
            2: Transpose.FLIP_LEFT_RIGHT,
            3: Transpose.ROTATE_180,
            4: Transpose.FLIP_TOP_BOTTOM,
            5: Transpose.TRANSPOSE,
            6: Transpose.ROTATE_270,
            7: Transpose.TRANSVERSE,
            8: Transpose.ROTATE_90,
        }[image.getexif()[ORIENTATION]]
    except Exception:  # no orientation, or none that can be read
        return image
    return image.transpose(turn)


def _eight_bits(image: Image, size: tuple[int, int], grey: bool) -> Image:
    from PIL import Image

    image.draft(None, (2 * max(size),) * 2)  # JPEG decodes far faster at a fraction of its size
    image = _upright(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if grey else "RGB")


def _low_byte_mode(image: Any) -> str | None:
    """Of 16-bit colours Pillow keeps the high bytes. This raw mode has it keep the low ones."""
    options = image.tile[0][3] if image.format in ("PNG", "TIFF") and image.tile else ""
    mode = options if isinstance(options, str) else options[0]
    if mode == "LA;16B":
        return "RGBA"  # which takes the four bytes as they are
    if not (match := re.fullmatch(r"(RGB[AX]?;16)([BLN])", mode)):
        return None
    is_little = match[2] == "L" or (match[2] == "N" and sys.byteorder == "little")
    return match[1] + ("B" if is_little else "L")


def _deep_colours(image: Image, path: Path) -> np.ndarray:
    mode = _low_byte_mode(image)
    again: Any
    with opened(path) as again:
        for index, tile in enumerate(again.tile):
            options = mode if isinstance(tile[3], str) else (mode, *tile[3][1:])
            make = getattr(tile, "_make", tuple)  # a named tuple since Pillow 11
            again.tile[index] = make([*tile[:3], options])
        low = np.asarray(_upright(again))
    low = low[..., [1, 1, 1, 3]] if mode == "RGBA" else low
    values: np.ndarray = np.asarray(_upright(image)).astype(np.uint16) << 8 | low
    return values


def _is_deep_ppm(image: Any) -> bool:
    if (image.format, image.mode) != ("PPM", "RGB"):
        return False
    decoder, _, _, options = image.tile[0]
    return bool(decoder != "raw" and options[-1] > 255)


def _ppm_colours(image: Any, path: Path) -> np.ndarray:
    """Pillow keeps 16 bits only of a PGM, so the samples are read as one of thrice the width."""
    from PIL import Image

    (decoder, _, offset, options), (width, height) = image.tile[0], image.size
    header = f"{'P2' if decoder == 'ppm_plain' else 'P5'} {3 * width} {height} {options[-1]}\n"
    with Image.open(io.BytesIO(header.encode() + path.read_bytes()[offset:])) as grey:
        return np.asarray(grey).reshape(height, width, 3)


def _natural_levels(image: Image, values: np.ndarray) -> Levels:
    """Stretching each image to its own range would erase the differences between images."""
    tags = getattr(image, "tag_v2", {})
    if image.mode == "F":
        if values.min() >= -OVERSHOOT and values.max() <= 1 + OVERSHOOT:
            return 0, 1
    elif image.mode != "I" or image.format != "TIFF":  # where "I" is signed, or has 32 bits
        white = 2 ** tags.get(BITS_PER_SAMPLE, [16])[0] - 1
        return (white, 0) if tags.get(PHOTOMETRIC) == 0 else (0, white)
    raise ValueError(
        f"it holds values from {values.min():g} to {values.max():g}, and does not say which are "
        "black and white; give ImageFolder levels=(black, white)"
    )


def _on_white(values: np.ndarray, levels: Levels, image: Image) -> np.ndarray:
    """The colours within [0, 1], without their alpha."""
    if np.isnan(values).any():
        raise ValueError("some of its pixels are NaN")
    colours, (black, white) = values[..., :3], levels
    shades: np.ndarray = ((colours - float(black)) / (white - black)).clip(0, 1).astype(np.float32)
    if image.mode == "RGBA":
        shades += (1 - shades) * (1 - values[..., 3:] / 65535)
    elif "transparency" in image.info:
        shades[(colours == image.info["transparency"]).all(2)] = 1
    return shades
