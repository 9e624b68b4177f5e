"""The `etwgpu` command. Each subcommand is a module here with `arguments(parser)` and `run(args)`."""

import argparse
import contextlib
import importlib
import io
import json
import os
import sys
from collections.abc import Sequence

from etwgpu.cli import common
from etwgpu.errors import DeviceError, Error

COMMANDS = {
    "doctor": "list the adapters, and test the one that etwgpu would use",
    "inspect": "show a file's methods, shapes and memory, and what is not delegated",
    "run": "run a file on inputs from .npy, .npz or .safetensors files",
    "bench": "time whole calls, from host input to host output",
    "profile": "time each dispatch on the GPU, and name the ops behind it",
    "compare": "check a file against PyTorch, saved goldens or its bundled cases",
    "generate": "chat with a language model, or have it answer one prompt",
    "serve": "serve a language model with OpenAI's API",
    "export": "write a language model to a folder that runs without torch",
    "cache": "list or clear the language models that were exported into the cache",
    "web": "write a static site that runs a file in a browser",
}
_WITHOUT_OPS = ("doctor", "cache")
FAILED = 1
MISTAKE = 2
NO_DEVICE = 3
INTERRUPTED = 130
_EXIT_CODES = "exit codes: 0 done, 1 a check failed, 2 a bad argument or file, 3 no usable GPU"


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    about = "Run ExecuTorch programs on any GPU through WebGPU."
    parser = argparse.ArgumentParser("etwgpu", description=about, epilog=_EXIT_CODES)
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, epilog=_EXIT_CODES, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name == chosen:
            module = importlib.import_module(f"etwgpu.cli.{name}")
            command.description = module.__doc__
            module.arguments(command)
            command.add_argument("--json", action="store_true", help="print JSON instead of text")
            if name not in _WITHOUT_OPS:
                about = "import this module first, such as one that defines your own ops"
                command.add_argument(
                    "--import", action="append", dest="modules", metavar="MODULE", help=about
                )
            command.set_defaults(run=module.run)
    return parser


def _import(name: str) -> None:
    """As with `python -m`, the current folder is searched first."""
    sys.path.insert(0, "")
    try:
        importlib.import_module(name.removesuffix(".py"))
    except Exception as error:
        raise Error(f"Cannot import {name}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove("")


def version() -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version("etwgpu")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _set_encodings() -> None:
    """Piped text is UTF-8 whatever the locale. A console keeps its encoding, which may lack characters."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper):
        encoding = None if sys.stdin.isatty() else "utf-8-sig"
        with contextlib.suppress(io.UnsupportedOperation):
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    _set_encodings()
    try:
        parser = _parser(argv[0] if argv else None)
        args = parser.parse_args(argv)
        if args.command is None:
            print(f"etwgpu {version()}" if args.version else parser.format_help())
            return 0 if args.version else MISTAKE
        for name in vars(args).get("modules") or ():
            _import(name)
        code = args.run(args) or 0
        sys.stdout.flush()
        return int(code)
    except BrokenPipeError:
        # Or Python complains again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Error, OSError, MemoryError) as error:
        message = str(error) or "There is not enough memory."
        if "--json" in argv:
            print(json.dumps({"error": type(error).__name__, "message": message}))
        common.note(f"etwgpu: {message}")
        return NO_DEVICE if isinstance(error, DeviceError) else MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
