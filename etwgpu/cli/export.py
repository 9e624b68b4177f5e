"""Exports a language model to a folder, which runs with `tokenizers` and without torch or transformers.

  etwgpu export HuggingFaceTB/SmolLM2-135M-Instruct --quantize int4 -o smol
  etwgpu generate smol "Why is the sky blue?"

It needs no GPU."""

import argparse
import contextlib
import sys
from pathlib import Path

from etwgpu.cli import common
from etwgpu.llm import layout, sources
from etwgpu.llm.recipe import QUANTIZATIONS, Recipe


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face hub id, a local folder, or a GGUF file")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FOLDER", help="the folder to write"
    )
    recipe_options(parser)


def recipe_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quantize", choices=("none", *QUANTIZATIONS), default="none")
    add("--precision", choices=("f32", "f16"), default="f32", help="f16 also halves the cache")
    add("--context", type=common.positive, metavar="N", help="tokens in the cache (default: up to 2048)")


def run(args: argparse.Namespace) -> None:
    quantize = None if args.quantize == "none" else args.quantize
    with contextlib.redirect_stdout(sys.stderr):
        sources.export(Recipe(args.model, quantize, args.precision, args.context), args.output, common.note)
    nbytes = (args.output / layout.PROGRAM).stat().st_size
    common.emit(
        args, {"folder": str(args.output), "bytes": nbytes}, f"Wrote {args.output}, {common.size(nbytes)}."
    )
