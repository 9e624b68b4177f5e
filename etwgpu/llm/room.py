"""Whether a model fits a GPU. WebGPU does not say how much memory there is."""

import os
import sys

from etwgpu.errors import DeviceError
from etwgpu.runtime.gpu.device import Device


def require(device: Device, nbytes: int) -> None:
    if not _fits(device, nbytes):
        raise DeviceError(
            f"This model takes {nbytes / 1e9:,.1f} GB with its cache, which {device.name} does not have: "
            "quantize it, shorten the context, or close other programs."
        )


def _fits(device: Device, nbytes: int) -> bool:
    if device.info["adapter_type"] != "DiscreteGPU" and sys.platform != "win32":
        # Its memory is the host's, which the system promises without looking.
        return nbytes < os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    step = device.target.max_binding_bytes
    held = []
    with device.use():
        try:
            for start in range(0, nbytes, step):
                held.append(device.driver.buffer(min(step, nbytes - start)))
        except DeviceError:
            return False
        finally:
            held.clear()
            device.driver.finish()
    return True
