"""Serves a language model on several GPUs with Ray Serve: one replica for each, behind one address.

    etwgpu export HuggingFaceTB/SmolLM2-135M-Instruct -o smol
    python examples/ray_serve.py smol

Requests name the model by its folder's name. On a cluster, that folder must be at the same path on every
machine.
"""

import argparse
import contextlib
import signal
import time
from pathlib import Path

import ray
from ray import serve
from ray_data import Turns, gpu_count
from starlette.types import ASGIApp

import etwgpu
from etwgpu.llm.server.app import application

SEQUENCES = 64


@serve.deployment(max_ongoing_requests=2 * SEQUENCES, ray_actor_options={"num_cpus": 0})
@serve.ingress()
class Replica:
    def __init__(self, folder: Path, turns: ray.actor.ActorHandle) -> None:
        turn = ray.get(turns.take.remote(ray.get_runtime_context().get_node_id()))
        model = etwgpu.LanguageModel(
            folder, device=turn % gpu_count(), max_sequences=SEQUENCES, cache_bytes=2 << 30
        )
        self.application = application(model, folder.name)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self.application


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument(
        "--replicas", type=int, help="on all machines together (default: this machine's GPUs)"
    )
    args = parser.parse_args()
    replicas = args.replicas or gpu_count()
    ray.init(include_dashboard=False)
    serve.start(http_options={"host": "127.0.0.1", "port": args.port})
    turns = Turns.remote()
    serve.run(Replica.options(num_replicas=replicas).bind(args.folder.resolve(), turns))
    print(f"Serving {replicas} replicas at http://127.0.0.1:{args.port}/v1", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(60)
    serve.shutdown()


if __name__ == "__main__":
    main()
