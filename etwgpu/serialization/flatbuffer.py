"""Flatbuffers read and written straight from schema text, so that nobody needs `flatc`.

The `flatbuffers` package trusts every offset that it reads, so it serves only for writing.
"""

import re
import struct
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import flatbuffers

from etwgpu.errors import FormatError

MAX_DEPTH = 64
MAX_ITEMS = 1 << 24

_CODES = dict(zip(["bool", "byte", "ubyte", "int", "uint", "long", "ulong", "double"], "?bBiIqQd"))
_WRITERS = {
    "bool": "Bool",
    "byte": "Int8",
    "ubyte": "Uint8",
    "int": "Int32",
    "uint": "Uint32",
    "long": "Int64",
    "ulong": "Uint64",
    "double": "Float64",
}
_SCALARS = {name: struct.Struct("<" + code) for name, code in _CODES.items()}
_unpack = struct.unpack_from


class Schema:
    """Tables, unions and byte enums that count from zero.

    A decoded table is a namespace. An absent vector is empty and an absent table is None. An enum is
    its member's name, a `[ubyte]` is a memoryview, and a union is a table with `kind` naming its type.
    """

    def __init__(self, text: str) -> None:
        text = re.sub(r"//.*", "", text)
        blocks = re.findall(r"(table|union|enum) (\w+)[^{]*{([^}]*)}", text)
        self.enums = {name: re.findall(r"\w+", body) for what, name, body in blocks if what == "enum"}
        self.unions = {name: re.findall(r"\w+", body) for what, name, body in blocks if what == "union"}
        self.tables = {
            name: [(f, t, int(d or 0)) for f, t, d in re.findall(r"(\w+): ([\w\[\]]+)(?: = (\d+))?;", body)]
            for what, name, body in blocks
            if what == "table"
        }
        self.root = re.findall(r"root_type (\w+)", text)[0]
        self.identifier: bytes = re.findall(r'file_identifier "(\w+)"', text)[0].encode()

    def decode(self, data: memoryview, table: str | None = None, skip: str = "") -> Any:
        """The root table. `table` reads it as another type, such as just its first fields.

        A vector, string or table in a field named `skip` counts as absent.
        """
        try:
            return _Reader(self, data, skip).follow(table or self.root, 0, 0)
        except (struct.error, IndexError, UnicodeDecodeError) as error:
            raise FormatError("it is cut short, or an offset or value in it is out of range") from error

    def encode(self, root: Mapping[str, Any], keep_empty: bool = False) -> bytes:
        """The flatbuffer of a table given as a mapping, in which any field may be missing.

        A union is a table with a `kind`. Empty vectors and strings are left out, unless `keep_empty`.
        """
        builder = flatbuffers.Builder()
        builder.Finish(self._write(builder, self.root, root, keep_empty), self.identifier)
        return bytes(builder.Output())

    def _write(self, builder: Any, kind: str, value: Any, keep_empty: bool) -> Any:
        if kind == "string":
            return builder.CreateSharedString(value)
        if kind[0] == "[":
            item = kind[1:-1]
            size = _SCALARS[item].size if item in _SCALARS else 4
            parts = (
                value
                if item in _SCALARS
                else [self._write(builder, item, part, keep_empty) for part in value]
            )
            builder.StartVector(size, len(parts), size)
            for part in reversed(parts):
                _prepend(builder, item, part)
            return builder.EndVector()
        fields: list[tuple[str, Any]] = []
        for name, member, _ in self.tables[kind]:
            part = value.get(name)
            if member in self.unions:
                fields += [("ubyte", self.unions[member].index(part["kind"]) + 1), (part["kind"], part)]
            elif member in self.enums and part:
                fields.append(("ubyte", self.enums[member].index(part)))
            else:
                fields.append((member, part))
        slots = [
            (slot, member, part if member in _SCALARS else self._write(builder, member, part, keep_empty))
            for slot, (member, part) in enumerate(fields)
            if part is not None and (keep_empty or part not in ("", [], ()))
        ]
        builder.StartObject(len(fields))
        for slot, member, part in slots:
            _prepend(builder, member, part)
            builder.Slot(slot)
        return builder.EndObject()


def _prepend(builder: Any, kind: str, value: Any) -> None:
    getattr(builder, "Prepend" + _WRITERS.get(kind, "UOffsetTRelative"))(value)


class _Reader:
    def __init__(self, schema: Schema, data: memoryview, skip: str) -> None:
        self.skip = skip
        self.schema = schema
        self.data = data
        self.strings: dict[int, str] = {}
        # Offsets may share a target, so a small file could otherwise unfold without end.
        self.budget = min(len(data), MAX_ITEMS)

    def spend(self, items: int) -> None:
        self.budget -= items
        if self.budget < 0:
            raise FormatError("it claims more items than it can hold")

    def follow(self, kind: str, at: int, depth: int) -> Any:
        data = self.data
        at += _unpack("<I", data, at)[0]
        if kind in self.schema.tables:
            return self.table(kind, at, depth + 1)
        count = _unpack("<I", data, at)[0]
        at = at + 4
        item = kind[1:-1]
        if at + count > len(data):
            raise IndexError(count)
        if kind == "[ubyte]":
            return data[at : at + count]
        if kind == "string":
            if at not in self.strings:
                self.spend(count // 4)
                self.strings[at] = str(data[at : at + count], "utf-8")
            return self.strings[at]
        self.spend(count)
        if item in _CODES:
            return list(_unpack(f"<{count}{_CODES[item]}", data, at))
        return [self.follow(item, at + 4 * i, depth) for i in range(count)]

    def table(self, kind: str, at: int, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise FormatError(f"its tables nest more than {MAX_DEPTH} deep")
        self.spend(1)
        data = self.data
        schema = self.schema
        vtable = at - _unpack("<i", data, at)[0]
        if vtable < 0:
            raise IndexError(vtable)
        count = min(max(_unpack("<H", data, vtable)[0] // 2 - 2, 0), 32)
        offsets = iter(_unpack(f"<{count}H", data, vtable + 4))
        fields: dict[str, Any] = {}
        for name, member, default in schema.tables[kind]:
            offset = next(offsets, 0)
            if member in _SCALARS:
                fields[name] = _SCALARS[member].unpack_from(data, at + offset)[0] if offset else default
            elif member in schema.enums:
                fields[name] = schema.enums[member][data[at + offset] if offset else 0]
            elif member in schema.unions:
                choice = data[at + offset] if offset else 0
                body = next(offsets, 0)
                if not choice or not body:
                    raise IndexError(name)
                fields[name] = self.follow(schema.unions[member][choice - 1], at + body, depth)
                fields[name].kind = schema.unions[member][choice - 1]
            elif offset and name != self.skip:
                fields[name] = self.follow(member, at + offset, depth)
            elif member[0] == "[":
                fields[name] = data[:0] if member == "[ubyte]" else []
            else:
                fields[name] = "" if member == "string" else None
        return SimpleNamespace(**fields)
