"""The scalar functions that are written by hand, in `functions/`."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).parent / "functions"


@cache
def library() -> dict[str, str]:
    """The text of every library function, by name."""
    text = "\n".join(path.read_text("utf-8") for path in sorted(_FOLDER.glob("*.wgsl")))
    parts = re.split(r"^(?=fn )", re.sub(r"[ ]*//.*\n", "\n", text), flags=re.MULTILINE)
    return {part[3 : part.index("(")]: part.strip() for part in parts[1:]}


def sources(names: Iterable[str]) -> list[str]:
    """The text of these functions, and of all that they call."""
    found: dict[str, str] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in found:
            found[name] = library()[name]
            pending += _callees(name)
    return list(found.values())


@cache
def _callees(name: str) -> list[str]:
    return [callee for callee in re.findall(r"\b(\w+)\(", library()[name]) if callee in library()]
