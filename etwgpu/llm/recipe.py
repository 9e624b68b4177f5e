"""What to export, and how."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from etwgpu.errors import ExportError

QUANTIZATIONS = ("int8-weights", "int4", "8da4w")
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


@dataclass(frozen=True)
class Recipe:
    source: str
    quantize: str | None = None
    precision: str = "f32"
    context: int | None = None

    def __post_init__(self) -> None:
        if self.quantize not in (None, *QUANTIZATIONS):
            choices = ", ".join(map(repr, QUANTIZATIONS))
            raise ExportError(f"quantize is {self.quantize!r}, but must be None or one of {choices}.")
        if self.precision not in ("f32", "f16"):
            raise ExportError(f"precision is {self.precision!r}, but must be 'f32' or 'f16'.")
        if os.path.exists(self.source):
            object.__setattr__(self, "source", os.path.abspath(self.source))

    def fingerprint(self) -> list[tuple[str, int, int, int]]:
        """Changes with the source's files, if they are local."""
        source = Path(self.source)
        paths = source.iterdir() if source.is_dir() else map(Path, gguf_parts(self.source))
        found = {path.name: path.stat() for path in paths if path.is_file()}
        return sorted((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found.items())


def gguf_parts(name: str) -> list[str]:
    """The names of all the files of a split GGUF, from that of any one."""
    if not (match := _PART.fullmatch(name)) or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]
