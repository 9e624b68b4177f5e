"""From a conversation with images to a prompt with pictures. transformers' processor cuts and scales them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etwgpu.errors import InputError
from etwgpu.llm.engine.sequence import Picture, Source
from etwgpu.llm.media.images import read_image

MAX_IMAGES = 64
# What a processor may give.
PROCESSED = (
    "attention_mask",
    "image_grid_thw",
    "input_ids",
    "mm_token_type_ids",
    "pixel_attention_mask",
    "pixel_values",
    "token_type_ids",
)


@dataclass(frozen=True)
class Settings:
    """How a model takes images.

    Attributes:
        token: The id that stands for a feature.
        tile_tokens: How many a tile has, or zero if an image is one grid of patches.
        marks_keys: Whether attention is told which keys are a picture's.
        merge: Of a grid, the side of the square of patches that make one token.
        window: The side of a window of the tower's attention, in tokens, or zero.
    """

    token: int
    tile_tokens: int
    marks_keys: bool
    merge: int = 0
    window: int = 0


class Prompt(NamedTuple):
    tokens: list[int]
    pictures: list[Picture]
    rotary: NDArray[np.int64] | None


def with_images(messages: Sequence[Mapping[str, Any]], images: Any) -> list[Mapping[str, Any]]:
    """The images go before the text of the last message from the user."""
    listed = list(images) if isinstance(images, list | tuple) else [images]
    turns = [n for n, message in enumerate(messages) if message.get("role") == "user"]
    if not turns:
        raise InputError("Images need a message from the user.")
    result = list(messages)
    parts = [{"type": "image", "image": image} for image in listed] + _parts(result[turns[-1]])
    result[turns[-1]] = {**result[turns[-1]], "content": parts}
    return result


def has_images(messages: Sequence[Mapping[str, Any]]) -> bool:
    contents = (message.get("content") for message in messages)
    return any(
        map(_is_image, (part for content in contents if isinstance(content, list) for part in content))
    )


def split_images(messages: Sequence[Mapping[str, Any]]) -> tuple[list[Mapping[str, Any]], list[Any]]:
    """The messages as a chat template takes them, and their images."""
    given = [part for message in messages for part in _parts(message) if _is_image(part)]
    if len(given) > MAX_IMAGES:
        raise InputError(f"There are {len(given)} images, but a prompt may have {MAX_IMAGES}.")
    images = [read_image(_content_of(part, n), f"Image {n}") for n, part in enumerate(given, 1)]
    plain: list[Mapping[str, Any]] = [
        {**message, "content": [{"type": "image"} if _is_image(part) else part for part in _parts(message)]}
        for message in messages
    ]
    return plain, images


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content") or ""
    return list(content) if isinstance(content, list | tuple) else [{"type": "text", "text": content}]


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _content_of(part: Mapping[str, Any], number: int) -> Any:
    """In OpenAI's form, or in any of transformers'."""
    for key in ("image_url", "image", "path", "url"):
        if (content := part.get(key)) is not None:
            return content.get("url") if isinstance(content, Mapping) else content
    raise InputError(f'Image {number} has no content. Give it as the part\'s "image".')


def processed(processor: Any, text: str, images: Sequence[Any]) -> dict[str, Any]:
    try:
        return dict(
            processor(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="np")
        )
    except (ValueError, RuntimeError, StopIteration) as error:
        raise InputError(f"The model's processor refuses these images with this text: {error}") from error


def prompt_of(settings: Settings, given: Mapping[str, Any]) -> Prompt:
    """From what the processor gave."""
    (ids,) = given["input_ids"]
    pixels = np.asarray(given["pixel_values"], np.float32)
    if not np.all(given.get("pixel_attention_mask", True)):
        raise InputError("The model's processor pads these images, which the export does not take.")
    grids = [(h // settings.merge, w // settings.merge) for _, h, w in given.get("image_grid_thw", ())]
    inputs: list[list[NDArray[Any]]]
    if grids:
        counts = [height * width for height, width in grids]
        patches = np.split(pixels, np.cumsum(counts[:-1], dtype=int) * settings.merge**2)
        inputs = [[own, *_grid_indices(settings, *grid)] for own, grid in zip(patches, grids)]
    else:
        inputs = [[tile] for tile in pixels.reshape(-1, *pixels.shape[-3:])]
        counts = [settings.tile_tokens] * len(inputs)
    places = np.flatnonzero(ids == settings.token)
    runs = np.split(places, np.cumsum(counts[:-1], dtype=int))
    if len(places) != sum(counts) or any(run[-1] - run[0] >= len(run) for run in runs):
        raise InputError("The prompt's image tokens do not fit its images. Its text must not hold any.")
    if places[-1] == len(ids) - 1:
        raise InputError("Some text must follow the last image.")
    pictures = [Picture(Source(own), int(run[0]), int(run[-1]) + 1) for own, run in zip(inputs, runs)]
    return Prompt(ids.tolist(), pictures, _rotary(len(ids), pictures, grids) if grids else None)


def _grid_indices(settings: Settings, height: int, width: int) -> list[NDArray[np.int64]]:
    """Each patch's row and column, the tokens sorted by window, and in that order each patch's window."""
    merge = settings.merge
    row, column, down, across = np.indices((height, width, merge, merge), np.int64)
    places = np.stack([row * merge + down, column * merge + across], -1).reshape(-1, 2)
    side = settings.window or max(height, width)
    windows = (row // side * width + column // side)[:, :, 0, 0].ravel()
    order = np.argsort(windows, kind="stable")
    return [places, order, windows[order].repeat(merge**2)]


def _rotary(length: int, pictures: Sequence[Picture], grids: Sequence[tuple[int, int]]) -> NDArray[np.int64]:
    """A picture's tokens count up by row and by column, and text goes on from the highest position."""
    parts = []
    done = position = 0
    for picture, (height, width) in zip(pictures, grids):
        parts.append(np.tile(np.arange(picture.start - done), (3, 1)) + position)
        position += picture.start - done
        parts.append(np.indices((1, height, width)).reshape(3, -1) + position)
        position += max(height, width)
        done = picture.stop
    parts.append(np.tile(np.arange(length - done), (3, 1)) + position)
    return np.concatenate(parts, 1)
