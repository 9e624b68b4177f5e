"""Every error that etwgpu raises on purpose."""

import importlib
from types import ModuleType


class Error(Exception):
    """Base class of all etwgpu errors."""


class InputError(Error):
    """A call's arguments do not fit the program. The program stays usable."""


class FormatError(Error):
    """A file is damaged, or is not of the expected kind."""


class ExportError(Error):
    """A model cannot be exported as asked."""


class DeviceError(Error):
    """There is no adapter, it is out of memory, or it was lost."""


class Unsupported(Error):
    """An op cannot run on the GPU with these arguments; the message is the reason."""


def needing_torch(module: str, feature: str) -> ModuleType:
    """Imports a module that may use the `export` extra, and says what to install if that is missing."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("torch", "executorch", "sympy"):
            raise
        raise ExportError(
            f"{feature} needs torch and executorch, but {error.name} is not installed. "
            "Install them with: pip install torch executorch"
        ) from error
