"""Every error that etwgpu raises on purpose."""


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
