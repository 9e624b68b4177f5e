"""What the commands share: options, progress bars and printing."""

import argparse
import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import etwgpu

if TYPE_CHECKING:
    from etwgpu.runtime.program import Program

T = TypeVar("T")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def text(given: str) -> str:
    """Bytes of an argument or of the input that the locale cannot decode are taken for UTF-8."""
    return given.encode(errors="surrogateescape").decode(errors="replace")


def device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="ADAPTER", help="an index or part of a name from `etwgpu doctor`")


def data_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, action="append", metavar="FILE", help="a .ptd that holds weights"
    )


def program_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", type=Path, help="a .pte file")
    parser.add_argument("--method", metavar="NAME", help="the method to call (default: forward)")
    data_option(parser)
    device_option(parser)


def open_program(args: argparse.Namespace) -> "Program":
    """Only the method that gets called is compiled."""
    return etwgpu.load(args.program, device=args.device, data=args.data, lazy=True)


def progress(items: Sequence[T], what: str) -> Iterable[T]:
    """A bar on a terminal, once the work has taken a second."""
    from tqdm import tqdm

    return tqdm(items, what, leave=False, delay=1, disable=None)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def emit(args: argparse.Namespace, data: Any, *lines: str) -> None:
    """Prints `data` as JSON or `lines` as text, whichever was asked for."""
    print(json.dumps(strict(data), indent=2) if args.json else printable("\n".join(lines)))


def printable(text: str) -> str:
    """Names come from files, and must not send commands to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def table(rows: Iterable[Sequence[object]], align: str = "", indent: int = 0) -> str:
    """Columns to the left, or to the right where `align` has a ">"."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    forms = [f"{side}{width}" for side, width in zip(align.ljust(len(widths), "<"), widths)]
    return "\n".join(" " * indent + "  ".join(map(format, row, forms)).rstrip() for row in cells)


def size(nbytes: float) -> str:
    power = min(int(math.log(max(nbytes, 1), 1024)), 4)
    return f"{nbytes / 1024**power:.{bool(power):d}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def strict(data: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(data, dict):
        return {key: strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [strict(value) for value in data]
    plain = isinstance(data, int | str | None) or (isinstance(data, float) and math.isfinite(data))
    return data if plain else str(data)
