"""The table's models, built from their configurations with seeded random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import Dim
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

Case = tuple[nn.Module, torch.Tensor]


class Encoder(nn.Module):
    """A Hugging Face model as a function from one tensor to its last hidden state."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x).last_hidden_state


class Half(nn.Module):
    """A model in f16 that takes and returns f32, as an etwgpu program with precision="f16" does."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.half()

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x.half() if x.is_floating_point() else x).float()


def cnn(name: str, batch: int, small: bool, attention: str) -> Case:
    import timm

    side = 64 if small else 224
    depth = {"layers": (1, 1, 1, 1)} if small and name == "resnet50" else {}
    return timm.create_model(name, **depth), torch.randn(min(batch, 2) if small else batch, 3, side, side)


def vit(small: bool, attention: str) -> Case:
    import timm

    side, depth = (32, 1) if small else (224, 12)
    model = timm.create_model("vit_base_patch16_224", img_size=side, depth=depth)
    return model, torch.randn(1, 3, side, side)


def bert(width: int, layers: int, shape: tuple[int, int], small: bool, attention: str) -> Case:
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=1000 if small else 30522,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=1 if small else layers,
        attn_implementation=attention,
    )
    ids = torch.randint(config.vocab_size, (shape[0], 16) if small else shape, dtype=torch.int32)
    return Encoder(BertModel(config, add_pooling_layer=False)), ids


def whisper(small: bool, attention: str) -> Case:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    layers, positions = (1, 50) if small else (4, 1500)
    config = WhisperConfig(
        d_model=384,
        encoder_attention_heads=6,
        encoder_ffn_dim=1536,
        encoder_layers=layers,
        max_source_positions=positions,
        attn_implementation=attention,
    )
    return Encoder(WhisperEncoder(config)), torch.randn(1, 80, 2 * positions)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())

    def forward(self, x: torch.Tensor) -> Any:
        return x + self.body(x)


def stack(layers: int, small: bool, attention: str) -> Case:
    return nn.Sequential(*(Block(256) for _ in range(layers // 10 if small else layers))), torch.randn(
        32, 256
    )


class AddOne(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 1


def one_op(small: bool, attention: str) -> Case:
    return AddOne(), torch.randn(256)


BUILDERS: dict[str, Callable[[bool, str], Case]] = {
    "mobilenetv2": partial(cnn, "mobilenetv2_100", 1),
    "resnet50": partial(cnn, "resnet50", 1),
    "resnet50-b32": partial(cnn, "resnet50", 32),
    "vit": vit,
    "minilm": partial(bert, 384, 6, (1, 128)),
    "bert": partial(bert, 768, 12, (8, 512)),
    "whisper": whisper,
    "one-op": one_op,
    "stack20": partial(stack, 20),
    "stack200": partial(stack, 200),
}


def dynamic_shape(name: str) -> dict[int, Any]:
    """Every dimension of the input that the model can take at another size."""
    batch = {0: Dim("batch", min=1, max=32)}
    if name in ("minilm", "bert"):
        return batch | {1: Dim("length", min=1, max=512)}
    return batch if name in ("vit", "whisper") else batch | {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}


def live_bytes(model: nn.Module, x: torch.Tensor) -> int:
    """The peak of live activations when each op runs in turn. A view, or an op in place, takes nothing."""
    graph = torch.export.export(model, (x,)).graph
    key_range: dict[StorageWeakRef, tuple[int, int, int]] = {}
    *weights, _ = graph.find_nodes(op="placeholder")
    for step, node in enumerate(graph.nodes):
        for value in tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)]):
            if isinstance(value, torch.Tensor):
                key = StorageWeakRef(value.untyped_storage())
                nbytes = 0 if node in weights else value.untyped_storage().nbytes()
                key_range[key] = (*key_range.get(key, (nbytes, step))[:2], step)
    steps = range(len(graph.nodes))
    return max(sum(size for size, first, last in key_range.values() if first <= at <= last) for at in steps)


@torch.no_grad()
def roughen(model: nn.Module, x: torch.Tensor) -> None:
    """Replaces initial zeros and ones, behind which a wrong bias, scale or whole branch would hide."""
    for name, value in model.named_parameters():
        if value.ndim == 1 and name.endswith("bias"):
            value.normal_(0, 0.1)
        elif value.ndim == 1:
            value.clamp_(min=0.2).mul_(torch.empty_like(value).uniform_(0.7, 1.3))
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        # Centred on the ReLU's kink, a deep random network amplifies rounding far more than a trained one.
        norm.bias.add_(1.0)
    if norms:
        model.train()(torch.randn(2, *x.shape[1:]))


def build(name: str, small: bool = False, attention: str = "sdpa") -> Case:
    """A model and its input. Every process gets the same ones."""
    torch.manual_seed(0)
    model, x = BUILDERS[name](small, attention)
    roughen(model, x)
    return model.eval().requires_grad_(False), x
