"""Batch inference with Ray Data: one actor for each adapter, all fed from one dataset.

    python examples/ray_data.py model.pte inputs.npy outputs.npy

The model takes one tensor with a dynamic batch and returns one. On a cluster, `model.pte` must be at
the same path on every machine.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
import ray

import etwgpu
from etwgpu.runtime.device import adapters


@ray.remote(num_cpus=0)
class Turns:
    """Numbers the actors of each machine, so that no two of them take the same adapter."""

    def __init__(self) -> None:
        self.taken: Counter[str] = Counter()

    def take(self, machine: str) -> int:
        self.taken[machine] += 1
        return self.taken[machine] - 1


def gpu_count() -> int:
    """How many GPUs this machine has. A software driver counts only where there is none."""
    real = [adapter.info["backend_type"] for adapter in adapters() if adapter.info["adapter_type"] != "CPU"]
    # Windows lists each GPU under both Vulkan and DirectX.
    return real.count(real[0]) if real else 1


class Predictor:
    def __init__(self, path: Path, turns: ray.actor.ActorHandle) -> None:
        turn = ray.get(turns.take.remote(ray.get_runtime_context().get_node_id()))
        self.program = etwgpu.load(path, device=turn % gpu_count())

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"data": self.program(batch["data"])}


def predict(path: Path, inputs: np.ndarray, batch_size: int, actors: int) -> np.ndarray:
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    blocks = np.array_split(inputs, -(-len(inputs) // batch_size))
    results = ray.data.from_numpy(blocks).map_batches(
        Predictor,
        fn_constructor_args=(path.resolve(), Turns.remote()),
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=actors),
    )
    return np.concatenate([batch["data"] for batch in results.iter_batches(batch_size=None)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "inputs", "outputs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--actors", type=int, help="on all machines together (default: this machine's GPUs)")
    args = parser.parse_args()
    results = predict(args.model, np.load(args.inputs), args.batch_size, args.actors or gpu_count())
    np.save(args.outputs, results)
    print(f"Wrote {len(results)} results to {args.outputs}")


if __name__ == "__main__":
    main()
