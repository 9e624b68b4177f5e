"""What the readers of images and of audio share."""

import importlib
import io
import os
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, Self

from etwgpu.errors import Error, InputError


class NamedBytes(bytes):
    """A file's contents. Its name is only for errors."""

    name: str | None

    def __new__(cls, content: bytes, name: str | None) -> Self:
        made = super().__new__(cls, content)
        made.name = name
        return made


def library(module: str, package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Error(f"{purpose} needs {package}: pip install {package}") from error


def name_of(given: Any, otherwise: str) -> str:
    """What an error calls it."""
    if isinstance(given, NamedBytes):
        return (given.name or otherwise)[:100]
    return os.fsdecode(given) if isinstance(given, str | os.PathLike) else otherwise


def opened(given: Any, name: str) -> BinaryIO:
    """A path or bytes as a file, which the caller closes. No library gets to see a name."""
    if isinstance(given, bytes | bytearray):
        file: BinaryIO = io.BytesIO(given)
    elif isinstance(given, str) and given.lower().startswith(("http://", "https://")):
        raise InputError(f"{name} is an address, and etwgpu fetches none. Pass the file or its bytes.")
    else:
        try:
            file = Path(given).open("rb")  # noqa: SIM115
            if not file.seekable():
                with file:
                    file = io.BytesIO(file.read())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from error
    if not file.read(1):
        file.close()
        raise InputError(f"{name} is empty.")
    file.seek(0)
    return file
