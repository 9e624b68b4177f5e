"""What an export needs of a model's files, and those of a Hugging Face folder or repository."""

import abc
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import cached_file

from etwgpu.errors import Error, ExportError, FormatError
from etwgpu.llm import layout
from etwgpu.llm.export import ggml, naming, stored
from etwgpu.llm.export.stored import Reader, Stored
from etwgpu.llm.tokenizer import pretrained

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Checkpoint(abc.ABC):
    source: str
    config: Any

    @abc.abstractmethod
    def tokenizer(self) -> Any:
        """transformers' own, or None."""

    @abc.abstractmethod
    def end_tokens(self) -> list[int]: ...

    @abc.abstractmethod
    def weights(self, model: Any) -> dict[str, Stored]:
        """By the model's names. Nothing is read yet but the files' headers."""

    def processor(self) -> Any:
        """transformers' own, for a model that takes images."""
        return pretrained(transformers.AutoProcessor, self.source, "a processor")

    def feature_extractor(self) -> Any:
        return pretrained(transformers.AutoFeatureExtractor, self.source, "a feature extractor")

    def generation_settings(self) -> dict[str, Any]:
        return dict(self.config.get_text_config(decoder=True).to_dict())

    def adapt(self, model: Any) -> None:  # noqa: B027
        """Gives the model what its config cannot say."""


class Pretrained(Checkpoint):
    def __init__(self, source: str) -> None:
        self.source = source
        self.config = pretrained(transformers.AutoConfig, source, "a model")
        quantization = vars(self.config).pop("quantization_config", None)
        if quantization and (method := quantization.get("quant_method", "another tool")) != "mxfp4":
            raise ExportError(
                f"{source} is quantized with {method}, which etwgpu cannot read: "
                "use the original model with quantize, or a GGUF file."
            )

    def tokenizer(self) -> Any:
        return pretrained(transformers.AutoTokenizer, self.source, "a tokenizer")

    def generation_settings(self) -> dict[str, Any]:
        if path := fetched(self.source, layout.GENERATION_CONFIG):
            with reading(path):
                return dict(json.loads(path.read_bytes()))
        return super().generation_settings()

    def end_tokens(self) -> list[int]:
        return layout.token_list(self.generation_settings().get("eos_token_id"))

    def weights(self, model: Any) -> dict[str, Stored]:
        tensors: dict[str, Stored] = {}
        for path in self._shards():
            with reading(path):
                tensors |= {name: stored.of_tensor(tensor, name) for name, tensor in _mapped(path).items()}
        try:
            return naming.renamed(_with_mxfp4(tensors), model, get_model_conversion_mapping(model))
        except Exception as error:
            raise FormatError(
                f"The tensors of {self.source} do not fit its config: {_first_line(error)}"
            ) from error

    def _shards(self) -> Iterator[Path]:
        for name in _WEIGHT_FILES:
            if path := fetched(self.source, name):
                yield path
                return
            if index := fetched(self.source, f"{name}.index.json"):
                with reading(index):
                    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                for shard in shards:
                    if not (path := fetched(self.source, shard)):
                        raise FormatError(f"{self.source} lacks the shard {shard}, which {index.name} names.")
                    yield path
                return
        raise FormatError(
            f"{self.source} has no weights: neither {' nor '.join(_WEIGHT_FILES)}, nor an index."
        )


def fetched(home: str, name: str) -> Path | None:
    """A file of a folder or of a repository on the hub, if that has it."""
    try:
        found = cached_file(home, name, _raise_exceptions_for_missing_entries=False)
    except Exception as error:
        raise Error(f"Cannot get {name} from {home}: {_first_line(error)}") from error
    return Path(found) if found else None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or _first_line(error)}.") from error
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else _first_line(error)
        raise FormatError(f"{path} is cut short or damaged ({reason}): get it again.") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _mapped(path: Path) -> dict[str, torch.Tensor]:
    if path.suffix == ".bin":
        return dict(torch.load(path, "cpu", mmap=True, weights_only=True))
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _with_mxfp4(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Such a weight is two tensors, with the codes and the exponents of its transposition."""

    def joined(codes: Stored, exponents: Stored) -> Stored:
        count = exponents.columns

        def open() -> Reader:
            read_codes, read_exponents = codes.open(), exponents.open()

            def read(rows: Any) -> Any:
                blocks = read_codes((rows[:, None] * count + np.arange(count)).ravel())
                return np.hstack([read_exponents(rows).reshape(-1, 1), blocks]).reshape(len(rows), -1)

            return read

        return Stored((*exponents.shape[:-1], 32 * count), ggml.MXFP4_IN_PAIRS, open, transposed=True)

    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        codes, exponents = tensors[f"{name}_blocks"], tensors.get(f"{name}_scales")
        if exponents and codes.shape == (*exponents.shape, 16):
            tensors[name] = joined(codes, exponents)
    return tensors
