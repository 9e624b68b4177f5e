"""A .pte's kernel calls, which are out variants with every argument in a row, as graph nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from etwgpu.ir.graph import Node, Ref
from etwgpu.serialization import checks, pte

# Export writes these for ATen's ops where a bound comes from data. They take the same arguments.
_STAND_INS = {
    "etwgpu.slice_copy.out": "aten.slice_copy.Tensor_out",
    "etwgpu.slice_scatter.out": "aten.slice_scatter.out",
    "etwgpu.select_copy.out": "aten.select_copy.int_out",
    "etwgpu.select_scatter.out": "aten.select_scatter.out",
}


@dataclass(frozen=True)
class OutVariant:
    """The functional `op` behind a kernel, and a role for each of the kernel's arguments.

    A role is `_` for one to drop, or an optional `keyword=` and then `.` for a plain argument, `t` for
    a dtype, or `!` for a tensor that the op changes. With `typed`, the op takes its result's dtype.
    """

    op: str
    roles: tuple[str, ...]
    typed: bool = False

    def __str__(self) -> str:
        return " ".join((self.op, *self.roles, *(["+dtype"] if self.typed else [])))

    def node(self, call: pte.KernelCall, slots: Sequence[Any]) -> Node:
        """A node whose ids are slots. The tensors that it changes follow its results."""
        checks.require(len(call.args) >= len(self.roles), f"a call of {call.op} has too few arguments")

        def argument(slot: int) -> Any:
            return slots[slot] if isinstance(slots[slot], list) else Ref(slot)

        args = []
        kwargs = {}
        changed = []
        for role, slot in zip(self.roles, call.args):
            keyword, _, kind = role.rpartition("=")
            value = argument(slot)
            if kind == "t":
                checks.require(isinstance(slots[slot], int | None), f"a call of {call.op} has no dtype")
                value = None if slots[slot] is None else checks.dtype(slots[slot])
            if kind == "!":
                changed.append(value)
            if keyword:
                kwargs[keyword] = value
            elif kind != "_":
                args.append(value)
        results = list(checks.flat([*map(argument, call.args[len(self.roles) :]), *changed]))
        checks.require(all(isinstance(ref, Ref) for ref in results), f"a call of {call.op} has no result")
        if self.typed:
            first = results and slots[results[0].id]
            checks.require(isinstance(first, pte.TensorSlot), f"a call of {call.op} has no result")
            kwargs["dtype"] = slots[results[0].id].type.dtype
        return Node(self.op, tuple(args), kwargs, tuple(ref.id for ref in results))


def meant(name: str) -> str:
    """The op that a kernel stands in for, or else its own name."""
    library, _, rest = name.partition(".")
    op = rest.removesuffix(".default")
    return (
        f"aten.{op}.input" if library == "etwgpu" and op in ("lstm", "gru", "rnn_tanh", "rnn_relu") else name
    )


def known(name: str) -> OutVariant | None:
    """The kernel of that name, if it is one of ExecuTorch's own."""
    if name not in _table():
        return None
    op, *roles = _table()[name].split()
    typed = "+dtype" in roles
    return OutVariant(op, tuple(role for role in roles if role != "+dtype"), typed)


@cache
def _table() -> dict[str, str]:
    lines = Path(__file__).with_name("kernels.txt").read_text(encoding="utf-8").splitlines()
    table = {name: rest for name, _, rest in (line.partition(" ") for line in lines)}
    return table | {ours: table[theirs] for ours, theirs in _STAND_INS.items()}


# Another name of this class, which programs may use.
Kernel = OutVariant
