"""Builds an example site: `classify` names what is in an image, and `chat` talks with a language model."""

import argparse
import json
import shutil
from pathlib import Path

import etwgpu
from etwgpu.llm.browser.chat import chat_of
from etwgpu.web import server, site


def classify(name: str, folder: Path) -> None:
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

    shutil.copytree(Path(__file__).with_name("classify"), folder, dirs_exist_ok=True)
    labels = [info.index_to_description(n).partition(",")[0] for n in range(info.num_classes())]
    (folder / "labels.json").write_text(
        json.dumps({"labels": labels, "side": side, "crop": config["crop_pct"]})
    )
    exported = etwgpu.export(best_five, torch.zeros(side, side, 4, dtype=torch.uint8))
    site.write(exported.buffer, folder, title=name)


def chat(name: str, folder: Path) -> None:
    """The same as `etwgpu export NAME --quantize int8-weights -o m`, and then `etwgpu web m`."""
    options = {"quantize": "int8-weights", "max_sequences": 1, "cache_bytes": 0}
    with etwgpu.LanguageModel(name, progress=print, **options) as model:
        site.write_chat(model.path, folder, *chat_of(model), title=Path(name).name)


EXAMPLES = {"classify": (classify, "resnet18.a1_in1k"), "chat": (chat, "HuggingFaceTB/SmolLM2-135M-Instruct")}


def build(example: str, folder: Path, name: str | None = None) -> None:
    make, default = EXAMPLES[example]
    make(name or default, folder)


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
