"""The adapters, for programs that choose among several."""

from etwgpu.runtime.gpu.device import Device, adapters, get_device, name_of

__all__ = ["Device", "adapters", "get_device", "name_of"]
