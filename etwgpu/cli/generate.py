"""Generates text with a language model. The text goes to stdout, and all else to stderr.

  etwgpu generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
  etwgpu generate HuggingFaceTB/SmolVLM-256M-Instruct "What is this?" --image cat.jpg
  etwgpu generate openai/whisper-tiny --audio talk.mp3

Without a prompt it is a chat. There, Ctrl-C ends an answer and Ctrl-D the chat."""

import argparse
import contextlib
import sys
from dataclasses import asdict
from typing import Any

from etwgpu.cli import common
from etwgpu.cli.export import recipe_options
from etwgpu.errors import InputError
from etwgpu.llm.media.images import read_image
from etwgpu.llm.media.inputs import opened
from etwgpu.llm.speech import Transcript
from etwgpu.llm.text import LanguageModel
from etwgpu.llm.vision import with_images


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    model_options(parser)
    add("prompt", nargs="?", type=common.text, help="the user's message")
    add(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="goes with the message; it may be repeated",
    )
    add("--audio", metavar="FILE", help="transcribe this")
    add("--language", metavar="CODE", help="of the audio, like en (default: detect it)")
    add("--translate", action="store_true", help="write the audio's text in English")
    add("--max-tokens", type=common.positive, metavar="N", help="the longest answer (default: no limit)")
    add("--temperature", type=float, default=0.0, metavar="T", help="0, the default, is greedy")
    add("--top-k", type=int, default=50, metavar="K", help="sample among this many (default: 50; 0 is all)")
    add("--top-p", type=float, default=1.0, metavar="P", help="and among those that make up this share")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add(
        "--stop",
        action="append",
        type=common.text,
        metavar="TEXT",
        help="end the answer before this; it may be repeated",
    )


def model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face hub id, a local or exported folder, a GGUF file, or a .pte")
    recipe_options(parser)
    add("--tokenizer", metavar="NAME", help="for a .pte that has no tokenizer files beside it")
    common.device_option(parser)


def open_model(args: argparse.Namespace, **limits: Any) -> LanguageModel:
    options = {name: getattr(args, name) for name in ("precision", "context", "tokenizer", "device")}
    quantize = None if args.quantize == "none" else args.quantize
    with contextlib.redirect_stdout(sys.stderr):
        return LanguageModel(args.model, quantize=quantize, progress=common.note, **options | limits)


def run(args: argparse.Namespace) -> None:
    if args.audio is None and (args.language or args.translate):
        raise InputError("--language and --translate are about --audio.")
    # A file that cannot be read should not wait for an export to be noticed.
    for path in args.image:
        read_image(path, "An image")
    if args.audio is not None:
        opened(args.audio, args.audio).close()
    with open_model(args, max_sequences=1) as model:
        if args.prompt is None and args.audio is None and not model.takes_audio:
            _chat(model, args)
        else:
            _answer(model, args.prompt, args, [], images=args.image)


def _chat(model: LanguageModel, args: argparse.Namespace) -> None:
    messages: list[Any] = []
    while line := _asked():
        if not line.strip():
            continue
        turn = [*messages, {"role": "user", "content": line.strip()}]
        if args.image and not messages:
            turn = with_images(turn, args.image)
        pieces: list[str] = []
        try:
            _answer(model, turn, args, pieces)
        except KeyboardInterrupt:
            print(flush=True)
        except InputError as error:
            if not messages:
                raise
            common.note(f"{error} The chat starts anew.")
            messages = []
            continue
        messages = [*turn, {"role": "assistant", "content": "".join(pieces)}]


def _asked() -> str:
    print("> ", end="", file=sys.stderr, flush=True)
    return common.text(sys.stdin.readline())


def _answer(
    model: LanguageModel, prompt: Any, args: argparse.Namespace, pieces: list[str], **media: Any
) -> None:
    options = {name: getattr(args, name) for name in ("max_tokens", "temperature", "top_k", "top_p", "seed")}
    chosen = {
        "raw": args.raw,
        "stop": args.stop,
        "language": args.language,
        "task": args.translate and "translate",
        **media,
    }
    options |= {name: value for name, value in chosen.items() if value}
    answer = model.generate(prompt, audio=args.audio, **options)
    for piece in answer:
        pieces.append(piece)
        if not args.json:
            shown = "\t".join(map(common.printable, piece.split("\t"))) if sys.stdout.isatty() else piece
            print(shown, end="", flush=True)
    speed = model.speed
    result = {"text": "".join(pieces), **asdict(speed)}
    if isinstance(answer, Transcript):
        result |= {
            "language": answer.language,
            "segments": [segment._asdict() for segment in answer.segments],
        }
    common.emit(args, result)
    # The first token comes with the prompt.
    rate = f" at {(speed.tokens - 1) / speed.seconds:.1f} tokens/s" if speed.tokens > 1 else ""
    common.note(
        f"Read {speed.prompt_tokens} tokens at {speed.prompt_tokens / speed.prompt_seconds:.0f} tokens/s, "
        f"and wrote {speed.tokens}{rate}; stopped by {speed.stop}."
    )
