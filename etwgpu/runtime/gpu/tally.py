"""Counts the GPU's finished work on the GPU itself, so that a result can prove that nothing was skipped.

When macOS kills a command buffer, wgpu reports success and runs those behind it, which then return an
earlier call's data. A pass and the copies on either side of it may each be a buffer of their own.

So each compute pass ends with a dispatch that counts it, and each run of copies ends by setting a flag.
The sum of the count and the flags comes down with the results, and must be the host's.
"""

import struct

# The words of the tally. Copies that are encoded apart from any pass take two flags in turn.
COUNT = 0
BEFORE_PASS = 1
APART = (2, 3)
WRITES = 4
# Only ever set in a receipt, by copies that follow it.
BEHIND_RECEIPT = 7
NBYTES = 32

SOURCE = """
@group(0) @binding(0) var<storage, read_write> tally: array<u32, 8>;

@compute @workgroup_size(1)
fn main() {
    tally[0] += 1u + tally[1] + tally[2] + tally[3] + tally[4];
    tally[1] = 0u;
    tally[2] = 0u;
    tally[3] = 0u;
    tally[4] = 0u;
}"""
WORDS = struct.Struct("8I")


class Tally:
    """What the words add up to, once all that was submitted has run."""

    def __init__(self, total: int = 0) -> None:
        self.total = total
        self.flags: set[int] = set()

    def count(self, flag: int | None, passes: int) -> None:
        """Copies that set `flag`, and then passes."""
        if flag is not None and flag not in self.flags:
            self.flags.add(flag)
            self.total += 1
        if passes:
            self.flags.clear()
            self.total += passes
