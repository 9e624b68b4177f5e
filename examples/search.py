"""Semantic search: exports pretrained MiniLM, runs it on the GPU, and ranks sentences for a question."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer, logging

import etwgpu

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Knead the dough for ten minutes, then let it rise somewhere warm.",
    "A graphics card runs thousands of threads at once, which suits neural networks.",
    "The night train to Vienna leaves from platform nine.",
    "Water the seedlings in the morning and keep them out of the wind.",
    "Interest on the loan is due at the end of each quarter.",
]


class Embedder(torch.nn.Module):
    """Token ids to one unit vector a sentence."""

    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(MODEL)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1), dim=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What hardware makes deep learning fast?")
    question = parser.parse_args().question

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = Embedder().eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def tokenize(texts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "minilm.pte")
        print(f"Exporting {MODEL} with a dynamic batch and length ...", flush=True)
        shape = {0: Dim("batch", min=1, max=16), 1: Dim("length", min=1, max=256)}
        etwgpu.export(model, tokenize(SENTENCES[:2]), dynamic_shapes=[shape, shape]).save(str(path))

        inputs = tokenize([question, *SENTENCES])
        with etwgpu.load(path) as program:
            vectors = program(*inputs)
            times = []
            for _ in range(10):
                start = time.perf_counter()
                program(*inputs)
                times.append(time.perf_counter() - start)
            stats = program.stats

    print(f"\n{question}")
    for score, sentence in sorted(zip((vectors[1:] @ vectors[0]).tolist(), SENTENCES), reverse=True):
        print(f"  {score:5.2f}  {sentence}")
    eager = model(*inputs)
    print(f"\nDifference from eager PyTorch: {(vectors - eager).norm() / eager.norm():.1e} (relative L2)")
    print(f"Time: {statistics.median(times) * 1e3:.1f} ms a call")
    print(f"{stats.dispatches} dispatches on the GPU, {len(stats.cpu_ops)} ops on the CPU")


if __name__ == "__main__":
    main()
