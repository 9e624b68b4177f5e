"""Groups the stored tensors into kernels.

A Map joins the latest kernel that it depends on if it needs, of that kernel, only the values that
a thread has at hand. So it becomes an epilogue, and what it consumed need never be written.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from etwgpu.ir import shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Matmul, Reduce, Scatter
from etwgpu.ir.tensor import Map, Tensor, bind, variables
from etwgpu.plan.target import Target
from etwgpu.planner.bindings import Loads, buffers, loads_of
from etwgpu.planner.dataflow import MAX_NESTING, Flow, is_view, nesting
from etwgpu.shaders.job import SIDE, WITH_EPILOGUE

MAX_MEMBERS = 256


@dataclass(eq=False)
class Group:
    """See `Job`. `members` includes inlined Maps, which count only once a stored one needs them."""

    space: Index
    roots: list[Tensor]
    members: dict[Tensor, Index]
    stored: list[Tensor]
    loads: Loads
    # The stored members that a later kernel may read.
    open: set[Tensor] = field(default_factory=set)


@dataclass
class Fusion:
    # In running order, with those of the load first.
    groups: list[Group]
    # Those that were stored before, and the epilogues that are stored in place of what they read.
    stored: set[Tensor]
    home: dict[Tensor, Group]


def fuse(flow: Flow, stored: set[Tensor], target: Target, enabled: bool = True) -> Fusion:
    """Unless `enabled`, each stored tensor has a group of its own."""
    fuser = _Fuser(flow, set(stored), target)
    for tensor in flow.tensors:
        fuser.add(tensor, enabled)
    groups = sorted(fuser.groups, key=lambda group: group.roots[0] not in flow.constant)
    return Fusion(groups, fuser.stored, fuser.home)


class _Fuser:
    def __init__(self, flow: Flow, stored: set[Tensor], target: Target) -> None:
        self.flow = flow
        self.stored = stored
        self.target = target
        self.groups: list[Group] = []
        self.home: dict[Tensor, Group] = {}
        self._loads: dict[Tensor, Loads] = {}
        # Twice the number of the last group that a tensor needs, plus one if it cannot join that group.
        self._ready: dict[Tensor, int] = {}
        # Inlined members that are the only way to what they read of their group.
        self._exclusive: set[Tensor] = set()
        # How many `if`s deep each tensor's code is.
        self._nesting: dict[Tensor, int] = {}

    def add(self, tensor: Tensor, may_join: bool) -> None:
        self._nesting[tensor] = nesting(tensor, lambda x: 0 if x in self.stored else self._nesting.get(x, 0))
        if self.flow.is_leaf(tensor):
            self._ready[tensor] = -1
            return
        self._loads[tensor] = loads_of(self.flow, tensor, self.stored, self._loads)
        ready = self._ready[tensor] = max(self._moments(tensor), default=-1)
        may_join = may_join and tensor not in self.flow.writes.alone
        joined = may_join and ready % 2 == 0 and self._join(tensor, self.groups[ready // 2], ready)
        if joined and isinstance(tensor, Scatter):
            # No thread has its elements at hand.
            self._ready[tensor] |= 1
        if tensor in self.stored and not joined and not (may_join and self._pair(tensor)):
            self._open_group(tensor)

    def _moments(self, tensor: Tensor) -> Iterator[int]:
        yield from (self._moment(operand, tensor) for operand in self.flow.operands(tensor))
        # A read-back, or a read of the memory that it overwrites, must be over.
        yield from (
            self._ready[x] | 1 for x in (*self.flow.awaits[tensor], *self.flow.writes.after.get(tensor, ()))
        )

    def _moment(self, operand: Tensor, reader: Tensor) -> int:
        at_load = operand in self.flow.constant and reader not in self.flow.constant
        return -1 if at_load else self._ready[operand]

    def _fits(self, tensors: Iterable[Tensor | None]) -> bool:
        return buffers(tensors, self.target) <= self.target.max_bindings

    def _open_group(self, root: Tensor) -> None:
        space = root.source.shape if isinstance(root, Reduce) else root.shape
        group = Group(space, [root], {root: variables(root.shape)}, [root], self._loads[root], {root})
        self._ready[root] = 2 * len(self.groups)
        self.home[root] = group
        self.groups.append(group)

    def _pair(self, tensor: Tensor) -> bool:
        """Two products of one input whose results meet element by element, as in a gate, share a kernel."""
        # All that it reads must be there before the last group.
        if not isinstance(tensor, Matmul) or self._ready[tensor] >= 2 * (len(self.groups) - 1):
            return False
        if tensor.b not in self.flow.constant and tensor.shape[-2] != 1:
            return False
        group = self.groups[-1]
        last: Tensor = tensor
        first, *others = group.roots
        if others or not isinstance(first, Matmul) or first.a is not tensor.a or first.shape != tensor.shape:
            return False
        while not any(_follows(operand, group) for operand in last.operands):
            readers = self.flow.consumers[last]
            if len(readers) != 1 or not isinstance(readers[0], Map):
                return False
            last = readers[0]
            if last.numel != tensor.numel and last.shape != (*tensor.shape, 2):
                return False
        loads = group.loads | self._loads[tensor]
        if first in self.flow.constant or not self._fits(loads | group.open | {tensor}):
            return False
        group.loads = loads
        group.open.add(tensor)
        group.roots.append(tensor)
        group.stored.append(tensor)
        group.members[tensor] = variables(tensor.shape)
        self.home[tensor] = group
        self._ready[tensor] = self._ready[first]
        return True

    def _join(self, tensor: Tensor, group: Group, moment: int) -> bool:
        first = group.roots[0]
        inner = [t for t in self.flow.operands(tensor) if self._moment(t, tensor) == moment]
        full = len(group.members) >= MAX_MEMBERS
        if full or type(first) not in WITH_EPILOGUE or any(t not in group.members for t in inner):
            return False
        position = None
        if isinstance(tensor, Map):
            position = _position(tensor, group)
        elif (
            isinstance(tensor, Scatter)
            and _is_gemv(group)
            and tensor.op == "set"
            and inner == [tensor.values]
        ):
            is_apart = tensor.values not in (tensor.offsets, self.flow.writes.overwrites[tensor])
            position = group.members[tensor.values] if is_apart else None
        elif isinstance(tensor, Reduce) and isinstance(first, Reduce) and tensor.dims == first.dims:
            same_rows = tensor.source.shape == group.space and group.members[inner[0]] == variables(
                group.space
            )
            position = variables(tensor.shape) if same_rows else None
        if position is None:
            return False
        # A member that nobody loads is inlined, even if it counts as stored.
        depth = nesting(
            tensor, lambda x: self._nesting[x] if x in group.members or x not in self.stored else 0
        )
        if depth > max(MAX_NESTING, self._nesting[first]):
            return False

        own = {t for t in self._loads[tensor] if t is not None and t in group.members}
        exclusive = all(self._only_reader(t) for t in inner)
        # Storing this instead of what it reads costs nothing, and spares its readers the work.
        free = exclusive and not is_view(tensor)
        free = free and any(
            t.numel == tensor.numel and t.dtype.itemsize >= tensor.dtype.itemsize for t in own
        )
        if tensor in self.stored or free:
            loads = group.loads | (self._loads[tensor] - own)
            still_open = {t for t in group.open if not self._used_up(t, group, tensor)} | {tensor}
            if self._fits(loads | still_open):
                group.loads = loads
                group.open = still_open
                group.stored.append(tensor)
                if isinstance(tensor, Reduce):
                    group.roots.append(tensor)
                self.stored.add(tensor)
            elif tensor in self.stored:
                return False
        if exclusive:
            self._exclusive.add(tensor)
        group.members[tensor] = position
        self.home[tensor] = group
        self._nesting[tensor] = depth
        return True

    def _only_reader(self, operand: Tensor) -> bool:
        alone = len(self.flow.consumers[operand]) == 1 and operand not in self.flow.results
        return alone and (operand in self.stored or operand in self._exclusive)

    def _used_up(self, member: Tensor, group: Group, joining: Tensor) -> bool:
        """Whether every path from `member` ends in a stored member of the group."""
        return member not in self.flow.results and all(
            reader is joining
            or (reader in group.members and (reader in self.stored or self._used_up(reader, group, joining)))
            for reader in self.flow.consumers[member]
        )


def _is_gemv(group: Group) -> bool:
    """Its kernel's epilogue may scatter, and may make a pair of elements of each of its own."""
    root = group.roots[0]
    return isinstance(root, Matmul) and root.shape[-2] == 1


def _follows(tensor: Tensor, group: Group) -> bool:
    """Whether it is a member, or a function of one alone."""
    while tensor not in group.members and isinstance(tensor, Map) and len(tensor.operands) == 1:
        (tensor,) = tensor.operands
    return tensor in group.members


def _position(tensor: Map, group: Group) -> Index | None:
    """The element of `tensor` for each index of the group, if it reads the members only there."""
    reads = [read for read in tensor.reads if read.detail in group.members]
    own = variables(tensor.shape)
    if tensor.body is reads[0] and _is_reshape(tensor):
        return shapes.reindex(group.members[reads[0].detail], reads[0].detail.shape, tensor.shape)
    candidates = [_inverse(read, tensor.shape, group.members[read.detail]) for read in reads]
    if isinstance(group.roots[0], Reduce) and tensor.shape == group.space:
        candidates.insert(0, own)
    if _is_gemv(group) and tensor.shape == (*group.space, 2):
        candidates.append((*own[:-1], SIDE))
    for index in dict.fromkeys(candidates):
        if index is not None:
            moved = bind(tensor.shape, index)
            found = ([sym.substitute(i, sym.of, moved) for i in read.sizes] for read in reads)
            if all(tuple(at) == group.members[read.detail] for at, read in zip(found, reads)):
                return index
    return None


def _is_reshape(view: Map) -> bool:
    source = view.body.detail
    if source.numel != view.numel or view.shape == source.shape:
        return False
    return bool(view.body.sizes == shapes.reindex(variables(view.shape), view.shape, source.shape))


def _inverse(read: Expr, shape: Index, position: Index) -> Index | None:
    """The index at which a tensor of `shape` makes `read` at `position`, if that only permutes."""
    own = variables(shape)
    pairs = [(i, at) for i, size, at in zip(read.sizes, read.detail.shape, position) if size != 1]
    sizes = [size for size in read.detail.shape if size != 1]
    if len(dict(pairs)) != len(pairs) or set(dict(pairs)) != set(own) - {0}:
        return None
    if any(shape[own.index(i)] != size for (i, _), size in zip(pairs, sizes)):
        return None
    return tuple(dict(pairs).get(i, 0) for i in own)
