"""Attention is found in its formula, however it was written or exported."""

import math

import pytest
import torch
import transformers
from executorch import exir
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import etwgpu
from etwgpu import ops, planner
from etwgpu.ir.primitives import Attention, Matmul
from etwgpu.planner.rewrites.attention import recover_attention
from etwgpu.planner.rewrites.hidden_keys import skip_hidden_keys
from etwgpu.serialization import model as files
from tests.graphs import GPU, live, memory


def decomposed(model, example, shapes=None):
    exported = torch.export.export(model, example, dynamic_shapes=shapes)
    return exir.to_edge(exported).to_backend(etwgpu.WgpuPartitioner()).to_executorch().buffer


def only_graph(buffer):
    file = files.read(bytes(buffer), None)
    (blob,) = file.methods["forward"].blobs.values()
    return blob.graph, file.data


def future(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)


def by_steps(scores):
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


class Variants(nn.Module):
    def forward(self, q, k, v, visible, bias):
        dots = [(q + n) @ k.transpose(-1, -2) for n in range(6)]
        weights = [
            (dots[0] / math.sqrt(8)).masked_fill(future(dots[0]), -math.inf).softmax(-1),
            (dots[1] * 0.3 + bias).masked_fill(~visible, -1e9).softmax(-1),
            (torch.tanh(dots[2] / 5) * 5).masked_fill(~visible, -math.inf).softmax(-1),
            by_steps(torch.where(visible, dots[3], torch.finfo(torch.float32).min)),
            (dots[4] * bias - bias.abs()).softmax(-1),
            (dots[5] + torch.full(dots[5].shape[-2:], -math.inf).triu(1)).softmax(-1),
        ]
        grouped = F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], visible, enable_gqa=True)
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        summed = torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q * 0.5, v).softmax(-1), k)
        return *(w @ v for w in weights), grouped, causal, summed


def inputs(length):
    visible = torch.rand(2, 1, length, length) < 0.7
    visible[1, :, :2] = False
    visible[0, :, :, length // 2 :] = False
    return *torch.randn(3, 2, 4, length, 8), visible, torch.randn(4, length, length)


@pytest.mark.slow
def test_every_way_to_write_it_becomes_one_primitive_with_eagers_values(export):
    torch.manual_seed(0)
    length = Dim("length", min=4, max=400)
    shapes = [{2: length}] * 3 + [{2: length, 3: length}, {1: length, 2: length}]
    buffer = decomposed(Variants(), tuple(x.clone() for x in inputs(300)), shapes)
    tensors = skip_hidden_keys(recover_attention(ops.lower(*only_graph(buffer)))).tensors()
    found = [x for x in tensors if isinstance(x, Attention | Matmul)]
    assert list(map(type, found)) == [Attention] * 9
    assert sum(x.causal is not None for x in found) == 3
    assert sum(x.key_range is not None for x in found) == 3
    with etwgpu.load(buffer) as program:
        for given in (first := inputs(70), inputs(5), first):
            torch.testing.assert_close(
                program(*given), Variants()(*given), rtol=1e-4, atol=1e-4, equal_nan=True
            )
            assert not program.stats.cpu_ops


def test_a_formula_that_only_looks_like_it_stays_a_product(export):
    def model(q, k, v):
        scores = q @ k.mT
        over_queries = scores.softmax(-2) @ v
        two_scores = (scores + scores.mT).softmax(-1) @ v
        centred = (scores - scores.mean(-1, keepdim=True) * scores).softmax(-1) @ v
        return over_queries, two_scores, centred, scores.softmax(-1).square() @ v, scores.softmax(-1).mT @ v

    etwgpu.testing.assert_matches_eager(model, tuple(torch.randn(2, 6, 6) for _ in "qkv"))


def test_a_mask_that_hides_nothing_is_not_read():
    def model(q, k, v):
        everything = (torch.arange(q.shape[-2])[:, None] >= 0).expand(-1, k.shape[-2])
        return F.scaled_dot_product_attention(q, k, v, everything)

    example = tuple(torch.randn(1, 2, 6, 8) for _ in "qkv")
    lowered = ops.lower(*only_graph(etwgpu.export(model, example).buffer))
    assert [x.terms for x in skip_hidden_keys(lowered).tensors() if isinstance(x, Attention)] == [()]
    etwgpu.testing.assert_matches_eager(model, example)


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state


def huggingface(family, **sizes):
    def make(by_hand):
        config = transformers.AutoConfig.for_model(
            family, vocab_size=100, hidden_size=128, intermediate_size=256, num_hidden_layers=2, **sizes
        )
        model = transformers.AutoModel.from_config(config, attn_implementation="eager" if by_hand else "sdpa")
        return Hidden(model), (torch.randint(100, (2, 512)), torch.ones(2, 512, dtype=torch.int64))

    return make


class WrittenOut(nn.MultiheadAttention):
    def forward(self, x, *_, **__):
        parts = F.linear(x, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for part in parts)
        weights = (q @ k.transpose(-1, -2) / math.sqrt(self.head_dim)).softmax(-1)
        return self.out_proj((weights @ v).transpose(1, 2).flatten(2)), None


def encoder(by_hand):
    layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    if by_hand:
        layer.self_attn = WrittenOut(128, 4, batch_first=True)
    return nn.TransformerEncoder(layer, 2), (torch.randn(2, 512, 128),)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(huggingface("bert", num_attention_heads=4), id="bert"),
        pytest.param(huggingface("llama", num_attention_heads=4, num_key_value_heads=2), id="llama"),
        pytest.param(encoder, id="encoder"),
    ],
)
def test_both_export_routes_and_attention_by_hand_cost_the_same(make, export):
    buffers = []
    for by_hand in (False, True):
        model, example = make(by_hand)
        buffers += [export(model.eval(), example).buffer, decomposed(model, example)]
    plans = [planner.plan(*only_graph(buffer), GPU) for buffer in buffers]
    assert len({len(live(plan)) for plan in plans}) == 1, [
        [step.label for step in live(plan)] for plan in plans
    ]
    assert max(map(memory, plans)) <= 1.1 * min(map(memory, plans))
