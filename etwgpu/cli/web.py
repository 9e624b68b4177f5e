"""Writes a static site that runs a .pte in a browser: its plans, its weights, a player and a page.

The page runs a sample, and compares it with the result here. Inputs that are not given are made up.
A folder that `etwgpu export` wrote becomes a chat page."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from etwgpu.cli import common, inputs
from etwgpu.errors import DeviceError, InputError
from etwgpu.ir.graph import TensorType
from etwgpu.ir.sym import Sym
from etwgpu.runtime.methods import arguments as calls
from etwgpu.runtime.methods.from_pte import steps_of
from etwgpu.serialization import model
from etwgpu.web import manifest, server, site


def arguments(parser: argparse.ArgumentParser) -> None:
    common.program_options(parser)
    inputs.options(parser, made_up=True)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("site"), metavar="FOLDER", help="default: site"
    )
    parser.add_argument("--serve", action="store_true", help="then serve it, on localhost only")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")


def run(args: argparse.Namespace) -> None:
    names = _write_chat(args) if args.program.is_dir() else _write_page(args)
    total = sum((args.output / name).stat().st_size for name in names)
    summary = f"Wrote {len(names)} files, {common.size(total)}, to {args.output}"
    common.emit(args, {"folder": args.output, "files": names, "bytes": total}, summary)
    if args.serve:
        with server.server(args.output, args.port) as serving, contextlib.suppress(KeyboardInterrupt):
            common.note(f"Open http://localhost:{serving.server_port}/ in a browser. Ctrl-C stops.")
            serving.serve_forever()


def _write_page(args: argparse.Namespace) -> list[str]:
    planned = steps_of(model.read(args.program, args.data))
    manifest.refuse_host_work(planned)
    try:
        sample = _sample(args, planned)
    except DeviceError as error:
        common.note(f"The page gets no sample. {error}")
        sample = None
    options: dict[str, Any] = {"title": args.program.stem, "data": args.data, "sample": sample}
    return site.write(args.program, args.output, progress=common.progress, note=common.note, **options)


def _write_chat(args: argparse.Namespace) -> list[str]:
    from etwgpu.llm import layout
    from etwgpu.llm.browser.chat import chat_of
    from etwgpu.llm.text import LanguageModel

    path = args.program / layout.PROGRAM
    if not path.is_file():
        raise InputError(
            f"{args.program} has no {layout.PROGRAM}. Name a .pte, or a folder of `etwgpu export`."
        )
    with LanguageModel(path, max_sequences=1, cache_bytes=0, device=args.device) as opened:
        chat = chat_of(opened, common.note)
    title = args.program.resolve().name
    return site.write_chat(path, args.output, *chat, title=title, progress=common.progress, note=common.note)


def _sample(args: argparse.Namespace, planned: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    with common.open_program(args) as program:
        names = program.method_names
        method = program.method(args.method or ("forward" if "forward" in names else names[0]))
        signature = method.signature
        schedule = planned[method.name]
        leaves = calls.flatten(signature, *inputs.call(signature, args.inputs, args.shape))
        copies = [np.array(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        results = method.run_flat(copies)[len(schedule.changed) :]
    given = {
        p.name: calls.convert(p, x)
        for p, x in zip(signature.inputs, leaves)
        if isinstance(p.type, TensorType | Sym)
    }
    return method.name, given, {name or "output": x for name, x in zip(signature.results.paths(), results)}
