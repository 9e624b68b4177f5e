"""A Plan: everything a player needs to run a graph, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

from etwgpu.ir.dtype import DType
from etwgpu.ir.sym import Size


@dataclass(frozen=True)
class Options:
    """Choices of the planner that do not follow from the graph or the device."""

    fuse: bool = True
    # Whether a kernel may become two dispatches only because that is faster.
    split: bool = True
    # Whether small kernels that do not depend on each other may share a dispatch.
    batch: bool = True
    # Positions of the graph outputs to compute; None means all. State updates always happen.
    outputs: tuple[int, ...] | None = None
    # Symbol values that the plan must be able to run, given after one of its guards failed.
    size_hints: tuple[tuple[str, int], ...] = ()
    # The candidate to take for some of `Plan.problems`, in place of the first.
    choices: tuple[tuple[str, int], ...] = ()
    # When `Plan.undo` is made: if the plan itself can fail after it has changed a state; also if it
    # cannot, since a later step of the method may; or never, which saves keeping the old values.
    undo: Literal["faults", "always", "never"] = "faults"


@dataclass(frozen=True)
class Buffer:
    """A storage buffer of at least `nbytes`, which a player rounds up to 16 bytes or a multiple.

    - input: the player fills it before each call.
    - output: holds a result after the call.
    - scratch: holds activations, of which the first may be an input and the last a result.
    - weight: read-only; the named data `key` from byte `offset` on. Plans share it by both.
    - derived: written by `Plan.setup`, read-only afterwards.
    - state: like a weight (zeros if `key` is empty), but written by calls; shared by `name`.
    - status: four words, zero before a call. If word 0 is then n > 0, `Plan.faults[n - 1]`
      happened, and words 1 and 2 are the low and high half of the offending value.

    A weight or derived buffer that only `Plan.setup` binds can be freed after it.
    """

    kind: Literal["input", "output", "scratch", "weight", "derived", "state", "status"]
    nbytes: Size
    key: str = ""
    offset: int = 0
    name: str = ""


@dataclass(frozen=True)
class Shader:
    """WGSL with the entry point `main`.

    Binding `i` of group 0 is a storage buffer, writable where `writes[i]`. If the dispatch has
    parameters, one more binding follows: a uniform `array<vec4i, ceil(len(params) / 4)>`.
    A `trusted` shader needs no bounds checks from the compiler.
    """

    source: str
    writes: tuple[bool, ...]
    trusted: bool = False
    # The WebGPU features that a device needs to compile it, such as "shader-f16".
    features: tuple[str, ...] = ()
    # The extensions of the WGSL language that it uses, such as "packed_4x8_integer_dot_product".
    extensions: tuple[str, ...] = ()
    # The op whose WGSL a user wrote, if it has any.
    user_op: str = ""


@dataclass(frozen=True)
class Dispatch:
    """Runs `groups` workgroups; zero skips it, which is how live sizes choose between routes.

    Any grid `(x, y, 1)` with `x * y >= groups` will do: the shader numbers its workgroups row by
    row and ignores the surplus. `params` are written as i32; `Plan.checks` see to it that they fit.
    """

    shader: int
    buffers: tuple[int, ...]
    params: tuple[Size, ...]
    groups: Size
    # For profiles: the kernel's kind, the positions of its graph nodes, and its work.
    label: str = ""
    nodes: tuple[int, ...] = ()
    flops: Size = 0
    traffic: Size = 0
    # Which of `Plan.problems` it solves, one to a line.
    problem: str = ""


@dataclass(frozen=True)
class Readback:
    """Waits for the steps so far, and gives `symbol` the int64 at the start of output `buffer`.

    Sizes that depend on the symbol are known, and their checks apply, only from here on.
    """

    symbol: str
    buffer: int


@dataclass(frozen=True)
class Port:
    """A contiguous tensor. Its bytes fill `buffers` in order, `Plan.segment_bytes` to each.

    An input that the plan never reads has no buffers. A result drops its `optional` dimensions, which
    count from the end, at calls where their size is 1.
    """

    dtype: DType
    shape: tuple[Size, ...]
    buffers: tuple[int, ...]
    optional: tuple[int, ...] = ()


@dataclass(frozen=True)
class Check:
    """A condition on the live sizes. Each `{}` in `message` stands for the next of `values`."""

    condition: Size
    message: str
    values: tuple[Size, ...] = ()


@dataclass
class Plan:
    """A call binds the symbols from its inputs, tests `checks` and `guards`, and runs `steps`.

    A failed check is the caller's mistake. A failed guard means that the sizes have outgrown this
    plan, and another must be made with `Options.size_hints`.

    The readbacks cut `steps` into stages. `undo` is empty, or has the dispatches that take back each
    stage's changes to the states. After a failure a player runs those of the stages that ran, the last
    stage's first. They read the call's scratch, so no other call of the plan may come between.
    """

    segment_bytes: int
    buffers: list[Buffer] = field(default_factory=list)
    shaders: list[Shader] = field(default_factory=list)
    setup: list[Dispatch] = field(default_factory=list)
    steps: list[Dispatch | Readback] = field(default_factory=list)
    undo: list[list[Dispatch]] = field(default_factory=list)
    # In the graph's order, with a size for an integer. Outputs follow `Options.outputs`, and a
    # bool, float or None among them is the result itself.
    inputs: list[Port | Size] = field(default_factory=list)
    outputs: list[Port | Size | float | None] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    guards: list[Size] = field(default_factory=list)
    # Messages of errors found on the GPU. Their first `{}` is the offending value.
    faults: list[Check] = field(default_factory=list)
    # The kernels that can be made in several ways, and in how many.
    problems: dict[str, int] = field(default_factory=dict)
    # The states that each call copies whole, where an update in place would not be right.
    copied_states: list[str] = field(default_factory=list)
