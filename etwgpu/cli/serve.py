"""Serves a language model with OpenAI's API, at http://127.0.0.1:8000/v1 by default.

etwgpu serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize int4"""

import argparse
import os
import socket

from etwgpu.cli import common
from etwgpu.cli.generate import model_options, open_model
from etwgpu.errors import Error, InputError

_PACKAGES = ("llguidance", "pydantic", "python-multipart", "starlette", "uvicorn")
_GRACE_SECONDS = 5


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    model_options(parser)
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes any free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="what clients must send (default: $ETWGPU_API_KEY, or none)")
    add("--name", help="the model's id in requests (default: MODEL)")
    add(
        "--max-sequences",
        type=common.positive,
        default=64,
        metavar="N",
        help="that run at once (default: 64)",
    )
    add("--max-queue", type=common.positive, default=256, metavar="N", help="that wait (default: 256)")
    add(
        "--cache-mb", type=common.positive, default=2048, metavar="MB", help="for all of them (default: 2048)"
    )


def run(args: argparse.Namespace) -> None:
    try:
        import uvicorn

        from etwgpu.llm.server.app import application
    except ModuleNotFoundError as error:
        raise Error(f"The server needs {error.name}: pip install {' '.join(_PACKAGES)}") from error
    api_key = os.environ.get("ETWGPU_API_KEY") if args.api_key is None else args.api_key
    if api_key == "":
        raise InputError("The API key is empty. Give one, or leave it out.")
    limits = {"max_sequences": args.max_sequences, "cache_bytes": args.cache_mb << 20}
    # A port that is taken should not wait for an export to be noticed.
    with _bound(args.host, args.port) as listener, open_model(args, **limits) as model:
        name = args.name or args.model
        app = application(model, name, api_key, args.max_queue)
        listener.listen(socket.SOMAXCONN)
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        common.emit(args, {"url": url, "model": name}, f"Serving {name} at {url}")
        print(end="", flush=True)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS)
        uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    # asyncio sends small writes at once only if the socket names its protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(f"Cannot listen on port {port} of {host}: {error}.") from error
    return listener
