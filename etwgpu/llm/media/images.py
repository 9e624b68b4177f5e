"""An image as 8-bit RGB, upright."""

import base64
import os
from typing import Any

import numpy as np

from etwgpu.errors import InputError
from etwgpu.llm.media.inputs import library, name_of, opened

# Pillow reads others too, and some of those by running programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "ICO")
MAX_PIXELS = 1 << 26


def from_data_url(url: str, name: str) -> bytes:
    head, comma, payload = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64") and comma):
        raise InputError(f"{name} must be a data URL, like data:image/png;base64,...")
    try:
        return base64.b64decode(payload)
    except ValueError as error:
        raise InputError(f"{name} is not valid base64: {error}.") from error


def read_image(given: Any, otherwise: str) -> Any:
    """From a path, a data URL, bytes, an array or Pillow. Errors call any but a path `otherwise`."""
    pillow = library("PIL.Image", "pillow", "Reading an image")
    if isinstance(given, str) and given[:5].lower() == "data:":
        given = from_data_url(given, otherwise)
    name = name_of(given, otherwise)
    if not isinstance(given, str | os.PathLike | bytes | bytearray):
        return _plain(
            pillow, given if isinstance(given, pillow.Image) else _of_array(pillow, given, name), name
        )
    with opened(given, name) as file:
        try:
            return _plain(pillow, pillow.open(file, formats=FORMATS), name)
        except pillow.UnidentifiedImageError:
            raise InputError(f"{name} is no image in one of the formats {', '.join(FORMATS)}.") from None
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot read the image {name}: {error}") from error


def _of_array(pillow: Any, given: Any, name: str) -> Any:
    array = np.asarray(given)
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    is_fraction = array.dtype.kind == "f" and bool(((array >= 0) & (array <= 1)).all())
    has_channels = array.ndim == 3 and array.shape[2] in (1, 3, 4)
    if not (array.ndim == 2 or has_channels) or not (array.dtype == np.uint8 or is_fraction):
        raise InputError(
            f"{name} is {array.dtype}{list(array.shape)}, but must be [height, width] with 1, 3 or 4 "
            "channels, in uint8 or in floats from 0 to 1."
        )
    pixels = (array * 255).round().astype(np.uint8) if is_fraction else array
    return pillow.fromarray(pixels[..., 0] if has_channels and pixels.shape[2] == 1 else pixels)


def _plain(pillow: Any, image: Any, name: str) -> Any:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(
            f"{name} has {image.width} x {image.height} pixels, but 1 to {MAX_PIXELS:,} are taken."
        )
    image = library("PIL.ImageOps", "pillow", "Reading an image").exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
