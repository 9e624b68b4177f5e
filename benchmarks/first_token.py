"""From a checkpoint on disk to the first token of `etwgpu generate`, beside transformers. For Linux."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks import common
from benchmarks.files import CACHE, ROOT, File, prepare

TITLES = {"135m": "SmolLM2-135M's shape", "1b": "Llama 3.2 1B's shape", "8b": "Llama 3.1 8B's shape"}
PROMPT = "Why is the sky blue?"
INT4 = ("--quantize", "int4", "--precision", "f16")
# What the first `etwgpu generate` does before it loads the model.
EXPORT = """
import sys
from etwgpu.llm import sources
sources.exported(sys.argv[1], "int4", "f16", None, lambda line: None)
print("{}", flush=True)
"""
# It stays on the CPU, where it has its first token soonest.
TRANSFORMERS = """
import json, sys, transformers
source, prompt = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32", use_kernels=False)
chat = [{"role": "user", "content": prompt}]
given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**given, max_new_tokens=1, do_sample=False)
print(json.dumps({"text": tokenizer.decode(tokens[0, -1])}), flush=True)
"""


class Run(NamedTuple):
    """Up to the first byte that a process printed. The memory is the peak of what is not a mapped file."""

    seconds: float
    host_bytes: int
    output: dict[str, object]


def timed(*arguments: object, environment: Mapping[str, str] = {}) -> Run:
    command = [sys.executable, *map(str, arguments)]
    # An installed package has its bytecode.
    variables = os.environ | environment | {"PYTHONDONTWRITEBYTECODE": ""}
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE) as process:
        assert process.stdout
        sizes = [0]
        printed = threading.Event()

        def watch() -> None:
            while not printed.wait(0.02):
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes.append(sum(1024 * int(n) for n in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))

        watcher = threading.Thread(target=watch)
        watcher.start()
        output = process.stdout.read(1)
        seconds = time.perf_counter() - began
        printed.set()
        watcher.join()
        output += process.stdout.read()
    if process.returncode:
        raise SystemExit(f"{arguments[:3]} failed: {output.decode()}")
    return Run(seconds, max(sizes), json.loads(output))


def generate(source: object, caches: Path, *options: str) -> Run:
    """Ours and those of NVIDIA's and Mesa's drivers all go into `caches`."""
    names = ("ETWGPU_CACHE", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR")
    command = ("-m", "etwgpu", "generate", source, PROMPT, "--max-tokens", 1, "--json", *options)
    return timed(*command, environment=dict.fromkeys(names, str(caches)))


def against_transformers(source: object, repeats: int) -> list[str]:
    pairs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory(dir=CACHE) as caches:
            peer = timed("-c", TRANSFORMERS, source, PROMPT)
            ours = generate(source, Path(caches))
        if ours.output["text"] != peer.output["text"]:
            raise SystemExit(f"The first tokens differ: {ours.output} and {peer.output}")
        pairs.append((ours.seconds / peer.seconds, ours.seconds, peer.seconds))
    ratio, ours_seconds, peer_seconds = sorted(pairs)[repeats // 2]
    return [f"{ours_seconds:.1f}", f"{peer_seconds:.1f}", f"{ratio:.2f}x"]


def in_int4(source: Path, repeats: int) -> list[str]:
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        caches = Path(scratch)
        export = timed("-c", EXPORT, source, environment={"ETWGPU_CACHE": scratch})
        first = generate(source, caches, *INT4)
        later = sorted(generate(source, caches, *INT4).seconds for _ in range(repeats))[repeats // 2]
    return [f"{export.seconds:.1f}", f"{export.host_bytes / 1e9:.2f}", f"{first.seconds:.1f}", f"{later:.2f}"]


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--models", nargs="*", choices=TITLES, default=list(TITLES))
    options.add_argument("--pretrained", metavar="MODEL", help="also compare on this hub id or folder")
    options.add_argument("--repeats", type=int, default=3, help="processes for each median (default: 3)")
    common.add_cache_options(options)
    args = options.parse_args()
    files = [File(model, "folder", "bf16", args.small, "random_models") for model in args.models]
    ready = prepare(files, args.jobs)
    if args.prepare or not ready:
        sys.exit(not ready)
    CACHE.mkdir(parents=True, exist_ok=True)
    compared = {TITLES[file.model]: file.path for file in files if file.model == "135m"}
    if args.pretrained:
        from huggingface_hub import snapshot_download

        is_local = os.path.isdir(args.pretrained)
        wanted = ["*.json", "*.jinja", "*.safetensors"]
        local = args.pretrained if is_local else snapshot_download(args.pretrained, allow_patterns=wanted)
        compared[args.pretrained] = Path(local).absolute()
    cold = [[title, *against_transformers(source, args.repeats)] for title, source in compared.items()]
    rows = [[TITLES[file.model], *in_int4(file.path, args.repeats)] for file in files if file.model != "135m"]
    header = ["In int4", "Export, s", "Its host memory, GB", "Then the first token, s", "In a later run, s"]
    common.report(header, rows, args.json)
    print()
    common.print_table(["First token from cold caches", "Ours, s", "transformers, s", "Ratio"], cold)


if __name__ == "__main__":
    main()
