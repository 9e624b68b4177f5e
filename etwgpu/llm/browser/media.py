"""How a page turns images and audio into the model's inputs."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from etwgpu.errors import Unsupported
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Ref, TensorType
from etwgpu.ir.graph_edits import NodeWriter
from etwgpu.llm import layout, speech, vision
from etwgpu.llm.tokenizer import pretrained, transformers

# By Pillow's numbers.
_FILTERS = {1: "lanczos", 2: "linear", 3: "cubic"}
_NEEDED = ("do_resize", "do_rescale")
_FOREIGN = ("do_pan_and_scan",)


def speech_of(folder: Path) -> tuple[dict[str, Any], Graph]:
    """The settings, and the graph from one window's samples to the logarithms of its mel bands."""
    settings = speech.Settings(json.loads((folder / layout.SPEECH).read_bytes()))
    shapes = {
        "samples": ((settings.frames - 1) * settings.hop + settings.window,),
        "taper": (settings.window,),
        "filters": settings.filters.shape,
    }
    kinds = {name: TensorType(DType.float32, shape) for name, shape in shapes.items()}
    graph = Graph(inputs=[InputSpec(id, *named) for id, named in enumerate(kinds.items())])
    samples, taper, filters = (Ref(spec.id) for spec in graph.inputs)
    writer = NodeWriter(graph)
    frames = writer.add("aten.unfold_copy.default", samples, 0, settings.window, settings.hop)
    spectrum = writer.add("aten._fft_r2c.default", writer.add("aten.mul.Tensor", frames, taper), [1], 0, True)
    parts = writer.add("aten.view_as_real_copy.default", spectrum)
    power = writer.add("aten.sum.dim_IntList", writer.add("aten.mul.Tensor", parts, parts), [2])
    bands = writer.add("aten.mm.default", filters, writer.add("aten.permute_copy.default", power, [1, 0]))
    graph.outputs = [writer.add("aten.log10.default", writer.add("aten.clamp.default", bands, 1e-10))]
    graph.nodes = writer.nodes
    return vars(settings) | {"filters": settings.filters.ravel().tolist()}, graph


def image_rules(folder: Path, context: int) -> dict[str, Any]:
    """What transformers' processor does, in terms that the page knows. `texts` replace `mark` in a prompt."""
    settings = vision.Settings(**json.loads((folder / layout.VISION).read_bytes()))
    processor = pretrained(transformers().AutoProcessor, str(folder), "a processor")
    given = processor.image_processor.to_dict()
    name = given["image_processor_type"]
    is_usual = all(map(given.get, _NEEDED)) and not any(map(given.get, _FOREIGN))
    if name not in _CUTS or given["resample"] not in _FILTERS or not is_usual:
        raise Unsupported(f"It cannot do what this model's {name} does to an image.")
    mean, deviation = (given["image_mean"], given["image_std"]) if given["do_normalize"] else (0, 1)
    return _CUTS[name](processor, given, context) | {
        "token": settings.token,
        "tileTokens": settings.tile_tokens,
        "window": settings.window,
        "mark": processor.image_token,
        "filter": _FILTERS[given["resample"]],
        "scale": (np.full(3, given["rescale_factor"]) / deviation).tolist(),
        "offset": (-np.ones(3) * mean / deviation).tolist(),
    }


def _whole(processor: Any, given: dict[str, Any], context: int) -> dict[str, Any]:
    size = given["size"]
    crop = given["crop_size"] if given.get("do_center_crop") else size
    sides = [crop.get("width"), crop.get("height")]
    least = [size.get(name) or size.get("shortest_edge") for name in ("width", "height")]
    if None in sides + least or size.get("longest_edge") or np.greater(sides, least).any():
        raise Unsupported("It cannot pad an image, nor take one of any shape.")
    return {
        "cut": "whole",
        "size": least,
        "keepsShape": bool(size.get("shortest_edge")),
        "crop": sides,
        "texts": {"1x1": _text(processor, *sides)},
    }


def _tiles(processor: Any, given: dict[str, Any], context: int) -> dict[str, Any]:
    longest, side = given["size"].get("longest_edge"), given["max_image_size"]["longest_edge"]
    if not given["do_image_splitting"] or not longest or longest % side:
        raise Unsupported("It can only cut an image into whole tiles.")
    most = longest // side
    shapes = {shape for n in range(1, most + 1) for shape in ((most, n), (n, most))}
    texts = {
        f"{across}x{down}": _text(processor, across * side, down * side) for across, down in sorted(shapes)
    }
    return {"cut": "tiles", "longest": longest, "side": side, "texts": texts}


def _grid(processor: Any, given: dict[str, Any], context: int) -> dict[str, Any]:
    """A photograph would not fit the context, so an image is made to take half of it at most."""
    token_pixels = (given["patch_size"] * given["merge_size"]) ** 2
    return {
        "cut": "grid",
        "patch": given["patch_size"],
        "merge": given["merge_size"],
        "frames": given["temporal_patch_size"],
        "leastPixels": given["size"]["shortest_edge"],
        "mostPixels": min(given["size"]["longest_edge"], context // 2 * token_pixels),
    }


def _text(processor: Any, width: int, height: int) -> str:
    image = np.zeros((height, width, 3), np.uint8)
    (ids,) = vision.processed(processor, processor.image_token, [image])["input_ids"]
    return str(processor.tokenizer.backend_tokenizer.decode(ids.tolist(), skip_special_tokens=False))


_CUTS = {
    "CLIPImageProcessor": _whole,
    "Gemma3ImageProcessor": _whole,
    "Idefics3ImageProcessor": _tiles,
    "Qwen2VLImageProcessor": _grid,
    "SiglipImageProcessor": _whole,
    "SmolVLMImageProcessor": _tiles,
}
