"""Which tokens the model's cache holds, where, and for whom."""

import abc
import itertools
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from etwgpu.llm.engine.sequence import Sequence

# A chat's next prompt repeats this one, but for the last few tokens, which only opened the answer.
CHECKPOINT_BEFORE_END = 8


class Cache(abc.ABC):
    """Sequences of different `kind` compute different keys from the same tokens."""

    blocks: int

    @property
    @abc.abstractmethod
    def free_blocks(self) -> int:
        """Those that no sequence uses."""

    @abc.abstractmethod
    def enter(self, sequence: Sequence, kind: int, spare: int) -> int | None:
        """Makes room for its tokens, and says how many of them are there already, which is never all.

        It gives None instead if that would leave fewer than `spare` blocks.
        """

    @abc.abstractmethod
    def leave(self, sequence: Sequence) -> None:
        """What it computed stays until the room is needed."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Forgets all, the sequences that have entered too."""

    def grow(self, sequence: Sequence) -> bool:
        """Makes room for its next token, if there is any."""
        return True

    def share(self, sequence: Sequence) -> None:  # noqa: B027
        """Offers others the tokens that it has been fed."""

    def pause(self, sequence: Sequence) -> int:
        """A count of tokens that no step may pass over, or zero."""
        return 0


class SingleCache(Cache):
    """For one sequence at a time, whose tokens lie at their positions."""

    def __init__(self, blocks: int, rewinds: bool) -> None:
        self.blocks = blocks
        self._rewinds = rewinds
        self._kind = 0
        self._tokens: list[Hashable] = []
        self._is_taken = False

    @property
    def free_blocks(self) -> int:
        return 0 if self._is_taken else self.blocks

    def enter(self, sequence: Sequence, kind: int, spare: int) -> int:
        held = self._tokens if self._rewinds and kind == self._kind else []
        self._kind = kind
        self._is_taken = True
        self._tokens = []
        pairs = zip(held, map(sequence.identity, range(len(sequence.tokens) - 1)))
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def leave(self, sequence: Sequence) -> None:
        self._tokens = list(map(sequence.identity, range(min(sequence.fed, len(sequence.tokens)))))
        self._is_taken = False

    def clear(self) -> None:
        self._tokens = []
        self._is_taken = False


class _Node:
    """A token after those of its ancestors. `row` has the recurrent states after it, if they were kept."""

    __slots__ = ("children", "parent", "row", "slot", "token", "users")

    def __init__(self, parent: "_Node | None" = None, token: Hashable = 0, slot: int = 0) -> None:
        self.parent = parent
        self.token = token
        self.slot = slot
        self.children: dict[Hashable, _Node] = {}
        self.users = 0
        self.row: int | None = None


@dataclass
class _Holding:
    """What a sequence has. Its first slots belong to the nodes of `path`, after the root."""

    path: list[_Node]
    slots: NDArray[np.int64]
    count: int
    # The row of recurrent states that its next step reads, and the one that its steps write.
    source_row: int = 0
    row: int = 0


class PagedCache(Cache):
    """A block holds one token, so a prefix is shared to its very end, and no block is ever copied.

    The blocks form a tree of prefixes. Those that no sequence uses stay in it, and the oldest leaves make
    room. A recurrent state cannot be rewound, so with `rows` of those, only a prefix whose state was kept is
    of use. There must be more rows than sequences.
    """

    def __init__(self, blocks: int, context: int, rows: int = 0) -> None:
        self.blocks = blocks
        self._context = context
        self._rows = rows
        self.clear()

    @property
    def free_blocks(self) -> int:
        return len(self._empty) + len(self._unused)

    def clear(self) -> None:
        self._roots: dict[int, _Node] = {}
        self._empty = list(reversed(range(self.blocks)))
        # The oldest first, and each after its descendants.
        self._unused: OrderedDict[_Node, None] = OrderedDict()
        self._empty_rows = list(range(self._rows))
        self._checkpoints: OrderedDict[_Node, None] = OrderedDict()
        self._holdings: dict[Sequence, _Holding] = {}

    def slots(self, sequence: Sequence) -> NDArray[np.int64]:
        """By position."""
        return self._holdings[sequence].slots

    def enter(self, sequence: Sequence, kind: int, spare: int) -> int | None:
        path = [self._roots.setdefault(kind, _Node())]
        for token in map(sequence.identity, range(len(sequence.tokens) - 1)):
            if token not in path[-1].children:
                break
            path.append(path[-1].children[token])
        while self._rows and len(path) > 1 and path[-1].row is None:
            path.pop()
        known = len(path) - 1
        revived = sum(node.users == 0 for node in path[1:])
        if revived + len(sequence.tokens) - known + spare > self.free_blocks:
            return None
        holding = self._holdings[sequence] = _Holding(path, np.empty(self._context, np.int64), known)
        for node in path[1:]:
            self._use(node)
        holding.slots[:known] = [node.slot for node in path[1:]]
        self._extend(holding, len(sequence.tokens))
        if self._rows:
            holding.source_row = path[-1].row or 0
            if known:
                self._checkpoints.move_to_end(path[-1])
            holding.row = self._take_row()
        return known

    def grow(self, sequence: Sequence) -> bool:
        holding = self._holdings[sequence]
        if holding.count == sequence.fed:
            if not self.free_blocks:
                return False
            self._extend(holding, holding.count + 1)
        return True

    def pause(self, sequence: Sequence) -> int:
        return max(sequence.prompt_length - CHECKPOINT_BEFORE_END, 0) if self._rows else 0

    def advance_rows(self, sequence: Sequence) -> tuple[int, int]:
        """The row that its next step reads, and the one that it writes. At a pause, the old one is kept."""
        holding = self._holdings[sequence]
        source = holding.source_row
        if source == holding.row and 0 < sequence.fed == self.pause(sequence):
            self.share(sequence)
            self._keep_row(holding)
            holding.row = self._take_row()
        holding.source_row = holding.row
        return source, holding.row

    def share(self, sequence: Sequence) -> None:
        holding = self._holdings[sequence]
        path = holding.path
        for position in range(len(path) - 1, min(sequence.fed, len(sequence.tokens))):
            token, slot = sequence.identity(position), int(holding.slots[position])
            if node := path[-1].children.get(token):
                holding.slots[position] = node.slot
                self._empty.append(slot)
            else:
                node = path[-1].children[token] = _Node(path[-1], token, slot)
            self._use(node)
            path.append(node)

    def leave(self, sequence: Sequence) -> None:
        self.share(sequence)
        holding = self._holdings.pop(sequence)
        shared = len(holding.path) - 1
        self._empty += holding.slots[shared : holding.count][::-1].tolist()
        if self._rows and 0 < sequence.fed == shared and holding.source_row == holding.row:
            self._keep_row(holding)
        elif self._rows:
            self._empty_rows.append(holding.row)
        for node in reversed(holding.path[1:]):
            node.users -= 1
            if not node.users:
                self._unused[node] = None

    def _use(self, node: _Node) -> None:
        node.users += 1
        self._unused.pop(node, None)

    def _extend(self, holding: _Holding, count: int) -> None:
        wanted = count - holding.count
        while len(self._empty) < wanted:
            leaf, _ = self._unused.popitem(last=False)
            assert leaf.parent
            del leaf.parent.children[leaf.token]
            self._drop_row(leaf)
            self._empty.append(leaf.slot)
        # In order, neighbouring tokens mostly lie together.
        holding.slots[holding.count : count] = sorted(self._empty[-wanted:])
        del self._empty[-wanted:]
        holding.count = count

    def _keep_row(self, holding: _Holding) -> None:
        node = holding.path[-1]
        if node.row is None:
            node.row = holding.row
            self._checkpoints[node] = None
        else:
            self._empty_rows.append(holding.row)

    def _take_row(self) -> int:
        if not self._empty_rows:
            self._drop_row(next(iter(self._checkpoints)))
        return self._empty_rows.pop()

    def _drop_row(self, node: _Node) -> None:
        if node.row is not None:
            self._empty_rows.append(node.row)
            node.row = None
            del self._checkpoints[node]
