"""Builds an example site: `classify` names what is in an image, and `chat` talks with a language model."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import etwgpu
from etwgpu.web import server, site

# By the name in the site: a package, and its module.
LIBRARIES = {
    "tokenizers.js": ("@huggingface/tokenizers@0.2", "@huggingface/tokenizers/dist/tokenizers.min.mjs"),
    "jinja.js": ("@huggingface/jinja@0.5", "@huggingface/jinja/dist/index.js"),
}


def classify(name: str, folder: Path) -> bytes:
    import timm
    import torch

    model = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    info = timm.data.ImageNetInfo()
    mean = torch.tensor(config["mean"])
    std = torch.tensor(config["std"])
    side = config["input_size"][-1]

    def best_five(pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        image = ((pixels[..., :3] / 255 - mean) / std).permute(2, 0, 1)
        shares, classes = model(image[None])[0].softmax(0).topk(5)
        return {"shares": shares, "classes": classes}

    labels = [info.index_to_description(n).partition(",")[0] for n in range(info.num_classes())]
    (folder / "labels.json").write_text(
        json.dumps({"labels": labels, "side": side, "crop": config["crop_pct"]})
    )
    return etwgpu.export(best_five, torch.zeros(side, side, 4, dtype=torch.uint8)).buffer


def chat(name: str, folder: Path) -> Path:
    if not (npm := shutil.which("npm")):
        sys.exit("The chat page takes its tokenizer from npm. Please install Node.js.")
    with tempfile.TemporaryDirectory() as packages:
        wanted = [package for package, _ in LIBRARIES.values()]
        subprocess.run(
            [npm, "install", "--silent", "--ignore-scripts", "--prefix", packages, *wanted], check=True
        )
        for target, (_, module) in LIBRARIES.items():
            shutil.copy(Path(packages, "node_modules", module), folder / target)
    with etwgpu.LanguageModel(name, quantize="int8-weights", progress=print) as model:
        tokenizer = model.tokenizer
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        settings: dict[str, Any] = {"context": model.context, "ends": [tokenizer.eos_token_id]}
        settings |= {"template": tokenizer.chat_template, "special": tokenizer.special_tokens_map}
        (folder / "chat.json").write_text(json.dumps(settings))
        return model.path


EXAMPLES = {"classify": (classify, "resnet18.a1_in1k"), "chat": (chat, "HuggingFaceTB/SmolLM2-135M-Instruct")}


def build(example: str, folder: Path, name: str | None = None) -> None:
    make, default = EXAMPLES[example]
    shutil.copytree(Path(__file__).with_name(example), folder, dirs_exist_ok=True)
    site.write(make(name or default, folder), folder, title=Path(name or default).name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=EXAMPLES)
    parser.add_argument("--model", help="another ImageNet model of timm's, or another chat model")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    build(args.example, folder := Path("build", args.example), args.model)
    with server.server(folder, args.port) as serving:
        print(f"Open http://localhost:{serving.server_port}/ in a browser. Ctrl-C stops.")
        serving.serve_forever()
