"""Notices that tensors have been changed, in far less time than reading them takes."""

import operator
from collections.abc import Sequence

import torch

# Of a tensor's bytes, this many at this many places are compared.
SAMPLE_BYTES = 32
SAMPLES = 3

_version = operator.attrgetter("_version")


class Watch:
    """torch counts the writes to a tensor, but not those through `.data` or NumPy. Samples show those."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        # These share the tensors' counts, and do not keep the tensors alive.
        self._counted = [tensor.detach() for tensor in tensors if not tensor.is_inference()]
        self._addresses = [tensor.data_ptr() for tensor in tensors]
        self._versions = list(map(_version, self._counted))
        self._samples = [sample for tensor in tensors for sample in _samples(tensor)]
        self._seen = b"".join(self._samples)

    def is_unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        """They must be the same objects as at first."""
        return (
            list(map(torch.Tensor.data_ptr, tensors)) == self._addresses
            and list(map(_version, self._counted)) == self._versions
            and b"".join(self._samples) == self._seen
        )


def _samples(tensor: torch.Tensor) -> list[memoryview]:
    if not tensor.numel():
        return []
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    nbytes = (last + 1) * tensor.element_size()
    first = tensor.storage_offset() * tensor.element_size()
    whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    memory = whole.numpy().data[first : first + nbytes]
    if nbytes <= SAMPLES * SAMPLE_BYTES:
        return [memory]
    starts = ((nbytes - SAMPLE_BYTES) * n // (SAMPLES - 1) for n in range(SAMPLES))
    return [memory[start : start + SAMPLE_BYTES] for start in starts]
