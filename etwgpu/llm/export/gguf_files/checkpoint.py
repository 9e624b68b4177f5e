"""A GGUF file, or all the parts of a split one, from a path or from the hub."""

import os
import re
from pathlib import Path
from typing import Any

from etwgpu.errors import ExportError, FormatError
from etwgpu.llm.export import naming
from etwgpu.llm.export.checkpoint import Checkpoint, fetched, reading
from etwgpu.llm.export.gguf_files import config, header, tensors, vocabulary
from etwgpu.llm.export.stored import Stored
from etwgpu.llm.recipe import gguf_parts

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)[/:](.+)")


class GgufCheckpoint(Checkpoint):
    def __init__(self, source: str) -> None:
        self.source = source
        paths = [_find(part, source) for part in gguf_parts(source)]
        self._path = paths[0]
        parts = []
        for path in paths:
            with reading(path):
                parts.append(header.read(path))
        self._metadata = parts[0].metadata
        self._tensors = {name: stored for part in parts for name, stored in part.tensors.items()}
        if (count := self._metadata.get("split.count") or 1) != len(parts):
            raise FormatError(
                f"{source} is one of {count} parts: give them the names that they had, side by side."
            )
        with reading(self._path):
            self.config = config.config_of(source, header.Contents(self._metadata, self._tensors))
        self._architecture = self._metadata["general.architecture"]

    def tokenizer(self) -> Any:
        with reading(self._path):
            return vocabulary.tokenizer_of(self._path, self._metadata)

    def end_tokens(self) -> list[int]:
        with reading(self._path):
            return vocabulary.end_tokens(self._metadata)

    def weights(self, model: Any) -> dict[str, Stored]:
        given = {name: stored for name, stored in self._tensors.items() if name not in config.ROPE_TENSORS}
        with reading(self._path):
            found = tensors.arranged(self._architecture, given, model)
        if unplaced := found.keys() - naming.weight_names(model).keys():
            raise ExportError(
                f"{self.source} has the tensor {min(unplaced)}, for which transformers' "
                f"{self.config.model_type} has no place: use the model's Hugging Face checkpoint."
            )
        return found

    def adapt(self, model: Any) -> None:
        with reading(self._path):
            tensors.permute_inputs(self._architecture, model)
            if divisors := self._tensors.get(config.FREQUENCY_DIVISORS):
                config.divide_frequencies(model, divisors.whole())


def _find(name: str, source: str) -> Path:
    path = Path(name) if os.path.isfile(name) else None
    if not path and not os.path.isdir(os.path.dirname(name)) and (match := _ON_THE_HUB.fullmatch(name)):
        path = fetched(match[1], match[2])
    if path:
        return path
    if name == source:
        raise FormatError(f"There is no {source}: give a path, or owner/repository/file.gguf for the hub.")
    raise FormatError(f"{source} lacks the shard {os.path.basename(name)}.")
